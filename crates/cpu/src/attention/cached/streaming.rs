//! The two products for few rows, straight from the cache. Copying keys into tiles would take longer than using them.
//!
//! Each row that is read asks for one that will be needed a block later, which spreads those requests evenly.

use std::array::from_fn;

use crate::memory::Matrix;
use crate::simd::convert::{Stored, pairs_along};
use crate::simd::prefetch::CACHE_LINE;
use crate::simd::{MAX_LANES, Simd, Vector, vectorized};
use crate::tile::Tile;
use crate::tuning::KEY_BLOCK;

/// Rows, and keys or vectors of a value, whose sums stay in registers together.
const ROWS: usize = 4;
const WIDEST: usize = 4;

/// The elements of a key that one vector holds.
pub fn key_elements<S: Simd>() -> usize {
    S::LANES << usize::from(S::PAIRS)
}

/// A block's keys or values, where they lie. The last one stands in for those that the block lacks.
pub struct Slots<'a, T> {
    rows: [&'a [T]; KEY_BLOCK],
    count: usize,
}

impl<'a, T: Stored> Slots<'a, T> {
    /// `runs` are not empty, and have dense rows.
    pub fn new(runs: &'a [Matrix]) -> Self {
        let (mut rows, mut count): ([&[T]; KEY_BLOCK], _) = ([&[]; KEY_BLOCK], 0);
        for run in runs {
            for row in 0..run.size()[0] {
                (rows[count], count) = (run.dense_row(row), count + 1);
            }
        }
        let last = rows[count - 1];
        rows[count..].fill(last);
        Self { rows, count }
    }

    #[inline(always)]
    fn prefetch<S: Simd>(&self, simd: S, slot: usize) {
        let bytes = self.rows[slot].as_ptr_range();
        for line in bytes.start.addr() / CACHE_LINE..bytes.end.addr().div_ceil(CACHE_LINE) {
            simd.prefetch(line * CACHE_LINE);
        }
    }

    /// `scores = q · keysᵀ`. q is ready to be summed across, and keys are whole vectors.
    pub fn score<S: Simd>(&self, q: &Tile<S>, scores: &mut Tile<S>, ahead: &Self) {
        scores.reshape(q.height(), self.count);
        let whole = q.height() / ROWS * ROWS;
        (0..whole).step_by(ROWS).for_each(|row| self.score_rows::<S, ROWS>(q, row, scores, ahead));
        (whole..q.height()).for_each(|row| self.score_rows::<S, 1>(q, row, scores, ahead));
    }

    fn score_rows<S: Simd, const COUNT: usize>(&self, q: &Tile<S>, first: usize, scores: &mut Tile<S>, ahead: &Self) {
        let (simd, depth, width, each) = (q.simd, q.width(), scores.width(), key_elements::<S>());
        let (queries, together): ([_; COUNT], _) =
            (from_fn(|row| &q.vectors()[(first + row) * depth..][..depth]), S::TILE_WIDTH.min(S::LANES));
        vectorized!(simd, {
            for vector in 0..width {
                // Each key's products with each row, not yet summed over the lanes.
                let mut products = [[simd.splat(0.0); MAX_LANES]; COUNT];
                for lane in (0..S::LANES).step_by(together) {
                    let slot = vector * S::LANES + lane;
                    let (mut sums, mut keys) = ([[simd.splat(0.0); COUNT]; WIDEST], [self.rows[0]; WIDEST]);
                    for (at, key) in keys[..together].iter_mut().enumerate() {
                        *key = &self.rows[slot + at][..depth * each];
                        if first == 0 {
                            ahead.prefetch(simd, slot + at);
                        }
                    }
                    for step in 0..depth {
                        for (sums, key) in sums[..together].iter_mut().zip(keys) {
                            let elements = &key[step * each..][..each];
                            let key = if S::PAIRS { pairs_along(simd, elements) } else { T::widen(simd, elements) };
                            for (sum, query) in sums.iter_mut().zip(queries) {
                                *sum = simd.accumulate(*sum, query[step], key);
                            }
                        }
                    }
                    for (at, sums) in sums[..together].iter().enumerate() {
                        for (products, &sum) in products.iter_mut().zip(sums) {
                            products[lane + at] = sum;
                        }
                    }
                }
                for (row, products) in products.iter_mut().enumerate() {
                    scores.vectors_mut()[(first + row) * width + vector] = sum_each::<S>(products);
                }
            }
        });
    }

    /// `out = decays · out + weights · values`. Values are whole vectors.
    pub fn weigh<S: Simd>(&self, weights: &Tile<S>, decays: &[f32], out: &mut Tile<S>, ahead: &Self) {
        let (mut row, width) = (0, out.width());
        while row < out.height() {
            let (is_tall, mut column) = (row + ROWS <= out.height(), 0);
            while column < width {
                let (corner, asks) = ([row, column], (row == 0 && column == 0).then_some(ahead));
                column += match (is_tall, column + S::TILE_WIDTH <= width) {
                    (true, true) => self.weigh_part::<S, ROWS, true>(weights, decays, out, corner, asks),
                    (true, false) => self.weigh_part::<S, ROWS, false>(weights, decays, out, corner, asks),
                    (false, true) => self.weigh_part::<S, 1, true>(weights, decays, out, corner, asks),
                    (false, false) => self.weigh_part::<S, 1, false>(weights, decays, out, corner, asks),
                };
            }
            row += if is_tall { ROWS } else { 1 };
        }
    }

    /// Gives the vectors that it covered.
    fn weigh_part<S: Simd, const COUNT: usize, const WIDE: bool>(
        &self,
        weights: &Tile<S>,
        decays: &[f32],
        out: &mut Tile<S>,
        [first, column]: [usize; 2],
        ahead: Option<&Self>,
    ) -> usize {
        let (simd, width, lanes) = (out.simd, out.width(), weights.width() * S::LANES);
        let weights: [_; COUNT] = from_fn(|row| &weights.floats()[(first + row) * lanes..][..self.count]);
        vectorized!(simd, {
            let together = if WIDE { S::TILE_WIDTH } else { 1 };
            let mut sums = [[simd.splat(0.0); COUNT]; WIDEST];
            for (slot, value) in self.rows[..self.count].iter().enumerate() {
                if let Some(ahead) = ahead {
                    ahead.prefetch(simd, slot);
                }
                let value = &value[column * S::LANES..][..together * S::LANES];
                for (at, sums) in sums[..together].iter_mut().enumerate() {
                    let value = T::widen(simd, &value[at * S::LANES..][..S::LANES]);
                    for (sum, weights) in sums.iter_mut().zip(weights) {
                        *sum = simd.splat(weights[slot]).mul_add(value, *sum);
                    }
                }
            }
            for (at, sums) in sums[..together].iter().enumerate() {
                for (row, &sum) in (first..).zip(sums) {
                    let old = &mut out.vectors_mut()[row * width + column + at];
                    *old = old.mul_add(simd.splat(decays[row]), sum);
                }
            }
            together
        })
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
