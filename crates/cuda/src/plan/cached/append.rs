//! The launch that appends to a cache, and applies RoPE.

use undivided_core::Result;
use undivided_core::attention::CachedProblem;
use undivided_ptx::warp;

use crate::kernels::Variant;
use crate::kernels::cached::append::{Arguments, Config, Rotation};
use crate::kernels::parts::geometry::{Batching, GeometryArguments};
use crate::plan::builder::PlanBuilder;
use crate::plan::tensor::{ALIGNMENT, Tensor, float};

/// Adds the launch, if there is anything to do. Returns the queries as the main kernel takes them.
pub fn append(
    builder: &mut PlanBuilder,
    problem: &CachedProblem,
    batching: Batching,
    geometry: GeometryArguments,
) -> Result<Tensor> {
    let (CachedProblem { attention, cache }, sizes) = (problem, &problem.attention.sizes);
    let (q, element) = (Tensor::of(&attention.q), float(attention.dtype));
    let padded_dim = sizes.dim.next_multiple_of(ALIGNMENT / element.bytes());
    let ready = match cache.rotary {
        Some(_) => builder.scratch_tensor(q.dtype, [sizes.batch, sizes.queries, sizes.heads, padded_dim]),
        None => builder.copy_in(&q)?,
    };
    let value_dim = cache.new_v.map_or(0, |_| sizes.value_dim);
    let overlaid = if problem.is_mla() { value_dim } else { 0 };
    let copies = [cache.new_k.map(|new| [new, attention.k]), cache.new_v.map(|new| [new, attention.v])];
    let is_aligned = copies.iter().flatten().flatten().all(|view| Tensor::of(view).has_aligned_rows(ALIGNMENT));
    let config = Config {
        element,
        dim: sizes.dim,
        padded_dim,
        value_dim,
        overlaid,
        batching,
        page_size: super::page_size(problem),
        rotation: cache.rotary.map(|rotary| Rotation {
            float: float(rotary.cos.dtype),
            pairs: rotary.pairs(),
            interleaved: rotary.interleaved,
            queries: rotary.queries,
        }),
        vectorized: is_aligned && overlaid == 0 && cache.rotary.is_none(),
    };
    let (new_keys, kv_heads) = cache.new_k.map_or((0, 0), |new_k| (new_k.shape()[1], sizes.kv_heads));
    let (queries, heads) = cache.rotary.map_or((0, 0), |_| (sizes.queries, sizes.heads));
    let extents = [sizes.batch.min(sizes.sequences), new_keys.max(queries), config.tasks(kv_heads) + heads];
    let arguments = Arguments {
        sources: [Tensor::optional(cache.new_k), Tensor::optional(cache.new_v), q].map(|it| it.arguments()),
        targets: [Tensor::of(&attention.k), Tensor::of(&attention.v), ready].map(|it| it.arguments()),
        tables: [cache.rotary.map(|it| it.cos), cache.rotary.map(|it| it.sin)]
            .map(|it| Tensor::optional(it).arguments()),
        last_position: cache.rotary.map_or(0, |rotary| rotary.positions() as i32 - 1),
        extents: extents.map(|extent| extent as i32),
        kv_heads: kv_heads as i32,
        geometry,
        cache: super::cache_arguments(problem),
    };
    builder.launch_tasks(Variant::Append(config, builder.target), &extents, warp::LANES, &arguments)?;
    Ok(ready)
}
