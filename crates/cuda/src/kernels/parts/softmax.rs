//! The running softmax of a thread's two rows.
//!
//! A weight is `exp2((score − offset) · unit + shift)`, where offset and shift place the row's reference: a score
//! that it has seen, and that no other exceeds by more than the slack. Ordinarily the offset is 0 and a weight takes
//! one multiply-add. The rounding of the shift then cancels in the row's sum, but it grows with the reference, so a
//! huge reference is subtracted as the offset instead.
//!
//! The slack is narrow, since a row's largest weight should be near 1: there it has the least rounding error. A kernel
//! that divides by the sum of the *rounded* weights cancels that error, and can take [a wide slack](Softmax::wide).

use std::array::from_fn;
use std::f32::consts::LN_2;

use undivided_ptx::{Accumulator, F32, Fragments, Half, Pred, Register, warp, when};

use super::scoring::ScoringParameters;

/// The exponents of a reference's weight, and of the largest weight before its row is rescaled.
#[derive(Clone, Copy)]
struct Range {
    reference: f32,
    top: f32,
}

impl Range {
    /// Most blocks rescale nothing, which gains 4–6%. A top of 8 gains 1% more, for up to 22% more error.
    const NARROW: Self = Self { reference: 0.0, top: 2.0 };

    /// f16 has no room below. In bf16 even sharply peaked rows stay within this, and the sums still hold values from
    /// 10⁻³⁰ to 10²⁵ for any number of keys.
    const fn wide(half: Half) -> Self {
        match half {
            Half::F16 => Self { reference: 0.0, top: 15.5 },
            Half::Bf16 => Self { reference: -32.0, top: 16.5 },
        }
    }
}

/// The largest shift. Its rounding is 2⁻¹⁴ of a weight, which the backward pass sees: far below 16 bits' rounding.
const LARGEST_SHIFT: f32 = 1024.0;

#[derive(Clone, Copy)]
struct Row {
    /// A score above this moves the reference. It is −∞ until the row has seen one.
    limit: F32,
    offset: F32,
    shift: F32,
    /// This thread's share of the sum of weights.
    total: F32,
}

pub struct Softmax {
    rows: [Row; 2],
    /// Whether any row of the warp has an offset.
    has_offsets: Pred,
    unit: F32,
    unit_log2: F32,
    /// Whether the rows add up their weights, which only [`Self::summarize`] needs.
    keeps_totals: bool,
    /// Whether the warp may [weigh on trust](Self::weigh_on_trust): each row has a reference, and none an offset.
    pub trusts: Pred,
    /// Peaked rows leave f16's range so often that there a warp trusts no more once it has been wrong.
    is_wary: Pred,
    range: Range,
    /// The range's width as a score.
    slack: F32,
}

/// What a block did to the references. Sums of earlier weights must follow.
pub struct Rescale {
    needed: Pred,
    /// Set only if `needed`.
    factors: [F32; 2],
}

/// The variables that place the references of a thread's two rows.
#[derive(Clone, Copy)]
pub struct References {
    rows: [Row; 2],
    unit_log2: F32,
}

impl References {
    pub const WORDS: usize = 4;

    pub fn words(&self) -> [F32; Self::WORDS] {
        let [first, second] = self.rows;
        [first.offset, first.shift, second.offset, second.shift]
    }

    /// What sums must be multiplied by that were taken when the references had these [words](Self::words).
    pub fn factors_since(&self, words: &[F32]) -> [F32; 2] {
        let now = self.rows.map(|row| [row.offset, row.shift]);
        from_fn(|half| rescale_factor([words[2 * half], words[2 * half + 1]], now[half], self.unit_log2))
    }
}

/// From one offset and shift of a row to later ones.
fn rescale_factor([old_offset, old_shift]: [F32; 2], [offset, shift]: [F32; 2], unit_log2: F32) -> F32 {
    // Only a row's first reference can give a factor above 1, and its sums are still zero.
    (old_offset - offset).mul_add(unit_log2, shift - old_shift).min(0.0).exp2()
}

/// A finished row.
#[derive(Clone, Copy)]
pub struct RowSummary {
    /// Of the sum of weights; 0 for an empty row.
    pub inverse: F32,
    /// With `log_sum`, the row's statistics: a probability is `exp2((score − offset) · unit − log_sum)`.
    pub offset: F32,
    pub log_sum: F32,
    pub lse: F32,
}

impl Softmax {
    /// It holds nothing until [`Self::reset`].
    pub fn new(scoring: &ScoringParameters) -> Self {
        Self::within(scoring, Range::NARROW)
    }

    /// For [`Self::weigh_on_trust`], with weights of type `half`.
    pub fn wide(scoring: &ScoringParameters, half: Half, keeps_totals: bool) -> Self {
        let is_wary = if half == Half::F16 { Pred::variable(false) } else { false.into() };
        Self { keeps_totals, trusts: Pred::unset(), is_wary, ..Self::within(scoring, Range::wide(half)) }
    }

    fn within(&ScoringParameters { unit, unit_log2, .. }: &ScoringParameters, range: Range) -> Self {
        let rows =
            from_fn(|_| Row { limit: F32::unset(), offset: F32::unset(), shift: F32::unset(), total: F32::unset() });
        let [trusts, is_wary] = [false.into(); 2];
        let slack = unit_log2.recip() * (range.top - range.reference);
        Self { rows, has_offsets: Pred::unset(), unit, unit_log2, keeps_totals: true, trusts, is_wary, range, slack }
    }

    /// Starts rows that have seen nothing but the sink, a true score.
    pub fn reset(&self, sink: Option<F32>) {
        self.reset_rows(sink.map(|sink| [sink; 2]));
    }

    /// Like [`Self::reset`], for rows of different heads.
    pub fn reset_rows(&self, sinks: Option<[F32; 2]>) {
        for (half, row) in self.rows.iter().enumerate() {
            row.limit.set(f32::NEG_INFINITY);
            [row.offset, row.shift, row.total].iter().for_each(|variable| variable.set(0.0));
            if let Some(sinks) = sinks {
                let score = sinks[half] / self.unit;
                self.follow(row, score);
                // Each of the row's four threads holds a quarter.
                row.total.set(self.weight(row, score - row.offset) * 0.25);
            }
        }
        if sinks.is_some() { self.note_offsets() } else { self.has_offsets.set(false) }
    }

    /// The sum of a row's weights just after a reset: its sink's.
    pub fn first_total(&self, half: usize) -> F32 {
        self.rows[half].total * 4.0
    }

    /// The variables from which rows can go on elsewhere. After setting them, call [`Self::note_offsets`].
    pub fn state(&self) -> Vec<F32> {
        self.rows.iter().flat_map(|row| [row.limit, row.offset, row.shift, row.total]).collect()
    }

    pub fn references(&self) -> References {
        References { rows: self.rows, unit_log2: self.unit_log2 }
    }

    /// Whether any row of the warp has seen a score.
    pub fn has_reference(&self) -> Pred {
        warp::any(self.rows[0].limit.max(self.rows[1].limit).gt(f32::NEG_INFINITY))
    }

    pub fn note_offsets(&self) {
        self.has_offsets.set(warp::any(self.rows[0].offset.ne(0.0) | self.rows[1].offset.ne(0.0)));
    }

    fn weight(&self, row: &Row, score_less_offset: F32) -> F32 {
        score_less_offset.mul_add(self.unit_log2, row.shift).exp2()
    }

    /// Moves the reference to `largest` if that is beyond the slack, and returns the factor for earlier weights.
    /// Each row decides alone, so its result does not depend on its neighbours.
    fn follow(&self, row: &Row, largest: F32) -> F32 {
        let (moves, exponent) = (largest.gt(row.limit), largest * self.unit_log2);
        let is_huge = exponent.abs().gt(LARGEST_SHIFT);
        let offset = moves.select(is_huge.select(largest, 0.0), row.offset);
        let shift = moves.select(is_huge.select(0.0, -exponent) + self.range.reference, row.shift);
        let factor = rescale_factor([row.offset, row.shift], [offset, shift], self.unit_log2);
        // Added to a huge score, the slack could round to twice its size.
        row.limit.set(moves.select(is_huge.select(largest, largest + self.slack), row.limit));
        row.offset.set(offset);
        row.shift.set(shift);
        row.total.set(row.total * factor);
        factor
    }

    /// Makes the references follow `scores`. `is_first` promises that a move is likely, which saves asking.
    pub fn track(&self, scores: &Accumulator, is_first: bool) -> Rescale {
        let largest: [F32; 2] = from_fn(|half| fold_in_two_chains(scores.row(half), F32::max));
        let moves = largest[0].gt(self.rows[0].limit) | largest[1].gt(self.rows[1].limit);
        let rescale =
            Rescale { needed: warp::any(moves | self.has_offsets | is_first), factors: from_fn(|_| F32::unset()) };
        when(rescale.needed, || {
            for ((row, largest), factor) in self.rows.iter().zip(largest).zip(rescale.factors) {
                factor.set(self.follow(row, Accumulator::across_row(largest, F32::max)));
            }
            self.note_offsets();
            if self.trusts.constant().is_none() {
                let has_no_reference = self.rows[0].limit.min(self.rows[1].limit).eq(f32::NEG_INFINITY);
                self.trusts.set(!(warp::any(has_no_reference) | self.has_offsets | self.is_wary));
            }
            when(self.has_offsets, || scores.update(|cell, score| score - self.rows[cell.half].offset));
        });
        rescale
    }

    /// Turns tracked scores into weights, in place.
    pub fn weigh(&self, scores: &Accumulator) {
        scores.update(|cell, score| self.weight(&self.rows[cell.half], score));
        self.count(row_sums(scores));
    }

    /// Rounds the weights of untracked `scores` into `weights`, trusting that no reference has to move. That saves a
    /// third of a step's instructions, and half without totals. Returns whether the warp was wrong: then nothing has
    /// been counted, and it must track and weigh these scores as usual.
    pub fn weigh_on_trust(&self, scores: &Accumulator, weights: &Fragments) -> Pred {
        let exact = Accumulator::new(scores.columns());
        exact.update(|cell, _| self.weight(&self.rows[cell.half], scores.at(cell)));
        weights.round_from(&exact, |_, weight| weight);
        // Every row that would move passes this, so whether it moves does not depend on its neighbours.
        let (limit, sums) = (self.range.top.floor().exp2(), row_sums(&exact));
        let is_too_large =
            if self.keeps_totals { !(sums[0].le(limit) & sums[1].le(limit)) } else { weights.exceed(limit) };
        let failed = warp::any(is_too_large);
        if self.is_wary.constant().is_none() {
            self.is_wary.set(failed);
        }
        self.count(sums.map(|sum| failed.select(0.0, sum)));
        failed
    }

    fn count(&self, sums: [F32; 2]) {
        if self.keeps_totals {
            self.rows.iter().zip(sums).for_each(|(row, sum)| row.total.set(row.total + sum));
        }
    }

    pub fn summarize(&self) -> [RowSummary; 2] {
        self.rows.map(|row| {
            let total = Accumulator::across_row(row.total, |a, b| a + b);
            // The logarithm is most exact near 1.
            let log_sum = (total * (-self.range.reference).exp2()).log2() - (row.shift - self.range.reference);
            RowSummary {
                inverse: inverse(total),
                offset: row.offset.now(),
                log_sum,
                lse: row.offset.mul_add(self.unit, log_sum * LN_2),
            }
        })
    }
}

/// Of a sum of weights; 0 for an empty row.
pub fn inverse(total: F32) -> F32 {
    total.eq(0.0).select(0.0, total.recip())
}

fn row_sums(weights: &Accumulator) -> [F32; 2] {
    from_fn(|half| weights.row(half).reduce(|sum, weight| sum + weight).unwrap_or(0.0.into()))
}

/// Two chains halve the wait for each result.
fn fold_in_two_chains(values: impl Iterator<Item = F32>, combine: fn(F32, F32) -> F32) -> F32 {
    let values: Vec<F32> = values.collect();
    let chain = |first: usize| values[first + 2..].iter().step_by(2).fold(values[first], |a, &b| combine(a, b));
    combine(chain(0), chain(1))
}

impl Rescale {
    pub fn unset() -> Self {
        Self { needed: Pred::unset(), factors: from_fn(|_| F32::unset()) }
    }

    pub fn set(&self, other: Self) {
        self.needed.set(other.needed);
        self.factors.iter().zip(other.factors).for_each(|(own, factor)| own.set(factor));
    }

    pub fn apply(&self, sums: &Accumulator) {
        when(self.needed, || sums.update(|cell, sum| sum * self.factors[cell.half]));
    }
}
