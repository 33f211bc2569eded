//! The launches that merge attention outputs, and their backward pass.

use undivided_core::attention::{Merge, MergeBackward, Part};
use undivided_core::{DType, Result};
use undivided_ptx::warp;

use super::builder::PlanBuilder;
use super::tensor::{Tensor, float};
use super::{Chip, Plan};
use crate::kernels::Variant;
use crate::kernels::helpers::merge::{Arguments, BackwardArguments, Config, MAX_PARTS, PartArguments, ROW_THREADS};

/// An output with aligned rows, and its LSE.
#[derive(Clone, Copy)]
struct Pair {
    out: Tensor,
    lse: Tensor,
}

fn arguments(pair: &Pair) -> PartArguments {
    PartArguments { out: pair.out.arguments(), lse: pair.lse.arguments() }
}

fn copy_in(builder: &mut PlanBuilder, part: &Part) -> Result<Pair> {
    Ok(Pair { out: builder.copy_in(&Tensor::of(&part.out))?, lse: Tensor::of(&part.lse) })
}

fn aligned(builder: &mut PlanBuilder, part: &Part) -> Pair {
    Pair { out: builder.tma_compatible(&Tensor::of(&part.out)), lse: Tensor::of(&part.lse) }
}

pub fn merge(Merge { problem, merged }: &Merge, chip: &Chip) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    let mut waiting = problem.parts.iter().map(|part| copy_in(&mut builder, part)).collect::<Result<Vec<_>>>()?;
    let result = aligned(&mut builder, merged);
    let (shape, mut spare) = (result.out.shape, None);
    while !waiting.is_empty() {
        let parts: Vec<Pair> = waiting.drain(..waiting.len().min(MAX_PARTS)).collect();
        let mut target = result;
        if !waiting.is_empty() {
            // Two f32 buffers alternate in holding the parts merged so far.
            let fresh = || Pair {
                out: builder.scratch_tensor(DType::F32, shape),
                lse: builder.scratch_tensor(DType::F32, [shape[0], shape[1], shape[2], 1]),
            };
            let is_carried = waiting.len() + parts.len() < problem.parts.len();
            target = std::mem::replace(&mut spare, is_carried.then_some(parts[0])).unwrap_or_else(fresh);
            waiting.insert(0, target);
        }
        let [first, others, merged] = [parts[0], result, target].map(|pair| float(pair.out.dtype));
        let config = Config { parts: parts.len(), first, others, merged };
        let arguments = Arguments {
            parts: std::array::from_fn(|at| arguments(&parts[at.min(parts.len() - 1)])),
            merged: arguments(&target),
            extents: result.out.extents(),
        };
        builder.launch_tasks(Variant::Merge(config, builder.target), &shape[..3], ROW_THREADS, &arguments)?;
    }
    builder.copy_out(&result.out, &Tensor::of(&merged.out))?;
    Ok(builder.finish())
}

pub fn merge_backward(pass: &MergeBackward, chip: &Chip) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    let (merged, grad) = (copy_in(&mut builder, &pass.merged)?, copy_in(&mut builder, &pass.grad)?);
    for (part, wanted) in pass.problem.parts.iter().zip(&pass.gradients) {
        let (part, gradient) = (copy_in(&mut builder, part)?, aligned(&mut builder, wanted));
        let arguments = BackwardArguments {
            part: arguments(&part),
            merged: arguments(&merged),
            grad: arguments(&grad),
            gradient: arguments(&gradient),
            extents: part.out.extents(),
        };
        let kernel = Variant::MergeBackward(float(part.out.dtype), builder.target);
        builder.launch_tasks(kernel, &part.out.shape[..3], warp::LANES, &arguments)?;
        builder.copy_out(&gradient.out, &Tensor::of(&wanted.out))?;
    }
    Ok(builder.finish())
}
