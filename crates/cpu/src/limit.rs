//! Measures the cores' peak FLOP/s: a GEMM's FMAs, with nothing to load or to wait for.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use undivided_core::Result;

use crate::simd::amx::{Amx, BLOCK, Block, Grid, TILE};
use crate::simd::{Simd, Vector, floats, floats_mut, vectorized};
use crate::threads::Team;

/// Multiply-adds of each accumulator between two looks at the clock, which then takes under 0.1% of the time.
const STEPS: usize = 1 << 14;

/// Of all of a team's threads together.
pub fn peak_flops<S: Simd>(simd: S, team: &Team, duration: Duration) -> Result<f64> {
    let (start, terms) = (Instant::now(), AtomicU64::new(0));
    team.share(team.threads, team.threads, &|queue| {
        for _ in queue {
            while start.elapsed() < duration {
                // As many accumulators as a GEMM's register tile has.
                let done = match simd.amx() {
                    Some(amx) => multiply_tiles(simd, amx),
                    None if S::TILE_WIDTH >= 4 => multiply::<S, 24>(simd),
                    None => multiply::<S, 12>(simd),
                };
                terms.fetch_add(done as u64, Ordering::Relaxed);
            }
        }
        Ok(())
    })?;
    Ok(2.0 * terms.into_inner() as f64 / start.elapsed().as_secs_f64())
}

/// Returns the number of terms.
fn multiply<S: Simd, const ACCS: usize>(simd: S) -> usize {
    vectorized!(simd, {
        let (factor, addend) = black_box((simd.splat(-0.999), simd.splat(0.7)));
        let mut accs = black_box([addend; ACCS]);
        for _ in 0..STEPS {
            for sum in &mut accs {
                *sum = match S::PAIRS {
                    true => simd.accumulate(*sum, addend, factor),
                    // The accumulator is a factor, or the compiler could hoist an unfused multiply out of the loop.
                    false => sum.mul_add(factor, addend),
                };
            }
        }
        black_box(accs);
    });
    (STEPS * ACCS * S::LANES) << usize::from(S::PAIRS)
}

/// The same for AMX's microkernel, which loads one tile from L1 over and over.
fn multiply_tiles<S: Simd>(simd: S, amx: Amx) -> usize {
    let (tile, mut sums) = ([simd.splat(0.7); TILE], [simd.splat(0.0); 2 * BLOCK]);
    let a = Grid { lanes: floats(&tile), stride: TILE, tile_strides: [0, 0] };
    let c = Grid::row_major(floats_mut(&mut sums), BLOCK);
    amx.multiply(Block { a, b: a, c, tiles: [2, 2], steps: STEPS / 8, overwrites: true, streams_b: false, ahead: &[] });
    STEPS / 8 * BLOCK * BLOCK * 2 * TILE
}
