//! The warps that compute. Each warpgroup owns 64 queries, and takes [`Steps`] through their keys.

use undivided_ptx::hopper::{self, Left, Slot, await_products, multiply, multiply_add, start_products};
use undivided_ptx::{Accumulator, Cell, F32, Fragments, I32, Pred, Register, branch, repeat_while, warp, when};

use super::{Block, Config, Parameters};
use crate::kernels::hopper::ones::Ones;
use crate::kernels::hopper::pipeline::{Gates, Worker};
use crate::kernels::hopper::steps::{Running, Steps};
use crate::kernels::hopper::tracker::Tracker;
use crate::kernels::parts::geometry::{Patch, Side};
use crate::kernels::parts::masking::{self, ClearColumns};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::{self, Softmax};
use crate::kernels::parts::two_level::TwoLevel;
use crate::kernels::parts::walk::Item;
use crate::kernels::parts::weights;

/// The registers of a computing warp.
pub struct Computation<'a> {
    block: &'a Block<'a>,
    worker: Worker,
    /// The turn of the item, and of the block of keys, whose scores were started last.
    item_turn: I32,
    key_turn: I32,
    /// That block's first column, and the steps that its item has after it.
    column: I32,
    remaining: I32,
    clear: ClearColumns,
    queries: Option<Fragments>,
    scores: Accumulator,
    weights: Fragments,
    softmax: Softmax,
    /// The weighted values, and after them the tally's columns.
    sums: Accumulator,
    tracker: Tracker,
    two_level: TwoLevel,
    gates: Gates,
}

impl<'a> Computation<'a> {
    pub fn new(block: &'a Block<'a>, worker: Worker) -> Self {
        let Config { element, dim, keys, queries_in_registers, tally, summarizes, features, .. } = block.config;
        let scoring = &block.parameters.problem.scoring;
        let softmax = if tally.is_some() { Softmax::given_sums(scoring, summarizes) } else { Softmax::new(scoring) };
        let sums = Accumulator::new(block.config.sum_columns());
        Self {
            block,
            worker,
            item_turn: I32::variable(0),
            key_turn: I32::variable(-1),
            column: I32::unset(),
            remaining: I32::unset(),
            clear: ClearColumns::unset(),
            queries: queries_in_registers.then(|| Fragments::new(element, dim)),
            scores: Accumulator::new(keys),
            weights: Fragments::new(element, keys),
            two_level: TwoLevel::new(features.flush_interval, keys, [(&sums, Some(&softmax))]),
            softmax,
            sums,
            tracker: Tracker::new(block.config.speculates),
            gates: Gates::new(block.config.groups, worker),
        }
    }

    pub fn run(&self) {
        let (items, item_turn) = (&self.block.items, self.item_turn);
        hopper::await_previous_launch();
        repeat_while(
            || items.receive(item_turn),
            || {
                self.first_step();
                self.steps(self.block.config.query_stages > 1);
                self.last_step();
                item_turn.set(item_turn + 1);
            },
        );
        self.gates.close();
    }

    fn first_step(&self) {
        self.open_rows();
        self.take_queries();
        self.start_scores(self.next_keys());
        self.finish_scores(0);
    }

    fn last_step(&self) {
        self.start_values(self.key_turn);
        self.await_values(self.key_turn);
        self.close_rows(self.item_turn);
    }

    fn item(&self) -> Item {
        self.block.items.read(self.item_turn)
    }

    fn patch(&self, item: &Item) -> Patch {
        Patch::new(Side::Queries, item.sequence, item.head, [item.row + self.worker.row(), self.column])
    }

    fn take_queries(&self) {
        let Block { config, parameters, rows, q, .. } = self.block;
        let item = self.item();
        self.remaining.set(warp::uniform(item.steps));
        self.column.set(warp::uniform(item.high) * config.keys);
        let band = parameters.problem.geometry.band(config.features.bounds, Side::Queries, &item.sequence);
        self.clear.set(&band, item.row + self.worker.row());
        let slot = rows.slot(self.item_turn, self.worker.group);
        slot.await_full();
        if let Some(queries) = &self.queries {
            self.worker.rows_of(q.tile(&slot)).load_into(queries);
            warp::sync();
        }
    }

    fn next_keys(&self) -> Slot {
        self.key_turn.set(self.key_turn + 1);
        self.remaining.set(self.remaining - 1);
        self.column.set(self.column - self.block.config.keys);
        let slot = self.block.keys.slot(self.key_turn);
        slot.await_full();
        slot
    }

    fn start_scores(&self, keys: Slot) {
        let Block { rows, q, k, .. } = self.block;
        let in_shared_memory = || q.tile(&rows.slot(self.item_turn, self.worker.group)).into();
        let queries = self.queries.as_ref().map_or_else(in_shared_memory, Left::from);
        start_products(|| multiply(&self.scores, queries, k.tile(&keys).transposed()));
    }

    fn start_values(&self, turn: I32) {
        let slot = self.block.values.slot(turn);
        slot.await_full();
        self.running().prepare_sums();
        let values = self.block.v.tile(&slot);
        start_products(|| match self.block.config.has_ones() {
            true => Ones::multiply_add(&self.sums, &self.weights, values),
            false => multiply_add(&self.sums.part(0, values.shape.columns), &self.weights, values),
        });
    }

    fn await_values(&self, turn: I32) {
        await_products(0);
        self.block.values.slot(turn).release();
    }

    /// Waits for the products q·k, and turns them into scores.
    fn finish_scores(&self, later_products: usize) {
        let (problem, Config { features, keys, .. }) = (&self.block.parameters.problem, self.block.config);
        let slot = self.block.keys.slot(self.key_turn);
        let partly_masked = features.mask.map_or(false.into(), |_| {
            let note = warp::uniform((self.block.notes + slot.index * 4).load());
            self.column.set(note & !1);
            warp::sync();
            (note & 1).ne(0)
        });
        let patch = || self.patch(&self.item());
        let scoring = Scoring::new(problem, features, &patch(), &self.scores);
        await_products(later_products);
        slot.release();
        let frees_queries = self.remaining.eq(0) & self.block.config.borrows_values();
        when(frees_queries, || self.block.rows.slot(self.item_turn, self.worker.group).release());
        scoring.apply(&self.scores);
        let on_edge = self.clear.miss(features, self.column, keys);
        masking::hide(problem, features, &self.scores, [on_edge, partly_masked], patch);
    }

    /// All that a row needs to go on in another block.
    fn state(&self) -> Vec<F32> {
        [&self.softmax.state(), self.sums.registers()].concat()
    }

    fn open_rows(&self) {
        let (Block { config, parameters, handover, .. }, item) = (self.block, self.item());
        weights::open_rows(&parameters.problem, config.features, &self.softmax, &item);
        let first = |cell: Cell| match config.tally {
            Some(tally) if cell.column >= config.value_dim => tally.share(self.softmax.first_total(cell.half)),
            _ => 0.0.into(),
        };
        let resume = || {
            handover.restore(&item, self.worker, &self.state());
            self.softmax.note_offsets();
        };
        self.sums.update(|cell, _| first(cell));
        self.two_level.start_tile();
        when(self.block.shares(item.resumes), resume);
    }

    fn close_rows(&self, turn: I32) {
        let Block { items, rows, handover, .. } = self.block;
        self.two_level.finish_tile();
        let item = items.read(turn);
        let save = || {
            handover.save(&item, self.worker, &self.state());
            rows.leave(turn, self.worker);
        };
        branch(self.block.shares(item.hands_over), save, || self.write_rows(turn, &item));
        items.release(turn);
    }

    fn write_rows(&self, turn: I32, item: &Item) {
        let (Block { config, rows, out, .. }, Parameters { problem, lse, statistics, .. }) =
            (self.block, self.block.parameters);
        let summaries = self.softmax.summarize();
        let factors = match config.tally {
            Some(tally) => tally.totals(&self.sums).map(softmax::inverse),
            None => weights::factors(problem, config.features, &summaries),
        };
        let slot = if config.borrows_values() {
            let slot = self.block.values.slot(self.key_turn + 1 + self.worker.group);
            slot.await_empty();
            slot
        } else {
            rows.slot(turn, self.worker.group)
        };
        self.worker.stage(out.tile(&slot), &self.sums.part(0, config.value_dim), factors);
        rows.finish(turn, self.worker);
        if config.summarizes {
            weights::write_rows(problem, [*lse, *statistics], &summaries, || self.patch(item));
        }
    }
}

impl Steps for Computation<'_> {
    fn running(&self) -> Running<'_> {
        let Self { softmax, scores, weights, sums, tracker, two_level, .. } = self;
        Running { softmax, scores, weights, sums, tracker, two_level, tally: self.block.config.tally }
    }

    fn has_next_step(&self) -> Pred {
        self.remaining.gt(0)
    }

    fn multiply(&self) {
        let keys = self.next_keys();
        self.gates.in_turn(|| {
            self.start_scores(keys);
            self.start_values(self.key_turn - 1);
        });
        self.finish_scores(1);
    }

    fn await_earlier_values(&self) {
        self.await_values(self.key_turn - 1);
    }

    fn weigh(&self, scores: &Accumulator) {
        let (problem, features) = (&self.block.parameters.problem, self.block.config.features);
        weights::weigh(problem, features, &self.softmax, scores, || self.patch(&self.item()));
    }

    fn run_on(&self, runs_on: Pred) {
        runs_on.set(self.block.items.receive(self.item_turn + 1));
        when(runs_on, || {
            self.item_turn.set(self.item_turn + 1);
            self.take_queries();
            self.multiply();
            self.await_earlier_values();
            self.close_rows(self.item_turn - 1);
            self.open_rows();
        });
    }
}
