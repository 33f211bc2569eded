//! The warps that compute. Each warpgroup owns 64 queries, and takes [`Steps`] through their keys.

use undivided_ptx::hopper::{self, OperandA, Stage, wgmma, wgmma_accumulate, wgmma_batch, wgmma_wait};
use undivided_ptx::{Accumulator, Cell, F32, Fragments, I32, Pred, Register, branch, repeat_while, warp, when};

use super::{Block, Config, Parameters};
use crate::kernels::hopper::ones::Ones;
use crate::kernels::hopper::roles::{PingPong, Warp};
use crate::kernels::hopper::steps::{Running, Steps};
use crate::kernels::hopper::tracker::Tracker;
use crate::kernels::parts::block_info::WorkTile;
use crate::kernels::parts::geometry::{ScoreCoords, Side};
use crate::kernels::parts::masking::{self, ClearColumns};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::{self, Softmax};
use crate::kernels::parts::two_level::TwoLevel;
use crate::kernels::parts::weights;

/// The registers of a computing warp.
pub struct Consumer<'a> {
    block: &'a Block<'a>,
    consumer: Warp,
    /// The turn of the item, and of the block of keys, whose scores were started last.
    work_iteration: I32,
    key_iteration: I32,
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
    ping_pong: PingPong,
}

impl<'a> Consumer<'a> {
    pub fn new(block: &'a Block<'a>, consumer: Warp) -> Self {
        let Config { element, dim, keys, queries_in_registers, row_sum, summarizes, features, .. } = block.config;
        let scoring = &block.parameters.problem.scoring;
        let softmax = if row_sum.is_some() { Softmax::given_sums(scoring, summarizes) } else { Softmax::new(scoring) };
        let sums = Accumulator::new(block.config.sum_columns());
        Self {
            block,
            consumer,
            work_iteration: I32::variable(0),
            key_iteration: I32::variable(-1),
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
            ping_pong: PingPong::new(block.config.groups, consumer),
        }
    }

    pub fn run(&self) {
        let (work_queue, work_iteration) = (&self.block.work_queue, self.work_iteration);
        hopper::griddep_wait();
        repeat_while(
            || work_queue.receive(work_iteration),
            || {
                self.first_step();
                self.steps(self.block.config.query_stages > 1);
                self.last_step();
                work_iteration.set(work_iteration + 1);
            },
        );
        self.ping_pong.close();
    }

    fn first_step(&self) {
        self.open_rows();
        self.take_queries();
        self.start_scores(self.next_keys());
        self.finish_scores(0);
    }

    fn last_step(&self) {
        self.start_values(self.key_iteration);
        self.await_values(self.key_iteration);
        self.close_rows(self.work_iteration);
    }

    fn work(&self) -> WorkTile {
        self.block.work_queue.read(self.work_iteration)
    }

    fn coords(&self, work: &WorkTile) -> ScoreCoords {
        ScoreCoords::new(Side::Queries, work.sequence, work.head, work.row + self.consumer.row(), self.column)
    }

    fn take_queries(&self) {
        let Block { config, parameters, rows, q, .. } = self.block;
        let work = self.work();
        self.remaining.set(warp::uniform(work.steps));
        self.column.set(warp::uniform(work.high) * config.keys);
        let band = parameters.problem.geometry.band(config.features.bounds, Side::Queries, &work.sequence);
        self.clear.set(&band, work.row + self.consumer.row());
        let stage = rows.stage(self.work_iteration, self.consumer.group);
        stage.wait_full();
        if let Some(queries) = &self.queries {
            self.consumer.rows_of(q.tile(&stage)).load_into(queries);
            warp::sync();
        }
    }

    fn next_keys(&self) -> Stage {
        self.key_iteration.set(self.key_iteration + 1);
        self.remaining.set(self.remaining - 1);
        self.column.set(self.column - self.block.config.keys);
        let stage = self.block.keys.stage(self.key_iteration);
        stage.wait_full();
        stage
    }

    fn start_scores(&self, keys: Stage) {
        let Block { rows, q, k, .. } = self.block;
        let in_shared_memory = || q.tile(&rows.stage(self.work_iteration, self.consumer.group)).into();
        let queries = self.queries.as_ref().map_or_else(in_shared_memory, OperandA::from);
        wgmma_batch(|| wgmma(&self.scores, queries, k.tile(&keys).transposed()));
    }

    fn start_values(&self, iteration: I32) {
        let stage = self.block.values.stage(iteration);
        stage.wait_full();
        self.running().prepare_sums();
        let values = self.block.v.tile(&stage);
        wgmma_batch(|| match self.block.config.has_ones() {
            true => Ones::wgmma_accumulate(&self.sums, &self.weights, values),
            false => wgmma_accumulate(&self.sums.part(0, values.shape.columns), &self.weights, values),
        });
    }

    fn await_values(&self, iteration: I32) {
        wgmma_wait(0);
        self.block.values.stage(iteration).release();
    }

    /// Waits for the products q·k, and turns them into scores.
    fn finish_scores(&self, pending_wgmmas: usize) {
        let (problem, Config { features, keys, .. }) = (&self.block.parameters.problem, self.block.config);
        let stage = self.block.keys.stage(self.key_iteration);
        let partly_masked = features.mask.map_or(false.into(), |_| {
            let note = warp::uniform((self.block.notes + stage.index * 4).load());
            self.column.set(note & !1);
            warp::sync();
            (note & 1).ne(0)
        });
        let coords = || self.coords(&self.work());
        let scoring = Scoring::new(problem, features, &coords(), &self.scores);
        wgmma_wait(pending_wgmmas);
        stage.release();
        let frees_queries = self.remaining.eq(0) & self.block.config.borrows_values();
        when(frees_queries, || self.block.rows.stage(self.work_iteration, self.consumer.group).release());
        scoring.apply(&self.scores);
        let on_edge = self.clear.miss(features, self.column, keys);
        masking::hide(problem, features, &self.scores, [on_edge, partly_masked], coords);
    }

    /// All that a row needs to go on in another block.
    fn state(&self) -> Vec<F32> {
        [&self.softmax.state(), self.sums.registers()].concat()
    }

    fn open_rows(&self) {
        let (Block { config, parameters, stream_k, .. }, work) = (self.block, self.work());
        weights::open_rows(&parameters.problem, config.features, &self.softmax, &work);
        let first = |cell: Cell| match config.row_sum {
            Some(row_sum) if cell.column >= config.value_dim => row_sum.share(self.softmax.first_total(cell.half)),
            _ => 0.0.into(),
        };
        let resume = || {
            stream_k.restore(&work, self.consumer, &self.state());
            self.softmax.note_offsets();
        };
        self.sums.update(|cell, _| first(cell));
        self.two_level.start_tile();
        when(self.block.shares(work.resumes), resume);
    }

    fn close_rows(&self, iteration: I32) {
        let Block { work_queue, rows, stream_k, .. } = self.block;
        self.two_level.finish_tile();
        let work = work_queue.read(iteration);
        let save = || {
            stream_k.save(&work, self.consumer, &self.state());
            rows.leave(iteration, self.consumer);
        };
        branch(self.block.shares(work.hands_over), save, || self.write_rows(iteration, &work));
        work_queue.release(iteration);
    }

    fn write_rows(&self, iteration: I32, work: &WorkTile) {
        let (Block { config, rows, out, .. }, Parameters { problem, lse, statistics, .. }) =
            (self.block, self.block.parameters);
        let summaries = self.softmax.summarize();
        let factors = match config.row_sum {
            Some(row_sum) => row_sum.totals(&self.sums).map(softmax::inverse),
            None => weights::factors(problem, config.features, &summaries),
        };
        let stage = if config.borrows_values() {
            let stage = self.block.values.stage(self.key_iteration + 1 + self.consumer.group);
            stage.wait_empty();
            stage
        } else {
            rows.stage(iteration, self.consumer.group)
        };
        self.consumer.store_rows(out.tile(&stage), &self.sums.part(0, config.value_dim), factors);
        rows.finish(iteration, self.consumer);
        if config.summarizes {
            weights::write_rows(problem, [*lse, *statistics], &summaries, || self.coords(work));
        }
    }
}

impl Steps for Consumer<'_> {
    fn running(&self) -> Running<'_> {
        let Self { softmax, scores, weights, sums, tracker, two_level, .. } = self;
        Running { softmax, scores, weights, sums, tracker, two_level, row_sum: self.block.config.row_sum }
    }

    fn has_next_step(&self) -> Pred {
        self.remaining.gt(0)
    }

    fn wgmma(&self) {
        let keys = self.next_keys();
        self.ping_pong.in_turn(|| {
            self.start_scores(keys);
            self.start_values(self.key_iteration - 1);
        });
        self.finish_scores(1);
    }

    fn await_earlier_values(&self) {
        self.await_values(self.key_iteration - 1);
    }

    fn weigh(&self, scores: &Accumulator) {
        let (problem, features) = (&self.block.parameters.problem, self.block.config.features);
        weights::weigh(problem, features, &self.softmax, scores, || self.coords(&self.work()));
    }

    fn run_on(&self, runs_on: Pred) {
        runs_on.set(self.block.work_queue.receive(self.work_iteration + 1));
        when(runs_on, || {
            self.work_iteration.set(self.work_iteration + 1);
            self.take_queries();
            self.wgmma();
            self.await_earlier_values();
            self.close_rows(self.work_iteration - 1);
            self.open_rows();
        });
    }
}
