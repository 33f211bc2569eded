//! The grouped GEMM, and mixtures of experts. `_native.pyi` gives their arguments' types.

use pyo3::prelude::*;
use undivided::raw::{self, Experts, View};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

#[pyfunction]
#[pyo3(signature = (framework, a, b, offsets, out=None, *, scales=[None, None]))]
pub fn grouped_matmul<'py>(
    framework: &Bound<Framework>,
    a: &Tensor<'py>,
    b: &Tensor<'py>,
    offsets: &Tensor<'py>,
    out: Option<Tensor<'py>>,
    scales: [Option<Tensor<'py>>; 2],
) -> Outcome<Tensor<'py>> {
    let (mut operands, a) = Operands::new(framework, "a", a)?;
    let (out, b, offsets) = (operands.out(out, &a)?, operands.input("b", b)?, operands.input("offsets", offsets)?);
    let factors = [operands.scaled("a", &a, &scales[0])?, operands.scaled("b", &b, &scales[1])?];
    // SAFETY: the views are of `operands`.
    unsafe { raw::grouped_matmul(&mut operands, factors, &offsets, out) }
}

/// `ExpertsCall` in Python, a named tuple.
#[derive(FromPyObject)]
pub struct Call<'py> {
    x: Tensor<'py>,
    gate_up_weight: Tensor<'py>,
    down_weight: Tensor<'py>,
    expert_ids: Tensor<'py>,
    expert_weights: Tensor<'py>,
    gate_up_bias: Tensor<'py>,
    down_bias: Tensor<'py>,
    gate: String,
    arrangement: String,
}

impl<'py> Call<'py> {
    fn problem(&self, operands: &mut Operands<'_, 'py>, x: View) -> Outcome<Experts> {
        Ok(Experts {
            x,
            gate_up_weight: operands.input("gate_up_weight", &self.gate_up_weight)?,
            down_weight: operands.input("down_weight", &self.down_weight)?,
            expert_ids: operands.input("expert_ids", &self.expert_ids)?,
            expert_weights: operands.input("expert_weights", &self.expert_weights)?,
            gate_up_bias: operands.optional("gate_up_bias", &self.gate_up_bias)?,
            down_bias: operands.optional("down_bias", &self.down_bias)?,
            gate: self.gate.parse()?,
            arrangement: self.arrangement.parse()?,
            scales: [None; 2],
            is_fp8: false,
        })
    }
}

/// The result, and with `keep` the pre-activations.
#[pyfunction]
#[pyo3(signature = (framework, call, keep, out=None, *, scales=[None, None], is_fp8=false))]
pub fn experts<'py>(
    framework: &Bound<Framework>,
    call: Call<'py>,
    keep: bool,
    out: Option<Tensor<'py>>,
    scales: [Option<Tensor<'py>>; 2],
    is_fp8: bool,
) -> Outcome<(Tensor<'py>, Option<Tensor<'py>>)> {
    let (mut operands, x) = Operands::new(framework, "x", &call.x)?;
    let (out, problem) = (operands.out(out, &x)?, call.problem(&mut operands, x)?);
    let first = operands.scaled("gate_up_weight", &problem.gate_up_weight, &scales[0])?;
    let second = operands.scaled("down_weight", &problem.down_weight, &scales[1])?;
    let problem = Experts { scales: [first.scale, second.scale], is_fp8, ..problem };
    // SAFETY: the views are of `operands`.
    unsafe { raw::experts(&mut operands, &problem, out, keep.then_some(None), None) }
}

/// The `wanted` gradients of the float tensors of `call`, in their order.
#[pyfunction]
pub fn experts_backward<'py>(
    framework: &Bound<Framework>,
    call: Call<'py>,
    grad: &Tensor<'py>,
    saved: &Tensor<'py>,
    wanted: [bool; 6],
) -> Outcome<[Option<Tensor<'py>>; 6]> {
    let (mut operands, x) = Operands::new(framework, "x", &call.x)?;
    let (problem, places) = (call.problem(&mut operands, x)?, wanted.map(|wanted| wanted.then_some(None)).into());
    let (grad, saved) = (operands.input("grad", grad)?, operands.input("saved", saved)?);
    // SAFETY: the views are of `operands`.
    Ok(unsafe { raw::experts_backward(&mut operands, &problem, [&grad, &saved], places, None) }?.into_array())
}
