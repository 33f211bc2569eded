//! The launches of the backward pass: each row's terms, then the keys' side and the queries' side, which overlap,
//! then whatever sums are left.

use undivided_core::attention::{Backward, Problem, Saved};
use undivided_core::{DType, Result};
use undivided_ptx::Float;
use undivided_ptx::hopper::GROUP_ROWS;
use undivided_ptx::launch::{Address, Launch};

use super::draft::{self, Draft, TermAxes};
use super::problem::{self, Kind};
use super::schedule::{self, Division, Work};
use super::tensor::{Tensor, float};
use super::{Chip, Plan, mma, tuning};
use crate::kernels::Variant;
use crate::kernels::hopper::backward::{Arguments, Config};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::{ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::walk::Tiling;
use crate::kernels::parts::{Features, ProblemArguments};
use crate::kernels::plain::THREADS;
use crate::kernels::plain::query_sums::{self, QuerySumsArguments};
use crate::kernels::plain::row_terms::{self, ROW_THREADS, RowTerms};

/// A launch that turns what the main kernels wrote into one of the caller's gradients.
struct Sum {
    source: Tensor,
    axes: TermAxes,
    target: Tensor,
}

const NO_SUMS: QuerySumsArguments = QuerySumsArguments { address: Address::NULL, panel_bytes: 0 };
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
    let (mut launches, mut query_sums) = (Vec::new(), (NO_SUMS, 0));
    if sizes.rows() == 0 || sizes.keys == 0 {
        for gradient in [views.dq, views.dk, views.dv].into_iter().chain(views.dbias) {
            draft.clear(&Tensor::of(&gradient))?;
        }
    } else {
        let mut bring_in = |view| draft.bring_in(&Tensor::of(view));
        let inputs = [[bring_in(&problem.q)?, grad], [bring_in(&problem.k)?, bring_in(&problem.v)?]];
        let (needs_mma, row_terms) = (kind.needs_mma(draft.target), terms.address);
        let (draft, sums) = (&mut draft, &mut sums);
        let mut sides = Sides { pass, draft, sums, arguments, row_terms, query_sums, inputs, bias: None };
        sides.bias = views.dbias.map(|dbias| sides.bias_target(&Tensor::of(&dbias))).transpose()?;
        launches = if needs_mma { mma::backward(&mut sides) } else { sides.on_hopper() }?;
        query_sums = sides.query_sums;
    }
    find_row_terms(&mut draft, pass, &kind, &arguments, [&out, &grad], terms.address, query_sums)?;
    draft.extend(launches);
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
    (query_sums, sum_panels): (QuerySumsArguments, usize),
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
        query_sums,
    };
    let features = Features { sinks: kind.features.sinks, ..Features::default() };
    let passes = (kind.value_dim * kind.element.bytes()).div_ceil(16 * ROW_THREADS);
    let config = row_terms::Config { element: kind.element, passes, sum_panels, features };
    draft.launch_tasks(Variant::RowTerms(config, draft.target), &out.shape[..3], ROW_THREADS, &arguments)
}

/// Where the gradient of the bias is written, and by whom.
#[derive(Clone, Copy)]
pub struct BiasTarget {
    side: Side,
    pub kind: BiasGradient,
    tensor: Tensor,
    serial: [bool; 2],
}

/// What is the same on both paths of the kernel that is to find some gradients.
pub struct Outline {
    pub gradients: Gradients,
    pub kind: Kind,
    pub tiling: Tiling,
    /// The time of its longest tile.
    pub longest: f32,
    /// Whether it can draw tickets from a counter.
    pub counted: bool,
}

/// What that kernel works on. Of each pair, the first is as wide as q and k, and the second as v.
pub struct Operands {
    pub kept: [Tensor; 2],
    pub streamed: [Tensor; 2],
    pub targets: [Tensor; 2],
    pub bias_gradient: ScoreTensorArguments,
    pub scheme: Scheme,
    pub schedule: ScheduleArguments,
    /// Persistent ones.
    blocks: usize,
}

/// Plans the main launches. What must run before them goes into the draft, and what must run after into `sums`.
pub struct Sides<'a, 'chip> {
    pub pass: &'a Backward,
    pub draft: &'a mut Draft<'chip>,
    sums: &'a mut Vec<Sum>,
    pub arguments: ProblemArguments,
    pub row_terms: Address,
    /// The sums of dq that the keys' side adds to, and their panels.
    query_sums: (QuerySumsArguments, usize),
    /// q and dO, and k and v.
    inputs: [[Tensor; 2]; 2],
    bias: Option<BiasTarget>,
}

impl Sides<'_, '_> {
    fn on_hopper(&mut self) -> Result<Vec<Launch<Variant>>> {
        let (problem, chip) = (&self.pass.problem, self.draft.chip);
        let works = [Side::Queries, Side::Keys].map(|side| Work::new(problem, side));
        let groups = tuning::backward_groups([&works[0], &works[1]], chip);

        let of_keys_side = self.bias_of(Gradients::Keys).map(|bias| bias.kind);
        let key_launches = tuning::key_launches(&Kind::new(problem, Side::Keys)?, chip, of_keys_side);
        let mut chosen = Vec::new();
        for &gradients in key_launches.iter().chain(&[Gradients::Queries]) {
            let (side, kind) = (gradients.side(), Kind::new(problem, gradients.side())?);
            let bias = self.bias_of(gradients);
            let config = tuning::backward_config(&kind, chip, gradients, groups, bias.map(|bias| bias.kind));
            chosen.push((config.ok_or_else(|| kind.does_not_fit(chip))?, side.pick(&works[0], &works[1]), kind));
        }
        let may_add = !self.pass.deterministic && self.bias_of(Gradients::Queries).is_none();
        let (mut config, work, kind) = chosen[0];
        if may_add && tuning::take_over_queries(&mut config, &kind, &problem.sizes, &works[0], chip) {
            let panel_bytes = problem.sizes.rows() * query_sums::ROW_BYTES;
            let address = self.draft.scratch(config.sum_panels() * panel_bytes);
            self.query_sums = (QuerySumsArguments { address, panel_bytes: panel_bytes as i64 }, config.sum_panels());
            chosen = vec![(config, work, kind)];
        }
        let time = |config: &Config, work: &Work| {
            work.tiles(config.tiling()) as f32 * tuning::backward_tile_times(config, work)[0]
        };
        let fair_share =
            chosen.iter().map(|(config, work, _)| time(config, work)).sum::<f32>() / chip.multiprocessors as f32;

        let mut launches = Vec::new();
        for (mut config, work, kind) in chosen {
            let (side, batching) = (config.gradients.side(), config.features.batching);
            let longest = tuning::backward_tile_times(&config, work)[1];
            let outline =
                Outline { gradients: config.gradients, kind, tiling: config.tiling(), longest, counted: true };
            let Operands { kept, streamed, targets, bias_gradient, scheme, schedule, blocks } =
                self.operands(&outline, work, fair_share)?;
            (config.scheme.splits, config.scheme.serial) = (scheme.splits, scheme.serial);
            let [batch, tokens, heads, _] = kept[0].shape.map(|extent| extent as i64);
            let maps = |[first, second]: [Tensor; 2], rows, side| -> Result<_> {
                Ok([first.map(rows, batching.is_ragged(side))?, second.map(rows, batching.is_ragged(side))?])
            };
            let arguments = Arguments {
                kept: maps(kept, GROUP_ROWS, side)?,
                streamed: maps(streamed, config.columns, side.other())?,
                gradients: maps(if scheme.splits { kept } else { targets }, GROUP_ROWS, side)?,
                problem: self.arguments,
                schedule,
                row_terms: self.row_terms,
                query_sums: self.query_sums.0,
                bias_gradient,
                partial_sums: targets.map(|tensor| tensor.address),
                partial_strides: [batch * tokens * heads, tokens * heads, heads],
                runs_beside_previous: (!launches.is_empty()).into(),
            };
            launches.push(draft::launch(Variant::Backward(config), blocks, &arguments));
        }
        if config.sums_queries {
            launches.push(self.round_query_sums(&config));
        }
        Ok(launches)
    }

    fn round_query_sums(&mut self, keys_side: &Config) -> Launch<Variant> {
        let (problem, dq) = (&self.pass.problem, Tensor::of(&self.pass.views.dq));
        let written = self.draft.mappable(&dq);
        if !dq.is_mappable() {
            self.copy_afterwards(written, dq);
        }
        let Float::Half(element) = keys_side.element else { unreachable!("Hopper's kernels take 16-bit types") };
        let (written, (sums, panels)) = (written.permuted([0, 2, 1, 3]), self.query_sums);
        let config = query_sums::Config { element, panels };
        let arguments = query_sums::Arguments {
            sums,
            dq: written.arguments(),
            extents: written.extents(),
            scale: problem.scale as f32,
        };
        draft::launch(
            Variant::QuerySums(config),
            problem.sizes.rows().div_ceil(THREADS / config.row_threads()),
            &arguments,
        )
    }

    /// The bias's gradient, if the launch for `gradients` writes it.
    pub fn bias_of(&self, gradients: Gradients) -> Option<BiasTarget> {
        self.bias.filter(|bias| bias.side == gradients.side() && gradients.wanted()[0])
    }

    /// Divides a kernel's tiles so that none outlasts `fair_share`, and finds places for its results.
    pub fn operands(&mut self, outline: &Outline, work: &Work, fair_share: f32) -> Result<Operands> {
        let (&Outline { gradients, kind, tiling, counted, .. }, views) = (outline, &self.pass.views);
        let (side, bias) = (gradients.side(), self.bias_of(gradients));
        let [kept, streamed] = side.orient(self.inputs);
        let division = match bias {
            Some(bias) => Division { serial: bias.serial, ..Division::NONE },
            None => {
                let copy_bytes =
                    kept[0].shape[..3].iter().product::<usize>() * 4 * (kind.dim + side.pick(0, kind.value_dim));
                Division { parts: tuning::backward_parts(outline, work, fair_share, copy_bytes), ..Division::NONE }
            }
        };
        let parts = division.parts[0] * division.parts[1];
        let scheme = Scheme { splits: parts > 1, serial: division.serial.contains(&true), ..Scheme::default() };
        let mut targets = kept;
        for at in (0..2).filter(|&at| gradients.wanted()[at]) {
            let gradient = Tensor::of(&[side.pick(views.dq, views.dk), views.dv][at]);
            targets[at] = self.target(outline, &gradient, [kind.dim, kind.value_dim][at], parts)?;
        }
        let (blocks, schedule) = schedule::arguments(self.draft, &self.pass.problem, work, tiling, division, counted)?;
        let bias_gradient = bias.map_or(Tensor::NULL, |bias| bias.tensor).score_arguments();
        Ok(Operands { kept, streamed, targets, bias_gradient, scheme, schedule, blocks })
    }

    pub fn copy_afterwards(&mut self, source: Tensor, target: Tensor) {
        self.sums.push(Sum { source, axes: [NO_AXIS; 3], target });
    }

    /// Where a kernel writes `gradient`: in place, to a mappable stand-in, or as `parts` of `width` columns.
    fn target(&mut self, outline: &Outline, gradient: &Tensor, width: usize, parts: usize) -> Result<Tensor> {
        let [batch, tokens, heads, _] = gradient.shape;
        let written = match parts {
            1 => self.draft.mappable(gradient),
            _ => self.draft.scratch_tensor(DType::F32, [parts * batch, tokens, heads, width]),
        };
        // No tile covers the keys outside a key range.
        if outline.kind.features.batching == Batching::Padded && outline.gradients.side() == Side::Keys {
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
