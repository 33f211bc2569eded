//! The launches of the backward pass: each row's terms, then the keys' side and the queries' side, which overlap,
//! then whatever sums are left.

use undivided_core::attention::{Backward, Problem, Saved};
use undivided_core::{DType, Result};
use undivided_ptx::hopper::GROUP_ROWS;
use undivided_ptx::launch::Address;

use super::draft::{Draft, TermAxes};
use super::problem::{self, Kind};
use super::schedule::{self, Division, Work};
use super::tensor::{Tensor, float};
use super::{Chip, Plan, tuning};
use crate::kernels::Variant;
use crate::kernels::hopper::backward::{Arguments, Config};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::{Features, ProblemArguments};
use crate::kernels::plain::row_terms::{self, ROW_THREADS, RowTerms};

/// A launch that turns what the main kernels wrote into one of the caller's gradients.
struct Sum {
    source: Tensor,
    axes: TermAxes,
    target: Tensor,
}

const NO_AXIS: (usize, i64) = (1, 0);

/// `flags`: whether the plan may use flags. They change its speed, never its result.
pub fn backward(pass: &Backward, chip: &Chip, flags: bool) -> Result<Plan> {
    let (problem, views, mut draft) = (&pass.problem, &pass.views, Draft::new(chip, flags)?);
    let kind = Kind::new(problem, Side::Queries)?;
    let arguments = problem::arguments(&mut draft, problem, &kind.features)?;
    let [grad, out] = [draft.bring_in(&Tensor::of(&views.grad))?, draft.bring_in(&Tensor::of(&views.out))?];
    let sizes = &problem.sizes;
    let terms = draft.scratch_tensor(DType::F32, [sizes.batch, sizes.heads, sizes.queries, RowTerms::BYTES / 4]);
    let mut sums = Vec::new();
    let mut launches = Vec::new();
    if sizes.rows() == 0 || sizes.keys == 0 {
        for gradient in [views.dq, views.dk, views.dv].into_iter().chain(views.dbias) {
            draft.clear(&Tensor::of(&gradient))?;
        }
    } else {
        let mut sides = Sides { pass, draft: &mut draft, sums: &mut sums, arguments, row_terms: terms.address };
        launches = sides.plan(&grad)?;
    }
    find_row_terms(&mut draft, pass, &kind, &arguments, [&out, &grad], terms.address)?;
    for (config, blocks, arguments) in launches {
        draft.launch(Variant::Backward(config), blocks, &arguments);
    }
    if let Some(dsinks) = views.dsinks {
        let (address, target) = (terms.address.offset(4 * RowTerms::COUNT as i64), Tensor::of(&dsinks));
        let source = Tensor { address, shape: target.shape, strides: [terms.strides[1], 0, 0, 0], ..terms };
        let axes = [NO_AXIS, (sizes.batch, terms.strides[0]), (sizes.queries, terms.strides[2])];
        sums.push(Sum { source, axes, target });
    }
    sums.iter().try_for_each(|sum| draft.sum(&sum.source, sum.axes, &sum.target))?;
    Ok(draft.finish())
}

fn find_row_terms(
    draft: &mut Draft,
    pass: &Backward,
    kind: &Kind,
    problem: &ProblemArguments,
    out_and_grad: [&Tensor; 2],
    terms: Address,
) -> Result<()> {
    let [out, grad] = out_and_grad.map(|tensor| tensor.permuted([0, 2, 1, 3]));
    let (Saved::Statistics(saved) | Saved::Lse(saved)) = pass.views.saved;
    let arguments = row_terms::Arguments {
        out: out.arguments(),
        grad: grad.arguments(),
        saved: Tensor::of(&saved).arguments(),
        saved_is_lse: matches!(pass.views.saved, Saved::Lse(_)).into(),
        grad_lse: Tensor::optional(pass.views.grad_lse).arguments(),
        extents: out.extents(),
        scoring: problem.scoring,
        terms,
    };
    let features = Features { sinks: kind.features.sinks, ..Features::default() };
    let passes = (kind.value_dim * kind.element.bytes()).div_ceil(16 * ROW_THREADS);
    let config = row_terms::Config { element: kind.element, passes, features };
    draft.launch_tasks(Variant::RowTerms(config), &out.shape[..3], ROW_THREADS, &arguments)
}

/// Where the gradient of the bias is written, and by whom.
#[derive(Clone, Copy)]
struct BiasTarget {
    side: Side,
    kind: BiasGradient,
    tensor: Tensor,
    serial: [bool; 2],
}

/// Plans the main launches. What must run before them goes into the draft, and what must run after into `sums`.
struct Sides<'a, 'chip> {
    pass: &'a Backward,
    draft: &'a mut Draft<'chip>,
    sums: &'a mut Vec<Sum>,
    arguments: ProblemArguments,
    row_terms: Address,
}

impl Sides<'_, '_> {
    fn plan(&mut self, grad: &Tensor) -> Result<Vec<(Config, usize, Arguments)>> {
        let (problem, views, chip) = (&self.pass.problem, &self.pass.views, self.draft.chip);
        let of_queries = [self.draft.bring_in(&Tensor::of(&problem.q))?, *grad];
        let of_keys = [self.draft.bring_in(&Tensor::of(&problem.k))?, self.draft.bring_in(&Tensor::of(&problem.v))?];
        let bias = views.dbias.map(|dbias| self.bias_target(&Tensor::of(&dbias))).transpose()?;
        let works = [Side::Queries, Side::Keys].map(|side| Work::new(problem, side));
        let groups = tuning::backward_groups([&works[0], &works[1]], chip);

        let of_keys_side = bias.filter(|bias| bias.side == Side::Keys).map(|bias| bias.kind);
        let key_launches = tuning::key_launches(&Kind::new(problem, Side::Keys)?, chip, of_keys_side);
        let mut chosen = Vec::new();
        for &gradients in key_launches.iter().chain(&[Gradients::Queries]) {
            let (side, kind) = (gradients.side(), Kind::new(problem, gradients.side())?);
            let bias = bias.filter(|bias| bias.side == side && gradients.wanted()[0]);
            let config = tuning::backward_config(&kind, chip, gradients, groups, bias.map(|bias| bias.kind));
            chosen.push((config.ok_or_else(|| kind.does_not_fit(chip))?, side.pick(&works[0], &works[1]), bias));
        }
        let time = |config: &Config, work: &Work| {
            work.tiles(config.tiling()) as f32 * tuning::backward_tile_times(config, work)[0]
        };
        let fair_share =
            chosen.iter().map(|(config, work, _)| time(config, work)).sum::<f32>() / chip.multiprocessors as f32;

        let mut launches = Vec::new();
        for (mut config, work, bias) in chosen {
            let (side, batching) = (config.gradients.side(), config.features.batching);
            let [kept, streamed] = side.orient([of_queries, of_keys]);
            let division = match bias {
                Some(bias) => Division { serial: bias.serial, ..Division::NONE },
                None => {
                    let copy_bytes = kept[0].shape[..3].iter().product::<usize>()
                        * 4
                        * (config.dim + side.pick(0, config.value_dim));
                    Division { parts: tuning::backward_parts(&config, work, fair_share, copy_bytes), ..Division::NONE }
                }
            };
            let parts = division.parts[0] * division.parts[1];
            (config.scheme.splits, config.scheme.serial) = (parts > 1, division.serial.contains(&true));
            let mut targets = kept;
            for at in (0..2).filter(|&at| config.gradients.wanted()[at]) {
                let gradient = Tensor::of(&[side.pick(views.dq, views.dk), views.dv][at]);
                targets[at] = self.target(&config, &gradient, [config.dim, config.value_dim][at], parts)?;
            }
            let (blocks, schedule) = schedule::arguments(self.draft, problem, work, config.tiling(), division, true)?;
            let [batch, tokens, heads, _] = kept[0].shape.map(|extent| extent as i64);
            let arguments = Arguments {
                kept: kept.map(|tensor| tensor.map(GROUP_ROWS, batching.is_ragged(side))),
                streamed: streamed.map(|tensor| tensor.map(config.columns, batching.is_ragged(side.other()))),
                gradients: if parts > 1 { kept } else { targets }
                    .map(|tensor| tensor.map(GROUP_ROWS, batching.is_ragged(side))),
                problem: self.arguments,
                schedule,
                row_terms: self.row_terms,
                bias_gradient: bias.map_or(Tensor::NULL, |bias| bias.tensor).score_arguments(),
                partial_sums: targets.map(|tensor| tensor.address),
                partial_strides: [batch * tokens * heads, tokens * heads, heads],
                runs_beside_previous: (!launches.is_empty()).into(),
            };
            launches.push((config, blocks, arguments));
        }
        Ok(launches)
    }

    /// Where a kernel writes `gradient`: in place, to a mappable stand-in, or as `parts` of `width` columns.
    fn target(&mut self, config: &Config, gradient: &Tensor, width: usize, parts: usize) -> Result<Tensor> {
        let [batch, tokens, heads, _] = gradient.shape;
        let written = match parts {
            1 => self.draft.mappable(gradient),
            _ => self.draft.scratch_tensor(DType::F32, [parts * batch, tokens, heads, width]),
        };
        // No tile covers the keys outside a key range.
        if config.features.batching == Batching::Padded && config.gradients.side() == Side::Keys {
            self.draft.clear(&written)?;
        }
        if parts > 1 || !gradient.is_mappable() {
            let axes = [NO_AXIS, NO_AXIS, (parts, batch as i64 * written.strides[0])];
            self.sums.push(Sum { source: written, axes, target: *gradient });
        }
        Ok(written)
    }

    fn bias_target(&mut self, dbias: &Tensor) -> Result<BiasTarget> {
        let Problem { sizes, .. } = self.pass.problem;
        let scores = [sizes.batch, sizes.heads, sizes.queries, sizes.keys];
        let broadcasts = [0, 1, 2, 3].map(|axis| dbias.shape[axis] < scores[axis]);
        let (side, kind, shape) = match broadcasts {
            [.., true] => (Side::Queries, BiasGradient::RowSums, [sizes.batch, sizes.heads, sizes.queries, 1]),
            [.., true, _] => (Side::Keys, BiasGradient::RowSums, [sizes.batch, sizes.heads, 1, sizes.keys]),
            [false, false, ..] => (Side::Queries, BiasGradient::Stored(float(dbias.dtype)), dbias.shape),
            _ => (Side::Queries, BiasGradient::Added, dbias.shape),
        };
        let mut tensor = *dbias;
        if !matches!(kind, BiasGradient::Stored(_)) {
            tensor = self.draft.scratch_tensor(DType::F32, shape);
            let axes =
                [0, 1, 2].map(|axis| if broadcasts[axis] { (shape[axis], tensor.strides[axis]) } else { NO_AXIS });
            self.sums.push(Sum { source: tensor, axes, target: *dbias });
        }
        self.draft.clear(&tensor)?;
        let is_ordered = self.pass.deterministic && kind == BiasGradient::Added;
        Ok(BiasTarget { side, kind, tensor, serial: [0, 1].map(|axis| is_ordered && broadcasts[axis]) })
    }
}
