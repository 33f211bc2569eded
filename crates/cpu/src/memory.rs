//! The only module that follows a view's address, and the fallible allocation of scratch.

use std::ops::Range;
use std::slice;

use half::slice::HalfFloatSliceExt;
use undivided_core::{DType, Error, ErrorKind, Result, View, bf16, f16};

use crate::simd::{Simd, floats, floats_mut, vectorized};
use crate::tile::Tile;

/// An empty vector with room for `length` elements.
pub fn reserve<T>(length: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector.try_reserve_exact(length).map_err(|_| {
        let bytes = length.saturating_mul(size_of::<T>());
        Error::new(ErrorKind::OutOfMemory, format!("the host has no room for {bytes} bytes of scratch"))
    })?;
    Ok(vector)
}

/// A tensor of our own, reached through its view like any other. Each element must be written before it is read.
pub struct Scratch {
    pub view: View,
    _storage: Vec<f32>,
}

impl Scratch {
    /// `layout` is dense.
    pub fn new(layout: View) -> Result<Self> {
        let mut storage = reserve::<f32>(layout.dense_bytes().div_ceil(size_of::<f32>()))?;
        Ok(Self { view: layout.at(storage.as_mut_ptr().expose_provenance() as u64), _storage: storage })
    }
}

/// Stands for the caller's promise that the views of this call are valid. Indices are checked against a view's shape.
/// The passes keep their part: they write only outputs, and no two threads hold the same element of one at a time.
#[derive(Clone, Copy)]
pub struct Memory(());

impl Memory {
    /// # Safety
    /// Every view that this value is used on is a live [`Scratch`] or meets the contract of
    /// [`Runner::forward`](crate::Runner::forward).
    pub unsafe fn vouched_for() -> Self {
        Self(())
    }

    /// `size` elements from `corner` along two axes. An axis that broadcasts takes any index.
    fn matrix(self, view: &View, corner: &[usize], axes: [usize; 2], size: [usize; 2]) -> Matrix {
        let (shape, strides) = (view.shape(), view.strides());
        assert_eq!(corner.len(), shape.len());
        for axis in 0..shape.len() {
            let count = axes.iter().position(|&along| along == axis).map_or(1, |which| size[which]);
            assert!(corner[axis] + count <= shape[axis] || (shape[axis], strides[axis]) == (1, 0), "outside the view");
        }
        let steps =
            axes.map(|axis| strides.get(axis).map_or(0, |stride| stride.wrapping_mul(view.dtype.bytes() as isize)));
        Matrix { address: view.address_of(corner) as usize, dtype: view.dtype, size, steps }
    }

    /// Some tokens of one head of a (batch, tokens, heads, dim) view.
    pub fn tokens(self, view: &View, batch: usize, head: usize, tokens: Range<usize>) -> Matrix {
        self.matrix(view, &[batch, tokens.start, head, 0], [1, 3], [tokens.len(), view.shape()[3]])
    }

    /// A rectangle of one head of a (batch, heads, queries, keys) view.
    pub fn pairs(self, view: &View, batch: usize, head: usize, queries: Range<usize>, keys: Range<usize>) -> Matrix {
        self.matrix(view, &[batch, head, queries.start, keys.start], [2, 3], [queries.len(), keys.len()])
    }

    fn element(self, view: &View, index: &[usize]) -> Matrix {
        self.matrix(view, index, [usize::MAX; 2], [1, 1])
    }

    /// One float or byte.
    pub fn get(self, view: &View, index: &[usize]) -> f32 {
        self.element(view, index).get(0, 0)
    }

    pub fn set(self, view: &View, index: &[usize], value: f32) {
        self.element(view, index).set(0, 0, value);
    }

    /// All of an int32 view with one axis.
    pub fn integers(self, view: &View) -> Result<Vec<i32>> {
        assert_eq!(view.dtype, DType::I32);
        let mut values = reserve(view.elements())?;
        // SAFETY: the element lies within a view of int32.
        values.extend((0..view.elements()).map(|at| unsafe { *self.element(view, &[at]).pointer::<i32>(0, 0) }));
        Ok(values)
    }

    /// The one int64 of a view.
    pub fn seed(self, view: &View) -> u64 {
        assert_eq!((view.dtype, view.elements()), (DType::I64, 1));
        // SAFETY: the view holds just this element.
        unsafe { *std::ptr::with_exposed_provenance(view.address as usize) }
    }
}

/// A rectangle that lies within a valid view. Views are aligned to their type.
#[derive(Clone, Copy)]
pub struct Matrix {
    address: usize,
    dtype: DType,
    /// Rows and columns.
    size: [usize; 2],
    /// Bytes to the next row and the next column.
    steps: [isize; 2],
}

impl Matrix {
    #[inline(always)]
    fn pointer<T>(&self, row: usize, column: usize) -> *mut T {
        assert!(row < self.size[0] && column < self.size[1] && size_of::<T>() == self.dtype.bytes());
        let offset = row as isize * self.steps[0] + column as isize * self.steps[1];
        std::ptr::with_exposed_provenance_mut(self.address.wrapping_add_signed(offset))
    }

    #[inline(always)]
    fn has_dense_rows(&self) -> bool {
        self.steps[1] == self.dtype.bytes() as isize
    }

    fn get(&self, row: usize, column: usize) -> f32 {
        // SAFETY: `pointer` checks the place and the type's size.
        unsafe {
            match self.dtype {
                DType::F32 => *self.pointer(row, column),
                DType::Bf16 => (*self.pointer::<bf16>(row, column)).to_f32(),
                DType::F16 => (*self.pointer::<f16>(row, column)).to_f32(),
                _ => f32::from(*self.pointer::<u8>(row, column)),
            }
        }
    }

    fn set(&self, row: usize, column: usize, value: f32) {
        // SAFETY: `pointer` checks the place and the type's size, and this thread alone holds the element.
        unsafe {
            match self.dtype {
                DType::F32 => *self.pointer(row, column) = value,
                DType::Bf16 => *self.pointer(row, column) = bf16::from_f32(value),
                DType::F16 => *self.pointer(row, column) = f16::from_f32(value),
                _ => *self.pointer(row, column) = value as u8,
            }
        }
    }

    #[inline(always)]
    fn dense_row<T>(&self, row: usize) -> &[T] {
        assert!(self.has_dense_rows());
        // SAFETY: the row has no gaps, nobody writes it now, and any bits are valid for the number types used here.
        unsafe { slice::from_raw_parts(self.pointer(row, 0), self.size[1]) }
    }

    #[inline(always)]
    fn dense_row_mut<T>(&mut self, row: usize) -> &mut [T] {
        assert!(self.has_dense_rows());
        // SAFETY: the row has no gaps, and this thread alone holds it.
        unsafe { slice::from_raw_parts_mut(self.pointer(row, 0), self.size[1]) }
    }

    /// Makes `tile` a copy of this matrix, padded with zeros.
    pub fn load<S: Simd>(self, tile: &mut Tile<S>) {
        let ([rows, columns], simd) = (self.size, tile.simd);
        tile.reshape(rows, columns);
        vectorized!(simd, {
            for (row, vectors) in tile.rows_mut().enumerate() {
                if columns % S::LANES != 0 {
                    vectors[columns / S::LANES] = simd.splat(0.0);
                }
                let to = &mut floats_mut(vectors)[..columns];
                match self.dtype {
                    _ if !self.has_dense_rows() => (0..columns).for_each(|column| to[column] = self.get(row, column)),
                    DType::F32 => to.copy_from_slice(self.dense_row(row)),
                    DType::Bf16 => convert(self.dense_row(row), to, |bits: u16| f32::from_bits(u32::from(bits) << 16)),
                    DType::F16 => self.dense_row::<f16>(row).convert_to_f32_slice(to),
                    _ => convert(self.dense_row::<u8>(row), to, f32::from),
                }
            }
        });
    }

    /// Rounds the first rows and columns of `tile` into this matrix.
    pub fn store<S: Simd>(mut self, tile: &Tile<S>) {
        let [rows, columns] = self.size;
        assert!(rows <= tile.height());
        vectorized!(tile.simd, {
            for (row, vectors) in tile.rows().take(rows).enumerate() {
                let from = &floats(vectors)[..columns];
                match (self.has_dense_rows(), self.dtype) {
                    (true, DType::F32) => self.dense_row_mut(row).copy_from_slice(from),
                    (true, DType::Bf16) => convert(from, self.dense_row_mut(row), bf16::from_f32),
                    (true, DType::F16) => self.dense_row_mut::<f16>(row).convert_from_f32_slice(from),
                    _ => (0..columns).for_each(|column| self.set(row, column, from[column])),
                }
            }
        });
    }

    pub fn clear(self) {
        for row in 0..self.size[0] {
            if self.has_dense_rows() {
                // SAFETY: the row has no gaps, and this thread alone holds it.
                unsafe { self.row_bytes(row).write_bytes(0, self.size[1] * self.dtype.bytes()) };
            } else {
                (0..self.size[1]).for_each(|column| self.set(row, column, 0.0));
            }
        }
    }

    fn row_bytes(&self, row: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address.wrapping_add_signed(row as isize * self.steps[0]))
    }

    /// The least and the greatest of a matrix of bytes.
    pub fn byte_range(self) -> (u8, u8) {
        let widen = |(least, greatest): (u8, u8), byte: u8| (least.min(byte), greatest.max(byte));
        (0..self.size[0]).fold((u8::MAX, 0), |range, row| match self.has_dense_rows() {
            true => self.dense_row::<u8>(row).iter().copied().fold(range, widen),
            false => (0..self.size[1]).map(|column| self.get(row, column) as u8).fold(range, widen),
        })
    }
}

#[inline(always)]
fn convert<From: Copy, To>(from: &[From], to: &mut [To], one: impl Fn(From) -> To) {
    for (to, &from) in to.iter_mut().zip(from) {
        *to = one(from);
    }
}
