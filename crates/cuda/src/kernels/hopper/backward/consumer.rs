//! The consumer warpgroups: the mainloop over a work tile's blocks, and the epilogue.
//!
//! One step computes S and dP, turns S into P, starts dV += Pᵀ·dO, finds dS, and starts dK += dSᵀ·Q (or dQ += dS·K).

use undivided_ptx::hopper::{self, OperandA, Stage, wgmma, wgmma_accumulate, wgmma_batch, wgmma_wait};
use undivided_ptx::{Accumulator, F32, Fragments, I32, SharedTile, for_range, keep_alive, warp, when};

use super::dq_accum::{DqReducer, DqWarps};
use super::handoff::Handoff;
use super::{Cta, Parameters, StepHeader};
use crate::kernels::helpers::preprocess::RowStats;
use crate::kernels::hopper::roles::Warp;
use crate::kernels::parts::geometry::{QK, ScoreCoords, Side, VO};
use crate::kernels::parts::masking::{BlockMasking, UnmaskedColumns};
use crate::kernels::parts::probabilities::{BlockStats, Gradients, Probabilities, StatsSource};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::two_level::TwoLevel;

/// The state of a consumer warp.
pub struct Consumer<'a> {
    cta: &'a Cta<'a>,
    consumer: Warp,
    gradients: Gradients,
    iteration: I32,
    /// Where the previous step was. Its dQ is reduced one step late.
    previous_column: I32,
    previous_head: I32,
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
        let [iteration, previous_column, previous_head] = [0; 3].map(I32::variable);
        Self { cta, consumer, gradients, iteration, previous_column, previous_head, accs }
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
            if let Some(reducer) = reducer {
                when(work.steps.gt(0), || {
                    self.reduce_previous_dq(&rows);
                    reducer.wait_reduced(self.iteration - 1);
                });
            }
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

    /// Reduces this warp's part of the previous step's dQ, if it has one.
    fn reduce_previous_dq(&self, rows: &Rows) {
        if let Some(reducer) = self.own_reducer() {
            let sequence = self.cta.work_queue.read(rows.iteration).sequence;
            let to = self.cta.dq_rows(&sequence, self.previous_column, self.previous_head);
            reducer.reduce(self.iteration - 1, self.consumer, self.cta.key_tiles(rows.iteration), to);
        }
    }

    /// The handoff, if this warp's group of the pair computes `role`.
    fn handoff_of(&self, role: Gradients) -> Option<Handoff> {
        self.cta.handoff.filter(|_| self.gradients == role)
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
        let own_kind = if sender.is_some() { RowStats::SHIFT } else { RowStats::DELTA };
        let loaded = handoff.map(|_| stats.each(own_kind, &scores));
        let stats = |kind| loaded.clone().filter(|_| kind == own_kind).unwrap_or_else(|| stats.each(kind, &scores));

        let gemm = |at: usize, result: &Accumulator| {
            let left = rows.fragments.get(at).map_or(rows.resident[at].into(), OperandA::from);
            wgmma_batch(|| wgmma(result, left, streamed[at].tile(&stage).transposed()));
        };
        if receiver.is_none() {
            gemm(QK, &scores);
        }
        let start_dp = || self.accs[QK].as_ref().map(|_| Accumulator::new(config.columns)).inspect(|dp| gemm(VO, dp));
        let gradients = (!config.defers_dp).then(start_dp);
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
        self.accumulate(&step, (probabilities, &scores), || gradients.unwrap_or_else(start_dp));
        receiver.inspect(|handoff| handoff.release(self.iteration));
        wgmma_wait(0);
        warp::sync();
        stage.release();
        if self.own_reducer().is_some() {
            when(self.iteration.ne(rows.first_iteration), || self.reduce_previous_dq(rows));
            self.previous_column.set(step.header.column);
            self.previous_head.set(step.header.head);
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
        Probabilities::new(
            problem,
            features,
            &scoring,
            scores,
            BlockStats { of_kind: step.stats, has_offsets },
            edges,
            || self.coords(step),
        )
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
        let deltas = self.own_reducer().is_none().then(|| (step.stats)(RowStats::DELTA));
        wgmma_wait(usize::from(early.is_some() && !config.defers_dp));
        probabilities.differentiate(&gradients, &deltas.unwrap_or_else(|| (step.stats)(RowStats::DELTA)));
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
