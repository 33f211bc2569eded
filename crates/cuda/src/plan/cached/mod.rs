//! The launches of attention over a KV cache. Nothing here depends on a length, so one plan serves every step.

mod append;
mod decode_tuning;
mod few_queries;
mod forward_tuning;
mod prompt;
mod split_kv;
mod write;

use undivided_core::attention::{CacheScales, Cached, CachedProblem, Problem};
use undivided_core::{Result, View, ensure};
use undivided_ptx::Parameter;
use undivided_ptx::launch::Argument;

pub use self::few_queries::few_queries;
use self::prompt::Prompt;
pub use self::write::write_cache;
use super::builder::PlanBuilder;
use super::functions::{self, FunctionMask};
use super::lengths::{self, CacheCheck, Results};
use super::problem::KernelInputs;
use super::tensor::Tensor;
use super::{Chip, Plan, problem, tuning};
use crate::kernels::cached::scales::ScaleArguments;
use crate::kernels::parts::Features;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::kv_cache::{KvCacheArguments, ListArguments};
use crate::kernels::parts::masking::MaskLayout;
use crate::kernels::parts::score_tensor::Access;

/// Those of MLA.
const MAX_DIM: usize = 576;
const MAX_VALUE_DIM: usize = 512;

/// `flags`: whether the plan may use flags. They change its speed, never its result.
pub fn cached(pass: &Cached, chip: &Chip, flags: bool) -> Result<Plan> {
    let (problem, attention, mut builder) = (&pass.problem, &pass.problem.attention, PlanBuilder::new(chip, flags)?);
    let sizes = &attention.sizes;
    for (name, dim, most) in [("q", sizes.dim, MAX_DIM), ("v_cache", sizes.value_dim, MAX_VALUE_DIM)] {
        ensure!(
            dim <= most,
            Unsupported,
            "{name}: expected a head dim of 1 to {most} over a cache on a GPU, got {dim}"
        );
    }
    let features = features(problem);
    let mut inputs = inputs(&mut builder, attention, &features)?;
    if problem.is_fp8() {
        inputs.optional.extend(scale_arguments(problem.cache.scales));
    }
    let q = append::append(&mut builder, problem, features.batching, inputs.arguments.geometry)?;
    // Null lengths say that all slots are in use.
    let mut check = (problem.cache.lengths.address != 0).then(|| CacheCheck::new(problem, &builder));
    if sizes.rows() > 0 {
        match Prompt::choose(problem, &builder) {
            Some(prompt) => prompt.launch(&mut builder, pass, q)?,
            None => split_kv::launch(&mut builder, pass, q, (features, &inputs), &mut check)?,
        }
    }
    if check.is_some() {
        lengths::check(&mut builder, attention, check, &Results::of_forward(attention, &pass.out, pass.lse, None))?;
    }
    Ok(builder.finish())
}

/// Only a forward pass with few queries has a mask of either kind, or a bias.
fn features(CachedProblem { attention, cache }: &CachedProblem) -> Features {
    let mut features = problem::features(attention, Side::Queries);
    if cache.batch_invariant {
        features.flush_interval = tuning::invariant_flush_interval(problem::terms(attention, Side::Queries));
    }
    // As the keys grow by one, rows are aligned on every second step. One way to load them keeps it to one kernel.
    let bytes = attention.mask.map(|_| MaskLayout::Bytes(Access::Strided));
    features.mask = functions::mask_mod(attention).map(MaskLayout::Function).or(bytes);
    let loads = features.score_mod.iter_mut().flat_map(|score_mod| score_mod.per_score.iter_mut().flatten());
    loads.for_each(|load| load.access = Access::Strided);
    features
}

fn inputs(builder: &mut PlanBuilder, attention: &Problem, features: &Features) -> Result<KernelInputs> {
    let function = FunctionMask::new(builder, attention)?;
    // Split-KV skips no block by a boolean mask, so it needs no launch that makes the mask's table.
    let mut unmasked = *attention;
    let mask = unmasked.mask.take();
    let mut inputs = KernelInputs::new(builder, &unmasked, features, function.as_ref())?;
    if let Some(mask) = mask {
        inputs.optional.extend(Tensor::of(&mask.values).score_arguments().to_arguments());
    }
    Ok(inputs)
}

pub fn cache_arguments(problem: &CachedProblem) -> KvCacheArguments {
    let (cache, table) = (&problem.cache, Tensor::optional(problem.cache.pages));
    let list = |view: Option<View>| {
        let list = Tensor::optional(view);
        ListArguments { address: list.address, stride: list.strides[0] }
    };
    let new_keys = cache.new_k.map_or(0, |new_k| if problem.attention.is_packed() { 1 } else { new_k.shape()[1] });
    KvCacheArguments {
        lengths: list(Some(cache.lengths)),
        rows: list(cache.rows),
        starts: list(cache.starts),
        new_keys: new_keys as i32,
        row_count: problem.row_count() as i32,
        page_count: problem.page_count() as i32,
        table: table.address,
        table_strides: [table.strides[0], table.strides[1]],
        last_entry: table.shape[1] as i32 - 1,
    }
}

fn scale_arguments(scales: CacheScales) -> Vec<Argument> {
    let arguments: ScaleArguments = scales.both().map(|scale| Tensor::optional(scale).head_arguments());
    arguments.to_arguments()
}

/// `None` for a contiguous cache.
fn page_size(problem: &CachedProblem) -> Option<usize> {
    problem.cache.pages.map(|_| problem.page_size())
}
