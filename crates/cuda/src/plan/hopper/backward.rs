//! The launches of the Hopper backward kernel.

use undivided_core::{DType, Result};
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::launch::{Address, Launch};

use crate::kernels::Variant;
use crate::kernels::helpers::dq_convert::{Layout, PANEL, ROW_BYTES};
use crate::kernels::hopper::backward;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::probabilities::Gradients;
use crate::plan::backward::{BackwardPlanner, KernelSpec, Operands};
use crate::plan::builder;
use crate::plan::schedule::Work;
use crate::plan::tensor::Tensor;
use crate::plan::tuning::backward as tuning;

/// The tile scheduler's, which lie before the semaphores of an ordered dQaccum.
const COUNTERS: usize = 4;

/// The dK/dV launch, then the dQ launch unless the first has computed dQ too.
pub fn backward(planner: &mut BackwardPlanner) -> Result<Vec<Launch<Variant>>> {
    let (problem, chip) = (&planner.pass.problem, planner.builder.chip);
    let works = [Side::Queries, Side::Keys].map(|side| Work::new(problem, side));
    let warpgroups = tuning::backward_groups([&works[0], &works[1]], chip);

    let mut chosen = Vec::new();
    for gradients in [Gradients::KeysAndValues, Gradients::Queries] {
        let (side, kind) = (gradients.side(), planner.kind(gradients.side())?);
        let config =
            tuning::backward_config(&kind, chip, side, warpgroups, planner.bias_of(gradients).map(|bias| bias.kind));
        chosen.push((config.ok_or_else(|| kind.does_not_fit(chip))?, side.pick(works[0], works[1]), kind));
    }
    let may_add = warpgroups > 1 && planner.may_add_dq();
    let (mut of_keys, mut work, mut kind) = chosen[0];
    kind.features.orders_dq = planner.pass.deterministic;
    of_keys.features = kind.features;
    let mut words = Address::NULL;
    if let Some(config) = tuning::with_dq_accum(&of_keys, &kind, &problem.sizes, &works, chip).filter(|_| may_add) {
        planner.allocate_dq_accum(Layout::Panels(config.dq_panels() * PANEL));
        if kind.features.orders_dq {
            let count = COUNTERS + problem.sizes.rows();
            let tensor = planner.builder.scratch_tensor(DType::F32, [1, 1, 1, count]);
            planner.builder.clear(&tensor)?;
            words = tensor.address;
        }
        work.summed_bytes = config.dq_panels() * ROW_BYTES;
        chosen = vec![(config, work, kind)];
    }
    let time = |config: &backward::Config, work: &Work| {
        work.tiles(config.tiling()) as f32 * tuning::backward_tile_times(config, work)[0]
    };
    let fair_share =
        chosen.iter().map(|(config, work, _)| time(config, work)).sum::<f32>() / chip.multiprocessors as f32;

    let mut launches = Vec::new();
    for (mut config, work, kind) in chosen {
        let (side, batching) = (config.side, config.features.batching);
        let longest = tuning::backward_tile_times(&config, &work)[1];
        let spec =
            KernelSpec { gradients: config.gradients(), kind, tiling: config.tiling(), longest, is_dynamic: true };
        let Operands { resident, streamed, targets, bias_gradient, mode, mut schedule, blocks, inputs } =
            planner.operands(&spec, &work, fair_share)?;
        // Going round robin, a tile could wait for a thread block that has no SM. So these do without flags.
        if kind.features.orders_dq {
            schedule.counters = words;
        }
        (config.mode.splits, config.mode.serial) = (mode.splits, mode.serial);
        let [batch, tokens, heads, _] = resident[0].shape.map(|extent| extent as i64);
        let maps = |[first, second]: [Tensor; 2], rows, side| -> Result<_> {
            Ok([first.map(rows, batching.is_ragged(side))?, second.map(rows, batching.is_ragged(side))?])
        };
        let arguments = backward::Arguments {
            resident: maps(resident, WARPGROUP_ROWS, side)?,
            streamed: maps(streamed, config.columns, side.other())?,
            gradients: maps(if mode.splits { resident } else { targets }, WARPGROUP_ROWS, side)?,
            problem: inputs.arguments,
            schedule,
            preprocess: planner.preprocess,
            dq_accum: planner.dq_accum,
            dq_semaphores: words.offset(4 * COUNTERS as i64),
            bias_gradient,
            partials: targets.map(|tensor| tensor.address),
            partial_strides: [batch * tokens * heads, tokens * heads, heads],
            overlaps_previous: (!launches.is_empty()).into(),
        };
        let launch = builder::launch(Variant::Backward(config), blocks, &arguments);
        launches.push(planner.with_optional(launch, &inputs, &config.features));
    }
    Ok(launches)
}
