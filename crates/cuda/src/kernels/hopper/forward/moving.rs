//! The four warps that move data: one schedules and loads keys, one loads values, one loads queries, one stores outputs.

use undivided_ptx::hopper::{self, elected};
use undivided_ptx::{I32, branch, when};

use super::Block;
use crate::kernels::hopper::transfer::{self, Place};
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::schedule::{Schedule, Scheme};
use crate::kernels::parts::walk::Item;

impl Block<'_> {
    /// Only a dense schedule can be worked out while the previous launch still runs.
    fn schedules_early(&self) -> bool {
        self.config.features.batching == Batching::Dense && self.config.features.mask.is_none()
    }

    pub fn load_keys(&self) {
        let features = self.config.features;
        let scheme = Scheme { shares: features.has_equal_tiles(), ..Scheme::default() };
        let schedule = Schedule { parameters: &self.parameters.schedule, walk: self.walk, scheme };
        // The previous launch may still use the counter.
        when(schedule.draws_first() | !self.schedules_early(), hopper::await_previous_launch);
        let (item_turn, turn) = (I32::variable(0), I32::variable(0));
        schedule.each_item(|item| {
            // A tile that sees nothing takes one block beyond the keys: zeros, all hidden.
            let (steps, void) = (self.walk.count(&item), item.sequence.keys.length / self.config.keys + 1);
            let (low, high) = (steps.eq(0).select(void, item.low), steps.eq(0).select(void + 1, item.high));
            let item = Item { low, high, steps: steps.max(1), ..item };
            self.items.send(item_turn, &item);
            item_turn.set(item_turn + 1);
            hopper::await_previous_launch();
            self.walk.each_step(&item, |step| {
                let slot = self.keys.slot(turn);
                slot.await_empty();
                if features.mask.is_some() {
                    let note = step.column + step.partly_masked.select(1, 0);
                    when(elected(), || (self.notes + slot.index * 4).store(note));
                }
                transfer::load(&slot, &[self.k], self.place(&item, step.column));
                self.let_first_loads_lead(turn);
                turn.set(turn + 1);
            });
        });
        self.items.end(item_turn);
        schedule.close();
    }

    pub fn load_values(&self) {
        hopper::await_previous_launch();
        let turn = I32::variable(0);
        self.items.each(|item_turn, item| {
            let first_turn = turn.now();
            self.walk.each_step(item, |step| {
                let slot = self.values.slot(turn);
                self.let_first_loads_lead(turn);
                // All buffers must be back by the last step, since this item borrows them again.
                for group in (0..self.config.groups).filter(|_| self.config.borrows_values()) {
                    let is_needed = (turn - first_turn).eq((item.steps - 1).min(group));
                    when(is_needed, || self.rows.await_returned(item_turn, group));
                }
                slot.await_empty();
                transfer::load(&slot, &[self.v], self.place(item, step.column));
                turn.set(turn + 1);
            });
        });
    }

    fn place(&self, item: &Item, column: I32) -> Place {
        Place::new(self.config.features.batching, Side::Keys, &item.sequence, item.key_head, column)
    }

    /// All blocks start at once, and the first product needs only queries and one block of keys. Later loads would
    /// hold those up.
    fn let_first_loads_lead(&self, turn: I32) {
        when(turn.eq(0), || self.rows.slot(0.into(), 0).await_full());
    }

    pub fn load_queries(&self) {
        hopper::await_previous_launch();
        self.items.each(|turn, item| {
            self.rows.load(turn, item, &[self.q]);
            when(self.shares(item.resumes), || self.handover.relay(item));
        });
    }

    /// Brings the first tiles into L2 while the previous launch ends. L2 sees whatever that still writes.
    fn prefetch(&self) {
        let item = self.items.read_uniform(0.into());
        let place = self.place(&item, (item.high - 1) * self.config.keys);
        when(elected(), || {
            self.k.prefetch(place);
            self.rows.prefetch(&item, &[self.q]);
            self.v.prefetch(place);
        });
    }

    pub fn store_outputs(&self) {
        if self.schedules_early() {
            when(self.items.receive(0.into()), || self.prefetch());
        }
        hopper::await_previous_launch();
        hopper::admit_next_launch();
        let value_turn = I32::variable(0);
        self.items.each(|turn, item| {
            let hands_over = self.shares(item.hands_over);
            let dispatch = |group, store: &dyn Fn()| branch(hands_over, || self.handover.announce(item, group), store);
            if self.config.borrows_values() {
                value_turn.set(value_turn + item.steps);
                self.rows.store_from(|group| self.values.slot(value_turn + group), turn, item, &[self.out], dispatch);
            } else {
                self.rows.store(turn, item, &[self.out], dispatch);
            }
        });
    }
}
