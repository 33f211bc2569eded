//! Boolean masks that are analysed once for many calls.

use undivided_core::attention::mask_blocks;

use crate::internal::{self, runtime::StreamScratch};
use crate::{Result, Tensor, TensorView};

/// A boolean mask with the table of its blocks that are wholly hidden or wholly seen.
#[derive(Debug)]
pub struct PreparedMask<'a> {
    pub(crate) values: TensorView<'a>,
    pub(crate) blocks: Tensor,
}

/// Finds the empty and the full blocks of `mask` once, for [`Attention::prepared_mask`](crate::Attention::prepared_mask)
/// in every layer.
pub fn prepare_mask<'a>(mask: impl Into<TensorView<'a>>) -> Result<PreparedMask<'a>> {
    let values = mask.into();
    let blocks = Tensor::unwritten(&mask_blocks::table_for(&values.view)?, values.stream)?;
    // SAFETY: the mask is borrowed, and the table is new and on its stream.
    unsafe { internal::prepare_mask(&values.view, &blocks.view().view, values.stream, &mut StreamScratch::default()) }?;
    Ok(PreparedMask { values, blocks })
}
