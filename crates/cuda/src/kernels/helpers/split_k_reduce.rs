//! The split-K reduction: adds the partial results in a fixed order and applies the epilogue. With no splits (K = 0)
//! the sum is zero, and this is the epilogue alone, at the speed of memory.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, I32, Target, for_range, grid, parameters, when};

use super::{THREADS, TensorParameters, VECTOR_BYTES};
use crate::kernels::matmul::Coord;
use crate::kernels::matmul::epilogue::{Access, Capture, Epilogue, OutputArguments, Source};

/// Loads that a thread has in flight.
const UNROLL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub epilogue: Epilogue,
    pub has_splits: bool,
    /// Whether the results' rows consist of aligned runs of [`Self::width`] adjacent elements.
    pub aligned: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Dense f32 (split, batch, batch, rows, columns), with the columns rounded up to [`Config::width`].
        splits: Address,
        count: i32,
        /// Threads with work: the elements of one split, divided by [`Config::width`].
        tasks: i32,
        /// The extent of the batch's second axis.
        inner_batch: i32,
        output: OutputArguments,
    }
}

impl Config {
    /// Columns of a thread: one vector of f32 partial results, or else one of 16-bit elements.
    pub fn width(has_splits: bool) -> usize {
        if has_splits { 4 } else { 8 }
    }

    pub fn build(&self, target: Target) -> Kernel {
        let name = format!("{}{}", if self.has_splits { "split_k_reduce" } else { "epilogue" }, self.epilogue.suffix());
        super::build::<Arguments>(&name, target, |parameters @ Parameters { tasks, inner_batch, output, .. }, _| {
            let (sources, width) = (self.epilogue.declare(false), Self::width(self.has_splits));
            let task = grid::block() * THREADS + grid::thread();
            when(task.lt(*tasks), || {
                let (line, run) = task.div_rem(output.columns.div_ceil(width));
                let (matrix, row) = line.div_rem(output.rows);
                let origin = Coord { batch: matrix.div_rem(*inner_batch).into(), row, column: run * width };
                let elements = |tensor: &TensorParameters| {
                    let (start, step) = (origin.within(tensor), tensor.strides[3]);
                    (0..width).map(move |at| (start + step * at as i64, (origin.column + at).lt(output.columns)))
                };
                let vectors = |tensor: &TensorParameters, element: Float| {
                    let (start, count) = (origin.within(tensor), width.min(VECTOR_BYTES / element.bytes()));
                    (0..width).step_by(count).map(move |at| (start.index(at, element.bytes()), at..at + count))
                };
                let captured = self.epilogue.formula.map(|which, &Capture { element, access }| -> Vec<F32> {
                    let (tensor, bytes) = (sources.of(which).tensor(), element.bytes());
                    match access {
                        Access::ByRow => vec![origin.within(&tensor).load_float(element); width],
                        Access::Aligned => vectors(&tensor, element)
                            .flat_map(|(place, run)| place.load_words_if(true.into(), run.len() * bytes, 0))
                            .flat_map(|word| element.unpack(word))
                            .collect(),
                        _ => elements(&tensor)
                            .map(|(at, exists)| element.decode(at.load_bits_if(exists, bytes)))
                            .collect(),
                    }
                });
                let sums =
                    if self.has_splits { sum_splits(parameters, task).to_vec() } else { vec![0.0.into(); width] };
                let second = sources.further[0].map(Source::tensor).zip(self.epilogue.second);
                for (result, (tensor, element)) in [(output.tensor, self.element)].into_iter().chain(second).enumerate()
                {
                    let input =
                        |at: usize, which| captured[which].as_ref().map_or(sums[at], |values: &Vec<F32>| values[at]);
                    let values: Vec<_> =
                        (0..width).map(|at| self.epilogue.apply(result, sums[at], |which| input(at, which))).collect();
                    match self.aligned {
                        true => {
                            vectors(&tensor, element).for_each(|(place, run)| place.store_floats(element, &values[run]))
                        }
                        false => elements(&tensor).zip(values).for_each(|((place, exists), value)| {
                            when(exists, || place.store_float(element, value));
                        }),
                    }
                }
            });
        })
    }
}

fn sum_splits(Parameters { splits, count, tasks, .. }: &Parameters, task: I32) -> [F32; 4] {
    let sums = [0.0; 4].map(F32::variable);
    for_range(0, *count, UNROLL, |first| {
        let load = |further: usize| {
            let (split, terms) = (first + further, [0.0; 4].map(F32::variable));
            when(split.lt(*count), || splits.index(split * *tasks + task, VECTOR_BYTES).reload_into(&terms));
            terms
        };
        for terms in std::array::from_fn::<_, UNROLL, _>(load) {
            sums.iter().zip(terms).for_each(|(&sum, term)| sum.set(sum + term));
        }
    });
    sums
}
