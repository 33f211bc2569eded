//! From a problem and a chip to launches.

mod attention_estimate;
mod backward;
mod cached;
mod draft;
mod forward;
mod hopper;
mod matmul;
mod merge;
mod mma;
mod problem;
mod rowwise;
mod schedule;
mod tensor;
mod tuning;

use undivided_core::{Result, View, ensure};
use undivided_ptx::Target;

pub use self::attention_estimate::{AttentionEstimate, attention_estimate};
pub use self::backward::backward;
pub use self::cached::cached;
use self::draft::Draft;
pub use self::forward::forward;
pub use self::matmul::{Estimate, matmul, matmul_candidates, matmul_estimate};
pub use self::merge::{merge, merge_backward};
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
}

impl Chip {
    pub const H100: Self =
        Self { capability: (9, 0), multiprocessors: 132, shared_bytes: 227 << 10, l2_bytes: 50 << 20, mma_only: false };
    pub const A100: Self =
        Self { capability: (8, 0), multiprocessors: 108, shared_bytes: 163 << 10, l2_bytes: 40 << 20, mma_only: false };
    /// Like all cards of compute capability 8.6, 8.9 and 12.0, it has 99 KB.
    pub const RTX_4090: Self =
        Self { capability: (8, 9), multiprocessors: 128, shared_bytes: 99 << 10, l2_bytes: 72 << 20, mma_only: false };

    /// The name of the path that this chip takes, or why it has none.
    pub fn path(&self) -> Result<&'static str> {
        Ok(if self.target()? == Target::Hopper { "hopper" } else { "mma" })
    }

    fn target(&self) -> Result<Target> {
        let (major, minor) = self.capability;
        ensure!(
            major >= 8,
            Unsupported,
            "this GPU has compute capability {major}.{minor}; the kernels need 8.0 (Ampere) or later"
        );
        Ok(if self.capability == (9, 0) && !self.mma_only { Target::Hopper } else { Target::Ampere })
    }
}

/// Fills `table`, a [`table_for`](undivided_core::attention::mask_blocks::table_for) `mask`.
pub fn prepare_mask(mask: &View, table: &View, chip: &Chip) -> Result<Plan> {
    let mut draft = Draft::new(chip, false)?;
    draft
        .find_mask_blocks(&Tensor::of(&undivided_core::attention::mask_blocks::collapsed(mask)?), &Tensor::of(table))?;
    Ok(draft.finish())
}
