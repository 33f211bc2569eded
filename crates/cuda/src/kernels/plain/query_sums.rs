//! The f32 sums of dq that blocks on the keys' side add to, and the kernel that turns them into dq.
//!
//! They lie as (panel, row number, 64 columns). Within a row, columns are in the order in which an accumulator's
//! threads hold them, so that each thread writes 16 bytes at once.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Half, I32, I64, Pointer, Target, grid, parameters, when};

use super::{TensorArguments, with_task};

pub const PANEL: usize = 64;
pub const ROW_BYTES: usize = 4 * PANEL;

parameters! {
    pub struct QuerySumsArguments => QuerySumsParameters {
        address: Address,
        panel_bytes: i64,
    }
}

#[derive(Clone, Copy)]
pub struct QuerySums {
    pub parameters: QuerySumsParameters,
    pub panels: usize,
}

impl QuerySums {
    pub fn row(&self, panel: I32, number: I64) -> Pointer {
        self.parameters.address + panel.widen() * self.parameters.panel_bytes + number * ROW_BYTES as i64
    }

    /// Where a row has the four columns `16 · group + 2 · thread + {0, 1, 8, 9}`. Odd rows swap groups in pairs, which
    /// keeps two rows in shared memory on different banks.
    pub fn chunk(group: I32, thread: I32, parity: I32) -> I32 {
        (group ^ parity) * 64 + thread * 16
    }

    /// Clears a row. Each of `threads` calls this with its own number.
    pub fn clear(&self, number: I64, own: I32, threads: usize) {
        for (panel, first) in
            (0..self.panels).flat_map(|panel| (0..PANEL / 4).step_by(threads).map(move |first| (panel, first)))
        {
            self.row(panel.into(), number).index(own + first, 16).store_vector(&[F32::from(0.0); 4]);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Half,
    pub panels: usize,
}

parameters! {
    pub struct Arguments => Parameters {
        sums: QuerySumsArguments,
        /// (batch, head, query, dim), with rows that are whole, aligned multiples of 16 bytes.
        dq: TensorArguments,
        extents: [i32; 4],
        scale: f32,
    }
}

impl Config {
    /// The threads that share a row, each taking 16 columns.
    pub fn row_threads(&self) -> usize {
        self.panels * PANEL / 16
    }

    pub fn build(&self) -> Kernel {
        super::build::<Arguments>(
            "attention_query_sums",
            Target::Hopper,
            |&Parameters { sums, dq, extents, scale }, _| {
                let ([batch, heads, queries, dim], sums) =
                    (extents, QuerySums { parameters: sums, panels: self.panels });
                with_task(self.row_threads(), [batch, heads, queries], |row| {
                    let number = (row[0].widen() * heads.widen() + row[1].widen()) * queries.widen() + row[2].widen();
                    let own = grid::thread() % self.row_threads();
                    let (panel, group) = own.div_rem(PANEL / 16);
                    let place = |thread: i32| QuerySums::chunk(group, thread.into(), number.halves()[0] & 1);
                    let chunks = [0, 1, 2, 3]
                        .map(|thread| sums.row(panel, number).index(place(thread), 1).load_vector::<F32, 4>());
                    for half in 0..2 {
                        let pairs = chunks.map(|four| self.element.pack([0, 1].map(|at| four[2 * half + at] * scale)));
                        let column = own * 16 + 8 * half;
                        when(column.lt(dim), || dq.at(&row).index(column, 2).store_vector(&pairs));
                    }
                });
            },
        )
    }
}
