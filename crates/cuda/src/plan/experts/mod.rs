//! Plans the steps of a mixture of experts.

mod gemv;

use undivided_core::experts::{Combine, GatePass, Sort, Step};
use undivided_core::{Result, View, ensure};
use undivided_ptx::launch::Address;
use undivided_ptx::warp;

use super::builder::PlanBuilder;
use super::tensor::{ALIGNMENT, Tensor, float};
use super::{Chip, Plan, gated, matmul};
use crate::kernels::Variant;
use crate::kernels::experts::{RUN, combine, gate, sort};

/// Up to this many pairs, as in decoding, are sorted in one launch. A warp reads them in two batches of loads.
const CHUNK_PAIRS: usize = 512;
/// Of a thread of the combine kernel: 128 bytes in flight.
const MAX_UNROLL: usize = 8;

/// `flags` as for [`matmul()`].
pub fn experts(step: &Step, chip: &Chip, flags: bool) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    match step {
        Step::FewTokens(pass) if gemv::is_faster(&pass.problem) => gemv::add(&mut builder, pass)?,
        Step::FewTokens(pass) => {
            let add_step = |plan: Plan, step| Ok(plan.then(experts(step, chip, flags)?));
            return pass.steps.iter().try_fold(builder.finish(), add_step);
        }
        Step::Gemm(gemm) => return matmul(gemm, chip, flags),
        Step::Gated(pass) => return gated(pass, chip, flags),
        Step::Quantize(pass) => return super::quantized(pass, chip),
        Step::Sort(pass) => add_sort(&mut builder, pass)?,
        Step::Gate(pass) => add_gate(&mut builder, pass)?,
        Step::Combine(pass) => add_combine(&mut builder, pass)?,
    }
    Ok(builder.finish())
}

fn address(view: impl Into<Option<View>>) -> Address {
    Tensor::optional(view.into()).address
}

/// The columns that a thread can take of all these matrices, where `columns` are those of the narrowest.
fn run(columns: usize, matrices: impl IntoIterator<Item = View>) -> usize {
    let is_aligned = |view: View| Tensor::of(&view).permuted([2, 3, 0, 1]).has_aligned_rows(ALIGNMENT);
    if columns.is_multiple_of(RUN) && matrices.into_iter().all(is_aligned) { RUN } else { 1 }
}

fn add_sort(builder: &mut PlanBuilder, &Sort { ids, offsets, tokens, rows }: &Sort) -> Result<()> {
    let (pairs, experts) = (ids.elements(), offsets.elements());
    // A pair's warp reads its own chunk and an entry for each other one, which is least at the square root.
    let chunk_pairs = pairs.isqrt().next_multiple_of(CHUNK_PAIRS).max(CHUNK_PAIRS);
    let chunks = pairs.div_ceil(chunk_pairs).max(1);
    let entries = if chunks > 1 { (experts + 1) * chunks } else { 0 };
    ensure!(entries < 1 << 30, Unsupported, "expected fewer experts for {pairs} expert_ids, got {experts}");
    let arguments = sort::Arguments {
        ids: Tensor::of(&ids).arguments(),
        top_k: ids.shape()[1] as i32,
        pairs: pairs as i32,
        experts: experts as i32,
        chunk_pairs: chunk_pairs as i32,
        chunks: chunks as i32,
        table: if entries > 0 { builder.scratch(4 * entries) } else { Address::NULL },
        offsets: address(offsets),
        tokens: address(tokens),
        rows: address(rows),
    };
    let is_dense =
        View::contiguous("ids", ids.address, ids.dtype, ids.shape())?.broadcastable::<2>() == ids.broadcastable::<2>();
    for (counts, tasks) in [(true, entries), (false, experts + pairs)] {
        let config = sort::Config { id_bytes: ids.dtype.bytes(), is_dense, counts };
        builder.launch_tasks(Variant::ExpertsSort(config, builder.target), &[tasks], warp::LANES, &arguments)?;
    }
    Ok(())
}

fn add_gate(builder: &mut PlanBuilder, pass: &GatePass) -> Result<()> {
    let &GatePass { gate, arrangement, rows, pre_activations, hidden, backward } = pass;
    let (pairs, columns, gradient) = (rows.elements(), hidden.shape()[1], backward.map(|it| it.gradient));
    let run = run(columns, [pre_activations, hidden].into_iter().chain(gradient));
    let (weights, element) = (backward.map(|it| it.weights), float(hidden.dtype));
    let types = backward.map(|it| gate::BackwardTypes { grad: float(it.grad.dtype), weights: float(it.weights.dtype) });
    let config = gate::Config { element, gate, arrangement, run, backward: types };
    let shares = if backward.is_some() { 1 } else { columns.div_ceil(run * warp::LANES) };
    let arguments = gate::Arguments {
        rows: address(rows),
        pairs: pairs as i32,
        shares: shares as i32,
        columns: columns as i32,
        pre_activations: address(pre_activations),
        hidden: address(hidden),
        grad: address(backward.map(|it| it.grad)),
        top_k: weights.map_or(1, |weights| weights.shape()[1] as i32),
        weights: Tensor::optional(weights).arguments(),
        dweights: Tensor::optional(backward.and_then(|it| it.dweights)).arguments(),
        through_bias: address(backward.and_then(|it| it.through_bias)),
        gradient: address(gradient),
        factors: address(backward.and_then(|it| it.factors)),
    };
    builder.launch_tasks(Variant::ExpertsGate(config, builder.target), &[pairs, shares], warp::LANES, &arguments)
}

fn add_combine(builder: &mut PlanBuilder, &Combine { rows, top_k, weights, terms, out }: &Combine) -> Result<()> {
    let [tokens, columns] = [0, 1].map(|axis| out.shape()[axis]);
    let config = combine::Config {
        element: float(out.dtype),
        weights: weights.map(|weights| float(weights.dtype)),
        run: run(columns, [terms, out]),
        unroll: top_k.next_power_of_two().min(MAX_UNROLL),
    };
    let arguments = combine::Arguments {
        rows: address(rows),
        tokens: tokens as i32,
        top_k: top_k as i32,
        columns: columns as i32,
        weights: Tensor::optional(weights).arguments(),
        terms: address(terms),
        out: Tensor::of(&out).arguments(),
    };
    let kernel = Variant::ExpertsCombine(config, builder.target);
    builder.launch_tasks(kernel, &[tokens, columns / config.run], 1, &arguments)
}
