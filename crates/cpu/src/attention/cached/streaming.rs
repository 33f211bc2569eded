//! Q·Kᵀ and P·V for few rows, straight from the cache. Copying keys into tiles would take longer than using them.
//!
//! Each step of a GEMM prefetches a few of the lines that the next one reads, so memory is never idle for long.

use std::array::from_fn;
use std::ops::Range;

use undivided_core::attention::Problem;

use crate::memory::Matrix;
use crate::simd::convert::{Stored, pairs_along};
use crate::simd::prefetch::Trickle;
use crate::simd::{MAX_LANES, Simd, Vector, vectorized};
use crate::tile::Tile;
use crate::tuning::{KEY_BLOCK, STREAMED_ROWS};

/// Rows whose accumulators stay in registers together.
const ROWS: usize = 4;

/// The most rows that read the caches where they lie.
pub fn max_rows<S: Simd>(Problem { k, v, sizes, .. }: &Problem) -> usize {
    if k.strides()[3] != 1 || v.strides()[3] != 1 {
        return 0;
    }
    let are_whole =
        sizes.dim.is_multiple_of(S::LANES << usize::from(S::PAIRS)) && sizes.value_dim.is_multiple_of(S::LANES);
    STREAMED_ROWS[usize::from(!are_whole || S::TILE_WIDTH < 4)]
}

/// A block's keys or values, where they lie. The last one stands in for those that the block lacks.
pub struct Slots<'a, T> {
    rows: [&'a [T]; KEY_BLOCK],
    count: usize,
}

impl<'a, T: Stored> Slots<'a, T> {
    pub const NONE: Self = Self { rows: [&[]; KEY_BLOCK], count: 0 };

    /// `runs` are not empty, and have dense rows.
    pub fn fill(&mut self, runs: &'a [Matrix]) {
        for run in runs {
            let rows = &mut self.rows[self.count..][..run.size()[0]];
            (0..run.size()[0]).for_each(|row| rows[row] = run.dense_row(row));
            self.count += rows.len();
        }
        let last = self.rows[self.count - 1];
        self.rows[self.count..].fill(last);
    }

    /// The rows to ask for during a `part` of a GEMM's `whole` work.
    fn share(&self, part: Range<usize>, whole: usize) -> &[&'a [T]] {
        &self.rows[self.count * part.start / whole..self.count * part.end / whole]
    }

    /// `scores = q · keysᵀ`. q is packed K-major.
    pub fn score<S: Simd>(&self, q: &Tile<S>, scores: &mut Tile<S>, ahead: &Self) {
        scores.reshape(q.height(), self.count);
        let mut row = 0;
        while row < q.height() {
            row += match q.height() - row {
                ROWS.. if S::TILE_WIDTH >= 4 => self.score_rows::<S, ROWS, 4>(q, row, scores, ahead),
                ROWS.. => self.score_rows::<S, ROWS, 2>(q, row, scores, ahead),
                _ => self.score_rows::<S, 1, 4>(q, row, scores, ahead),
            };
        }
    }

    /// Takes `KEYS` at a time, and returns `COUNT`.
    fn score_rows<S: Simd, const COUNT: usize, const KEYS: usize>(
        &self,
        q: &Tile<S>,
        first: usize,
        scores: &mut Tile<S>,
        ahead: &Self,
    ) -> usize {
        let simd = q.simd;
        vectorized!(simd, {
            let (depth, width, dim) = (q.width(), scores.width(), self.rows[0].len());
            let queries: [_; COUNT] = from_fn(|row| &q.vectors()[(first + row) * depth..][..depth]);
            let mut ahead =
                Trickle::new(ahead.share(first..first + COUNT, q.height()), width * S::LANES / KEYS * depth);
            // Each row's q·k with each key, not yet reduced across the lanes.
            let mut products = [[simd.splat(0.0); MAX_LANES]; COUNT];
            for vector in 0..width {
                for lane in (0..S::LANES).step_by(KEYS) {
                    let slot = vector * S::LANES + lane;
                    let mut keys = [self.rows[0]; KEYS];
                    for (key, row) in keys.iter_mut().zip(&self.rows[slot..][..KEYS]) {
                        *key = &row[..dim];
                    }
                    let mut accs = [[simd.splat(0.0); KEYS]; COUNT];
                    for step in 0..depth {
                        ahead.step(simd);
                        let (mut lefts, mut rights) = ([simd.splat(0.0); COUNT], [simd.splat(0.0); KEYS]);
                        for (left, query) in lefts.iter_mut().zip(&queries) {
                            *left = query[step];
                        }
                        for (right, key) in rights.iter_mut().zip(&keys) {
                            *right = if S::PAIRS { pairs_of(simd, key, step) } else { vector_of(simd, key, step) };
                        }
                        for (accs, &left) in accs.iter_mut().zip(&lefts) {
                            for (sum, &right) in accs.iter_mut().zip(&rights) {
                                *sum = simd.accumulate(*sum, left, right);
                            }
                        }
                    }
                    for (products, accs) in products.iter_mut().zip(accs) {
                        products[lane..][..KEYS].copy_from_slice(&accs);
                    }
                }
                for (row, products) in products.iter_mut().enumerate() {
                    scores.vectors_mut()[(first + row) * width + vector] = sum_each::<S>(products);
                }
            }
        });
        COUNT
    }

    /// `out = rescales · out + probabilities · values`.
    pub fn accumulate<S: Simd>(&self, probabilities: &Tile<S>, rescales: &[f32], out: &mut Tile<S>, ahead: &Self) {
        let (mut row, width, whole) = (0, out.width(), self.rows[0].len() / S::LANES);
        while row < out.height() {
            let (is_tall, mut column) = (row + ROWS <= out.height(), 0);
            while column < width {
                let accumulate = match (is_tall, whole - column) {
                    (true, 4..) if S::TILE_WIDTH >= 4 => Self::accumulate_part::<S, ROWS, 4>,
                    (true, 2..) => Self::accumulate_part::<S, ROWS, 2>,
                    (true, _) => Self::accumulate_part::<S, ROWS, 1>,
                    (false, 4..) => Self::accumulate_part::<S, 1, 4>,
                    (false, _) => Self::accumulate_part::<S, 1, 1>,
                };
                column += accumulate(self, probabilities, rescales, out, [row, column], ahead);
            }
            row += if is_tall { ROWS } else { 1 };
        }
    }

    /// Takes `COUNT` rows and `WIDTH` vectors from a corner of `out`, and returns `WIDTH`.
    fn accumulate_part<S: Simd, const COUNT: usize, const WIDTH: usize>(
        &self,
        probabilities: &Tile<S>,
        rescales: &[f32],
        out: &mut Tile<S>,
        [first, column]: [usize; 2],
        ahead: &Self,
    ) -> usize {
        let simd = out.simd;
        vectorized!(simd, {
            let (width, lanes, values) = (out.width(), probabilities.width() * S::LANES, &self.rows[..self.count]);
            let probabilities: [_; COUNT] =
                from_fn(|row| &probabilities.floats()[(first + row) * lanes..][..values.len()]);
            let done = first * width + column * COUNT;
            let mut ahead = Trickle::new(ahead.share(done..done + COUNT * WIDTH, out.height() * width), values.len());
            let mut accs = [[simd.splat(0.0); WIDTH]; COUNT];
            for (slot, value) in values.iter().enumerate() {
                ahead.step(simd);
                let (mut lefts, mut rights) = ([simd.splat(0.0); COUNT], [simd.splat(0.0); WIDTH]);
                for (left, probabilities) in lefts.iter_mut().zip(&probabilities) {
                    *left = simd.splat(probabilities[slot]);
                }
                // Only a lone vector may be part-filled, which spares the others a check each.
                let value = &value[column * S::LANES..];
                let value = if WIDTH == 1 { value } else { &value[..WIDTH * S::LANES] };
                for (at, right) in rights.iter_mut().enumerate() {
                    *right = vector_of(simd, value, at);
                }
                for (accs, left) in accs.iter_mut().zip(&lefts) {
                    for (sum, &right) in accs.iter_mut().zip(&rights) {
                        *sum = left.mul_add(right, *sum);
                    }
                }
            }
            for (row, accs) in (first..).zip(accs) {
                for (old, sum) in out.vectors_mut()[row * width + column..][..WIDTH].iter_mut().zip(accs) {
                    *old = old.mul_add(simd.splat(rescales[row]), sum);
                }
            }
        });
        WIDTH
    }
}

/// A row's vector number `at`. Lanes beyond its end are zero.
#[inline(always)]
fn vector_of<S: Simd, T: Stored>(simd: S, row: &[T], at: usize) -> S::Vector {
    match row.get(at * S::LANES..(at + 1) * S::LANES) {
        Some(elements) => T::widen(simd, elements),
        None => T::widen(simd, &simd.padded(&row[row.len().min(at * S::LANES)..])[..S::LANES]),
    }
}

/// Its vectors `2 · at` and `2 · at + 1`, two to a lane.
#[inline(always)]
fn pairs_of<S: Simd, T: Stored>(simd: S, row: &[T], at: usize) -> S::Vector {
    match row.get(2 * at * S::LANES..2 * (at + 1) * S::LANES) {
        Some(elements) if size_of::<T>() == 2 => pairs_along(simd, elements),
        _ => simd.pair_along(vector_of(simd, row, 2 * at), vector_of(simd, row, 2 * at + 1)),
    }
}

/// Lane `i` is the sum of the lanes of vector `i`.
#[inline(always)]
fn sum_each<S: Simd>(vectors: &mut [S::Vector; MAX_LANES]) -> S::Vector {
    for round in 1..=S::LANES.ilog2() {
        let half = S::LANES >> round;
        for at in 0..half {
            let [low, high] = vectors[at].interleave(vectors[at + half]);
            vectors[at] = low + high;
        }
    }
    vectors[0]
}
