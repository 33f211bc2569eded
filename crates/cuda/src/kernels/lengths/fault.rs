//! The record of a length that is out of range: a kernel writes it to host memory, and a later call raises it.

use std::fmt;

use undivided_ptx::{I32, Pointer, Pred, warp, when};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Length = 1,
    Start,
    Row,
    Page,
    Position,
    RangeEnd,
    RangeStart,
    QueryOffset,
    KeyOffset,
    TokenPosition,
    GroupOffset,
    Slot,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    kind: Kind,
    /// The sequence, or the index into the offsets or the slots.
    index: i32,
    value: i32,
    /// The largest valid value.
    limit: i32,
}

impl Fault {
    /// The size of a record, which is also its alignment. The first word is 0 while there is no fault.
    pub const WORDS: usize = 4;

    pub fn from_bytes(record: &[u8]) -> Option<Self> {
        Self::from_record(std::array::from_fn(|at| i32::from_le_bytes(record.as_chunks().0[at])))
    }

    pub fn from_record([kind, index, value, limit]: [i32; Self::WORDS]) -> Option<Self> {
        use Kind::*;
        let kinds = [
            Length,
            Start,
            Row,
            Page,
            Position,
            RangeEnd,
            RangeStart,
            QueryOffset,
            KeyOffset,
            TokenPosition,
            GroupOffset,
            Slot,
        ];
        kinds.into_iter().find(|&known| known as i32 == kind).map(|kind| Self { kind, index, value, limit })
    }

    /// What the call that caused it has left.
    pub fn consequence(&self) -> &'static str {
        match self.kind {
            Kind::Slot => "That token was not written",
            Kind::GroupOffset => "Its result is NaN",
            _ => "That sequence's results are NaN",
        }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { kind, index, value, limit } = *self;
        let (place, range) = match kind {
            Kind::Length => (format!("lengths[{index}]"), "the capacity less the new keys"),
            Kind::Start => (format!("starts[{index}]"), "the slots in use"),
            Kind::Row => (format!("rows[{index}]"), "the rows of the cache"),
            Kind::Page => (format!("an entry of pages for sequence {index}"), "the pages of the cache"),
            Kind::Position => (format!("the last position of sequence {index}"), "the positions of rotary"),
            Kind::RangeEnd => (format!("the end of key_range[{index}]"), "the number of keys"),
            Kind::RangeStart => (format!("the start of key_range[{index}]"), "its end"),
            Kind::QueryOffset => (format!("cu_seqlens_q[{index}]"), "never falling"),
            Kind::KeyOffset => (format!("cu_seqlens_k[{index}]"), "never falling"),
            Kind::GroupOffset => (format!("offsets[{index}]"), "never falling"),
            Kind::TokenPosition => ("an entry of positions".into(), "the positions of rotary"),
            Kind::Slot => (format!("slots[{index}]"), "the slots of the cache"),
        };
        write!(formatter, "{place} was {value}; expected 0 to {limit} ({range})")
    }
}

/// The first fault that a thread has found, as the words of a record.
pub struct FirstFault([I32; Fault::WORDS]);

impl FirstFault {
    pub fn none() -> Self {
        Self([0; Fault::WORDS].map(I32::variable))
    }

    /// `kind` is a [`Kind`].
    pub fn flag_if(&self, is_wrong: Pred, kind: impl Into<I32>, index: I32, value: I32, limit: I32) {
        let is_first = is_wrong & self.0[0].eq(0);
        let record = [kind.into(), index, value, limit];
        self.0.iter().zip(record).for_each(|(word, new)| word.set(is_first.select(new, *word)));
    }

    pub fn in_warp(&self) -> Pred {
        warp::any(self.0[0].ne(0))
    }

    /// One store, so that the host never sees half of a record. `record` may be null.
    pub fn report(&self, record: Pointer) {
        when(self.0[0].ne(0) & !record.is_null(), || record.store_vector(&self.0));
    }
}

impl From<Kind> for I32 {
    fn from(kind: Kind) -> Self {
        (kind as i32).into()
    }
}
