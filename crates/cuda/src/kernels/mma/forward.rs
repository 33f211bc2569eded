//! Attention forward.
//!
//! Keys and values have one buffer each, and take turns: a block's values load while its scores are computed, and
//! the next block's keys while its values are weighed. Where two thread blocks share a multiprocessor, one's softmax
//! runs under the other's products.

use undivided_ptx::ampere::{Operand, OperandA, cp_async_wait_all, mma_accumulate};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Float, Fragments, SharedTile, Target, TileShape, grid, parameters, repeat_while, when,
};

use super::tokens::TokenArguments;
use super::{Strip, Team, zeros};
use crate::kernels::parts::block_info::{BlockInfo, Cursor, Tiling, WorkTile};
use crate::kernels::parts::geometry::{ScoreCoords, Side};
use crate::kernels::parts::masking;
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::two_level::TwoLevel;
use crate::kernels::parts::{Features, ProblemArguments, weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16. Wide values take a launch for each slice of their columns.
    pub dim: usize,
    pub value_dim: usize,
    pub team: Team,
    /// In a block.
    pub keys: usize,
    /// See [`mma_accumulate`]. It is 0 for 16-bit elements.
    pub at_once: usize,
    pub features: Features,
}

parameters! {
    pub struct Arguments => Parameters {
        q: TokenArguments,
        k: TokenArguments,
        v: TokenArguments,
        out: TokenArguments,
        problem: ProblemArguments,
        schedule: ScheduleArguments,
        /// Either may be null.
        lse: Address,
        statistics: Address,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: Side::Queries, rows: self.team.rows(), columns: self.keys }
    }

    /// Of queries, keys and values.
    fn shapes(&self) -> [TileShape; 3] {
        [(self.team.rows(), self.dim), (self.keys, self.dim), (self.keys, self.value_dim)]
            .map(|(rows, columns)| TileShape { element: self.element, rows, columns })
    }

    pub fn shared_bytes(&self) -> usize {
        self.shapes().map(TileShape::bytes).iter().sum()
    }

    pub fn build(&self) -> Kernel {
        let (name, threads) = ("attention_forward_mma", self.team.threads());
        undivided_ptx::build::<Arguments>(name, Target::Ampere, threads, |parameters, shared| {
            let block_info = BlockInfo { problem: &parameters.problem, features: self.features, tiling: self.tiling() };
            let tiles = self.shapes().map(|shape| shape.at(shared.take("tiles", shape.bytes(), TileShape::ALIGNMENT)));
            let schedule = Schedule {
                parameters: &parameters.schedule,
                block_info,
                scheme: Scheme { direct: true, ..Scheme::default() },
            };
            schedule.each_work_tile(|work| Consumer::new(*self, parameters, block_info, tiles, &work).run());
        })
    }
}

/// The registers of a warp through one item.
struct Consumer<'a> {
    config: Config,
    parameters: &'a Parameters,
    tiles: [SharedTile; 3],
    work: &'a WorkTile,
    cursor: Cursor<'a>,
    strips: Vec<(Strip, Softmax)>,
    out: Vec<Accumulator>,
    two_level: TwoLevel,
}

impl<'a> Consumer<'a> {
    fn new(
        config: Config,
        parameters: &'a Parameters,
        block_info: BlockInfo<'a>,
        tiles: [SharedTile; 3],
        work: &'a WorkTile,
    ) -> Self {
        let open = |strip| {
            let softmax = Softmax::new(&block_info.problem.scoring);
            weights::open_rows(block_info.problem, config.features, &softmax, work);
            (strip, softmax)
        };
        let strips: Vec<_> =
            config.team.strips(&block_info, work, config.team.own_row()).into_iter().map(open).collect();
        let out = zeros(config.team.strips, config.value_dim);
        let accumulators = out.iter().zip(strips.iter().map(|(_, softmax)| Some(softmax)));
        let two_level = TwoLevel::new(config.features.flush_interval, config.keys, accumulators);
        two_level.start_tile();
        Self { config, parameters, tiles, work, cursor: Cursor::new(block_info, work), strips, out, two_level }
    }

    fn run(&self) {
        let WorkTile { sequence, head, row, .. } = *self.work;
        // The previous item's last barrier came after its last use of queries and keys.
        when(self.cursor.has_step, || {
            let queries = self.parameters.q.of(sequence.batch, sequence.queries, head);
            queries.start_load(self.config.team, self.tiles[0], row);
            self.load_keys();
        });
        repeat_while(|| self.cursor.has_step, || self.step());
        self.two_level.finish_tile();
        self.finish();
    }

    fn load_keys(&self) {
        let keys = self.parameters.k.of(self.work.sequence.batch, self.work.sequence.keys, self.work.kv_head);
        keys.start_load(self.config.team, self.tiles[1], self.cursor.step().column);
    }

    fn step(&self) {
        let Config { element, team, keys, at_once, features, .. } = self.config;
        let (problem, step, [q, k, v]) = (&self.parameters.problem, self.cursor.step(), self.tiles);
        let WorkTile { sequence, head, kv_head, .. } = *self.work;
        let coords = |strip: &Strip| ScoreCoords::new(Side::Queries, sequence, head, strip.row, step.column);

        cp_async_wait_all();
        grid::sync_block();
        self.parameters.v.of(sequence.batch, sequence.keys, kv_head).start_load(team, v, step.column);
        let scores = zeros(team.strips, keys);
        let queries = q.rows(team.own_row(), team.warp_rows());
        mma_accumulate(&scores, OperandA::Shared(queries.into()), Operand::from(k).transposed(), at_once);

        cp_async_wait_all();
        grid::sync_block();
        self.cursor.advance();
        when(self.cursor.has_step, || self.load_keys());
        let mut weights = Vec::new();
        for (((strip, softmax), scores), out) in self.strips.iter().zip(&scores).zip(&self.out) {
            let (scoring, rounded) =
                (Scoring::new(problem, features, &coords(strip), scores), Fragments::new(element, keys));
            let edges = [strip.clear.miss(features, step.column, keys), step.partly_masked];
            scoring.apply(scores);
            masking::hide(problem, features, scores, edges, || coords(strip));
            let rescale = softmax.track(scores);
            weights::weigh(problem, features, softmax, scores, || coords(strip));
            rounded.round_from(scores, |_, weight| weight);
            rescale.apply(out);
            weights.push(rounded);
        }
        mma_accumulate(&self.out, OperandA::Registers(&weights), v.into(), at_once);
        self.two_level.step();
    }

    fn finish(&self) {
        let (Parameters { problem, out, lse, statistics, .. }, WorkTile { sequence, head, .. }) =
            (self.parameters, *self.work);
        let out = out.of(sequence.batch, sequence.queries, head);
        for ((strip, softmax), sums) in self.strips.iter().zip(&self.out) {
            let (summaries, corner) = (softmax.summarize(), [strip.row, 0.into()]);
            let coords = || ScoreCoords::new(Side::Queries, sequence, head, corner[0], corner[1]);
            weights::write_rows(problem, [*lse, *statistics], &summaries, coords);
            out.store(self.config.element, corner, sums, weights::factors(problem, self.config.features, &summaries));
        }
    }
}
