//! Attention forward, in the manner of FlashAttention-2.
//!
//! A thread block loads its Q tile. For each block of keys it computes S = Q·Kᵀ, runs the online softmax, and
//! accumulates O += P·V. Then it normalizes O, and stores it and the LSE.
//!
//! K and V have one buffer each: V loads during Q·Kᵀ, and the next K during the softmax and P·V. Where two thread
//! blocks share an SM, one's softmax overlaps the other's mma.

use undivided_ptx::ampere::{Operand, OperandA, cp_async_wait_all, mma_accumulate};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Float, Fragments, SharedTile, Target, TileShape, grid, parameters, repeat_while, when,
};

use super::global_tile::TokenArguments;
use super::{MTile, WarpLayout, zeros};
use crate::kernels::parts::block_info::{BlockInfo, Cursor, Tiling, WorkTile};
use crate::kernels::parts::geometry::{ScoreCoords, Side};
use crate::kernels::parts::masking::BlockMasking;
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::tile_scheduler::{SchedulerArguments, SchedulerMode, TileScheduler};
use crate::kernels::parts::two_level::TwoLevel;
use crate::kernels::parts::{Features, ProblemArguments, forward_pass};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16. Wide values take a launch for each slice of their columns.
    pub dim: usize,
    pub value_dim: usize,
    pub layout: WarpLayout,
    /// Keys in a block.
    pub keys: usize,
    /// See [`mma_accumulate`]. It is 0 for 16-bit elements.
    pub in_flight: usize,
    pub features: Features,
}

parameters! {
    pub struct Arguments => Parameters {
        q: TokenArguments,
        k: TokenArguments,
        v: TokenArguments,
        out: TokenArguments,
        problem: ProblemArguments,
        schedule: SchedulerArguments,
        /// Either may be null.
        lse: Address,
        statistics: Address,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: Side::Queries, rows: self.layout.rows(), columns: self.keys }
    }

    /// Of queries, keys and values.
    fn shapes(&self) -> [TileShape; 3] {
        [(self.layout.rows(), self.dim), (self.keys, self.dim), (self.keys, self.value_dim)]
            .map(|(rows, columns)| TileShape { element: self.element, rows, columns })
    }

    pub fn shared_bytes(&self) -> usize {
        self.shapes().map(TileShape::bytes).iter().sum()
    }

    pub fn build(&self) -> Kernel {
        let (name, threads) = ("attention_forward_mma", self.layout.threads());
        undivided_ptx::build::<Arguments>(name, Target::Ampere, threads, |parameters, shared| {
            let block_info = BlockInfo { problem: &parameters.problem, features: self.features, tiling: self.tiling() };
            let tiles = self.shapes().map(|shape| shape.at(shared.take("tiles", shape.bytes(), TileShape::ALIGNMENT)));
            let mode = SchedulerMode { single_tile: true, ..SchedulerMode::default() };
            let schedule = TileScheduler { cache: None, parameters: &parameters.schedule, block_info, mode };
            schedule.each_work_tile(|work| Mainloop::new(*self, parameters, block_info, tiles, &work).run());
        })
    }
}

/// The state of a warp during one work tile.
struct Mainloop<'a> {
    config: Config,
    parameters: &'a Parameters,
    /// Q, K and V.
    tiles: [SharedTile; 3],
    work: &'a WorkTile,
    cursor: Cursor<'a>,
    m_tiles: Vec<(MTile, Softmax)>,
    out: Vec<Accumulator>,
    two_level: TwoLevel,
}

impl<'a> Mainloop<'a> {
    fn new(
        config: Config,
        parameters: &'a Parameters,
        block_info: BlockInfo<'a>,
        tiles: [SharedTile; 3],
        work: &'a WorkTile,
    ) -> Self {
        let open = |m_tile| {
            let softmax = Softmax::new(&block_info.problem.scoring);
            forward_pass::reset_rows(block_info.problem, config.features, &softmax, work);
            (m_tile, softmax)
        };
        let m_tiles: Vec<_> =
            config.layout.m_tiles(&block_info, work, config.layout.own_row()).into_iter().map(open).collect();
        let out = zeros(config.layout.m_tiles, config.value_dim);
        let accs = out.iter().zip(m_tiles.iter().map(|(_, softmax)| Some(softmax)));
        let two_level = TwoLevel::new(config.features.flush_interval, config.keys, accs);
        two_level.start_tile();
        Self { config, parameters, tiles, work, cursor: Cursor::new(block_info, work), m_tiles, out, two_level }
    }

    fn run(&self) {
        let WorkTile { sequence, head, row, .. } = *self.work;
        // No sync is needed: the previous work tile's last barrier followed its last read of Q and K.
        when(self.cursor.has_step, || {
            let queries = self.parameters.q.of(sequence.batch, sequence.queries, head);
            queries.start_load(self.config.layout, self.tiles[0], row);
            self.load_keys();
        });
        repeat_while(|| self.cursor.has_step, || self.step());
        self.two_level.finish_tile();
        self.finish();
    }

    fn load_keys(&self) {
        let keys = self.parameters.k.of(self.work.sequence.batch, self.work.sequence.keys, self.work.kv_head);
        keys.start_load(self.config.layout, self.tiles[1], self.cursor.step().column);
    }

    fn step(&self) {
        let Config { element, layout, keys, in_flight, features, .. } = self.config;
        let (problem, step, [q, k, v]) = (&self.parameters.problem, self.cursor.step(), self.tiles);
        let WorkTile { sequence, head, kv_head, .. } = *self.work;
        let coords = |m_tile: &MTile| ScoreCoords::new(Side::Queries, sequence, head, m_tile.row, step.column);

        cp_async_wait_all();
        grid::sync_block();
        self.parameters.v.of(sequence.batch, sequence.keys, kv_head).start_load(layout, v, step.column);
        let scores = zeros(layout.m_tiles, keys);
        let queries = q.rows(layout.own_row(), layout.warp_rows());
        mma_accumulate(&scores, OperandA::Shared(queries.into()), Operand::from(k).transposed(), in_flight);

        cp_async_wait_all();
        grid::sync_block();
        self.cursor.advance();
        when(self.cursor.has_step, || self.load_keys());
        let mut probabilities = Vec::new();
        for (((m_tile, softmax), scores), out) in self.m_tiles.iter().zip(&scores).zip(&self.out) {
            let (scoring, rounded) =
                (Scoring::new(problem, features, &coords(m_tile), scores), Fragments::new(element, keys));
            let edges = [m_tile.clear.miss(features, step.column, keys), step.partly_masked];
            let masking = BlockMasking::new(problem, features, edges, keys, || coords(m_tile));
            scoring.apply(scores);
            masking.hide(problem, features, scores, || coords(m_tile));
            let rescale = softmax.track(scores);
            softmax.exponentiate(scores);
            forward_pass::drop_out(problem, features, scores, || coords(m_tile));
            rounded.round_from(scores, |_, prob| prob);
            rescale.apply(out);
            probabilities.push(rounded);
        }
        mma_accumulate(&self.out, OperandA::Registers(&probabilities), v.into(), in_flight);
        self.two_level.step();
    }

    fn finish(&self) {
        let (Parameters { problem, out, lse, statistics, .. }, WorkTile { sequence, head, .. }) =
            (self.parameters, *self.work);
        let out = out.of(sequence.batch, sequence.queries, head);
        for ((m_tile, softmax), accs) in self.m_tiles.iter().zip(&self.out) {
            let summaries = softmax.summarize();
            let coords = || ScoreCoords::new(Side::Queries, sequence, head, m_tile.row, 0.into());
            forward_pass::store_lse(problem, [*lse, *statistics], &summaries, coords);
            let output_scales = forward_pass::output_scales(problem, self.config.features, &summaries);
            out.store(self.config.element, m_tile.row, 0.into(), accs, output_scales);
        }
    }
}
