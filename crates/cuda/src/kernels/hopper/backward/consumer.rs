//! The consumer warpgroups: the mainloop over a work tile's blocks, and the epilogue.
//!
//! One step computes S and dP, turns S into P, starts dV += Pᵀ·dO, finds dS, and starts dK += dSᵀ·Q (or dQ += dS·K).

use undivided_ptx::hopper::{self, OperandA, Stage, wgmma, wgmma_accumulate, wgmma_batch, wgmma_wait};
use undivided_ptx::{Accumulator, F32, Fragments, I32, SharedTile, for_range, keep_alive, warp, when};

use super::dq_accum::{DqReducer, DqStep, DqWarps};
use super::handoff::Handoff;
use super::{Cta, Parameters, StepHeader};
use crate::kernels::helpers::preprocess::RowStats;
use crate::kernels::hopper::roles::Warp;
use crate::kernels::parts::geometry::{QK, ScoreCoords, Side, VO};
use crate::kernels::parts::masking::{BlockMasking, UnmaskedColumns};
use crate::kernels::parts::probabilities::{BlockStats, Gradients, Probabilities, StatsSource};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::two_level::TwoLevel;

/// Consumers that compute dQ do so this many steps late, so that neither waits for the other's dS.
const DQ_LAG: usize = 2;

/// The state of a consumer warp.
pub struct Consumer<'a> {
    cta: &'a Cta<'a>,
    consumer: Warp,
    gradients: Gradients,
    iteration: I32,
    /// The column and the head of the step before the last, and of the last. Their dQ is yet to be reduced.
    pending: [[I32; 2]; DQ_LAG],
    /// dQ or dK at [`QK`], and dV at [`VO`].
    accs: [Option<Accumulator>; 2],
}

/// What stays the same through a work tile.
struct Rows {
    iteration: I32,
    resident: [SharedTile; 2],
    /// The warp's rows of the first `register_tiles` resident tiles, as wgmma's A operand.
    fragments: Vec<Fragments>,
    clear: UnmaskedColumns,
    /// The pipeline iteration of its first step.
    first_iteration: I32,
    /// Of the thread's two rows, if rows are queries.
    stats: Option<[RowStats; 2]>,
}

/// One block of columns.
struct Step<'a> {
    rows: &'a Rows,
    stage: Stage,
    header: StepHeader,
    /// One of the [`RowStats`], by index, for each score.
    stats: &'a dyn Fn(usize) -> Vec<F32>,
}

impl<'a> Consumer<'a> {
    pub fn new(cta: &'a Cta<'a>, consumer: Warp, gradients: Gradients) -> Self {
        let accs = [QK, VO].map(|at| gradients.wanted()[at].then(|| Accumulator::new(cta.resident[at].shape.columns)));
        let (iteration, pending) = (I32::variable(0), [[0; 2]; DQ_LAG].map(|place| place.map(I32::variable)));
        Self { cta, consumer, gradients, iteration, pending, accs }
    }

    pub fn run(&self) {
        let Cta { config, parameters, reducer, .. } = self.cta;
        self.cta.work_queue.each(|iteration, work| {
            let (side, warp_row) = (config.side, work.row + self.consumer.row());
            let clear = UnmaskedColumns::unset();
            clear.set(&parameters.problem.geometry.band(config.features.bounds, side, &work.sequence), warp_row);
            let own_rows = ScoreCoords::new(side, work.sequence, work.head, warp_row, 0.into()).rows();
            let stats = (side == Side::Queries).then(|| own_rows.map(|row| self.cta.row_stats(work, work.head, row)));
            self.accs.iter().flatten().for_each(Accumulator::clear);
            let stage = self.cta.rows.stage(iteration, self.consumer.warpgroup);
            stage.wait_full();
            let resident = self.cta.resident.map(|tile| tile.tile(&stage));
            let fragments = resident[..config.register_tiles].iter().map(|&tile| self.load_fragments(tile)).collect();
            let rows = Rows { iteration, resident, fragments, clear, first_iteration: self.iteration.now(), stats };
            let accs = self.accs.iter().flatten().map(|accs| (accs, None));
            let two_level = TwoLevel::new(config.features.flush_interval, config.columns, accs);
            two_level.start_tile();
            for_range(0, work.steps, 1, |_| {
                self.step(&rows);
                two_level.step();
            });
            for (&tile, fragments) in resident.iter().zip(&rows.fragments) {
                // Without a use after the loop, ptxas 13.0 may give their registers to another wgmma in it.
                keep_alive(|| self.consumer.rows_of(tile).store(fragments));
            }
            if let Some(reducer) = self.own_reducer() {
                for_range((self.iteration - DQ_LAG).max(rows.first_iteration), self.iteration, 1, |late| {
                    let place =
                        [0, 1].map(|at| late.eq(self.iteration - 1).select(self.pending[1][at], self.pending[0][at]));
                    self.with_dq_step(&rows, late, place, |step| reducer.reduce(step));
                });
            }
            reducer.inspect(|reducer| when(work.steps.gt(0), || reducer.wait_reduced(self.iteration - 1)));
            two_level.finish_tile();
            self.finish(iteration);
        });
        self.own_reducer().inspect(|reducer| reducer.close());
    }

    fn load_fragments(&self, tile: SharedTile) -> Fragments {
        let fragments = Fragments::new(tile.shape.element, tile.shape.columns);
        self.consumer.rows_of(tile).load_into(&fragments);
        fragments
    }

    /// The dQ reducer, if the consumers run it themselves.
    fn own_reducer(&self) -> Option<DqReducer> {
        self.cta.reducer.filter(|_| self.cta.config.dq_warps == Some(DqWarps::Consumers))
    }

    /// Gives `reduce` this warp's work on the dQ of the step at `iteration`.
    fn with_dq_step(&self, rows: &Rows, iteration: I32, [column, head]: [I32; 2], reduce: impl FnOnce(&DqStep)) {
        let to = || self.cta.dq_rows(&self.cta.work_queue.read(rows.iteration).sequence, column, head);
        reduce(&DqStep { iteration, warp: self.consumer, keys: self.cta.key_tiles(rows.iteration), to: &to });
    }

    /// The handoff, if this warp's group of the pair computes `role`.
    fn handoff_of(&self, role: Gradients) -> Option<Handoff> {
        self.cta.handoff.filter(|_| self.gradients == role)
    }

    /// Which of the [`RowStats`] there are registers to load before the step's wgmmas.
    fn early_stat(&self) -> Option<usize> {
        let config = self.cta.config;
        if config.paired {
            return Some(if self.gradients == Gradients::Values { RowStats::SHIFT } else { RowStats::MINUS_DELTA });
        }
        (self.own_reducer().is_some() && !config.stores_ds_first).then_some(RowStats::SHIFT)
    }

    fn step(&self, rows: &Rows) {
        let Cta { config, parameters, streamed, reducer, handoff, .. } = self.cta;
        let (stage, scores) = (self.cta.columns.stage(self.iteration), Accumulator::new(config.columns));
        let [sender, receiver] = [Gradients::Values, Gradients::Keys].map(|role| self.handoff_of(role));
        stage.wait_full();

        // A load from shared memory queues behind running wgmmas, so load first where registers allow.
        let step_info = self.cta.step_info(&stage);
        let arrays = std::array::from_fn(|kind| step_info.stat(kind, 0.into()));
        let stats =
            rows.stats.map_or(StatsSource::Shared { arrays, has_offsets: false.into() }, StatsSource::Registers);
        let header = (reducer.is_some() || handoff.is_some()).then(|| step_info.header());
        let start = |at: usize, result: &Accumulator| {
            let left = rows.fragments.get(at).map_or(rows.resident[at].into(), OperandA::from);
            let gemm = if at == VO && config.starts_dp_at_delta() { wgmma_accumulate } else { wgmma };
            wgmma_batch(|| gemm(result, left, streamed[at].tile(&stage).transposed()));
        };
        let start_s = || start(QK, &scores);
        if let Some(reducer) = self.own_reducer() {
            let late = self.iteration - DQ_LAG;
            let is_due = late.ge(rows.first_iteration);
            self.with_dq_step(rows, late, self.pending[0], |step| reducer.reduce_under(start_s, step, is_due));
        }
        let loaded = self.early_stat().map(|kind| (kind, stats.each(kind, &scores)));
        let stats =
            |kind| loaded.clone().filter(|it| it.0 == kind).map_or_else(|| stats.each(kind, &scores), |it| it.1);
        let new_dp = || {
            let dp = self.accs[QK].as_ref().map(|_| Accumulator::new(config.columns))?;
            if config.starts_dp_at_delta() {
                let minus_deltas = stats(RowStats::MINUS_DELTA);
                dp.update(|cell, _| minus_deltas[cell.index()]);
            }
            Some(dp)
        };
        // If dP were set just after S has started, ptxas would wait for S (C7517).
        let dp = (!config.defers_dp).then(new_dp);
        if self.own_reducer().is_none() && receiver.is_none() {
            start_s();
        }
        let start_dp = |dp: Option<Accumulator>| dp.inspect(|dp| start(VO, dp));
        let gradients = dp.map(start_dp);
        let step = Step { rows, stage, header: header.unwrap_or_else(|| step_info.header()), stats: &stats };

        let probabilities = match receiver {
            Some(handoff) => Probabilities::from_values(
                &parameters.problem,
                config.features,
                &handoff.receive(self.iteration),
                &scores,
            ),
            None => self.probabilities(&step, &scores),
        };
        sender.inspect(|handoff| handoff.send(self.iteration, &probabilities.to_values()));
        self.accumulate(&step, (probabilities, &scores), || gradients.unwrap_or_else(|| start_dp(new_dp())));
        receiver.inspect(|handoff| handoff.release(self.iteration));
        wgmma_wait(0);
        warp::sync();
        stage.release();
        if self.own_reducer().is_some() {
            let ([older, newer], own) = (self.pending, [step.header.column, step.header.head]);
            for at in 0..2 {
                older[at].set(newer[at]);
                newer[at].set(own[at]);
            }
        }
        self.iteration.set(self.iteration + 1);
    }

    fn coords(&self, step: &Step) -> ScoreCoords {
        let (work, StepHeader { column, head, .. }) = (self.cta.work_queue.read(step.rows.iteration), step.header);
        ScoreCoords::new(self.cta.config.side, work.sequence, head, work.row + self.consumer.row(), column)
    }

    /// Waits for S and turns it into P, in place.
    fn probabilities<'s>(&'s self, step: &Step, scores: &'s Accumulator) -> Probabilities<'s> {
        let (problem, features) = (&self.cta.parameters.problem, self.cta.config.features);
        let (rows, StepHeader { column, partly_masked, has_offsets, .. }) = (step.rows, step.header);
        let has_offsets = rows
            .stats
            .map_or_else(|| warp::uniform(has_offsets).ne(0), |own| StatsSource::Registers(own).has_offsets());
        let on_edge = rows.clear.miss(features, warp::uniform(column), scores.columns());
        let edges = [on_edge, warp::uniform(partly_masked).ne(0) & features.mask.is_some()];
        let edges = BlockMasking::new(problem, features, edges, scores.columns(), || self.coords(step));
        let scoring = Scoring::new(problem, features, &self.coords(step), scores);
        wgmma_wait(usize::from(self.accs[QK].is_some() && !self.cta.config.defers_dp));
        let stats = BlockStats { of_kind: step.stats, has_offsets };
        Probabilities::new(problem, features, &scoring, scores, stats, edges, || self.coords(step))
    }

    /// Starts the wgmmas for dV and for dK or dQ. `gradients` gives dP, with its wgmma in flight.
    fn accumulate(
        &self,
        step: &Step,
        (mut probabilities, scores): (Probabilities, &Accumulator),
        gradients: impl FnOnce() -> Option<Accumulator>,
    ) {
        let Cta { config, parameters, streamed, reducer, .. } = self.cta;
        let accumulate_into = |at: usize, acc: &Accumulator, left: &Fragments| {
            wgmma_batch(|| wgmma_accumulate(acc, left, streamed[at].tile(&step.stage)));
        };
        let round_p = |all: &Probabilities| Fragments::rounded(config.element, scores, |cell, p| all.if_kept(cell, p));
        // With dQaccum, it is faster to start dV just before dK.
        let is_late = reducer.is_some() && !config.defers_dp;
        let [early, late] = [!is_late, is_late].map(|is_now| self.accs[VO].as_ref().filter(|_| is_now));
        early.inspect(|acc| accumulate_into(VO, acc, &round_p(&probabilities)));
        if config.defers_dp {
            probabilities.fold_derivatives();
            // Rounded P has to leave its registers too.
            wgmma_wait(0);
        }
        let (Some(acc), Some(gradients)) = (&self.accs[QK], gradients()) else { return };

        // Consumers that also reduce dQ have no registers to hold the deltas across the wait.
        let load_deltas = || (!config.starts_dp_at_delta()).then(|| (step.stats)(RowStats::MINUS_DELTA));
        let deltas = self.own_reducer().is_none().then(load_deltas);
        wgmma_wait(usize::from(early.is_some() && !config.defers_dp));
        match deltas.unwrap_or_else(load_deltas) {
            Some(deltas) => probabilities.differentiate(&gradients, &deltas),
            None => probabilities.weigh(&gradients),
        }
        config.bias_gradient.inspect(|kind| kind.write(&parameters.bias_gradient, &self.coords(step), &gradients));
        probabilities.add_to_captured(&gradients, || self.coords(step));
        let rounded = Fragments::rounded(config.element, &gradients, |cell, gradient| {
            probabilities.through_score_mod(cell, gradient)
        });
        let store_ds = |reducer: &DqReducer| reducer.store_ds(self.iteration, self.consumer, &rounded);
        reducer.filter(|_| config.stores_ds_first).inspect(store_ds);
        late.inspect(|acc| accumulate_into(VO, acc, &round_p(&probabilities)));
        reducer.filter(|_| !config.stores_ds_first).inspect(store_ds);
        accumulate_into(QK, acc, &rounded);
        reducer.inspect(|reducer| reducer.commit(self.iteration));
    }

    fn finish(&self, iteration: I32) {
        let Cta { config, parameters, rows, gradients, handoff, .. } = self.cta;
        let factors = [parameters.problem.scoring.scale, parameters.problem.dropout.gain];
        // Each group of a pair stages its gradient over the tile that the other reads.
        handoff.inspect(|handoff| handoff.sync());
        for (at, acc) in self.accs.iter().enumerate() {
            match acc {
                Some(acc) if config.mode.splits => self.store_partial(iteration, at, acc, factors[at]),
                Some(acc) => self.consumer.store_rows(
                    gradients[at].tile(&rows.stage(iteration, self.consumer.warpgroup)),
                    acc,
                    [factors[at]; 2],
                ),
                None => {}
            }
        }
        if let Some(handoff) = handoff {
            hopper::fence_proxy_async();
            handoff.sync();
        }
        // Only one group of a pair signals the store warp.
        if self.gradients != Gradients::Keys {
            rows.finish(iteration, self.consumer);
        }
    }

    fn store_partial(&self, iteration: I32, at: usize, acc: &Accumulator, factor: F32) {
        let (work, side) = (self.cta.work_queue.read(iteration), self.cta.config.side);
        let Parameters { partials, partial_strides: strides, .. } = self.cta.parameters;
        let coords = ScoreCoords::new(side, work.sequence, work.head, work.row + self.consumer.row(), 0.into());
        let span = work.sequence.span(side);
        for (half, row) in coords.rows().into_iter().enumerate() {
            let indices = [work.part, work.sequence.batch, span.start + row].map(I32::widen);
            let number = (0..3)
                .fold(side.pick(work.head, work.kv_head).widen(), |acc, axis| acc + indices[axis] * strides[axis]);
            let address = (partials[at] + number * (4 * acc.columns() as i64)).index(coords.column, 4);
            when(row.lt(span.length), || {
                let values: Vec<F32> = acc.row(half).map(|value| value * factor).collect();
                values.chunks(2).enumerate().for_each(|(pair, values)| address.index(pair, 32).store_vector(values));
            });
        }
    }
}
