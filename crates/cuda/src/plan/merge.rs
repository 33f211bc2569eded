//! The launches of merging.

use undivided_core::attention::{Merge, MergeBackward, Part};
use undivided_core::{DType, Result};
use undivided_ptx::warp;

use super::draft::Draft;
use super::tensor::{Tensor, float};
use super::{Chip, Plan};
use crate::kernels::Variant;
use crate::kernels::plain::merge::{Arguments, BackwardArguments, Config, MOST_PARTS, PartArguments, SHARERS};

/// An output with rows of whole chunks, and its LSE.
type Pair = [Tensor; 2];

fn arguments(pair: &Pair) -> PartArguments {
    PartArguments { out: pair[0].arguments(), lse: pair[1].arguments() }
}

fn bring_in(draft: &mut Draft, part: &Part) -> Result<Pair> {
    Ok([draft.bring_in(&Tensor::of(&part.out))?, Tensor::of(&part.lse)])
}

fn mappable(draft: &mut Draft, part: &Part) -> Pair {
    [draft.mappable(&Tensor::of(&part.out)), Tensor::of(&part.lse)]
}

pub fn merge(Merge { problem, merged }: &Merge, chip: &Chip) -> Result<Plan> {
    let mut draft = Draft::new(chip, false)?;
    let mut waiting = problem.parts.iter().map(|part| bring_in(&mut draft, part)).collect::<Result<Vec<_>>>()?;
    let result = mappable(&mut draft, merged);
    let (shape, mut spare) = (result[0].shape, None);
    while !waiting.is_empty() {
        let parts: Vec<Pair> = waiting.drain(..waiting.len().min(MOST_PARTS)).collect();
        let mut target = result;
        if !waiting.is_empty() {
            // Two places take turns in holding the parts so far.
            let fresh =
                || [shape, [shape[0], shape[1], shape[2], 1]].map(|shape| draft.scratch_tensor(DType::F32, shape));
            let is_carried = waiting.len() + parts.len() < problem.parts.len();
            target = std::mem::replace(&mut spare, is_carried.then_some(parts[0])).unwrap_or_else(fresh);
            waiting.insert(0, target);
        }
        let config = Config { parts: parts.len(), floats: [parts[0], result, target].map(|pair| float(pair[0].dtype)) };
        let arguments = Arguments {
            parts: std::array::from_fn(|at| arguments(&parts[at.min(parts.len() - 1)])),
            merged: arguments(&target),
            extents: result[0].extents(),
        };
        draft.launch_tasks(Variant::Merge(config, draft.target), &shape[..3], SHARERS, &arguments)?;
    }
    draft.bring_out(&result[0], &Tensor::of(&merged.out))?;
    Ok(draft.finish())
}

pub fn merge_backward(pass: &MergeBackward, chip: &Chip) -> Result<Plan> {
    let mut draft = Draft::new(chip, false)?;
    let (merged, grad) = (bring_in(&mut draft, &pass.merged)?, bring_in(&mut draft, &pass.grad)?);
    for (part, wanted) in pass.problem.parts.iter().zip(&pass.gradients) {
        let (part, gradient) = (bring_in(&mut draft, part)?, mappable(&mut draft, wanted));
        let arguments = BackwardArguments {
            part: arguments(&part),
            merged: arguments(&merged),
            grad: arguments(&grad),
            gradient: arguments(&gradient),
            extents: part[0].extents(),
        };
        let kernel = Variant::MergeBackward(float(part[0].dtype), draft.target);
        draft.launch_tasks(kernel, &part[0].shape[..3], warp::LANES, &arguments)?;
        draft.bring_out(&gradient[0], &Tensor::of(&wanted.out))?;
    }
    Ok(draft.finish())
}
