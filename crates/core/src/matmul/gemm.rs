//! A problem together with its output, in the simplest form that it has.

use super::{Activation, MAX_SIZE, Problem, Sizes};
use crate::{DType, Result, View};

/// `out = activation(a · b + bias)`, accumulated in f32 and rounded once. Every element of `out` is written, none read.
///
/// Where the matrices of a batch share `b` and follow each other evenly, they have become the rows of one.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub dtype: DType,
    pub sizes: Sizes,
    /// (batch, batch, rows, depth), with any strides: 0 where it broadcasts, and on every axis of one element.
    pub a: View,
    /// (batch, batch, depth, columns), likewise.
    pub b: View,
    /// (columns), in the operands' type or f32, with any stride.
    pub bias: Option<View>,
    pub activation: Option<Activation>,
    /// (batch, batch, rows, columns), with any strides. It overlaps neither itself nor an input.
    pub out: View,
}

impl Gemm {
    /// `out` has the caller's shape.
    pub fn new(problem: &Problem, out: &View) -> Result<Self> {
        let Problem { dtype, sizes, a, b, bias, activation, names, .. } = *problem;
        let all_axes = problem.with_all_axes(out)?;
        let inputs = [(names[0], Some(&a)), (names[1], Some(&b)), ("bias", bias.as_ref())];
        let given = inputs.into_iter().filter_map(|(name, input)| Some((name, input?.footprint())));
        out.footprint().ensure_writable_beside(given)?;
        let gemm = Self { dtype, sizes, a, b, bias, activation, out: all_axes };
        [1, 0].into_iter().try_fold(gemm, Self::with_batch_in_rows)
    }

    /// Whether there is nothing to write.
    pub fn is_empty(&self) -> bool {
        self.out.elements() == 0
    }

    /// With the batch's `axis` folded into the rows, if the strides allow it.
    fn with_batch_in_rows(self, axis: usize) -> Result<Self> {
        let (entries, rows) = (self.sizes.batch[axis], self.sizes.rows);
        let even = |view: &View| rows == 1 || view.strides()[axis] == view.strides()[2] * rows as isize;
        let folds = entries > 1 && entries * rows <= MAX_SIZE && self.b.strides()[axis] == 0;
        if !(folds && even(&self.a) && even(&self.out)) {
            return Ok(self);
        }
        let folded = |view: &View, has_rows: bool| {
            let (mut shape, mut strides) = ([0; 4], [0; 4]);
            shape.copy_from_slice(view.shape());
            strides.copy_from_slice(view.strides());
            if has_rows {
                (shape[2], strides[2]) = (entries * rows, strides[if rows == 1 { axis } else { 2 }]);
            }
            (shape[axis], strides[axis]) = (1, 0);
            View::new("out", view.address, view.dtype, &shape, &strides)
        };
        let mut sizes = Sizes { rows: entries * rows, ..self.sizes };
        sizes.batch[axis] = 1;
        Ok(Self { sizes, a: folded(&self.a, true)?, b: folded(&self.b, false)?, out: folded(&self.out, true)?, ..self })
    }
}
