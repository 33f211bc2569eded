//! The launches of the Hopper kernels.

use undivided_core::Result;
use undivided_core::attention::Forward;
use undivided_ptx::hopper::{GROUP_ROWS, GROUP_THREADS};
use undivided_ptx::launch::{Address, Launch};

use super::backward::{Operands, Outline, Sides};
use super::draft::{self, Draft};
use super::problem::{self, Kind};
use super::schedule::{self, Division, Work};
use super::tensor::Tensor;
use super::{Plan, tuning};
use crate::kernels::Variant;
use crate::kernels::hopper::forward::HandoverArguments;
use crate::kernels::hopper::{backward, forward};
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::plain::query_sums::{Order, PANEL};

pub fn forward(mut draft: Draft, pass: &Forward, kind: &Kind, work: &Work) -> Result<Plan> {
    let (problem, chip) = (&pass.problem, draft.chip);
    let (config, waves) = tuning::choose_forward(kind, work, chip).ok_or_else(|| kind.does_not_fit(chip))?;
    let (batching, counted) = (kind.features.batching, !kind.features.has_equal_tiles());
    let (blocks, mut schedule) =
        schedule::arguments(&mut draft, problem, work, config.tiling(), Division::NONE, counted)?;
    let mut handover = HandoverArguments { registers: Address::NULL, flags: Address::NULL };
    if let Some(waves) = waves.filter(|_| draft.has_flags(blocks * config.groups)) {
        waves.apply(blocks, &mut schedule);
        handover.flags = draft.flags(blocks * config.groups);
        handover.registers = draft.scratch(blocks * config.groups * GROUP_THREADS * config.handover_registers() * 4);
    }

    let q = draft.bring_in(&Tensor::of(&problem.q))?;
    let mut key_map = |view| -> Result<_> {
        // A map cannot be empty. Without keys, the kernel only reads beyond its edge.
        let tensor = match Tensor::of(view) {
            empty if empty.is_empty() => Tensor { shape: [1, 1, 1, q.shape[3]], ..q },
            tensor => draft.bring_in(&tensor)?,
        };
        tensor.map(config.keys, batching.is_ragged(Side::Keys))
    };
    let (k, v, out) = (key_map(&problem.k)?, key_map(&problem.v)?, Tensor::of(&pass.out));
    let mappable_out = draft.mappable(&out);
    let arguments = forward::Arguments {
        q: q.map(GROUP_ROWS, batching.is_ragged(Side::Queries))?,
        k,
        v,
        out: mappable_out.map(GROUP_ROWS, batching.is_ragged(Side::Queries))?,
        problem: problem::arguments(&mut draft, problem, &kind.features)?,
        schedule,
        handover,
        lse: pass.lse.map_or(Address::NULL, Address::Absolute),
        statistics: pass.statistics.map_or(Address::NULL, Address::Absolute),
    };
    draft.launch(Variant::Forward(config), blocks, &arguments);
    draft.bring_out(&mappable_out, &out)?;
    Ok(draft.finish())
}

/// The main launches of the backward pass: the keys' side, then the queries' side unless that has found dq too.
pub fn backward(sides: &mut Sides) -> Result<Vec<Launch<Variant>>> {
    let (problem, chip) = (&sides.pass.problem, sides.draft.chip);
    let works = [Side::Queries, Side::Keys].map(|side| Work::new(problem, side));
    let groups = tuning::backward_groups([&works[0], &works[1]], chip);

    let of_keys_side = sides.bias_of(Gradients::Keys).map(|bias| bias.kind);
    let key_launches = tuning::key_launches(&Kind::new(problem, Side::Keys)?, chip, of_keys_side);
    let mut chosen = Vec::new();
    for &gradients in key_launches.iter().chain(&[Gradients::Queries]) {
        let (side, kind) = (gradients.side(), Kind::new(problem, gradients.side())?);
        let bias = sides.bias_of(gradients);
        let config = tuning::backward_config(&kind, chip, gradients, groups, bias.map(|bias| bias.kind));
        chosen.push((config.ok_or_else(|| kind.does_not_fit(chip))?, side.pick(&works[0], &works[1]), kind));
    }
    let may_add = !sides.pass.deterministic && sides.bias_of(Gradients::Queries).is_none();
    let (mut config, work, kind) = chosen[0];
    if may_add && tuning::take_over_queries(&mut config, &kind, &problem.sizes, &works[0], chip) {
        sides.add_up_queries(Order::Panels(config.sum_panels() * PANEL));
        chosen = vec![(config, work, kind)];
    }
    let time = |config: &backward::Config, work: &Work| {
        work.tiles(config.tiling()) as f32 * tuning::backward_tile_times(config, work)[0]
    };
    let fair_share =
        chosen.iter().map(|(config, work, _)| time(config, work)).sum::<f32>() / chip.multiprocessors as f32;

    let mut launches = Vec::new();
    for (mut config, work, kind) in chosen {
        let (side, batching) = (config.gradients.side(), config.features.batching);
        let longest = tuning::backward_tile_times(&config, work)[1];
        let outline = Outline { gradients: config.gradients, kind, tiling: config.tiling(), longest, counted: true };
        let Operands { kept, streamed, targets, bias_gradient, scheme, schedule, blocks } =
            sides.operands(&outline, work, fair_share)?;
        (config.scheme.splits, config.scheme.serial) = (scheme.splits, scheme.serial);
        let [batch, tokens, heads, _] = kept[0].shape.map(|extent| extent as i64);
        let maps = |[first, second]: [Tensor; 2], rows, side| -> Result<_> {
            Ok([first.map(rows, batching.is_ragged(side))?, second.map(rows, batching.is_ragged(side))?])
        };
        let arguments = backward::Arguments {
            kept: maps(kept, GROUP_ROWS, side)?,
            streamed: maps(streamed, config.columns, side.other())?,
            gradients: maps(if scheme.splits { kept } else { targets }, GROUP_ROWS, side)?,
            problem: sides.arguments,
            schedule,
            row_terms: sides.row_terms,
            query_sums: sides.query_sums,
            bias_gradient,
            partial_sums: targets.map(|tensor| tensor.address),
            partial_strides: [batch * tokens * heads, tokens * heads, heads],
            runs_beside_previous: (!launches.is_empty()).into(),
        };
        launches.push(draft::launch(Variant::Backward(config), blocks, &arguments));
    }
    Ok(launches)
}
