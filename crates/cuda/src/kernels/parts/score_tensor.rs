//! Tensors with an element for each score: masks, biases and the bias's gradient.

use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, I32, Pointer, Pred, parameters, warp, when};

use super::geometry::{ScoreCoords, Sequence};
use crate::kernels::helpers::LINE_BYTES;

/// How a thread loads its elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    /// One by one, with any strides.
    Strided,
    /// Columns are adjacent, and each even one starts an aligned pair.
    Pairs,
}

parameters! {
    pub struct ScoreTensorArguments => ScoreTensorParameters {
        address: Address,
        /// Bytes along (batch, head, query, key).
        strides: [i64; 4],
    }
}

/// The elements of a [`ScoreTensorParameters`] that match a thread's scores.
pub struct Addresses {
    /// Of the first column, in each of the thread's rows. Rows beyond the sequence repeat its last.
    rows: [Pointer; 2],
    column_stride: undivided_ptx::I64,
    /// Columns from the thread's first to the sequence's end.
    remaining: I32,
}

impl ScoreTensorParameters {
    /// `row` and `column` count within the sequence.
    fn address_of(&self, coords: &ScoreCoords, row: I32, column: I32) -> Pointer {
        let (rows, columns) = (coords.row_span(), coords.column_span());
        let [query, key] = coords.side.orient([rows.start + row.min(rows.length - 1), columns.start + column]);
        self.address.strided(&[coords.sequence.batch, coords.head, query, key], &self.strides)
    }

    pub fn addresses(&self, coords: &ScoreCoords, access: Access, bytes: usize) -> Addresses {
        let column_stride = match access {
            Access::Strided => coords.side.pick(self.strides[3], self.strides[2]),
            Access::Pairs => (bytes as i64).into(),
        };
        let rows = coords.rows().map(|row| self.address_of(coords, row, coords.column));
        Addresses { rows, column_stride, remaining: coords.column_span().length - coords.column }
    }

    /// Reads an element of `bytes` for each of `scores`, into the low bits of a value. Beyond the sequence it is 0.
    pub fn load(&self, coords: &ScoreCoords, access: Access, bytes: usize, scores: &Accumulator) -> Vec<I32> {
        let addresses = self.addresses(coords, access, bytes);
        let together = if access == Access::Pairs && bytes < 4 { 2 } else { 1 };
        let load = |(cell, _)| {
            let bits = addresses.of(cell).load_bits_if(addresses.has_column(cell), together * bytes);
            (0..together).map(move |index| bits >> (8 * bytes * index))
        };
        scores.cells().step_by(together).flat_map(load).collect()
    }

    /// Like [`Self::load`] with [`Access::Strided`], for two rows that are each a head and a query of `sequence`. The
    /// block has `columns` keys, and the thread's first is `column`.
    pub fn load_rows(
        &self,
        &Sequence { batch, queries, keys, .. }: &Sequence,
        rows: [[I32; 2]; 2],
        (column, columns): (I32, usize),
        bytes: usize,
    ) -> Vec<I32> {
        let indices = rows.map(|[head, query]| [batch, head, queries.start + query, keys.start + column]);
        let rows = indices.map(|indices| self.address.strided(&indices, &self.strides));
        let addresses = Addresses { rows, column_stride: self.strides[3], remaining: keys.length - column };
        Cell::all(columns).map(|cell| addresses.of(cell).load_bits_if(addresses.has_column(cell), bytes)).collect()
    }

    /// Prefetches to L2 the warp's rows of the next block: blocks run in falling order. Needs [`Access::Pairs`].
    pub fn prefetch_next(&self, coords: &ScoreCoords, bytes: usize, columns: usize) {
        let lane = warp::lane();
        let (row, first_line) = (coords.warp_row + lane / 2, lane % 2);
        for line in (0..(columns * bytes).div_ceil(LINE_BYTES)).step_by(2) {
            let column = coords.block_column - columns + (first_line + line) * (LINE_BYTES / bytes);
            when(column.below(coords.column_span().length), || self.address_of(coords, row, column).prefetch());
        }
    }
}

impl Addresses {
    pub fn of(&self, cell: Cell) -> Pointer {
        self.rows[cell.half] + self.column_stride * cell.column as i64
    }

    pub fn has_column(&self, cell: Cell) -> Pred {
        self.remaining.gt(cell.column)
    }
}
