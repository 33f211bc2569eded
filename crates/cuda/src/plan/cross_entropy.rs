//! Plans the steps of a linear layer with its cross-entropy loss.

use undivided_core::cross_entropy::{Reduce, Rows, Step};
use undivided_core::{Result, View};
use undivided_ptx::launch::Address;

use super::builder::PlanBuilder;
use super::tensor::{Tensor, float};
use super::{Chip, Plan};
use crate::kernels::Variant;
use crate::kernels::helpers::cross_entropy::{Arguments, Config, ReduceArguments, TargetArguments, VectorArguments};

/// Rows up to this size stay in L1 and L2 between their two reads, however many an SM has at once.
const SHORT_ROW_BYTES: usize = 32 << 10;
/// The threads for such a row, and for a longer one, which has an SM to itself and needs all its loads in flight.
const FEW_THREADS: usize = 256;
const MANY_THREADS: usize = 1024;
/// Shared memory for the block's reductions.
const REDUCTION_BYTES: usize = 1024;

/// `flags` as for [`matmul`](super::matmul()).
pub fn cross_entropy(step: &Step, chip: &Chip, flags: bool) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    match step {
        Step::Gemm(gemm) => return super::matmul(gemm, chip, flags),
        Step::Rows(pass) => rows(&mut builder, pass),
        Step::Reduce(pass) => reduce(&mut builder, pass),
    }
    Ok(builder.finish())
}

fn vector(view: Option<View>) -> VectorArguments {
    let Tensor { address, strides, .. } = Tensor::optional(view);
    VectorArguments { address, stride: strides[0] }
}

fn rows(builder: &mut PlanBuilder, &Rows { logits, target, options, losses, gain, weights }: &Rows) {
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
        softcap: softcap as f32,
        inverse_softcap: softcap.recip() as f32,
        confidence: (1.0 - smoothing) as f32,
        smoothing: (smoothing / classes as f64) as f32,
    };
    if rows > 0 {
        builder.launch(Variant::CrossEntropy(config, builder.target), rows, &arguments);
    }
}

fn reduce(builder: &mut PlanBuilder, &Reduce { target, ignore_index, losses, factor, divides, out }: &Reduce) {
    let arguments = ReduceArguments {
        target: TargetArguments { vector: vector(Some(target)), ignore_index },
        losses: vector(losses),
        rows: if divides || losses.is_some() { target.elements() as i32 } else { 0 },
        factor,
        divides: divides.into(),
        out: Address::Absolute(out.address),
    };
    builder.launch(Variant::CrossEntropyReduce(float(out.dtype), builder.target), 1, &arguments);
}
