//! Attention forward.
//!
//! Four warps move data: one schedules and loads keys, one loads values, one loads queries, one stores outputs.
//! Each computing warpgroup owns 64 queries. In a step it starts the scores of one block and the weighted values of
//! the block before, and takes the softmax of the first while the second runs. With two query buffers, steps run on
//! from one tile into the next.

use undivided_ptx::hopper::{
    self, GROUP_ROWS, GROUP_WARPS, Left, Ring, Slot, await_products, elected, multiply, multiply_add, start_products,
};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, F32, Float, Fragments, I32, Pred, Register, SharedMemory, SharedPointer, Target, TileShape, branch,
    parameters, repeat, repeat_while, warp, when,
};

use super::handover::Handover;
pub use super::handover::HandoverArguments;
use super::items::Items;
use super::pipeline::{self, BOOKKEEPING_BYTES, Gates, RowBuffers, Worker};
use super::transfer::{self, MapArguments, Place, Transfer};
use crate::kernels::parts::geometry::{Batching, Patch, Side};
use crate::kernels::parts::masking::ClearColumns;
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::{Rescale, Softmax};
use crate::kernels::parts::walk::{Item, Step, Tiling, Walk};
use crate::kernels::parts::{Features, ProblemArguments, weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16. The columns beyond load as zero.
    pub dim: usize,
    pub value_dim: usize,
    /// Computing warpgroups.
    pub groups: usize,
    /// What each moving thread keeps; the computing ones get the rest.
    pub mover_registers: usize,
    /// In a block.
    pub keys: usize,
    /// Buffers for keys, and as many for values.
    pub key_stages: usize,
    pub query_stages: usize,
    pub queries_in_registers: bool,
    pub features: Features,
}

parameters! {
    pub struct Arguments => Parameters {
        q: MapArguments,
        k: MapArguments,
        v: MapArguments,
        out: MapArguments,
        problem: ProblemArguments,
        schedule: ScheduleArguments,
        handover: HandoverArguments,
        /// Either may be null.
        lse: Address,
        statistics: Address,
    }
}

/// Of [`Softmax::state`].
const STATE_REGISTERS: usize = 8;

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: Side::Queries, rows: self.groups * GROUP_ROWS, columns: self.keys }
    }

    fn shape(&self, rows: usize, columns: usize) -> TileShape {
        TileShape { element: self.element, rows, columns }
    }

    /// Of one buffer for a group's queries and output, for keys, and for values.
    fn buffer_bytes(&self) -> [usize; 3] {
        let widest = self.dim.max(self.value_dim);
        [(GROUP_ROWS, widest), (self.keys, self.dim), (self.keys, self.value_dim)]
            .map(|(rows, columns)| self.shape(rows, columns).bytes())
    }

    pub fn shared_bytes(&self) -> usize {
        let [rows, keys, values] = self.buffer_bytes();
        self.groups * self.query_stages * rows + self.key_stages * (keys + values) + BOOKKEEPING_BYTES
    }

    /// That a thread hands over with a shared tile.
    pub fn handover_registers(&self) -> usize {
        STATE_REGISTERS + self.value_dim / 2
    }

    pub fn build(&self) -> Kernel {
        undivided_ptx::build::<Arguments>(
            "attention_forward",
            Target::Hopper,
            pipeline::threads(self.groups),
            |parameters, shared| {
                let block = Block::new(*self, parameters, shared);
                let [inputs, results] = block.rows.rings();
                pipeline::specialize(
                    [self.groups, self.mover_registers],
                    &[block.items.ring, inputs, block.keys, block.values, results],
                    &[parameters.k, parameters.q, parameters.v, parameters.out],
                    [&|| block.load_keys(), &|| block.load_values(), &|| block.load_queries(), &|| {
                        block.store_outputs()
                    }],
                    |worker| Computation::new(&block, worker).run(),
                );
            },
        )
    }
}

/// What all warps of a block share.
struct Block<'a> {
    config: Config,
    parameters: &'a Parameters,
    walk: Walk<'a>,
    items: Items<'a>,
    rows: RowBuffers<'a>,
    keys: Ring,
    values: Ring,
    /// With a mask, a word for each buffer of keys: its first column, plus 1 if it is partly masked.
    notes: SharedPointer,
    handover: Handover<'a>,
    q: Transfer,
    k: Transfer,
    v: Transfer,
    out: Transfer,
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { groups, key_stages, query_stages, dim, value_dim, keys, features, .. } = config;
        let walk = Walk { problem: &parameters.problem, features, tiling: config.tiling() };
        let [row_bytes, key_bytes, value_bytes] = config.buffer_bytes();
        let row_buffers = shared.take("queries", groups * query_stages * row_bytes, TileShape::ALIGNMENT);
        let key_buffers = shared.take("keys", key_stages * key_bytes, TileShape::ALIGNMENT);
        let value_buffers = shared.take("values", key_stages * value_bytes, TileShape::ALIGNMENT);
        let workers = groups * GROUP_WARPS;
        let transfer = |tensor, rows, columns| Transfer { tensor, shape: config.shape(rows, columns), offset: 0 };
        Self {
            config,
            parameters,
            walk,
            items: Items::new(shared, walk, workers + GROUP_WARPS - 1),
            rows: RowBuffers::new(shared, walk, row_buffers, row_bytes, query_stages),
            keys: Ring::new(shared, key_buffers, key_bytes, key_stages, [1, workers]),
            values: Ring::new(shared, value_buffers, value_bytes, key_stages, [1, workers]),
            notes: shared.take("notes", 4 * key_stages, 4),
            handover: Handover { parameters: &parameters.handover, groups, registers: config.handover_registers() },
            q: transfer(parameters.q, GROUP_ROWS, dim),
            k: transfer(parameters.k, keys, dim),
            v: transfer(parameters.v, keys, value_dim),
            out: transfer(parameters.out, GROUP_ROWS, value_dim),
        }
    }

    /// Whether one of an item's handover fields is set.
    fn shares(&self, field: I32) -> Pred {
        if self.config.features.has_equal_tiles() { warp::uniform(field).ne(0) } else { false.into() }
    }

    /// Only a dense schedule can be worked out while the previous launch still runs.
    fn schedules_early(&self) -> bool {
        self.config.features.batching == Batching::Dense && self.config.features.mask.is_none()
    }

    fn load_keys(&self) {
        let features = self.config.features;
        if !self.schedules_early() {
            hopper::await_previous_launch();
        }
        let scheme = Scheme { shares: features.has_equal_tiles(), ..Scheme::default() };
        let schedule = Schedule { parameters: &self.parameters.schedule, walk: self.walk, scheme };
        let (item_turn, turn) = (I32::variable(0), I32::variable(0));
        schedule.each_item(|item| {
            // A tile that sees nothing takes one block beyond the keys: zeros, all hidden.
            let (steps, void) = (self.walk.count(&item), item.sequence.keys.length / self.config.keys + 1);
            let (low, high) = (steps.eq(0).select(void, item.low), steps.eq(0).select(void + 1, item.high));
            let item = Item { low, high, steps: steps.max(1), ..item };
            self.items.send(item_turn, &item);
            item_turn.set(item_turn + 1);
            hopper::await_previous_launch();
            self.stream(&item, self.keys, self.k, turn, |slot, step| {
                if features.mask.is_some() {
                    let note = step.column + step.partly_masked.select(1, 0);
                    when(elected(), || (self.notes + slot.index * 4).store(note));
                }
            });
        });
        self.items.end(item_turn);
        schedule.close();
    }

    fn load_values(&self) {
        hopper::await_previous_launch();
        let turn = I32::variable(0);
        self.items.each(|_, item| self.stream(item, self.values, self.v, turn, |_, _| {}));
    }

    fn stream(&self, item: &Item, ring: Ring, transfer: Transfer, turn: I32, describe: impl FnOnce(&Slot, Step)) {
        self.walk.each_step(item, |step| {
            let place =
                Place::new(self.config.features.batching, Side::Keys, &item.sequence, item.key_head, step.column);
            let slot = ring.slot(turn);
            slot.await_empty();
            describe(&slot, step);
            transfer::load(&slot, &[transfer], place);
            turn.set(turn + 1);
        });
    }

    fn load_queries(&self) {
        hopper::await_previous_launch();
        self.items.each(|turn, item| {
            let await_handover = |group| when(self.shares(item.resumes), || self.handover.await_saved(group));
            self.rows.load(turn, item, &[self.q], await_handover);
        });
    }

    /// Brings the first tiles into L2 while the previous launch ends. L2 sees whatever that still writes.
    fn prefetch(&self) {
        let item = self.items.read_uniform(0.into());
        let column = (item.high - 1) * self.config.keys;
        let place = Place::new(Batching::Dense, Side::Keys, &item.sequence, item.key_head, column);
        when(elected(), || {
            self.k.prefetch(place);
            self.rows.prefetch(&item, &[self.q]);
            self.v.prefetch(place);
        });
    }

    fn store_outputs(&self) {
        if self.schedules_early() {
            when(self.items.receive(0.into()), || self.prefetch());
        }
        hopper::await_previous_launch();
        hopper::admit_next_launch();
        self.items.each(|turn, item| {
            let hands_over = self.shares(item.hands_over);
            let dispatch = |group, store: &dyn Fn()| branch(hands_over, || self.handover.announce(group), store);
            self.rows.store(turn, item, &[self.out], dispatch);
        });
    }
}

/// The registers of a computing warp.
struct Computation<'a> {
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
    out: Accumulator,
}

impl<'a> Computation<'a> {
    fn new(block: &'a Block<'a>, worker: Worker) -> Self {
        let Config { element, dim, value_dim, keys, queries_in_registers, .. } = block.config;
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
            softmax: Softmax::new(&block.parameters.problem.scoring),
            out: Accumulator::new(value_dim),
        }
    }

    fn run(&self) {
        let (items, item_turn) = (&self.block.items, self.item_turn);
        hopper::await_previous_launch();
        let gates = Gates::new(self.block.config.groups, self.worker);
        let steps = || repeat_while(|| self.remaining.gt(0), || self.step(gates));
        if self.block.config.query_stages > 1 {
            when(items.receive(item_turn), || {
                self.first_step();
                repeat(|| {
                    steps();
                    let has_next = items.receive(item_turn + 1);
                    when(has_next, || self.step_into_next_item(gates));
                    has_next
                });
                self.last_step();
            });
        } else {
            repeat_while(
                || items.receive(item_turn),
                || {
                    self.first_step();
                    steps();
                    self.last_step();
                    item_turn.set(item_turn + 1);
                },
            );
        }
        gates.close();
    }

    fn first_step(&self) {
        self.take_queries();
        self.start_scores(self.next_keys());
        self.open_rows();
        let rescale = self.weigh_scores(0, true);
        self.round_weights();
        self.open_output(&rescale);
    }

    fn step(&self, gates: Gates) {
        let keys = self.next_keys();
        gates.in_turn(|| {
            self.start_scores(keys);
            self.start_values(self.key_turn - 1);
        });
        let rescale = self.weigh_scores(1, false);
        self.await_values(self.key_turn - 1);
        self.round_weights();
        rescale.apply(&self.out);
    }

    /// The last step of one item and the first of the next, as one.
    fn step_into_next_item(&self, gates: Gates) {
        self.item_turn.set(self.item_turn + 1);
        self.take_queries();
        let keys = self.next_keys();
        gates.in_turn(|| {
            self.start_scores(keys);
            self.start_values(self.key_turn - 1);
        });
        let factors = self.close_rows(self.item_turn - 1);
        self.open_rows();
        let rescale = self.weigh_scores(1, true);
        self.await_values(self.key_turn - 1);
        self.round_weights();
        self.close_output(self.item_turn - 1, factors);
        self.open_output(&rescale);
    }

    fn last_step(&self) {
        self.start_values(self.key_turn);
        let factors = self.close_rows(self.item_turn);
        self.await_values(self.key_turn);
        self.close_output(self.item_turn, factors);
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
        self.queries.iter().for_each(|queries| self.worker.rows_of(q.tile(&slot)).load_into(queries));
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
        start_products(|| multiply_add(&self.out, &self.weights, self.block.v.tile(&slot)));
    }

    fn await_values(&self, turn: I32) {
        await_products(0);
        self.block.values.slot(turn).release();
    }

    /// Waits for the scores, and turns them into weights.
    fn weigh_scores(&self, later_products: usize, is_first: bool) -> Rescale {
        let (problem, Config { features, keys, .. }) = (&self.block.parameters.problem, self.block.config);
        let slot = self.block.keys.slot(self.key_turn);
        let partly_masked = features.mask.map_or(false.into(), |_| {
            let note = warp::uniform((self.block.notes + slot.index * 4).load());
            self.column.set(note & !1);
            (note & 1).ne(0)
        });
        let patch = || self.patch(&self.item());
        let scoring = Scoring::new(problem, features, &patch(), &self.scores);
        await_products(later_products);
        slot.release();
        let on_edge = self.clear.miss(features, self.column, keys);
        let (scores, edges) = ((&scoring, &self.scores), [on_edge, partly_masked]);
        let rescale = weights::score(problem, features, &self.softmax, scores, is_first, edges, patch);
        weights::weigh(problem, features, &self.softmax, &self.scores, patch);
        rescale
    }

    fn round_weights(&self) {
        self.weights.round_from(&self.scores, |_, weight| weight);
    }

    fn open_rows(&self) {
        let item = self.item();
        weights::open_rows(&self.block.parameters.problem, self.block.config.features, &self.softmax, &item);
        when(self.block.shares(item.resumes), || {
            self.block.handover.restore(self.worker, 0, &self.softmax.state());
            self.softmax.note_offsets();
        });
    }

    fn open_output(&self, rescale: &Rescale) {
        let resume = || {
            self.block.handover.restore(self.worker, STATE_REGISTERS, self.out.registers());
            rescale.apply(&self.out);
        };
        branch(self.block.shares(self.item().resumes), resume, || self.out.clear());
    }

    /// Writes what is known of each row, and returns the factors that normalise the output.
    fn close_rows(&self, turn: I32) -> [F32; 2] {
        let (item, Parameters { problem, lse, statistics, .. }) = (self.block.items.read(turn), self.block.parameters);
        let summaries = self.softmax.summarize();
        let write = || weights::write_rows(problem, [*lse, *statistics], &summaries, || self.patch(&item));
        let save = || self.block.handover.save(self.worker, 0, &self.softmax.state());
        branch(self.block.shares(item.hands_over), save, write);
        weights::factors(problem, self.block.config.features, &summaries)
    }

    fn close_output(&self, turn: I32, factors: [F32; 2]) {
        let Block { items, rows, handover, out, .. } = self.block;
        branch(
            self.block.shares(items.read(turn).hands_over),
            || handover.save(self.worker, STATE_REGISTERS, self.out.registers()),
            || self.worker.stage(out.tile(&rows.slot(turn, self.worker.group)), &self.out, factors),
        );
        rows.finish(turn, self.worker);
        items.release(turn);
    }
}
