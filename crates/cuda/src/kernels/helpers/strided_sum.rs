//! Sums a strided tensor over up to three axes, in a fixed order. With one term it is a copy or a cast between any
//! strides, and with none a fill with zeros.

use undivided_ptx::launch::Kernel;
use undivided_ptx::{F32, Float, I32, Pointer, Pred, SharedMemory, Target, for_range, grid, parameters, warp, when};

use super::{THREADS, TensorArguments, with_task};

/// The terms in each sum, which decide how threads share the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Terms {
    /// A thread takes eight elements.
    AtMostOne,
    /// A thread takes four elements: computing an index costs more than one short sum.
    Few,
    /// A block takes one element.
    Many,
}

/// Loads that a thread has in flight.
const UNROLL: usize = 8;

impl Terms {
    /// The threads that share a task, and the columns that it covers.
    pub fn task(self) -> (usize, usize) {
        match self {
            Self::AtMostOne => (8, 8 * UNROLL),
            Self::Few => (16, 64),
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
        super::build::<Arguments>("strided_sum", target, |parameters, shared| {
            let ((threads, columns), extents) = (self.terms.task(), parameters.extents);
            with_task(threads, [extents[0], extents[1], extents[2], extents[3].div_ceil(columns)], |task| {
                let first = task[3] * columns + grid::thread() % threads.min(columns);
                let at = |offset| [task[0], task[1], task[2], first + offset];
                let elements: Vec<_> = (0..columns).step_by(threads).map(at).collect();
                for (&indices, sum) in elements.iter().zip(self.sums(parameters, &elements, shared)) {
                    let writes = indices[3].lt(extents[3]) & (grid::thread().eq(0) | (self.terms != Terms::Many));
                    when(writes, || parameters.target.at(&indices).store_float(self.target, sum));
                }
            });
        })
    }

    fn sums(&self, parameters: &Parameters, elements: &[[I32; 4]], shared: &mut SharedMemory) -> Vec<F32> {
        let sources: Vec<_> =
            elements.iter().map(|at| (parameters.source.at(at), at[3].lt(parameters.source_columns))).collect();
        let terms = |at: &[I32], is_term: Pred| -> Vec<F32> {
            let load = |&(start, exists): &(Pointer, Pred)| {
                start.strided(at, &parameters.term_strides).load_bits_if(exists & is_term, self.source.bytes())
            };
            sources.iter().map(|source| self.source.decode(load(source))).collect()
        };
        if self.terms == Terms::AtMostOne {
            return terms(&[], true.into());
        }
        let (own, threads) = if self.terms == Terms::Many { (grid::thread(), THREADS) } else { (0.into(), 1) };
        let sums: Vec<_> = elements.iter().map(|_| F32::variable(0.0)).collect();
        let [outer, middle, inner] = parameters.term_extents;
        for_range(0, outer, 1, |outer| {
            for_range(0, middle, 1, |middle| {
                for_range(own, inner, threads * UNROLL, |first| {
                    let ats = (0..UNROLL).map(|index| first + index * threads);
                    let loaded: Vec<_> = ats.map(|at| terms(&[outer, middle, at], at.lt(inner))).collect();
                    for (element, sum) in sums.iter().enumerate() {
                        sum.set(loaded.iter().fold(*sum, |sum, terms| sum + terms[element]));
                    }
                });
            });
        });
        if self.terms == Terms::Few { sums } else { vec![sum_over_block(sums[0], shared)] }
    }
}

fn sum_over_block(sum: F32, shared: &mut SharedMemory) -> F32 {
    let (warps, of_warp) = (THREADS / warp::LANES, warp::sum(sum));
    let sums = shared.take("sums", 4 * warps, 4);
    when(warp::lane().eq(0), || (sums + grid::thread() / warp::LANES * 4).store(of_warp));
    grid::sync_block();
    (0..warps).fold(0.0.into(), |sum, warp| sum + (sums + 4 * warp).load::<F32>())
}
