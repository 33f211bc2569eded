//! GEMMs.

use crate::raw::{self, Allocating, Caller, Captured, Epilogue, Outcome, preallocated};
use crate::{Activation, Operand, Result, Tensor, TensorView, TensorViewMut};

/// `a · b`, accumulated in f32, as a new contiguous tensor.
///
/// Both are f16, bf16 or f32, with any strides. The last two axes are the matrices, and those before them broadcast. A
/// vector is a row of `a` or a column of `b`, and the result lacks that axis.
///
/// ```
/// # use undivided::{TensorView, matmul};
/// let a = TensorView::from_slice(&[1f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// assert_eq!(matmul(a, a.transpose(0, 1)?)?.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn matmul<'t>(a: impl Into<TensorView<'t>>, b: impl Into<TensorView<'t>>) -> Result<Tensor> {
    let a = a.into();
    // SAFETY: the inputs are borrowed and on the stream.
    unsafe { raw::matmul(&mut Allocating(a.stream), &a.view, &b.into().beside("b", "a", a.stream)?, ()) }
}

/// Like [`matmul`], into the caller's memory, which may have any strides.
pub fn matmul_into<'t>(
    a: impl Into<TensorView<'t>>,
    b: impl Into<TensorView<'t>>,
    out: impl Into<TensorViewMut<'t>>,
) -> Result<()> {
    let a = a.into();
    let (b, out) = (b.into().beside("b", "a", a.stream)?, out.into().0.beside("out", "a", a.stream)?);
    // SAFETY: every view is borrowed and on the stream, and the output is borrowed exclusively.
    preallocated(a.stream, |caller| unsafe { raw::matmul(caller, &a.view, &b, out) })
}

/// A linear layer: `residual + scale · activation(x · weightᵀ + bias)` in one kernel, rounded once.
///
/// `x` is (…, in), and `weight` is (out, in). Either may be [`Quantized`](crate::Quantized).
///
/// ```
/// # use undivided::{Activation, Linear, TensorView};
/// let x = TensorView::from_slice(&[1f32, 2.0], &[1, 2])?;
/// let weight = TensorView::from_slice(&[1f32, 1.0, -1.0, -1.0], &[2, 2])?;
/// let bias = TensorView::from_slice(&[0.5f32, 0.5], &[2])?;
/// let out = Linear::new().bias(bias).activation(Activation::Relu).forward(x, weight)?;
/// assert_eq!(out.to_vec::<f32>()?, [3.5, 0.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Linear<'a> {
    epilogue: Epilogue<TensorView<'a>>,
}

impl<'a> Linear<'a> {
    /// The product alone.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a term to each column. It is (out), in `x`'s type or f32.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        self.capturing(Captured::Bias, bias.into())
    }

    /// Applies a function to each element of the result, after the bias.
    pub fn activation(mut self, activation: Activation) -> Self {
        self.epilogue.activation = Some(activation);
        self
    }

    /// Multiplies the result after the activation, as by a gate for each column or a factor for each row. It broadcasts
    /// to the result, and is in `x`'s type or f32.
    pub fn scale(self, scale: impl Into<TensorView<'a>>) -> Self {
        self.capturing(Captured::Scale, scale.into())
    }

    /// Is added last. It broadcasts to the result, and is in `x`'s type or f32. The result takes its type.
    pub fn residual(self, residual: impl Into<TensorView<'a>>) -> Self {
        self.capturing(Captured::Residual, residual.into())
    }

    fn capturing(self, which: Captured, tensor: TensorView<'a>) -> Self {
        Self { epilogue: self.epilogue.with(which, Some(tensor)) }
    }

    /// The result, which is contiguous.
    pub fn forward<'t>(&self, x: impl Into<Operand<'t>>, weight: impl Into<Operand<'t>>) -> Result<Tensor> {
        let x = x.into();
        self.run(&mut Allocating(x.data.stream), x, weight.into(), ())
    }

    /// Writes the result into the caller's memory, which may have any strides.
    pub fn forward_into<'t>(
        &self,
        x: impl Into<Operand<'t>>,
        weight: impl Into<Operand<'t>>,
        out: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        let x = x.into();
        let out = out.into().0.beside("out", "x", x.data.stream)?;
        preallocated(x.data.stream, |caller| self.run(caller, x, weight.into(), out))
    }

    /// `out` is new, or borrowed exclusively and on the stream of `x`.
    fn run<C: Caller>(&self, caller: &mut C, x: Operand, weight: Operand, out: C::Place) -> Outcome<C> {
        let stream = x.data.stream;
        let operands = [x.beside("x", "x", stream)?, weight.beside("weight", "x", stream)?];
        let epilogue = self.epilogue.try_map(|which, tensor| tensor.beside(which.name(), "x", stream))?;
        // SAFETY: the inputs are borrowed and on the stream.
        unsafe { raw::fused_linear(caller, operands, None, &epilogue, out, None) }.map(|(out, _)| out)
    }
}
