//! Plans the steps of a linear layer with its cross-entropy loss.

use undivided_core::cross_entropy::{Reduce, Rows, Step};
use undivided_core::{Result, View};
use undivided_ptx::launch::Address;
use undivided_ptx::warp;

use super::builder::PlanBuilder;
use super::tensor::{Tensor, float};
use super::{Chip, Plan, matmul};
use crate::kernels::Variant;
use crate::kernels::helpers::cross_entropy::{
    Arguments, CombineArguments, Config, ReduceArguments, SoftcapArguments, TargetArguments, VectorArguments,
};
use crate::kernels::matmul::row_reduction::{ReductionArguments, RowReduction};

/// Rows up to this size stay in L1 and L2 between their two reads, however many an SM has at once.
const SHORT_ROW_BYTES: usize = 32 << 10;
/// The threads for such a row, and for a longer one, which has an SM to itself and needs all its loads in flight.
const FEW_THREADS: usize = 256;
const MANY_THREADS: usize = 1024;
/// Shared memory for the block's reductions.
const REDUCTION_BYTES: usize = 1024;

/// `flags` as for [`matmul()`].
pub fn cross_entropy(step: &Step, chip: &Chip, flags: bool) -> Result<Plan> {
    match step {
        Step::Gemm(gemm) => matmul(gemm, chip, flags),
        Step::Rows(pass) => rows(pass, chip, flags),
        Step::Reduce(pass) => reduce(pass, chip),
    }
}

fn vector(view: Option<View>) -> VectorArguments {
    let Tensor { address, strides, .. } = Tensor::optional(view);
    VectorArguments { address, stride: strides[0] }
}

fn rows(pass: &Rows, chip: &Chip, flags: bool) -> Result<Plan> {
    let (&Rows { logits, target, options, losses, gain, weights, .. }, mut builder) =
        (pass, PlanBuilder::new(chip, false)?);
    let ([rows, classes], smoothing) = ([0, 1].map(|axis| logits.shape()[axis]), options.label_smoothing);
    let row_bytes = classes * logits.dtype.bytes();
    let threads = match options.softcap {
        _ if row_bytes <= SHORT_ROW_BYTES => FEW_THREADS,
        // Its tanh needs more registers.
        Some(_) => MANY_THREADS / 2,
        None => MANY_THREADS,
    };
    let room = (builder.chip.shared_bytes as usize).saturating_sub(REDUCTION_BYTES) / Config::trip_bytes(threads);
    let keeps = gain.is_some() && threads > FEW_THREADS;
    let config = Config {
        element: float(logits.dtype),
        threads,
        kept_trips: if keeps { room.min(row_bytes.div_ceil(Config::trip_bytes(threads))) } else { 0 },
        softcap: options.softcap.is_some(),
        smooths: smoothing > 0.0,
        writes_gradient: gain.is_some(),
    };
    let softcap = options.softcap.unwrap_or(1.0);
    let arguments = Arguments {
        logits: vector(Some(logits)),
        classes: classes as i32,
        target: TargetArguments { vector: vector(Some(target)), ignore_index: options.ignore_index },
        losses: vector(Some(losses)),
        weights: vector(weights),
        gain: gain.unwrap_or(1.0),
        softcap: SoftcapArguments { cap: softcap as f32, inverse: softcap.recip() as f32 },
        confidence: (1.0 - smoothing) as f32,
        smoothing: (smoothing / classes as f64) as f32,
    };
    let reduction = RowReduction { softcap: config.softcap, smooths: config.smooths };
    let given = ReductionArguments { target: arguments.target, softcap: arguments.softcap };
    if gain.is_none()
        && let Some((gemm, parts)) = matmul::reducing_rows(&pass.gemm, (reduction, given), chip, flags)?
    {
        let arguments = CombineArguments { loss: arguments, rows: rows as i32, parts: parts as i32 };
        let kernel = Variant::CrossEntropyCombine(config.smooths, builder.target);
        builder.launch_tasks(kernel, &[rows], warp::LANES, &arguments)?;
        return Ok(gemm.then(builder.finish()));
    }
    if rows > 0 {
        builder.launch(Variant::CrossEntropy(config, builder.target), rows, &arguments);
    }
    Ok(matmul(&pass.gemm, chip, flags)?.then(builder.finish()))
}

fn reduce(&Reduce { target, ignore_index, losses, factor, divides, out }: &Reduce, chip: &Chip) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    let arguments = ReduceArguments {
        target: TargetArguments { vector: vector(Some(target)), ignore_index },
        losses: vector(losses),
        rows: if divides || losses.is_some() { target.elements() as i32 } else { 0 },
        factor,
        divides: divides.into(),
        out: Address::Absolute(out.address),
    };
    builder.launch(Variant::CrossEntropyReduce(float(out.dtype), builder.target), 1, &arguments);
    Ok(builder.finish())
}
