//! The only module that follows a view's address, and the fallible allocation of scratch.

use std::ops::Range;
use std::slice;

pub use undivided_core::allocation::reserve;
use undivided_core::{DType, F8E4M3, Result, View, bf16, f16};

use crate::simd::convert::Stored;
use crate::simd::prefetch::{CACHE_LINE, Prefetcher, Rows};
use crate::simd::{MAX_LANES, Simd, vectorized};
use crate::tile::Tile;

/// Evaluates `$work` with `$T` as the type that a matrix stores.
macro_rules! with_stored_type {
    ($matrix:expr, $T:ident => $work:expr) => {
        with_stored_type!($matrix, $T => $work, F32 f32, Bf16 bf16, F16 f16, Bool u8, U8 u8, F8E4M3 F8E4M3)
    };
    ($matrix:expr, $T:ident => $work:expr, $($dtype:ident $stored:ty),*) => {
        match $matrix.dtype {
            $(DType::$dtype => {
                type $T = $stored;
                $work
            })*
            dtype => unreachable!("{dtype} is not read as numbers"),
        }
    };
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

    /// Some queries of one head of a (batch, heads, queries) view, as one row. A fourth axis gives more rows.
    pub fn queries(self, view: &View, batch: usize, head: usize, tokens: Range<usize>) -> Matrix {
        let (shape, corner) = (view.shape(), [batch, head, tokens.start, 0]);
        self.matrix(view, &corner[..shape.len()], [3, 2], [shape.get(3).copied().unwrap_or(1), tokens.len()])
    }

    fn element(self, view: &View, index: &[usize]) -> Matrix {
        self.matrix(view, index, [usize::MAX; 2], [1, 1])
    }

    /// One float or byte.
    pub fn get(self, view: &View, index: &[usize]) -> f32 {
        with_stored_type!(view, T => self.element(view, index).read::<T>(0, 0).to_float())
    }

    pub fn set(self, view: &View, index: &[usize], value: f32) {
        self.element(view, index).fill(|_, _| value);
    }

    /// All of an int32 view with one axis.
    pub fn integers(self, view: &View) -> Result<Vec<i32>> {
        let mut values = reserve(view.elements())?;
        values.extend((0..view.elements()).map(|at| self.integer(view, &[at])));
        Ok(values)
    }

    pub fn integer(self, view: &View, index: &[usize]) -> i32 {
        assert_eq!(view.dtype, DType::I32);
        // SAFETY: the element lies within a view of int32.
        unsafe { *self.element(view, index).pointer(0, 0) }
    }

    pub fn set_integer(self, view: &View, index: &[usize], value: i32) {
        assert_eq!(view.dtype, DType::I32);
        // SAFETY: the element lies within a view of int32, and this thread alone holds it.
        unsafe { *self.element(view, index).pointer(0, 0) = value }
    }

    /// One row of a matrix.
    pub fn row(self, view: &View, row: usize) -> Matrix {
        self.matrix(view, &[row, 0], [0, 1], [1, view.shape()[1]])
    }

    /// One int32 or int64.
    pub fn wide_integer(self, view: &View, index: &[usize]) -> i64 {
        if view.dtype == DType::I64 { self.word(view, index).cast_signed() } else { self.integer(view, index).into() }
    }

    /// The bits of one int64.
    pub fn word(self, view: &View, index: &[usize]) -> u64 {
        // SAFETY: `pointer` checks the place and the type's size, and nobody writes the element now.
        unsafe { *self.element(view, index).pointer(0, 0) }
    }

    pub fn set_word(self, view: &View, index: &[usize], bits: u64) {
        // SAFETY: `pointer` checks the place and the type's size, and this thread alone holds the element.
        unsafe { *self.element(view, index).pointer(0, 0) = bits }
    }

    /// For a view that has elements.
    pub fn gather(self, view: &View) -> Gather {
        let (span, bytes) = (view.span(), view.dtype.bytes() as i64);
        let offset = |address: u64| address.wrapping_sub(view.address).cast_signed() / bytes;
        Gather {
            address: view.address as usize,
            dtype: view.dtype,
            offsets: [offset(span.start), offset(span.end) - 1],
        }
    }

    /// The one int64 of a view.
    pub fn seed(self, view: &View) -> u64 {
        self.word(view, &[0; 4][..view.shape().len()])
    }
}

/// The span of a valid view, for a program that computes its own offsets.
#[derive(Clone, Copy)]
pub struct Gather {
    address: usize,
    dtype: DType,
    /// The least and the greatest, in elements.
    offsets: [i64; 2],
}

impl Gather {
    /// Integers as they are, and floats as the bits of an f32.
    #[inline(always)]
    pub fn read(&self, offsets: &[i64], to: &mut [i64]) {
        match self.dtype {
            DType::I32 => self.read_as(offsets, to, |value: i32| value.into()),
            DType::I64 => self.read_as(offsets, to, |value: i64| value),
            DType::Bool | DType::U8 => self.read_as(offsets, to, |value: u8| value.into()),
            _ => with_stored_type!(
                self, T => self.read_as(offsets, to, |value: T| value.to_float().to_bits().into()),
                F32 f32, Bf16 bf16, F16 f16
            ),
        }
    }

    #[inline(always)]
    fn read_as<T: Copy>(&self, offsets: &[i64], to: &mut [i64], widen: impl Fn(T) -> i64) {
        let (first, [least, greatest]) = (std::ptr::with_exposed_provenance::<T>(self.address), self.offsets);
        for (to, &offset) in to.iter_mut().zip(offsets) {
            // SAFETY: the offset lies within the view's span, and `T` is its type.
            *to = widen(unsafe { *first.offset(offset.max(least).min(greatest) as isize) });
        }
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
    pub fn address_of(&self, row: usize, column: usize) -> usize {
        self.address.wrapping_add_signed(row as isize * self.steps[0] + column as isize * self.steps[1])
    }

    #[inline(always)]
    fn pointer<T>(&self, row: usize, column: usize) -> *mut T {
        assert!(row < self.size[0] && column < self.size[1] && size_of::<T>() == self.dtype.bytes());
        std::ptr::with_exposed_provenance_mut(self.address_of(row, column))
    }

    #[inline(always)]
    fn read<T: Stored>(&self, row: usize, column: usize) -> T {
        // SAFETY: `pointer` checks the place and the type's size, and nobody writes the element now.
        unsafe { *self.pointer(row, column) }
    }

    #[inline(always)]
    fn write<T: Stored>(&self, row: usize, column: usize, value: T) {
        // SAFETY: `pointer` checks the place and the type's size, and this thread alone holds the element.
        unsafe { *self.pointer(row, column) = value }
    }

    #[inline(always)]
    pub fn has_dense_rows(&self) -> bool {
        self.steps[1] == self.dtype.bytes() as isize
    }

    /// A row if it has no gaps, and otherwise nothing.
    #[inline(always)]
    pub fn dense_row<T: Stored>(&self, row: usize) -> &[T] {
        // SAFETY: the elements lie within the view, and nobody writes them now.
        unsafe { slice::from_raw_parts(self.pointer(row, 0), self.size[1] * usize::from(self.has_dense_rows())) }
    }

    #[inline(always)]
    fn dense_row_mut<T: Stored>(&mut self, row: usize) -> &mut [T] {
        // SAFETY: the elements lie within the view, and this thread alone holds them.
        unsafe { slice::from_raw_parts_mut(self.pointer(row, 0), self.size[1] * usize::from(self.has_dense_rows())) }
    }

    /// Rows and columns.
    #[inline(always)]
    pub fn size(&self) -> [usize; 2] {
        self.size
    }

    /// Bytes to the next row and the next column.
    #[inline(always)]
    pub fn steps(&self) -> [isize; 2] {
        self.steps
    }

    /// What lies within this matrix of `size` elements from `corner`, which may be nothing.
    #[inline(always)]
    pub fn part(self, corner: [usize; 2], size: [usize; 2]) -> Self {
        let [row, column] = [corner[0].min(self.size[0]), corner[1].min(self.size[1])];
        let size = [size[0].min(self.size[0] - row), size[1].min(self.size[1] - column)];
        Self { address: self.address_of(row, column), size, ..self }
    }

    /// Copies a row's elements from `corner` on, as far as they exist and `to` has room.
    pub fn gather<T: Stored>(self, corner: [usize; 2], to: &mut [T]) {
        let part = self.part(corner, [1, to.len()]);
        match &mut to[..part.size[0] * part.size[1]] {
            [] => {}
            to if part.has_dense_rows() => to.copy_from_slice(part.dense_row(0)),
            to => to.iter_mut().enumerate().for_each(|(column, element)| *element = part.read(0, column)),
        }
    }

    /// The numbers of the cache's lines that a row lies in; none if it has gaps or does not exist.
    #[inline(always)]
    pub fn lines(&self, row: usize) -> Range<usize> {
        if row >= self.size[0] || !self.has_dense_rows() {
            return 0..0;
        }
        self.address_of(row, 0) / CACHE_LINE..self.address_of(row, self.size[1]).div_ceil(CACHE_LINE)
    }

    pub fn transposed(self) -> Self {
        Self { size: [self.size[1], self.size[0]], steps: [self.steps[1], self.steps[0]], ..self }
    }

    /// Makes `tile` a copy of this matrix, padded with zeros.
    pub fn load<S: Simd>(self, tile: &mut Tile<S>) {
        tile.reshape(self.size[0], self.size[1]);
        self.load_at(tile, 0);
    }

    /// Fills the rows from `first` of a tile that is as wide, and gives the row after them.
    pub fn load_at<S: Simd>(self, tile: &mut Tile<S>, first: usize) -> usize {
        with_stored_type!(self, T => self.load_from::<S, T>(tile, first));
        first + self.size[0]
    }

    fn load_from<S: Simd, T: Stored>(self, tile: &mut Tile<S>, first: usize) {
        let simd = tile.simd;
        vectorized!(simd, {
            let width = tile.width();
            let all = &mut tile.vectors_mut()[first * width..];
            for row in 0..self.size[0] {
                let vectors = &mut all[row * width..][..width];
                let whole = self.dense_row::<T>(row).chunks_exact(S::LANES);
                let (mut done, rest) = (whole.len(), whole.remainder());
                for (vector, elements) in vectors.iter_mut().zip(whole) {
                    *vector = T::widen(simd, elements);
                }
                if !rest.is_empty() {
                    vectors[done] = T::widen(simd, &simd.padded(rest)[..S::LANES]);
                    done += 1;
                }
                for (at, vector) in vectors.iter_mut().enumerate().skip(done) {
                    let mut elements = [T::default(); MAX_LANES];
                    for (element, column) in elements[..S::LANES].iter_mut().zip(at * S::LANES..self.size[1]) {
                        *element = self.read(row, column);
                    }
                    *vector = T::widen(simd, &elements[..S::LANES]);
                }
            }
        });
    }

    /// Rounds the first rows and columns of `tile` into this matrix.
    pub fn store<S: Simd>(self, tile: &Tile<S>) {
        self.store_from(tile, 0);
    }

    /// Like [`Self::store`], from the tile's row `first` on.
    pub fn store_from<S: Simd>(self, tile: &Tile<S>, first: usize) {
        assert!(first + self.size[0] <= tile.height() && self.size[1] <= tile.width() * S::LANES);
        with_stored_type!(self, T => self.store_as::<S, T>(tile, first));
    }

    fn store_as<S: Simd, T: Stored>(mut self, tile: &Tile<S>, first: usize) {
        let simd = tile.simd;
        vectorized!(simd, {
            let (width, all) = (tile.width(), tile.vectors());
            for row in 0..self.size[0] {
                let vectors = &all[(first + row) * width..][..width];
                let dense = self.dense_row_mut::<T>(row);
                let (whole, rest) = dense.split_at_mut(dense.len() / S::LANES * S::LANES);
                for (&vector, elements) in vectors.iter().zip(whole.chunks_exact_mut(S::LANES)) {
                    T::narrow(simd, vector, elements);
                }
                if !rest.is_empty() {
                    let mut elements = [T::default(); MAX_LANES];
                    T::narrow(simd, vectors[whole.len() / S::LANES], &mut elements[..S::LANES]);
                    simd.copy_start(&elements, rest);
                }
                for (at, &vector) in vectors[..if self.has_dense_rows() { 0 } else { vectors.len() }].iter().enumerate()
                {
                    let mut elements = [T::default(); MAX_LANES];
                    T::narrow(simd, vector, &mut elements[..S::LANES]);
                    for (&element, column) in elements[..S::LANES].iter().zip(at * S::LANES..self.size[1]) {
                        self.write(row, column, element);
                    }
                }
            }
        });
    }

    /// Rounds `x + y` into this matrix. All three have one size, one type and dense rows.
    pub fn store_sum<S: Simd>(self, simd: S, x: Self, y: Self) {
        assert!([self, x, y].iter().all(|each| each.has_dense_rows() && each.size == self.size));
        with_stored_type!(self, T => self.store_sum_as::<S, T>(simd, x, y), F32 f32, Bf16 bf16, F16 f16);
    }

    fn store_sum_as<S: Simd, T: Stored>(mut self, simd: S, x: Self, y: Self) {
        vectorized!(simd, {
            for row in 0..self.size[0] {
                let (x, y) =
                    (x.dense_row::<T>(row).chunks_exact(S::LANES), y.dense_row::<T>(row).chunks_exact(S::LANES));
                let (rest, mut last) =
                    ([simd.padded(x.remainder()), simd.padded(y.remainder())], [T::default(); MAX_LANES]);
                let mut out = self.dense_row_mut(row).chunks_exact_mut(S::LANES);
                for ((x, y), out) in x.zip(y).zip(&mut out) {
                    T::narrow(simd, T::widen(simd, x) + T::widen(simd, y), out);
                }
                T::narrow(simd, T::widen(simd, &rest[0]) + T::widen(simd, &rest[1]), &mut last);
                simd.copy_start(&last, out.into_remainder());
            }
        });
    }

    /// Sets each element to a function of its row and column.
    pub fn fill(self, value_at: impl Fn(usize, usize) -> f32) {
        with_stored_type!(self, T => for row in 0..self.size[0] {
            (0..self.size[1]).for_each(|column| self.write(row, column, T::from_float(value_at(row, column))));
        });
    }

    pub fn clear(self) {
        self.fill(|_, _| 0.0);
    }

    /// Asks for this matrix to be in the cache soon.
    pub fn prefetch(self, ahead: &mut Prefetcher) {
        if self.has_dense_rows() {
            let bytes = self.size[1] * self.dtype.bytes();
            ahead.add(Rows { address: self.address, count: self.size[0], bytes, step: self.steps[0], bytes_asked: 0 });
        }
    }

    /// The least and the greatest of a matrix of bytes.
    pub fn byte_range(self) -> (u8, u8) {
        let widen = |(least, greatest): (u8, u8), byte: u8| (least.min(byte), greatest.max(byte));
        (0..self.size[0]).fold((u8::MAX, 0), |range, row| {
            let dense = self.dense_row::<u8>(row);
            let scattered = (dense.len()..self.size[1]).map(|column| self.read(row, column));
            scattered.fold(dense.iter().copied().fold(range, widen), widen)
        })
    }
}
