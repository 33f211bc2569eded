//! The small GEMM behind every attention pass: broadcast elements of A times vectors of B.

use super::prefetch::Prefetcher;
use super::{Simd, Vector, amx, vectorized};
use crate::tuning::STEPS_PER_PREFETCH;

/// Steps along K in one round of the inner loop.
const UNROLLED: usize = 4;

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
    // With one of A's strides a constant, its lanes are addressed without arithmetic between the FMAs.
    match (left.row_stride, left.depth_stride) {
        (_, 1) => in_strips::<S, true>(simd, left, right, width, beta, out, ahead),
        (1, _) => in_strips::<S, false>(simd, left, right, width, beta, out, ahead),
        _ => unreachable!("A is K-major or M-major"),
    }
}

/// The operands have passed the assertions of [`multiply`].
fn in_strips<S: Simd, const K_MAJOR: bool>(
    simd: S,
    left: OperandA,
    right: &[S::Vector],
    width: usize,
    beta: Beta,
    out: &mut [S::Vector],
    ahead: &mut Prefetcher,
) {
    let (whole, mut column) = (Strip::<S, K_MAJOR> { simd, left, right, width, beta }, 0);
    // SAFETY: the assertions cover all rows.
    unsafe {
        if S::TILE_WIDTH >= 4 {
            whole.multiply::<4>(&mut column, out, ahead);
        }
        whole.multiply::<2>(&mut column, out, ahead);
        whole.multiply::<1>(&mut column, out, ahead);
    }
}

/// Some columns of a GEMM. Their part of the right operand stays in L1 while the rows pass by.
#[derive(Clone, Copy)]
struct Strip<'a, S: Simd, const K_MAJOR: bool> {
    simd: S,
    left: OperandA<'a>,
    right: &'a [S::Vector],
    width: usize,
    beta: Beta<'a>,
}

impl<S: Simd, const K_MAJOR: bool> Strip<'_, S, K_MAJOR> {
    /// Takes as many strips of `WIDTH` vectors as there are from `column` on, and moves that past them.
    ///
    /// # Safety
    /// `left` lies within its lanes, and all rows lie within `right` and `out`.
    #[inline(always)]
    unsafe fn multiply<const WIDTH: usize>(&self, column: &mut usize, out: &mut [S::Vector], ahead: &mut Prefetcher) {
        if *column + WIDTH > self.width {
            return;
        }
        vectorized!(self.simd, {
            while *column + WIDTH <= self.width {
                let (strip, out) = (Self { right: &self.right[*column..], ..*self }, &mut out[*column..]);
                let mut row = 0;
                while row < strip.left.rows {
                    // SAFETY: the tile ends within the rows and the width; the rest is this function's contract.
                    row += unsafe {
                        // Six rows fill the registers. Eight are better cut in halves than into six and two ones.
                        match strip.left.rows - row {
                            6 | 7 | 9.. => strip.tile::<6, WIDTH>(row, out, ahead),
                            4.. => strip.tile::<4, WIDTH>(row, out, ahead),
                            _ => strip.tile::<1, WIDTH>(row, out, ahead),
                        }
                    };
                }
                *column += WIDTH;
            }
        });
    }

    /// Accumulates `ROWS` rows in registers, and returns `ROWS`.
    ///
    /// # Safety
    /// As for [`Self::multiply`], and the rows and `WIDTH` vectors of each exist.
    #[inline(always)]
    unsafe fn tile<const ROWS: usize, const WIDTH: usize>(
        self,
        first: usize,
        out: &mut [S::Vector],
        ahead: &mut Prefetcher,
    ) -> usize {
        let Self { simd, left, width, beta, .. } = self;
        let mut accs = [[simd.splat(0.0); WIDTH]; ROWS];
        // Between the tiles, so that the loop below has one length, which branch prediction learns.
        for _ in 0..left.depth.div_ceil(STEPS_PER_PREFETCH) * usize::from(!ahead.is_empty()) {
            ahead.step(simd);
        }
        let unrolled = if ROWS > 1 { left.depth / UNROLLED } else { 0 };
        for round in 0..unrolled {
            for step in 0..UNROLLED {
                // SAFETY: the step is within the depth.
                unsafe { self.add_step(&mut accs, first, round * UNROLLED + step) };
            }
        }
        for step in unrolled * UNROLLED..left.depth {
            // SAFETY: likewise.
            unsafe { self.add_step(&mut accs, first, step) };
        }
        let out = out.as_mut_ptr();
        macro_rules! store {
            (|$row:pat_param, $before:pat_param, $sum:ident| $value:expr) => {
                for (row, accs) in accs.into_iter().enumerate() {
                    // SAFETY: the contract covers every row.
                    let out = unsafe { &mut *out.add((first + row) * width).cast::<[S::Vector; WIDTH]>() };
                    for (place, $sum) in out.iter_mut().zip(accs) {
                        let ($row, $before) = (row, *place);
                        *place = $value;
                    }
                }
            };
        }
        match beta {
            Beta::Zero => store!(|_, _, sum| sum),
            Beta::One => store!(|_, before, sum| before + sum),
            Beta::PerRow(factors) => {
                let factors = &factors[first..][..ROWS];
                store!(|row, before, sum| before.mul_add(simd.splat(factors[row]), sum))
            }
        }
        ROWS
    }

    /// # Safety
    /// As for [`Self::tile`], and the step exists.
    #[inline(always)]
    unsafe fn add_step<const ROWS: usize, const WIDTH: usize>(
        self,
        accs: &mut [[S::Vector; WIDTH]; ROWS],
        first: usize,
        step: usize,
    ) {
        let Self { simd, left, right, width, .. } = self;
        let [row_stride, depth_stride] = if K_MAJOR { [left.row_stride, 1] } else { [1, left.depth_stride] };
        // SAFETY: this function's own contract.
        let vectors = unsafe { right.as_ptr().add(step * width).cast::<[S::Vector; WIDTH]>().read() };
        for (row, accs) in accs.iter_mut().enumerate() {
            // SAFETY: likewise.
            let lane = unsafe { *left.lanes.as_ptr().add((first + row) * row_stride).add(step * depth_stride) };
            for (sum, vector) in accs.iter_mut().zip(vectors) {
                *sum = simd.accumulate(*sum, simd.splat(lane), vector);
            }
        }
    }
}
