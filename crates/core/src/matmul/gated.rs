//! The two GEMMs of a gated linear layer.

use super::{Activation, Captured, Gemm, Problem};
use crate::quantized::Operand;
use crate::{DType, Result, View, ensure};

/// `activation(x · gate_weightᵀ) · (x · up_weightᵀ)`, checked, without places for its results.
#[derive(Clone, Copy, Debug)]
pub struct GatedProblem {
    /// The two plain products.
    pub gate: Problem,
    pub up: Problem,
    pub activation: Activation,
}

/// A path may run `gate` and then `up`, which captures its result. Or it may compute both in one kernel, which rounds the
/// gate in the same way.
#[derive(Clone, Copy, Debug)]
pub struct GatedGemm {
    pub gate: Gemm,
    /// Only if it has a second result must the gate's be stored too: a backward pass needs both.
    pub up: Gemm,
}

impl GatedProblem {
    pub fn new(
        x: impl Into<Operand>,
        gate_weight: impl Into<Operand>,
        up_weight: impl Into<Operand>,
        activation: Activation,
    ) -> Result<Self> {
        let (x, gate_weight, up_weight) = (x.into(), gate_weight.into(), up_weight.into());
        let (shape, other) = (gate_weight.data.shape(), up_weight.data.shape());
        ensure!(shape.len() == 2, Value, "expected gate_weight of shape (out, in), got {shape:?}");
        ensure!(shape == other, Value, "expected up_weight of shape {shape:?} like gate_weight, got {other:?}");
        let gate = Problem::new(["x", "gate_weight"], x, gate_weight, 1)?;
        let up = Problem::new(["x", "up_weight"], x, up_weight, 1)?;
        let (wanted, dtype) = (gate.dtype, up.dtype);
        ensure!(wanted == dtype, Type, "expected up_weight to give {wanted} like gate_weight, got {dtype}");
        Ok(Self { gate, up, activation })
    }

    /// As [`Problem::giving`].
    pub fn giving(self, dtype: Option<DType>) -> Result<Self> {
        Ok(Self { gate: self.gate.giving(dtype)?, up: self.up.giving(dtype)?, ..self })
    }

    /// The second GEMM, once the first has its result in `gate`.
    pub fn gated_by(&self, gate: &View) -> Result<Problem> {
        let mut up = self.up;
        up.epilogue.activation = Some(self.activation);
        up.capturing(Captured::Gate, Some(gate))
    }

    /// `gate` and `up` take the pre-activations. All three have the layout of either GEMM's output.
    pub fn with_results(&self, out: &View, gate: &View, up: Option<&View>) -> Result<GatedGemm> {
        out.footprint().ensure_writable_beside([("gate_weight", self.gate.b.footprint())])?;
        Ok(GatedGemm { gate: Gemm::new(&self.gate, gate)?, up: Gemm::with_second(&self.gated_by(gate)?, out, up)? })
    }
}
