//! Where a tensor's elements lie, on any device.

use std::ops::Range;

use crate::{DType, Result, ensure};

/// The most axes that a view has.
pub const MAX_RANK: usize = 4;

/// A strided tensor as plain data. It owns nothing: whoever runs a problem vouches for the memory behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    /// Of the element whose indices are all zero.
    pub address: u64,
    pub dtype: DType,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [isize; MAX_RANK],
}

impl View {
    /// Strides count elements, and may be zero or negative. `name` is the argument, for errors.
    pub fn new(name: &str, address: u64, dtype: DType, shape: &[usize], strides: &[isize]) -> Result<Self> {
        let rank = shape.len();
        ensure!(rank <= MAX_RANK, Value, "expected {name} to have at most {MAX_RANK} axes, got {rank} axes: {shape:?}");
        ensure!(
            strides.len() == rank,
            Value,
            "expected {name} to have a stride for each of {rank} axes, got {}",
            strides.len()
        );
        let bytes = shape.iter().try_fold(dtype.bytes(), |bytes, &extent| bytes.checked_mul(extent.max(1)));
        let reach = shape.iter().zip(strides).try_fold(0usize, |reach, (&extent, stride)| {
            reach.checked_add(extent.saturating_sub(1).checked_mul(stride.unsigned_abs())?.checked_mul(dtype.bytes())?)
        });
        ensure!(
            [bytes, reach].iter().all(|size| size.is_some_and(|size| size < 1 << 60)),
            Value,
            "expected {name} to span under 2^60 bytes, got shape {shape:?} and strides {strides:?}"
        );
        ensure!(
            address.is_multiple_of(dtype.bytes() as u64) || shape.contains(&0),
            Value,
            "expected {name} to start at a multiple of {} bytes for {dtype}, got {address:#x}",
            dtype.bytes()
        );
        let mut view = Self { address, dtype, rank, shape: [1; MAX_RANK], strides: [0; MAX_RANK] };
        view.shape[..rank].copy_from_slice(shape);
        view.strides[..rank].copy_from_slice(strides);
        Ok(view)
    }

    /// A view without gaps whose last axis runs fastest.
    pub fn contiguous(name: &str, address: u64, dtype: DType, shape: &[usize]) -> Result<Self> {
        let unplaced = Self::new(name, address, dtype, shape, &[0; MAX_RANK][..shape.len().min(MAX_RANK)])?;
        Ok(unplaced.packed_in_order([0, 1, 2, 3]))
    }

    /// A view at address 0, without gaps, whose axes lie in memory in the same order as this one's.
    /// Its last axis has `width` elements.
    pub fn dense_like(&self, width: usize) -> Self {
        // Broadcast axes and those of one element say nothing about the order: they keep their place.
        let informs = |axis: usize| axis < self.rank && self.shape[axis] > 1 && self.strides[axis] != 0;
        let mut order = [0, 1, 2, 3];
        for outer in (0..MAX_RANK).filter(|&axis| informs(axis)) {
            for inner in (outer + 1..MAX_RANK).filter(|&axis| informs(axis)) {
                if self.strides[order[inner]].unsigned_abs() > self.strides[order[outer]].unsigned_abs() {
                    order.swap(outer, inner);
                }
            }
        }
        let mut dense = self.at(0);
        dense.shape[self.rank.saturating_sub(1)] = width;
        dense.packed_in_order(order)
    }

    fn packed_in_order(mut self, outermost_first: [usize; MAX_RANK]) -> Self {
        let mut stride: isize = 1;
        for axis in outermost_first.into_iter().rev().filter(|&axis| axis < self.rank) {
            self.strides[axis] = stride;
            stride = stride.saturating_mul(self.shape[axis].max(1) as isize);
        }
        self
    }

    /// The same view at another address.
    pub fn at(self, address: u64) -> Self {
        Self { address, ..self }
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    /// In elements.
    pub fn strides(&self) -> &[isize] {
        &self.strides[..self.rank]
    }

    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |count, &extent| count.saturating_mul(extent))
    }

    /// The bytes that a dense copy takes.
    pub fn dense_bytes(&self) -> usize {
        self.elements().saturating_mul(self.dtype.bytes())
    }

    /// The addresses from its lowest element to the end of its highest. It must have elements.
    pub fn span(&self) -> Range<u64> {
        let corner = |sign: isize| {
            let axes = self.shape().iter().zip(self.strides());
            let index = axes.map(|(extent, stride)| if stride.signum() == sign { extent - 1 } else { 0 });
            self.address_of(&index.collect::<Vec<_>>())
        };
        corner(-1)..corner(1) + self.dtype.bytes() as u64
    }

    /// The address of an element. Missing indices are zero.
    pub fn address_of(&self, index: &[usize]) -> u64 {
        let offset: isize = index.iter().zip(self.strides).map(|(&index, stride)| index as isize * stride).sum();
        self.address.wrapping_add_signed((offset * self.dtype.bytes() as isize) as i64)
    }

    /// For a view of four axes, the first three indices of the row with this number.
    pub fn row_index(&self, row: usize) -> [usize; 3] {
        let [_, second, third, _] = self.shape;
        [row / (second * third), row / third % second, row % third]
    }

    /// A view of the listed axes, in that order. `None` is a new axis of one element.
    pub fn rearranged<const RANK: usize>(&self, axes: [Option<usize>; RANK]) -> Self {
        let mut view = Self { rank: RANK, shape: [1; MAX_RANK], strides: [0; MAX_RANK], ..*self };
        for (to, from) in axes.into_iter().enumerate() {
            if let Some(from) = from {
                (view.shape[to], view.strides[to]) = (self.shape[from], self.strides[from]);
            }
        }
        view
    }

    /// With its last two axes swapped.
    pub fn transposed(mut self) -> Self {
        self.shape.swap(self.rank - 2, self.rank - 1);
        self.strides.swap(self.rank - 2, self.rank - 1);
        self
    }

    /// Some `indices` of an `axis`.
    pub fn slice(&self, axis: usize, indices: Range<usize>) -> Result<Self> {
        let (mut corner, mut shape) = ([0; MAX_RANK], self.shape);
        (corner[axis], shape[axis]) = (indices.start, indices.len());
        Self::new("a slice", self.address_of(&corner[..self.rank]), self.dtype, &shape[..self.rank], self.strides())
    }

    /// This view with new leading axes up to `RANK`, and stride 0 on each axis of one element, so that it takes
    /// any index there. Its own rank must be at most `RANK`.
    pub fn broadcastable<const RANK: usize>(&self) -> Self {
        let kept = |axis: usize| (axis + self.rank).checked_sub(RANK).filter(|&from| self.shape[from] != 1);
        self.rearranged::<RANK>(std::array::from_fn(kept))
    }
}
