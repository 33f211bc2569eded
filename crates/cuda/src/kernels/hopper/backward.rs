//! Attention backward: one kernel that runs once with queries as its rows, for dq, and once with keys, for dk and dv.
//!
//! Each warpgroup keeps 64 rows and their gradients, while blocks of the other side's tokens stream past:
//!
//! | rows | kept | streamed | scores | their gradients | sums |
//! |---|---|---|---|---|---|
//! | queries | q, dO | k, v | q·kᵀ | from dO·vᵀ | dq += dS·k |
//! | keys | k, v | q, dO | k·qᵀ | from v·dOᵀ | dk += dSᵀ·q, dv += Pᵀ·dO |
//!
//! Both sides compute the scores, but no gradient is summed across blocks by atomics: the bits are always the same.
//! Where that is not asked for, the keys' side may add up dq instead: see [`query_sums`].
//!
//! The kept tiles stay in shared memory. Held in registers they gain 1%, but ptxas 13.0 may overwrite them with dS.
//!
//! Of the four moving warps, one schedules and streams tiles, one describes each step, one loads rows, and one
//! stores gradients.

use undivided_ptx::hopper::{
    self, GROUP_ROWS, GROUP_WARPS, Ring, Slot, await_products, elected, multiply, multiply_add, start_products,
};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, Fragments, I32, Pred, SharedMemory, SharedPointer, SharedTile, Target, TileShape,
    for_range, parameters, warp, when,
};

use super::items::Items;
use super::pipeline::{self, BOOKKEEPING_BYTES, RowBuffers, Worker};
use super::query_sums::{self, Destination, Exchange};
use super::transfer::{self, MapArguments, Place, Transfer};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Patch, Side};
use crate::kernels::parts::masking::ClearColumns;
use crate::kernels::parts::probabilities::{Gradients, Probabilities, Terms};
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::walk::{Item, Tiling, Walk};
use crate::kernels::parts::{Features, ProblemArguments};
use crate::kernels::plain::query_sums::QuerySumsArguments;
use crate::kernels::plain::row_terms::RowTerms;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16.
    pub dim: usize,
    pub value_dim: usize,
    pub gradients: Gradients,
    /// Computing warpgroups.
    pub groups: usize,
    /// What each moving thread keeps; the computing ones get the rest.
    pub mover_registers: usize,
    /// In a block.
    pub columns: usize,
    pub column_stages: usize,
    pub row_stages: usize,
    /// The keys' side adds up dq too.
    pub sums_queries: bool,
    /// A split tile's parts go to scratch, in f32.
    pub scheme: Scheme,
    pub bias_gradient: Option<BiasGradient>,
    pub features: Features,
}

parameters! {
    /// Of each pair, the first is as wide as q and k, and the second as v.
    pub struct Arguments => Parameters {
        kept: [MapArguments; 2],
        streamed: [MapArguments; 2],
        gradients: [MapArguments; 2],
        problem: ProblemArguments,
        schedule: ScheduleArguments,
        row_terms: Address,
        query_sums: QuerySumsArguments,
        bias_gradient: ScoreTensorArguments,
        /// Dense f32 (part, batch, token, head, rounded dim).
        partial_sums: [Address; 2],
        /// Rows of those along (part, batch, token).
        partial_strides: [i64; 3],
        /// Nonzero if the previous launch wrote nothing that this one reads, and has waited for the one that did.
        runs_beside_previous: i32,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: self.gradients.side(), rows: self.groups * GROUP_ROWS, columns: self.columns }
    }

    /// Of the sums of dq, or 0.
    pub fn sum_panels(&self) -> usize {
        if self.sums_queries { self.shapes(GROUP_ROWS)[0].panels() } else { 0 }
    }

    fn shapes(&self, rows: usize) -> [TileShape; 2] {
        [self.dim, self.value_dim].map(|columns| TileShape { element: self.element, rows, columns })
    }

    /// Where v, dO or dv lies in a buffer of rows. For dv alone nothing but k is kept, and dv takes its place.
    fn second_offset(&self) -> usize {
        if self.gradients == Gradients::Values { 0 } else { self.shapes(GROUP_ROWS)[0].bytes() }
    }

    /// Of one buffer for a group's rows, one for a block's columns, and one [`Note`].
    fn buffer_bytes(&self) -> [usize; 3] {
        let [first, second] = self.shapes(GROUP_ROWS).map(TileShape::bytes);
        let terms = self.gradients.side().pick(0, RowTerms::COUNT * 4 * self.columns);
        [
            first.max(self.second_offset() + second),
            self.shapes(self.columns).map(TileShape::bytes).iter().sum(),
            16 + terms,
        ]
    }

    pub fn shared_bytes(&self) -> usize {
        let [rows, columns, note] = self.buffer_bytes();
        let exchange = if self.sums_queries { query_sums::SHARED_BYTES } else { 0 };
        self.groups * self.row_stages * rows + self.column_stages * (columns + note) + exchange + BOOKKEEPING_BYTES
    }

    pub fn build(&self) -> Kernel {
        let name = self.gradients.side().pick("attention_backward_queries", "attention_backward_keys");
        undivided_ptx::build::<Arguments>(name, Target::Hopper, pipeline::threads(self.groups), |parameters, shared| {
            let block = Block::new(*self, parameters, shared);
            let [inputs, results] = block.rows.rings();
            let mut rings = vec![block.items.ring, inputs, block.columns, results];
            rings.extend(block.exchange.map(|exchange| exchange.ring));
            when(parameters.runs_beside_previous.eq(0), hopper::await_previous_launch);
            pipeline::specialize(
                [self.groups, self.mover_registers],
                &rings,
                [parameters.kept, parameters.streamed, parameters.gradients].as_flattened(),
                [&|| block.stream(), &|| block.describe(), &|| block.load_rows(), &|| block.store_gradients()],
                |worker| Computation::new(&block, worker).run(),
            );
        })
    }
}

/// What the computing warps are told of a step: four words, then each of its queries' terms if those are columns.
#[derive(Clone, Copy)]
struct Note {
    place: SharedPointer,
    columns: usize,
}

impl Note {
    fn term(self, kind: usize, column: I32) -> SharedPointer {
        self.place + (column + kind * self.columns) * 4 + 16
    }
}

/// What all warps of a block share.
struct Block<'a> {
    config: Config,
    parameters: &'a Parameters,
    walk: Walk<'a>,
    items: Items<'a>,
    rows: RowBuffers<'a>,
    columns: Ring,
    notes: SharedPointer,
    exchange: Option<Exchange>,
    kept: [Transfer; 2],
    streamed: [Transfer; 2],
    gradients: [Transfer; 2],
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { groups, column_stages, row_stages, features, .. } = config;
        let walk = Walk { problem: &parameters.problem, features, tiling: config.tiling() };
        let [row_bytes, column_bytes, note_bytes] = config.buffer_bytes();
        let row_buffers = shared.take("rows", groups * row_stages * row_bytes, TileShape::ALIGNMENT);
        let column_buffers = shared.take("columns", column_stages * column_bytes, TileShape::ALIGNMENT);
        let exchange_buffers = config.sums_queries.then(|| Exchange::buffers(shared));
        let workers = groups * GROUP_WARPS;
        let transfers = |maps: [_; 2], rows, second_offset| {
            [0, 1].map(|at| Transfer { tensor: maps[at], shape: config.shapes(rows)[at], offset: at * second_offset })
        };
        Self {
            config,
            parameters,
            walk,
            notes: shared.take("notes", column_stages * note_bytes, 16),
            exchange: exchange_buffers.map(|buffers| {
                Exchange::new(shared, buffers, config.element, parameters.query_sums, config.sum_panels())
            }),
            items: Items::new(shared, walk, workers + GROUP_WARPS - 1),
            rows: RowBuffers::new(shared, walk, row_buffers, row_bytes, row_stages),
            columns: Ring::new(shared, column_buffers, column_bytes, column_stages, [2, workers]),
            kept: transfers(parameters.kept, GROUP_ROWS, config.second_offset()),
            streamed: transfers(parameters.streamed, config.columns, config.shapes(config.columns)[0].bytes()),
            gradients: transfers(parameters.gradients, GROUP_ROWS, config.second_offset()),
        }
    }

    fn note(&self, slot: &Slot) -> Note {
        Note { place: self.notes + slot.index * self.config.buffer_bytes()[2], columns: self.config.columns }
    }

    fn row_terms(&self, item: &Item, head: I32, query: I32) -> RowTerms {
        RowTerms::of_query(self.parameters.row_terms, &self.parameters.problem.geometry, &item.sequence, [head, query])
    }

    fn stream(&self) {
        let schedule = Schedule { parameters: &self.parameters.schedule, walk: self.walk, scheme: self.config.scheme };
        let (item_turn, turn, side) = (I32::variable(0), I32::variable(0), self.walk.tiling.side.other());
        schedule.each_item(|item| {
            self.items.send(item_turn, &Item { steps: self.walk.count(&item), ..item });
            item_turn.set(item_turn + 1);
            self.walk.each_step(&item, |step| {
                let head = side.pick(step.head, item.key_head);
                let place = Place::new(self.config.features.batching, side, &item.sequence, head, step.column);
                let slot = self.columns.slot(turn);
                slot.await_empty();
                transfer::load(&slot, &self.streamed, place);
                turn.set(turn + 1);
            });
        });
        self.items.end(item_turn);
        schedule.close();
    }

    fn describe(&self) {
        let (turn, columns) = (I32::variable(0), self.config.columns);
        self.items.each(|_, item| {
            self.walk.each_step(item, |step| {
                let queries = (0..self.walk.tiling.side.pick(0, columns)).step_by(warp::LANES);
                let own = queries.map(|first| (warp::lane() + first).min(columns - 1));
                let terms: Vec<_> = own.map(|at| (at, self.row_terms(item, step.head, step.column + at))).collect();
                let has_offsets = terms.iter().fold(Pred::from(false), |any, (_, terms)| any | terms.offset.ne(0.0));
                let flags = [step.partly_masked, warp::any(has_offsets)].map(|flag| flag.select(1, 0));
                let slot = self.columns.slot(turn);
                let note = self.note(&slot);
                slot.await_empty();
                when(elected(), || note.place.store_vector(&[step.column, step.head, flags[0], flags[1]]));
                for (at, terms) in terms {
                    terms.to_array().into_iter().enumerate().for_each(|(kind, term)| note.term(kind, at).store(term));
                }
                warp::sync();
                slot.publish();
                turn.set(turn + 1);
            });
        });
    }

    fn load_rows(&self) {
        let kept = &self.kept[..if self.config.gradients.wanted()[0] { 2 } else { 1 }];
        self.items.each(|turn, item| self.rows.load(turn, item, kept));
    }

    fn store_gradients(&self) {
        hopper::admit_next_launch();
        let wanted = self.gradients.into_iter().zip(self.config.gradients.wanted());
        let stored: Vec<_> =
            wanted.filter_map(|(transfer, is)| (is && !self.config.scheme.splits).then_some(transfer)).collect();
        self.items.each(|turn, item| self.rows.store(turn, item, &stored, |_, store| store()));
        // Whoever waits for this launch must find the previous one ended too.
        hopper::await_previous_launch();
    }
}

/// The registers of a computing warp.
struct Computation<'a> {
    block: &'a Block<'a>,
    worker: Worker,
    turn: I32,
    /// The head and the first column of the step before.
    previous: [I32; 2],
    /// dq or dk, and dv.
    sums: [Option<Accumulator>; 2],
}

/// What stays the same through an item's steps.
struct Rows {
    turn: I32,
    slot: Slot,
    clear: ClearColumns,
    /// The steps before this item.
    first_turn: I32,
    /// Of the thread's two rows, if they are queries.
    terms: Option<[RowTerms; 2]>,
}

impl<'a> Computation<'a> {
    fn new(block: &'a Block<'a>, worker: Worker) -> Self {
        let wanted = block.config.gradients.wanted();
        let sums = [0, 1].map(|at| wanted[at].then(|| Accumulator::new(block.kept[at].shape.columns)));
        Self { block, worker, turn: I32::variable(0), previous: [0; 2].map(I32::variable), sums }
    }

    fn run(&self) {
        let Block { config, parameters, walk, .. } = self.block;
        self.block.items.each(|turn, item| {
            let (side, warp_row) = (walk.tiling.side, item.row + self.worker.row());
            let clear = ClearColumns::unset();
            clear.set(&parameters.problem.geometry.band(config.features.bounds, side, &item.sequence), warp_row);
            let own_rows = Patch::new(side, item.sequence, item.head, [warp_row, 0.into()]).rows();
            let terms = (side == Side::Queries).then(|| own_rows.map(|row| self.block.row_terms(item, item.head, row)));
            self.sums.iter().flatten().for_each(Accumulator::clear);
            let slot = self.block.rows.slot(turn, self.worker.group);
            slot.await_full();
            let rows = Rows { turn, slot, clear, first_turn: self.turn.now(), terms };
            for_range(0, item.steps, 1, |_| self.step(&rows));
            if let Some(exchange) = self.block.exchange {
                when(item.steps.gt(0), || {
                    exchange.settle(self.turn - 1, self.worker, self.all_keys(&rows), self.destination(&rows));
                    exchange.await_settled(self.turn - 1);
                });
            }
            self.finish(turn);
        });
        self.block.exchange.inspect(|exchange| exchange.close());
    }

    fn all_keys(&self, rows: &Rows) -> [SharedTile; query_sums::GROUPS] {
        std::array::from_fn(|group| self.block.kept[0].tile(&self.block.rows.slot(rows.turn, group)))
    }

    /// The queries of the step before.
    fn destination(&self, rows: &Rows) -> Destination {
        let (sequence, [head, column]) = (self.block.items.read(rows.turn).sequence, self.previous);
        let first = self.block.parameters.problem.geometry.row_number(&sequence, head, column);
        Destination { first, count: sequence.queries.length - column }
    }

    fn step(&self, rows: &Rows) {
        let Block { config, parameters, kept, streamed, .. } = self.block;
        let (problem, features, columns) = (&parameters.problem, config.features, config.columns);
        let slot = self.block.columns.slot(self.turn);
        slot.await_full();
        let product = |at: usize| {
            let result = Accumulator::new(columns);
            start_products(|| multiply(&result, kept[at].tile(&rows.slot), streamed[at].tile(&slot).transposed()));
            result
        };
        let round = |source: &Accumulator, change: &dyn Fn(Cell, F32) -> F32| {
            let rounded = Fragments::new(config.element, columns);
            rounded.round_from(source, change);
            rounded
        };
        let add_to = |at: usize, sum: &Accumulator, left: &Fragments| {
            start_products(|| multiply_add(sum, left, streamed[at].tile(&slot)));
        };
        let scores = product(0);
        let gradients = self.sums[0].as_ref().map(|_| product(1));

        let note = self.block.note(&slot);
        let [column, head, partly_masked, has_offsets] = [0, 4, 8, 12].map(|word| (note.place + word).load::<I32>());
        let patch = || {
            let item = self.block.items.read(rows.turn);
            Patch::new(self.block.walk.tiling.side, item.sequence, head, [item.row + self.worker.row(), column])
        };
        let arrays = std::array::from_fn(|kind| note.term(kind, 0.into()));
        let of_columns = || Terms::OfColumns { arrays, has_offsets: warp::uniform(has_offsets).ne(0) };
        let terms = rows.terms.map_or_else(of_columns, Terms::OfRows);
        let has_offsets = terms.has_offsets();
        let edges = [
            rows.clear.miss(features, warp::uniform(column), columns),
            warp::uniform(partly_masked).ne(0) & features.mask.is_some(),
        ];
        let scoring = Scoring::new(problem, features, &patch(), &scores);

        await_products(usize::from(gradients.is_some()));
        let probabilities =
            Probabilities::new(problem, features, (&scoring, &scores), (&terms, has_offsets), edges, patch);
        if let Some(sum) = &self.sums[1] {
            add_to(1, sum, &round(&scores, &|cell, probability| probabilities.if_kept(cell, probability)));
        }

        if let (Some(sum), Some(gradients)) = (&self.sums[0], gradients) {
            let deltas = terms.each(RowTerms::DELTA, &scores);
            await_products(usize::from(self.sums[1].is_some()));
            probabilities.differentiate(&gradients, &deltas);
            config.bias_gradient.inspect(|kind| kind.write(&parameters.bias_gradient, &patch(), &gradients));
            let rounded = round(&gradients, &|cell, gradient| probabilities.through_softcap(cell, gradient));
            self.block.exchange.inspect(|exchange| exchange.put(self.turn, self.worker, &rounded));
            add_to(0, sum, &rounded);
            self.block.exchange.inspect(|exchange| exchange.publish(self.turn));
        }
        await_products(0);
        warp::sync();
        slot.release();
        if let Some(exchange) = self.block.exchange {
            when(self.turn.ne(rows.first_turn), || {
                exchange.settle(self.turn - 1, self.worker, self.all_keys(rows), self.destination(rows));
            });
            self.previous.iter().zip([head, column]).for_each(|(variable, value)| variable.set(value));
        }
        self.turn.set(self.turn + 1);
    }

    fn finish(&self, turn: I32) {
        let Block { config, parameters, rows, gradients, .. } = self.block;
        let factors = [parameters.problem.scoring.scale, parameters.problem.dropout.gain];
        for (at, sum) in self.sums.iter().enumerate() {
            match sum {
                Some(sum) if config.scheme.splits => self.store_part(turn, at, sum, factors[at]),
                Some(sum) => {
                    self.worker.stage(gradients[at].tile(&rows.slot(turn, self.worker.group)), sum, [factors[at]; 2])
                }
                None => {}
            }
        }
        rows.finish(turn, self.worker);
    }

    fn store_part(&self, turn: I32, at: usize, sum: &Accumulator, factor: F32) {
        let (item, side) = (self.block.items.read(turn), self.block.walk.tiling.side);
        let Parameters { partial_sums, partial_strides: strides, .. } = self.block.parameters;
        let patch = Patch::new(side, item.sequence, item.head, [item.row + self.worker.row(), 0.into()]);
        let span = item.sequence.span(side);
        for (half, row) in patch.rows().into_iter().enumerate() {
            let indices = [item.part, item.sequence.batch, span.start + row].map(I32::widen);
            let number = (0..3)
                .fold(side.pick(item.head, item.key_head).widen(), |sum, axis| sum + indices[axis] * strides[axis]);
            let place = (partial_sums[at] + number * (4 * sum.columns() as i64)).index(patch.column, 4);
            when(row.lt(span.length), || {
                let values: Vec<F32> = sum.row(half).map(|value| value * factor).collect();
                values.chunks(2).enumerate().for_each(|(pair, values)| place.index(pair, 32).store_vector(values));
            });
        }
    }
}
