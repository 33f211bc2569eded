//! The launch of the Hopper forward kernel.

use undivided_core::Result;
use undivided_core::attention::Forward;
use undivided_ptx::hopper::{WARPGROUP_ROWS, WARPGROUP_THREADS};
use undivided_ptx::launch::Address;

use crate::kernels::Variant;
use crate::kernels::hopper::forward::{self, StreamKArguments};
use crate::kernels::parts::geometry::Side;
use crate::plan::builder::PlanBuilder;
use crate::plan::problem::{self, Kind};
use crate::plan::schedule::{self, Division, Work};
use crate::plan::tensor::Tensor;
use crate::plan::tuning::forward as tuning;

pub fn forward(builder: &mut PlanBuilder, pass: &Forward, kind: &Kind, work: &Work) -> Result<()> {
    let (problem, chip) = (&pass.problem, builder.chip);
    let (config, waves) = tuning::choose_forward(kind, work, chip).ok_or_else(|| kind.does_not_fit(chip))?;
    // A sum that only summaries need costs 4%, so there is a kernel without it.
    let summarizes = config.row_sum.is_none() || pass.lse.is_some() || pass.statistics.is_some();
    let config = forward::Config { summarizes, ..config };
    let batching = kind.features.batching;
    let (blocks, mut schedule) = schedule::arguments(builder, problem, work, config.tiling(), Division::NONE, true)?;
    schedule.assigned = tuning::assigned_blocks(&kind.features, blocks) as i32;
    let mut stream_k = StreamKArguments { registers: Address::NULL, flags: Address::NULL };
    if let Some(waves) = waves.filter(|_| builder.has_flags(blocks * config.groups)) {
        waves.apply(blocks, &mut schedule);
        stream_k.flags = builder.flags(blocks * config.groups);
        stream_k.registers =
            builder.scratch(blocks * config.groups * WARPGROUP_THREADS * config.stream_k_registers() * 4);
    }

    let q = builder.copy_in(&Tensor::of(&problem.q))?;
    let mut key_map = |view| -> Result<_> {
        // A map cannot be empty. Without keys, the kernel only reads beyond its edge.
        let tensor = match Tensor::of(view) {
            empty if empty.is_empty() => Tensor { shape: [1, 1, 1, q.shape[3]], ..q },
            tensor => builder.copy_in(&tensor)?,
        };
        tensor.map(config.keys, batching.is_ragged(Side::Keys))
    };
    let (k, v, out) = (key_map(&problem.k)?, key_map(&problem.v)?, Tensor::of(&pass.out));
    let mappable_out = builder.tma_compatible(&out);
    let arguments = forward::Arguments {
        q: q.map(WARPGROUP_ROWS, batching.is_ragged(Side::Queries))?,
        k,
        v,
        out: mappable_out.map(WARPGROUP_ROWS, batching.is_ragged(Side::Queries))?,
        problem: problem::arguments(builder, problem, &kind.features)?,
        schedule,
        stream_k,
        lse: pass.lse.map_or(Address::NULL, Address::Absolute),
        statistics: pass.statistics.map_or(Address::NULL, Address::Absolute),
    };
    builder.launch(Variant::Forward(config), blocks, &arguments);
    builder.copy_out(&mappable_out, &out)
}
