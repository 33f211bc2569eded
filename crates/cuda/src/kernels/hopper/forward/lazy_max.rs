//! How a consumer updates its [`Softmax`]'s row maxima. Between two wgmmas each instruction shows.
//!
//! Wide heads find each block's maximum while the P·V of the block before runs. Narrow heads have no such time, so they
//! speculate: they guess that no maximum has to move, and check that on the rounded probabilities.

use std::array::from_fn;

use undivided_ptx::{Accumulator, F32, Fragments, I32, Pred, Register, schedule_barrier, warp, when};

use crate::kernels::parts::softmax::{self, LARGEST_EXPONENT, Rescale, Softmax};

/// A row is quiet if a block's probabilities are all below this.
const QUIET_PROB: f32 = 1.0 / 256.0;
/// Of the probability at a limit, what a guess may reach. The rest is for the limit's rough logarithm, and for two
/// roundings.
const SAFE_SHARE: f32 = 0.92;

pub struct LazyMax {
    /// How the last tracked block needs O to be rescaled.
    pub rescale: Rescale,
    /// The softmax's, for the next block. A kernel that may speculate has no registers to keep them.
    limits: [F32; 2],
    /// Whether no row of the warp has an offset or a negative maximum. Then scores can be compared as integers, of
    /// which one instruction takes the maximum of three.
    compares_integers: Pred,
    /// Whether the warp is to [speculate](Self::speculate) on the next block.
    pub speculates: Pred,
    is_quiet: [Pred; 2],
}

impl LazyMax {
    pub fn new(may_speculate: bool) -> Self {
        Self {
            rescale: Rescale::unset(),
            limits: from_fn(|_| F32::unset()),
            compares_integers: Pred::unset(),
            speculates: if may_speculate { Pred::unset() } else { false.into() },
            is_quiet: from_fn(|_| Pred::unset()),
        }
    }

    pub fn may_speculate(&self) -> bool {
        self.speculates.constant().is_none()
    }

    /// Gets ready for the next block, whose scores may still be in flight.
    pub fn prepare(&self, softmax: &Softmax) {
        if self.may_speculate() {
            // A wrong guess costs as much as ten right ones save.
            let is_calm = |half: usize| softmax.rows[half].is_flat() | self.is_quiet[half];
            self.speculates.set(!(warp::any(!(is_calm(0) & is_calm(1))) | softmax.has_offsets));
        } else {
            self.limits.iter().zip(softmax.limits()).for_each(|(own, limit)| own.set(limit));
        }
    }

    /// Updates the maxima from `scores`, after [`Self::prepare`].
    pub fn track(&self, softmax: &Softmax, scores: &Accumulator) {
        let Self { rescale, compares_integers, .. } = self;
        if self.may_speculate() {
            rescale.clear();
        }
        when(*compares_integers, || {
            let limits = if self.may_speculate() { softmax.limits() } else { self.limits };
            // Of negative scores this may pick any, but none of them is above a limit.
            let largest = from_fn(|half| F32::from_bits(softmax::fold(scores.row(half).map(F32::to_bits), I32::max)));
            compares_integers.set(!warp::any(softmax.is_huge(largest[0].max(largest[1]))));
            rescale.needed.set(warp::any(softmax::exceed(largest, limits)));
            when(rescale.needed & *compares_integers, || softmax.update_max_plainly([largest, limits], rescale));
        });
        when(!*compares_integers, || self.track_any(softmax, scores, true.into()));
    }

    /// The same for any scores, such as a tile's first. `has_sums` is whether O may need rescaling.
    pub fn track_any(&self, softmax: &Softmax, scores: &Accumulator, has_sums: Pred) {
        self.rescale.needed.set(has_sums);
        softmax.update_max(scores, [softmax::row_maxima(scores), softmax.limits()], &self.rescale);
        let lowest = softmax.rows[0].max.min(softmax.rows[1].max);
        self.compares_integers.set(!(warp::any(lowest.lt(0.0)) | softmax.has_offsets));
        self.is_quiet.iter().filter(|_| self.may_speculate()).for_each(|is_quiet| is_quiet.set(false));
    }

    /// Looks at a tracked block's `probs`. A row that has no maximum is not quiet: any score would be its first.
    pub fn note_probs(&self, softmax: &Softmax, probs: &Fragments) {
        let are_loud = probs.exceed([QUIET_PROB.into(); 2]);
        for ((is_quiet, is_loud), row) in self.is_quiet.iter().zip(are_loud).zip(softmax.rows) {
            is_quiet.set(!is_loud & row.max.gt(f32::NEG_INFINITY));
        }
    }

    /// Makes `probs` from untracked `scores`. Returns whether the warp has guessed wrong: then nothing has been summed,
    /// and it must track these scores as usual. Any row whose maximum would move makes the guess wrong, so guesses
    /// change no result.
    pub fn speculate(&self, softmax: &Softmax, scores: &Accumulator, probs: &Fragments) -> Pred {
        let safe_probs = softmax.rows.map(|row| {
            let of_flat = (row.known_sum * (SAFE_SHARE / 2.0)).min(SAFE_SHARE * LARGEST_EXPONENT.exp2());
            row.is_flat().select(of_flat, SAFE_SHARE)
        });
        let exact = Accumulator::new(scores.columns());
        exact.update(|cell, _| softmax.prob(cell.half, scores.at(cell)));
        probs.round_from(&exact, |_, prob| prob);
        let (sums, failed) = (softmax::row_sums(&exact), Pred::unset());
        let check = || {
            let [first, second] = probs.exceed(safe_probs);
            failed.set(warp::any(first | second));
            softmax.count(sums.map(|sum| failed.select(0.0, sum)));
        };
        // Interleaved with the row sums, the check makes ptxas spill.
        if softmax.keeps_sums {
            failed.set(false);
            schedule_barrier(check);
        } else {
            check();
        }
        self.rescale.clear();
        failed
    }
}
