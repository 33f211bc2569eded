//! The split-K reduction: adds the partial results in a fixed order and applies the epilogue. With no splits (K = 0)
//! the sum is zero.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, Target, for_range, grid, parameters, when};

use super::THREADS;
use crate::kernels::matmul::Coord;
use crate::kernels::matmul::epilogue::{Epilogue, OutputArguments};

/// Columns of a thread.
pub const WIDTH: usize = 4;
/// Loads that a thread has in flight.
const UNROLL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub epilogue: Epilogue,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Dense f32 (split, batch, batch, rows, columns), with the columns rounded up to [`WIDTH`].
        splits: Address,
        count: i32,
        /// Threads with work: the elements of one split, divided by [`WIDTH`].
        tasks: i32,
        /// The extent of the batch's second axis.
        inner_batch: i32,
        output: OutputArguments,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>(
            "split_k_reduce",
            target,
            |Parameters { splits, count, tasks, inner_batch, output }, _| {
                let (task, rows, columns) = (grid::block() * THREADS + grid::thread(), output.rows, output.columns);
                when(task.lt(*tasks), || {
                    let (line, run) = task.div_rem(columns.div_ceil(WIDTH));
                    let (matrix, row) = line.div_rem(rows);
                    let origin = Coord { batch: matrix.div_rem(*inner_batch).into(), row, column: run * WIDTH };
                    let bias = |at: usize| {
                        self.epilogue.bias.map(|bias| bias.decode(output.bias_bits(bias, origin.column + at)))
                    };
                    let (biases, sums) = (std::array::from_fn::<_, WIDTH, _>(bias), [0.0; WIDTH].map(F32::variable));
                    for_range(0, *count, UNROLL, |first| {
                        let load = |further: usize| {
                            let (split, terms) = (first + further, [0.0; WIDTH].map(F32::variable));
                            when(split.lt(*count), || {
                                splits.index(split * *tasks + task, 4 * WIDTH).reload_into(&terms)
                            });
                            terms
                        };
                        for terms in std::array::from_fn::<_, UNROLL, _>(load) {
                            sums.iter().zip(terms).for_each(|(&sum, term)| sum.set(sum + term));
                        }
                    });
                    for (at, (sum, bias)) in sums.into_iter().zip(biases).enumerate() {
                        let (place, result) =
                            (output.at(origin) + output.strides[3] * at as i64, self.epilogue.apply(sum, bias));
                        when((origin.column + at).lt(columns), || place.store_float(self.element, result));
                    }
                });
            },
        )
    }
}
