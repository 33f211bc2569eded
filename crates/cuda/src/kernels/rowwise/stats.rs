//! A row's maximum and sum, and their merging across lanes, warps and the thread blocks of a cluster.

use std::f32::consts::LOG2_E;

use undivided_ptx::hopper::cluster;
use undivided_ptx::{F32, I32, Pointer, SharedMemory, SharedPointer, grid, warp, when};

use super::span::Span;
use super::{Access, Config, STATS_BYTES, pairwise};

/// Subtract the maximum before this: folding it into an FMA with log₂e would lose the difference at huge values.
pub fn exp(x: F32) -> F32 {
    (x * LOG2_E).exp2()
}

#[derive(Clone, Copy)]
pub struct Stats {
    pub sum: F32,
    /// The maximum that a softmax's sum is relative to. Never −∞, so that a run of −∞ has a sum of 0 and not NaN.
    pub max: F32,
}

impl Stats {
    /// Of no elements.
    pub fn none() -> Self {
        Self { sum: 0.0.into(), max: f32::MIN.into() }
    }

    pub fn variable() -> Self {
        let Self { sum, max } = Self::none();
        Self { sum: F32::variable(sum), max: F32::variable(max) }
    }

    /// Merges `other` into these variables.
    pub fn merge(self, other: Self, config: &Config) {
        let both = Self::merged(&[self, other], 1, config);
        self.sum.set(both.sum);
        self.max.set(both.max);
    }

    pub fn load(place: Pointer) -> Self {
        let [sum, max] = place.load_vector();
        Self { sum, max }
    }

    fn load_shared(place: SharedPointer) -> Self {
        let [sum, max] = place.load_vector();
        Self { sum, max }
    }

    pub fn store(self, place: Pointer) {
        place.store_vector(&[self.sum, self.max]);
    }

    /// Merges the `parts` of `lanes` adjacent lanes.
    fn merged(parts: &[Self], lanes: usize, config: &Config) -> Self {
        let over_all = |of: &dyn Fn(&Self) -> F32, combine: fn(F32, F32) -> F32| {
            warp::reduce(pairwise(parts.iter().map(of).collect(), combine), lanes, combine)
        };
        if !config.operation.is_softmax() {
            return Self { sum: over_all(&|part| part.sum, |a, b| a + b), ..Self::none() };
        }
        let max = over_all(&|part| part.max, F32::max);
        Self { sum: over_all(&|part| part.sum * exp(part.max - max), |a, b| a + b), max }
    }

    /// Merges over all threads of the span, or in a cluster of the row. All get the same bits.
    pub fn all_reduce(self, config: &Config, span: &Span, shared: &mut SharedMemory) -> Self {
        if config.threads == 1 {
            return self;
        }
        if config.access == Access::Transposed {
            return self.all_reduce_transposed(config, span, shared);
        }
        let lanes = config.threads.min(warp::LANES);
        let of_warp = Self::merged(&[self], lanes, config);
        let (warps, values) = (config.threads / lanes, [of_warp.sum, of_warp.max]);
        let entries = warps * config.cluster;
        if entries == 1 {
            return of_warp;
        }
        let table = shared.take("stats", entries * config.rows * STATS_BYTES, STATS_BYTES);
        let entry = |number: I32| table + (number * config.rows + span.local) * STATS_BYTES;
        let (warp, lane) = span.thread.div_rem(lanes);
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

    /// Here a span's threads are in different warps, so the stats are transposed through shared memory into adjacent
    /// lanes.
    fn all_reduce_transposed(self, config: &Config, span: &Span, shared: &mut SharedMemory) -> Self {
        // The extra entry holds a span's result, and avoids bank conflicts.
        let (threads, entries) = (config.threads, config.threads + 1);
        let table = shared.take("stats", config.rows * entries * STATS_BYTES, STATS_BYTES);
        let entry = |local: I32, thread: I32| table + (local * entries + thread) * STATS_BYTES;
        entry(span.local, span.thread).store_vector(&[self.sum, self.max]);
        grid::sync_block();
        let (local, thread) = grid::thread().div_rem(threads);
        let whole = Self::merged(&[Self::load_shared(entry(local, thread))], threads, config);
        when(thread.eq(0), || entry(local, threads.into()).store_vector(&[whole.sum, whole.max]));
        grid::sync_block();
        Self::load_shared(entry(span.local, threads.into()))
    }
}
