//! Attention's small GEMM on AMX.
//!
//! Whole tiles of a K-major A, of B and of the output are used where they lie. Edges are copied and padded with zeros,
//! and so is an M-major A, which the unit cannot read.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use super::{Amx, BLOCK, Block, Grid, TILE};
use crate::simd::convert::widen_each;
use crate::simd::gemm::{Beta, OperandA};
use crate::simd::prefetch::Prefetcher;
use crate::simd::{MAX_LANES, Simd, floats, floats_mut, transpose, vectorized};
use crate::tuning::AMX_PREFETCHES_PER_STEP;

/// Tiles along K that are staged at once: all of dim 256.
const MAX_STEPS: usize = 8;

/// As [`crate::simd::gemm::multiply`]. An element's bits depend only on its own row and column.
pub fn multiply<S: Simd>(
    (simd, amx): (S, Amx),
    left: OperandA,
    right: &[S::Vector],
    width: usize,
    beta: Beta,
    out: &mut [S::Vector],
    ahead: &mut Prefetcher,
) {
    assert_eq!(S::LANES, TILE);
    vectorized!(simd, {
        let mut staged_a = [const { MaybeUninit::uninit() }; BLOCK * MAX_STEPS];
        let mut staged_b = [const { MaybeUninit::uninit() }; BLOCK];
        let mut staged_c = [const { MaybeUninit::uninit() }; 2 * BLOCK];
        for first in (0..left.rows).step_by(BLOCK) {
            let rows = first..left.rows.min(first + BLOCK);
            let (out, down) = (&mut out[first * width..rows.end * width], rows.len().div_ceil(TILE));
            if let Beta::PerRow(factors) = beta {
                // Most rows keep their maximum.
                for (row, &factor) in out.chunks_exact_mut(width).zip(&factors[rows.clone()]) {
                    if factor != 1.0 {
                        for vector in row {
                            *vector = *vector * simd.splat(factor);
                        }
                    }
                }
            }
            let mut start = 0;
            while start < left.depth {
                let rest = left.depth - start;
                let depth = start..start + if rest < TILE { rest } else { (rest / TILE).min(MAX_STEPS) * TILE };
                let (steps, overwrites) = (depth.len().div_ceil(TILE), start == 0 && matches!(beta, Beta::Zero));
                let a = match left.depth_stride == 1 && rows.len() == down * TILE && rest >= TILE {
                    true => Grid::row_major(&left.lanes[first * left.row_stride + start..], left.row_stride),
                    false => stage_a(simd, left, &rows, &depth, &mut staged_a),
                };
                for column in (0..width).step_by(2) {
                    let (right, across) = (&right[start * width + column..], (width - column).min(2));
                    let b = match rest >= TILE {
                        true => Grid::row_major(floats(right), width * TILE),
                        false => {
                            Grid::row_major(floats(padded(simd, right, width, [rest, across], &mut staged_b)), BLOCK)
                        }
                    };
                    let tiles = [down, across];
                    let run = |c: Grid<&mut [f32]>| {
                        amx.multiply(Block { a, b, c, tiles, steps, overwrites, streams_b: false, ahead: &[] });
                    };
                    if rows.len() == down * TILE {
                        run(Grid::row_major(floats_mut(&mut out[column..]), width * TILE));
                    } else {
                        let c = padded(simd, &out[column..], width, [rows.len(), across], &mut staged_c);
                        run(Grid::row_major(floats_mut(c), BLOCK));
                        for (row, sums) in out.chunks_exact_mut(width).zip(c.chunks_exact(2)) {
                            row[column] = sums[0];
                            row[column + across - 1] = sums[across - 1];
                        }
                    }
                    for _ in 0..steps * AMX_PREFETCHES_PER_STEP {
                        ahead.step(simd);
                    }
                }
                start = depth.end;
            }
        }
    });
}

/// Fills `to`, whose rows are two vectors, with `rows` by `across` vectors of `from`, and zeros.
#[inline(always)]
fn padded<'a, S: Simd>(
    simd: S,
    from: &[S::Vector],
    width: usize,
    [rows, across]: [usize; 2],
    to: &'a mut [MaybeUninit<S::Vector>],
) -> &'a mut [S::Vector] {
    for (at, vector) in to.iter_mut().enumerate() {
        vector.write(if at / 2 < rows && at % 2 < across { from[at / 2 * width + at % 2] } else { simd.splat(0.0) });
    }
    // SAFETY: all of it has just been written.
    unsafe { slice::from_raw_parts_mut(to.as_mut_ptr().cast(), to.len()) }
}

/// Copies part of A into whole K-major tiles.
#[inline(always)]
fn stage_a<'a, S: Simd>(
    simd: S,
    a: OperandA,
    rows: &Range<usize>,
    depth: &Range<usize>,
    to: &'a mut [MaybeUninit<S::Vector>],
) -> Grid<&'a [f32]> {
    let (is_k_major, steps) = (a.depth_stride == 1, depth.len().div_ceil(TILE));
    let to = &mut to[..rows.len().next_multiple_of(TILE) * steps];
    for (number, tile) in to.chunks_exact_mut(TILE).enumerate() {
        let (row, lane) = (rows.start + number / steps * TILE, depth.start + number % steps * TILE);
        let (height, length) = (rows.end - row, depth.end - lane);
        let (count, length, stride) =
            if is_k_major { (height, length, a.row_stride) } else { (length, height, a.depth_stride) };
        let from = &a.lanes[row * a.row_stride + lane * a.depth_stride..];
        let mut square = [simd.splat(0.0); MAX_LANES];
        if count >= TILE && length >= TILE {
            let from = &from[..(TILE - 1) * stride + TILE];
            for (at, vector) in square.iter_mut().enumerate() {
                *vector = widen_each(simd, &from[at * stride..]);
            }
        } else {
            let mut edge = square;
            for (at, vector) in edge.iter_mut().enumerate().take(count) {
                *vector = widen_each(simd, &simd.padded(&from[at * stride..][..length.min(TILE)]));
            }
            square = edge;
        }
        if !is_k_major {
            transpose::<S>(&mut square);
        }
        for (place, vector) in tile.iter_mut().zip(square) {
            place.write(vector);
        }
    }
    // SAFETY: all of it has just been written.
    let lanes = floats(unsafe { slice::from_raw_parts::<S::Vector>(to.as_ptr().cast(), to.len()) });
    Grid { lanes, stride: TILE, tile_strides: [steps * TILE * TILE, TILE * TILE] }
}
