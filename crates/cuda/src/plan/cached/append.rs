//! The launch that appends to a cache, and applies RoPE.

use undivided_core::attention::CachedProblem;
use undivided_core::{DType, Result, View};
use undivided_ptx::warp;

use crate::kernels::Variant;
use crate::kernels::cached::append::{Arguments, Config, Rotation};
use crate::kernels::parts::geometry::{Batching, GeometryArguments};
use crate::plan::builder::PlanBuilder;
use crate::plan::tensor::{ALIGNMENT, Tensor, float};

/// For a kernel that only copies `new` keys and values into `caches`.
pub fn copying(new: [Option<View>; 2], caches: [View; 2], queries: DType, is_mla: bool) -> Config {
    let (dim, value_dim) = (caches[0].shape()[3], new[1].map_or(0, |new_v| new_v.shape()[3]));
    let overlaid = if is_mla { value_dim } else { 0 };
    let mut copies = new.into_iter().zip(caches).filter_map(|(new, cache)| Some([new?, cache])).flatten();
    Config {
        queries: float(queries),
        element: float(new[0].map_or(caches[0].dtype, |new_k| new_k.dtype)),
        stored: float(caches[0].dtype),
        dim,
        padded_dim: dim.next_multiple_of(ALIGNMENT / queries.bytes()),
        value_dim,
        overlaid,
        batching: Batching::Dense,
        page_size: None,
        rotation: None,
        vectorized: overlaid == 0 && copies.all(|view| Tensor::of(&view).has_aligned_rows(ALIGNMENT)),
    }
}

/// Adds the launch, if there is anything to do. Returns the queries as the main kernel takes them.
pub fn append(
    builder: &mut PlanBuilder,
    problem: &CachedProblem,
    batching: Batching,
    geometry: GeometryArguments,
) -> Result<Tensor> {
    let (CachedProblem { attention, cache }, sizes) = (problem, &problem.attention.sizes);
    let q = Tensor::of(&attention.q);
    let copying = copying([cache.new_k, cache.new_v], [attention.k, attention.v], attention.dtype, problem.is_mla());
    let ready = match cache.rotary {
        Some(_) => builder.scratch_tensor(q.dtype, [sizes.batch, sizes.queries, sizes.heads, copying.padded_dim]),
        None => builder.copy_in(&q)?,
    };
    let config = Config {
        batching,
        page_size: super::page_size(problem),
        rotation: cache.rotary.map(|rotary| Rotation {
            float: float(rotary.cos.dtype),
            pairs: rotary.pairs(),
            interleaved: rotary.interleaved,
            queries: rotary.queries,
        }),
        vectorized: copying.vectorized && cache.rotary.is_none(),
        ..copying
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
    if config.quantizes() && !extents.contains(&0) {
        builder.add_optional(&super::scale_arguments(cache.scales));
    }
    Ok(ready)
}
