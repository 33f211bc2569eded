//! The steps of a forward pass, for a warp that computes.
//!
//! In a step a group multiplies for the scores of one block and the weighted values of the block before, and then
//! takes the softmax while another group multiplies. Steps may run on from one tile into the next.

use undivided_ptx::{Accumulator, Fragments, Pred, Register, branch, repeat, repeat_while, when};

use crate::kernels::parts::softmax::{Rescale, Softmax};
use crate::kernels::parts::two_level::TwoLevel;

/// The registers that steps work on.
pub struct Running<'a> {
    pub softmax: &'a Softmax,
    pub scores: &'a Accumulator,
    pub weights: &'a Fragments,
    pub sums: &'a Accumulator,
    pub two_level: &'a TwoLevel,
}

/// A kernel says where its blocks come from, and gets the order of the work on them.
pub trait Steps {
    fn running(&self) -> Running<'_>;

    fn has_next_step(&self) -> Pred;

    /// Finds the next block's scores, and starts on the values of the block before.
    fn multiply(&self);

    /// Waits for the product that [`Self::multiply`] started.
    fn await_earlier_values(&self);

    /// Turns tracked scores into weights, in place.
    fn weigh(&self);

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
        let Running { softmax, scores, weights, sums, two_level } = self.running();
        two_level.step();
        self.multiply();
        let untracked = Pred::variable(false);
        let (trusts, rescale) = (softmax.trusts.now(), Rescale::unset());
        when(!trusts, || {
            rescale.set(softmax.track(scores, false));
            self.weigh();
        });
        // Each warp decides alone whether it trusts, but all of a group must wait at one instruction.
        self.await_earlier_values();
        let on_trust = || untracked.set(softmax.weigh_on_trust(scores, weights));
        branch(trusts, on_trust, || {
            weights.round_from(scores, |_, weight| weight);
            rescale.apply(sums);
        });
        untracked
    }

    /// Moves the references to untracked scores, and weighs those.
    fn settle(&self) {
        let Running { softmax, scores, weights, sums, .. } = self.running();
        let has_sums = softmax.has_reference();
        let rescale = softmax.track(scores, true);
        when(has_sums, || rescale.apply(sums));
        self.weigh();
        weights.round_from(scores, |_, weight| weight);
    }
}
