//! Two-level accumulation, for very long sums.
//!
//! Tensor cores truncate when they add to an accumulator, so a sum of terms of one sign sinks by about 0.6% over a
//! million of them. Here the accumulators are flushed at intervals into outer sums, by ordinary rounded additions. Those
//! lie in local memory, since no kernel has the registers for a second accumulator.

use undivided_ptx::{Accumulator, I32, LocalArray, Register, when};

use super::softmax::{RowMaxes, Softmax};

/// Without an interval it emits nothing.
pub struct TwoLevel {
    /// The steps since the tile began, and those from one flush to the next.
    steps: Option<(I32, usize)>,
    outer: Vec<Outer>,
}

struct Outer {
    inner: Accumulator,
    sums: LocalArray,
    /// Where a softmax rescales the sums: its maxima now, and as they were at the last flush.
    row_maxes: Option<(RowMaxes, LocalArray)>,
}

impl TwoLevel {
    /// It flushes after `flush_interval` terms, of which a step adds `step_terms`.
    pub fn new<'a>(
        flush_interval: Option<usize>,
        step_terms: usize,
        accumulators: impl IntoIterator<Item = (&'a Accumulator, Option<&'a Softmax>)>,
    ) -> Self {
        let Some(terms) = flush_interval else { return Self { steps: None, outer: Vec::new() } };
        let outer = |(inner, softmax): (&Accumulator, Option<&Softmax>)| Outer {
            inner: inner.clone(),
            sums: LocalArray::new(inner.registers().len()),
            row_maxes: softmax.map(|softmax| (softmax.row_maxes(), LocalArray::new(RowMaxes::WORDS))),
        };
        let steps = Some((I32::unset(), terms.div_ceil(step_terms).next_power_of_two()));
        Self { steps, outer: accumulators.into_iter().map(outer).collect() }
    }

    pub fn start_tile(&self) {
        self.start_at(0.into());
    }

    /// For a tile whose first step is `step`, if flushes must fall on the same steps wherever a tile starts.
    pub fn start_at(&self, step: I32) {
        self.steps.inspect(|&(steps, interval)| steps.set(step % interval));
    }

    /// Counts a step, and flushes if it is time. No wgmma may be in flight on the accumulators.
    pub fn step(&self) {
        self.step_after(|| {});
    }

    /// The same, with a `wait` for wgmmas in flight that runs only before a flush.
    pub fn step_after(&self, wait: impl FnOnce()) {
        let Some((steps, interval)) = self.steps else { return };
        steps.set(steps + 1);
        when((steps % interval).eq(0), || {
            wait();
            when(steps.gt(interval), || self.outer.iter().for_each(Outer::add_to_inner));
            self.outer.iter().for_each(Outer::take_from_inner);
        });
    }

    /// Leaves the whole sums in the accumulators.
    pub fn finish_tile(&self) {
        let Some((steps, interval)) = self.steps else { return };
        when(steps.ge(interval), || self.outer.iter().for_each(Outer::add_to_inner));
    }
}

impl Outer {
    fn add_to_inner(&self) {
        let factors = self.row_maxes.as_ref().map(|(now, then)| now.factors_since(&then.load()));
        let sums = self.sums.load();
        self.inner.update(|cell, inner| match factors {
            Some(factors) => sums[cell.index()].mul_add(factors[cell.half], inner),
            None => sums[cell.index()] + inner,
        });
    }

    fn take_from_inner(&self) {
        self.row_maxes.iter().for_each(|(now, then)| then.store(&now.words()));
        self.sums.store(self.inner.registers());
        self.inner.clear();
    }
}
