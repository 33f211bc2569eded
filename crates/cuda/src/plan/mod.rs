//! From a problem and a chip to launches.

mod backward;
mod draft;
mod forward;
mod problem;
mod schedule;
mod tensor;
mod tuning;

use undivided_core::{Result, View};

pub use self::backward::backward;
use self::draft::Draft;
pub use self::forward::forward;
use self::tensor::Tensor;
use crate::kernels::Variant;

pub type Plan = undivided_ptx::launch::Plan<Variant>;

/// What the planner knows of a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Chip {
    /// Compute capability, major and minor.
    pub capability: (u32, u32),
    pub multiprocessors: u32,
    /// The most shared memory that one block can opt in to.
    pub shared_bytes: u32,
    pub l2_bytes: u64,
}

impl Chip {
    pub const H100: Self =
        Self { capability: (9, 0), multiprocessors: 132, shared_bytes: 227 << 10, l2_bytes: 50 << 20 };

    /// The name of the path that this chip takes, or why it has none.
    pub fn path(&self) -> Result<&'static str> {
        let (major, minor) = self.capability;
        undivided_core::ensure!(
            self.capability == (9, 0),
            Unsupported,
            "this GPU has compute capability {major}.{minor}; the kernels need 9.0 (Hopper: H100, H200)"
        );
        Ok("hopper")
    }
}

/// Fills `table`, a [`table_for`](undivided_core::attention::mask_blocks::table_for) `mask`.
pub fn prepare_mask(mask: &View, table: &View, chip: &Chip) -> Result<Plan> {
    let mut draft = Draft::new(chip, false)?;
    draft
        .find_mask_blocks(&Tensor::of(&undivided_core::attention::mask_blocks::collapsed(mask)?), &Tensor::of(table))?;
    Ok(draft.finish())
}
