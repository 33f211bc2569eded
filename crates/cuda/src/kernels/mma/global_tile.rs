//! Loads and stores tiles of Q, K, V and their gradients in global memory, with bounds checks.

use undivided_ptx::launch::Address;
use undivided_ptx::{
    Accumulator, Cell, F32, Float, I32, I64, Pointer, Pred, SharedTile, TileShape, ampere, grid, parameters, warp, when,
};

use super::WarpLayout;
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
    pub fn of(&self, batch: I32, span: Span, head: I32) -> GlobalTile {
        let start = self.address.strided(&[batch, span.start, head], &self.strides);
        GlobalTile { start, stride: self.strides[1], length: span.length, dim: self.dim }
    }
}

/// One head of one sequence. What lies beyond its length or its dim loads as zero, and is not stored.
#[derive(Clone, Copy)]
pub struct GlobalTile {
    start: Pointer,
    stride: I64,
    length: I32,
    dim: I32,
}

impl GlobalTile {
    fn row(&self, token: I32) -> Pointer {
        self.start + token.widen() * self.stride
    }

    /// Whether `column` exists, given that at least `after` of the kernel's columns come after it.
    fn has_column(&self, column: I32, after: usize) -> Pred {
        column.lt(self.dim) | (after >= 16)
    }

    /// The thread block starts to fill `tile` from token `first` with `cp.async`. Eight threads take a row of a panel.
    pub fn start_load(&self, layout: WarpLayout, tile: SharedTile, first: I32) {
        const ROW_THREADS: usize = TileShape::ROW_BYTES / TileShape::CHUNK_BYTES;
        let TileShape { element, rows, columns } = tile.shape;
        let (own_row, chunk) = (grid::thread() / ROW_THREADS, grid::thread() % ROW_THREADS);
        let (row_step, panel_columns) = (layout.threads() / ROW_THREADS, TileShape::ROW_BYTES / element.bytes());
        // The swizzle repeats after eight rows, and a single warp covers only four at a time.
        let places: Vec<_> = (0..8).step_by(row_step).map(|below| tile.places(own_row + below, chunk)).collect();
        let has_column = |start: usize| {
            let column = chunk * (panel_columns / ROW_THREADS) + start;
            self.has_column(column, columns.saturating_sub(start + panel_columns))
        };
        let has_columns: Vec<Pred> = (0..columns).step_by(panel_columns).map(has_column).collect();
        let (remaining, stride) = (self.length - first - own_row, self.stride * row_step as i64);
        let mut source = self.row(first + own_row) + (chunk * TileShape::CHUNK_BYTES).widen();
        for below in (0..rows).step_by(row_step) {
            when(own_row.lt(rows - below) | (below + row_step <= rows), || {
                for (panel, &has_column) in has_columns.iter().enumerate() {
                    let target = places[below % 8 / row_step](below / 8 * 8, panel * ROW_THREADS / 2);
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

    /// A warp stores its accumulator, scaled row by row, at `token` and `column`. Each quad writes a 32-byte sector.
    pub fn store(&self, element: Float, token: I32, column: I32, accs: &Accumulator, factors: [F32; 2]) {
        let each = 8 / element.bytes();
        for (half, factor) in factors.into_iter().enumerate() {
            let token = token + Accumulator::origin()[0] + half * Cell::HALVES_APART;
            let values: Vec<F32> = accs.row(half).map(|sum| sum * factor).collect();
            let (own_column, parts) = pack_row(element, &values);
            let (column, parts) = (column + own_column, parts.into_iter().zip((0..).step_by(4 * each)));
            when(token.lt(self.length), || {
                let place = self.row(token).index(column, element.bytes());
                for (words, further) in parts {
                    let exists = self.has_column(column + further, accs.columns() - further - 4 * each);
                    when(exists, || place.index(further, element.bytes()).store_vector(&words));
                }
            });
        }
    }
}

/// Rounds a thread's `values` of a row into 8-byte vectors that lie 32 bytes apart, and returns the first one's column.
/// The whole warp takes part.
pub fn pack_row(element: Float, values: &[F32]) -> (I32, Vec<[I32; 2]>) {
    let is_odd = (warp::lane() % 2).ne(0);
    let words = |values: &[F32]| match element {
        Float::E4m3 => unreachable!("no mma kernel stores FP8"),
        Float::F32 => [values[0].to_bits(), values[1].to_bits()],
        Float::Half(half) => {
            // Neighbouring lanes swap pairs, so that each has four adjacent columns.
            let [first, second] = [0, 2].map(|at| half.pack([values[at], values[at + 1]]));
            let traded = warp::shuffle(is_odd.select(first, second), warp::lane() ^ 1);
            [is_odd.select(traded, first), is_odd.select(second, traded)]
        }
    };
    let column = Accumulator::origin()[1] + (is_odd & (element != Float::F32)).select(6, 0);
    (column, values.chunks(8 / element.bytes()).map(words).collect())
}
