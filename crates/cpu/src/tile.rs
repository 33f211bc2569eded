//! A small matrix of f32 in a thread's own memory: what all arithmetic works on, whatever the inputs' type and strides.

use std::slice::{ChunksExact, ChunksExactMut};

use undivided_core::{Result, bf16};

use crate::memory::{Matrix, reserve};
use crate::pack::pack;
use crate::simd::gemm::{Beta, OperandA, multiply};
use crate::simd::prefetch::Prefetcher;
use crate::simd::{MAX_LANES, Simd, Vector, floats, floats_mut, transpose, vectorized};
use crate::source::Source;

/// Each row is a whole number of vectors.
pub struct Tile<S: Simd> {
    pub simd: S,
    vectors: Vec<S::Vector>,
    rows: usize,
    columns: usize,
}

/// The most bytes that a tile of this size takes.
pub fn tile_bytes(rows: usize, columns: usize) -> usize {
    rows * columns.next_multiple_of(MAX_LANES) * size_of::<f32>()
}

impl<S: Simd> Tile<S> {
    /// An empty tile with room for `rows` by `columns`. It touches only the memory that it comes to use.
    pub fn new(simd: S, rows: usize, columns: usize) -> Result<Self> {
        Ok(Self { simd, vectors: reserve(rows * columns.div_ceil(S::LANES))?, rows: 0, columns: 0 })
    }

    #[inline(always)]
    pub fn height(&self) -> usize {
        self.rows
    }

    /// Vectors in a row.
    #[inline(always)]
    pub fn width(&self) -> usize {
        self.columns.div_ceil(S::LANES)
    }

    /// Leaves the values unspecified.
    pub fn reshape(&mut self, rows: usize, columns: usize) {
        (self.rows, self.columns) = (rows, columns);
        let length = rows * self.width();
        if length > self.vectors.len() {
            assert!(length <= self.vectors.capacity(), "a tile outgrew its room");
            let (simd, vectors) = (self.simd, &mut self.vectors);
            vectorized!(simd, { vectors.resize(length, simd.splat(0.0)) });
        }
    }

    pub fn with_shape(mut self, rows: usize, columns: usize) -> Self {
        self.reshape(rows, columns);
        self
    }

    pub fn copy_from(&mut self, source: &Self) {
        self.reshape(source.rows, source.columns);
        self.vectors_mut().copy_from_slice(source.vectors());
    }

    pub fn reset(&mut self, rows: usize, columns: usize, value: f32) {
        self.reshape(rows, columns);
        vectorized!(self.simd, { self.floats_mut().fill(value) });
    }

    #[inline(always)]
    pub fn vectors(&self) -> &[S::Vector] {
        &self.vectors[..self.rows * self.width()]
    }

    #[inline(always)]
    pub fn vectors_mut(&mut self) -> &mut [S::Vector] {
        let length = self.rows * self.width();
        &mut self.vectors[..length]
    }

    /// All lanes, the rows' padding included.
    #[inline(always)]
    pub fn floats(&self) -> &[f32] {
        floats(self.vectors())
    }

    #[inline(always)]
    pub fn floats_mut(&mut self) -> &mut [f32] {
        floats_mut(self.vectors_mut())
    }

    #[inline(always)]
    pub fn rows(&self) -> ChunksExact<'_, S::Vector> {
        self.vectors().chunks_exact(self.width())
    }

    #[inline(always)]
    pub fn rows_mut(&mut self) -> ChunksExactMut<'_, S::Vector> {
        let width = self.width();
        self.vectors_mut().chunks_exact_mut(width)
    }

    /// Multiplies each row by its factor. A factor of 0 clears the row, even of NaN.
    pub fn scale_rows(&mut self, factor_of: impl Fn(usize) -> f32) {
        let simd = self.simd;
        vectorized!(simd, {
            for (index, row) in self.rows_mut().enumerate() {
                let factor = factor_of(index);
                for vector in row {
                    *vector = if factor == 0.0 { simd.splat(0.0) } else { *vector * simd.splat(factor) };
                }
            }
        });
    }

    /// Each row becomes a sum of itself and the row of `other`, each times its factor.
    pub fn blend(&mut self, other: &Self, factors_of: impl Fn(usize) -> [f32; 2]) {
        let simd = self.simd;
        vectorized!(simd, {
            for (index, (row, others)) in self.rows_mut().zip(other.rows()).enumerate() {
                let [own_factor, other_factor] = factors_of(index);
                for (own, other) in row.iter_mut().zip(others) {
                    *own = other.mul_add(simd.splat(other_factor), *own * simd.splat(own_factor));
                }
            }
        });
    }

    /// Becomes `parts`, one below the other. Together they have just these rows and columns.
    pub fn gather(&mut self, [rows, columns]: [usize; 2], parts: impl Iterator<Item = Matrix>) {
        self.reshape(rows, columns);
        assert_eq!(parts.fold(0, |row, part| part.load_at(self, row)), rows);
    }

    /// Multiplies lane by lane.
    pub fn scale_by(&mut self, factors: &Self) {
        vectorized!(self.simd, {
            for (vector, &factor) in self.vectors_mut().iter_mut().zip(factors.vectors()) {
                *vector = *vector * factor;
            }
        });
    }

    /// Becomes the transpose of `source`, padded with zeros.
    pub fn transpose_from(&mut self, source: &Self) {
        self.reshape(source.columns, source.rows);
        let (zero, width, source_width) = (self.simd.splat(0.0), self.width(), source.width());
        vectorized!(self.simd, {
            let (from, to) = (source.vectors(), self.vectors_mut());
            for (across, down) in (0..width).flat_map(|across| (0..source_width).map(move |down| (across, down))) {
                let mut square = [zero; MAX_LANES];
                for (row, vector) in square[..S::LANES].iter_mut().enumerate() {
                    *vector = *from.get((across * S::LANES + row) * source_width + down).unwrap_or(&zero);
                }
                transpose::<S>(&mut square);
                for (row, &vector) in square[..S::LANES].iter().enumerate() {
                    if let Some(place) = to.get_mut((down * S::LANES + row) * width + across) {
                        *place = vector;
                    }
                }
            }
        });
    }
}

/// GEMMs. An operand is first packed: rounded to pairs of bf16 along K if the instruction set multiplies those.
/// Otherwise packing does nothing.
impl<S: Simd> Tile<S> {
    /// Becomes `matrix`, packed K-major. Pairs of bf16 are copied as they are.
    pub fn load_k_major(&mut self, matrix: Matrix) {
        self.load_packed::<true>(matrix);
    }

    /// The same, packed MN-major.
    pub fn load_mn_major(&mut self, matrix: Matrix) {
        self.load_packed::<false>(matrix);
    }

    /// Both. The second lies in `spare` if they differ.
    pub fn load_both_majors<'a>(&'a mut self, matrix: Matrix, spare: &'a mut Self) -> [&'a Self; 2] {
        self.load_k_major(matrix);
        if !S::PAIRS {
            return [self, self];
        }
        spare.load_mn_major(matrix);
        [self, spare]
    }

    fn load_packed<const ALONG: bool>(&mut self, matrix: Matrix) {
        if !S::PAIRS {
            return matrix.load(self);
        }
        let [rows, lanes] = Source::<S, ALONG>(self.simd, matrix).size();
        self.reshape(rows, lanes);
        let width = self.width();
        pack::<S, bf16, ALONG>(self.simd, matrix, self.vectors_mut(), |row, vector| row * width + vector);
    }

    /// K runs down the rows: a B operand, or an A that is used [`transposed`](Self::transposed).
    pub fn pack_mn_major(&mut self) {
        if S::PAIRS {
            let (simd, rows, width, vectors) = (self.simd, self.rows, self.width(), self.vectors_mut());
            vectorized!(simd, {
                let zero = simd.splat(0.0);
                for pair in 0..rows.div_ceil(2) {
                    for column in 0..width {
                        let first = 2 * pair * width + column;
                        let second = *vectors.get(first + width).unwrap_or(&zero);
                        vectors[pair * width + column] = simd.pair_across(vectors[first], second);
                    }
                }
            });
            self.rows = rows.div_ceil(2);
        }
    }

    /// This tile K-major, and MN-major. The second lies in `spare` if they differ.
    pub fn pack_both_majors<'a>(&'a mut self, spare: &'a mut Self) -> [&'a Self; 2] {
        if !S::PAIRS {
            return [self, self];
        }
        spare.reshape(self.rows.div_ceil(2), self.columns);
        let (simd, mut rows) = (self.simd, self.rows());
        let packed = spare.rows_mut();
        vectorized!(simd, {
            for packed in packed {
                let (first, second) = (rows.next().unwrap_or_default(), rows.next().unwrap_or_default());
                for (column, (packed, &first)) in packed.iter_mut().zip(first).enumerate() {
                    *packed = simd.pair_across(first, *second.get(column).unwrap_or(&simd.splat(0.0)));
                }
            }
        });
        self.pack_k_major();
        [self, spare]
    }

    /// K runs along each row: an A operand that is used [as it lies](Self::as_a).
    pub fn pack_k_major(&mut self) {
        if S::PAIRS {
            let (simd, rows, width, vectors) = (self.simd, self.rows, self.width(), self.vectors_mut());
            vectorized!(simd, {
                for row in 0..rows {
                    for pair in 0..width.div_ceil(2) {
                        let first = row * width + 2 * pair;
                        let second = if 2 * pair + 1 < width { vectors[first + 1] } else { simd.splat(0.0) };
                        vectors[row * width.div_ceil(2) + pair] = simd.pair_along(vectors[first], second);
                    }
                }
            });
            self.columns = self.columns.div_ceil(2);
        }
    }

    pub fn as_a(&self) -> OperandA<'_> {
        let row_stride = self.width() * S::LANES;
        OperandA { lanes: self.floats(), rows: self.rows, depth: self.columns, row_stride, depth_stride: 1 }
    }

    pub fn transposed(&self) -> OperandA<'_> {
        let depth_stride = self.width() * S::LANES;
        OperandA { lanes: self.floats(), rows: self.columns, depth: self.rows, row_stride: 1, depth_stride }
    }

    /// Becomes `left · right`, added to what `beta` keeps of its first rows.
    pub fn multiply(&mut self, left: OperandA, right: &Self, beta: Beta, ahead: &mut Prefetcher) {
        if let Beta::Zero = beta {
            self.reshape(left.rows, right.columns);
        }
        assert_eq!(self.columns, right.columns);
        multiply(self.simd, left, right.vectors(), right.width(), beta, self.vectors_mut(), ahead);
    }
}
