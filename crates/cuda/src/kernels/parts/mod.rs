//! What all attention kernels share. These parts work on accumulator fragments, and don't know how tiles are
//! loaded or which MMA they use. A feature that is off emits nothing.

pub mod bias_gradient;
pub mod block_info;
pub mod captured_gradient;
pub mod dropout;
pub mod forward_pass;
pub mod geometry;
pub mod kv_cache;
pub mod mask_mod;
pub mod masking;
pub mod probabilities;
pub mod program;
pub mod score_tensor;
pub mod scoring;
pub mod softmax;
pub mod tile_scheduler;
pub mod two_level;

use undivided_expr::Leaf;
use undivided_ptx::{Float, parameters};

use self::captured_gradient::CapturedGradients;
use self::dropout::DropoutArguments;
use self::geometry::{Batching, Bounds, GeometryArguments};
use self::masking::MaskLayout;
use self::score_tensor::ScoreTensorArguments;
use self::scoring::{ScoreMod, ScoringArguments};

/// The options of a problem that change a kernel's PTX.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Features {
    pub batching: Batching,
    pub bounds: Bounds,
    /// `None` if scores are only scaled, by a positive number of ordinary size. That scale is folded into exp2.
    pub score_mod: Option<ScoreMod>,
    pub sinks: Option<Float>,
    pub mask: Option<MaskLayout>,
    pub dropout: bool,
    /// Only in the one backward kernel that adds to them.
    pub captured_gradients: Option<CapturedGradients>,
    /// Only in a dK/dV kernel whose tiles add to dQaccum in turn. Each follows the one before through the queries.
    pub orders_dq: bool,
    /// For very long rows: the terms between two flushes of [`two_level`] accumulation.
    pub flush_interval: Option<usize>,
}

impl Features {
    /// Whether the backward pass keeps a derivative beside each probability, as it does with a softcap.
    pub fn has_score_derivative(&self) -> bool {
        self.score_mod.is_some_and(|score_mod| score_mod.program.derivative.is_some())
    }

    /// A block mask takes one of these layouts, as does a mask function or a prepared mask.
    pub fn may_have_block_mask(&self) -> bool {
        self.has_aligned_bits() || matches!(self.mask, Some(MaskLayout::Function(_)))
    }

    /// Whether the kernel loads an element of a bias or of a boolean mask for each score.
    pub fn loads_per_score(&self) -> bool {
        self.score_loads().next().is_some() || matches!(self.mask, Some(MaskLayout::Bytes(_)))
    }

    /// Whether all tiles have the same blocks, and so take the same time.
    pub fn has_equal_tiles(&self) -> bool {
        self.batching == Batching::Dense && self.bounds == Bounds::None && self.mask.is_none()
    }

    /// A bias by position, such as ALiBi, peaks on the diagonal. If the forward kernel starts there and wraps round, its
    /// maxima settle in the first step, and it seldom rescales.
    pub fn starts_on_diagonal(&self) -> bool {
        self.has_equal_tiles() && self.score_reads(Leaf::Query) && self.score_reads(Leaf::Key)
    }

    pub fn score_reads(&self, leaf: Leaf) -> bool {
        self.score_mod.is_some_and(|score_mod| score_mod.program.leaves().any(|own| own == leaf))
    }

    /// For the forward kernel. Stream-K would move the flushes, and so change the bits.
    pub fn allows_stream_k(&self) -> bool {
        self.has_equal_tiles() && self.flush_interval.is_none()
    }
}

parameters! {
    /// A problem, apart from q, k and v.
    pub struct ProblemArguments => ProblemParameters {
        geometry: GeometryArguments,
        scoring: ScoringArguments,
        mask: ScoreTensorArguments,
        mask_blocks: ScoreTensorArguments,
        dropout: DropoutArguments,
    }
}
