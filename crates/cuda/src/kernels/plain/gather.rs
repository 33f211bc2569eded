//! Writes each element of a tensor as a sum of elements of another, in a fixed order. With one term that is a copy
//! between any strides, and with none it fills with zeros.

use undivided_ptx::launch::Kernel;
use undivided_ptx::{F32, Float, I32, SharedMemory, Target, for_range, grid, parameters, warp, when};

use super::{THREADS, TensorArguments, with_task};

/// How threads share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terms {
    /// A thread takes several elements.
    AtMostOne,
    /// A thread takes one element.
    Few,
    /// A block takes one element.
    Many,
}

/// Loads that a thread has in flight.
const DEPTH: usize = 8;

impl Terms {
    /// The threads that share a task, and the columns that it covers.
    pub fn task(self) -> (usize, usize) {
        match self {
            Self::AtMostOne => (8, 8 * DEPTH),
            Self::Few => (warp::LANES, warp::LANES),
            Self::Many => (THREADS, 1),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub source: Float,
    pub target: Float,
    pub terms: Terms,
}

parameters! {
    pub struct Arguments => Parameters {
        source: TensorArguments,
        target: TensorArguments,
        /// Of the target.
        extents: [i32; 4],
        /// Columns beyond the source's are zero.
        source_columns: i32,
        /// Of the axes that are summed over; the last should be the longest.
        term_extents: [i32; 3],
        term_strides: [i64; 3],
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("gather", target, |parameters, shared| {
            let ((threads, columns), extents) = (self.terms.task(), parameters.extents);
            with_task(threads, [extents[0], extents[1], extents[2], extents[3].div_ceil(columns)], |task| {
                let first = task[3] * columns + grid::thread() % threads.min(columns);
                let elements = (0..columns).step_by(threads).map(|offset| [task[0], task[1], task[2], first + offset]);
                let sums: Vec<_> = elements.map(|indices| (indices, self.sum(parameters, indices, shared))).collect();
                for (indices, sum) in sums {
                    let writes = indices[3].lt(extents[3]) & (grid::thread().eq(0) | (self.terms != Terms::Many));
                    when(writes, || parameters.target.at(&indices).store_float(self.target, sum));
                }
            });
        })
    }

    fn sum(&self, parameters: &Parameters, indices: [I32; 4], shared: &mut SharedMemory) -> F32 {
        let (start, exists) = (parameters.source.at(&indices), indices[3].lt(parameters.source_columns));
        let term = |at: &[I32], exists| {
            self.source.decode(start.strided(at, &parameters.term_strides).load_bits_if(exists, self.source.bytes()))
        };
        if self.terms == Terms::AtMostOne {
            return term(&[], exists);
        }
        let (own, sharers) = if self.terms == Terms::Many { (grid::thread(), THREADS) } else { (0.into(), 1) };
        let (sum, [outer, middle, inner]) = (F32::variable(0.0), parameters.term_extents);
        for_range(0, outer, 1, |outer| {
            for_range(0, middle, 1, |middle| {
                for_range(own, inner, sharers * DEPTH, |first| {
                    let ats = (0..DEPTH).map(|index| first + index * sharers);
                    let terms: Vec<F32> = ats.map(|at| term(&[outer, middle, at], exists & at.lt(inner))).collect();
                    sum.set(terms.into_iter().fold(sum, |sum, term| sum + term));
                });
            });
        });
        if self.terms == Terms::Few {
            return sum;
        }
        let (warps, of_warp) = (THREADS / warp::LANES, warp::reduce(sum, warp::LANES, |a, b| a + b));
        let sums = shared.take("sums", 4 * warps, 4);
        when(warp::lane().eq(0), || (sums + grid::thread() / warp::LANES * 4).store(of_warp));
        grid::sync_block();
        (0..warps).fold(0.0.into(), |sum, warp| sum + (sums + 4 * warp).load::<F32>())
    }
}
