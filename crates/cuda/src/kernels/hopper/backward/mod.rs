//! Attention backward on Hopper: persistent and warp-specialized, with TMA and wgmma.
//!
//! A work tile's rows stay resident in shared memory, 64 for each consumer warpgroup, while blocks of columns stream
//! past. One kernel serves both orientations:
//!
//! | Rows | Resident | Streamed | S | dP | Accumulators |
//! |---|---|---|---|---|---|
//! | queries | Q, dO | K, V | Q·Kᵀ | dO·Vᵀ | dQ += dS·K |
//! | keys | K, V | Q, dO | K·Qᵀ | V·dOᵀ | dK += dSᵀ·Q, dV += Pᵀ·dO |
//!
//! Run both ways it needs no atomics. Instead the dK/dV launch may also add dQ to a global buffer, which saves the
//! second launch: see [`dq_accum`]. Where dK and dV don't fit one warpgroup's registers, two share 64
//! keys: see [`handoff`].
//!
//! The warps, in running order:
//!
//! 1. `load_columns` runs the tile scheduler, queues each work tile, and loads its column blocks.
//! 2. `load_rows` loads the resident tiles.
//! 3. `load_step_info` writes each step's position, LSEs and deltas beside its stage.
//! 4. The [`consumer`] warpgroups run the mainloop, and stage their gradients in shared memory.
//! 5. `reduce_dq`, an optional warpgroup, computes dQ from their dS.
//! 6. `store_gradients` stores the staged tiles with TMA. In a deterministic pass it first adds dQ: see [`dq_order`].

mod consumer;
pub mod dq_accum;
mod dq_order;
mod handoff;

use undivided_ptx::hopper::{self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Float, I32, Pred, SharedMemory, SharedPointer, SharedTile, Target, TileShape, branch, for_range, parameters, warp,
    when,
};

use self::consumer::Consumer;
use self::dq_accum::{DqReducer, DqRows, DqStep, DqWarps};
use self::dq_order::DqOrder;
use self::handoff::Handoff;
use super::roles::{self, BOOKKEEPING_BYTES, Role, Warp, one_each};
use super::row_buffers::RowBuffers;
use super::tma::{self, TmaArguments, TmaCoords, TmaTile};
use super::work_queue::WorkQueue;
use crate::kernels::helpers::dq_convert::DqAccumArguments;
use crate::kernels::helpers::preprocess::RowStats;
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::{BlockInfo, Tiling, WorkTile};
use crate::kernels::parts::geometry::{QK, Sequence, Side, VO};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::tile_scheduler::{SchedulerArguments, SchedulerMode, TileScheduler};
use crate::kernels::parts::{Features, ProblemArguments};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16.
    pub dim: usize,
    pub value_dim: usize,
    /// Whose tokens are the rows.
    pub side: Side,
    /// Consumer warpgroups.
    pub warpgroups: usize,
    /// The two warpgroups share their keys: the first computes dV, and the second dK.
    pub paired: bool,
    /// How many of the two resident tiles are held in registers, so that wgmma does not read them from shared memory in
    /// each step.
    pub register_tiles: usize,
    /// Registers of each producer thread; the consumers get the rest.
    pub producer_registers: usize,
    /// Tokens in a streamed block.
    pub columns: usize,
    pub column_stages: usize,
    pub row_stages: usize,
    /// Who computes dQ, if the dK/dV launch does.
    pub dq_warps: Option<DqWarps>,
    /// Stores dS for the dQ warps before the wgmma for dV starts: up to 4% slower, but it needs fewer registers.
    pub stores_ds_first: bool,
    /// Starts the wgmma for dP only after the one for dV, which leaves dP's registers to the score program. Only the
    /// other warpgroup then overlaps this one's elementwise work.
    pub defers_dp: bool,
    /// With splits, partial gradients go to scratch in f32.
    pub mode: SchedulerMode,
    pub bias_gradient: Option<BiasGradient>,
    pub features: Features,
}

parameters! {
    /// Pairs are indexed by [`QK`] and [`VO`].
    pub struct Arguments => Parameters {
        resident: [TmaArguments; 2],
        streamed: [TmaArguments; 2],
        gradients: [TmaArguments; 2],
        problem: ProblemArguments,
        schedule: SchedulerArguments,
        preprocess: Address,
        dq_accum: DqAccumArguments,
        /// For [`Features::orders_dq`].
        dq_semaphores: Address,
        bias_gradient: ScoreTensorArguments,
        /// Dense f32 (part, batch, token, head, rounded dim).
        partials: [Address; 2],
        /// Their strides along (part, batch, token), in rows.
        partial_strides: [i64; 3],
        /// Nonzero if this launch may overlap the previous one: that one wrote nothing that this reads, and has itself
        /// waited for the preprocess.
        overlaps_previous: i32,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: self.side, rows: self.row_groups() * WARPGROUP_ROWS, columns: self.columns }
    }

    pub fn gradients(&self) -> Gradients {
        self.side.pick(Gradients::Queries, Gradients::KeysAndValues)
    }

    /// Deferring dP folds the score program's derivative into P, so nothing may need P's sign bit, or dS itself.
    pub fn can_defer_dp(&self) -> bool {
        !self.features.dropout && self.bias_gradient.is_none() && self.features.captured_gradients.is_none()
    }

    /// Whether dP's accumulator starts at −delta, so that no load and no addition stand between dP and dS.
    fn starts_dp_at_delta(&self) -> bool {
        self.side == Side::Keys && !self.paired && !self.features.dropout
    }

    /// The 64-column panels of dQaccum, or 0 without it.
    pub fn dq_panels(&self) -> usize {
        self.dq_warps.map_or(0, |_| self.shapes(WARPGROUP_ROWS)[QK].panels())
    }

    /// The register budget of a consumer thread.
    pub fn consumer_registers(&self) -> usize {
        match self.dq_warps {
            Some(DqWarps::Dedicated(dq_groups)) => {
                ((1 << 16) / hopper::WARPGROUP_THREADS - self.producer_registers - dq_groups) / self.warpgroups / 8 * 8
            }
            _ => roles::consumer_registers(self.warpgroups, self.producer_registers),
        }
    }

    /// The consumer warpgroups with rows of their own.
    fn row_groups(&self) -> usize {
        if self.paired { 1 } else { self.warpgroups }
    }

    /// The warpgroups that only compute dQ.
    fn dq_groups(&self) -> usize {
        matches!(self.dq_warps, Some(DqWarps::Dedicated(_))).into()
    }

    /// The values that each thread of a pair hands off in a step: P, and with softcap its derivative.
    fn handoff_values(&self) -> usize {
        usize::from(self.paired) * (1 + usize::from(self.features.has_score_derivative())) * self.columns / 2
    }

    fn shapes(&self, rows: usize) -> [TileShape; 2] {
        [self.dim, self.value_dim].map(|columns| TileShape { element: self.element, rows, columns })
    }

    /// One stage of `rows` tokens of two tensors.
    fn stage_bytes(&self, rows: usize) -> usize {
        self.shapes(rows).map(TileShape::bytes).iter().sum()
    }

    fn step_info_bytes(&self) -> usize {
        HEADER_BYTES + self.side.pick(0, RowStats::COUNT * 4 * self.columns)
    }

    pub fn shared_bytes(&self) -> usize {
        let (rows, columns) = (self.stage_bytes(WARPGROUP_ROWS), self.stage_bytes(self.columns));
        let between_groups = self.dq_warps.map_or(0, |dq_warps| DqReducer::bytes(dq_warps, self.dq_panels()))
            + Handoff::bytes(self.handoff_values());
        self.row_groups() * self.row_stages * rows
            + self.column_stages * (columns + self.step_info_bytes())
            + between_groups
            + BOOKKEEPING_BYTES
    }

    pub fn build(&self) -> Kernel {
        let name = self.side.pick("attention_backward_queries", "attention_backward_keys");
        let threads = roles::threads(self.warpgroups + self.dq_groups());
        undivided_ptx::build::<Arguments>(name, Target::Hopper, threads, |parameters, shared| {
            let cta = Cta::new(*self, parameters, shared);
            when(parameters.overlaps_previous.eq(0), hopper::griddep_wait);
            cta.run();
        })
    }
}

/// What accompanies a stage: a [`StepHeader`], then the queries' [`RowStats`] if queries are the columns.
#[derive(Clone, Copy)]
struct StepInfo {
    address: SharedPointer,
    columns: usize,
}

#[derive(Clone, Copy)]
struct StepHeader {
    /// The block's first column.
    column: I32,
    /// The query head.
    head: I32,
    partly_masked: I32,
    /// Whether any query has a nonzero [`RowStats::offset`].
    has_offsets: I32,
}

const HEADER_BYTES: usize = 16;

impl StepInfo {
    fn header(self) -> StepHeader {
        let [column, head, partly_masked, has_offsets] = self.address.load_vector();
        StepHeader { column, head, partly_masked, has_offsets }
    }

    fn stat(self, kind: usize, column: I32) -> SharedPointer {
        self.address + (column + kind * self.columns) * 4 + HEADER_BYTES
    }
}

/// The shared memory and pipelines of a thread block.
struct Cta<'a> {
    config: Config,
    parameters: &'a Parameters,
    block_info: BlockInfo<'a>,
    work_queue: WorkQueue<'a>,
    rows: RowBuffers<'a>,
    columns: Pipeline,
    step_infos: SharedPointer,
    reducer: Option<DqReducer>,
    handoff: Option<Handoff>,
    resident: [TmaTile; 2],
    streamed: [TmaTile; 2],
    gradients: [TmaTile; 2],
}

impl<'a> Cta<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { warpgroups, column_stages, row_stages, features, .. } = config;
        let block_info = BlockInfo { problem: &parameters.problem, features, tiling: config.tiling() };
        let (row_bytes, column_bytes) = (config.stage_bytes(WARPGROUP_ROWS), config.stage_bytes(config.columns));
        let row_buffers = shared.take("rows", config.row_groups() * row_stages * row_bytes, TileShape::ALIGNMENT);
        let column_buffers = shared.take("columns", column_stages * column_bytes, TileShape::ALIGNMENT);
        let reducer = config.dq_warps.map(|dq_warps| {
            DqReducer::new(shared, dq_warps, config.shapes(WARPGROUP_ROWS)[QK], parameters.dq_accum, features.orders_dq)
        });
        let consumer_warps = (warpgroups + config.dq_groups()) * WARPGROUP_WARPS;
        // The producers are `load_columns` and `load_step_info`.
        let arrivals = Arrivals { producers: 2, consumers: consumer_warps };
        let tma_tiles = |maps: [_; 2], rows| {
            let shapes = config.shapes(rows);
            [QK, VO].map(|at| TmaTile { tensor: maps[at], shape: shapes[at], offset: at * shapes[QK].bytes() })
        };
        Self {
            config,
            parameters,
            block_info,
            reducer,
            handoff: config.paired.then(|| Handoff::new(shared, config.handoff_values())),
            step_infos: shared.take("step infos", column_stages * config.step_info_bytes(), 16),
            work_queue: WorkQueue::new(shared, block_info, consumer_warps + WARPGROUP_WARPS - 1),
            rows: RowBuffers::new(shared, block_info, row_buffers, row_bytes, row_stages),
            columns: Pipeline::new(shared, column_buffers, column_bytes, column_stages, arrivals),
            resident: tma_tiles(parameters.resident, WARPGROUP_ROWS),
            streamed: tma_tiles(parameters.streamed, config.columns),
            gradients: tma_tiles(parameters.gradients, WARPGROUP_ROWS),
        }
    }

    /// Gives each warp its role.
    fn run(&self) {
        let (config, parameters, [inputs, results]) = (self.config, self.parameters, self.rows.pipelines());
        let mut pipelines = vec![self.work_queue.pipeline, inputs, self.columns, results];
        pipelines.extend(self.reducer.map(|reducer| reducer.pipeline));
        pipelines.extend(self.reducer.and_then(|reducer| reducer.staged));
        pipelines.extend(self.handoff.map(|handoff| handoff.pipeline));
        let tensors = [parameters.resident, parameters.streamed, parameters.gradients];
        let producers: [&dyn Fn(); WARPGROUP_WARPS] =
            [&|| self.load_columns(), &|| self.load_step_info(), &|| self.load_rows(), &|| self.store_gradients()];
        let (producers, compute, add) =
            (one_each(producers), |consumer| self.compute(consumer), |dq_warp| self.reduce_dq(dq_warp));
        let mut roles = vec![
            Role { warpgroups: 1, registers: config.producer_registers, run: &producers },
            Role { warpgroups: config.warpgroups, registers: config.consumer_registers(), run: &compute },
        ];
        if let Some(DqWarps::Dedicated(registers)) = config.dq_warps {
            roles.push(Role { warpgroups: 1, registers, run: &add });
        }
        roles::assign(&pipelines, tensors.as_flattened(), &roles);
    }

    fn compute(&self, consumer: Warp) {
        if !self.config.paired {
            return Consumer::new(self, consumer, self.config.gradients()).run();
        }
        let half = |gradients| {
            Consumer::new(self, Warp { warpgroup: 0.into(), warp: consumer.warp % WARPGROUP_WARPS }, gradients).run()
        };
        branch(consumer.warpgroup.eq(0), || half(Gradients::Values), || half(Gradients::Keys));
    }

    fn step_info(&self, stage: &Stage) -> StepInfo {
        let address = self.step_infos + stage.index * self.config.step_info_bytes();
        StepInfo { address, columns: self.config.columns }
    }

    fn row_stats(&self, work: &WorkTile, head: I32, query: I32) -> RowStats {
        RowStats::of_query(self.parameters.preprocess, &self.parameters.problem.geometry, &work.sequence, head, query)
    }

    /// Each consumer warpgroup's tile of K, for the work tile at `iteration`.
    fn key_tiles(&self, iteration: I32) -> [SharedTile; dq_accum::GROUPS] {
        std::array::from_fn(|group| self.resident[QK].tile(&self.rows.stage(iteration, group)))
    }

    fn dq_rows(&self, sequence: &Sequence, column: I32, head: I32) -> DqRows {
        let first = self.parameters.problem.geometry.row_number(sequence, head, column);
        DqRows { first, count: sequence.queries.length - column }
    }

    fn load_columns(&self) {
        let schedule = TileScheduler {
            cache: None,
            parameters: &self.parameters.schedule,
            block_info: self.block_info,
            mode: self.config.mode,
        };
        let (work_iteration, iteration, side) =
            (I32::variable(0), I32::variable(0), self.block_info.tiling.side.other());
        schedule.each_work_tile(|work| {
            self.work_queue.send(work_iteration, &WorkTile { steps: self.block_info.count(&work), ..work });
            work_iteration.set(work_iteration + 1);
            self.block_info.each_step(&work, |step| {
                let head = side.pick(step.head, work.kv_head);
                let address = TmaCoords::new(self.config.features.batching, side, &work.sequence, head, step.column);
                let stage = self.columns.stage(iteration);
                stage.wait_empty();
                tma::load(&stage, &self.streamed, address);
                iteration.set(iteration + 1);
            });
        });
        self.work_queue.end(work_iteration);
        schedule.close();
    }

    fn load_step_info(&self) {
        let (iteration, columns) = (I32::variable(0), self.config.columns);
        self.work_queue.each(|_, work| {
            self.block_info.each_step(work, |step| {
                let queries = (0..self.block_info.tiling.side.pick(0, columns)).step_by(warp::LANES);
                let own = queries.map(|first| (warp::lane() + first).min(columns - 1));
                let stats: Vec<_> = own.map(|at| (at, self.row_stats(work, step.head, step.column + at))).collect();
                let has_offsets = stats.iter().fold(Pred::from(false), |any, (_, stats)| any | stats.offset.ne(0.0));
                let flags = [step.partly_masked, warp::any(has_offsets)].map(|flag| flag.select(1, 0));
                let stage = self.columns.stage(iteration);
                let step_info = self.step_info(&stage);
                stage.wait_empty();
                when(elect_one(), || step_info.address.store_vector(&[step.column, step.head, flags[0], flags[1]]));
                for (at, stats) in stats {
                    (0..).zip(stats.to_array()).for_each(|(kind, stat)| step_info.stat(kind, at).store(stat));
                }
                warp::sync();
                stage.commit();
                iteration.set(iteration + 1);
            });
        });
    }

    fn load_rows(&self) {
        self.work_queue.each(|iteration, work| self.rows.load(iteration, work, &self.resident));
    }

    fn store_gradients(&self) {
        hopper::griddep_launch_dependents();
        let wanted = self.gradients.into_iter().zip(self.config.gradients().wanted());
        let stored: Vec<_> = wanted.filter_map(|(tile, is)| (is && !self.config.mode.splits).then_some(tile)).collect();
        let Parameters { dq_accum, dq_semaphores, .. } = *self.parameters;
        let staged = self.reducer.and_then(|reducer| reducer.staged);
        let order = staged.map(|staged| DqOrder::new(&self.config, staged, dq_accum, dq_semaphores));
        self.work_queue.each(|iteration, work| {
            if let Some(order) = &order {
                let (sequence, key_tile) = (&work.sequence, work.row / self.block_info.tiling.rows);
                self.block_info
                    .each_step(work, |step| order.add(self.dq_rows(sequence, step.column, step.head), key_tile));
                order.flush();
            }
            self.rows.store(iteration, work, &stored, |_, store| store());
        });
        // The next kernel waits only for this launch, so this one must not end before the previous one.
        hopper::griddep_wait();
    }

    fn reduce_dq(&self, dq_warp: Warp) {
        let (iteration, reducer) = (I32::variable(0), self.reducer.expect("dQ warps have a reducer"));
        self.work_queue.each(|work_iteration, work| {
            let keys = self.key_tiles(work_iteration);
            for_range(0, work.steps, 1, |_| {
                let stage = self.columns.stage(iteration);
                stage.wait_full();
                let StepHeader { column, head, .. } = self.step_info(&stage).header();
                let to = self.dq_rows(&work.sequence, warp::uniform(column), warp::uniform(head));
                warp::sync();
                stage.release();
                reducer.reduce(&DqStep { iteration, warp: dq_warp, keys, to: &|| to });
                iteration.set(iteration + 1);
            });
        });
        reducer.close();
    }
}
