//! The arithmetic on a line of vectors: a run of one row, or the same columns of as many rows as there are lanes.

use undivided_core::rowwise::Operation;

use crate::simd::math::{Exp, ln};
use crate::simd::{MAX_LANES, Simd, Vector, floats_mut, over_lanes};

/// Vectors that are summed in f32 before they join a sum in f64. More would let the error of equal terms pile up.
const SUMMED_IN_F32: usize = 32;

/// What the results need to know of each lane's row.
#[derive(Clone, Copy)]
pub struct Summary<V> {
    pub total: V,
    /// What a softmax's exponents are counted from. It is never −∞, so that a part that is all −∞ has a total of 0.
    pub largest: V,
}

pub struct Line<'a, S: Simd> {
    pub simd: S,
    pub operation: Operation,
    pub first: &'a mut [S::Vector],
    pub second: &'a [S::Vector],
    /// From one vector to the next.
    pub step: usize,
    pub count: usize,
    /// Whether each lane belongs to another row.
    pub across: bool,
    /// Runs of memory to prefetch during the sum, and the bytes of each to ask for at each vector.
    pub ahead: ([usize; 2], usize),
}

/// Evaluates to the sum of `$term` over the places `$at` of a line. No closure would be sure to be inlined.
macro_rules! total {
    ($line:expr, |$at:ident| $term:expr) => {{
        let (mut total, mut totals) = ([$line.simd.splat(0.0)], [0.0; MAX_LANES]);
        for start in (0..$line.count).step_by(SUMMED_IN_F32) {
            total = [$line.simd.splat(0.0)];
            for index in start..$line.count.min(start + SUMMED_IN_F32) {
                let $at = index * $line.step;
                for start in $line.ahead.0 {
                    $line.simd.prefetch(start.wrapping_add(index * $line.ahead.1));
                }
                total[0] = total[0] + $term;
            }
            if $line.count > SUMMED_IN_F32 {
                for (lane, wide) in floats_mut(&mut total).iter_mut().zip(&mut totals) {
                    *wide += f64::from(*lane);
                    *lane = *wide as f32;
                }
            }
        }
        if $line.across { total[0] } else { over_lanes::<S, false>(total[0]) }
    }};
}

impl<S: Simd> Line<'_, S> {
    /// See [`Summary::largest`].
    #[inline(always)]
    pub fn largest(&self) -> S::Vector {
        let mut largest = self.simd.splat(f32::MIN);
        if !self.operation.is_softmax() {
            return largest;
        }
        for index in 0..self.count {
            largest = self.first[index * self.step].max(largest);
        }
        if self.across { largest } else { over_lanes::<S, true>(largest) }
    }

    /// A softmax leaves its exponentials in the line.
    #[inline(always)]
    pub fn total(&mut self, largest: S::Vector) -> S::Vector {
        let exp = Exp::new(self.simd, 1.0);
        match self.operation {
            Operation::Softmax => total!(self, |at| {
                self.first[at] = exp.of(self.first[at] - largest);
                self.first[at]
            }),
            Operation::LogSoftmax => total!(self, |at| exp.of(self.first[at] - largest)),
            Operation::SoftmaxGradient => total!(self, |at| self.first[at] * self.second[at]),
            _ => total!(self, |at| self.first[at]),
        }
    }

    /// Leaves the results in the line. `summarised` says that the summary is this line's own.
    #[inline(always)]
    pub fn finish(&mut self, Summary { total, largest }: Summary<S::Vector>, summarised: bool) {
        let (simd, exp, step) = (self.simd, Exp::new(self.simd, 1.0), self.step);
        macro_rules! each {
            (|$value:ident, $at:pat_param| $result:expr) => {
                for index in 0..self.count {
                    let ($value, $at) = (self.first[index * step], index * step);
                    self.first[index * step] = $result;
                }
            };
        }
        match self.operation {
            Operation::Softmax => {
                let factor = simd.splat(1.0) / total;
                match summarised {
                    true => each!(|power, _| power * factor),
                    false => each!(|x, _| exp.of(x - largest) * factor),
                }
            }
            Operation::LogSoftmax => {
                let log_total = ln(simd, total);
                each!(|x, _| x - largest - log_total);
            }
            Operation::SoftmaxGradient => each!(|grad, at| self.second[at] * (grad - total)),
            Operation::LogSoftmaxGradient => each!(|grad, at| grad - exp.of(self.second[at]) * total),
            Operation::Add => each!(|x, at| x + self.second[at]),
            Operation::Sum | Operation::Activate(_) | Operation::ActivationGradient(_) => {}
        }
    }
}
