//! What a row's results need to know of the whole row, and how threads merge what each has seen.

use std::f32::consts::LOG2_E;

use undivided_ptx::hopper::cluster;
use undivided_ptx::{F32, I32, Pointer, SharedMemory, SharedPointer, grid, warp, when};

use super::span::Span;
use super::{Access, Config, SUMMARY_BYTES, in_pairs};

/// The argument is a difference that is already taken: scaling both its sides first would lose it at huge values.
pub fn exp(x: F32) -> F32 {
    (x * LOG2_E).exp2()
}

#[derive(Clone, Copy)]
pub struct Summary {
    pub total: F32,
    /// What a softmax's exponents are counted from. It is never −∞, so that elements that all are have a total of 0.
    pub largest: F32,
}

impl Summary {
    /// Of no elements.
    pub fn none() -> Self {
        Self { total: 0.0.into(), largest: f32::MIN.into() }
    }

    pub fn variable() -> Self {
        let Self { total, largest } = Self::none();
        Self { total: F32::variable(total), largest: F32::variable(largest) }
    }

    /// Makes this variable stand for `other`'s elements too.
    pub fn absorb(self, other: Self, config: &Config) {
        let both = Self::merged(&[self, other], 1, config);
        self.total.set(both.total);
        self.largest.set(both.largest);
    }

    pub fn load(place: Pointer) -> Self {
        let [total, largest] = place.load_vector();
        Self { total, largest }
    }

    fn load_shared(place: SharedPointer) -> Self {
        let [total, largest] = place.load_vector();
        Self { total, largest }
    }

    pub fn store(self, place: Pointer) {
        place.store_vector(&[self.total, self.largest]);
    }

    /// Of the `parts` of each of `lanes` adjacent lanes.
    fn merged(parts: &[Self], lanes: usize, config: &Config) -> Self {
        let over_all = |of: &dyn Fn(&Self) -> F32, combine: fn(F32, F32) -> F32| {
            warp::reduce(in_pairs(parts.iter().map(of).collect(), combine), lanes, combine)
        };
        if !config.operation.is_softmax() {
            return Self { total: over_all(&|part| part.total, |a, b| a + b), ..Self::none() };
        }
        let largest = over_all(&|part| part.largest, F32::max);
        Self { total: over_all(&|part| part.total * exp(part.largest - largest), |a, b| a + b), largest }
    }

    /// Of all threads that share the span, or in a cluster the row. They get the same bits.
    pub fn shared_by_span(self, config: &Config, span: &Span, shared: &mut SharedMemory) -> Self {
        if config.threads == 1 {
            return self;
        }
        if config.access == Access::Across {
            return self.shared_across(config, span, shared);
        }
        let lanes = config.threads.min(warp::LANES);
        let of_warp = Self::merged(&[self], lanes, config);
        let (warps, values) = (config.threads / lanes, [of_warp.total, of_warp.largest]);
        let entries = warps * config.cluster;
        if entries == 1 {
            return of_warp;
        }
        let table = shared.take("summaries", entries * config.rows * SUMMARY_BYTES, SUMMARY_BYTES);
        let entry = |number: I32| table + (number * config.rows + span.local) * SUMMARY_BYTES;
        let (warp, lane) = span.slot.div_rem(lanes);
        if config.cluster == 1 {
            when(lane.eq(0), || entry(warp).store_vector(&values));
            grid::sync_block();
        } else {
            cluster::wait();
            when(lane.lt(config.cluster), || entry(span.part * warps + warp).in_block(lane).store(&values));
            cluster::sync();
        }
        let readers = entries.min(lanes);
        let read = |first: usize| Self::load_shared(entry(lane % readers + first));
        Self::merged(&(0..entries).step_by(readers).map(read).collect::<Vec<_>>(), readers, config)
    }

    /// A span's threads are in different warps, so the summaries are dealt out anew, with a span's in adjacent lanes.
    fn shared_across(self, config: &Config, span: &Span, shared: &mut SharedMemory) -> Self {
        // The extra entry holds a span's result, and spreads the spans over the banks.
        let (threads, entries) = (config.threads, config.threads + 1);
        let table = shared.take("summaries", config.rows * entries * SUMMARY_BYTES, SUMMARY_BYTES);
        let entry = |local: I32, slot: I32| table + (local * entries + slot) * SUMMARY_BYTES;
        entry(span.local, span.slot).store_vector(&[self.total, self.largest]);
        grid::sync_block();
        let (local, slot) = grid::thread().div_rem(threads);
        let whole = Self::merged(&[Self::load_shared(entry(local, slot))], threads, config);
        when(slot.eq(0), || entry(local, threads.into()).store_vector(&[whole.total, whole.largest]));
        grid::sync_block();
        Self::load_shared(entry(span.local, threads.into()))
    }
}
