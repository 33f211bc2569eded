//! Boolean masks that are analysed once for many calls.

use undivided_core::attention::mask_blocks;

use crate::raw::{self, Allocating};
use crate::{Result, Tensor, TensorView};

/// A boolean mask as bits of its own, with the table of its blocks that are wholly hidden or wholly seen.
#[derive(Debug)]
pub struct PreparedMask {
    /// The mask's shape. Nothing is read through it.
    pub(crate) outline: TensorView<'static>,
    pub(crate) bits: Tensor,
}

/// Packs `mask` and finds its empty and its full blocks once, for
/// [`Attention::prepared_mask`](crate::Attention::prepared_mask) in every layer.
pub fn prepare_mask<'a>(mask: impl Into<TensorView<'a>>) -> Result<PreparedMask> {
    let TensorView { view, stream, .. } = mask.into();
    // SAFETY: the mask is borrowed and on the stream.
    let bits = unsafe { raw::prepare_mask(&mut Allocating(stream), &view, ()) }?;
    Ok(PreparedMask { outline: TensorView::of(mask_blocks::collapsed(&view)?.at(0), stream), bits })
}
