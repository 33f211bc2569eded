//! Plans the experts of a few tokens as two launches of GEMVs.

use undivided_core::experts::{FewTokens, Problem};
use undivided_core::quantized::Block;
use undivided_core::{DType, Result, View};
use undivided_ptx::warp;

use crate::kernels::Variant;
use crate::kernels::experts::gemv::{Arguments, Config, Projection, WARPS};
use crate::kernels::helpers::THREADS;
use crate::plan::builder::PlanBuilder;
use crate::plan::tensor::{ALIGNMENT, Tensor, float};

/// The GEMMs stream a little faster, which from here on makes up for the sort and their prologues.
const MAX_BYTES: f64 = 250e6;
/// Each pair reads its expert for itself. L2 delivers this much in the time that the GEMVs save.
const MAX_REREAD_BYTES: f64 = 24e6;

/// A warp's rows, and a thread's loads of each in flight. FP8 has more instructions for its bytes, so more rows share
/// the vector's. The second launch's rows are short: it is fastest with all of each in flight.
fn tile(projection: Projection, weight: &View) -> (usize, usize) {
    let loads = (weight.shape()[2] * weight.dtype.bytes()).div_ceil(warp::LANES * ALIGNMENT);
    match (projection, weight.dtype) {
        (Projection::Up(..), DType::F8E4M3) => (4, 1),
        (Projection::Up(..), _) => (2, 4),
        (Projection::Down { .. }, DType::F8E4M3) => (8, 1),
        (Projection::Down { .. }, _) => (4, loads.clamp(2, 3)),
    }
}

/// Whether the GEMVs can take the problem, and should beat the GEMMs if each token chooses at random.
pub fn is_faster(problem: &Problem) -> bool {
    let weights = [problem.gate_up_weight, problem.down_weight];
    let has_runs = |view: &View| {
        let rank = view.shape().len();
        Tensor::of(view).permuted(if rank == 2 { [2, 3, 0, 1] } else { [3, 0, 1, 2] }).has_aligned_rows(ALIGNMENT)
    };
    let scales_runs = problem.scales.iter().flatten().all(|scale| scale.blocks[1] != Block::One);
    let (experts, top_k) = (problem.experts() as f64, problem.expert_ids.shape()[1] as f64);
    let chosen = experts * (1.0 - (1.0 - top_k / experts).max(0.0).powi(problem.tokens() as i32));
    let expert_bytes = weights.iter().map(View::dense_bytes).sum::<usize>() as f64 / experts;
    let bytes = problem.pairs() as f64 * expert_bytes;
    let pays = bytes <= MAX_BYTES && bytes - chosen * expert_bytes <= MAX_REREAD_BYTES;
    weights.iter().chain([&problem.x]).all(has_runs) && scales_runs && pays
}

pub fn add(builder: &mut PlanBuilder, &FewTokens { problem, hidden, out, .. }: &FewTokens) -> Result<()> {
    let (tokens, top_k) = (problem.tokens(), problem.expert_ids.shape()[1]);
    let of_tokens = |view: View| Tensor::of(&view.rearranged([Some(0), None, Some(1)]));
    let hidden = View::contiguous("hidden", hidden.address, hidden.dtype, &[tokens, top_k, problem.intermediate()])?;
    let (routing, warps) = (float(problem.expert_weights.dtype), top_k.next_power_of_two().min(WARPS));
    let layers = [
        (Projection::Up(problem.gate, problem.arrangement), problem.gate_up_weight, problem.gate_up_bias),
        (Projection::Down { routing, warps }, problem.down_weight, problem.down_bias),
    ];
    let tensors = [of_tokens(problem.x), Tensor::of(&hidden), of_tokens(out)];
    for (layer, (projection, weight, bias)) in layers.into_iter().enumerate() {
        let (vectors, out, scale) = (tensors[layer], tensors[layer + 1], problem.scales[layer]);
        let (element, stored, id_bytes) = (float(out.dtype), float(weight.dtype), problem.expert_ids.dtype.bytes());
        let (rows, unroll) = tile(projection, &weight);
        let config = Config { element, stored, id_bytes, projection, rows, unroll };
        let arguments = Arguments {
            ids: Tensor::of(&problem.expert_ids).arguments(),
            routing: Tensor::of(&problem.expert_weights).arguments(),
            vectors: vectors.arguments(),
            out: out.arguments(),
            weight: Tensor::of(&weight).arguments(),
            scale: Tensor::optional(scale.map(|it| it.view)).permuted([1, 2, 3, 0]).arguments(),
            shifts: scale.map_or([0; 2], |it| it.blocks.map(|block| block.shift() as i32)),
            bias: Tensor::optional(bias).arguments(),
            tokens: tokens as i32,
            top_k: top_k as i32,
            experts: problem.experts() as i32,
            columns: out.shape[2] as i32,
            depth: vectors.shape[2] as i32,
        };
        let (groups, choices) = if projection.sums_choices() { (WARPS / warps, 1) } else { (WARPS, top_k) };
        let blocks = [out.shape[2].div_ceil(groups * config.columns()), tokens, choices];
        builder.launch_tasks(Variant::ExpertsGemv(config, builder.target), &blocks, THREADS, &arguments)?;
    }
    Ok(())
}
