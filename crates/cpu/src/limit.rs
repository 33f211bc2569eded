//! Measures the most that the cores can multiply: a product's instructions, with nothing to load or to wait for.

use std::hint::black_box;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use undivided_core::Result;

use crate::pool::Team;
use crate::simd::{Simd, Vector, vectorized};

/// Multiply-adds of each sum between two looks at the clock, which then takes under 0.1% of the time.
const STEPS: usize = 1 << 14;

/// The operations a second of all of a team's threads together, two for each term of a sum.
pub fn operations_a_second<S: Simd>(simd: S, team: &Team, duration: Duration) -> Result<f64> {
    let (start, terms) = (Instant::now(), AtomicU64::new(0));
    team.share(team.threads, team.threads, &|claims| {
        for _ in claims {
            while start.elapsed() < duration {
                // As many sums as a product's register tile has.
                let done = if S::TILE_WIDTH >= 4 { multiply::<S, 24>(simd) } else { multiply::<S, 12>(simd) };
                terms.fetch_add(done as u64, Ordering::Relaxed);
            }
        }
        Ok(())
    })?;
    Ok(2.0 * terms.into_inner() as f64 / start.elapsed().as_secs_f64())
}

/// Returns the number of terms.
fn multiply<S: Simd, const SUMS: usize>(simd: S) -> usize {
    vectorized!(simd, {
        let (factor, addend) = black_box((simd.splat(-0.999), simd.splat(0.7)));
        let mut sums = black_box([addend; SUMS]);
        for _ in 0..STEPS {
            for sum in &mut sums {
                *sum = match S::PAIRS {
                    true => simd.accumulate(*sum, addend, factor),
                    // The sum is a factor, or the compiler could take an unfused product out of the loop.
                    false => sum.mul_add(factor, addend),
                };
            }
        }
        black_box(sums);
    });
    (STEPS * SUMS * S::LANES) << usize::from(S::PAIRS)
}
