//! Copies part of an operand into the order that the product reads, whichever way round it lies.
//!
//! A **lane** holds one term of a sum, or two where the instruction set multiplies pairs of bf16. Beyond an operand's
//! edges all is zero.

use super::tuning::PACKED_AHEAD;
use crate::memory::Matrix;
use crate::simd::convert::{Stored, pairs_across, pairs_along};
use crate::simd::panel::ROW_STRIDE;
use crate::simd::{MAX_LANES, Simd, transpose, vectorized};

/// Terms in a lane.
pub const fn terms<S: Simd>() -> usize {
    if S::PAIRS { 2 } else { 1 }
}

/// Whether a matrix is better read down its columns.
pub fn lies_transposed(matrix: Matrix) -> bool {
    let ([down, across], [rows, columns]) = (matrix.steps().map(isize::unsigned_abs), matrix.size());
    rows > 1 && (columns == 1 || (down != 0 && down < across))
}

/// A row for each of `a`'s, `ROW_STRIDE` lanes apart.
pub fn left<S: Simd, T: Stored>(simd: S, a: Matrix, to: &mut [S::Vector]) {
    let place = |row: usize, vector: usize| row * (ROW_STRIDE / S::LANES) + vector;
    match lies_transposed(a) {
        false => copy::<S, T, true>(simd, a, to, place),
        true => copy_transposed::<S, T, false>(simd, a.transposed(), to, place),
    }
}

/// One strip of columns after the other, each with `S::TILE_WIDTH` vectors for each lane of the depth.
pub fn right<S: Simd, T: Stored>(simd: S, b: Matrix, to: &mut [S::Vector]) {
    let depth = b.size()[0].div_ceil(terms::<S>());
    let place =
        |lane: usize, vector: usize| (vector / S::TILE_WIDTH * depth + lane) * S::TILE_WIDTH + vector % S::TILE_WIDTH;
    match lies_transposed(b) {
        false => copy::<S, T, false>(simd, b, to, place),
        true => copy_transposed::<S, T, true>(simd, b.transposed(), to, place),
    }
}

/// A matrix as rows of vectors. `ALONG` says that sums run along its rows.
#[derive(Clone, Copy)]
struct Source<S, const ALONG: bool>(S, Matrix);

impl<S: Simd, const ALONG: bool> Source<S, ALONG> {
    /// The matrix's rows in a row of vectors, and its columns in a lane.
    const TERMS: [usize; 2] = if ALONG { [1, terms::<S>()] } else { [terms::<S>(), 1] };

    /// Rows of vectors, and lanes in each.
    #[inline(always)]
    fn size(self) -> [usize; 2] {
        [self.1.size()[0].div_ceil(Self::TERMS[0]), self.1.size()[1].div_ceil(Self::TERMS[1])]
    }

    /// The rows of vectors, and the vectors in each, that [`Self::whole`] can read.
    #[inline(always)]
    fn whole_size(self) -> [usize; 2] {
        let [rows, columns] = if self.1.has_dense_rows() { self.1.size() } else { [0, 0] };
        [rows / Self::TERMS[0], columns / (Self::TERMS[1] * S::LANES)]
    }

    #[inline(always)]
    fn whole<T: Stored>(self, row: usize, vector: usize) -> S::Vector {
        let (row, count) = (row * Self::TERMS[0], Self::TERMS[1] * S::LANES);
        let first = &self.1.dense_row::<T>(row)[vector * count..][..count];
        self.joined(first, &self.1.dense_row(row + Self::TERMS[0] - 1)[vector * count..][..count])
    }

    /// Any vector, on the edges or beyond them.
    #[inline(always)]
    fn padded<T: Stored>(self, row: usize, vector: usize) -> S::Vector {
        let (mut rows, count) = ([[T::default(); 2 * MAX_LANES]; 2], Self::TERMS[1] * S::LANES);
        for (at, elements) in rows[..Self::TERMS[0]].iter_mut().enumerate() {
            self.1.gather([row * Self::TERMS[0] + at, vector * count], &mut elements[..count]);
        }
        self.joined(&rows[0][..count], &rows[1][..count])
    }

    #[inline(always)]
    fn joined<T: Stored>(self, first: &[T], second: &[T]) -> S::Vector {
        match (S::PAIRS, ALONG) {
            (false, _) => T::widen(self.0, first),
            (true, true) => pairs_along(self.0, first),
            (true, false) => pairs_across(self.0, first, second),
        }
    }
}

fn copy<S: Simd, T: Stored, const ALONG: bool>(
    simd: S,
    matrix: Matrix,
    to: &mut [S::Vector],
    place: impl Fn(usize, usize) -> usize,
) {
    let source = Source::<S, ALONG>(simd, matrix);
    vectorized!(simd, {
        let ([rows, lanes], [whole_rows, whole_vectors]) = (source.size(), source.whole_size());
        for row in 0..rows {
            let whole = if row < whole_rows { whole_vectors } else { 0 };
            if !ALONG {
                let ahead = matrix.part([row * terms::<S>() + PACKED_AHEAD, 0], [terms::<S>(), usize::MAX]);
                ahead.for_each_line(
                    #[inline(always)]
                    |address| simd.prefetch(address),
                );
            }
            for vector in 0..whole {
                to[place(row, vector)] = source.whole::<T>(row, vector);
            }
            for vector in whole..lanes.div_ceil(S::LANES) {
                to[place(row, vector)] = source.padded::<T>(row, vector);
            }
        }
    });
}

fn copy_transposed<S: Simd, T: Stored, const ALONG: bool>(
    simd: S,
    matrix: Matrix,
    to: &mut [S::Vector],
    place: impl Fn(usize, usize) -> usize,
) {
    let source = Source::<S, ALONG>(simd, matrix);
    vectorized!(simd, {
        let ([rows, lanes], [whole_rows, whole_vectors]) = (source.size(), source.whole_size());
        for down in 0..rows.div_ceil(S::LANES) {
            for across in 0..lanes.div_ceil(S::LANES) {
                let (mut square, first) = ([simd.splat(0.0); MAX_LANES], down * S::LANES);
                if first + S::LANES <= whole_rows && across < whole_vectors {
                    for (row, vector) in square[..S::LANES].iter_mut().enumerate() {
                        *vector = source.whole::<T>(first + row, across);
                    }
                } else {
                    let mut edge = square;
                    for (row, vector) in (first..rows).zip(&mut edge[..S::LANES]) {
                        *vector = source.padded::<T>(row, across);
                    }
                    square = edge;
                }
                transpose::<S>(&mut square);
                for (row, &vector) in square[..S::LANES].iter().enumerate() {
                    if across * S::LANES + row < lanes {
                        to[place(across * S::LANES + row, down)] = vector;
                    }
                }
            }
        }
    });
}
