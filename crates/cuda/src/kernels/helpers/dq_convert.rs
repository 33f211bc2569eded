//! dQaccum: the f32 buffer that the dK/dV kernels add dQ to, and the kernel that scales it and rounds it to dQ.

use std::array::from_fn;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Half, I32, I64, Pointer, Target, grid, parameters, when};

use super::{TensorArguments, with_task};

pub const PANEL: usize = 64;
pub const ROW_BYTES: usize = 4 * PANEL;
/// The side of a square of [`Layout::Squares`].
pub const SQUARE: usize = 8;
pub const SQUARE_BYTES: usize = 4 * SQUARE * SQUARE;

/// The layout of dQaccum, with its columns. Each makes its kernel's atomics cover whole cache lines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// For Hopper's bulk reductions: (panel, row, 64 columns), with the columns in accumulator fragment order.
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

    /// The offset in that row of the columns `16 · group + 2 · thread + {0, 1, 8, 9}`. Odd rows swap groups in pairs,
    /// which avoids bank conflicts in the staging buffer.
    pub fn chunk(group: I32, thread: I32, parity: I32) -> I32 {
        (group ^ parity) * 64 + thread * 16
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

    /// A row's 16 columns from `16 · group`, as two runs of four pairs.
    fn load(&self, layout: Layout, number: I64, group: I32) -> [[[F32; 2]; 4]; 2] {
        match layout {
            Layout::Panels(_) => {
                let ((panel, group), parity) = (group.div_rem(PANEL / 16), number.halves()[0] & 1);
                let place = |thread: usize| self.row(panel, number).index(Self::chunk(group, thread.into(), parity), 1);
                let chunks: [[F32; 4]; 4] = from_fn(|thread| place(thread).load_vector());
                from_fn(|half| chunks.map(|four| [four[2 * half], four[2 * half + 1]]))
            }
            Layout::Squares(columns) => from_fn(|half| {
                let place = self.square_row(columns, number).index(group * 2 + half, SQUARE_BYTES);
                let chunks: [[F32; 4]; 2] = from_fn(|chunk| place.index(chunk, 16).load_vector());
                from_fn(|pair| from_fn(|at| chunks[pair / 2][pair % 2 * 2 + at]))
            }),
        }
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
    /// The threads that share a row, each taking 16 columns.
    pub fn row_threads(&self) -> usize {
        (self.layout.columns() / 16).next_power_of_two()
    }

    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("attention_backward_dq_convert", target, |parameters, _| {
            let Parameters { dq_accum, dq, extents: [batch, heads, queries, dim], scale } = *parameters;
            with_task(self.row_threads(), [batch, heads, queries], |row| {
                let number = (row[0].widen() * heads.widen() + row[1].widen()) * queries.widen() + row[2].widen();
                let own = grid::thread() % self.row_threads();
                when((own * 16).lt(dim), || {
                    for (half, pairs) in dq_accum.load(self.layout, number, own).into_iter().enumerate() {
                        let rounded = pairs.map(|pair| self.element.pack(pair.map(|sum| sum * scale)));
                        let column = own * 16 + 8 * half;
                        when(column.lt(dim), || dq.at(&row).index(column, 2).store_vector(&rounded));
                    }
                });
            });
        })
    }
}
