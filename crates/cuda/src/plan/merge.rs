//! The launches of merging.

use undivided_core::attention::{Merge, MergeBackward, Part};
use undivided_core::{DType, Result};
use undivided_ptx::warp;

use super::builder::PlanBuilder;
use super::tensor::{Tensor, float};
use super::{Chip, Plan};
use crate::kernels::Variant;
use crate::kernels::helpers::merge::{Arguments, BackwardArguments, Config, MAX_PARTS, PartArguments, SHARERS};

/// An output with rows of whole chunks, and its LSE.
type Pair = [Tensor; 2];

fn arguments(pair: &Pair) -> PartArguments {
    PartArguments { out: pair[0].arguments(), lse: pair[1].arguments() }
}

fn copy_in(builder: &mut PlanBuilder, part: &Part) -> Result<Pair> {
    Ok([builder.copy_in(&Tensor::of(&part.out))?, Tensor::of(&part.lse)])
}

fn mappable(builder: &mut PlanBuilder, part: &Part) -> Pair {
    [builder.tma_compatible(&Tensor::of(&part.out)), Tensor::of(&part.lse)]
}

pub fn merge(Merge { problem, merged }: &Merge, chip: &Chip) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    let mut waiting = problem.parts.iter().map(|part| copy_in(&mut builder, part)).collect::<Result<Vec<_>>>()?;
    let result = mappable(&mut builder, merged);
    let (shape, mut spare) = (result[0].shape, None);
    while !waiting.is_empty() {
        let parts: Vec<Pair> = waiting.drain(..waiting.len().min(MAX_PARTS)).collect();
        let mut target = result;
        if !waiting.is_empty() {
            // Two places take turns in holding the parts so far.
            let fresh =
                || [shape, [shape[0], shape[1], shape[2], 1]].map(|shape| builder.scratch_tensor(DType::F32, shape));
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
        builder.launch_tasks(Variant::Merge(config, builder.target), &shape[..3], SHARERS, &arguments)?;
    }
    builder.copy_out(&result[0], &Tensor::of(&merged.out))?;
    Ok(builder.finish())
}

pub fn merge_backward(pass: &MergeBackward, chip: &Chip) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    let (merged, grad) = (copy_in(&mut builder, &pass.merged)?, copy_in(&mut builder, &pass.grad)?);
    for (part, wanted) in pass.problem.parts.iter().zip(&pass.gradients) {
        let (part, gradient) = (copy_in(&mut builder, part)?, mappable(&mut builder, wanted));
        let arguments = BackwardArguments {
            part: arguments(&part),
            merged: arguments(&merged),
            grad: arguments(&grad),
            gradient: arguments(&gradient),
            extents: part[0].extents(),
        };
        let kernel = Variant::MergeBackward(float(part[0].dtype), builder.target);
        builder.launch_tasks(kernel, &part[0].shape[..3], warp::LANES, &arguments)?;
        builder.copy_out(&gradient[0], &Tensor::of(&wanted.out))?;
    }
    Ok(builder.finish())
}
