//! The small GEMM behind every attention pass: broadcast elements of A times vectors of B.

use super::prefetch::Prefetcher;
use super::{Simd, Vector, amx, vectorized};
use crate::tuning::STEPS_PER_PREFETCH;

/// It is read a lane at a time, so it may be K-major or M-major.
#[derive(Clone, Copy)]
pub struct OperandA<'a> {
    pub lanes: &'a [f32],
    pub rows: usize,
    /// Lanes along K.
    pub depth: usize,
    pub row_stride: usize,
    pub depth_stride: usize,
}

impl OperandA<'_> {
    pub fn first_rows(self, rows: usize) -> Self {
        Self { rows, ..self }
    }
}

/// The factor of the output's old values, as in BLAS. They are added last, which keeps long accumulations accurate.
#[derive(Clone, Copy)]
pub enum Beta<'a> {
    Zero,
    One,
    /// Each row is multiplied by its own factor.
    PerRow(&'a [f32]),
}

/// `out = beta · out + left · right`, where rows of `right` and `out` are `width` vectors.
pub fn multiply<S: Simd>(
    simd: S,
    left: OperandA,
    right: &[S::Vector],
    width: usize,
    beta: Beta,
    out: &mut [S::Vector],
    ahead: &mut Prefetcher,
) {
    assert!(left.rows > 0 && left.depth > 0);
    assert!((left.rows - 1) * left.row_stride + (left.depth - 1) * left.depth_stride < left.lanes.len());
    assert!(left.depth * width <= right.len() && left.rows * width <= out.len());
    if S::PAIRS
        && let Some(unit) = simd.amx()
    {
        return amx::multiply((simd, unit), left, right, width, beta, out, ahead);
    }
    let mut column = 0;
    while column < width {
        let strip = Strip { simd, left, right: &right[column..], width, beta };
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

/// Some columns of a GEMM. Their part of the right operand stays in L1 while the rows pass by.
#[derive(Clone, Copy)]
struct Strip<'a, S: Simd> {
    simd: S,
    left: OperandA<'a>,
    right: &'a [S::Vector],
    width: usize,
    beta: Beta<'a>,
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

    /// Accumulates `ROWS` rows in registers, and returns `ROWS`.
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
        let Self { simd, left, right, width, beta } = self;
        let (mut accs, mut done) = ([[simd.splat(0.0); WIDTH]; ROWS], 0);
        while done < left.depth {
            let end = if ahead.is_empty() { left.depth } else { left.depth.min(done + STEPS_PER_PREFETCH) };
            ahead.step(simd);
            for step in done..end {
                // SAFETY: the contract covers every step of the depth.
                let vectors = unsafe { right.as_ptr().add(step * width).cast::<[S::Vector; WIDTH]>().read() };
                for (row, accs) in accs.iter_mut().enumerate() {
                    // SAFETY: the contract covers every row and step.
                    let lane = unsafe {
                        *left.lanes.as_ptr().add(step * left.depth_stride).add((first + row) * left.row_stride)
                    };
                    for (sum, vector) in accs.iter_mut().zip(vectors) {
                        *sum = simd.accumulate(*sum, simd.splat(lane), vector);
                    }
                }
            }
            done = end;
        }
        for (row, mut accs) in (first..).zip(accs) {
            // SAFETY: the contract covers every row.
            let out = unsafe { &mut *out.as_mut_ptr().add(row * width).cast::<[S::Vector; WIDTH]>() };
            for (sum, &before) in accs.iter_mut().zip(&*out) {
                match beta {
                    Beta::Zero => {}
                    Beta::One => *sum = before + *sum,
                    Beta::PerRow(factors) => *sum = before.mul_add(simd.splat(factors[row]), *sum),
                }
            }
            *out = accs;
        }
        ROWS
    }
}
