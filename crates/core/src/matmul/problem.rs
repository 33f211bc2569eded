//! The checks that turn a call into a problem. No path repeats them.

use super::{Activation, Captured, Epilogue};
use crate::check::{ensure_float, ensure_like, ensure_same_dtype};
use crate::quantized::{Block, Operand, Scale};
use crate::{DType, Result, View, ensure};

/// The largest M, N, K or batch size. Sums of two of them fit 32 bits.
pub const MAX_SIZE: usize = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Sizes {
    pub batch: [usize; 2],
    /// M.
    pub rows: usize,
    /// K. If it is 0 the accumulators are 0, and the epilogue still applies.
    pub depth: usize,
    /// N.
    pub columns: usize,
}

impl Sizes {
    /// In the batch.
    pub fn matrices(&self) -> usize {
        self.batch[0] * self.batch[1]
    }
}

/// A checked GEMM, without a place for its result.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    /// Of the operands that are not FP8. If both are, that of the results.
    pub dtype: DType,
    pub sizes: Sizes,
    /// (batch, batch, rows, depth), with any strides: 0 where it broadcasts, and on every axis of one element.
    pub a: View,
    /// (batch, batch, depth, columns), likewise.
    pub b: View,
    /// Of those of `a` and `b` that are FP8. Along K, no block is of one element.
    pub scales: [Option<Scale>; 2],
    /// Its views are (batch, batch, rows, columns), likewise, and of any float type.
    pub epilogue: Epilogue<View>,
    /// The result's type. A second result has the operands'.
    pub out_dtype: DType,
    /// Which of (batch, batch, rows, columns) the caller's output has.
    kept: [bool; 4],
    /// What the caller calls `a` and `b`.
    pub(super) names: [&'static str; 2],
}

/// See [`Problem::dtype`].
fn common_dtype(names: [&str; 2], operands: [Operand; 2]) -> Result<DType> {
    let mut first = None;
    for (name, Operand { data, .. }) in names.into_iter().zip(operands).filter(|(_, it)| it.scale.is_none()) {
        ensure!(data.dtype != DType::F8E4M3, Type, "expected {name} to be a Quantized, got FP8 with no scale");
        match first {
            Some((model, dtype)) => ensure_same_dtype(name, &data, model, dtype)?,
            None => ensure_float(name, &data)?,
        }
        first.get_or_insert((name, data.dtype));
    }
    Ok(first.map_or(DType::Bf16, |(_, dtype)| dtype))
}

impl Problem {
    /// `a · b` with the shapes of `torch.matmul`: leading axes broadcast, and a vector is a row of `a` or a column of
    /// `b`.
    pub fn matmul(a: impl Into<Operand>, b: impl Into<Operand>) -> Result<Self> {
        let b = b.into();
        Self::new(["a", "b"], a.into(), b, b.data.shape().len().saturating_sub(2))
    }

    /// `activation(x · weightᵀ + bias)`, where `weight` is (out, in) or (in).
    pub fn linear(
        x: impl Into<Operand>,
        weight: impl Into<Operand>,
        bias: Option<&View>,
        activation: Option<Activation>,
    ) -> Result<Self> {
        Self::fused(x, weight, None, &Epilogue::new(activation).with(Captured::Bias, bias.copied()))
    }

    /// [`Self::linear`] with any `epilogue`, whose views have the caller's shapes, and [a type](Self::giving).
    pub fn fused(
        x: impl Into<Operand>,
        weight: impl Into<Operand>,
        dtype: Option<DType>,
        epilogue: &Epilogue<View>,
    ) -> Result<Self> {
        let (weight, bias, activation) = (weight.into(), epilogue[Captured::Bias].as_ref(), epilogue.activation);
        let (shape, rank) = (weight.data.shape(), weight.data.shape().len());
        ensure!(matches!(rank, 1 | 2), Value, "expected weight of shape (out, in), got {shape:?}");
        let mut problem = Self::new(["x", "weight"], x.into(), weight, rank - 1)?.giving(dtype)?;
        problem.epilogue.activation = activation;
        if let Some(bias) = bias {
            let columns = problem.sizes.columns;
            problem.ensure_capturable(Captured::Bias, bias)?;
            let fits = matches!(bias.shape(), [] | [1]) || bias.shape() == [columns];
            ensure!(fits, Value, "expected bias of shape [{columns}] for weight's {shape:?}, got {:?}", bias.shape());
            problem.epilogue[Captured::Bias] = Some(problem.spread(bias)?);
        }
        let mut others = epilogue.iter().filter(|(which, _)| *which != Captured::Bias);
        others.try_fold(problem, |problem, (which, view)| problem.capturing(which, Some(view)))
    }

    /// With results in `dtype`, if it is given. Only two FP8 operands leave a choice, and their default is bf16.
    pub fn giving(self, dtype: Option<DType>) -> Result<Self> {
        let (own, dtype) = (self.dtype, dtype.unwrap_or(self.dtype));
        let fits = dtype == own || (dtype.is_float() && self.scales.iter().all(Option::is_some));
        ensure!(fits, Type, "expected a result of {own}, got one of {dtype}");
        Ok(Self { dtype, out_dtype: dtype, ..self })
    }

    /// An epilogue alone, on `sums` in place of a product: they are the bias of a GEMM with K = 0 in `dtype`.
    pub fn elementwise(name: &str, sums: &View, dtype: DType, activation: Option<Activation>) -> Result<Self> {
        ensure_float(name, sums)?;
        let (all_axes, rank) = (sums.broadcastable::<4>(), sums.shape().len());
        let &[outer, inner, rows, columns] = all_axes.shape() else { unreachable!("it has four axes") };
        let empty = |shape: &[usize]| View::new(name, 0, dtype, shape, &[0; 4]);
        let mut problem = Self::matmul(&empty(&[outer, inner, rows, 0])?, &empty(&[1, 1, 0, columns])?)?;
        problem.kept = [4, 3, 2, 1].map(|least| rank >= least);
        (problem.epilogue.activation, problem.epilogue[Captured::Bias]) = (activation, Some(all_axes));
        Ok(problem)
    }

    /// With `view` in the epilogue. It broadcasts to the result, which takes the type of a residual.
    pub fn capturing(mut self, which: Captured, view: Option<&View>) -> Result<Self> {
        let Some(view) = view else { return Ok(self) };
        self.ensure_capturable(which, view)?;
        let (name, layout) = (which.name(), self.output_layout()?);
        let (shape, whole) = (view.shape(), layout.shape());
        let fits = shape.iter().rev().zip(whole.iter().rev()).all(|(&own, &wanted)| own == 1 || own == wanted);
        ensure!(
            fits && shape.len() <= whole.len(),
            Value,
            "expected {name} of a shape that broadcasts to {whole:?}, got {shape:?}"
        );
        let mut axes = (0..whole.len()).map(|axis| (axis + shape.len()).checked_sub(whole.len()));
        let all_axes = view.rearranged(self.kept.map(|kept| if kept { axes.next().flatten() } else { None }));
        self.epilogue[which] = Some(self.spread(&all_axes)?);
        if which == Captured::Residual {
            self.out_dtype = view.dtype;
        }
        Ok(self)
    }

    fn ensure_capturable(&self, which: Captured, view: &View) -> Result<()> {
        let (name, dtype, wanted, model) = (which.name(), view.dtype, self.dtype, self.names[0]);
        let fits = dtype == wanted || dtype == DType::F32;
        ensure!(fits, Type, "expected {name} to be {wanted} like {model}, or float32, got {dtype}");
        Ok(())
    }

    /// `view`, which broadcasts to (batch, batch, rows, columns), with that shape.
    fn spread(&self, view: &View) -> Result<View> {
        let Sizes { batch, rows, columns, .. } = self.sizes;
        let shape = [batch[0], batch[1], rows, columns];
        View::new("out", view.address, view.dtype, &shape, view.broadcastable::<4>().strides())
    }

    /// The axis `inner` of `b` is K.
    pub(super) fn new(names: [&'static str; 2], a: Operand, b: Operand, inner: usize) -> Result<Self> {
        let ([left, right], dtype) = (names, common_dtype(names, [a, b])?);
        let is_turned = inner + 1 == b.data.shape().len();
        let scales = [a.scale, b.scale.map(|scale| if is_turned { scale.transposed() } else { scale })];
        let (a, b) = (a.data, b.data);
        let (a_shape, b_shape) = (a.shape(), b.shape());
        for (name, shape) in [(left, a_shape), (right, b_shape)] {
            ensure!(!shape.is_empty(), Value, "expected {name} to have at least one axis, got none");
        }
        let (a_rank, b_rank) = (a_shape.len(), b_shape.len());
        let depth = a_shape[a_rank - 1];
        ensure!(
            depth == b_shape[inner],
            Value,
            "expected equal inner sizes, got {depth} in {left} of shape {a_shape:?} and {} in {right} of shape \
             {b_shape:?}",
            b_shape[inner]
        );
        for ((name, scale), axis) in names.into_iter().zip(scales).zip([1, 0]) {
            ensure!(
                depth == 0 || scale.is_none_or(|scale| scale.blocks[axis] != Block::One),
                Unsupported,
                "expected {name} to have a scale for 128 or all of its {depth} inner elements, got one for each"
            );
        }
        let from_end = |rank: usize, back: usize| rank.checked_sub(back);
        let b_columns = from_end(b_rank, 2).map(|first| 2 * first + 1 - inner);
        let a = a.rearranged([4, 3, 2, 1].map(|back| from_end(a_rank, back)));
        let b = b.rearranged([from_end(b_rank, 4), from_end(b_rank, 3), Some(inner), b_columns]);
        let mut batch = [1; 2];
        for (extent, (&of_a, &of_b)) in batch.iter_mut().zip(a.shape().iter().zip(b.shape())) {
            ensure!(
                of_a == of_b || of_a == 1 || of_b == 1,
                Value,
                "expected batch axes that broadcast, got {left} of shape {a_shape:?} and {right} of shape {b_shape:?}"
            );
            *extent = if of_a == 1 { of_b } else { of_a };
        }
        let (rows, columns) = (a.shape()[2], b.shape()[3]);
        let matrices = batch[0].saturating_mul(batch[1]);
        for (what, size) in [("rows", rows), ("inner elements", depth), ("columns", columns), ("matrices", matrices)] {
            ensure!(size <= MAX_SIZE, Unsupported, "expected at most {MAX_SIZE} {what} in a matmul, got {size}");
        }
        let spread = |name, view: View| {
            let shape = [batch[0], batch[1], view.shape()[2], view.shape()[3]];
            View::new(name, view.address, view.dtype, &shape, view.broadcastable::<4>().strides())
        };
        Ok(Self {
            dtype,
            sizes: Sizes { batch, rows, depth, columns },
            a: spread(left, a)?,
            b: spread(right, b)?,
            scales,
            epilogue: Epilogue::default(),
            out_dtype: dtype,
            kept: [a_rank.max(b_rank) > 3, a_rank.max(b_rank) > 2, a_rank > 1, b_rank > 1],
            names,
        })
    }

    /// Contiguous, at address 0 and in the caller's shape, for whoever allocates the result.
    pub fn output_layout(&self) -> Result<View> {
        let Sizes { batch, rows, columns, .. } = self.sizes;
        let (mut shape, mut rank) = ([0; 4], 0);
        for (extent, _) in [batch[0], batch[1], rows, columns].into_iter().zip(self.kept).filter(|(_, kept)| *kept) {
            (shape[rank], rank) = (extent, rank + 1);
        }
        View::contiguous("out", 0, self.out_dtype, &shape[..rank])
    }

    /// The problem as its second result sees it, which has the operands' type.
    pub fn second(&self) -> Self {
        Self { out_dtype: self.dtype, ..*self }
    }

    /// An output in the caller's shape as (batch, batch, rows, columns).
    pub fn with_all_axes(&self, out: &View) -> Result<View> {
        ensure_like("out", out, &self.output_layout()?)?;
        let mut axes = 0..;
        Ok(out.rearranged(self.kept.map(|kept| if kept { axes.next() } else { None })))
    }
}
