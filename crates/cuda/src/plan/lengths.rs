//! The launch that checks lengths, offsets and pages, after a pass has written its results.

use undivided_core::attention::{CachedProblem, Problem, Sequences};
use undivided_core::{DType, Result, View};
use undivided_ptx::launch::Address;
use undivided_ptx::warp;

use super::builder::PlanBuilder;
use super::problem;
use super::tensor::Tensor;
use crate::kernels::Variant;
use crate::kernels::lengths::cache::{self, CacheArguments};
use crate::kernels::lengths::{self, ResultArguments};
use crate::kernels::parts::geometry::Batching;

/// With smaller pages one warp scans the table more slowly than the main kernel reads the cache, so several share it.
const SMALLEST_PAGE_FOR_ONE_WARP: usize = 16;

/// The check of a cache.
#[derive(Clone, Copy)]
pub struct CacheCheck {
    pub config: cache::Config,
    pub arguments: CacheArguments,
    /// The warps for each sequence.
    pub shares: usize,
}

impl CacheCheck {
    pub fn new(problem: &CachedProblem, builder: &PlanBuilder) -> Self {
        let (page_size, rotary) = (problem.cache.pages.map(|_| problem.page_size()), problem.cache.rotary);
        let arguments = CacheArguments {
            slots: super::cached::cache_arguments(problem),
            last_position: rotary.map_or(0, |rotary| rotary.positions() as i32 - 1),
            is_key_range: matches!(problem.attention.sequences, Sequences::Padded { .. }).into(),
            record: Address::Absolute(builder.chip.fault_record),
        };
        let shares = page_size.map_or(1, |size| SMALLEST_PAGE_FOR_ONE_WARP.div_ceil(size));
        Self { config: cache::Config { page_size, rotation: rotary.map(|rotary| rotary.queries) }, arguments, shares }
    }
}

/// What a pass writes, as (batch, token, head, dim).
pub struct Results {
    of_queries: [Option<Tensor>; 3],
    of_keys: [Option<Tensor>; 2],
}

impl Results {
    pub fn of_forward(problem: &Problem, out: &View, lse: Option<u64>, statistics: Option<u64>) -> Self {
        let sizes = &problem.sizes;
        let by_token = |address: u64, words: usize| {
            let shape = [sizes.batch, sizes.heads, sizes.queries, words];
            Tensor::dense(Address::Absolute(address), DType::F32, shape).permuted([0, 2, 1, 3])
        };
        let of_queries = [Some(Tensor::of(out)), lse.map(|at| by_token(at, 1)), statistics.map(|at| by_token(at, 2))];
        Self { of_queries, of_keys: [None; 2] }
    }

    pub fn of_backward([dq, dk, dv]: [&View; 3]) -> Self {
        Self { of_queries: [Some(Tensor::of(dq)), None, None], of_keys: [dk, dv].map(|view| Some(Tensor::of(view))) }
    }
}

/// Adds the launch, unless the pass has no lengths or has launched nothing.
pub fn check(builder: &mut PlanBuilder, problem: &Problem, cache: Option<CacheCheck>, results: &Results) -> Result<()> {
    let batching = problem::batching(problem);
    if builder.is_empty() || (batching == Batching::Dense && cache.is_none()) {
        return Ok(());
    }
    let result = |tensor: Option<Tensor>| {
        let tensor = tensor.unwrap_or(Tensor { shape: [0; 4], ..Tensor::NULL });
        let [_, _, heads, dim] = tensor.extents();
        ResultArguments { tensor: tensor.arguments(), heads, dim, element_bytes: tensor.dtype.bytes() as i32 }
    };
    let shares = cache.map_or(1, |cache| cache.shares);
    let arguments = lengths::Arguments {
        geometry: problem::geometry(problem),
        cache: cache.map(|cache| cache.arguments).unwrap_or_default(),
        shares: shares as i32,
        of_queries: results.of_queries.map(result),
        of_keys: results.of_keys.map(result),
        record: Address::Absolute(builder.chip.fault_record),
    };
    let kernel =
        Variant::CheckLengths(lengths::Config { batching, cache: cache.map(|cache| cache.config) }, builder.target);
    builder.launch_tasks(kernel, &[problem.sizes.sequences, shares], warp::LANES, &arguments)
}
