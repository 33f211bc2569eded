//! The four warps that move data: one schedules and loads keys, one loads values, one loads queries, one stores outputs.

use undivided_ptx::hopper::{self, elect_one};
use undivided_ptx::{I32, branch, when};

use super::Block;
use crate::kernels::hopper::transfer::{self, Place};
use crate::kernels::parts::block_info::WorkTile;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::schedule::{Schedule, Scheme};

impl Block<'_> {
    /// Only a dense schedule can be worked out while the previous launch still runs.
    fn schedules_early(&self) -> bool {
        self.config.features.batching == Batching::Dense && self.config.features.mask.is_none()
    }

    pub fn load_keys(&self) {
        let features = self.config.features;
        let scheme = Scheme { shares: features.has_equal_tiles(), ..Scheme::default() };
        let schedule = Schedule { parameters: &self.parameters.schedule, block_info: self.block_info, scheme };
        // The previous launch may still use the counter.
        when(schedule.draws_first() | !self.schedules_early(), hopper::griddep_wait);
        let (work_iteration, iteration) = (I32::variable(0), I32::variable(0));
        schedule.each_work_tile(|work| {
            // A tile that sees nothing takes one block beyond the keys: zeros, all hidden.
            let (steps, void) = (self.block_info.count(&work), work.sequence.keys.length / self.config.keys + 1);
            let (low, high) = (steps.eq(0).select(void, work.low), steps.eq(0).select(void + 1, work.high));
            let work = WorkTile { low, high, steps: steps.max(1), ..work };
            self.work_queue.send(work_iteration, &work);
            work_iteration.set(work_iteration + 1);
            hopper::griddep_wait();
            self.block_info.each_step(&work, |step| {
                let stage = self.keys.stage(iteration);
                stage.wait_empty();
                if features.mask.is_some() {
                    let note = step.column + step.partly_masked.select(1, 0);
                    when(elect_one(), || (self.notes + stage.index * 4).store(note));
                }
                transfer::load(&stage, &[self.k], self.place(&work, step.column));
                self.let_first_loads_lead(iteration);
                iteration.set(iteration + 1);
            });
        });
        self.work_queue.end(work_iteration);
        schedule.close();
    }

    pub fn load_values(&self) {
        hopper::griddep_wait();
        let iteration = I32::variable(0);
        self.work_queue.each(|work_iteration, work| {
            let first_iteration = iteration.now();
            self.block_info.each_step(work, |step| {
                let stage = self.values.stage(iteration);
                self.let_first_loads_lead(iteration);
                // All buffers must be back by the last step, since this item borrows them again.
                for group in (0..self.config.groups).filter(|_| self.config.borrows_values()) {
                    let is_needed = (iteration - first_iteration).eq((work.steps - 1).min(group));
                    when(is_needed, || self.rows.await_returned(work_iteration, group));
                }
                stage.wait_empty();
                transfer::load(&stage, &[self.v], self.place(work, step.column));
                iteration.set(iteration + 1);
            });
        });
    }

    fn place(&self, work: &WorkTile, column: I32) -> Place {
        Place::new(self.config.features.batching, Side::Keys, &work.sequence, work.kv_head, column)
    }

    /// All blocks start at once, and the first product needs only queries and one block of keys. Later loads would
    /// hold those up.
    fn let_first_loads_lead(&self, iteration: I32) {
        when(iteration.eq(0), || self.rows.stage(0.into(), 0).wait_full());
    }

    pub fn load_queries(&self) {
        hopper::griddep_wait();
        self.work_queue.each(|iteration, work| {
            self.rows.load(iteration, work, &[self.q]);
            when(self.shares(work.resumes), || self.stream_k.relay(work));
        });
    }

    /// Brings the first tiles into L2 while the previous launch ends. L2 sees whatever that still writes.
    fn prefetch(&self) {
        let work = self.work_queue.read_uniform(0.into());
        let place = self.place(&work, (work.high - 1) * self.config.keys);
        when(elect_one(), || {
            self.k.prefetch(place);
            self.rows.prefetch(&work, &[self.q]);
            self.v.prefetch(place);
        });
    }

    pub fn store_outputs(&self) {
        if self.schedules_early() {
            when(self.work_queue.receive(0.into()), || self.prefetch());
        }
        hopper::griddep_wait();
        hopper::griddep_launch_dependents();
        let value_iteration = I32::variable(0);
        self.work_queue.each(|iteration, work| {
            let hands_over = self.shares(work.hands_over);
            let dispatch = |group, store: &dyn Fn()| branch(hands_over, || self.stream_k.announce(work, group), store);
            if self.config.borrows_values() {
                value_iteration.set(value_iteration + work.steps);
                self.rows.store_from(
                    |group| self.values.stage(value_iteration + group),
                    iteration,
                    work,
                    &[self.out],
                    dispatch,
                );
            } else {
                self.rows.store(iteration, work, &[self.out], dispatch);
            }
        });
    }
}
