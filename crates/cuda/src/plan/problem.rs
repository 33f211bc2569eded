//! A problem as the kernels take it: the features that pick a variant, and the numbers that it is given.

use std::f64::consts::LOG2_E;

use undivided_core::attention::{MAX_LENGTH, Problem, Seed, Sequences, mask_blocks};
use undivided_core::{DType, Error, ErrorKind, Result, View, ensure};
use undivided_ptx::launch::{Address, Argument};
use undivided_ptx::{Float, Target};

use super::builder::PlanBuilder;
use super::functions::{self, FunctionMask};
use super::tensor::{Tensor, float};
use super::{Chip, bias_blocks, tuning};
use crate::kernels::parts::dropout::DropoutArguments;
use crate::kernels::parts::geometry::{Batching, Bounds, GeometryArguments, Side};
use crate::kernels::parts::masking::MaskLayout;
use crate::kernels::parts::score_tensor::Access;
use crate::kernels::parts::scoring::{ScoreLoad, ScoreMod, ScoringArguments};
use crate::kernels::parts::{Features, ProblemArguments};

/// In f32, the smallest block of wider keys and values would not leave a card of 99 KB room to work.
pub const MAX_DIM: usize = 512;
/// The most columns of a result that one launch accumulates. A thread's share of more would not fit its registers.
pub const MAX_SLICE: usize = 256;
/// Scales that can be folded into exp2 with no danger that a score or a sink overflows.
const ORDINARY_SCALES: std::ops::Range<f64> = 1e-6..1e6;

/// What picks a kernel, apart from its tiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Kind {
    pub element: Float,
    /// Rounded up to a multiple of the MMA's K, 16.
    pub dim: usize,
    pub value_dim: usize,
    pub features: Features,
}

impl Kind {
    /// For a kernel whose rows are `side`.
    pub fn new(problem: &Problem, side: Side) -> Result<Self> {
        let element = float(problem.dtype);
        let (dim, value_dim) = (problem.sizes.dim, problem.sizes.value_dim);
        for (name, dim) in [("q", dim), ("v", value_dim)] {
            ensure!(
                dim <= MAX_DIM,
                Unsupported,
                "expected {name} to have a head dim of at most {MAX_DIM} on a GPU, got {dim}"
            );
        }
        let features = features(problem, side);
        Ok(Self { element, dim: dim.next_multiple_of(16), value_dim: value_dim.next_multiple_of(16), features })
    }

    /// Whether it needs the mma kernels, on a chip whose path has `target`.
    pub fn needs_mma(&self, target: Target) -> bool {
        target != Target::Hopper || self.element == Float::F32 || self.dim.max(self.value_dim) > MAX_SLICE
    }

    pub fn does_not_fit(&self, chip: &Chip) -> Error {
        let (Self { dim, value_dim, .. }, bytes) = (self, chip.shared_bytes);
        let message =
            format!("expected head dims whose tiles fit {bytes} bytes of shared memory, got {dim} and {value_dim}");
        Error::new(ErrorKind::Unsupported, message)
    }
}

pub fn batching(problem: &Problem) -> Batching {
    match problem.sequences {
        Sequences::Dense => Batching::Dense,
        Sequences::Padded { .. } => Batching::Padded,
        Sequences::Packed { .. } => Batching::Packed,
    }
}

/// For a kernel whose rows are `side`.
pub fn features(problem: &Problem, side: Side) -> Features {
    let batching = batching(problem);
    // A key range may start at an odd key.
    let access = |tensor: Tensor| match side == Side::Queries && batching == Batching::Dense {
        true if tensor.has_aligned_rows(2 * tensor.dtype.bytes()) => Access::Pairs,
        _ => Access::Strided,
    };
    let score_mod = problem.score_mod();
    let folds_scale = score_mod.only_scales && ORDINARY_SCALES.contains(&problem.scale);
    let load = |view: &View| ScoreLoad { element: float(view.dtype), access: access(Tensor::of(view)) };
    Features {
        batching,
        bounds: match (problem.window.left, problem.window.right) {
            (None, None) => Bounds::None,
            (None, Some(_)) => Bounds::Right,
            (Some(_), _) => Bounds::Both,
        },
        score_mod: (!folds_scale).then(|| ScoreMod {
            program: score_mod.program,
            is_users: problem.functions.is_some() && !score_mod.only_scales,
            precise_tanh: problem.dtype == DType::F32,
            per_head: score_mod.per_head.map(|view| view.map(|view| float(view.dtype))),
            per_score: score_mod.per_score.map(|view| view.map(load)),
        }),
        sinks: problem.sinks.map(|logits| float(logits.dtype)),
        mask: functions::mask_layout(problem).or(problem.mask.map(|mask| match mask.prepared {
            Some(_) => side.pick(MaskLayout::BitsAlongRows, MaskLayout::BitsAlongColumns),
            None => MaskLayout::Bytes(access(Tensor::of(&mask.values))),
        })),
        captured_gradients: None,
        dropout: problem.dropout.is_some(),
        orders_dq: false,
        flush_interval: tuning::flush_interval(terms(problem, side)),
    }
}

/// The most terms in a sum of a kernel whose rows are `side`.
pub fn terms(problem: &Problem, side: Side) -> usize {
    let (sizes, window) = (&problem.sizes, problem.window);
    let band = window.left.zip(window.right).map_or(usize::MAX, |(left, right)| left as usize + right as usize + 1);
    side.pick(sizes.keys.min(band), sizes.queries.min(band).saturating_mul(sizes.group()))
}

/// What a kernel is told of a problem.
#[derive(Clone)]
pub struct KernelInputs {
    pub arguments: ProblemArguments,
    /// They follow all of the kernel's own.
    pub optional: Vec<Argument>,
}

impl KernelInputs {
    /// For a kernel that skips no block by a mask function's table. `mask` is the problem's.
    pub fn new(
        builder: &mut PlanBuilder,
        problem: &Problem,
        features: &Features,
        mask: Option<&FunctionMask>,
    ) -> Result<Self> {
        let mut optional = Vec::new();
        if let Some(ScoreMod { program, .. }) = features.score_mod {
            optional.extend(functions::program_arguments(&problem.score_mod(), program));
        }
        if let (Some(MaskLayout::Function(_)), Some(mask)) = (features.mask, mask) {
            optional.extend_from_slice(&mask.arguments);
        }
        Ok(Self { arguments: arguments(builder, problem, features)?, optional })
    }

    /// Adds the launch that makes `mask`'s table, and any bits, for a kernel whose rows are `side`. `block` is its rows
    /// and columns, if only one kernel will read them.
    pub fn with_table(
        mut self,
        builder: &mut PlanBuilder,
        features: &Features,
        mask: Option<&FunctionMask>,
        (side, block): (Side, Option<[usize; 2]>),
    ) -> Result<Self> {
        if let Some(mask) = mask {
            let [table, bits] = mask.classify(builder, side, features.has_aligned_bits(), block)?;
            (self.arguments.mask_blocks, self.arguments.mask) = (table.score_arguments(), bits.score_arguments());
        }
        Ok(self)
    }

    /// For a forward kernel with whole tiles.
    pub fn of_forward(
        builder: &mut PlanBuilder,
        problem: &Problem,
        features: &Features,
        block: Option<[usize; 2]>,
    ) -> Result<Self> {
        let mask = FunctionMask::new(builder, problem)?;
        let mut inputs = Self::new(builder, problem, features, mask.as_ref())?;
        if features.mask == Some(MaskLayout::Blocks) {
            inputs.arguments.mask_blocks = bias_blocks::table(builder, problem, None)?.score_arguments();
        }
        inputs.with_table(builder, features, mask.as_ref(), (Side::Queries, block))
    }
}

/// If a boolean mask comes without its table, this adds the launch that makes one.
fn arguments(builder: &mut PlanBuilder, problem: &Problem, features: &Features) -> Result<ProblemArguments> {
    let prepared = problem.mask.and_then(|mask| mask.prepared);
    let mask = Tensor::optional(prepared.map(|it| it.bits).or(problem.mask.map(|mask| mask.values)));
    let mut table = Tensor::optional(prepared.map(|it| it.table));
    if let Some(unprepared) = problem.mask.filter(|_| prepared.is_none()) {
        let layout = Tensor::of(&mask_blocks::table_for(&unprepared.values)?);
        table = builder.scratch_tensor(layout.dtype, layout.shape);
        builder.classify_mask_blocks(&mask, &table, None)?;
    }
    let (seed, stored_seed) = match problem.dropout.map(|dropout| dropout.seed) {
        Some(Seed::Value(seed)) => (seed.cast_signed(), Address::NULL),
        Some(Seed::Stored(view)) => (0, Address::Absolute(view.address)),
        None => (0, Address::NULL),
    };
    let (threshold, gain) = problem.dropout.map_or((0, 1.0), |dropout| (dropout.threshold, dropout.gain));
    Ok(ProblemArguments {
        geometry: geometry(problem),
        scoring: scoring(problem, features),
        mask: mask.score_arguments(),
        mask_blocks: table.score_arguments(),
        dropout: DropoutArguments { seed, stored_seed, threshold: threshold.cast_signed(), gain: gain as f32 },
    })
}

pub fn geometry(problem: &Problem) -> GeometryArguments {
    let sizes = &problem.sizes;
    let lengths = match problem.sequences {
        Sequences::Dense => [Tensor::NULL; 2],
        Sequences::Padded { start: first, end: second }
        | Sequences::Packed { query_offsets: first, key_offsets: second } => [Tensor::of(&first), Tensor::of(&second)],
    };
    let reach = |side: Option<u32>| side.map_or(3 * MAX_LENGTH as i32, u32::cast_signed);
    GeometryArguments {
        sequences: sizes.sequences as i32,
        heads: sizes.heads as i32,
        group: sizes.group() as i32,
        queries: sizes.queries as i32,
        keys: sizes.keys as i32,
        diagonal: problem.diagonal.unwrap_or(0),
        diagonal_is_given: problem.diagonal.is_some().into(),
        left: reach(problem.window.left),
        right: reach(problem.window.right),
        lengths: lengths.map(|tensor| tensor.address),
        length_strides: lengths.map(|tensor| tensor.strides[0]),
    }
}

fn scoring(problem: &Problem, features: &Features) -> ScoringArguments {
    let (score_mod, sinks) = (problem.score_mod(), Tensor::optional(problem.sinks));
    let unit = if features.score_mod.is_some() { 1.0 } else { problem.scale };
    let tensor = |view: Option<&View>| view.map_or(Tensor::NULL, Tensor::of);
    ScoringArguments {
        scale: problem.scale as f32,
        unit: unit as f32,
        unit_log2: (unit * LOG2_E) as f32,
        octave: (unit * LOG2_E).recip() as f32,
        per_score: score_mod.per_score.map(|view| tensor(view).score_arguments()),
        per_head: score_mod.per_head.map(|view| tensor(view).head_arguments()),
        sinks: sinks.address,
        sink_stride: sinks.strides[0],
    }
}
