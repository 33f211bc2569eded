//! RMSNorm and LayerNorm.

use crate::raw::{self, Allocating, NormCall, NormKind, View, preallocated};
use crate::{ApplyRotary, Result, Tensor, TensorView, TensorViewMut};

/// RMSNorm or LayerNorm over the last axis, with its gradients. Tensors are f16, bf16 or f32, with any strides, and
/// the arithmetic is in f32.
///
/// ```
/// use undivided::{Norm, TensorView};
///
/// let x = TensorView::from_slice(&[1f32, 1.0, -1.0, -1.0], &[1, 4])?;
/// let weight = TensorView::from_slice(&[1f32, 2.0, 3.0, 4.0], &[4])?;
/// let norm = Norm::rms().eps(0.0).weight(weight);
/// let (out, sum) = norm.forward_with_residual(x, x)?;
/// assert_eq!(out.to_vec::<f32>()?, [1.0, 2.0, -3.0, -4.0]);
///
/// let grad = TensorView::from_slice(&[8f32, 0.0, 0.0, 0.0], &[1, 4])?;
/// let gradients = norm.backward(grad, &sum, None)?;
/// assert_eq!(gradients.x.to_vec::<f32>()?, [3.0, -1.0, 1.0, 1.0]);
/// assert_eq!(gradients.weight.unwrap().to_vec::<f32>()?, [8.0, 0.0, 0.0, 0.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Norm<'a> {
    kind: NormKind,
    eps: f64,
    weight: Option<TensorView<'a>>,
    bias: Option<TensorView<'a>>,
    rotary: Option<ApplyRotary<'a>>,
}

/// What [`Norm::backward`] gives.
#[derive(Debug)]
#[non_exhaustive]
pub struct NormGradients {
    /// Of `x`, and also of a residual.
    pub x: Tensor,
    /// If there is a weight.
    pub weight: Option<Tensor>,
    /// If there is a bias.
    pub bias: Option<Tensor>,
}

impl<'a> Norm<'a> {
    /// `x / sqrt(mean(x²) + eps)`, with an eps of 10⁻⁶.
    pub fn rms() -> Self {
        Self { kind: NormKind::Rms, eps: 1e-6, weight: None, bias: None, rotary: None }
    }

    /// The same of `x − mean(x)`, with an eps of 10⁻⁵.
    pub fn layer() -> Self {
        Self { kind: NormKind::Layer, eps: 1e-5, ..Self::rms() }
    }

    /// What is added to the variance.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// A factor for each column, of any float type. More axes broadcast to those of `x`, as in adaptive LayerNorm.
    pub fn weight(self, weight: impl Into<TensorView<'a>>) -> Self {
        Self { weight: Some(weight.into()), ..self }
    }

    /// Added after the weight, whose shape it must have for [`Self::backward`].
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Rotates the result in the same pass: QK-norm with RoPE.
    pub fn rotary(self, rotary: ApplyRotary<'a>) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    fn call(&self, x: TensorView, residual: Option<TensorView>) -> Result<NormCall> {
        Ok(NormCall {
            residual: beside_x("residual", residual, x)?,
            weight: beside_x("weight", self.weight, x)?,
            bias: beside_x("bias", self.bias, x)?,
            rotation: self.rotary.map(|rotary| rotary.rotation(x)).transpose()?,
            ..NormCall::new(x.view, Some(self.kind), self.eps)
        })
    }

    /// The result has the type, the shape and the stride order of `x`.
    pub fn forward<'t>(&self, x: impl Into<TensorView<'t>>) -> Result<Tensor> {
        let x = x.into();
        forward(&self.call(x, None)?, x)
    }

    /// Writes the result into the caller's memory.
    pub fn forward_into<'t>(&self, x: impl Into<TensorView<'t>>, out: impl Into<TensorViewMut<'t>>) -> Result<()> {
        let x = x.into();
        forward_into(&self.call(x, None)?, x, out.into())
    }

    /// The norm of `x + residual`, and that sum.
    pub fn forward_with_residual<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        residual: impl Into<TensorView<'t>>,
    ) -> Result<(Tensor, Tensor)> {
        let x = x.into();
        let call = self.call(x, Some(residual.into()))?;
        // SAFETY: the inputs are borrowed and on the stream.
        let (out, sum) = unsafe { raw::norm(&mut Allocating(x.stream), &call, (), Some(())) }?;
        Ok((out, sum.expect("the sum had a place")))
    }

    /// The gradients, from that of the output. After [`Self::forward_with_residual`], `x` is the sum, and `grad_sum`
    /// its gradient if it has one.
    pub fn backward<'t>(
        &self,
        grad: impl Into<TensorView<'t>>,
        x: impl Into<TensorView<'t>>,
        grad_sum: Option<TensorView<'t>>,
    ) -> Result<NormGradients> {
        let x = x.into();
        let (grad, grad_sum) = (grad.into().beside("grad", "x", x.stream)?, beside_x("grad_sum", grad_sum, x)?);
        let (call, places) = (self.call(x, None)?, raw::NormGradients { x: (), weight: Some(()), bias: Some(()) });
        // SAFETY: the inputs are borrowed and on the stream.
        let found = unsafe { raw::norm_backward(&mut Allocating(x.stream), &call, &grad, grad_sum.as_ref(), places) }?;
        Ok(NormGradients { x: found.x, weight: found.weight, bias: found.bias })
    }
}

pub(crate) fn beside_x(name: &str, tensor: Option<TensorView>, x: TensorView) -> Result<Option<View>> {
    tensor.map(|tensor| tensor.beside(name, "x", x.stream)).transpose()
}

/// The views of `call` are borrowed, and on the stream of `x`.
pub(crate) fn forward(call: &NormCall, x: TensorView) -> Result<Tensor> {
    // SAFETY: as said above.
    unsafe { raw::norm(&mut Allocating(x.stream), call, (), None) }.map(|(out, _)| out)
}

pub(crate) fn forward_into(call: &NormCall, x: TensorView, out: TensorViewMut) -> Result<()> {
    let out = out.0.beside("out", "x", x.stream)?;
    // SAFETY: as for `forward`, and the output is borrowed exclusively.
    preallocated(x.stream, |caller| unsafe { raw::norm(caller, call, out, None) })
}
