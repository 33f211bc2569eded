//! The ways in which a tensor can lie in its buffer.

use rayon::prelude::*;
use undivided_core::{DType, Result, View};

/// NaN in every float type and −1 as an integer: what outputs, gaps and guard zones hold before a run.
pub const POISON: u8 = 0xFF;
/// Before and after every tensor: more than a row of the widest head.
const GUARD_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Storage {
    #[default]
    Dense,
    /// Cut out of a tensor that is larger on every axis. Rows stay 16-byte aligned.
    Sliced,
    /// It starts one element late, and each row is one element longer.
    Misaligned,
    /// The first axis runs fastest.
    Transposed,
    /// Every stride but the last is negative.
    Reversed,
    /// Every stride is negative.
    Mirrored,
    /// Stride 0 on the axes whose bit is set. For inputs only.
    Expanded(u8),
}

impl Storage {
    /// All that an output can have.
    pub const WRITABLE: [Self; 6] =
        [Self::Dense, Self::Sliced, Self::Misaligned, Self::Transposed, Self::Reversed, Self::Mirrored];

    /// A view whose address counts from the start of its buffer, and the buffer's length.
    pub fn lay_out(self, dtype: DType, shape: &[usize]) -> Result<(View, usize)> {
        let last = shape.len().saturating_sub(1);
        let (mut strides, mut elements, mut first) = (vec![0; shape.len()], 1, usize::from(self == Self::Misaligned));
        for step in 0..shape.len() {
            let axis = if self == Self::Transposed { step } else { last - step };
            if matches!(self, Self::Expanded(axes) if axes >> axis & 1 == 1) {
                continue;
            }
            let backwards = self == Self::Mirrored || (self == Self::Reversed && axis != last);
            strides[axis] = if backwards { -(elements as isize) } else { elements as isize };
            first += if backwards { shape[axis].saturating_sub(1) * elements } else { 0 };
            elements *= match self {
                Self::Sliced if axis == last => (shape[axis] + 1).next_multiple_of(16),
                Self::Sliced => shape[axis] + 1,
                Self::Misaligned if axis == last => shape[axis] + 1,
                _ => shape[axis].max(1),
            };
        }
        let view = View::new("a case's tensor", (GUARD_BYTES + first * dtype.bytes()) as u64, dtype, shape, &strides)?;
        Ok((view, (elements + 1) * dtype.bytes() + 2 * GUARD_BYTES))
    }
}

/// From an element's position in row-major order to its index, for a view of four axes.
pub fn unflatten(view: &View) -> impl Fn(usize) -> [usize; 4] + Send + Sync + use<> {
    let [_, second, third, last] = [0, 1, 2, 3].map(|axis| view.shape()[axis]);
    move |at| [at / (second * third * last), at / (third * last) % second, at / last % third, at % last]
}

/// Every index of a view of four axes, in row-major order.
pub fn indices(view: &View) -> impl Iterator<Item = [usize; 4]> + use<> {
    (0..view.elements()).map(unflatten(view))
}

/// Calls `visit` with the index and the bytes of each element of `view`, whose address counts from `buffer`'s start.
/// Elements that share their bytes are visited once.
pub fn for_each_element(view: &View, buffer: &mut [u8], visit: impl Fn([usize; 4], &mut [u8]) + Sync) {
    let (size, axes) = (view.dtype.bytes(), view.broadcastable::<4>());
    let extent = |axis: usize| if axes.strides()[axis] == 0 { axes.shape()[axis].min(1) } else { axes.shape()[axis] };
    let shape = [0, 1, 2, 3].map(extent);
    let rows = if shape[3] == 0 { 0 } else { shape[0] * shape[1] * shape[2] };
    let index = |row: usize, last| [row / (shape[1] * shape[2]), row / shape[2] % shape[1], row % shape[2], last];
    let dense = View::contiguous("", axes.address, view.dtype, axes.shape()).map(|dense| dense.broadcastable::<4>());
    if rows > 0 && dense == Ok(axes) {
        let chunks = buffer[view.address as usize..][..view.dense_bytes()].par_chunks_mut(shape[3] * size);
        return chunks.enumerate().with_min_len(64).for_each(|(row, bytes)| {
            let [first, second, third, _] = index(row, 0);
            bytes.chunks_mut(size).enumerate().for_each(|(last, bytes)| visit([first, second, third, last], bytes));
        });
    }
    for index in (0..rows).flat_map(|row| (0..shape[3]).map(move |last| index(row, last))) {
        visit(index, &mut buffer[axes.address_of(&index) as usize..][..size]);
    }
}
