//! The warps that compute. Each warpgroup owns 64 rows, or half of the values' columns where those are too many.
//!
//! They take the forward kernel's [`Steps`]. A tile may have none here, and a warpgroup no rows.

use undivided_ptx::hopper::{self, Stage, WARPGROUP_ROWS, wgmma, wgmma_accumulate, wgmma_batch, wgmma_wait};
use undivided_ptx::{Accumulator, Fragments, I32, Pred, Register, TileShape, branch, repeat, repeat_while, warp, when};

use super::{Block, GROUPS, Turns};
use crate::kernels::cached::decode;
use crate::kernels::cached::rows::{Rows, Strip};
use crate::kernels::cached::schedule::Piece;
use crate::kernels::hopper::ones::Ones;
use crate::kernels::hopper::roles::{PingPong, Warp};
use crate::kernels::hopper::row_sum::RowSum;
use crate::kernels::hopper::steps::{Running, Steps};
use crate::kernels::hopper::tracker::Tracker;
use crate::kernels::parts::softmax::{self, Softmax};
use crate::kernels::parts::two_level::TwoLevel;

/// The registers of a computing warp.
pub struct Consumer<'a> {
    block: &'a Block<'a>,
    tiles: &'a decode::Config,
    consumer: Warp,
    ping_pong: PingPong,
    /// Those of the scores that were started last; and their step, and the end of their piece.
    turns: Turns,
    step: I32,
    end: I32,
    strip: Strip,
    scores: Accumulator,
    weights: Fragments,
    /// The weighted values, and after them the weighted [`Ones`].
    sums: Accumulator,
    tracker: Tracker,
    two_level: TwoLevel,
}

impl<'a> Consumer<'a> {
    pub fn new(block: &'a Block<'a>, consumer: Warp) -> Self {
        let (tiles, scoring) = (&block.config.tiles, &block.parameters.scoring);
        let softmax = if block.config.has_ones { Softmax::given_sums(scoring, true) } else { Softmax::new(scoring) };
        let sums = Accumulator::new(block.config.sum_columns());
        let two_level = TwoLevel::new(tiles.features.flush_interval, tiles.keys, [(&sums, Some(&softmax))]);
        Self {
            block,
            tiles,
            consumer,
            ping_pong: PingPong::new(GROUPS, consumer),
            turns: Turns::new(-1),
            step: I32::unset(),
            end: I32::unset(),
            strip: Strip::new(tiles, softmax),
            scores: Accumulator::new(tiles.keys),
            weights: Fragments::new(tiles.element, tiles.keys),
            sums,
            tracker: Tracker::new(block.config.speculates),
            two_level,
        }
    }

    pub fn run(&self) {
        let (pieces, iteration) = (self.block.pieces, self.turns.piece);
        hopper::griddep_wait();
        repeat_while(
            || pieces.receive(iteration + 1),
            || {
                iteration.set(iteration + 1);
                let [has_rows, has_steps] = self.look_at(iteration);
                let compute = || {
                    self.open_rows();
                    when(has_steps, || self.decode());
                    self.close_rows(iteration);
                };
                branch(has_rows, compute, || {
                    when(has_steps, || self.stand_by());
                    pieces.release(iteration);
                });
            },
        );
        self.ping_pong.close();
    }

    fn piece(&self, iteration: I32) -> Piece {
        self.block.schedule.piece_from(self.block.pieces.read(iteration))
    }

    fn rows<'b>(&'b self, piece: &'b Piece) -> Rows<'b> {
        Rows::new(self.tiles, self.block.parameters, piece, self.consumer.warp)
    }

    /// Whether the warpgroup has rows in a piece, and whether that has steps.
    fn look_at(&self, iteration: I32) -> [Pred; 2] {
        let Piece { row, rows, steps: [first, end], .. } = self.piece(iteration);
        [rows - row - self.first_row(), end - first].map(|count| warp::uniform(count).gt(0))
    }

    /// Of the warpgroup, in the tile.
    fn first_row(&self) -> I32 {
        if self.tiles.slices == 1 { self.consumer.group * WARPGROUP_ROWS } else { 0.into() }
    }

    /// The steps of the piece, and of as many more as follow on from it. The last one's rows are left open.
    fn decode(&self) {
        self.enter_piece().wait_full();
        self.find_scores(false);
        // With one buffer, the next queries would keep the last values waiting.
        self.steps(self.block.config.query_stages > 1);
        cp_async_wait_all(&[self.value_stage(self.turns.keys)]);
        self.start_values(self.turns.keys);
        self.await_values(self.turns.keys);
    }

    /// A warpgroup with no rows in a tile only keeps its turns.
    fn stand_by(&self) {
        let pass = |slot: Stage| {
            slot.wait_full();
            slot.release();
        };
        pass(self.enter_piece());
        repeat(|| {
            let keys = self.next_keys();
            self.ping_pong.in_turn(|| {});
            pass(keys);
            if !self.tiles.mla {
                pass(self.value_stage(self.turns.keys));
            }
            self.has_next_step()
        });
    }

    /// Gives the slot of its queries.
    fn enter_piece(&self) -> Stage {
        let [first, end] = self.piece(self.turns.piece).steps.map(warp::uniform);
        self.step.set(first - 1);
        self.end.set(end);
        self.turns.queries.set(self.turns.queries + 1);
        self.query_stage()
    }

    fn next_keys(&self) -> Stage {
        self.step.set(self.step + 1);
        self.turns.keys.set(self.turns.keys + 1);
        self.block.keys.stage(self.turns.keys)
    }

    fn query_stage(&self) -> Stage {
        self.block.queries.stage(self.turns.queries)
    }

    fn value_stage(&self, iteration: I32) -> Stage {
        if self.tiles.mla { self.block.keys } else { self.block.values }.stage(iteration)
    }

    fn open_rows(&self) {
        self.rows(&self.piece(self.turns.piece)).open(0, &self.strip);
        let (softmax, columns) = (&self.strip.softmax, self.tiles.slice());
        self.sums.update(|cell, _| if cell.column < columns { 0.0.into() } else { softmax.first_total(cell.half) });
        self.two_level.start_tile();
    }

    /// Finds the next step's scores, and perhaps starts on the values of the step before.
    fn find_scores(&self, with_values: bool) {
        let (keys, before) = (self.next_keys(), self.turns.keys - 1);
        let values = (with_values && !self.tiles.mla).then(|| self.value_stage(before));
        cp_async_wait_all(&values.into_iter().chain([keys]).collect::<Vec<_>>());
        let queries = self.tiles.shapes()[0].at(self.query_stage().buffer).rows(self.first_row(), WARPGROUP_ROWS);
        self.ping_pong.in_turn(|| {
            wgmma_batch(|| wgmma(&self.scores, queries, self.tiles.shapes()[1].at(keys.buffer).transposed()));
            if with_values {
                self.start_values(before);
            }
        });
        let piece = self.piece(self.turns.piece);
        wgmma_wait(with_values.into());
        if !self.tiles.mla {
            keys.release();
        }
        when(!self.has_next_step(), || self.query_stage().release());
        self.rows(&piece).score(&self.strip, self.step * self.tiles.keys, &self.scores);
    }

    fn start_values(&self, iteration: I32) {
        self.running().prepare_sums();
        let (tiles, panels) = (self.tiles, self.tiles.slice() / TileShape::PANEL_COLUMNS);
        let first = if tiles.slices == 1 { 0.into() } else { self.consumer.group * panels };
        let values = tiles.shapes()[2].at(self.value_stage(iteration).buffer).panels(first, tiles.slice());
        wgmma_batch(|| match self.block.config.has_ones {
            true => Ones::wgmma_accumulate(&self.sums, &self.weights, values),
            false => wgmma_accumulate(&self.sums, &self.weights, values),
        });
    }

    fn await_values(&self, iteration: I32) {
        wgmma_wait(0);
        self.value_stage(iteration).release();
    }

    fn close_rows(&self, iteration: I32) {
        self.two_level.finish_tile();
        let piece = self.piece(iteration);
        let rows = self.rows(&piece);
        when(warp::any(rows.exist()), || {
            let mut summaries = self.strip.softmax.summarize();
            if self.block.config.has_ones {
                for (summary, total) in summaries.iter_mut().zip(Ones::totals(&self.sums)) {
                    summary.inverse = softmax::inverse(total);
                }
            }
            rows.finish(0, summaries, &self.sums.part(0, self.tiles.slice()));
        });
        self.block.pieces.release(iteration);
    }
}

impl Steps for Consumer<'_> {
    fn running(&self) -> Running<'_> {
        let Self { strip, scores, weights, sums, tracker, two_level, .. } = self;
        let row_sum = self.block.config.has_ones.then_some(RowSum::Ones);
        Running { softmax: &strip.softmax, scores, weights, sums, tracker, two_level, row_sum }
    }

    fn has_next_step(&self) -> Pred {
        (self.step + 1).lt(self.end)
    }

    fn wgmma(&self) {
        self.find_scores(true);
    }

    fn await_earlier_values(&self) {
        self.await_values(self.turns.keys - 1);
    }

    fn weigh(&self, scores: &Accumulator) {
        self.strip.softmax.weigh(scores);
    }

    fn run_on(&self, runs_on: Pred) {
        let iteration = self.turns.piece;
        when(self.block.pieces.receive(iteration + 1), || {
            let [has_rows, has_steps] = self.look_at(iteration + 1);
            runs_on.set(has_rows & has_steps);
        });
        when(runs_on, || {
            iteration.set(iteration + 1);
            self.enter_piece().wait_full();
            self.rows(&self.piece(iteration)).assign(0, &self.strip);
            self.wgmma();
            self.await_earlier_values();
            self.close_rows(iteration - 1);
            self.open_rows();
        });
    }
}

/// Waits until products may read `slots`, and all that the warp has waited for before.
fn cp_async_wait_all(slots: &[Stage]) {
    slots.iter().for_each(|slot| slot.wait_full());
    hopper::fence_proxy_async();
}
