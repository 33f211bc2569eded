//! An operand as the vectors that the GEMM takes.
//!
//! A **lane** holds one term of a sum, or two where the instruction set multiplies pairs of bf16. Beyond an operand's
//! edges all is zero.

use std::slice::ChunksExact;

use crate::memory::Matrix;
use crate::simd::convert::{Stored, pairs_across, pairs_along};
use crate::simd::{MAX_LANES, Simd};

/// Terms in a lane.
pub const fn terms<S: Simd>() -> usize {
    if S::PAIRS { 2 } else { 1 }
}

/// A matrix as rows of vectors. `ALONG` says that K runs along its rows.
#[derive(Clone, Copy)]
pub struct Source<S, const ALONG: bool>(pub S, pub Matrix);

impl<S: Simd, const ALONG: bool> Source<S, ALONG> {
    /// The matrix's rows in a row of vectors, and its columns in a lane.
    const TERMS: [usize; 2] = if ALONG { [1, terms::<S>()] } else { [terms::<S>(), 1] };

    /// Rows of vectors, and lanes in each.
    #[inline(always)]
    pub fn size(self) -> [usize; 2] {
        [self.1.size()[0].div_ceil(Self::TERMS[0]), self.1.size()[1].div_ceil(Self::TERMS[1])]
    }

    /// The rows of vectors, and the vectors in each, that [`Self::whole`] can read.
    #[inline(always)]
    pub fn whole_size(self) -> [usize; 2] {
        let [rows, columns] = if self.1.has_dense_rows() { self.1.size() } else { [0, 0] };
        [rows / Self::TERMS[0], columns / (Self::TERMS[1] * S::LANES)]
    }

    /// The elements of each whole vector in a row of vectors.
    #[inline(always)]
    pub fn whole<T: Stored>(&self, row: usize) -> [ChunksExact<'_, T>; 2] {
        let (row, count) = (row * Self::TERMS[0], Self::TERMS[1] * S::LANES);
        [self.1.dense_row(row).chunks_exact(count), self.1.dense_row(row + Self::TERMS[0] - 1).chunks_exact(count)]
    }

    /// Prefetches the vector that lies `rows` below the one that starts with `elements`.
    #[inline(always)]
    pub fn prefetch_below<T>(self, elements: &[T], rows: usize) {
        for term in 0..Self::TERMS[0] {
            let bytes = self.1.steps()[0].wrapping_mul((rows * Self::TERMS[0] + term) as isize);
            self.0.prefetch(elements.as_ptr().addr().wrapping_add_signed(bytes));
        }
    }

    /// Any vector, on the edges or beyond them.
    #[inline(always)]
    pub fn padded<T: Stored>(self, row: usize, vector: usize) -> S::Vector {
        let (mut rows, count) = ([[T::default(); 2 * MAX_LANES]; 2], Self::TERMS[1] * S::LANES);
        for (at, elements) in rows[..Self::TERMS[0]].iter_mut().enumerate() {
            self.1.gather([row * Self::TERMS[0] + at, vector * count], &mut elements[..count]);
        }
        self.joined(&rows[0][..count], &rows[1][..count])
    }

    #[inline(always)]
    pub fn joined<T: Stored>(self, first: &[T], second: &[T]) -> S::Vector {
        match (S::PAIRS, ALONG) {
            (false, _) => T::widen(self.0, first),
            (true, true) => pairs_along(self.0, first),
            (true, false) => pairs_across(self.0, first, second),
        }
    }
}
