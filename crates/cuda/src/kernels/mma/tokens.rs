//! The way of q, k, v and their like between global memory and a block.

use undivided_ptx::launch::Address;
use undivided_ptx::{
    Accumulator, Cell, F32, Float, I32, I64, Pointer, Pred, SharedTile, TileShape, ampere, grid, parameters, warp, when,
};

use super::Team;
use crate::kernels::parts::geometry::Span;

parameters! {
    /// A (batch, token, head, dim) whose rows are whole, aligned chunks of 16 bytes.
    pub struct TokenArguments => TokenParameters {
        address: Address,
        /// In bytes.
        strides: [i64; 3],
        /// The kernel's dim is this, rounded up to a multiple of 16.
        dim: i32,
    }
}

impl TokenParameters {
    pub fn of(&self, batch: I32, span: Span, head: I32) -> Tokens {
        let start = self.address.strided(&[batch, span.start, head], &self.strides);
        Tokens { start, stride: self.strides[1], length: span.length, dim: self.dim }
    }
}

/// One head of one sequence. What lies beyond its length or its dim loads as zero, and is not stored.
#[derive(Clone, Copy)]
pub struct Tokens {
    start: Pointer,
    stride: I64,
    length: I32,
    dim: I32,
}

impl Tokens {
    fn row(&self, token: I32) -> Pointer {
        self.start + token.widen() * self.stride
    }

    /// Whether `column` exists, given that at least `after` of the kernel's columns come after it.
    fn has_column(&self, column: I32, after: usize) -> Pred {
        column.lt(self.dim) | (after >= 16)
    }

    /// The block starts to fill `tile` from token `first`. Eight threads take a row of a panel.
    pub fn start_load(&self, team: Team, tile: SharedTile, first: I32) {
        const SHARERS: usize = TileShape::ROW_BYTES / TileShape::CHUNK_BYTES;
        let TileShape { element, rows, columns } = tile.shape;
        let (own_row, chunk) = (grid::thread() / SHARERS, grid::thread() % SHARERS);
        let (apart, panel_columns) = (team.threads() / SHARERS, TileShape::ROW_BYTES / element.bytes());
        // The swizzle repeats after eight rows, and a lone warp takes only four at a time.
        let places: Vec<_> = (0..8).step_by(apart).map(|below| tile.places(own_row + below, chunk)).collect();
        let has_column = |start: usize| {
            self.has_column(chunk * (panel_columns / SHARERS) + start, columns.saturating_sub(start + panel_columns))
        };
        let has_columns: Vec<Pred> = (0..columns).step_by(panel_columns).map(has_column).collect();
        let (remaining, stride) = (self.length - first - own_row, self.stride * apart as i64);
        let mut source = self.row(first + own_row) + (chunk * TileShape::CHUNK_BYTES).widen();
        for below in (0..rows).step_by(apart) {
            when(own_row.lt(rows - below) | (below + apart <= rows), || {
                for (panel, &has_column) in has_columns.iter().enumerate() {
                    let target = places[below % 8 / apart](below / 8 * 8, panel * SHARERS / 2);
                    let (source, exists) =
                        (source.index(panel, TileShape::ROW_BYTES), remaining.gt(below) & has_column);
                    ampere::cp_async(target, source, TileShape::CHUNK_BYTES, exists);
                }
            });
            source = source + stride;
        }
    }

    /// 32 bits of a token, straight from global memory.
    pub fn word(&self, element: Float, token: I32, byte: I32) -> I32 {
        self.row(token).index(byte, 1).load_bits_if(token.lt(self.length) & byte.lt(self.dim * element.bytes()), 4)
    }

    /// A warp stores `sums`, times each row's factor, from a token and a column on. Four threads fill 32 bytes.
    pub fn store(&self, element: Float, [token, column]: [I32; 2], sums: &Accumulator, factors: [F32; 2]) {
        let each = 8 / element.bytes();
        for (half, factor) in factors.into_iter().enumerate() {
            let token = token + Accumulator::origin()[0] + half * Cell::HALVES_APART;
            let values: Vec<F32> = sums.row(half).map(|sum| sum * factor).collect();
            let (own_column, pieces) = eight_bytes_each(element, &values);
            let (column, pieces) = (column + own_column, pieces.into_iter().zip((0..).step_by(4 * each)));
            when(token.lt(self.length), || {
                let place = self.row(token).index(column, element.bytes());
                for (words, further) in pieces {
                    let exists = self.has_column(column + further, sums.columns() - further - 4 * each);
                    when(exists, || place.index(further, element.bytes()).store_vector(&words));
                }
            });
        }
    }
}

/// Rounds a thread's `values` of a row into pieces of 8 adjacent bytes, 32 bytes apart, and gives the first one's
/// column. The whole warp takes part.
pub fn eight_bytes_each(element: Float, values: &[F32]) -> (I32, Vec<[I32; 2]>) {
    let is_odd = (warp::lane() % 2).ne(0);
    let words = |values: &[F32]| match element {
        Float::F32 => [values[0].to_bits(), values[1].to_bits()],
        Float::Half(half) => {
            // Neighbours trade pairs, so that each has four adjacent columns.
            let [first, second] = [0, 2].map(|at| half.pack([values[at], values[at + 1]]));
            let traded = warp::shuffle(is_odd.select(first, second), warp::lane() ^ 1);
            [is_odd.select(traded, first), is_odd.select(second, traded)]
        }
    };
    let column = Accumulator::origin()[1] + (is_odd & (element != Float::F32)).select(6, 0);
    (column, values.chunks(8 / element.bytes()).map(words).collect())
}
