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
//! Where dk and dv don't fit a group's registers together, two groups share 64 keys: see [`relay`].
//!
//! This file has the block's shared memory and its four moving warps: one schedules and streams tiles, one describes
//! each step, one loads rows, and one stores gradients. The steps themselves are in [`computation`].

mod computation;
pub mod query_sums;
mod relay;

use undivided_ptx::hopper::{self, GROUP_ROWS, GROUP_WARPS, Ring, Slot, elected};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Float, I32, Pred, SharedMemory, SharedPointer, SharedTile, Target, TileShape, branch, for_range, parameters, warp,
    when,
};

use self::computation::Computation;
use self::query_sums::{Adders, Destination, Exchange};
use self::relay::Relay;
use super::items::Items;
use super::pipeline::{self, BOOKKEEPING_BYTES, Role, RowBuffers, Worker, one_each};
use super::transfer::{self, MapArguments, Place, Transfer};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Sequence, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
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
    /// Whose tokens are the rows.
    pub side: Side,
    /// Computing warpgroups.
    pub groups: usize,
    /// The two groups have the same keys: the first finds their dv, and the second their dk.
    pub paired: bool,
    /// How many of the two kept tiles are held in registers, which spares shared memory their reading in each step.
    pub held_tiles: usize,
    /// What each moving thread keeps; the computing ones get the rest.
    pub mover_registers: usize,
    /// In a block.
    pub columns: usize,
    pub column_stages: usize,
    pub row_stages: usize,
    /// If the keys' side adds up dq too.
    pub adders: Option<Adders>,
    /// dS goes to the adders before the product for dv starts: slower by up to 4%, but it needs fewer registers.
    pub shares_first: bool,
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
        Tiling { side: self.side, rows: self.row_groups() * GROUP_ROWS, columns: self.columns }
    }

    pub fn gradients(&self) -> Gradients {
        self.side.pick(Gradients::Queries, Gradients::KeysAndValues)
    }

    /// Of the sums of dq, or 0.
    pub fn sum_panels(&self) -> usize {
        self.adders.map_or(0, |_| self.shapes(GROUP_ROWS)[0].panels())
    }

    /// What each computing thread can have.
    pub fn worker_registers(&self) -> usize {
        match self.adders {
            Some(Adders::Apart(adding)) => {
                ((1 << 16) / hopper::GROUP_THREADS - self.mover_registers - adding) / self.groups / 8 * 8
            }
            _ => pipeline::worker_registers(self.groups, self.mover_registers),
        }
    }

    /// The groups that have rows of their own.
    fn row_groups(&self) -> usize {
        if self.paired { 1 } else { self.groups }
    }

    /// The groups that do nothing but add up dq.
    fn adding_groups(&self) -> usize {
        matches!(self.adders, Some(Adders::Apart(_))).into()
    }

    /// What each thread of a pair hands on in a step.
    fn relayed_values(&self) -> usize {
        usize::from(self.paired) * (1 + usize::from(self.features.softcap)) * self.columns / 2
    }

    fn shapes(&self, rows: usize) -> [TileShape; 2] {
        [self.dim, self.value_dim].map(|columns| TileShape { element: self.element, rows, columns })
    }

    /// Of one buffer for a group's rows, one for a block's columns, and one [`Note`].
    fn buffer_bytes(&self) -> [usize; 3] {
        let both = |rows| self.shapes(rows).map(TileShape::bytes).iter().sum();
        [both(GROUP_ROWS), both(self.columns), 16 + self.side.pick(0, RowTerms::COUNT * 4 * self.columns)]
    }

    pub fn shared_bytes(&self) -> usize {
        let [rows, columns, note] = self.buffer_bytes();
        let between_groups = self.adders.map_or(0, |adders| Exchange::bytes(adders, self.sum_panels()))
            + Relay::bytes(self.relayed_values());
        self.row_groups() * self.row_stages * rows
            + self.column_stages * (columns + note)
            + between_groups
            + BOOKKEEPING_BYTES
    }

    pub fn build(&self) -> Kernel {
        let name = self.side.pick("attention_backward_queries", "attention_backward_keys");
        let threads = pipeline::threads(self.groups + self.adding_groups());
        undivided_ptx::build::<Arguments>(name, Target::Hopper, threads, |parameters, shared| {
            let block = Block::new(*self, parameters, shared);
            when(parameters.runs_beside_previous.eq(0), hopper::await_previous_launch);
            block.run();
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
    /// The first column, the head, and whether the step is partly masked and has offsets.
    fn words(self) -> [I32; 4] {
        self.place.load_vector()
    }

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
    relay: Option<Relay>,
    kept: [Transfer; 2],
    streamed: [Transfer; 2],
    gradients: [Transfer; 2],
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { groups, column_stages, row_stages, features, .. } = config;
        let walk = Walk { problem: &parameters.problem, features, tiling: config.tiling() };
        let [row_bytes, column_bytes, note_bytes] = config.buffer_bytes();
        let row_buffers = shared.take("rows", config.row_groups() * row_stages * row_bytes, TileShape::ALIGNMENT);
        let column_buffers = shared.take("columns", column_stages * column_bytes, TileShape::ALIGNMENT);
        let exchange = config
            .adders
            .map(|adders| Exchange::new(shared, adders, config.shapes(GROUP_ROWS)[0], parameters.query_sums));
        let readers = (groups + config.adding_groups()) * GROUP_WARPS;
        let transfers = |maps: [_; 2], rows| {
            let shapes = config.shapes(rows);
            [0, 1].map(|at| Transfer { tensor: maps[at], shape: shapes[at], offset: at * shapes[0].bytes() })
        };
        Self {
            config,
            parameters,
            walk,
            exchange,
            relay: config.paired.then(|| Relay::new(shared, config.relayed_values())),
            notes: shared.take("notes", column_stages * note_bytes, 16),
            items: Items::new(shared, walk, readers + GROUP_WARPS - 1),
            rows: RowBuffers::new(shared, walk, row_buffers, row_bytes, row_stages),
            columns: Ring::new(shared, column_buffers, column_bytes, column_stages, [2, readers]),
            kept: transfers(parameters.kept, GROUP_ROWS),
            streamed: transfers(parameters.streamed, config.columns),
            gradients: transfers(parameters.gradients, GROUP_ROWS),
        }
    }

    /// Gives each warp its role.
    fn run(&self) {
        let (config, parameters, [inputs, results]) = (self.config, self.parameters, self.rows.rings());
        let mut rings = vec![self.items.ring, inputs, self.columns, results];
        rings.extend(self.exchange.map(|exchange| exchange.ring).into_iter().chain(self.relay.map(|relay| relay.ring)));
        let tensors = [parameters.kept, parameters.streamed, parameters.gradients];
        let movers: [&dyn Fn(); GROUP_WARPS] =
            [&|| self.stream(), &|| self.describe(), &|| self.load_rows(), &|| self.store_gradients()];
        let (movers, compute, add) =
            (one_each(movers), |worker| self.compute(worker), |adder| self.add_up_queries(adder));
        let mut roles = vec![
            Role { groups: 1, registers: config.mover_registers, run: &movers },
            Role { groups: config.groups, registers: config.worker_registers(), run: &compute },
        ];
        if let Some(Adders::Apart(registers)) = config.adders {
            roles.push(Role { groups: 1, registers, run: &add });
        }
        pipeline::assign(&rings, tensors.as_flattened(), &roles);
    }

    fn compute(&self, worker: Worker) {
        if !self.config.paired {
            return Computation::new(self, worker, self.config.gradients()).run();
        }
        let half = |gradients| {
            Computation::new(self, Worker { group: 0.into(), warp: worker.warp % GROUP_WARPS }, gradients).run()
        };
        branch(worker.group.eq(0), || half(Gradients::Values), || half(Gradients::Keys));
    }

    fn note(&self, slot: &Slot) -> Note {
        Note { place: self.notes + slot.index * self.config.buffer_bytes()[2], columns: self.config.columns }
    }

    fn row_terms(&self, item: &Item, head: I32, query: I32) -> RowTerms {
        RowTerms::of_query(self.parameters.row_terms, &self.parameters.problem.geometry, &item.sequence, [head, query])
    }

    /// Each group's tile of k, for the item at `turn`.
    fn all_keys(&self, turn: I32) -> [SharedTile; query_sums::GROUPS] {
        std::array::from_fn(|group| self.kept[0].tile(&self.rows.slot(turn, group)))
    }

    fn destination(&self, sequence: &Sequence, [column, head]: [I32; 2]) -> Destination {
        let first = self.parameters.problem.geometry.row_number(sequence, head, column);
        Destination { first, count: sequence.queries.length - column }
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
        self.items.each(|turn, item| self.rows.load(turn, item, &self.kept));
    }

    fn store_gradients(&self) {
        hopper::admit_next_launch();
        let wanted = self.gradients.into_iter().zip(self.config.gradients().wanted());
        let stored: Vec<_> =
            wanted.filter_map(|(transfer, is)| (is && !self.config.scheme.splits).then_some(transfer)).collect();
        self.items.each(|turn, item| self.rows.store(turn, item, &stored, |_, store| store()));
        // Whoever waits for this launch must find the previous one ended too.
        hopper::await_previous_launch();
    }

    fn add_up_queries(&self, adder: Worker) {
        let (turn, exchange) = (I32::variable(0), self.exchange.expect("adders have an exchange"));
        self.items.each(|item_turn, item| {
            let keys = self.all_keys(item_turn);
            for_range(0, item.steps, 1, |_| {
                let slot = self.columns.slot(turn);
                slot.await_full();
                let [column, head, ..] = self.note(&slot).words();
                let to = self.destination(&item.sequence, [column, head].map(warp::uniform));
                warp::sync();
                slot.release();
                exchange.settle(turn, adder, keys, to);
                turn.set(turn + 1);
            });
        });
        exchange.close();
    }
}
