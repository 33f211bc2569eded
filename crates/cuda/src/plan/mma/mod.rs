//! The launches of the mma kernels.

mod tuning;

use std::cell::LazyCell;

use undivided_core::Result;
use undivided_core::attention::{Forward, Problem};
use undivided_ptx::launch::{Address, Launch};

use super::Chip;
use super::backward::{BackwardPlanner, KernelSpec};
use super::builder::{self, PlanBuilder};
use super::problem::{KernelInputs, Kind, MAX_DIM, MAX_SLICE};
use super::schedule::{self, Division, Work};
use super::tensor::Tensor;
use crate::kernels::Variant;
use crate::kernels::helpers::dq_convert::Layout;
use crate::kernels::mma::{Slice, backward, forward};
use crate::kernels::parts::Features;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::tile_scheduler::SchedulerArguments;

/// The fewest slices of about equal width that cover `dim`.
fn slices(dim: usize) -> impl Iterator<Item = Slice> {
    let width = dim.div_ceil(dim.div_ceil(MAX_SLICE)).next_multiple_of(16);
    (0..dim).step_by(width).map(move |first| Slice { first, width: width.min(dim - first) })
}

fn blocks(problem: &Problem, schedule: &SchedulerArguments, chip: &Chip) -> usize {
    let most = if problem.is_packed() { tuning::PACKED_BLOCKS * chip.multiprocessors as usize } else { usize::MAX };
    most.min(schedule.work_count as usize)
}

/// Each slice of V's columns is a launch, which computes the scores again.
pub fn forward(builder: &mut PlanBuilder, pass: &Forward, kind: &Kind, work: &Work) -> Result<()> {
    let (problem, chip, out) = (&pass.problem, builder.chip, Tensor::of(&pass.out));
    let mut copy_in = |view| builder.copy_in(&Tensor::of(view));
    let (q, k, v) = (copy_in(&problem.q)?, copy_in(&problem.k)?, copy_in(&problem.v)?);
    let (tma_out, inputs) =
        (builder.tma_compatible(&out), KernelInputs::of_forward(builder, problem, &kind.features, None)?);
    for slice @ Slice { first, width: value_dim } in slices(kind.value_dim) {
        let (config, _) =
            tuning::forward(&Kind { value_dim, ..*kind }, work, chip).ok_or_else(|| kind.does_not_fit(chip))?;
        let (_, schedule) = schedule::arguments(builder, problem, work, config.tiling(), Division::NONE, false)?;
        let [lse, statistics] = [pass.lse, pass.statistics]
            .map(|address| address.filter(|_| first == 0).map_or(Address::NULL, Address::Absolute));
        let [q, k, v, out] = [q, k, v.columns(slice), tma_out.columns(slice)].map(|tensor| tensor.token_arguments());
        let arguments = forward::Arguments { q, k, v, out, problem: inputs.arguments, schedule, lse, statistics };
        builder.launch(Variant::MmaForward(config), blocks(problem, &schedule, chip), &arguments);
        builder.add_optional(&inputs.optional);
    }
    builder.copy_out(&tma_out, &out)
}

/// The expected time of [`forward`]'s launches, and the tiling of the last.
pub fn forward_cycles(kind: &Kind, work: &Work, chip: &Chip) -> Option<(f32, Tiling)> {
    let timed = slices(kind.value_dim)
        .map(|Slice { width: value_dim, .. }| tuning::forward(&Kind { value_dim, ..*kind }, work, chip));
    let timed: Vec<_> = timed.collect::<Option<_>>()?;
    Some((timed.iter().map(|(_, times)| times.whole).sum(), timed.last()?.0.tiling()))
}

/// A backward kernel. It is launched for each slice of its gradients' columns.
#[derive(Clone)]
struct Choice {
    config: backward::Config,
    times: tuning::Times,
    slices: Vec<Slice>,
}

fn faster(one: Option<Vec<Choice>>, other: Option<Vec<Choice>>) -> Option<Vec<Choice>> {
    let cycles = |way: &[Choice]| way.iter().map(|choice| choice.times.whole * choice.slices.len() as f32).sum::<f32>();
    one.into_iter().chain(other).min_by(|one, other| cycles(one).total_cmp(&cycles(other)))
}

/// The dK and dV kernels, then the dQ kernel unless those have computed dQ too.
fn choose(planner: &BackwardPlanner) -> Result<Vec<Choice>> {
    let (problem, chip) = (&planner.pass.problem, planner.builder.chip);
    let kinds = [planner.kind(Side::Queries)?, planner.kind(Side::Keys)?];
    let bias_of = |gradients| planner.bias_of(gradients).map(|bias| bias.kind);
    // dQaccum has no room for padding columns here.
    let may_add_dq = planner.may_add_dq() && !planner.pass.deterministic && problem.sizes.dim == kinds[0].dim;
    let choice = |gradients: Gradients, via_smem: bool| {
        let (kind, work) = (gradients.side().pick(&kinds[0], &kinds[1]), Work::new(problem, gradients.side()));
        let width = if gradients == Gradients::Values { kind.value_dim } else { kind.dim };
        let is_whole = via_smem || width <= MAX_SLICE;
        let slices = if is_whole { vec![Slice { first: 0, width: MAX_DIM }] } else { slices(width).collect() };
        let request = tuning::Request { gradients, slice: slices[0], may_add_dq, bias_gradient: bias_of(gradients) };
        let (config, times) =
            if via_smem { tuning::backward_via_smem } else { tuning::backward }(kind, &work, chip, request)?;
        Some(Choice { config, times, slices })
    };
    let of =
        |all: &[Gradients], via_smem| all.iter().map(|&gradients| choice(gradients, via_smem)).collect::<Option<_>>();
    let queries = LazyCell::new(|| faster(of(&[Gradients::Queries], false), of(&[Gradients::Queries], true)));
    let with_dq =
        |keys: Vec<Choice>| Some(if keys[0].config.adds_dq { keys } else { [keys, queries.clone()?].concat() });
    let in_registers = of(tuning::key_launches(&kinds[1], bias_of(Gradients::Keys)), false).and_then(with_dq);
    faster(in_registers, of(&[Gradients::KeysAndValues], true).and_then(with_dq))
        .ok_or_else(|| kinds[1].does_not_fit(chip))
}

/// The main launches of the backward pass.
pub fn backward(planner: &mut BackwardPlanner) -> Result<Vec<Launch<Variant>>> {
    let (problem, chip, mut launches) = (&planner.pass.problem, planner.builder.chip, Vec::new());
    for Choice { config, times, slices } in choose(planner)? {
        let gradients = config.gradients;
        let (kind, work) = (planner.kind(gradients.side())?, Work::new(problem, gradients.side()));
        let spec = KernelSpec { gradients, tiling: config.tiling(), kind, longest: times.longest, is_dynamic: false };
        let operands = planner.operands(&spec, &work, times.fair_share)?;
        if config.adds_dq {
            planner.allocate_dq_accum(Layout::Squares(kind.dim));
        }
        let [resident, streamed, targets] = [operands.resident, operands.streamed, operands.targets]
            .map(|pair| pair.map(|tensor| tensor.token_arguments()));
        let arguments = backward::Arguments {
            resident,
            streamed,
            gradients: targets,
            batch: problem.sizes.batch as i32,
            problem: operands.inputs.arguments,
            schedule: operands.schedule,
            preprocess: planner.preprocess,
            bias_gradient: operands.bias_gradient,
            dq_accum: planner.dq_accum,
        };
        for slice in slices {
            let bias_gradient = config.bias_gradient.filter(|_| slice.first == 0);
            let captured_gradients = config.features.captured_gradients.filter(|_| slice.first == 0);
            let features = Features { captured_gradients, ..config.features };
            let config = backward::Config { slice, bias_gradient, features, mode: operands.mode, ..config };
            let blocks = blocks(problem, &operands.schedule, chip);
            let launch = builder::launch(Variant::MmaBackward(config), blocks, &arguments);
            launches.push(planner.with_optional(launch, &operands.inputs, &features));
        }
    }
    Ok(launches)
}
