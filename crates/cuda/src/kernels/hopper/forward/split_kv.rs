//! The forward kernel's scheduler for few queries on a long cache: [split-KV](crate::kernels::cached::split_kv) over
//! tiles of [packed GQA heads](crate::kernels::cached::pack_gqa), as in the decode kernel.
//!
//! All four producer warps follow the schedule, and each [gathers](super::gather) a share of every tile. Consumers
//! store O, or a partial result, straight from their registers.

use undivided_ptx::grid::NamedBarrier;
use undivided_ptx::hopper::{self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::{
    Accumulator, Float, I32, Pred, Register, SharedMemory, SharedTile, Target, TileShape, ampere, grid, parameters,
    warp, when,
};

use super::consumer::{Results, Rows};
use super::gather::Gather;
use super::{Block, Config, Elements, ProducerArrivals, SplitKv};
use crate::kernels::cached::combine::SplitTile;
use crate::kernels::cached::pack_gqa::{PackedRows, PackedTile, RowState, Sums};
use crate::kernels::cached::split_kv::{Split, SplitKvScheduler};
use crate::kernels::cached::{fp8, scales};
use crate::kernels::hopper::roles::Warp;
use crate::kernels::hopper::tma::TmaArguments;
use crate::kernels::mma::WarpLayout;
use crate::kernels::parts::scoring::ScoringParameters;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::{cached, helpers};

parameters! {
    pub struct SplitArguments => SplitParameters {
        main: cached::Arguments,
        /// Of K and V, if TMA can read them.
        maps: [TmaArguments; 2],
    }
}

impl Config {
    pub fn packed_tile(&self, split: SplitKv) -> PackedTile {
        let SplitKv { dim, value_dim, group, stored, slices, batch_invariant, .. } = split;
        let warp_layout = WarpLayout { warps: self.warpgroups * WARPGROUP_WARPS / slices, m_tiles: 1 };
        let Self { elements: Elements { out: element, .. }, keys, features, .. } = *self;
        PackedTile { element, stored, dim, value_dim, group, warp_layout, slices, keys, batch_invariant, features }
    }
}

pub struct SplitTiles<'a> {
    pub(super) block: Block<'a>,
    pub(super) tile: PackedTile,
    pub(super) parameters: &'a SplitParameters,
    scheduler: SplitKvScheduler<'a>,
    /// A stage holds a whole tile's Q.
    pub(super) q: Pipeline,
}

impl<'a> SplitTiles<'a> {
    pub fn new(config: &'a Config, split: SplitKv, parameters: &'a SplitParameters, shared: &mut SharedMemory) -> Self {
        // cp.async makes each thread arrive.
        let arrivals = Arrivals { producers: WARPGROUP_THREADS, consumers: config.warpgroups * WARPGROUP_WARPS };
        let producer = ProducerArrivals { queue_readers: 0, kv: arrivals.producers };
        let (block, tile) = (Block::new(config, shared, Split::WORDS, producer), config.packed_tile(split));
        let q = Pipeline::new(shared, block.q_buffers, config.q_stage_bytes(), config.query_stages, arrivals);
        Self { block, tile, parameters, scheduler: tile.scheduler(&parameters.main, true), q }
    }

    pub fn run(&self) {
        let rows = |warp| GqaRows { tiles: self, warp, key_block: I32::unset(), state: RowState::new(&self.tile) };
        self.block.run(&[self.q], &self.parameters.maps, |producer| self.produce(producer.warp), rows);
    }

    pub(super) fn q_shape(&self) -> TileShape {
        TileShape { rows: self.tile.warp_layout.rows(), ..self.block.config.q_shape() }
    }

    fn produce(&self, warp: I32) {
        let (queue, sent, gather) = (self.block.queue, I32::variable(0), Gather::new(self, warp));
        helpers::griddep_sync(Target::Hopper);
        self.note(true.into(), SplitTile::none());
        self.scheduler.each_split(|split| {
            // A split that sees nothing takes one block beyond the keys: zeros, all masked.
            let ([first, end], void) = (split.steps, split.cached.sequence.keys.length / self.tile.keys + 1);
            let steps = [first.lt(end).select(first, void), first.lt(end).select(end, void + 1)];
            let split = Split { steps, ..*split };
            when(warp.eq(0), || queue.send(sent, &split.words()));
            gather.load(&split, sent);
            sent.set(sent + 1);
            self.note(split.partials.is_first & split.partials.splits.gt(1), SplitTile::of(&split));
        });
        when(warp.eq(0), || queue.end(sent));
        ampere::cp_async_wait_all();
    }

    /// Tells the combine kernel which tile this block began and left unfinished. With batch invariance there may be
    /// several, so each row has a record instead.
    fn note(&self, test: Pred, tile: SplitTile) {
        let writes = test & grid::thread().eq(0) & !self.tile.batch_invariant;
        when(writes, || tile.store(&self.parameters.main.partial, grid::block()));
    }
}

/// A consumer warp's 16 rows, each a query of some head. It visits their blocks of keys from the first to the last.
struct GqaRows<'a> {
    tiles: &'a SplitTiles<'a>,
    warp: Warp,
    key_block: I32,
    state: RowState,
}

impl GqaRows<'_> {
    fn split(&self, received: I32) -> Split {
        self.tiles.scheduler.split_from(self.tiles.block.queue.read(received))
    }

    fn of<'b>(&'b self, split: &'b Split) -> PackedRows<'b> {
        PackedRows::new(&self.tiles.tile, &self.tiles.parameters.main, split, self.warp.warp)
    }

    /// Of the warpgroup, in the tile.
    fn first_row(&self) -> I32 {
        if self.tiles.tile.slices == 1 { self.warp.warpgroup * WARPGROUP_ROWS } else { 0.into() }
    }
}

impl Rows for GqaRows<'_> {
    const MAY_IDLE: bool = true;

    fn scoring(&self) -> &ScoringParameters {
        &self.tiles.parameters.main.scoring
    }

    fn exist(&self, received: I32) -> Pred {
        let Split { row, rows, .. } = self.split(received);
        warp::uniform(rows - row - self.first_row()).gt(0)
    }

    fn begin(&self, received: I32) -> I32 {
        let split = self.split(received);
        let [first, end] = split.steps.map(warp::uniform);
        self.key_block.set(first - 1);
        self.of(&split).assign(0, &self.state);
        end - first
    }

    fn q(&self, received: I32) -> (Stage, SharedTile) {
        let stage = self.tiles.q.stage(received);
        (stage, self.tiles.q_shape().at(stage.buffer).rows(self.first_row(), WARPGROUP_ROWS))
    }

    fn prepare_q(&self, received: I32) {
        let (config, slices) = (self.tiles.block.config, self.tiles.tile.slices);
        if self.tiles.tile.stored != Float::E4m3 {
            return;
        }
        let split = self.split(received);
        let k_scale = scales::load(scales::KEYS, split.cached.sequence.index, split.kv_head);
        let gains = (config.elements.q != config.elements.out).then(|| {
            // Of the warpgroups that share these rows. Ping-pong has the numbers before it.
            let number = self.first_row() / WARPGROUP_ROWS + (1 + config.warpgroups);
            let barrier = NamedBarrier { number, threads: slices * WARPGROUP_THREADS };
            let mut q = self.warp.rows_of(self.q(received).1);
            q.shape.element = config.elements.out;
            let gains = fp8::query_gains(q);
            when((slices > 1).into(), || barrier.sync());
            when(self.warp.warpgroup.eq(0) | (slices == 1), || fp8::convert_queries(q, gains));
            hopper::fence_proxy_async();
            barrier.sync();
            gains
        });
        self.state.set_factors(k_scale, gains);
    }

    fn advance(&self) {
        self.key_block.set(self.key_block + 1);
    }

    fn score(&self, received: I32, _: &Stage, scores: &Accumulator, wait: impl FnOnce()) {
        let split = self.split(received);
        wait();
        // Only the decode kernel takes a bias or a boolean mask.
        self.of(&split).score(&self.state, self.key_block * self.tiles.tile.keys, Default::default(), scores);
    }

    fn reset(&self, received: I32, softmax: &Softmax) {
        self.of(&self.split(received)).reset(0, softmax);
    }

    fn epilogue(&self, received: I32, results: &Results) {
        let split = self.split(received);
        let (rows, tile) = (self.of(&split), &self.tiles.tile);
        when(warp::any(rows.exist()), || {
            if tile.batch_invariant {
                rows.record(0);
            }
            let (acc, factor) = (&results.acc.part(0, tile.slice()), rows.scale(scales::VALUES));
            rows.finish(0, results.summarize(), Sums { acc, factor, in_fours: false });
        });
    }
}
