//! FlexAttention's block mask: for each row of blocks of the scores, lists of the blocks that are visited.
//!
//! An unlisted block is hidden, a full one is seen, and in a partial one the mask function decides. Paths first turn
//! the lists into *kinds*: a byte for each block, which combine by bitwise or like the entries of
//! [a mask's table](super::mask_blocks).

use super::mask_blocks::{SOME_HIDDEN, SOME_SEEN};
use super::{MAX_LENGTH, Sizes};
use crate::check::ensure_dtype;
use crate::{DType, Result, View, ensure};

pub const UNLISTED: u8 = SOME_HIDDEN;
pub const FULL: u8 = SOME_SEEN;
pub const PARTIAL: u8 = SOME_SEEN | SOME_HIDDEN;

/// Both hold int32. Their batch and heads may be 1.
#[derive(Clone, Copy, Debug)]
pub struct BlockLists {
    /// (batch, heads, rows of blocks).
    pub counts: View,
    /// With one more axis. Entries beyond the count, and those that name no block, mean nothing.
    pub indices: View,
}

#[derive(Clone, Copy, Debug)]
pub struct BlockMask {
    /// The queries and the keys in a block.
    pub size: [usize; 2],
    pub partial: BlockLists,
    /// A block in both lists is full.
    pub full: Option<BlockLists>,
    /// The counts of partial and of full blocks in each column. They only order the backward pass's work.
    pub column_counts: [Option<View>; 2],
}

impl BlockMask {
    /// With stride 0 wherever it broadcasts.
    pub(super) fn checked(&self, sizes: &Sizes) -> Result<Self> {
        let size = self.size;
        ensure!(!size.contains(&0), Value, "expected block_mask to have a positive block size, got {size:?}");
        let size = size.map(|side| side.min(MAX_LENGTH));
        let blocks = [sizes.queries.div_ceil(size[0]), sizes.keys.div_ceil(size[1])];
        let checked = |name: &str, view: View, rank: usize, blocks: usize| {
            ensure_dtype(name, &view, DType::I32)?;
            let (shape, Sizes { batch, heads, .. }) = (view.shape(), *sizes);
            let fits = shape.len() == rank && [1, batch].contains(&shape[0]) && [1, heads].contains(&shape[1]);
            ensure!(
                fits && shape[2] >= blocks && shape.iter().all(|&extent| extent <= MAX_LENGTH),
                Value,
                "expected {name} of {rank} axes that start with ({batch} or 1, {heads} or 1, {blocks}), got {shape:?}"
            );
            Ok(if rank == 3 { view.broadcastable::<3>() } else { view.broadcastable::<4>() })
        };
        let lists = |[of_counts, of_indices]: [&str; 2], BlockLists { counts, indices }| -> Result<_> {
            let counts = checked(of_counts, counts, 3, blocks[0])?;
            Ok(BlockLists { counts, indices: checked(of_indices, indices, 4, blocks[0])? })
        };
        let [of_partial, of_full] =
            [("q_num_blocks", self.column_counts[0]), ("full_q_num_blocks", self.column_counts[1])]
                .map(|(name, counts)| counts.map(|counts| checked(name, counts, 3, blocks[1])).transpose());
        Ok(Self {
            size,
            partial: lists(["kv_num_blocks", "kv_indices"], self.partial)?,
            full: self.full.map(|full| lists(["full_kv_num_blocks", "full_kv_indices"], full)).transpose()?,
            column_counts: [of_partial?, of_full?],
        })
    }

    /// Each list, and the kind that it gives its blocks. A later one overrides an earlier one.
    pub fn lists(&self) -> impl Iterator<Item = (BlockLists, u8)> + use<> {
        [(self.partial, PARTIAL)].into_iter().chain(self.full.map(|full| (full, FULL)))
    }

    /// (batch, heads, rows of blocks, columns of blocks), with 1 for a batch or heads that all lists broadcast.
    pub fn kinds_shape(&self, sizes: &Sizes) -> [usize; 4] {
        let views = || self.lists().flat_map(|(lists, _)| [lists.counts, lists.indices]);
        let extent = |axis: usize, full: usize| if views().all(|view| view.strides()[axis] == 0) { 1 } else { full };
        let [rows, columns] = [sizes.queries.div_ceil(self.size[0]), sizes.keys.div_ceil(self.size[1])];
        [extent(0, sizes.batch), extent(1, sizes.heads), rows, columns]
    }
}
