//! The forward kernel's usual scheduler: a work tile is some queries of one head, against all the keys that they see.
//!
//! Each of the producer's four warps has one job: schedule and load K, load V, load Q, store O. All four use TMA.

use undivided_expr::Leaf;
use undivided_ptx::hopper::{self, Stage, WARPGROUP_WARPS, elect_one};
use undivided_ptx::launch::Address;
use undivided_ptx::{
    Accumulator, F32, I32, Pred, Register, SharedMemory, SharedPointer, SharedTile, branch, parameters, warp, when,
};

use super::consumer::{Results, Rows};
use super::kv_loader::KvLoader;
use super::stream_k::{StreamK, StreamKArguments};
use super::{Block, Config, ProducerArrivals};
use crate::kernels::helpers::eight_bit::ROW_NOTE_BYTES;
use crate::kernels::hopper::roles::{Warp, one_each};
use crate::kernels::hopper::row_buffers::RowBuffers;
use crate::kernels::hopper::tma::{TmaArguments, TmaTile};
use crate::kernels::hopper::work_queue::{self, WorkQueue};
use crate::kernels::parts::block_info::{BlockInfo, WorkTile};
use crate::kernels::parts::geometry::{Batching, ScoreCoords, Side};
use crate::kernels::parts::kv_cache::{KvCacheArguments, KvCacheParameters};
use crate::kernels::parts::masking::{BlockMasking, UnmaskedColumns};
use crate::kernels::parts::program::Group;
use crate::kernels::parts::scoring::{Scoring, ScoringParameters};
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::tile_scheduler::{SchedulerArguments, SchedulerMode, TileScheduler};
use crate::kernels::parts::{ProblemArguments, forward_pass};

parameters! {
    pub struct Arguments => Parameters {
        q: TmaArguments,
        k: TmaArguments,
        v: TmaArguments,
        out: TmaArguments,
        problem: ProblemArguments,
        schedule: SchedulerArguments,
        stream_k: StreamKArguments,
        /// Either may be null.
        lse: Address,
        statistics: Address,
    }
}

parameters! {
    /// A cache is a padded batch, whose key ranges come from the cache's lengths.
    pub struct CachedArguments => CachedParameters {
        main: Arguments,
        cache: KvCacheArguments,
    }
}

pub struct WholeTiles<'a> {
    block: Block<'a>,
    config: &'a Config,
    parameters: &'a Parameters,
    cache: Option<&'a KvCacheParameters>,
    block_info: BlockInfo<'a>,
    work_queue: WorkQueue<'a>,
    /// Of Q and O.
    buffers: RowBuffers<'a>,
    /// With a mask, a word for each stage of K: its first column, plus 1 if it is partly masked.
    notes: SharedPointer,
    stream_k: StreamK<'a>,
    q: TmaTile,
    k: TmaTile,
    v: TmaTile,
    out: TmaTile,
}

impl<'a> WholeTiles<'a> {
    pub fn new(
        config: &'a Config,
        parameters: &'a Parameters,
        cache: Option<&'a KvCacheParameters>,
        shared: &mut SharedMemory,
    ) -> Self {
        let arrivals = ProducerArrivals { queue_readers: WARPGROUP_WARPS - 1, kv: 1 };
        let block = Block::new(config, shared, work_queue::WORDS, arrivals);
        let block_info = BlockInfo { problem: &parameters.problem, features: config.features, tiling: config.tiling() };
        let (q_buffers, q_bytes) = (block.q_buffers, config.q_stage_bytes() / config.warpgroups);
        let tile = |tensor, shape| TmaTile { tensor, shape, offset: 0 };
        Self {
            work_queue: WorkQueue { queue: block.queue, block_info },
            block,
            config,
            parameters,
            cache,
            block_info,
            buffers: match config.stores_from_v() {
                true => RowBuffers::for_inputs(shared, block_info, q_buffers, q_bytes),
                false => RowBuffers::new(shared, block_info, q_buffers, q_bytes, config.query_stages),
            },
            notes: shared.take("notes", 4 * config.key_stages, 4),
            stream_k: StreamK::new(shared, &parameters.stream_k, config.warpgroups),
            q: tile(parameters.q, config.q_shape()),
            k: tile(parameters.k, config.k_shape()),
            v: tile(parameters.v, config.v_shape()),
            out: tile(parameters.out, config.out_shape()),
        }
    }

    pub fn run(&self) {
        let ([inputs, results], Parameters { q, k, v, out, .. }) = (self.buffers.pipelines(), *self.parameters);
        self.block.run(
            &[inputs, results, self.stream_k.saved],
            &[k, q, v, out],
            one_each([&|| self.schedule_and_load_k(), &|| self.load_v(), &|| self.load_q(), &|| self.store_out()]),
            |warp| HeadRows { tiles: self, warp, column: I32::unset(), clear: UnmaskedColumns::unset() },
        );
    }

    /// Only a dense schedule reads no memory, and so can be worked out while the previous launch still runs.
    fn schedules_early(&self) -> bool {
        self.config.features.batching == Batching::Dense && self.config.features.mask.is_none()
    }

    /// Where the keys are of a step at `column`: there, unless the tile [starts on the diagonal](crate::kernels::parts::Features::starts_on_diagonal).
    fn rotated(&self, work: &WorkTile, column: I32) -> I32 {
        let Config { features, keys, .. } = *self.config;
        if !features.starts_on_diagonal() {
            return column;
        }
        let offset = if features.score_reads(Leaf::Diagonal) { work.sequence.diagonal } else { 0.into() };
        let diagonal = (work.row + offset + (self.config.tiling().rows - 1)).max(0) / keys * keys;
        self.wrapped(column - (self.padded_keys() - keys - diagonal).max(0))
    }

    fn wrapped(&self, column: I32) -> I32 {
        (column.lt(0) & self.config.features.starts_on_diagonal()).select(column + self.padded_keys(), column)
    }

    fn padded_keys(&self) -> I32 {
        self.parameters.problem.geometry.tokens(Side::Keys).div_ceil(self.config.keys) * self.config.keys
    }

    /// Whether one of a work tile's stream-K fields is set.
    fn is_set(&self, field: I32) -> Pred {
        if self.config.features.allows_stream_k() { warp::uniform(field).ne(0) } else { false.into() }
    }

    fn kv_loader<'b>(&'b self, work: &'b WorkTile) -> KvLoader<'b> {
        KvLoader::new(self.config, &self.parameters.problem.geometry, self.cache, work)
    }

    fn schedule_and_load_k(&self) {
        let (features, block_info) = (self.config.features, self.block_info);
        let mode = SchedulerMode { stream_k: features.has_equal_tiles(), ..SchedulerMode::default() };
        let schedule = TileScheduler { parameters: &self.parameters.schedule, block_info, mode, cache: self.cache };
        // The previous launch may still use the counter.
        when(schedule.draws_first() | !self.schedules_early(), hopper::griddep_wait);
        let (sent, iteration) = (I32::variable(0), I32::variable(0));
        schedule.each_work_tile(|work| {
            // A tile that sees nothing takes one block beyond the keys: zeros, all masked.
            let (steps, void) = (block_info.count(&work), work.sequence.keys.length / self.config.keys + 1);
            let (min_block, max_block) =
                (steps.eq(0).select(void, work.min_block), steps.eq(0).select(void + 1, work.max_block));
            let work = WorkTile { min_block, max_block, steps: steps.max(1), ..work };
            self.work_queue.send(sent, &work);
            sent.set(sent + 1);
            hopper::griddep_wait();
            let loader = self.kv_loader(&work);
            block_info.each_step(&work, |step| {
                let (stage, pages) = (self.block.k.stage(iteration), loader.look_up(step.column));
                stage.wait_empty();
                if features.mask.is_some() {
                    let note = step.column + step.partly_masked.select(1, 0);
                    when(elect_one(), || (self.notes + stage.index * 4).store(note));
                }
                loader.load(&stage, self.k, self.rotated(&work, step.column), pages);
                self.let_first_loads_lead(iteration);
                iteration.set(iteration + 1);
            });
        });
        self.work_queue.end(sent);
        schedule.close();
    }

    fn load_v(&self) {
        hopper::griddep_wait();
        let iteration = I32::variable(0);
        self.work_queue.each(|received, work| {
            let (first_iteration, loader) = (iteration.now(), self.kv_loader(work));
            self.block_info.each_step(work, |step| {
                let (stage, pages) = (self.block.v.stage(iteration), loader.look_up(step.column));
                // A lone stage of Q can be refilled before a tile of one step has its V, and the wait would miss its phase.
                when(work.steps.gt(1) | self.config.stores_from_q(), || self.let_first_loads_lead(iteration));
                // The last tile's O must have left all stages by this tile's last step, since this O goes there too.
                for warpgroup in (0..self.config.warpgroups).filter(|_| self.config.stores_from_v()) {
                    let is_needed = (iteration - first_iteration).eq((work.steps - 1).min(warpgroup));
                    when(is_needed, || self.buffers.wait_until_returned(received, warpgroup));
                }
                stage.wait_empty();
                loader.load(&stage, self.v, self.rotated(work, step.column), pages);
                iteration.set(iteration + 1);
            });
        });
    }

    /// All blocks start at once, and the first wgmma needs only Q and one block of K. Later loads would hold those up.
    fn let_first_loads_lead(&self, iteration: I32) {
        when(iteration.eq(0), || self.buffers.stage(0.into(), 0).wait_full());
    }

    fn load_q(&self) {
        hopper::griddep_wait();
        self.work_queue.each(|received, work| {
            self.buffers.load(received, work, &[self.q]);
            when(self.is_set(work.resumes), || self.stream_k.relay(work));
        });
    }

    /// Brings the first tiles into L2 while the previous launch ends. L2 sees whatever that still writes.
    fn prefetch(&self) {
        let work = self.work_queue.read_uniform(0.into());
        let column = self.rotated(&work, (work.max_block - 1) * self.config.keys);
        let place = self.kv_loader(&work).place(column);
        when(elect_one(), || {
            self.k.prefetch(place);
            self.buffers.prefetch(&work, &[self.q]);
            self.v.prefetch(place);
        });
    }

    fn store_out(&self) {
        if self.schedules_early() {
            when(self.work_queue.receive(0.into()), || self.prefetch());
        }
        hopper::griddep_wait();
        hopper::griddep_launch_dependents();
        let kv_iteration = I32::variable(0);
        self.work_queue.each(|received, work| {
            let hands_over = self.is_set(work.hands_over);
            let dispatch =
                |warpgroup, store: &dyn Fn()| branch(hands_over, || self.stream_k.announce(work, warpgroup), store);
            if self.config.stores_from_v() {
                kv_iteration.set(kv_iteration + work.steps);
                let borrowed = |warpgroup| self.block.v.stage(kv_iteration + warpgroup);
                self.buffers.store_from(borrowed, received, work, &[self.out], dispatch);
            } else {
                self.buffers.store(received, work, &[self.out], dispatch);
            }
        });
    }
}

/// A consumer warp's 16 queries. It visits their blocks of keys from the last to the first.
struct HeadRows<'a> {
    tiles: &'a WholeTiles<'a>,
    warp: Warp,
    /// The first of the current block.
    column: I32,
    clear: UnmaskedColumns,
}

impl HeadRows<'_> {
    fn coords(&self, work: &WorkTile) -> ScoreCoords {
        ScoreCoords::new(Side::Queries, work.sequence, work.head, work.row + self.warp.row(), self.column)
    }

    /// One of the two words that [quantizing](crate::kernels::helpers::eight_bit) has noted for each of the thread's
    /// rows. It is 0 for tokens in no sequence.
    fn row_notes(&self, work: &WorkTile, word: i64) -> [F32; 2] {
        let (geometry, notes) = (&self.tiles.parameters.problem.geometry, Group::Scales.parameter::<Address>(0));
        self.coords(work).rows().map(|row| {
            let exists = row.lt(work.sequence.queries.length) & work.sequence.index.lt(geometry.sequences);
            let place = notes + geometry.row_number(&work.sequence, work.head, row) * ROW_NOTE_BYTES as i64 + 4 * word;
            F32::from_bits(place.load_bits_if(exists, 4))
        })
    }

    fn store(&self, received: I32, work: &WorkTile, results: &Results) {
        let WholeTiles { block, config, buffers, out, parameters, .. } = self.tiles;
        let mut summaries = results.summarize();
        let output_scales = forward_pass::output_scales(&parameters.problem, config.features, &summaries);
        let stage = if config.stores_from_v() {
            let stage = block.v.stage(results.kv_iteration + 1 + self.warp.warpgroup);
            stage.wait_empty();
            stage
        } else {
            buffers.stage(received, self.warp.warpgroup)
        };
        self.warp.store_rows(out.tile(&stage), &results.acc.part(0, config.value_dim), output_scales);
        buffers.finish(received, self.warp);
        if config.writes_lse {
            if config.is_8_bit() {
                summaries.iter_mut().zip(self.row_notes(work, 1)).for_each(|(row, lost)| row.lse = row.lse + lost);
            }
            let targets = [parameters.lse, parameters.statistics];
            forward_pass::store_lse(&parameters.problem, targets, &summaries, || self.coords(work));
        }
    }
}

impl Rows for HeadRows<'_> {
    const MAY_IDLE: bool = false;

    fn scoring(&self) -> &ScoringParameters {
        &self.tiles.parameters.problem.scoring
    }

    fn exist(&self, _: I32) -> Pred {
        true.into()
    }

    fn begin(&self, received: I32) -> I32 {
        let (WholeTiles { config, parameters, .. }, work) = (self.tiles, self.tiles.work_queue.read(received));
        let steps = warp::uniform(work.steps);
        let end = warp::uniform(work.max_block) * config.keys;
        self.column.set(match config.features.starts_on_diagonal() {
            true => warp::uniform(self.tiles.rotated(&work, end - config.keys)) + config.keys,
            false => end,
        });
        let band = parameters.problem.geometry.band(config.features.bounds, Side::Queries, &work.sequence);
        self.clear.set(&band, work.row + self.warp.row());
        steps
    }

    fn q(&self, received: I32) -> (Stage, SharedTile) {
        let stage = self.tiles.buffers.stage(received, self.warp.warpgroup);
        (stage, self.tiles.q.tile(&stage))
    }

    fn query_scales(&self, received: I32) -> [F32; 2] {
        self.row_notes(&self.tiles.work_queue.read(received), 0).map(|scale| scale * self.scoring().unit_log2)
    }

    fn advance(&self) {
        self.column.set(self.tiles.wrapped(self.column - self.tiles.config.keys));
    }

    fn score(&self, received: I32, k: &Stage, scores: &Accumulator, wait: impl FnOnce()) {
        let (problem, Config { features, keys, .. }) = (&self.tiles.parameters.problem, *self.tiles.config);
        let partly_masked = features.mask.map_or(false.into(), |_| {
            let note = warp::uniform((self.tiles.notes + k.index * 4).load());
            self.column.set(note & !1);
            warp::sync();
            (note & 1).ne(0)
        });
        let coords = || self.coords(&self.tiles.work_queue.read(received));
        let scoring = Scoring::new(problem, features, &coords(), scores);
        let on_edge = self.clear.miss(features, self.column, keys);
        let masking = BlockMasking::new(problem, features, [on_edge, partly_masked], keys, coords);
        wait();
        scoring.apply(scores);
        masking.hide(problem, features, scores, coords);
    }

    fn drop_out(&self, received: I32, probs: &Accumulator) {
        let coords = || self.coords(&self.tiles.work_queue.read(received));
        forward_pass::drop_out(&self.tiles.parameters.problem, self.tiles.config.features, probs, coords);
    }

    fn reset(&self, received: I32, softmax: &Softmax) {
        let WholeTiles { config, parameters, work_queue, .. } = self.tiles;
        forward_pass::reset_rows(&parameters.problem, config.features, softmax, &work_queue.read(received));
    }

    fn resume(&self, received: I32, results: &Results) {
        let work = self.tiles.work_queue.read(received);
        when(self.tiles.is_set(work.resumes), || {
            results.restore(|state| self.tiles.stream_k.restore(&work, self.warp, state));
        });
    }

    fn epilogue(&self, received: I32, results: &Results) {
        let work = self.tiles.work_queue.read(received);
        let hand_over = || {
            self.tiles.stream_k.save(&work, self.warp, &results.state());
            self.tiles.buffers.leave(received, self.warp);
        };
        branch(self.tiles.is_set(work.hands_over), hand_over, || self.store(received, &work, results));
    }
}
