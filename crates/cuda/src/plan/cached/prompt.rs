//! A long prompt over a cache: it has enough tiles without split-KV, so it runs as a plain forward pass does.

use undivided_core::Result;
use undivided_core::attention::{Cached, CachedProblem};
use undivided_ptx::launch::Address;

use super::forward_tuning;
use crate::kernels::hopper::forward::{Config, KvLayout};
use crate::kernels::hopper::tma::TmaArguments;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::plan::builder::PlanBuilder;
use crate::plan::hopper::forward::{self, Operands};
use crate::plan::problem::Kind;
use crate::plan::schedule::Work;
use crate::plan::tensor::Tensor;
use crate::plan::tuning::forward::choose_forward;

pub struct Prompt {
    config: Config,
    work: Work,
    k: TmaArguments,
    v: TmaArguments,
}

impl Prompt {
    /// `None` where split-KV is needed, or should be faster.
    pub fn choose(problem: &CachedProblem, builder: &PlanBuilder) -> Option<Self> {
        let (CachedProblem { attention, cache }, page_size) = (problem, super::page_size(problem));
        // A packed batch may hide decoding steps. And with batch invariance, the batch may not choose the tiles.
        if attention.is_packed() || cache.batch_invariant || !forward_tuning::may_be_prompt(&attention.sizes) {
            return None;
        }
        // Only split-KV's producer widens FP8.
        if problem.is_fp8() {
            return None;
        }
        // The keys in use must start at a TMA box's edge, since only their end can be cut off.
        let starts_anywhere = cache.starts.is_some() || attention.window.left.is_some();
        let mut kind = Kind::new(attention, Side::Queries).ok()?;
        if kind.needs_mma(builder.target) || (page_size.is_some() && starts_anywhere) || attention.sizes.keys == 0 {
            return None;
        }
        if kind.features.mask.is_some() || attention.bias.is_some() {
            return None;
        }
        kind.features.batching = Batching::Padded;
        let work = Work::new(attention, Side::Queries);
        let (config, _) = choose_forward(&kind, &work, builder.chip)?;
        let box_keys = forward_tuning::box_keys(problem, config.keys)?;
        let config = Config { kv: KvLayout::Cache { page_size, box_keys: Some(box_keys) }, ..config };
        let [k, v] = [&attention.k, &attention.v].map(|view| Tensor::of(view).map(box_keys, true).ok());
        let is_faster =
            problem.row_count() > 0 && forward_tuning::fills_the_chip(&attention.sizes, &config, builder.chip);
        is_faster.then_some(Self { config, work, k: k?, v: v? })
    }

    pub fn launch(self, builder: &mut PlanBuilder, pass: &Cached, q: Tensor) -> Result<()> {
        let Self { config, work, k, v } = self;
        let (lse, cache) = (pass.lse.map_or(Address::NULL, Address::Absolute), super::cache_arguments(&pass.problem));
        let out = Tensor::of(&pass.out);
        let operands =
            Operands { q, k, v, cache: Some(cache), optional: Vec::new(), out, lse, statistics: Address::NULL };
        forward::launch(builder, &pass.problem.attention, &work, (config, None), &operands)
    }
}
