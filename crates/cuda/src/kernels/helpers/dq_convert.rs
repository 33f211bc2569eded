//! dQaccum: the f32 buffer that the dK/dV kernels add dQ to, and the kernel that scales it and rounds it to dQ.

use std::array::from_fn;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Half, I32, I64, Pointer, Target, grid, parameters, when};

use super::{TensorArguments, with_task};

pub const PANEL: usize = 64;
pub const ROW_BYTES: usize = 4 * PANEL;
/// The columns of a row that stay together in either layout.
pub const CHUNK: usize = 8;
/// The side of a square of [`Layout::Squares`].
pub const SQUARE: usize = 8;
pub const SQUARE_BYTES: usize = 4 * SQUARE * SQUARE;

/// The layout of dQaccum, with its columns. Each makes its kernel's atomics cover whole cache lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// For Hopper's bulk reductions: (panel, row, 64 columns), with [swizzled](DqAccumParameters::chunk) rows.
    Panels(usize),
    /// For the mma kernel's `red`: 8 × 8 squares, each with its even rows first.
    Squares(usize),
}

impl Layout {
    fn columns(self) -> usize {
        let (Self::Panels(columns) | Self::Squares(columns)) = self;
        columns
    }

    pub fn bytes(self, rows: usize) -> usize {
        4 * rows.next_multiple_of(SQUARE) * self.columns()
    }
}

parameters! {
    pub struct DqAccumArguments => DqAccumParameters {
        address: Address,
        panel_bytes: i64,
    }
}

impl DqAccumParameters {
    /// The start of row `number` in a panel.
    pub fn row(&self, panel: I32, number: I64) -> Pointer {
        self.address + panel.widen() * self.panel_bytes + number * ROW_BYTES as i64
    }

    /// The offset of a [`CHUNK`] in a panel's row, of whose `number` the low word is enough. Chunks are XORed with that
    /// modulo 4, which avoids bank conflicts in the staging buffer.
    pub fn chunk(chunk: I32, number: I32) -> I32 {
        (chunk ^ (number & 3)) * (4 * CHUNK)
    }

    /// The start of row `number` in its first square.
    pub fn square_row(&self, columns: usize, number: I64) -> Pointer {
        let within = number.halves()[0] & (SQUARE as i32 - 1);
        let place = within % 2 * (SQUARE / 2) + within / 2;
        (self.address + (number - within.widen()) * (4 * columns as i64)).index(place, 4 * SQUARE)
    }

    /// Zeroes a row. `threads` share it, and `own` is this one's index.
    pub fn clear(&self, layout: Layout, number: I64, own: I32, threads: usize) {
        let chunks = layout.columns() / 4;
        for first in (0..chunks).step_by(threads) {
            let place = match layout {
                Layout::Panels(_) => self.row((4 * first / PANEL).into(), number).index(own + first % (PANEL / 4), 16),
                Layout::Squares(columns) => {
                    self.square_row(columns, number).index((own + first) / 2, SQUARE_BYTES).index(own % 2, 16)
                }
            };
            when(own.lt(chunks - first) | (first + threads <= chunks), || place.store_vector(&[F32::from(0.0); 4]));
        }
    }

    fn load(&self, layout: Layout, number: I64, chunk: I32) -> [[F32; 4]; 2] {
        let place = match layout {
            Layout::Panels(_) => {
                let (panel, chunk) = chunk.div_rem(PANEL / CHUNK);
                self.row(panel, number).index(Self::chunk(chunk, number.halves()[0]), 1)
            }
            Layout::Squares(columns) => self.square_row(columns, number).index(chunk, SQUARE_BYTES),
        };
        from_fn(|half| place.index(half, 16).load_vector())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Half,
    pub layout: Layout,
}

parameters! {
    pub struct Arguments => Parameters {
        dq_accum: DqAccumArguments,
        /// (batch, head, query, dim), with 16-byte aligned rows of whole chunks.
        dq: TensorArguments,
        extents: [i32; 4],
        scale: f32,
    }
}

impl Config {
    /// The threads that share a row, each taking two chunks.
    pub fn row_threads(&self) -> usize {
        (self.layout.columns() / (2 * CHUNK)).next_power_of_two()
    }

    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("attention_backward_dq_convert", target, |parameters, _| {
            let Parameters { dq_accum, dq, extents: [batch, heads, queries, dim], scale } = *parameters;
            with_task(self.row_threads(), [batch, heads, queries], |row| {
                let number = (row[0].widen() * heads.widen() + row[1].widen()) * queries.widen() + row[2].widen();
                let own = grid::thread() % self.row_threads();
                let chunks = [own, own + self.row_threads()];
                let sums = chunks.map(|chunk| dq_accum.load(self.layout, number, chunk.min((dim - 1) / CHUNK)));
                for (column, sums) in chunks.map(|chunk| chunk * CHUNK).into_iter().zip(sums) {
                    let (pairs, _) = sums.as_flattened().as_chunks();
                    let rounded: [_; 4] = from_fn(|at| self.element.pack(pairs[at].map(|sum| sum * scale)));
                    when(column.lt(dim), || dq.at(&row).index(column, 2).store_vector(&rounded));
                }
            });
        })
    }
}
