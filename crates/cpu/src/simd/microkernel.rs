//! The microkernel of `matmul`: a panel of rows times a strip of columns, both packed, over a long K.
//!
//! Unlike attention's small GEMM, it runs so long that it must prefetch the lines that come next.

use super::{MAX_LANES, Simd, vectorized};

/// Rows in a panel. With a strip's vectors they fill the registers.
pub const ROWS: usize = 6;
/// The most lanes along K.
pub const DEPTH: usize = 512;
/// Lanes from one row of a panel to the next: constant, so that one register addresses all, and no power of two.
pub const ROW_STRIDE: usize = DEPTH + MAX_LANES;
/// Steps along K for each line that is prefetched.
const UNROLLED: usize = 4;

#[derive(Clone, Copy)]
pub struct Panel<'a, S: Simd> {
    pub simd: S,
    /// An even number of rows, `ROW_STRIDE` apart.
    pub left: &'a [f32],
    /// `S::TILE_WIDTH` vectors for each lane of the depth.
    pub right: &'a [S::Vector],
    /// Addresses to prefetch. Those that the depth has no time for are left out.
    pub ahead: &'a [usize],
}

impl<S: Simd> Panel<'_, S> {
    /// Adds the product to the first `vectors` of each row of `out`, or with `overwrites` replaces them. It may do the
    /// same with the rest of the strip.
    pub fn multiply(&self, vectors: usize, out: &mut [S::Vector], out_width: usize, overwrites: bool) {
        match vectors {
            3.. if S::TILE_WIDTH >= 4 => self.of_width::<4>(out, out_width, overwrites),
            2.. => self.of_width::<2>(out, out_width, overwrites),
            _ => self.of_width::<1>(out, out_width, overwrites),
        }
    }

    fn of_width<const WIDTH: usize>(&self, out: &mut [S::Vector], out_width: usize, overwrites: bool) {
        match self.left.len() / ROW_STRIDE {
            2 => self.tile::<2, WIDTH>(out, out_width, overwrites),
            4 => self.tile::<4, WIDTH>(out, out_width, overwrites),
            _ => self.tile::<ROWS, WIDTH>(out, out_width, overwrites),
        }
    }

    fn tile<const HEIGHT: usize, const WIDTH: usize>(&self, out: &mut [S::Vector], out_width: usize, overwrites: bool) {
        let (Self { simd, left, right, ahead }, depth) = (*self, self.right.len() / S::TILE_WIDTH);
        assert!(left.len() == HEIGHT * ROW_STRIDE && depth <= DEPTH && WIDTH <= S::TILE_WIDTH);
        vectorized!(simd, {
            let mut accs = [[simd.splat(0.0); WIDTH]; HEIGHT];
            let whole = depth / UNROLLED;
            for round in 0..whole {
                if let Some(&address) = ahead.get(round) {
                    simd.prefetch(address);
                }
                for step in 0..UNROLLED {
                    // SAFETY: the step is within the depth.
                    unsafe { add_step(simd, &mut accs, left, right, round * UNROLLED + step) };
                }
            }
            for step in whole * UNROLLED..depth {
                // SAFETY: likewise.
                unsafe { add_step(simd, &mut accs, left, right, step) };
            }
            for (row, accs) in accs.into_iter().enumerate() {
                for (place, sum) in out[row * out_width..][..WIDTH].iter_mut().zip(accs) {
                    *place = if overwrites { sum } else { *place + sum };
                }
            }
        });
    }
}

/// # Safety
/// `left` has `HEIGHT` rows, and both operands have this step.
#[inline(always)]
unsafe fn add_step<S: Simd, const HEIGHT: usize, const WIDTH: usize>(
    simd: S,
    accs: &mut [[S::Vector; WIDTH]; HEIGHT],
    left: &[f32],
    right: &[S::Vector],
    step: usize,
) {
    // SAFETY: this function's own contract.
    let vectors = unsafe { right.as_ptr().add(step * S::TILE_WIDTH).cast::<[S::Vector; WIDTH]>().read() };
    for (row, accs) in accs.iter_mut().enumerate() {
        // SAFETY: likewise.
        let lane = simd.splat(unsafe { *left.as_ptr().add(row * ROW_STRIDE + step) });
        for (sum, vector) in accs.iter_mut().zip(vectors) {
            *sum = simd.accumulate(*sum, lane, vector);
        }
    }
}
