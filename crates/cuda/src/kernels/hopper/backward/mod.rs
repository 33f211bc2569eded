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

use undivided_ptx::hopper::{self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Float, I32, Pred, SharedMemory, SharedPointer, SharedTile, Target, TileShape, branch, for_range, parameters, warp,
    when,
};

use self::computation::Consumer;
use self::query_sums::{Adders, Destination, Exchange};
use self::relay::Relay;
use super::roles::{self, BOOKKEEPING_BYTES, Role, RowBuffers, Warp, one_each};
use super::transfer::{self, MapArguments, Place, TmaTile};
use super::work_queue::WorkQueue;
use crate::kernels::helpers::dq_convert::DqAccumArguments;
use crate::kernels::helpers::preprocess::Preprocess;
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::{BlockInfo, Tiling, WorkTile};
use crate::kernels::parts::geometry::{Sequence, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::{Features, ProblemArguments};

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
    pub producer_registers: usize,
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
        preprocess: Address,
        query_sums: DqAccumArguments,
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
        Tiling { side: self.side, rows: self.row_groups() * WARPGROUP_ROWS, columns: self.columns }
    }

    pub fn gradients(&self) -> Gradients {
        self.side.pick(Gradients::Queries, Gradients::KeysAndValues)
    }

    /// Of the sums of dq, or 0.
    pub fn sum_panels(&self) -> usize {
        self.adders.map_or(0, |_| self.shapes(WARPGROUP_ROWS)[0].panels())
    }

    /// What each computing thread can have.
    pub fn consumer_registers(&self) -> usize {
        match self.adders {
            Some(Adders::Apart(adding)) => {
                ((1 << 16) / hopper::WARPGROUP_THREADS - self.producer_registers - adding) / self.groups / 8 * 8
            }
            _ => roles::consumer_registers(self.groups, self.producer_registers),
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
        [both(WARPGROUP_ROWS), both(self.columns), 16 + self.side.pick(0, Preprocess::COUNT * 4 * self.columns)]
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
        let threads = roles::threads(self.groups + self.adding_groups());
        undivided_ptx::build::<Arguments>(name, Target::Hopper, threads, |parameters, shared| {
            let block = Block::new(*self, parameters, shared);
            when(parameters.runs_beside_previous.eq(0), hopper::griddep_wait);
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
    block_info: BlockInfo<'a>,
    work_queue: WorkQueue<'a>,
    rows: RowBuffers<'a>,
    columns: Pipeline,
    notes: SharedPointer,
    exchange: Option<Exchange>,
    relay: Option<Relay>,
    kept: [TmaTile; 2],
    streamed: [TmaTile; 2],
    gradients: [TmaTile; 2],
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { groups, column_stages, row_stages, features, .. } = config;
        let block_info = BlockInfo { problem: &parameters.problem, features, tiling: config.tiling() };
        let [row_bytes, column_bytes, note_bytes] = config.buffer_bytes();
        let row_buffers = shared.take("rows", config.row_groups() * row_stages * row_bytes, TileShape::ALIGNMENT);
        let column_buffers = shared.take("columns", column_stages * column_bytes, TileShape::ALIGNMENT);
        let exchange = config
            .adders
            .map(|adders| Exchange::new(shared, adders, config.shapes(WARPGROUP_ROWS)[0], parameters.query_sums));
        let readers = (groups + config.adding_groups()) * WARPGROUP_WARPS;
        let tma_tiles = |maps: [_; 2], rows| {
            let shapes = config.shapes(rows);
            [0, 1].map(|at| TmaTile { tensor: maps[at], shape: shapes[at], offset: at * shapes[0].bytes() })
        };
        Self {
            config,
            parameters,
            block_info,
            exchange,
            relay: config.paired.then(|| Relay::new(shared, config.relayed_values())),
            notes: shared.take("notes", column_stages * note_bytes, 16),
            work_queue: WorkQueue::new(shared, block_info, readers + WARPGROUP_WARPS - 1),
            rows: RowBuffers::new(shared, block_info, row_buffers, row_bytes, row_stages),
            columns: Pipeline::new(
                shared,
                column_buffers,
                column_bytes,
                column_stages,
                Arrivals { producers: 2, consumers: readers },
            ),
            kept: tma_tiles(parameters.kept, WARPGROUP_ROWS),
            streamed: tma_tiles(parameters.streamed, config.columns),
            gradients: tma_tiles(parameters.gradients, WARPGROUP_ROWS),
        }
    }

    /// Gives each warp its role.
    fn run(&self) {
        let (config, parameters, [inputs, results]) = (self.config, self.parameters, self.rows.pipelines());
        let mut pipelines = vec![self.work_queue.pipeline, inputs, self.columns, results];
        pipelines.extend(
            self.exchange.map(|exchange| exchange.pipeline).into_iter().chain(self.relay.map(|relay| relay.pipeline)),
        );
        let tensors = [parameters.kept, parameters.streamed, parameters.gradients];
        let producers: [&dyn Fn(); WARPGROUP_WARPS] =
            [&|| self.stream(), &|| self.describe(), &|| self.load_rows(), &|| self.store_gradients()];
        let (producers, compute, add) =
            (one_each(producers), |consumer| self.compute(consumer), |adder| self.add_up_queries(adder));
        let mut roles = vec![
            Role { groups: 1, registers: config.producer_registers, run: &producers },
            Role { groups: config.groups, registers: config.consumer_registers(), run: &compute },
        ];
        if let Some(Adders::Apart(registers)) = config.adders {
            roles.push(Role { groups: 1, registers, run: &add });
        }
        roles::assign(&pipelines, tensors.as_flattened(), &roles);
    }

    fn compute(&self, consumer: Warp) {
        if !self.config.paired {
            return Consumer::new(self, consumer, self.config.gradients()).run();
        }
        let half = |gradients| {
            Consumer::new(self, Warp { group: 0.into(), warp: consumer.warp % WARPGROUP_WARPS }, gradients).run()
        };
        branch(consumer.group.eq(0), || half(Gradients::Values), || half(Gradients::Keys));
    }

    fn note(&self, stage: &Stage) -> Note {
        Note { place: self.notes + stage.index * self.config.buffer_bytes()[2], columns: self.config.columns }
    }

    fn preprocess(&self, work: &WorkTile, head: I32, query: I32) -> Preprocess {
        Preprocess::of_query(
            self.parameters.preprocess,
            &self.parameters.problem.geometry,
            &work.sequence,
            [head, query],
        )
    }

    /// Each group's tile of k, for the item at `iteration`.
    fn all_keys(&self, iteration: I32) -> [SharedTile; query_sums::GROUPS] {
        std::array::from_fn(|group| self.kept[0].tile(&self.rows.stage(iteration, group)))
    }

    fn destination(&self, sequence: &Sequence, [column, head]: [I32; 2]) -> Destination {
        let first = self.parameters.problem.geometry.row_number(sequence, head, column);
        Destination { first, count: sequence.queries.length - column }
    }

    fn stream(&self) {
        let schedule =
            Schedule { parameters: &self.parameters.schedule, block_info: self.block_info, scheme: self.config.scheme };
        let (work_iteration, iteration, side) =
            (I32::variable(0), I32::variable(0), self.block_info.tiling.side.other());
        schedule.each_work_tile(|work| {
            self.work_queue.send(work_iteration, &WorkTile { steps: self.block_info.count(&work), ..work });
            work_iteration.set(work_iteration + 1);
            self.block_info.each_step(&work, |step| {
                let head = side.pick(step.head, work.kv_head);
                let place = Place::new(self.config.features.batching, side, &work.sequence, head, step.column);
                let stage = self.columns.stage(iteration);
                stage.wait_empty();
                transfer::load(&stage, &self.streamed, place);
                iteration.set(iteration + 1);
            });
        });
        self.work_queue.end(work_iteration);
        schedule.close();
    }

    fn describe(&self) {
        let (iteration, columns) = (I32::variable(0), self.config.columns);
        self.work_queue.each(|_, work| {
            self.block_info.each_step(work, |step| {
                let queries = (0..self.block_info.tiling.side.pick(0, columns)).step_by(warp::LANES);
                let own = queries.map(|first| (warp::lane() + first).min(columns - 1));
                let terms: Vec<_> = own.map(|at| (at, self.preprocess(work, step.head, step.column + at))).collect();
                let has_offsets = terms.iter().fold(Pred::from(false), |any, (_, terms)| any | terms.offset.ne(0.0));
                let flags = [step.partly_masked, warp::any(has_offsets)].map(|flag| flag.select(1, 0));
                let stage = self.columns.stage(iteration);
                let note = self.note(&stage);
                stage.wait_empty();
                when(elect_one(), || note.place.store_vector(&[step.column, step.head, flags[0], flags[1]]));
                for (at, terms) in terms {
                    terms.to_array().into_iter().enumerate().for_each(|(kind, term)| note.term(kind, at).store(term));
                }
                warp::sync();
                stage.commit();
                iteration.set(iteration + 1);
            });
        });
    }

    fn load_rows(&self) {
        self.work_queue.each(|iteration, work| self.rows.load(iteration, work, &self.kept));
    }

    fn store_gradients(&self) {
        hopper::griddep_launch_dependents();
        let wanted = self.gradients.into_iter().zip(self.config.gradients().wanted());
        let stored: Vec<_> =
            wanted.filter_map(|(transfer, is)| (is && !self.config.scheme.splits).then_some(transfer)).collect();
        self.work_queue.each(|iteration, work| self.rows.store(iteration, work, &stored, |_, store| store()));
        // Whoever waits for this launch must find the previous one ended too.
        hopper::griddep_wait();
    }

    fn add_up_queries(&self, adder: Warp) {
        let (iteration, exchange) = (I32::variable(0), self.exchange.expect("adders have an exchange"));
        self.work_queue.each(|work_iteration, work| {
            let keys = self.all_keys(work_iteration);
            for_range(0, work.steps, 1, |_| {
                let stage = self.columns.stage(iteration);
                stage.wait_full();
                let [column, head, ..] = self.note(&stage).words();
                let to = self.destination(&work.sequence, [column, head].map(warp::uniform));
                warp::sync();
                stage.release();
                exchange.settle(iteration, adder, keys, to);
                iteration.set(iteration + 1);
            });
        });
        exchange.close();
    }
}
