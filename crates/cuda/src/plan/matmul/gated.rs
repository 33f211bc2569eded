//! Plans a gated linear layer: as one dual GEMM where that is faster, and otherwise as its two GEMMs.

use undivided_core::Result;
use undivided_core::matmul::{GatedGemm, MAX_SIZE};

use super::{Estimate, Planner, model};
use crate::kernels::matmul::{A, B, Layout};
use crate::plan::{Chip, Plan};

/// `flags` as for [`matmul`](super::matmul).
pub fn gated(pass: &GatedGemm, chip: &Chip, flags: bool) -> Result<Plan> {
    let (gate, up) = (Planner::new(&pass.gate, chip)?, Planner::new(&pass.up, chip)?);
    let seconds =
        |planner: &Planner, choice: Option<_>| choice.map_or(0.0, |it| model::seconds(&planner.shape, &it, chip));
    let choices = [gate.choose()?, up.choose()?];
    if let Some(dual) = dual(&gate, &up)
        && let choice @ Some(_) = dual.choose()?
        && seconds(&dual, choice) < seconds(&gate, choices[0]) + seconds(&up, choices[1])
    {
        return dual.plan(choice, flags);
    }
    Ok(gate.plan(choices[0], flags)?.then(up.plan(choices[1], flags)?))
}

/// Every dual GEMM that [`gated`] chooses from.
pub fn gated_candidates(pass: &GatedGemm, chip: &Chip, flags: bool) -> Result<Vec<(Estimate, Plan)>> {
    let (gate, up) = (Planner::new(&pass.gate, chip)?, Planner::new(&pass.up, chip)?);
    dual(&gate, &up).map_or(Ok(Vec::new()), |dual| dual.candidates(flags))
}

/// It needs Hopper, K-major weights that TMA can load where they lie, and a gate with no bias.
fn dual<'a>(gate: &Planner<'a>, up: &Planner<'a>) -> Option<Planner<'a>> {
    let (mut shape, weights) = (up.shape, [gate, up].map(|planner| &planner.operands[B]));
    // The kernel stores the gate as it does the other results.
    let stores_alike = shape.tensors.second.is_none() || gate.shape.tensors.out == shape.tensors.out;
    let fits = shape.on_hopper
        && [gate, up].iter().all(|planner| planner.names[B] == "b" && planner.shape.sizes == shape.sizes)
        && (gate.shape.scaling, gate.shape.elements, gate.shape.on_hopper) == (shape.scaling, shape.elements, true)
        && weights.iter().all(|weight| weight.layout == Layout::KMajor && !weight.needs_copy)
        && shape.sizes.columns <= MAX_SIZE / 2
        && gate.shape.tensors.captured.is_identity()
        && stores_alike;
    shape.is_dual = true;
    shape.sizes.columns *= 2;
    shape.operand_bytes[B] *= 2;
    let scales = [up.scales[A], up.scales[B], gate.scales[B]];
    fits.then_some(Planner { shape, scales, gate_weight: Some(weights[0].stored), ..*up })
}
