//! The f32 sums of dq that blocks on the keys' side add to, and the kernel that turns them into dq.

use std::array::from_fn;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Half, I32, I64, Pointer, Target, grid, parameters, when};

use super::{TensorArguments, with_task};

pub const PANEL: usize = 64;
pub const ROW_BYTES: usize = 4 * PANEL;
/// Rows, and columns, in a square.
pub const SQUARE: usize = 8;
pub const SQUARE_BYTES: usize = 4 * SQUARE * SQUARE;

/// How sums of so many columns lie, so that each path's additions fill whole lines of the cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// For bulk additions: (panel, row number, 64 columns), with the columns as an accumulator's threads hold them.
    Panels(usize),
    /// For a warp's own additions: in squares, each with its even rows first.
    Squares(usize),
}

impl Order {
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
    /// A row of a panel.
    pub fn row(&self, panel: I32, number: I64) -> Pointer {
        self.address + panel.widen() * self.panel_bytes + number * ROW_BYTES as i64
    }

    /// Where that row has the four columns `16 · group + 2 · thread + {0, 1, 8, 9}`. Odd rows swap groups in pairs,
    /// which keeps two rows in shared memory on different banks.
    pub fn chunk(group: I32, thread: I32, parity: I32) -> I32 {
        (group ^ parity) * 64 + thread * 16
    }

    /// A row's part of the first square, of those that cover `columns`.
    pub fn square_row(&self, columns: usize, number: I64) -> Pointer {
        let within = number.halves()[0] & (SQUARE as i32 - 1);
        let place = within % 2 * (SQUARE / 2) + within / 2;
        (self.address + (number - within.widen()) * (4 * columns as i64)).index(place, 4 * SQUARE)
    }

    /// Clears a row. Each of `threads` calls this with its own number.
    pub fn clear(&self, order: Order, number: I64, own: I32, threads: usize) {
        let chunks = order.columns() / 4;
        for first in (0..chunks).step_by(threads) {
            let place = match order {
                Order::Panels(_) => self.row((4 * first / PANEL).into(), number).index(own + first % (PANEL / 4), 16),
                Order::Squares(columns) => {
                    self.square_row(columns, number).index((own + first) / 2, SQUARE_BYTES).index(own % 2, 16)
                }
            };
            when(own.lt(chunks - first) | (first + threads <= chunks), || place.store_vector(&[F32::from(0.0); 4]));
        }
    }

    /// A row's 16 columns from `16 · group`, as two runs of four pairs.
    fn load(&self, order: Order, number: I64, group: I32) -> [[[F32; 2]; 4]; 2] {
        match order {
            Order::Panels(_) => {
                let ((panel, group), parity) = (group.div_rem(PANEL / 16), number.halves()[0] & 1);
                let place = |thread: usize| self.row(panel, number).index(Self::chunk(group, thread.into(), parity), 1);
                let chunks: [[F32; 4]; 4] = from_fn(|thread| place(thread).load_vector());
                from_fn(|half| chunks.map(|four| [four[2 * half], four[2 * half + 1]]))
            }
            Order::Squares(columns) => from_fn(|half| {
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
    pub order: Order,
}

parameters! {
    pub struct Arguments => Parameters {
        sums: DqAccumArguments,
        /// (batch, head, query, dim), with rows that are whole, aligned multiples of 16 bytes.
        dq: TensorArguments,
        extents: [i32; 4],
        scale: f32,
    }
}

impl Config {
    /// The threads that share a row, each taking 16 columns.
    pub fn row_threads(&self) -> usize {
        (self.order.columns() / 16).next_power_of_two()
    }

    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("attention_query_sums", target, |parameters, _| {
            let Parameters { sums, dq, extents: [batch, heads, queries, dim], scale } = *parameters;
            with_task(self.row_threads(), [batch, heads, queries], |row| {
                let number = (row[0].widen() * heads.widen() + row[1].widen()) * queries.widen() + row[2].widen();
                let own = grid::thread() % self.row_threads();
                when((own * 16).lt(dim), || {
                    for (half, pairs) in sums.load(self.order, number, own).into_iter().enumerate() {
                        let rounded = pairs.map(|pair| self.element.pack(pair.map(|sum| sum * scale)));
                        let column = own * 16 + 8 * half;
                        when(column.lt(dim), || dq.at(&row).index(column, 2).store_vector(&rounded));
                    }
                });
            });
        })
    }
}
