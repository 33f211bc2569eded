//! The launches of the mma kernels.

mod tuning;

use std::cell::LazyCell;

use undivided_core::Result;
use undivided_core::attention::{Forward, Problem};
use undivided_ptx::launch::{Address, Launch};

use super::Chip;
use super::backward::{Outline, Sides};
use super::builder::{self, PlanBuilder};
use super::problem::{self, Kind, MAX_DIM, MAX_SLICE};
use super::schedule::{self, Division, Work};
use super::tensor::Tensor;
use crate::kernels::Variant;
use crate::kernels::helpers::dq_convert::Order;
use crate::kernels::mma::{backward, forward};
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::ScheduleArguments;

/// The fewest slices of about equal width that cover `dim`: the first column of each, and its width.
fn slices(dim: usize) -> impl Iterator<Item = [usize; 2]> {
    let width = dim.div_ceil(dim.div_ceil(MAX_SLICE)).next_multiple_of(16);
    (0..dim).step_by(width).map(move |first| [first, width.min(dim - first)])
}

fn blocks(problem: &Problem, schedule: &ScheduleArguments, chip: &Chip) -> usize {
    let most = if problem.is_packed() { tuning::PACKED_BLOCKS * chip.multiprocessors as usize } else { usize::MAX };
    most.min(schedule.tickets as usize)
}

/// Each slice of the values computes the scores again.
pub fn forward(builder: &mut PlanBuilder, pass: &Forward, kind: &Kind, work: &Work) -> Result<()> {
    let (problem, chip, out) = (&pass.problem, builder.chip, Tensor::of(&pass.out));
    let mut copy_in = |view| builder.copy_in(&Tensor::of(view));
    let (q, k, v) = (copy_in(&problem.q)?, copy_in(&problem.k)?, copy_in(&problem.v)?);
    let (mappable_out, arguments) =
        (builder.tma_compatible(&out), problem::arguments(builder, problem, &kind.features)?);
    for slice @ [first, value_dim] in slices(kind.value_dim) {
        let (config, _) =
            tuning::forward(&Kind { value_dim, ..*kind }, work, chip).ok_or_else(|| kind.does_not_fit(chip))?;
        let (_, schedule) = schedule::arguments(builder, problem, work, config.tiling(), Division::NONE, false)?;
        let [lse, statistics] = [pass.lse, pass.statistics]
            .map(|address| address.filter(|_| first == 0).map_or(Address::NULL, Address::Absolute));
        let [q, k, v, out] =
            [q, k, v.columns(slice), mappable_out.columns(slice)].map(|tensor| tensor.token_arguments());
        let arguments = forward::Arguments { q, k, v, out, problem: arguments, schedule, lse, statistics };
        builder.launch(Variant::MmaForward(config), blocks(problem, &schedule, chip), &arguments);
    }
    builder.copy_out(&mappable_out, &out)
}

/// The expected time of [`forward`]'s launches, and the tiling of the last.
pub fn forward_cycles(kind: &Kind, work: &Work, chip: &Chip) -> Option<(f32, Tiling)> {
    let timed = slices(kind.value_dim).map(|[_, value_dim]| tuning::forward(&Kind { value_dim, ..*kind }, work, chip));
    let timed: Vec<_> = timed.collect::<Option<_>>()?;
    Some((timed.iter().map(|(_, times)| times.whole).sum(), timed.last()?.0.tiling()))
}

/// A backward kernel. It is launched for each slice of its gradients' columns.
#[derive(Clone)]
struct Choice {
    config: backward::Config,
    times: tuning::Times,
    slices: Vec<[usize; 2]>,
}

fn faster(one: Option<Vec<Choice>>, other: Option<Vec<Choice>>) -> Option<Vec<Choice>> {
    let cycles = |way: &[Choice]| way.iter().map(|choice| choice.times.whole * choice.slices.len() as f32).sum::<f32>();
    one.into_iter().chain(other).min_by(|one, other| cycles(one).total_cmp(&cycles(other)))
}

/// The kernels of the keys' side, then that of the queries' side unless they have found dq too.
fn choose(sides: &Sides) -> Result<Vec<Choice>> {
    let (problem, chip) = (&sides.pass.problem, sides.builder.chip);
    let kinds = [Kind::new(problem, Side::Queries)?, Kind::new(problem, Side::Keys)?];
    let bias_of = |gradients| sides.bias_of(gradients).map(|bias| bias.kind);
    // The f32 copy of dq has no padding.
    let may_add_dq =
        !sides.pass.deterministic && problem.sizes.dim == kinds[0].dim && bias_of(Gradients::Queries).is_none();
    let choice = |gradients: Gradients, pools: bool| {
        let (kind, work) = (gradients.side().pick(&kinds[0], &kinds[1]), Work::new(problem, gradients.side()));
        let width = if gradients == Gradients::Values { kind.value_dim } else { kind.dim };
        let is_whole = pools || width <= MAX_SLICE;
        let slices = if is_whole { vec![[0, MAX_DIM]] } else { slices(width).collect() };
        let wish = tuning::Wish { gradients, slice: slices[0], may_add_dq, bias_gradient: bias_of(gradients) };
        let (config, times) = if pools { tuning::pooled } else { tuning::backward }(kind, &work, chip, wish)?;
        Some(Choice { config, times, slices })
    };
    let of = |all: &[Gradients], pools| all.iter().map(|&gradients| choice(gradients, pools)).collect::<Option<_>>();
    let queries = LazyCell::new(|| faster(of(&[Gradients::Queries], false), of(&[Gradients::Queries], true)));
    let with_dq =
        |keys: Vec<Choice>| Some(if keys[0].config.adds_dq { keys } else { [keys, queries.clone()?].concat() });
    let unpooled = of(tuning::key_launches(&kinds[1], bias_of(Gradients::Keys)), false).and_then(with_dq);
    faster(unpooled, of(&[Gradients::KeysAndValues], true).and_then(with_dq)).ok_or_else(|| kinds[1].does_not_fit(chip))
}

/// The main launches of the backward pass.
pub fn backward(sides: &mut Sides) -> Result<Vec<Launch<Variant>>> {
    let (problem, chip, mut launches) = (&sides.pass.problem, sides.builder.chip, Vec::new());
    for Choice { config, times, slices } in choose(sides)? {
        let gradients = config.gradients;
        let (kind, work) = (Kind::new(problem, gradients.side())?, Work::new(problem, gradients.side()));
        let outline = Outline { gradients, tiling: config.tiling(), kind, longest: times.longest, counted: false };
        let operands = sides.operands(&outline, &work, times.fair_share)?;
        if config.adds_dq {
            sides.add_up_queries(Order::Squares(kind.dim));
        }
        let [kept, streamed, targets] = [operands.kept, operands.streamed, operands.targets]
            .map(|pair| pair.map(|tensor| tensor.token_arguments()));
        let arguments = backward::Arguments {
            kept,
            streamed,
            gradients: targets,
            batch: problem.sizes.batch as i32,
            problem: sides.arguments,
            schedule: operands.schedule,
            preprocess: sides.preprocess,
            bias_gradient: operands.bias_gradient,
            query_sums: sides.query_sums,
        };
        for slice in slices {
            let bias_gradient = config.bias_gradient.filter(|_| slice[0] == 0);
            let config = backward::Config { slice, bias_gradient, scheme: operands.scheme, ..config };
            let blocks = blocks(problem, &operands.schedule, chip);
            launches.push(builder::launch(Variant::MmaBackward(config), blocks, &arguments));
        }
    }
    Ok(launches)
}
