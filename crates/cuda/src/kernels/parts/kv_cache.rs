//! Where a sequence's keys lie in the cache. Lengths, rows and pages are not trusted: what is out of range is not
//! followed.

use undivided_core::attention::QueryPositions;
use undivided_ptx::launch::Address;
use undivided_ptx::{I32, Pointer, Pred, parameters};

use super::geometry::{Batching, Bounds, GeometryParameters, Sequence, Side, Span};

parameters! {
    /// An int32 for each sequence, or null.
    #[derive(Default)]
    pub struct ListArguments => ListParameters {
        address: Address,
        stride: i64,
    }
}

impl ListParameters {
    fn read_or(&self, index: I32, otherwise: I32) -> I32 {
        let exists = !self.address.is_null();
        exists.select(self.address.strided(&[index], &[self.stride]).load_bits_if(exists, 4), otherwise)
    }
}

parameters! {
    #[derive(Default)]
    pub struct KvCacheArguments => KvCacheParameters {
        /// Without them, every slot is in use.
        lengths: ListArguments,
        rows: ListArguments,
        starts: ListArguments,
        /// Keys appended to each sequence; with packed queries, for each query.
        new_keys: i32,
        row_count: i32,
        page_count: i32,
        table: Address,
        table_strides: [i64; 2],
        last_entry: i32,
    }
}

/// A sequence after the append. Its `keys` are slots.
#[derive(Clone, Copy)]
pub struct CachedSequence {
    pub sequence: Sequence,
    /// Of the cache or the table. It exists if there are any keys, or any room.
    pub row: I32,
    /// The slots that the append fills, as far as there is room.
    pub appended: Span,
}

impl CachedSequence {
    /// Where a query sits for RoPE.
    pub fn position(&self, query: I32, positions: QueryPositions) -> I32 {
        let Self { sequence, appended, .. } = self;
        match positions {
            QueryPositions::Own => (appended.start + appended.length + query - sequence.queries.length).max(0),
            QueryPositions::Rising => appended.start + query,
            QueryPositions::Fixed => appended.start,
        }
    }
}

/// What the caller says of a sequence, unchecked.
pub struct Given {
    pub length: I32,
    pub row: I32,
    pub start: I32,
    pub new_keys: I32,
}

impl KvCacheParameters {
    pub fn given(&self, geometry: &GeometryParameters, batching: Batching, index: I32) -> Given {
        let queries = geometry.sequence(batching, Side::Queries, index).queries;
        Given {
            length: self.lengths.read_or(index, geometry.keys),
            row: self.rows.read_or(index, index),
            start: self.starts.read_or(index, 0.into()),
            new_keys: if batching == Batching::Packed { self.new_keys * queries.length } else { self.new_keys },
        }
    }

    pub fn locate(&self, geometry: &GeometryParameters, batching: Batching, index: I32) -> CachedSequence {
        let Sequence { batch, queries, .. } = geometry.sequence(batching, Side::Queries, index);
        let Given { length: given, row, start, new_keys } = self.given(geometry, batching, index);
        let capacity = row.below(self.row_count).select(geometry.keys, 0);
        let length = given.clamp(0, capacity);
        let appended = Span { start: length, length: given.lt(0).select(0, new_keys).min(capacity - length) };
        let end = length + appended.length;
        let start = start.clamp(0, end);
        let keys = Span { start, length: end - start };
        let diagonal = geometry.diagonal_is_given.ne(0).select(geometry.diagonal - start, keys.length - queries.length);
        CachedSequence { sequence: Sequence { index, batch, queries, keys, diagonal }, row, appended }
    }

    /// A sequence of a dense batch of queries, with only the keys that some query sees: the other slots may hold NaN.
    pub fn visible(&self, geometry: &GeometryParameters, bounds: Bounds, index: I32) -> Sequence {
        let sequence = self.locate(geometry, Batching::Dense, index).sequence;
        let band = geometry.band(bounds, Side::Queries, &sequence);
        let end = band.end(sequence.queries.length - 1).max(0);
        let first = band.start(0.into()).map_or(0.into(), |start| start.clamp(0, end));
        let keys = Span { start: sequence.keys.start + first, length: end - first };
        Sequence { keys, diagonal: sequence.diagonal - first, ..sequence }
    }

    /// A sequence's row, or any that exists if it has none.
    pub fn readable_row(&self, index: I32) -> I32 {
        self.rows.read_or(index, index).clamp(0, self.row_count - 1)
    }

    /// The table's entry for a slot, which may be anything. Without pages, it is the row.
    pub fn page_of(&self, page_size: Option<usize>, row: I32, slot: I32) -> I32 {
        let Some(size) = page_size else { return row };
        self.entry(row, slot / size).load()
    }

    /// The same, where the row may not exist unless `test` holds.
    pub fn page_if(&self, test: Pred, page_size: Option<usize>, row: I32, slot: I32) -> I32 {
        page_size.map_or(row, |size| self.entry(row, slot / size).load_bits_if(test, 4))
    }

    fn entry(&self, row: I32, index: I32) -> Pointer {
        self.table.strided(&[row, index.min(self.last_entry)], &self.table_strides)
    }

    /// A slot's indices on the first two axes of the cache, and whether they exist.
    pub fn place(&self, page_size: Option<usize>, page: I32, slot: I32) -> ([I32; 2], Pred) {
        page_size.map_or(([page, slot], true.into()), |size| ([page, slot % size], page.below(self.page_count)))
    }
}
