//! The launches of the backward pass: each row's terms, then the keys' side and the queries' side, which overlap,
//! then whatever sums are left.

use undivided_core::attention::{Backward, Problem, Saved};
use undivided_core::{DType, Result};
use undivided_ptx::Float;
use undivided_ptx::launch::{Address, Launch};

use super::builder::{self, PlanBuilder, TermAxes};
use super::lengths::{self, Results};
use super::problem::{self, Kind};
use super::schedule::{self, Division, Work};
use super::tensor::{Tensor, float};
use super::tuning::backward as tuning;
use super::{Chip, Plan, hopper, mma};
use crate::kernels::Variant;
use crate::kernels::helpers::THREADS;
use crate::kernels::helpers::dq_convert::{self, DqAccumArguments, Order};
use crate::kernels::helpers::preprocess::{self, Preprocess, ROW_THREADS};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::{ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::{Features, ProblemArguments};

/// A launch that turns what the main kernels wrote into one of the caller's gradients.
struct Sum {
    source: Tensor,
    axes: TermAxes,
    target: Tensor,
}

const NO_SUMS: DqAccumArguments = DqAccumArguments { address: Address::NULL, panel_bytes: 0 };
const NO_AXIS: (usize, i64) = (1, 0);

/// `flags`: whether the plan may use flags. They change its speed, never its result.
pub fn backward(pass: &Backward, chip: &Chip, flags: bool) -> Result<Plan> {
    let (problem, views, mut builder) = (&pass.problem, &pass.views, PlanBuilder::new(chip, flags)?);
    let kind = Kind::new(problem, Side::Queries)?;
    let arguments = problem::arguments(&mut builder, problem, &kind.features)?;
    let [grad, out] = [builder.copy_in(&Tensor::of(&views.grad))?, builder.copy_in(&Tensor::of(&views.out))?];
    let sizes = &problem.sizes;
    let terms = builder.scratch_tensor(DType::F32, [sizes.batch, sizes.heads, sizes.queries, Preprocess::BYTES / 4]);
    let mut sums = Vec::new();
    let (mut launches, mut query_sums) = (Vec::new(), (NO_SUMS, None));
    if sizes.rows() == 0 || sizes.keys == 0 {
        for gradient in [views.dq, views.dk, views.dv].into_iter().chain(views.dbias) {
            builder.clear(&Tensor::of(&gradient))?;
        }
    } else {
        let mut copy_in = |view| builder.copy_in(&Tensor::of(view));
        let inputs = [[copy_in(&problem.q)?, grad], [copy_in(&problem.k)?, copy_in(&problem.v)?]];
        let (needs_mma, preprocess) = (kind.needs_mma(builder.target), terms.address);
        let (builder, sums) = (&mut builder, &mut sums);
        let mut sides = Sides {
            pass,
            builder,
            sums,
            arguments,
            preprocess,
            query_sums: NO_SUMS,
            query_order: None,
            inputs,
            bias: None,
        };
        sides.bias = views.dbias.map(|dbias| sides.bias_target(&Tensor::of(&dbias))).transpose()?;
        launches = if needs_mma { mma::backward(&mut sides) } else { hopper::backward(&mut sides) }?;
        launches.extend(sides.query_order.map(|order| sides.round_query_sums(order)));
        query_sums = (sides.query_sums, sides.query_order);
    }
    preprocess_rows(&mut builder, pass, &kind, &arguments, [&out, &grad], terms.address, query_sums)?;
    builder.extend(launches);
    if let Some(dsinks) = views.dsinks {
        let (address, target) = (terms.address.offset(4 * Preprocess::COUNT as i64), Tensor::of(&dsinks));
        let source = Tensor { address, shape: target.shape, strides: [terms.strides[1], 0, 0, 0], ..terms };
        let axes = [NO_AXIS, (sizes.batch, terms.strides[0]), (sizes.queries, terms.strides[2])];
        sums.push(Sum { source, axes, target });
    }
    sums.iter().try_for_each(|sum| builder.sum(&sum.source, sum.axes, &sum.target))?;
    lengths::check(&mut builder, problem, None, &Results::of_backward([&views.dq, &views.dk, &views.dv]))?;
    Ok(builder.finish())
}

fn preprocess_rows(
    builder: &mut PlanBuilder,
    pass: &Backward,
    kind: &Kind,
    problem: &ProblemArguments,
    out_and_grad: [&Tensor; 2],
    terms: Address,
    (query_sums, query_order): (DqAccumArguments, Option<Order>),
) -> Result<()> {
    let [out, grad] = out_and_grad.map(|tensor| tensor.permuted([0, 2, 1, 3]));
    let (Saved::Statistics(saved) | Saved::Lse(saved)) = pass.views.saved;
    let arguments = preprocess::Arguments {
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
    let config = preprocess::Config { element: kind.element, passes, query_sums: query_order, features };
    builder.launch_tasks(Variant::Preprocess(config, builder.target), &out.shape[..3], ROW_THREADS, &arguments)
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
    pub blocks: usize,
}

/// Plans the main launches. What must run before them goes into the draft, and what must run after into `sums`.
pub struct Sides<'a, 'chip> {
    pub pass: &'a Backward,
    pub builder: &'a mut PlanBuilder<'chip>,
    sums: &'a mut Vec<Sum>,
    pub arguments: ProblemArguments,
    pub preprocess: Address,
    pub query_sums: DqAccumArguments,
    query_order: Option<Order>,
    /// q and dO, and k and v.
    inputs: [[Tensor; 2]; 2],
    bias: Option<BiasTarget>,
}

impl Sides<'_, '_> {
    /// Makes room for the sums of dq that the keys' side adds to. They are cleared before it, and rounded after.
    pub fn add_up_queries(&mut self, order: Order) {
        let rows = self.pass.problem.sizes.rows();
        let (address, panel_bytes) = (self.builder.scratch(order.bytes(rows)), (rows * dq_convert::ROW_BYTES) as i64);
        (self.query_sums, self.query_order) = (DqAccumArguments { address, panel_bytes }, Some(order));
    }

    fn round_query_sums(&mut self, order: Order) -> Launch<Variant> {
        let (problem, dq) = (&self.pass.problem, Tensor::of(&self.pass.views.dq));
        let written = self.builder.tma_compatible(&dq);
        if !dq.is_tma_compatible() {
            self.sums.push(Sum { source: written, axes: [NO_AXIS; 3], target: dq });
        }
        let Float::Half(element) = float(dq.dtype) else { unreachable!("only 16-bit types add up dq") };
        let (written, config) = (written.permuted([0, 2, 1, 3]), dq_convert::Config { element, order });
        let (sums, scale) = (self.query_sums, problem.scale as f32);
        let arguments = dq_convert::Arguments { sums, dq: written.arguments(), extents: written.extents(), scale };
        let blocks = problem.sizes.rows().div_ceil(THREADS / config.row_threads());
        builder::launch(Variant::DqConvert(config, self.builder.target), blocks, &arguments)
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
        let (blocks, schedule) =
            schedule::arguments(self.builder, &self.pass.problem, work, tiling, division, counted)?;
        let bias_gradient = bias.map_or(Tensor::NULL, |bias| bias.tensor).score_arguments();
        Ok(Operands { kept, streamed, targets, bias_gradient, scheme, schedule, blocks })
    }

    /// Where a kernel writes `gradient`: in place, to a mappable stand-in, or as `parts` of `width` columns.
    fn target(&mut self, outline: &Outline, gradient: &Tensor, width: usize, parts: usize) -> Result<Tensor> {
        let [batch, tokens, heads, _] = gradient.shape;
        let written = match parts {
            1 => self.builder.tma_compatible(gradient),
            _ => self.builder.scratch_tensor(DType::F32, [parts * batch, tokens, heads, width]),
        };
        // No tile covers the keys outside a key range.
        if outline.kind.features.batching == Batching::Padded && outline.gradients.side() == Side::Keys {
            self.builder.clear(&written)?;
        }
        if parts > 1 || !gradient.is_tma_compatible() {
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
            tensor = self.builder.scratch_tensor(DType::F32, shape);
            let axes =
                [0, 1, 2].map(|axis| if broadcasts[axis] { (shape[axis], tensor.strides[axis]) } else { NO_AXIS });
            self.sums.push(Sum { source: tensor, axes, target: *dbias });
        }
        self.builder.clear(&tensor)?;
        let is_ordered = self.pass.deterministic && kind == BiasGradient::Added;
        Ok(BiasTarget { side, kind, tensor, serial: [0, 1].map(|axis| is_ordered && broadcasts[axis]) })
    }
}
