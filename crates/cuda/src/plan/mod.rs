//! The planner: from a checked problem and a chip to launches.

mod attention_estimate;
mod backward;
mod bias_blocks;
mod builder;
mod cached;
mod captured_gradients;
mod cross_entropy;
mod experts;
mod forward;
mod functions;
mod hopper;
mod lengths;
mod matmul;
mod merge;
mod mma;
mod norm;
mod problem;
mod quantized;
mod rowwise;
mod schedule;
mod tensor;
mod tuning;

use undivided_core::attention::mask_blocks::{self, Prepared};
use undivided_core::{Result, View, ensure};
use undivided_ptx::Target;
use undivided_ptx::hopper::cluster::MAX_BLOCKS;

pub use self::attention_estimate::{AttentionEstimate, attention_estimate};
pub use self::backward::backward;
use self::builder::PlanBuilder;
pub use self::cached::{cached, write_cache};
pub use self::cross_entropy::cross_entropy;
pub use self::experts::experts;
pub use self::forward::{forward, forward_preferring_8_bits};
pub use self::matmul::{Estimate, gated, gated_candidates, matmul, matmul_candidates, matmul_estimate};
pub use self::merge::{merge, merge_backward};
pub use self::norm::norm;
pub use self::quantized::quantized;
pub use self::rowwise::rowwise;
use self::tensor::Tensor;
use crate::kernels::Variant;

pub type Plan = undivided_ptx::launch::Plan<Variant>;

/// What the planner knows of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chip {
    /// Compute capability, major and minor.
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    /// The most shared memory that one block can opt in to.
    pub shared_bytes: u32,
    pub l2_bytes: u64,
    /// Takes the mma path even if it has a faster one.
    pub mma_only: bool,
    /// The most thread blocks in a cluster. A green context may hold fewer than the whole chip does.
    pub cluster_blocks: u32,
    /// Where kernels record a [`Fault`](crate::kernels::Fault); 0 if nowhere.
    pub fault_record: u64,
}

impl Chip {
    pub const H100: Self = Self::new((9, 0), 132, 227 << 10, 50 << 20);
    pub const A100: Self = Self::new((8, 0), 108, 163 << 10, 40 << 20);
    /// Like all cards of compute capability 8.6, 8.9 and 12.0, it has 99 KB.
    pub const RTX_4090: Self = Self::new((8, 9), 128, 99 << 10, 72 << 20);

    pub const fn new(capability: (u32, u32), multiprocessors: u32, shared_bytes: u32, l2_bytes: u64) -> Self {
        let cluster_blocks = MAX_BLOCKS as u32;
        Self { capability, multiprocessors, shared_bytes, l2_bytes, mma_only: false, cluster_blocks, fault_record: 0 }
    }

    /// The name of the path that this chip takes, or why it has none.
    pub fn path(&self) -> Result<&'static str> {
        Ok(if self.target()? == Target::Hopper { "hopper" } else { "mma" })
    }

    fn target(&self) -> Result<Target> {
        let (major, minor) = self.capability;
        ensure!(
            major >= 8,
            Unsupported,
            "expected a GPU of compute capability 8.0 (Ampere) or later, got {major}.{minor}"
        );
        Ok(if self.capability == (9, 0) && !self.mma_only { Target::Hopper } else { Target::Ampere })
    }
}

/// Fills `prepared`, laid out by [`mask_blocks::prepared_for`], for `mask`.
pub fn prepare_mask(mask: &View, prepared: &View, chip: &Chip) -> Result<Plan> {
    let (mut builder, mask) = (PlanBuilder::new(chip, false)?, mask_blocks::collapsed(mask)?);
    let Prepared { bits, table } = Prepared::new(prepared, mask.shape())?;
    builder.classify_mask_blocks(&Tensor::of(&mask), &Tensor::of(&table), Some(Tensor::of(&bits)))?;
    Ok(builder.finish())
}
