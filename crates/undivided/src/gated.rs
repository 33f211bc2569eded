//! The gated linear layer of SwiGLU and GeGLU.

use undivided_core::ensure;

use crate::raw::{self, Allocating, Captured, Epilogue, Gated, preallocated};
use crate::{Activation, Linear, Operand, Result, Tensor, TensorView, TensorViewMut, matmul};

/// `activation(x · gate_weightᵀ) · (x · up_weightᵀ)`, with the gate applied in a GEMM's epilogue.
///
/// `x` is (…, in), and both weights are (out, in). Without a backward pass, any may be [`Quantized`](crate::Quantized).
///
/// ```
/// # use undivided::{Activation, GatedLinear, TensorView};
/// let x = TensorView::from_slice(&[1f32, 2.0], &[1, 2])?;
/// let gate = TensorView::from_slice(&[1f32, 1.0, -1.0, -1.0], &[2, 2])?;
/// let up = TensorView::from_slice(&[2f32, 0.0, 2.0, 0.0], &[2, 2])?;
/// let layer = GatedLinear::new(gate, up).activation(Activation::Relu);
/// let (out, saved) = layer.forward_saving(x)?;
/// assert_eq!(out.to_vec::<f32>()?, [6.0, 0.0]);
/// let gradients = layer.backward(x, &saved, TensorView::from_slice(&[1f32, 1.0], &[1, 2])?)?;
/// assert_eq!(gradients.x.to_vec::<f32>()?, [8.0, 2.0]);
/// assert_eq!(gradients.up_weight.to_vec::<f32>()?, [3.0, 6.0, 0.0, 0.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GatedLinear<'a> {
    gate_weight: Operand<'a>,
    up_weight: Operand<'a>,
    activation: Activation,
}

/// What [`GatedLinear::backward`] needs of the forward pass: the two products.
#[derive(Debug)]
pub struct PreActivations {
    gate: Tensor,
    up: Tensor,
}

/// The gradients of a [`GatedLinear`].
#[derive(Debug)]
pub struct GatedGradients {
    /// Of the input.
    pub x: Tensor,
    /// Of the gate's weight.
    pub gate_weight: Tensor,
    /// Of the other weight.
    pub up_weight: Tensor,
}

impl<'a> GatedLinear<'a> {
    /// With SiLU, as in Llama.
    pub fn new(gate_weight: impl Into<Operand<'a>>, up_weight: impl Into<Operand<'a>>) -> Self {
        Self { gate_weight: gate_weight.into(), up_weight: up_weight.into(), activation: Activation::Silu }
    }

    /// The function of the gate.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// The result, which is contiguous.
    pub fn forward<'t>(&self, x: impl Into<Operand<'t>>) -> Result<Tensor> {
        Ok(self.allocating(x.into(), None)?.out)
    }

    /// Writes the result into the caller's memory, which may have any strides.
    pub fn forward_into<'t>(&self, x: impl Into<Operand<'t>>, out: impl Into<TensorViewMut<'t>>) -> Result<()> {
        let x = x.into();
        let (operands, x) = (self.operands(x)?, x.data);
        let out = out.into().0.beside("out", "x", x.stream)?;
        let gate = Tensor::unwritten(&raw::View::contiguous("out", 0, out.dtype, out.shape())?, x.stream)?;
        let places = Gated { out, gate: gate.view().view, up: None };
        // SAFETY: every view is borrowed and on the stream, and the results are ours or borrowed exclusively.
        preallocated(x.stream, |caller| unsafe { raw::gated_linear(caller, operands, None, self.activation, places) })
    }

    /// The result, and what the backward pass needs.
    pub fn forward_saving<'t>(&self, x: impl Into<TensorView<'t>>) -> Result<(Tensor, PreActivations)> {
        let Gated { out, gate, up } = self.allocating(x.into().into(), Some(()))?;
        Ok((out, PreActivations { gate, up: up.expect("it was given a place") }))
    }

    /// The gradients, from `grad`, that of the result. Here `x` is a matrix.
    pub fn backward<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        saved: &PreActivations,
        grad: impl Into<TensorView<'t>>,
    ) -> Result<GatedGradients> {
        let (x, gate, up) = (x.into(), saved.gate.view(), saved.up.view());
        let (grad, shape) = (grad.into().beside("grad", "x", x.stream)?, up.view.shape());
        ensure!(x.view.shape().len() == 2, Value, "expected x of shape (rows, in), got {:?}", x.view.shape());
        ensure!(grad.shape() == shape, Value, "expected grad of shape {shape:?}, got {:?}", grad.shape());
        let epilogue =
            Epilogue::new(Some(self.activation)).with(Captured::Gate, Some(gate)).with(Captured::Up, Some(up));
        let epilogue = epilogue.try_map(|_, tensor| tensor.beside("saved", "x", x.stream))?;
        // SAFETY: the inputs are borrowed and on the stream.
        let (d_up, d_gate) =
            unsafe { raw::elementwise(&mut Allocating(x.stream), &grad, x.view.dtype, &epilogue, (), Some(())) }?;
        let d_gate = d_gate.expect("it was given a place");
        let through_gate = matmul(&d_gate, self.gate_weight.data)?;
        Ok(GatedGradients {
            x: Linear::new().residual(&through_gate).forward(&d_up, self.up_weight.data.transpose(0, 1)?)?,
            gate_weight: matmul(d_gate.view().transpose(0, 1)?, x)?,
            up_weight: matmul(d_up.view().transpose(0, 1)?, x)?,
        })
    }

    fn operands(&self, x: Operand) -> Result<[raw::Operand; 3]> {
        let beside = |name, operand: Operand| operand.beside(name, "x", x.data.stream);
        Ok([beside("x", x)?, beside("gate_weight", self.gate_weight)?, beside("up_weight", self.up_weight)?])
    }

    fn allocating(&self, x: Operand, up: Option<()>) -> Result<Gated<Tensor>> {
        let (operands, places) = (self.operands(x)?, Gated { out: (), gate: (), up });
        // SAFETY: the inputs are borrowed and on the stream.
        unsafe { raw::gated_linear(&mut Allocating(x.data.stream), operands, None, self.activation, places) }
    }
}
