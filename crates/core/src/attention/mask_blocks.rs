//! The table that says which blocks of a boolean mask are wholly hidden or wholly seen.
//!
//! It is contiguous uint8 (batch, heads, query blocks, key blocks), with one entry along each axis that the mask
//! broadcasts. An entry holds [`SOME_SEEN`], [`SOME_HIDDEN`] or both, so blocks combine by bitwise or.

use crate::{DType, Result, View, ensure};

/// Queries, and keys, in a block.
pub const BLOCK: usize = 64;
pub const SOME_SEEN: u8 = 1;
pub const SOME_HIDDEN: u8 = 2;

/// `mask` as (batch, heads, queries, keys), with one element and stride 0 on each axis that it broadcasts or that
/// was expanded.
pub fn collapsed(mask: &View) -> Result<View> {
    ensure!(mask.dtype == DType::Bool, Type, "mask is {}; it must be bool (give additive terms as bias)", mask.dtype);
    let mask = mask.broadcastable::<4>();
    let kept = |axis: usize| (mask.strides()[axis] != 0 || mask.shape()[axis] == 0).then_some(axis);
    Ok(mask.rearranged([0, 1, 2, 3].map(kept)))
}

/// The table for `mask`, at address 0.
pub fn table_for(mask: &View) -> Result<View> {
    let mask = collapsed(mask)?;
    let shape = mask.shape();
    View::contiguous("mask", 0, DType::U8, &[shape[0], shape[1], shape[2].div_ceil(BLOCK), shape[3].div_ceil(BLOCK)])
}
