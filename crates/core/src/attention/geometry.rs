//! Which keys each query sees. Dense, padded and packed batches are all a list of [`Sequence`]s.

use std::ops::Range;

use super::Problem;
use crate::allocation::list;
use crate::{Result, View, ensure};

/// How a problem's tokens form sequences. The views hold int32 and have one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequences {
    /// Each batch entry is one sequence.
    Dense,
    /// Each batch entry is one sequence, of which only keys `start..end` are in use.
    Padded { start: View, end: View },
    /// The one batch entry holds all sequences, end to end. Tokens in none get output 0, LSE −∞ and gradient 0.
    Packed { query_offsets: View, key_offsets: View },
}

/// How far a query sees to each side of its own key, inclusive. Causal attention has `right: Some(0)`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Window {
    pub left: Option<u32>,
    pub right: Option<u32>,
}

/// One sequence. Its query `i` is token `query_start + i` of batch entry `batch`, and likewise its keys.
/// Windows, ALiBi and dropout count from the sequence's starts; masks and biases are indexed by token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sequence {
    /// Its place among the problem's sequences, which picks its ALiBi slopes and its dropout.
    pub index: usize,
    pub batch: usize,
    pub query_start: usize,
    pub queries: usize,
    pub key_start: usize,
    pub keys: usize,
    /// Query `i`'s own key is `i + diagonal`, which need not exist.
    pub diagonal: i64,
}

fn clamped(low: i64, end: i64, length: usize) -> Range<usize> {
    let low = low.clamp(0, length as i64);
    low as usize..end.clamp(low, length as i64) as usize
}

impl Sequence {
    /// The keys that `query` sees through `window`.
    pub fn keys_seen_by(&self, query: usize, window: Window) -> Range<usize> {
        let own = query as i64 + self.diagonal;
        let low = window.left.map_or(0, |left| own - i64::from(left));
        clamped(low, window.right.map_or(i64::MAX, |right| own + i64::from(right) + 1), self.keys)
    }

    /// The keys that any of `queries` sees through `window`.
    pub fn keys_in_reach(&self, queries: &Range<usize>, window: Window) -> Range<usize> {
        if queries.is_empty() {
            return 0..0;
        }
        self.keys_seen_by(queries.start, window).start..self.keys_seen_by(queries.end - 1, window).end
    }

    /// The queries that see `key` through `window`.
    pub fn queries_seeing(&self, key: usize, window: Window) -> Range<usize> {
        let owner = key as i64 - self.diagonal;
        let low = window.right.map_or(0, |right| owner - i64::from(right));
        clamped(low, window.left.map_or(i64::MAX, |left| owner + i64::from(left) + 1), self.queries)
    }

    /// The pairs of a query and a key that see each other through `window`.
    pub fn visible_pairs(&self, window: Window) -> u64 {
        (0..self.queries).map(|query| self.keys_seen_by(query, window).len() as u64).sum()
    }
}

impl Problem {
    /// Lists the sequences and checks their lengths. `read` fetches the int32 values behind a view.
    pub fn list_sequences(&self, mut read: impl FnMut(&View) -> Result<Vec<i32>>) -> Result<Vec<Sequence>> {
        let sizes = &self.sizes;
        // A given diagonal counts from the start of a batch entry, padding included.
        let sequence = |index, batch, queries: Range<usize>, keys: Range<usize>, padding: usize| Sequence {
            index,
            batch,
            query_start: queries.start,
            queries: queries.len(),
            key_start: keys.start,
            keys: keys.len(),
            diagonal: match self.diagonal {
                Some(diagonal) => i64::from(diagonal) - padding as i64,
                None => keys.len() as i64 - queries.len() as i64,
            },
        };
        match &self.sequences {
            Sequences::Dense => list(sizes.batch, |at| Ok(sequence(at, at, 0..sizes.queries, 0..sizes.keys, 0))),
            Sequences::Padded { start, end } => {
                let (starts, ends) = (read(start)?, read(end)?);
                let padded = |at: usize| {
                    let (start, end) = (starts[at], ends[at]);
                    ensure!(
                        0 <= start && start <= end && end as usize <= sizes.keys,
                        Value,
                        "expected key_range of batch entry {at} within its {} keys, start first, got ({start}, {end})",
                        sizes.keys
                    );
                    Ok(sequence(at, at, 0..sizes.queries, start as usize..end as usize, start as usize))
                };
                list(sizes.batch, padded)
            }
            Sequences::Packed { query_offsets, key_offsets } => {
                let (queries, keys) = (read(query_offsets)?, read(key_offsets)?);
                check_offsets("cu_seqlens_q", &queries, sizes.queries)?;
                check_offsets("cu_seqlens_k", &keys, sizes.keys)?;
                let span = |offsets: &[i32], at: usize| offsets[at] as usize..offsets[at + 1] as usize;
                list(sizes.sequences, |at| Ok(sequence(at, 0, span(&queries, at), span(&keys, at), 0)))
            }
        }
    }
}

pub(super) fn check_offsets(name: &str, offsets: &[i32], tokens: usize) -> Result<()> {
    let mut previous = 0;
    for (at, &offset) in offsets.iter().enumerate() {
        let fits = offset >= previous && offset as usize <= tokens;
        ensure!(
            fits,
            Value,
            "expected {name}[{at}] between {previous} and the {tokens} tokens there are, got {offset}"
        );
        previous = offset;
    }
    Ok(())
}
