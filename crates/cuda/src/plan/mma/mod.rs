//! The launches of the mma kernels.

mod tuning;

use undivided_core::Result;
use undivided_core::attention::{Forward, Problem};
use undivided_ptx::launch::{Address, Launch};

use super::backward::{Outline, Sides};
use super::draft::{self, Draft};
use super::problem::{self, Kind, MAX_SLICE};
use super::schedule::{self, Division, Work};
use super::tensor::Tensor;
use super::{Chip, Plan};
use crate::kernels::Variant;
use crate::kernels::mma::{backward, forward};
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::ScheduleArguments;
use crate::kernels::parts::walk::Tiling;
use crate::kernels::plain::query_sums::Order;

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
pub fn forward(mut draft: Draft, pass: &Forward, kind: &Kind, work: &Work) -> Result<Plan> {
    let (problem, chip, out) = (&pass.problem, draft.chip, Tensor::of(&pass.out));
    let mut bring_in = |view| draft.bring_in(&Tensor::of(view));
    let (q, k, v) = (bring_in(&problem.q)?, bring_in(&problem.k)?, bring_in(&problem.v)?);
    let (mappable_out, arguments) = (draft.mappable(&out), problem::arguments(&mut draft, problem, &kind.features)?);
    for slice @ [first, value_dim] in slices(kind.value_dim) {
        let (config, _) =
            tuning::forward(&Kind { value_dim, ..*kind }, work, chip).ok_or_else(|| kind.does_not_fit(chip))?;
        let (_, schedule) = schedule::arguments(&mut draft, problem, work, config.tiling(), Division::NONE, false)?;
        let [lse, statistics] = [pass.lse, pass.statistics]
            .map(|address| address.filter(|_| first == 0).map_or(Address::NULL, Address::Absolute));
        let [q, k, v, out] =
            [q, k, v.columns(slice), mappable_out.columns(slice)].map(|tensor| tensor.token_arguments());
        let arguments = forward::Arguments { q, k, v, out, problem: arguments, schedule, lse, statistics };
        draft.launch(Variant::MmaForward(config), blocks(problem, &schedule, chip), &arguments);
    }
    draft.bring_out(&mappable_out, &out)?;
    Ok(draft.finish())
}

/// The expected time of [`forward`]'s launches, and the tiling of the last.
pub fn forward_cycles(kind: &Kind, work: &Work, chip: &Chip) -> Option<(f32, Tiling)> {
    let timed = slices(kind.value_dim).map(|[_, value_dim]| tuning::forward(&Kind { value_dim, ..*kind }, work, chip));
    let timed: Vec<_> = timed.collect::<Option<_>>()?;
    Some((timed.iter().map(|(_, times)| times.whole).sum(), timed.last()?.0.tiling()))
}

/// The main launches of the backward pass: the keys' side, then the queries' side unless that has found dq too.
pub fn backward(sides: &mut Sides) -> Result<Vec<Launch<Variant>>> {
    let (pass, chip, mut launches) = (sides.pass, sides.draft.chip, Vec::new());
    let (problem, sizes, of_keys) = (&pass.problem, &pass.problem.sizes, Kind::new(&pass.problem, Side::Keys)?);
    // The f32 copy of dq has no padding.
    let may_add_dq = !pass.deterministic && sizes.dim == of_keys.dim && sides.bias_of(Gradients::Queries).is_none();
    let mut has_dq = false;
    let key_launches = tuning::key_launches(&of_keys, sides.bias_of(Gradients::Keys).map(|bias| bias.kind));
    for &gradients in key_launches.iter().chain(&[Gradients::Queries]) {
        if gradients == Gradients::Queries && has_dq {
            break;
        }
        let (kind, work) = (Kind::new(problem, gradients.side())?, Work::new(problem, gradients.side()));
        let mut slices: Vec<_> =
            slices(if gradients == Gradients::Values { kind.value_dim } else { kind.dim }).collect();
        if gradients == Gradients::KeysAndValues {
            slices = vec![[0, MAX_SLICE]];
        }
        let bias_gradient = sides.bias_of(gradients).map(|bias| bias.kind);
        let wish = tuning::Wish { gradients, slice: slices[0], may_add_dq, bias_gradient };
        let (config, times) = tuning::backward(&kind, &work, chip, wish).ok_or_else(|| kind.does_not_fit(chip))?;
        let outline = Outline { gradients, tiling: config.tiling(), kind, longest: times.longest, counted: false };
        let operands = sides.operands(&outline, &work, times.fair_share)?;
        if config.adds_dq {
            sides.add_up_queries(Order::Squares(kind.dim));
            has_dq = true;
        }
        let [kept, streamed, targets] = [operands.kept, operands.streamed, operands.targets]
            .map(|pair| pair.map(|tensor| tensor.token_arguments()));
        let arguments = backward::Arguments {
            kept,
            streamed,
            gradients: targets,
            batch: sizes.batch as i32,
            problem: sides.arguments,
            schedule: operands.schedule,
            row_terms: sides.row_terms,
            bias_gradient: operands.bias_gradient,
            query_sums: sides.query_sums,
        };
        for slice in slices {
            let bias_gradient = bias_gradient.filter(|_| slice[0] == 0);
            let config = backward::Config { slice, bias_gradient, scheme: operands.scheme, ..config };
            let blocks = blocks(problem, &operands.schedule, chip);
            launches.push(draft::launch(Variant::MmaBackward(config), blocks, &arguments));
        }
    }
    Ok(launches)
}
