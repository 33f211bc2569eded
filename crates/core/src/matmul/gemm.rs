//! A problem together with its output, in the simplest form that it has.

use super::{Captured, Epilogue, Groups, MAX_SIZE, Problem, Sizes};
use crate::quantized::{Block, Scale};
use crate::{DType, Result, View};

/// `out = epilogue(a · b)`, accumulated in f32 and rounded once. Every element of `out` is written.
///
/// Where the matrices of a batch share `b` and follow each other evenly, they have become the rows of one.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    /// As [`Problem::dtype`].
    pub dtype: DType,
    pub sizes: Sizes,
    /// (batch, batch, rows, depth), with any strides: 0 where it broadcasts, and on every axis of one element.
    pub a: View,
    /// (batch, batch, depth, columns), likewise.
    pub b: View,
    /// As [`Problem::scales`]. Those of a gathered operand are its source's.
    pub scales: [Option<Scale>; 2],
    /// Its views are (batch, batch, rows, columns), likewise.
    pub epilogue: Epilogue<View>,
    /// (batch, batch, rows, columns), with any strides. It overlaps neither itself nor an input, unless it is the
    /// residual itself.
    pub out: View,
    /// The epilogue's second result, likewise.
    pub second: Option<View>,
    /// If given, the batch's second axis counts groups, and each matrix is cut to its own.
    pub groups: Option<Groups>,
}

impl Gemm {
    /// `out` has the caller's shape.
    pub fn new(problem: &Problem, out: &View) -> Result<Self> {
        Self::with_second(problem, out, None)
    }

    pub fn with_second(problem: &Problem, out: &View, second: Option<&View>) -> Result<Self> {
        let Problem { dtype, sizes, a, b, scales, epilogue, names, .. } = *problem;
        let out_axes = problem.with_all_axes(out)?;
        let second_axes = second.map(|it| problem.second().with_all_axes(it)).transpose()?;
        let gemm = Self { dtype, sizes, a, b, scales, epilogue, out: out_axes, second: second_axes, groups: None };
        let in_place = gemm.is_in_place().then_some(Captured::Residual);
        let inputs = || {
            let captured = epilogue.iter().filter(|(which, _)| Some(*which) != in_place);
            let all = [(names[0], &a), (names[1], &b)].into_iter().chain(captured.map(|(it, view)| (it.name(), view)));
            let all = all.chain(scales.iter().flatten().map(|scale| ("a scale", &scale.view)));
            all.map(|(name, view)| (name, view.footprint()))
        };
        out.footprint().ensure_writable_beside(inputs())?;
        if let Some(second) = second {
            second.footprint().ensure_writable_beside(inputs().chain([("the first result", out.footprint())]))?;
        }
        [1, 0].into_iter().try_fold(gemm, Self::with_batch_in_rows)
    }

    /// Whether `out` is the residual. Then no element may be computed twice.
    pub fn is_in_place(&self) -> bool {
        self.epilogue[Captured::Residual].is_some_and(|it| it.broadcastable::<4>() == self.out.broadcastable::<4>())
    }

    /// `a` or `b` as it lies in memory. A gathered one has the rows of its source.
    pub fn stored(&self, operand: usize) -> View {
        match self.groups.and_then(|groups| groups.gather) {
            Some(gather) if gather.operand == operand => gather.source,
            _ => [self.a, self.b][operand],
        }
    }

    /// Whether an operand is FP8.
    pub fn has_scales(&self) -> bool {
        self.scales.iter().any(Option::is_some)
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
        let [of_a, of_b] = self.scales;
        let folds = folds
            && of_a.is_none_or(|scale| scale.blocks[0] != Block::Of128 && even(&scale.view))
            && of_b.is_none_or(|scale| scale.view.strides()[axis] == 0);
        let captured = self.epilogue.iter().map(|(_, view)| view);
        if !(folds && [&self.a, &self.out].into_iter().chain(&self.second).chain(captured).all(even)) {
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
        let by_row = |Scale { view, blocks }| -> Result<_> {
            Ok(Scale { view: folded(&view, true)?, blocks: [Block::One, blocks[1]] })
        };
        Ok(Self {
            sizes,
            scales: [of_a.map(by_row).transpose()?, of_b],
            a: folded(&self.a, true)?,
            b: folded(&self.b, false)?,
            epilogue: self.epilogue.try_map(|_, view| folded(view, true))?,
            out: folded(&self.out, true)?,
            second: self.second.map(|second| folded(&second, true)).transpose()?,
            ..self
        })
    }
}
