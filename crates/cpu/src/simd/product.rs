//! The one matrix product behind every pass: single numbers of the left operand times vectors of the right.

use super::prefetch::Prefetcher;
use super::{Simd, Vector, vectorized};
use crate::tuning::STEPS_PER_PREFETCH;

/// The left operand. It is read a lane at a time, so it may lie either way round.
#[derive(Clone, Copy)]
pub struct Left<'a> {
    pub lanes: &'a [f32],
    pub rows: usize,
    /// Lanes along the sum.
    pub depth: usize,
    pub row_stride: usize,
    pub depth_stride: usize,
}

impl Left<'_> {
    pub fn first_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }
}

/// What becomes of the output's old values. A product is summed from zero and joins them last, which keeps long sums
/// accurate.
#[derive(Clone, Copy)]
pub enum Old<'a> {
    Dropped,
    Kept,
    /// Each row is multiplied by its own factor.
    Scaled(&'a [f32]),
}

/// `out = old + left · right`, where rows of `right` and `out` are `width` vectors.
pub fn multiply<S: Simd>(
    simd: S,
    left: Left,
    right: &[S::Vector],
    width: usize,
    old: Old,
    out: &mut [S::Vector],
    ahead: &mut Prefetcher,
) {
    assert!(left.rows > 0 && left.depth > 0);
    assert!((left.rows - 1) * left.row_stride + (left.depth - 1) * left.depth_stride < left.lanes.len());
    assert!(left.depth * width <= right.len() && left.rows * width <= out.len());
    let mut column = 0;
    while column < width {
        let strip = Strip { simd, left, right: &right[column..], width, old };
        let out = &mut out[column..];
        // SAFETY: the assertions above cover all rows, and the strip ends within the width.
        column += unsafe {
            match width - column {
                4.. if S::TILE_WIDTH >= 4 => strip.multiply::<4>(out, ahead),
                2.. => strip.multiply::<2>(out, ahead),
                _ => strip.multiply::<1>(out, ahead),
            }
        };
    }
}

/// Some columns of a product. Their part of the right operand stays in L1 while the rows pass by.
#[derive(Clone, Copy)]
struct Strip<'a, S: Simd> {
    simd: S,
    left: Left<'a>,
    right: &'a [S::Vector],
    width: usize,
    old: Old<'a>,
}

impl<S: Simd> Strip<'_, S> {
    /// Returns `WIDTH`.
    ///
    /// # Safety
    /// `left` lies within its lanes, and `WIDTH` vectors of each row lie within `right` and `out`.
    unsafe fn multiply<const WIDTH: usize>(self, out: &mut [S::Vector], ahead: &mut Prefetcher) -> usize {
        vectorized!(self.simd, {
            let mut row = 0;
            while row < self.left.rows {
                // SAFETY: the tile ends within the rows; the rest is this function's contract.
                row += unsafe {
                    // Six rows fill the registers. Eight are better cut in halves than into six and two ones.
                    match self.left.rows - row {
                        6 | 7 | 9.. => self.tile::<6, WIDTH>(row, out, ahead),
                        4.. => self.tile::<4, WIDTH>(row, out, ahead),
                        _ => self.tile::<1, WIDTH>(row, out, ahead),
                    }
                };
            }
        });
        WIDTH
    }

    /// Sums `ROWS` rows in registers, and returns `ROWS`.
    ///
    /// # Safety
    /// As for [`Self::multiply`], and the rows exist.
    #[inline(always)]
    unsafe fn tile<const ROWS: usize, const WIDTH: usize>(
        self,
        first: usize,
        out: &mut [S::Vector],
        ahead: &mut Prefetcher,
    ) -> usize {
        let Self { simd, left, right, width, old } = self;
        let (mut sums, mut done) = ([[simd.splat(0.0); WIDTH]; ROWS], 0);
        while done < left.depth {
            let end = if ahead.is_empty() { left.depth } else { left.depth.min(done + STEPS_PER_PREFETCH) };
            ahead.step(simd);
            for step in done..end {
                // SAFETY: the contract covers every step of the depth.
                let vectors = unsafe { right.as_ptr().add(step * width).cast::<[S::Vector; WIDTH]>().read() };
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: the contract covers every row and step.
                    let lane = unsafe {
                        *left.lanes.as_ptr().add(step * left.depth_stride).add((first + row) * left.row_stride)
                    };
                    for (sum, vector) in sums.iter_mut().zip(vectors) {
                        *sum = simd.accumulate(*sum, simd.splat(lane), vector);
                    }
                }
            }
            done = end;
        }
        for (row, mut sums) in (first..).zip(sums) {
            // SAFETY: the contract covers every row.
            let out = unsafe { &mut *out.as_mut_ptr().add(row * width).cast::<[S::Vector; WIDTH]>() };
            for (sum, &before) in sums.iter_mut().zip(&*out) {
                match old {
                    Old::Dropped => {}
                    Old::Kept => *sum = before + *sum,
                    Old::Scaled(factors) => *sum = before.mul_add(simd.splat(factors[row]), *sum),
                }
            }
            *out = sums;
        }
        ROWS
    }
}
