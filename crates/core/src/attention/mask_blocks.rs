//! The table that says which blocks of a boolean mask are wholly hidden or wholly seen, and prepared masks.
//!
//! A table is contiguous uint8 (batch, heads, query blocks, key blocks), with one entry along each axis that the mask
//! broadcasts. An entry holds [`SOME_SEEN`], [`SOME_HIDDEN`] or both, so blocks combine by bitwise or.

use crate::{DType, Result, View, ensure};

/// Queries, and keys, in a block.
pub const BLOCK: usize = 64;
pub const SOME_SEEN: u8 = 1;
pub const SOME_HIDDEN: u8 = 2;

/// `mask` as (batch, heads, queries, keys), with one element and stride 0 on each axis that it broadcasts or that
/// was expanded.
pub fn collapsed(mask: &View) -> Result<View> {
    ensure!(
        mask.dtype == DType::Bool,
        Type,
        "expected mask to be bool, got {}; pass additive terms as bias",
        mask.dtype
    );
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

/// The layout of `mask` when it is prepared, at address 0: contiguous int64 (batch, heads, rows, key blocks).
///
/// The first rows are the queries', with a bit for each key; bits beyond the last key mean nothing. The others hold the
/// table, a word for each entry. Where the mask broadcasts along keys, a word's bits are all equal.
pub fn prepared_for(mask: &View) -> Result<View> {
    prepared_layout(collapsed(mask)?.shape())
}

fn prepared_layout(shape: &[usize]) -> Result<View> {
    let rows = shape[2] + shape[2].div_ceil(BLOCK);
    View::contiguous("mask", 0, DType::I64, &[shape[0], shape[1], rows, shape[3].div_ceil(BLOCK)])
}

/// The parts of a prepared mask. Like the mask, each has one element and stride 0 where that broadcasts.
#[derive(Clone, Copy, Debug)]
pub struct Prepared {
    /// int64 (batch, heads, queries, key blocks).
    pub bits: View,
    /// uint8: the low byte of each entry's word.
    pub table: View,
}

impl Prepared {
    /// `shape` is that of the [`collapsed`] mask.
    pub fn new(prepared: &View, shape: &[usize]) -> Result<Self> {
        let layout = prepared_layout(shape)?;
        let (expected, got) = ((layout.dtype, layout.shape()), (prepared.dtype, prepared.shape()));
        ensure!(
            got == expected,
            Value,
            "expected a prepared mask of int64 {:?}, got {} {:?}",
            expected.1,
            got.0,
            got.1
        );
        let part = |first_row: usize, rows: usize, dtype: DType| {
            let (address, each) =
                (prepared.address_of(&[0, 0, first_row, 0]), (DType::I64.bytes() / dtype.bytes()) as isize);
            let strides = [0, 1, 2, 3].map(|axis| prepared.strides()[axis].wrapping_mul(each));
            let extents = [shape[0], shape[1], rows, layout.shape()[3]];
            View::new("mask", address, dtype, &extents, &strides).map(|view| view.broadcastable::<4>())
        };
        Ok(Self { bits: part(0, shape[2], DType::I64)?, table: part(shape[2], shape[2].div_ceil(BLOCK), DType::U8)? })
    }
}
