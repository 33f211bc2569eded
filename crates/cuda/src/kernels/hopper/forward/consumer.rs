//! The consumer warpgroups' mainloop.
//!
//! A step issues S = Q·Kᵀ for one block and O += P·V for the block before, and then runs the softmax of S while
//! another warpgroup has the tensor cores. With two stages of Q, a tile's last P·V and the next tile's first Q·Kᵀ are
//! one step too, so the pipeline does not drain between tiles.

use undivided_ptx::hopper::{self, OperandA, Stage, wgmma, wgmma_accumulate, wgmma_batch, wgmma_wait};
use undivided_ptx::{
    Accumulator, Cell, F32, Fragments, I32, Pred, Register, SharedTile, TileShape, branch, e4m3, repeat, repeat_while,
    warp, when,
};

use super::Block;
use super::block_softmax::{BlockSoftmax, finish_reading};
use super::lazy_max::LazyMax;
use super::row_sum::RowSum;
use crate::kernels::hopper::roles::{PingPong, Warp};
use crate::kernels::parts::scoring::ScoringParameters;
use crate::kernels::parts::softmax::{self, RowSummary, Softmax};
use crate::kernels::parts::two_level::TwoLevel;

/// A consumer warp's rows of the work tiles: all of the mainloop that depends on the scheduler. `work` counts the
/// entries of the block's queue.
pub trait Rows {
    /// Whether a warpgroup may have no rows in a tile. It then [idles](Consumer::idle).
    const MAY_IDLE: bool;

    fn scoring(&self) -> &ScoringParameters;

    fn exist(&self, work: I32) -> Pred;

    /// Starts on a tile. Returns its number of steps, which is at least 1.
    fn begin(&self, work: I32) -> I32;

    /// The stage of a tile's Q, and the warpgroup's part of it.
    fn q(&self, work: I32) -> (Stage, SharedTile);

    /// Gets a Q that has arrived ready for the wgmmas.
    fn prepare_q(&self, _work: I32) {}

    /// For 8-bit queries: the scales of the thread's two rows, times the softmax's in octaves.
    fn query_scales(&self, _work: I32) -> [F32; 2] {
        unreachable!("only whole tiles have 8-bit queries")
    }

    /// Moves on to the tile's next block of keys.
    fn advance(&self);

    /// Turns Q·Kᵀ into masked scores, in place. Loads for that start before `wait`, which waits for the wgmma.
    fn score(&self, work: I32, k: &Stage, scores: &Accumulator, wait: impl FnOnce());

    fn drop_out(&self, _work: I32, _probs: &Accumulator) {}

    /// Resets the softmax, to the sinks if there are any.
    fn reset(&self, work: I32, softmax: &Softmax);

    /// Loads the state of a tile that another block has begun.
    fn resume(&self, _work: I32, _results: &Results) {}

    fn epilogue(&self, work: I32, results: &Results);
}

/// A tile's rows, while no P·V is in flight.
pub struct Results<'a> {
    softmax: &'a Softmax,
    block_softmax: Option<&'a BlockSoftmax>,
    /// O before normalizing, and then the columns of any row sum.
    pub acc: &'a Accumulator,
    row_sum: Option<RowSum>,
    /// The iteration of the K and V pipelines that was started last.
    pub kv_iteration: I32,
}

impl Results<'_> {
    /// The variables from which the rows can go on in another block.
    pub fn state(&self) -> Vec<F32> {
        [&self.block_softmax.map_or_else(|| self.softmax.state(), BlockSoftmax::state), self.acc.registers()].concat()
    }

    /// Sets the [state](Self::state) by `load`.
    pub fn restore(&self, load: impl FnOnce(&[F32])) {
        load(&self.state());
        if self.block_softmax.is_none() {
            self.softmax.note_offsets();
        }
    }

    pub fn summarize(&self) -> [RowSummary; 2] {
        if let Some(softmax) = self.block_softmax {
            return softmax.summarize();
        }
        let mut summaries = self.softmax.summarize();
        for (summary, sum) in summaries.iter_mut().zip(self.row_sum.iter().flat_map(|it| it.totals(self.acc))) {
            summary.inverse = softmax::inverse(sum);
        }
        summaries
    }
}

/// The registers of a consumer warp.
pub struct Consumer<'a, R> {
    block: &'a Block<'a>,
    warp: Warp,
    /// The work tile, and the iteration of the K pipeline, whose Q·Kᵀ was issued last.
    work: I32,
    kv_iteration: I32,
    /// The steps that this tile has after that one.
    remaining: I32,
    rows: R,
    q: Option<Fragments>,
    scores: Accumulator,
    probs: Fragments,
    softmax: Softmax,
    acc: Accumulator,
    max: LazyMax,
    /// In 8 bits, it takes the place of `softmax` and `max`.
    block_softmax: Option<BlockSoftmax>,
    two_level: TwoLevel,
    ping_pong: PingPong,
}

impl<'a, R: Rows> Consumer<'a, R> {
    pub fn new(block: &'a Block<'a>, warp: Warp, rows: impl FnOnce() -> R) -> Self {
        let (config, rows) = (block.config, rows());
        let softmax = match config.row_sum {
            Some(_) => Softmax::with_rounded_sums(rows.scoring(), config.writes_lse),
            None => Softmax::new(rows.scoring()),
        };
        let acc = Accumulator::new(config.accumulator_columns());
        Self {
            block,
            warp,
            work: I32::variable(0),
            kv_iteration: I32::variable(-1),
            remaining: I32::unset(),
            rows,
            q: config.queries_in_registers.then(|| Fragments::new(config.elements.q, config.dim)),
            scores: Accumulator::new(config.keys),
            probs: Fragments::new(config.elements.v, config.keys),
            two_level: TwoLevel::new(config.features.flush_interval, config.keys, [(&acc, Some(&softmax))]),
            softmax,
            acc,
            max: LazyMax::new(config.speculates),
            block_softmax: config.is_8_bit().then(BlockSoftmax::new),
            ping_pong: PingPong::new(config.warpgroups, warp),
        }
    }

    pub fn run(&self) {
        hopper::griddep_wait();
        repeat_while(
            || self.block.queue.receive(self.work),
            || {
                branch(self.rows.exist(self.work), || self.attend(), || self.idle());
                self.work.set(self.work + 1);
            },
        );
        self.ping_pong.close();
    }

    /// A tile, and all that follow it without a break.
    fn attend(&self) {
        self.reset_rows();
        self.begin_tile();
        self.rows.prepare_q(self.work);
        let k = self.next_k(false);
        // An idle warpgroup cannot tell whether the other one runs on from its last tile, so then all steps take turns.
        if R::MAY_IDLE {
            self.ping_pong.in_turn(|| self.issue_qk(&k))
        } else {
            self.issue_qk(&k)
        }
        self.finish_qk(0);

        // Whether S is yet to be tracked by the general code: a tile's first block, or one after a wrong guess.
        let untracked = Pred::unset();
        repeat(|| {
            if let Some(softmax) = &self.block_softmax {
                self.make_8_bit_probs(softmax, finish_reading);
            } else {
                self.max.track_any(&self.softmax, &self.scores, self.softmax.has_max());
                self.exponentiate_copy();
            }
            untracked.set(false);
            repeat_while(|| self.remaining.gt(0) & !untracked, || untracked.set(self.step()));
            // With one stage of Q, the next tile's Q would keep the last P·V waiting.
            when(!untracked & (self.block.config.query_stages > 1), || self.step_into_next_tile(untracked));
            untracked
        });

        if self.is_gathered() {
            self.v_stage(self.kv_iteration).wait_full();
            hopper::fence_proxy_async();
        }
        self.issue_pv(self.kv_iteration);
        self.finish_pv(self.kv_iteration);
        self.close_rows(self.work);
    }

    /// Returns whether it has left S untracked.
    fn step(&self) -> Pred {
        let Self { softmax, max, scores, probs, .. } = self;
        self.issue_both();
        if let Some(softmax) = &self.block_softmax {
            self.make_8_bit_probs(softmax, || self.finish_pv(self.kv_iteration - 1));
            return false.into();
        }
        when(!max.speculates, || max.track(softmax, scores));
        if !max.may_speculate() {
            // ptxas keeps the multiply-adds before the wait, and rounds between the exponentials after it.
            self.exponentiate(scores);
            self.finish_pv(self.kv_iteration - 1);
            probs.round_from(scores, |_, prob| prob);
            return false.into();
        }
        // Each warp decides alone whether it speculates, but all of a warpgroup must wait at one instruction.
        self.finish_pv(self.kv_iteration - 1);
        let untracked = Pred::variable(false);
        let guess = || untracked.set(max.speculate(softmax, scores, probs));
        branch(max.speculates, guess, || {
            self.exponentiate_copy();
            max.note_probs(softmax, probs);
        });
        untracked
    }

    /// `finish_pv` frees P's registers, and must [`finish_reading`]: K stays until then, so that a step has one fence.
    fn make_8_bit_probs(&self, softmax: &BlockSoftmax, finish_pv: impl FnOnce()) {
        let peaks = softmax.take_logarithms(&self.scores);
        finish_pv();
        self.block.k.stage(self.kv_iteration).release();
        self.probs.pack_from(&self.scores, e4m3::pack_logarithms);
        softmax.weigh(peaks, &self.acc);
    }

    /// If there is a next tile with rows, sets `has_next`, and takes this tile's last step and that one's first as one.
    fn step_into_next_tile(&self, has_next: Pred) {
        has_next.set(self.block.queue.receive(self.work + 1));
        when(has_next & R::MAY_IDLE, || has_next.set(self.rows.exist(self.work + 1)));
        when(has_next, || {
            self.work.set(self.work + 1);
            self.begin_tile();
            self.rows.prepare_q(self.work);
            self.issue_both();
            self.finish_pv(self.kv_iteration - 1);
            self.close_rows(self.work - 1);
            self.reset_rows();
        });
    }

    /// A warpgroup without rows only keeps the barriers going.
    fn idle(&self) {
        self.begin_tile();
        self.rows.q(self.work).0.release();
        repeat(|| {
            let k = self.next_k(false);
            self.ping_pong.in_turn(|| {});
            k.release();
            if !self.block.config.is_mla() {
                let v = self.v_stage(self.kv_iteration);
                v.wait_full();
                v.release();
            }
            self.remaining.gt(0)
        });
        self.block.queue.release(self.work);
    }

    fn begin_tile(&self) {
        self.remaining.set(self.rows.begin(self.work));
        if let Some(softmax) = &self.block_softmax {
            softmax.set_query_scales(self.rows.query_scales(self.work));
        }
        let (stage, tile) = self.rows.q(self.work);
        stage.wait_full();
        if let Some(q) = &self.q {
            self.warp.rows_of(tile).load_into(q);
            warp::sync();
        }
    }

    /// Whether cp.async may have filled the stages. wgmma may then read them only after a proxy fence.
    fn is_gathered(&self) -> bool {
        self.block.config.split_kv().is_some()
    }

    fn v_stage(&self, iteration: I32) -> Stage {
        if self.block.config.is_mla() { self.block.k } else { self.block.v }.stage(iteration)
    }

    /// Waits for the next block of K. Where that needs a fence, the fence also covers the V before it, if there is one.
    fn next_k(&self, has_earlier_v: bool) -> Stage {
        self.kv_iteration.set(self.kv_iteration + 1);
        self.remaining.set(self.remaining - 1);
        self.rows.advance();
        if self.is_gathered() && has_earlier_v && !self.block.config.is_mla() {
            self.v_stage(self.kv_iteration - 1).wait_full();
        }
        let stage = self.block.k.stage(self.kv_iteration);
        stage.wait_full();
        if self.is_gathered() {
            hopper::fence_proxy_async();
        }
        stage
    }

    /// Leaves the next block's scores, and the P·V of the block before in flight.
    fn issue_both(&self) {
        let k = self.next_k(true);
        self.ping_pong.in_turn(|| {
            self.issue_qk(&k);
            self.issue_pv(self.kv_iteration - 1);
        });
        self.finish_qk(1);
    }

    fn issue_qk(&self, k: &Stage) {
        if let Some(softmax) = &self.block_softmax {
            return wgmma_batch(|| softmax.issue_qk(self.rows.q(self.work).1, self.block.k_tile(k)));
        }
        let q = self.q.as_ref().map_or_else(|| self.rows.q(self.work).1.into(), OperandA::from);
        wgmma_batch(|| wgmma(&self.scores, q, self.block.k_tile(k).transposed()));
    }

    fn finish_qk(&self, pending_wgmmas: usize) {
        let (config, k) = (self.block.config, self.block.k.stage(self.kv_iteration));
        self.rows.score(self.work, &k, &self.scores, || {
            wgmma_wait(pending_wgmmas);
            if let Some(softmax) = &self.block_softmax {
                softmax.take_scores(self.block.k_tile(&k), &self.scores);
            } else if !config.is_mla() {
                k.release();
            }
            when(self.remaining.eq(0) & !config.stores_from_q(), || self.rows.q(self.work).0.release());
        });
    }

    /// In a step, the rescaling of O hides under Q·Kᵀ.
    fn issue_pv(&self, iteration: I32) {
        let (Self { softmax, max, probs, acc, .. }, config) = (self, self.block.config);
        let stage = self.v_stage(iteration);
        if !self.is_gathered() {
            stage.wait_full();
        }
        if let Some(softmax) = &self.block_softmax {
            return wgmma_batch(|| softmax.issue_pv(probs, self.block.v_tile(&stage)));
        }
        max.rescale.apply(acc);
        if let Some(row_sum) = config.row_sum {
            row_sum.count(acc, probs);
            softmax.note_sums(row_sum.totals(acc));
        }
        max.prepare(softmax);
        self.two_level.step();
        let (mut v, columns) = (self.block.v_tile(&stage), config.out_columns());
        if columns < config.value_dim {
            v = v.panels(self.warp.warpgroup * (columns / TileShape::PANEL_COLUMNS), columns);
        }
        wgmma_batch(|| match config.row_sum {
            Some(RowSum::Ones) => RowSum::accumulate_with_ones(acc, probs, v),
            _ => wgmma_accumulate(&acc.part(0, columns), probs, v),
        });
    }

    fn finish_pv(&self, iteration: I32) {
        let wait = || {
            wgmma_wait(0);
            self.v_stage(iteration).release();
        };
        match &self.block_softmax {
            Some(softmax) => softmax.add_block(self.block.v_tile(&self.v_stage(iteration)), &self.acc, wait),
            None => wait(),
        }
    }

    /// Turns tracked scores into probabilities, in place.
    fn exponentiate(&self, scores: &Accumulator) {
        self.softmax.exponentiate(scores);
        self.rows.drop_out(self.work, scores);
    }

    /// Makes P from a copy of S. In place, ptxas would keep all of P in f32, for a wrong guess that cannot follow.
    fn exponentiate_copy(&self) {
        let copy = Accumulator::new(self.scores.columns());
        copy.update(|cell, _| self.scores.at(cell));
        self.exponentiate(&copy);
        self.probs.round_from(&copy, |_, prob| prob);
    }

    fn reset_rows(&self) {
        let config = self.block.config;
        match &self.block_softmax {
            Some(softmax) => softmax.reset(),
            None => self.rows.reset(self.work, &self.softmax),
        }
        let first = |cell: Cell| match config.row_sum {
            Some(row_sum) if cell.column >= config.out_columns() => row_sum.share(self.softmax.first_sum(cell.half)),
            _ => F32::from(0.0),
        };
        self.acc.update(|cell, _| first(cell));
        self.two_level.start_tile();
        self.rows.resume(self.work, &self.results());
    }

    fn results(&self) -> Results<'_> {
        let (Self { softmax, acc, kv_iteration, .. }, row_sum) = (self, self.block.config.row_sum);
        Results { softmax, block_softmax: self.block_softmax.as_ref(), acc, row_sum, kv_iteration: *kv_iteration }
    }

    fn close_rows(&self, work: I32) {
        self.two_level.finish_tile();
        self.rows.epilogue(work, &self.results());
        self.block.queue.release(work);
    }
}
