//! Copies a matrix into the order that a GEMM reads, whichever axis is contiguous.

use crate::memory::Matrix;
use crate::simd::convert::Stored;
use crate::simd::{MAX_LANES, Simd, transpose, vectorized};
use crate::source::Source;
use crate::tuning::PACKED_AHEAD;

/// Whether a matrix is better read down its columns.
pub fn lies_transposed(matrix: Matrix) -> bool {
    let ([down, across], [rows, columns]) = (matrix.steps().map(isize::unsigned_abs), matrix.size());
    rows > 1 && (columns == 1 || (down != 0 && down < across))
}

/// K runs along the rows of `matrix` if `ALONG`, and otherwise down them. `place` gives the index in `to` of a
/// [`Source`]'s row and vector.
pub fn pack<S: Simd, T: Stored, const ALONG: bool>(
    simd: S,
    matrix: Matrix,
    to: &mut [S::Vector],
    place: impl Fn(usize, usize) -> usize,
) {
    match lies_transposed(matrix) {
        false => copy::<S, T, ALONG>(simd, matrix, to, place),
        true if ALONG => copy_transposed::<S, T, false>(simd, matrix.transposed(), to, place),
        true => copy_transposed::<S, T, true>(simd, matrix.transposed(), to, place),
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
            if whole > 0 {
                let [first, second] = source.whole::<T>(row);
                for (vector, (first, second)) in first.zip(second).enumerate() {
                    if !ALONG {
                        source.prefetch_below(first, PACKED_AHEAD);
                    }
                    to[place(row, vector)] = source.joined(first, second);
                }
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
                        let [mut one, mut other] = source.whole::<T>(first + row);
                        let (one, other) = (one.nth(across).unwrap_or_default(), other.nth(across).unwrap_or_default());
                        *vector = source.joined(one, other);
                        if ALONG {
                            source.prefetch_below(one, S::LANES);
                        }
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
