//! Copies a GEMM operand of any alignment and strides into aligned, zero-padded rows.

use undivided_ptx::launch::Kernel;
use undivided_ptx::{I32, Target, parameters, warp, when};

use super::{TensorArguments, with_task};

/// Words that a thread has in flight.
const UNROLL: usize = 16;
/// The part of a row that one warp copies.
pub const TASK_BYTES: usize = 4 * UNROLL * warp::LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Of an element: 1, 2 or 4.
    pub bytes: usize,
}

parameters! {
    pub struct Arguments => Parameters {
        source: TensorArguments,
        target: TensorArguments,
        /// Of the target.
        extents: [i32; 4],
        source_columns: i32,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("realign", target, |Parameters { source, target, extents, source_columns }, _| {
            let (columns, in_word) = (TASK_BYTES / self.bytes, 4 / self.bytes);
            with_task(warp::LANES, [extents[0], extents[1], extents[2], extents[3].div_ceil(columns)], |task| {
                let first = [task[0], task[1], task[2], task[3] * columns + warp::lane() * in_word];
                let (from, to, left) = (source.at(&first), target.at(&first), *source_columns - first[3]);
                let element = |at: usize| (from + source.strides[3] * at as i64).load_bits_if(left.gt(at), self.bytes);
                let starts = (0..columns).step_by(warp::LANES * in_word);
                let words: Vec<(usize, Vec<I32>)> =
                    starts.map(|at| (at, (at..at + in_word).map(element).collect())).collect();
                for (at, elements) in words {
                    let shift = (8 * self.bytes).min(16);
                    let word = elements.into_iter().rev().fold(I32::from(0), |word, element| word << shift | element);
                    when((extents[3] - first[3]).gt(at), || to.index(at, self.bytes).store(word));
                }
            });
        })
    }
}
