//! The online softmax of a thread's two rows.
//!
//! A probability is `exp2((score − offset) · unit + shift)`, where offset and shift together subtract the row's
//! maximum. Ordinarily the offset is 0, so that takes one FMA. The rounding of the shift then cancels in the row sum,
//! but it grows with the maximum, so a huge maximum is subtracted as the offset instead.
//!
//! The maximum is lazy: it is some score that the row has seen, and moves only when needed. P is rounded to 16 bits for
//! the tensor cores, so a probability that dominates its row must be exactly 1, and a *peaked* row follows its true
//! running maximum. In a *flat* row a probability may reach half of the sum so far, so such rows soon stop rescaling.

use std::array::from_fn;
use std::f32::consts::LN_2;

use undivided_ptx::{Accumulator, F32, Pred, Register, warp, when};

use super::scoring::ScoringParameters;

/// Of the largest probability. It is far from f16's limit, and leaves the accumulator room for values up to 10²⁵.
pub const LARGEST_EXPONENT: f32 = 10.0;
/// The largest shift. Its rounding is 2⁻¹⁴ of a probability, which the backward pass sees: far below 16 bits' rounding.
const LARGEST_SHIFT: f32 = 1024.0;
/// A row is flat once its sum reaches this.
const FLAT_SUM: f32 = 4.0;

#[derive(Clone, Copy)]
pub struct Row {
    /// It is −∞ until the row has seen a score.
    pub max: F32,
    offset: F32,
    shift: F32,
    /// This thread's share of the row sum.
    total: F32,
    /// Some or all of the row sum so far: `total`, or what [`Softmax::note_sums`] was given.
    pub known_sum: F32,
}

impl Row {
    pub fn is_flat(&self) -> Pred {
        self.known_sum.ge(FLAT_SUM)
    }
}

pub struct Softmax {
    pub rows: [Row; 2],
    /// Whether any row of the warp has an offset.
    pub has_offsets: Pred,
    unit: F32,
    unit_log2: F32,
    octave: F32,
    /// Whether the rows add up their probabilities before rounding, which only [`Self::summarize`] needs.
    pub keeps_sums: bool,
    /// Whether the kernel has sums of its own to [note](Self::note_sums).
    has_rounded_sums: bool,
}

/// What a block did to the maxima. The accumulators must be rescaled to match.
pub struct Rescale {
    pub needed: Pred,
    /// Set only if `needed`.
    factors: [F32; 2],
}

/// The variables that hold the maxima of a thread's two rows.
#[derive(Clone, Copy)]
pub struct RowMaxes {
    rows: [Row; 2],
    unit_log2: F32,
}

impl RowMaxes {
    pub const WORDS: usize = 4;

    pub fn words(&self) -> [F32; Self::WORDS] {
        let [first, second] = self.rows;
        [first.offset, first.shift, second.offset, second.shift]
    }

    /// The rescaling for sums that were taken when the maxima had these [words](Self::words).
    pub fn factors_since(&self, words: &[F32]) -> [F32; 2] {
        let now = self.rows.map(|row| [row.offset, row.shift]);
        from_fn(|half| rescale_factor([words[2 * half], words[2 * half + 1]], now[half], self.unit_log2))
    }
}

/// From one offset and shift of a row to later ones.
fn rescale_factor([old_offset, old_shift]: [F32; 2], [offset, shift]: [F32; 2], unit_log2: F32) -> F32 {
    // Only a row's first maximum can give a factor above 1, and its sums are still zero.
    (old_offset - offset).mul_add(unit_log2, shift - old_shift).min(0.0).exp2()
}

/// A finished row.
#[derive(Clone, Copy)]
pub struct RowSummary {
    /// Of the row sum; 0 for an empty row.
    pub inverse: F32,
    /// With `log_sum`, the row's statistics: a probability is `exp2((score − offset) · unit − log_sum)`.
    pub offset: F32,
    pub log_sum: F32,
    pub lse: F32,
}

impl Softmax {
    /// Of [`Self::state`], in whole vectors of four.
    pub const STATE_WORDS: usize = 12;

    /// It holds nothing until [`Self::reset`].
    pub fn new(&ScoringParameters { unit, unit_log2, octave, .. }: &ScoringParameters) -> Self {
        let row = |total| Row { max: F32::unset(), offset: F32::unset(), shift: F32::unset(), total, known_sum: total };
        let (rows, has_offsets) = (from_fn(|_| row(F32::unset())), Pred::unset());
        Self { rows, has_offsets, unit, unit_log2, octave, keeps_sums: true, has_rounded_sums: false }
    }

    /// For a kernel that sums its rounded probabilities, and [notes](Self::note_sums) those sums.
    pub fn with_rounded_sums(scoring: &ScoringParameters, keeps_sums: bool) -> Self {
        let plain = Self::new(scoring);
        let rows = plain.rows.map(|row| Row { known_sum: F32::unset(), ..row });
        Self { rows, keeps_sums, has_rounded_sums: true, ..plain }
    }

    /// Starts rows that have seen nothing but the sink, a true score.
    pub fn reset(&self, sink: Option<F32>) {
        self.reset_rows(sink.map(|sink| [sink; 2]));
    }

    /// Like [`Self::reset`], for rows of different heads.
    pub fn reset_rows(&self, sinks: Option<[F32; 2]>) {
        for (half, row) in self.rows.iter().enumerate() {
            row.max.set(f32::NEG_INFINITY);
            [row.offset, row.shift, row.total, row.known_sum].iter().for_each(|variable| variable.set(0.0));
            if let Some(sinks) = sinks {
                let score = sinks[half] / self.unit;
                self.move_max(row, score);
                // Each of the row's four threads holds a quarter.
                row.total.set(self.prob(half, score - row.offset) * 0.25);
            }
        }
        if sinks.is_some() { self.note_offsets() } else { self.has_offsets.set(false) }
    }

    /// The row sum just after a reset: its sink's probability.
    pub fn first_sum(&self, half: usize) -> F32 {
        self.rows[half].total * 4.0
    }

    /// The variables from which rows can go on elsewhere. After setting them, call [`Self::note_offsets`].
    pub fn state(&self) -> Vec<F32> {
        let words = self.rows.iter().flat_map(|row| [row.max, row.offset, row.shift, row.total]);
        let sums = self.rows.iter().filter(|_| self.has_rounded_sums).map(|row| row.known_sum);
        words.chain(sums).chain(std::iter::repeat_with(|| F32::variable(0.0))).take(Self::STATE_WORDS).collect()
    }

    pub fn row_maxes(&self) -> RowMaxes {
        RowMaxes { rows: self.rows, unit_log2: self.unit_log2 }
    }

    /// Whether any row of the warp has seen a score.
    pub fn has_max(&self) -> Pred {
        warp::any(self.rows[0].max.max(self.rows[1].max).gt(f32::NEG_INFINITY))
    }

    pub fn note_offsets(&self) {
        self.has_offsets.set(warp::any(self.rows[0].offset.ne(0.0) | self.rows[1].offset.ne(0.0)));
    }

    /// Takes each row's sum so far.
    pub fn note_sums(&self, sums: [F32; 2]) {
        // A flush of two-level accumulation clears the kernel's sums.
        self.rows.iter().zip(sums).for_each(|(row, sum)| row.known_sum.set(row.known_sum.max(sum)));
    }

    /// For each row, the score above which this thread moves the maximum. In a flat row its probability is between 47%
    /// and 50% of the known sum, or the largest allowed.
    pub fn limits(&self) -> [F32; 2] {
        self.rows.map(|row| {
            let limit = ((row.known_sum.rough_log2() - 1.0).min(LARGEST_EXPONENT) - row.shift) * self.octave;
            // Added to a huge score, the margin could round to twice its size.
            (row.is_flat() & row.offset.eq(0.0)).select(limit, row.max)
        })
    }

    /// Whether a positive score would need an offset, as a maximum.
    pub fn is_huge(&self, score: F32) -> Pred {
        (score * self.unit_log2).gt(LARGEST_SHIFT)
    }

    /// Moves the maximum to `score`, unless that is −∞, and returns the factor for earlier sums.
    fn move_max(&self, row: &Row, score: F32) -> F32 {
        let (moves, exponent) = (score.gt(f32::NEG_INFINITY), score * self.unit_log2);
        let is_huge = exponent.abs().gt(LARGEST_SHIFT);
        let offset = moves.select(is_huge.select(score, 0.0), row.offset);
        let shift = moves.select(is_huge.select(0.0, -exponent), row.shift);
        let factor = rescale_factor([row.offset, row.shift], [offset, shift], self.unit_log2);
        row.offset.set(offset);
        self.set_max(row, score, shift, factor)
    }

    /// The same, with the same bits, for a row that has a maximum, and needs no offset before or after.
    fn move_max_plainly(&self, row: &Row, score: F32) -> F32 {
        let shift = score.gt(f32::NEG_INFINITY).select(-(score * self.unit_log2), row.shift);
        self.set_max(row, score, shift, (shift - row.shift).exp2())
    }

    fn set_max(&self, row: &Row, score: F32, shift: F32, factor: F32) -> F32 {
        row.max.set(row.max.max(score));
        row.shift.set(shift);
        if self.keeps_sums {
            row.total.set(row.total * factor);
        }
        if self.has_rounded_sums {
            row.known_sum.set(row.known_sum * factor);
        }
        factor
    }

    /// Moves each maximum to its row's largest score above a limit. `largest` and `limits` are this thread's. Each row
    /// decides alone, so its result does not depend on its neighbours.
    pub fn update_max(&self, scores: &Accumulator, [largest, limits]: [[F32; 2]; 2], rescale: &Rescale) {
        self.update_each([largest, limits], rescale, Self::move_max);
        self.note_offsets();
        when(self.has_offsets, || scores.update(|cell, score| score - self.rows[cell.half].offset));
    }

    /// The same for rows that all have maxima, where no offset is needed before or after.
    pub fn update_max_plainly(&self, [largest, limits]: [[F32; 2]; 2], rescale: &Rescale) {
        self.update_each([largest, limits], rescale, Self::move_max_plainly);
    }

    fn update_each(&self, [largest, limits]: [[F32; 2]; 2], rescale: &Rescale, move_max: fn(&Self, &Row, F32) -> F32) {
        let candidate = |half: usize| largest[half].gt(limits[half]).select(largest[half], f32::NEG_INFINITY);
        let scores = [0, 1].map(|half| Accumulator::quad_reduce(candidate(half), F32::max));
        (0..2).for_each(|half| rescale.factors[half].set(move_max(self, &self.rows[half], scores[half])));
    }

    /// Updates the maxima from `scores`. Most blocks move none, and then cost only the test.
    pub fn track(&self, scores: &Accumulator) -> Rescale {
        let (largest, limits, rescale) = (row_maxima(scores), self.limits(), Rescale::unset());
        rescale.needed.set(warp::any(exceed(largest, limits) | self.has_offsets));
        when(rescale.needed, || self.update_max(scores, [largest, limits], &rescale));
        rescale
    }

    pub fn prob(&self, half: usize, score_less_offset: F32) -> F32 {
        score_less_offset.mul_add(self.unit_log2, self.rows[half].shift).exp2()
    }

    /// Turns tracked scores into probabilities, in place.
    pub fn exponentiate(&self, scores: &Accumulator) {
        scores.update(|cell, score| self.prob(cell.half, score));
        self.count(row_sums(scores));
    }

    /// Adds a block's [`row_sums`] to the totals.
    pub fn count(&self, sums: [F32; 2]) {
        if self.keeps_sums {
            self.rows.iter().zip(sums).for_each(|(row, sum)| row.total.set(row.total + sum));
        }
    }

    pub fn summarize(&self) -> [RowSummary; 2] {
        self.rows.map(|row| {
            let total = Accumulator::quad_reduce(row.total, |a, b| a + b);
            let log_sum = total.log2() - row.shift;
            let (inverse, offset) = (inverse(total), row.offset.now());
            RowSummary { inverse, offset, log_sum, lse: row.offset.mul_add(self.unit, log_sum * LN_2) }
        })
    }
}

/// Of a row sum; 0 for an empty row.
pub fn inverse(total: F32) -> F32 {
    total.eq(0.0).select(0.0, total.recip())
}

/// Whether either row's largest score is above its limit.
pub fn exceed(largest: [F32; 2], limits: [F32; 2]) -> Pred {
    largest[0].gt(limits[0]) | largest[1].gt(limits[1])
}

pub fn row_sums(probs: &Accumulator) -> [F32; 2] {
    from_fn(|half| probs.row(half).reduce(|sum, prob| sum + prob).unwrap_or(0.0.into()))
}

pub fn row_maxima(scores: &Accumulator) -> [F32; 2] {
    from_fn(|half| fold(scores.row(half), F32::max))
}

/// Reduces as a tree of threes, so that few results wait for each other.
pub fn fold<R: Copy>(values: impl Iterator<Item = R>, combine: fn(R, R) -> R) -> R {
    let mut values: Vec<R> = values.collect();
    while values.len() > 1 {
        values = values.chunks(3).filter_map(|three| three.iter().copied().reduce(combine)).collect();
    }
    values[0]
}

impl Rescale {
    pub fn unset() -> Self {
        Self { needed: Pred::unset(), factors: from_fn(|_| F32::unset()) }
    }

    /// Says that none is needed. The factors are set too, so that they hold no register until here.
    pub fn clear(&self) {
        self.needed.set(false);
        self.factors.iter().for_each(|factor| factor.set(1.0));
    }

    pub fn apply(&self, sums: &Accumulator) {
        when(self.needed, || sums.update(|cell, sum| sum * self.factors[cell.half]));
    }
}
