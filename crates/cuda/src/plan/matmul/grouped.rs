//! What groups add to a GEMM's plan. The host does not know their sizes, so it chooses a kernel for typical ones.

use undivided_core::Result;
use undivided_core::matmul::{GroupedAxis, Groups, Sizes};
use undivided_ptx::launch::Address;
use undivided_ptx::warp;

use super::candidates::{Choice, Kernel, Shape};
use super::operand;
use crate::kernels::Variant;
use crate::kernels::lengths::offsets;
use crate::kernels::matmul::groups::{GroupArguments, Grouping, OffsetArguments};
use crate::kernels::matmul::{A, B, Layout};
use crate::plan::builder::PlanBuilder;
use crate::plan::tensor::{ALIGNMENT, Tensor};

/// Warps for each SM that clear rows: enough to fill the memory's bandwidth, and few to start when there are none.
const CLEARING_WARPS: usize = 16;

impl Grouping {
    /// A TMA box starts at a multiple of 16 bytes, and a group anywhere. So the grouped axis counts rows in memory.
    pub(super) fn required_layout(self, operand: usize) -> Option<Layout> {
        match self.axis {
            GroupedAxis::Rows => (operand == A).then_some(Layout::KMajor),
            GroupedAxis::Depth => Some(Layout::MnMajor),
        }
    }

    /// Whether a kernel can take groups, and is worth compiling for them.
    pub(super) fn suits(self, kernel: &Kernel) -> bool {
        let Kernel::Hopper(config) = kernel else { return true };
        // The scheduler needs the registers of larger tiles, and a gather the third warpgroup's store warp.
        let fits = config.m_tiles * config.block_n <= 256 && config.warpgroups <= 2;
        let is_common =
            (config.block_n < 32 || config.block_n.is_multiple_of(32)) && (config.m_tiles == 1 || config.ping_pong);
        // Beside partial sums for as many, the consumers leave a gather too few registers.
        let fits = fits && (self.gathered.is_none() || config.promoted_columns().is_none() || config.block_n <= 128);
        fits && is_common && self.gathered.is_none_or(|operand| config.multicast(operand) == 1)
    }
}

impl Shape {
    /// With the groups that are not empty, at their mean size, if each row fell into one at random.
    pub(super) fn with_mean_groups(mut self) -> Self {
        let (Some(Grouping { axis, .. }), Sizes { batch: [_, groups], rows, depth, .. }) = (self.grouping, self.sizes)
        else {
            return self;
        };
        if axis == GroupedAxis::Depth {
            self.sizes.depth = depth.div_ceil(groups);
            return self;
        }
        let share = -(-(rows as f64) / groups as f64).exp_m1();
        let used = ((share * groups as f64).round() as usize).max(1);
        self.operand_bytes[B] = self.operand_bytes[B] / groups as u64 * used as u64;
        self.sizes = Sizes { batch: [1, used], rows: rows.div_ceil(used), ..self.sizes };
        self
    }

    /// A plain GEMM that takes `kernel` about as long. Half of a group's last tile, or k-block, is wasted.
    pub(super) fn without_groups(self, kernel: &Kernel) -> Self {
        let (Some(Grouping { axis, .. }), mut shape) = (self.grouping, self.with_mean_groups()) else { return self };
        let (Sizes { batch: [_, groups], rows, depth, .. }, [tile_m, _, tile_k]) = (shape.sizes, kernel.tile());
        let height = tile_m * kernel.cluster()[0];
        shape.sizes = match axis {
            GroupedAxis::Rows => Sizes { batch: [1, 1], rows: groups * (rows + height / 2).max(height), ..shape.sizes },
            GroupedAxis::Depth => Sizes { depth: depth + tile_k / 2, ..shape.sizes },
        };
        Self { grouping: None, ..shape }
    }

    /// [`Choice::work_tiles`], or for groups of rows the most that any offsets give.
    pub(super) fn most_work_tiles(&self, choice: &Choice) -> usize {
        let Sizes { batch: [_, groups], rows, .. } = self.sizes;
        if self.grouping.is_none_or(|grouping| grouping.axis == GroupedAxis::Depth) {
            return choice.work_tiles(&self.sizes);
        }
        let height = choice.kernel.tile()[0] * choice.kernel.cluster()[0];
        let rows = (rows / height + groups).min(rows) * height;
        choice.work_tiles(&Sizes { batch: [1, 1], rows, ..self.sizes })
    }
}

fn offset_arguments(groups: &Groups, sizes: &Sizes) -> OffsetArguments {
    let Tensor { address, strides, .. } = Tensor::of(&groups.offsets);
    OffsetArguments { address, stride: strides[0], groups: sizes.batch[1] as i32, extent: groups.extent(sizes) as i32 }
}

/// `source` is the gathered operand, as stored.
pub fn arguments(groups: &Groups, sizes: &Sizes, source: Option<Tensor>) -> GroupArguments {
    GroupArguments {
        offsets: offset_arguments(groups, sizes),
        indices: Tensor::optional(groups.gather.map(|gather| gather.indices)).address,
        source: operand::matrix_arguments(&source.unwrap_or(Tensor::NULL)),
    }
}

/// Adds the launch that checks a user's offsets, and clears the rows of `out` beyond them.
pub fn check(builder: &mut PlanBuilder, groups: &Groups, sizes: &Sizes, out: &Tensor) -> Result<()> {
    let (has_tail, element_bytes) = (groups.axis == GroupedAxis::Rows, out.dtype.bytes());
    let bytes = if out.has_aligned_rows(ALIGNMENT) { ALIGNMENT } else { element_bytes };
    let ([_, matrices, rows, columns], mut out) = (out.extents(), out.permuted([1, 2, 3, 0]));
    out.strides[2] *= (bytes / element_bytes) as i64;
    let arguments = offsets::Arguments {
        offsets: offset_arguments(groups, sizes),
        out: out.arguments(),
        extents: [if has_tail { 1 } else { matrices }, rows, columns / (bytes / element_bytes) as i32],
        has_tail: has_tail.into(),
        record: Address::Absolute(builder.chip.fault_record),
    };
    let warps = sizes.rows.min(CLEARING_WARPS * builder.chip.multiprocessors as usize);
    builder.launch_tasks(Variant::CheckOffsets(bytes, builder.target), &[warps], warp::LANES, &arguments)
}
