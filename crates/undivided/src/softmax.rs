//! Softmax and log-softmax.

use crate::raw::{self, Allocating, preallocated};
use crate::{Algorithm, Result, Tensor, TensorView, TensorViewMut};

/// The softmax of `x` along the axis `dim`; a negative one counts from the end. [`Softmax`] has the options.
pub fn softmax<'t>(x: impl Into<TensorView<'t>>, dim: isize) -> Result<Tensor> {
    Softmax::new().dim(dim).forward(x)
}

/// The logarithm of [`softmax`], which stays accurate where that is tiny.
pub fn log_softmax<'t>(x: impl Into<TensorView<'t>>, dim: isize) -> Result<Tensor> {
    Softmax::new().dim(dim).log(true).forward(x)
}

/// Softmax with its options, and its gradient. Tensors are f16, bf16 or f32, with any strides.
///
/// As in torch, a row that holds NaN or +∞, or nothing but −∞, comes out as NaN.
///
/// ```
/// use undivided::{Softmax, TensorView};
///
/// let x = TensorView::from_slice(&[5f32, 0.0, 5.0, f32::NEG_INFINITY], &[2, 2])?;
/// let softmax = Softmax::new().dim(0);
/// let out = softmax.forward(x)?;
/// assert_eq!(out.to_vec::<f32>()?, [0.5, 1.0, 0.5, 0.0]);
///
/// let grad = TensorView::from_slice(&[4f32, 1.0, 0.0, 1.0], &[2, 2])?;
/// assert_eq!(softmax.backward(grad, &out)?.to_vec::<f32>()?, [1.0, 0.0, -1.0, 0.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Softmax(raw::Softmax);

impl Default for Softmax {
    fn default() -> Self {
        Self::new()
    }
}

impl Softmax {
    /// Along the last axis.
    pub fn new() -> Self {
        Self(raw::Softmax { dim: -1, log: false, algorithm: None })
    }

    /// The axis whose elements sum to one. A negative one counts from the end.
    pub fn dim(self, dim: isize) -> Self {
        Self(raw::Softmax { dim: dim as i64, ..self.0 })
    }

    /// Gives the logarithms.
    pub fn log(self, log: bool) -> Self {
        Self(raw::Softmax { log, ..self.0 })
    }

    /// Forces an algorithm. By default the shape picks it.
    pub fn algorithm(self, algorithm: impl Into<Option<Algorithm>>) -> Self {
        Self(raw::Softmax { algorithm: algorithm.into(), ..self.0 })
    }

    /// The result has the type, the shape and the stride order of `x`.
    pub fn forward<'t>(&self, x: impl Into<TensorView<'t>>) -> Result<Tensor> {
        let x = x.into();
        // SAFETY: the input is borrowed and on the stream.
        unsafe { raw::softmax(&mut Allocating(x.stream), self.0, &x.view, ()) }
    }

    /// Writes the result into the caller's memory.
    pub fn forward_into<'t>(&self, x: impl Into<TensorView<'t>>, out: impl Into<TensorViewMut<'t>>) -> Result<()> {
        let x = x.into();
        let out = out.into().0.beside("out", "x", x.stream)?;
        // SAFETY: both views are borrowed and on the stream, and the output is borrowed exclusively.
        preallocated(x.stream, |caller| unsafe { raw::softmax(caller, self.0, &x.view, out) })
    }

    /// The gradient of `x`, from the forward pass's `out` and its gradient.
    pub fn backward<'t>(&self, grad: impl Into<TensorView<'t>>, out: impl Into<TensorView<'t>>) -> Result<Tensor> {
        let out = out.into();
        let grad = grad.into().beside("grad", "out", out.stream)?;
        // SAFETY: the inputs are borrowed and on the stream.
        unsafe { raw::softmax_backward(&mut Allocating(out.stream), self.0, &grad, &out.view, ()) }
    }

    /// Writes the gradient of `x` into the caller's memory.
    pub fn backward_into<'t>(
        &self,
        grad: impl Into<TensorView<'t>>,
        out: impl Into<TensorView<'t>>,
        dx: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        let TensorView { view: out, stream, .. } = out.into();
        let (grad, dx) = (grad.into().beside("grad", "out", stream)?, dx.into().0.beside("dx", "out", stream)?);
        // SAFETY: every view is borrowed and on the stream, and the gradient is borrowed exclusively.
        preallocated(stream, |caller| unsafe { raw::softmax_backward(caller, self.0, &grad, &out, dx) })
    }
}
