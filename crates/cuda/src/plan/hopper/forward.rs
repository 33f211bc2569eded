//! The launch of the Hopper forward kernel, with whole tiles.

use undivided_core::Result;
use undivided_core::attention::{Forward, Problem};
use undivided_ptx::hopper::{WARPGROUP_ROWS, WARPGROUP_THREADS};
use undivided_ptx::launch::{Address, Argument};

use crate::kernels::Variant;
use crate::kernels::hopper::forward::{Arguments, CachedArguments, Config, StreamKArguments};
use crate::kernels::hopper::tma::TmaArguments;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::kv_cache::KvCacheArguments;
use crate::plan::builder::PlanBuilder;
use crate::plan::problem::{KernelInputs, Kind};
use crate::plan::schedule::{self, Division, StreamKWaves, Work};
use crate::plan::tensor::Tensor;
use crate::plan::tuning::forward as tuning;

pub struct Operands {
    /// TMA must be able to read it.
    pub q: Tensor,
    pub k: TmaArguments,
    pub v: TmaArguments,
    pub cache: Option<KvCacheArguments>,
    /// They follow the problem's optional parameters.
    pub optional: Vec<Argument>,
    pub out: Tensor,
    pub lse: Address,
    pub statistics: Address,
}

pub fn forward(builder: &mut PlanBuilder, pass: &Forward, kind: &Kind, work: &Work) -> Result<()> {
    let (problem, chip) = (&pass.problem, builder.chip);
    let (config, waves) = tuning::choose_forward(kind, work, chip).ok_or_else(|| kind.does_not_fit(chip))?;
    let q = builder.copy_in(&Tensor::of(&problem.q))?;
    let mut key_map = |view| -> Result<_> {
        // A tensor map cannot be empty. Without keys, the kernel only reads beyond its edge.
        let tensor = match Tensor::of(view) {
            empty if empty.is_empty() => Tensor { shape: [1, 1, 1, q.shape[3]], ..q },
            tensor => builder.copy_in(&tensor)?,
        };
        tensor.map(config.keys, kind.features.batching.is_ragged(Side::Keys))
    };
    let (k, v) = (key_map(&problem.k)?, key_map(&problem.v)?);
    let [lse, statistics] = [pass.lse, pass.statistics].map(|it| it.map_or(Address::NULL, Address::Absolute));
    let operands = Operands { q, k, v, cache: None, optional: Vec::new(), out: Tensor::of(&pass.out), lse, statistics };
    launch(builder, problem, work, (config, waves), &operands)
}

pub fn launch(
    builder: &mut PlanBuilder,
    problem: &Problem,
    work: &Work,
    (config, waves): (Config, Option<StreamKWaves>),
    &Operands { q, k, v, cache, ref optional, out, lse, statistics }: &Operands,
) -> Result<()> {
    // The sum that only the LSE needs costs 4%, so there is a kernel without it.
    let writes_lse = config.row_sum.is_none() || lse != Address::NULL || statistics != Address::NULL;
    let config = Config { writes_lse, ..config };
    let (blocks, mut schedule) = schedule::arguments(builder, problem, work, config.tiling(), Division::NONE, true)?;
    schedule.assigned = tuning::assigned_blocks(&config.features, blocks) as i32;
    let mut stream_k = StreamKArguments { registers: Address::NULL, flags: Address::NULL };
    if let Some(waves) = waves.filter(|_| builder.has_flags(blocks * config.warpgroups)) {
        waves.apply(blocks, &mut schedule);
        stream_k.flags = builder.flags(blocks * config.warpgroups);
        stream_k.registers =
            builder.scratch(blocks * config.warpgroups * WARPGROUP_THREADS * config.stream_k_registers() * 4);
    }
    let (stored, is_ragged) = (builder.tma_compatible(&out), config.features.batching.is_ragged(Side::Queries));
    let inputs =
        KernelInputs::of_forward(builder, problem, &config.features, Some([config.tiling().rows, config.keys]))?;
    let main = Arguments {
        q: q.map(WARPGROUP_ROWS, is_ragged)?,
        k,
        v,
        out: stored.map(WARPGROUP_ROWS, is_ragged)?,
        problem: inputs.arguments,
        schedule,
        stream_k,
        lse,
        statistics,
    };
    match cache {
        Some(cache) => builder.launch(Variant::Forward(config), blocks, &CachedArguments { main, cache }),
        None => builder.launch(Variant::Forward(config), blocks, &main),
    }
    builder.add_optional(&inputs.optional);
    builder.add_optional(optional);
    builder.copy_out(&stored, &out)
}
