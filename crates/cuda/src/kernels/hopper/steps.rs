//! The steps of a forward pass, for a warp that computes.
//!
//! In a step a group multiplies for the scores of one block and the weighted values of the block before, and then
//! takes the softmax while another group multiplies. Steps may run on from one tile into the next.

use undivided_ptx::{Accumulator, Fragments, Pred, Register, branch, repeat, repeat_while, when};

use super::row_sum::RowSum;
use super::tracker::Tracker;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::two_level::TwoLevel;

/// The registers that steps work on.
pub struct Running<'a> {
    pub softmax: &'a Softmax,
    pub tracker: &'a Tracker,
    pub scores: &'a Accumulator,
    pub weights: &'a Fragments,
    pub sums: &'a Accumulator,
    pub two_level: &'a TwoLevel,
    pub row_sum: Option<RowSum>,
}

impl Running<'_> {
    /// Call it just before each product of the weights with their values. In a step, all of it then hides under the
    /// product for the next scores.
    pub fn prepare_sums(&self) {
        let Self { softmax, tracker, weights, sums, two_level, row_sum, .. } = *self;
        tracker.rescale.apply(sums);
        if let Some(row_sum) = row_sum {
            row_sum.count(sums, weights);
            softmax.note_sums(row_sum.totals(sums));
        }
        tracker.prepare(softmax);
        two_level.step();
    }
}

/// A kernel says where its blocks come from, and gets the order of the work on them.
pub trait Steps {
    fn running(&self) -> Running<'_>;

    fn has_next_step(&self) -> Pred;

    /// Finds the next block's scores, and starts on the values of the block before.
    fn wgmma(&self);

    /// Waits for the product that [`Self::wgmma`] started.
    fn await_earlier_values(&self);

    /// Turns tracked scores into weights, in place.
    fn weigh(&self, scores: &Accumulator);

    /// If there is a tile to run on into, sets `runs_on`, and takes this tile's last step and that one's first as one.
    fn run_on(&self, runs_on: Pred);

    /// From a tile's first scores up to the weights of a last step, whose values are left to multiply.
    fn steps(&self, may_run_on: bool) {
        // Whether there are scores that are yet to be tracked: a tile's first, or those that a step left.
        let untracked = Pred::unset();
        repeat(|| {
            self.settle();
            untracked.set(false);
            repeat_while(|| self.has_next_step() & !untracked, || untracked.set(self.step()));
            when(!untracked & may_run_on, || self.run_on(untracked));
            untracked
        });
    }

    /// Returns whether it has left its scores untracked.
    fn step(&self) -> Pred {
        let Running { softmax, tracker, scores, weights, .. } = self.running();
        self.wgmma();
        when(!tracker.speculates, || tracker.track(softmax, scores));
        if !tracker.may_speculate() {
            // The assembler keeps the multiply-adds before the wait, and rounds between the exponentials after it.
            self.weigh(scores);
            self.await_earlier_values();
            weights.round_from(scores, |_, weight| weight);
            return false.into();
        }
        // Each warp decides alone whether it speculates, but all of a group must wait at one instruction.
        self.await_earlier_values();
        let untracked = Pred::variable(false);
        let guess = || untracked.set(tracker.speculate(softmax, scores, weights));
        branch(tracker.speculates, guess, || {
            self.weigh_and_round();
            tracker.note_weights(softmax, weights);
        });
        untracked
    }

    /// Moves the references to untracked scores, and weighs those.
    fn settle(&self) {
        let Running { softmax, tracker, scores, .. } = self.running();
        tracker.track_any(softmax, scores, softmax.has_reference());
        self.weigh_and_round();
    }

    /// It works on a copy, or the assembler would keep all weights in f32 for a wrong guess that cannot follow.
    fn weigh_and_round(&self) {
        let Running { scores, weights, .. } = self.running();
        let copy = Accumulator::new(scores.columns());
        copy.update(|cell, _| scores.at(cell));
        self.weigh(&copy);
        weights.round_from(&copy, |_, weight| weight);
    }
}
