//! Plans the backward pass: the preprocess, the dK/dV and dQ kernels (which overlap), then any reductions and copies.

use undivided_core::attention::{Backward, Problem, Saved};
use undivided_core::{DType, Result};
use undivided_ptx::Float;
use undivided_ptx::launch::{Address, Launch};

use super::bias_blocks;
use super::builder::{self, PlanBuilder, TermAxes};
use super::captured_gradients::{self, Sums};
use super::functions::FunctionMask;
use super::lengths::{self, Results};
use super::problem::{KernelInputs, Kind};
use super::schedule::{self, Division, Work};
use super::tensor::{Tensor, float};
use super::tuning::backward as tuning;
use super::{Chip, Plan, hopper, mma};
use crate::kernels::Variant;
use crate::kernels::helpers::THREADS;
use crate::kernels::helpers::dq_convert::{self, DqAccumArguments, Layout};
use crate::kernels::helpers::preprocess::{self, ROW_THREADS, RowStats};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::masking::MaskLayout;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::tile_scheduler::{SchedulerArguments, SchedulerMode};
use crate::kernels::parts::{Features, ProblemArguments};

/// A launch that reduces or copies what the main kernels wrote into one of the caller's gradients.
struct Reduction {
    source: Tensor,
    axes: TermAxes,
    target: Tensor,
}

const NO_DQ_ACCUM: DqAccumArguments = DqAccumArguments { address: Address::NULL, panel_bytes: 0 };
const NO_AXIS: (usize, i64) = (1, 0);

/// `flags`: whether the plan may use flags. They change its speed, never its result.
pub fn backward(pass: &Backward, chip: &Chip, flags: bool) -> Result<Plan> {
    let (problem, views, mut builder) = (&pass.problem, &pass.views, PlanBuilder::new(chip, flags)?);
    let kind = Kind::new(problem, Side::Queries)?.with_bias_blocks(problem, chip);
    let (mask, captured) = (FunctionMask::new(&mut builder, problem)?, Sums::new(&mut builder, pass)?);
    let mut shared = KernelInputs::new(&mut builder, problem, &kind.features, mask.as_ref())?;
    let [grad, out] = [builder.copy_in(&Tensor::of(&views.grad))?, builder.copy_in(&Tensor::of(&views.out))?];
    if kind.features.mask == Some(MaskLayout::Blocks) {
        shared.arguments.mask_blocks = bias_blocks::table(&mut builder, problem, Some(grad))?.score_arguments();
    }
    let sizes = &problem.sizes;
    let row_stats = builder.scratch_tensor(DType::F32, [sizes.batch, sizes.heads, sizes.queries, RowStats::BYTES / 4]);
    let mut reductions = Vec::new();
    let (mut launches, mut dq_accum) = (Vec::new(), (NO_DQ_ACCUM, None));
    if sizes.rows() == 0 || sizes.keys == 0 {
        for gradient in [views.dq, views.dk, views.dv].into_iter().chain(views.dbias) {
            builder.clear(&Tensor::of(&gradient))?;
        }
    } else {
        let mut copy_in = |view| builder.copy_in(&Tensor::of(view));
        let inputs = [[copy_in(&problem.q)?, grad], [copy_in(&problem.k)?, copy_in(&problem.v)?]];
        let (needs_mma, preprocess) = (kind.needs_mma(builder.target), row_stats.address);
        let (builder, reductions) = (&mut builder, &mut reductions);
        let mut planner = BackwardPlanner {
            pass,
            builder,
            reductions,
            shared: &shared,
            mask: mask.as_ref(),
            of_side: [None, None],
            captured: &captured,
            preprocess,
            dq_accum: NO_DQ_ACCUM,
            dq_layout: None,
            inputs,
            bias: None,
        };
        planner.bias = views.dbias.map(|dbias| planner.bias_target(&Tensor::of(&dbias))).transpose()?;
        launches = if needs_mma { mma::backward(&mut planner) } else { hopper::backward(&mut planner) }?;
        launches.extend(planner.dq_layout.map(|layout| planner.convert_dq(layout)));
        dq_accum = (planner.dq_accum, planner.dq_layout);
    }
    preprocess_rows(&mut builder, pass, &kind, &shared.arguments, [&out, &grad], row_stats.address, dq_accum)?;
    builder.extend(launches);
    if let Some(dsinks) = views.dsinks {
        let (address, target) = (row_stats.address.offset(4 * RowStats::COUNT as i64), Tensor::of(&dsinks));
        let source = Tensor { address, shape: target.shape, strides: [row_stats.strides[1], 0, 0, 0], ..row_stats };
        let axes = [NO_AXIS, (sizes.batch, row_stats.strides[0]), (sizes.queries, row_stats.strides[2])];
        reductions.push(Reduction { source, axes, target });
    }
    reductions.iter().try_for_each(|sum| builder.sum(&sum.source, sum.axes, &sum.target))?;
    captured.finish(&mut builder, pass)?;
    lengths::check(&mut builder, problem, None, &Results::of_backward([&views.dq, &views.dk, &views.dv]))?;
    Ok(builder.finish())
}

fn preprocess_rows(
    builder: &mut PlanBuilder,
    pass: &Backward,
    kind: &Kind,
    problem: &ProblemArguments,
    out_and_grad: [&Tensor; 2],
    row_stats: Address,
    (dq_accum, dq_layout): (DqAccumArguments, Option<Layout>),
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
        row_stats,
        dq_accum,
    };
    let features = Features { sinks: kind.features.sinks, ..Features::default() };
    let passes = (kind.value_dim * kind.element.bytes()).div_ceil(16 * ROW_THREADS);
    let config = preprocess::Config { element: kind.element, passes, dq_accum: dq_layout, features };
    builder.launch_tasks(Variant::Preprocess(config, builder.target), &out.shape[..3], ROW_THREADS, &arguments)
}

/// Where the bias's gradient goes, and which kernel writes it.
#[derive(Clone, Copy)]
pub struct BiasTarget {
    side: Side,
    pub kind: BiasGradient,
    tensor: Tensor,
    serial: [bool; 2],
}

/// What the planner needs to know of a backward kernel, on either path.
pub struct KernelSpec {
    pub gradients: Gradients,
    pub kind: Kind,
    pub tiling: Tiling,
    /// The cycles of its longest work tile.
    pub longest: f32,
    /// Whether it can use the dynamic tile scheduler.
    pub is_dynamic: bool,
}

/// A backward kernel's tensors and schedule. Pairs are indexed by `QK` and `VO`.
pub struct Operands {
    pub resident: [Tensor; 2],
    pub streamed: [Tensor; 2],
    pub targets: [Tensor; 2],
    pub bias_gradient: ScoreTensorArguments,
    pub mode: SchedulerMode,
    pub schedule: SchedulerArguments,
    /// The grid of a persistent kernel.
    pub blocks: usize,
    pub inputs: KernelInputs,
}

/// Plans the main launches. What must run before them goes into `builder`, and what must run after into `reductions`.
pub struct BackwardPlanner<'a, 'chip> {
    pub pass: &'a Backward,
    pub builder: &'a mut PlanBuilder<'chip>,
    reductions: &'a mut Vec<Reduction>,
    /// Without a mask function's table.
    shared: &'a KernelInputs,
    mask: Option<&'a FunctionMask>,
    /// With it, for kernels whose rows are queries, and keys.
    of_side: [Option<KernelInputs>; 2],
    captured: &'a Sums,
    pub preprocess: Address,
    pub dq_accum: DqAccumArguments,
    dq_layout: Option<Layout>,
    /// Q and dO, then K and V.
    inputs: [[Tensor; 2]; 2],
    bias: Option<BiasTarget>,
}

impl BackwardPlanner<'_, '_> {
    /// The dQ kernel adds to the gradients of captured tensors.
    pub fn kind(&self, side: Side) -> Result<Kind> {
        let mut kind = Kind::new(&self.pass.problem, side)?.with_bias_blocks(&self.pass.problem, self.builder.chip);
        kind.features.captured_gradients = captured_gradients::feature(self.pass).filter(|_| side == Side::Queries);
        Ok(kind)
    }

    /// Whether the dK/dV kernel may add up dQ too, so that there is no dQ kernel. A deterministic one must add in order.
    pub fn may_add_dq(&self) -> bool {
        self.bias_of(Gradients::Queries).is_none() && self.pass.captured.loads.is_none()
    }

    pub fn with_optional(
        &self,
        mut launch: Launch<Variant>,
        inputs: &KernelInputs,
        features: &Features,
    ) -> Launch<Variant> {
        launch.arguments.extend_from_slice(&inputs.optional);
        launch.arguments.extend(features.captured_gradients.iter().flat_map(|_| self.captured.arguments(self.pass)));
        launch
    }

    /// Allocates dQaccum. The preprocess zeroes it, and a last launch converts it to dQ.
    pub fn allocate_dq_accum(&mut self, layout: Layout) {
        let rows = self.pass.problem.sizes.rows();
        let (address, panel_bytes) = (self.builder.scratch(layout.bytes(rows)), (rows * dq_convert::ROW_BYTES) as i64);
        (self.dq_accum, self.dq_layout) = (DqAccumArguments { address, panel_bytes }, Some(layout));
    }

    fn convert_dq(&mut self, layout: Layout) -> Launch<Variant> {
        let (problem, dq) = (&self.pass.problem, Tensor::of(&self.pass.views.dq));
        let written = self.builder.tma_compatible(&dq);
        if !dq.is_tma_compatible() {
            self.reductions.push(Reduction { source: written, axes: [NO_AXIS; 3], target: dq });
        }
        let Float::Half(element) = float(dq.dtype) else { unreachable!("only 16-bit types add up dq") };
        let (written, config) = (written.permuted([0, 2, 1, 3]), dq_convert::Config { element, layout });
        let (dq_accum, scale) = (self.dq_accum, problem.scale as f32);
        let arguments = dq_convert::Arguments { dq_accum, dq: written.arguments(), extents: written.extents(), scale };
        let blocks = problem.sizes.rows().div_ceil(THREADS / config.row_threads());
        builder::launch(Variant::DqConvert(config, self.builder.target), blocks, &arguments)
    }

    /// The bias's gradient, if the launch for `gradients` writes it.
    pub fn bias_of(&self, gradients: Gradients) -> Option<BiasTarget> {
        self.bias.filter(|bias| bias.side == gradients.side() && gradients.wanted()[0])
    }

    /// Splits a kernel's work tiles so that none outlasts `fair_share`, and allocates its outputs.
    pub fn operands(&mut self, spec: &KernelSpec, work: &Work, fair_share: f32) -> Result<Operands> {
        let (&KernelSpec { gradients, kind, tiling, is_dynamic, .. }, views) = (spec, &self.pass.views);
        let (side, bias) = (gradients.side(), self.bias_of(gradients));
        let [resident, streamed] = side.orient(self.inputs);
        let division = match bias {
            Some(bias) => Division { serial: bias.serial, ..Division::NONE },
            None => {
                let copy_bytes =
                    resident[0].shape[..3].iter().product::<usize>() * 4 * (kind.dim + side.pick(0, kind.value_dim));
                let [of_heads, of_blocks] = tuning::backward_parts(spec, work, fair_share, copy_bytes);
                // A split of blocks might wait for a tile that has not started.
                Division { parts: [of_heads, if kind.features.orders_dq { 1 } else { of_blocks }], ..Division::NONE }
            }
        };
        let parts = division.parts[0] * division.parts[1];
        let mode =
            SchedulerMode { splits: parts > 1, serial: division.serial.contains(&true), ..SchedulerMode::default() };
        let mut targets = resident;
        for at in (0..2).filter(|&at| gradients.wanted()[at]) {
            let gradient = Tensor::of(&[side.pick(views.dq, views.dk), views.dv][at]);
            targets[at] = self.target(spec, &gradient, [kind.dim, kind.value_dim][at], parts)?;
        }
        let (blocks, schedule) =
            schedule::arguments(self.builder, &self.pass.problem, work, tiling, division, is_dynamic)?;
        let bias_gradient = bias.map_or(Tensor::NULL, |bias| bias.tensor).score_arguments();
        let inputs = match &mut self.of_side[side.pick(0, 1)] {
            Some(inputs) => inputs.clone(),
            none => none
                .insert(self.shared.clone().with_table(self.builder, &kind.features, self.mask, (side, None))?)
                .clone(),
        };
        Ok(Operands { resident, streamed, targets, bias_gradient, mode, schedule, blocks, inputs })
    }

    /// Where a kernel writes `gradient`: in place, to a TMA-compatible copy, or as `parts` partials of `width` columns.
    fn target(&mut self, spec: &KernelSpec, gradient: &Tensor, width: usize, parts: usize) -> Result<Tensor> {
        let [batch, tokens, heads, _] = gradient.shape;
        let written = match parts {
            1 => self.builder.tma_compatible(gradient),
            _ => self.builder.scratch_tensor(DType::F32, [parts * batch, tokens, heads, width]),
        };
        // No tile covers the keys outside a key range.
        if spec.kind.features.batching == Batching::Padded && spec.gradients.side() == Side::Keys {
            self.builder.clear(&written)?;
        }
        if parts > 1 || !gradient.is_tma_compatible() {
            let axes = [NO_AXIS, NO_AXIS, (parts, batch as i64 * written.strides[0])];
            self.reductions.push(Reduction { source: written, axes, target: *gradient });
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
            self.reductions.push(Reduction { source: tensor, axes, target: *dbias });
        }
        self.builder.clear(&tensor)?;
        let is_ordered = self.pass.deterministic && kind == BiasGradient::Added;
        Ok(BiasTarget { side, kind, tensor, serial: [0, 1].map(|axis| is_ordered && broadcasts[axis]) })
    }
}
