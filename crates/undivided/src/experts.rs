//! The grouped GEMM, and mixtures of experts.

use crate::raw::{self, Allocating, ExpertTensors, View, preallocated};
use crate::{Activation, Operand, Result, Tensor, TensorView, TensorViewMut};

/// A GEMM for each group of rows. `offsets` holds the groups' ends as int32, on the tensors' device.
///
/// | `a` | `b` | The result |
/// |---|---|---|
/// | (rows, k) | (groups, k, n) | (rows, n). Rows beyond the last offset are 0. Either may be [`Quantized`](crate::Quantized) |
/// | (m, rows) | (rows, n) | (groups, m, n), as for the gradient of such a `b` |
///
/// ```
/// # use undivided::{TensorView, grouped_matmul};
/// let a = TensorView::from_slice(&[1f32, 2.0, 3.0], &[3, 1])?;
/// let b = TensorView::from_slice(&[10f32, 100.0], &[2, 1, 1])?;
/// let offsets = TensorView::from_slice(&[1i32, 2], &[2])?;
/// assert_eq!(grouped_matmul(a, b, offsets)?.to_vec::<f32>()?, [10.0, 200.0, 0.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn grouped_matmul<'t>(
    a: impl Into<Operand<'t>>,
    b: impl Into<Operand<'t>>,
    offsets: impl Into<TensorView<'t>>,
) -> Result<Tensor> {
    let a = a.into();
    let (operands, a) = ([a.beside("a", "a", a.data.stream)?, b.into().beside("b", "a", a.data.stream)?], a.data);
    let offsets = offsets.into().beside("offsets", "a", a.stream)?;
    // SAFETY: the inputs are borrowed and on the stream.
    unsafe { raw::grouped_matmul(&mut Allocating(a.stream), operands, &offsets, ()) }
}

/// [`grouped_matmul`] into the caller's memory, which may have any strides.
pub fn grouped_matmul_into<'t>(
    a: impl Into<Operand<'t>>,
    b: impl Into<Operand<'t>>,
    offsets: impl Into<TensorView<'t>>,
    out: impl Into<TensorViewMut<'t>>,
) -> Result<()> {
    let a = a.into();
    let (operands, a) = ([a.beside("a", "a", a.data.stream)?, b.into().beside("b", "a", a.data.stream)?], a.data);
    let offsets = offsets.into().beside("offsets", "a", a.stream)?;
    let out = out.into().0.beside("out", "a", a.stream)?;
    // SAFETY: every view is borrowed and on the stream, and the result exclusively.
    preallocated(a.stream, |caller| unsafe { raw::grouped_matmul(caller, operands, &offsets, out) })
}

/// A mixture of gated MLPs. Each token's result is the sum of its chosen experts' results, each times its weight.
///
/// ```
/// # use undivided::{Activation, Experts, Routing, TensorView};
/// let gate_up = TensorView::from_slice(&[1f32, 2.0, 1.0, 3.0], &[2, 2, 1])?;
/// let down = TensorView::from_slice(&[1f32, 10.0], &[2, 1, 1])?;
/// let layer = Experts::new(gate_up, down).activation(Activation::Relu);
/// let x = TensorView::from_slice(&[1f32], &[1, 1])?;
/// let routing = Routing {
///     ids: TensorView::from_slice(&[1i64, 0], &[1, 2])?,
///     weights: TensorView::from_slice(&[0.5f32, 0.25], &[1, 2])?,
/// };
/// let (out, saved) = layer.forward_saving(x, routing)?;
/// assert_eq!(out.to_vec::<f32>()?, [15.5]);
/// let gradients = layer.backward(x, routing, &saved, x)?;
/// assert_eq!(gradients.expert_weights.to_vec::<f32>()?, [30.0, 2.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Experts<'a> {
    gate_up_weight: Operand<'a>,
    down_weight: Operand<'a>,
    activation: Activation,
    is_fp8: bool,
}

/// The experts that each token chose. Both are (tokens, top_k).
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    /// Of int32 or int64. One that names no expert adds nothing.
    pub ids: TensorView<'a>,
    /// Of any float type.
    pub weights: TensorView<'a>,
}

/// What [`Experts::backward`] needs of the forward pass: the pre-activations.
#[derive(Debug)]
pub struct ExpertActivations(Tensor);

/// The gradients of [`Experts`].
#[derive(Debug)]
pub struct ExpertGradients {
    /// Of the input.
    pub x: Tensor,
    /// Of the first weight.
    pub gate_up_weight: Tensor,
    /// Of the second weight.
    pub down_weight: Tensor,
    /// Of [`Routing::weights`].
    pub expert_weights: Tensor,
}

impl<'a> Experts<'a> {
    /// With SiLU. The weights are (experts, 2 · intermediate, hidden) with the gate's rows first, and (experts, hidden,
    /// intermediate). Without a backward pass they may be [`Quantized`](crate::Quantized).
    pub fn new(gate_up_weight: impl Into<Operand<'a>>, down_weight: impl Into<Operand<'a>>) -> Self {
        let (gate_up_weight, down_weight) = (gate_up_weight.into(), down_weight.into());
        Self { gate_up_weight, down_weight, activation: Activation::Silu, is_fp8: false }
    }

    /// The function of the gate.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation, ..self }
    }

    /// Whether to quantize the activations too, which is faster for many tokens. The weights must be quantized.
    pub fn fp8(self, is_fp8: bool) -> Self {
        Self { is_fp8, ..self }
    }

    /// The result, which is contiguous and (tokens, hidden) like `x`.
    pub fn forward<'t>(&self, x: impl Into<TensorView<'t>>, routing: Routing) -> Result<Tensor> {
        let x = x.into();
        // SAFETY: the inputs are borrowed and on the stream.
        Ok(unsafe { raw::experts(&mut Allocating(x.stream), &self.problem(x, routing)?, (), None, ()) }?.0)
    }

    /// Writes the result into the caller's memory, which may have any strides.
    pub fn forward_into<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        routing: Routing,
        out: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        let x = x.into();
        let (problem, out) = (self.problem(x, routing)?, out.into().0.beside("out", "x", x.stream)?);
        let workspace = Tensor::unwritten(&raw::experts_workspace(&problem)?, x.stream)?;
        // SAFETY: every view is borrowed and on the stream, and the results are ours or borrowed exclusively.
        preallocated(x.stream, |caller| unsafe { raw::experts(caller, &problem, out, None, workspace.view().view) })
    }

    /// The result, and what the backward pass needs.
    pub fn forward_saving<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        routing: Routing,
    ) -> Result<(Tensor, ExpertActivations)> {
        let x = x.into();
        // SAFETY: the inputs are borrowed and on the stream.
        let (out, saved) =
            unsafe { raw::experts(&mut Allocating(x.stream), &self.problem(x, routing)?, (), Some(()), ()) }?;
        Ok((out, ExpertActivations(saved.expect("it was given a place"))))
    }

    /// The gradients, from `grad`, that of the result. `x` and `routing` are those of the forward pass.
    pub fn backward<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        routing: Routing,
        saved: &ExpertActivations,
        grad: impl Into<TensorView<'t>>,
    ) -> Result<ExpertGradients> {
        let (x, wanted) = (x.into(), ExpertTensors::from([Some(()); 6]));
        let (grad, saved) =
            (grad.into().beside("grad", "x", x.stream)?, saved.0.view().beside("saved", "x", x.stream)?);
        let (caller, problem) = (&mut Allocating(x.stream), self.problem(x, routing)?);
        // SAFETY: the inputs are borrowed and on the stream.
        let all = unsafe { raw::experts_backward(caller, &problem, [&grad, &saved], wanted, ()) }?;
        let [x, gate_up_weight, down_weight, expert_weights] =
            [all.x, all.gate_up_weight, all.down_weight, all.expert_weights]
                .map(|it| it.expect("it was given a place"));
        Ok(ExpertGradients { x, gate_up_weight, down_weight, expert_weights })
    }

    fn problem(&self, x: TensorView, routing: Routing) -> Result<raw::Experts> {
        let beside = |name, tensor: TensorView| -> Result<View> { tensor.beside(name, "x", x.stream) };
        let first = self.gate_up_weight.beside("gate_up_weight", "x", x.stream)?;
        let second = self.down_weight.beside("down_weight", "x", x.stream)?;
        let (ids, weights) = (beside("expert_ids", routing.ids)?, beside("expert_weights", routing.weights)?);
        let problem = raw::Experts::new([x.view, first.data, second.data, ids, weights], self.activation.into());
        Ok(raw::Experts { scales: [first.scale, second.scale], is_fp8: self.is_fp8, ..problem })
    }
}
