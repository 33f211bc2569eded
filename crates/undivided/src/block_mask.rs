//! Block-sparse masks.

use crate::raw::{self, BlockLists};
use crate::{Result, Stream, TensorView};

/// FlexAttention's block mask, for [`Attention::block_mask`](crate::Attention::block_mask).
///
/// For each row of blocks it lists those that are visited. `counts` are i32 (batch, heads, rows of blocks), and
/// `indices` have one more axis; their batch and heads may be 1. Entries beyond a count mean nothing.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct BlockMask<'a> {
    size: [usize; 2],
    partial: [TensorView<'a>; 2],
    full: Option<[TensorView<'a>; 2]>,
}

impl<'a> BlockMask<'a> {
    /// With blocks of `size` queries and keys, and the lists of the partial ones, in which the mask function decides.
    pub fn new(size: [usize; 2], counts: impl Into<TensorView<'a>>, indices: impl Into<TensorView<'a>>) -> Self {
        Self { size, partial: [counts.into(), indices.into()], full: None }
    }

    /// The lists of the blocks that are wholly seen.
    pub fn full(self, counts: impl Into<TensorView<'a>>, indices: impl Into<TensorView<'a>>) -> Self {
        Self { full: Some([counts.into(), indices.into()]), ..self }
    }

    pub(crate) fn on(&self, stream: Stream) -> Result<raw::BlockMask> {
        let lists = |views: [TensorView; 2]| {
            let [counts, indices] = views.map(|view| view.beside_q("block_mask", stream));
            Ok(BlockLists { counts: counts?, indices: indices? })
        };
        let (partial, full) = (lists(self.partial)?, self.full.map(lists).transpose()?);
        Ok(raw::BlockMask { size: self.size, partial, full, column_counts: [None; 2] })
    }
}
