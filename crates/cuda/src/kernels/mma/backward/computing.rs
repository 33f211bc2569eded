//! A warp's way through one item: its steps, and what it leaves.

use std::ops::Range;

use undivided_ptx::ampere::{self, Operand, OperandA, cp_async_wait_all, mma_accumulate};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, Fragments, I32, Pred, SharedTile, branch, for_range, grid, repeat_while,
    schedule_barrier, warp, when,
};

use super::{Block, Config, Stage};
use crate::kernels::helpers::dq_convert::{SQUARE, SQUARE_BYTES};
use crate::kernels::helpers::preprocess::Preprocess;
use crate::kernels::mma::tokens::{TokenParameters, Tokens};
use crate::kernels::mma::{Strip, zeros};
use crate::kernels::parts::block_info::{Cursor, Step, WorkTile};
use crate::kernels::parts::geometry::{ScoreCoords, Side};
use crate::kernels::parts::probabilities::{Probabilities, Terms};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::two_level::TwoLevel;

/// The registers of a warp through one item.
pub(super) struct Consumer<'a> {
    block: &'a Block<'a>,
    work: &'a WorkTile,
    side: Side,
    cursor: Cursor<'a>,
    /// With the terms of the thread's two rows, if they are queries.
    strips: Vec<(Strip, Option<Terms>)>,
    /// dq or dk, and dv, each with its first column.
    sums: [Option<(usize, Vec<Accumulator>)>; 2],
}

impl<'a> Consumer<'a> {
    pub(super) fn new(block: &'a Block<'a>, work: &'a WorkTile) -> Self {
        let (Block { config, parameters, block_info, .. }, side) = (block, block.block_info.tiling.side);
        let of_query = |query| {
            Preprocess::of_query(
                parameters.preprocess,
                &block_info.problem.geometry,
                &work.sequence,
                [work.head, query],
            )
        };
        let with_terms = |strip: Strip| {
            let rows = ScoreCoords::new(side, work.sequence, work.head, strip.row, 0.into()).rows();
            (strip, (side == Side::Queries).then(|| Terms::OfRows(rows.map(of_query))))
        };
        let strips = config.team.strips(block_info, work, block.scored_row()).into_iter().map(with_terms).collect();
        let open = |range: Range<usize>| (range.start, zeros(config.summed_strips(), range.len() / config.summers()));
        let sums = config.summed().map(|summed| summed.map(open));
        Self { block, work, side, cursor: Cursor::new(*block_info, work), strips, sums }
    }

    pub(super) fn run(&self) {
        let (Block { config, parameters, kept, .. }, cursor) = (self.block, &self.cursor);
        let index = if config.stages == 2 { I32::variable(0) } else { 0.into() };
        when(cursor.has_step, || {
            // The previous item may still be read.
            grid::sync_block();
            for (tile, tensor) in kept.iter().zip(&parameters.kept) {
                self.own(tensor, self.work.sequence.batch).start_load(config.team, *tile, self.work.row);
            }
            self.load_step(index);
            cp_async_wait_all();
            grid::sync_block();
        });
        let accumulators = self.sums.iter().flatten().flat_map(|(_, strips)| strips).map(|sums| (sums, None));
        let two_level = TwoLevel::new(config.features.flush_interval, config.columns, accumulators);
        two_level.start_tile();
        repeat_while(
            || cursor.has_step,
            || {
                if config.pools() {
                    self.pooled_step(index)
                } else {
                    self.step(index)
                }
                two_level.step();
            },
        );
        two_level.finish_tile();
        self.finish();
    }

    /// Each warp sums the rows whose scores it has found, straight from its registers.
    fn step(&self, index: I32) {
        let (config, step, stage) = (self.block.config, self.cursor.step(), self.block.stage(index));
        self.cursor.advance();
        self.load_next_if(config.stages == 2, index);
        let has_offsets = self.has_offsets(&stage);
        let compute = |first| {
            self.differentiate(step, &stage, has_offsets, first, |at, lefts| {
                let Some((column, sums)) = &self.sums[at] else { return };
                let right = Operand::columns(stage.streamed[at].rows(first, config.run), *column, sums[0].columns());
                let add = || mma_accumulate(sums, OperandA::Registers(lefts), right, config.at_once);
                // Mixed with the next product, that for dv would spill.
                if at == 1 {
                    schedule_barrier(add)
                } else {
                    add()
                }
                if at == 0 && config.adds_dq {
                    self.exchange(&stage, at, first, lefts);
                }
            })
        };
        if config.run < config.columns {
            for_range(0, config.columns, config.run, compute)
        } else {
            compute(0.into())
        }
        cp_async_wait_all();
        grid::sync_block();
        self.load_next_if(config.stages == 1, index);
        if config.adds_dq {
            self.add_to_dq(step, &stage);
        }
        if config.stages == 1 {
            cp_async_wait_all();
            grid::sync_block();
        }
    }

    fn pooled_step(&self, index: I32) {
        let (config, step, stage) = (self.block.config, self.cursor.step(), self.block.stage(index));
        self.cursor.advance();
        let (has_offsets, first) = (self.has_offsets(&stage), warp::index() % config.scorers() * config.run);
        self.differentiate(step, &stage, has_offsets, first, |at, lefts| self.exchange(&stage, at, first, lefts));
        grid::sync_block();
        self.load_next_if(config.stages == 2, index);
        let [row, across] = self.block.summed_place();
        for (at, sums) in self.sums.iter().enumerate() {
            let Some((_, sums)) = sums else { continue };
            let rows = stage.exchange.rows(row, sums.len() * Accumulator::ROWS);
            let left = OperandA::Stored(Operand::columns(rows, at * config.columns, config.columns));
            mma_accumulate(sums, left, Operand::dealt(stage.streamed[at], across, config.summers()), config.at_once);
        }
        if config.stages == 1 {
            grid::sync_block();
        }
        self.load_next_if(config.stages == 1, index);
        if config.adds_dq {
            self.add_to_dq(step, &stage);
        }
        cp_async_wait_all();
        grid::sync_block();
    }

    /// The item's rows of a tensor on its side.
    fn own(&self, tensor: &TokenParameters, batch: I32) -> Tokens {
        tensor.of(batch, self.work.sequence.span(self.side), self.side.pick(self.work.head, self.work.kv_head))
    }

    /// Starts to load the cursor's step into a stage.
    fn load_step(&self, index: I32) {
        let (Block { config, parameters, .. }, sequence) = (self.block, &self.work.sequence);
        let (step, stage, side) = (self.cursor.step(), self.block.stage(index), self.side.other());
        for (tile, tensor) in stage.streamed.into_iter().zip(&parameters.streamed) {
            let tokens = tensor.of(sequence.batch, sequence.span(side), side.pick(step.head, self.work.kv_head));
            tokens.start_load(config.team, tile, step.column);
        }
        for first in (0..side.pick(config.columns, 0)).step_by(config.team.threads()) {
            let own = grid::thread() + first;
            when(own.lt(config.columns), || {
                let number = parameters.problem.geometry.row_number(sequence, step.head, step.column + own);
                let source = parameters.preprocess + number * Preprocess::BYTES as i64;
                let exists = (step.column + own).lt(sequence.queries.length);
                for (kind, array) in stage.terms.into_iter().enumerate() {
                    ampere::cp_async(array + own * 4, source.index(kind, 4), 4, exists);
                }
            });
        }
    }

    /// Goes on to the next stage, and starts to load it if a step is left.
    fn load_next_if(&self, is_due: bool, index: I32) {
        if is_due && self.block.config.stages == 2 {
            index.set(index ^ 1);
        }
        when(self.cursor.has_step & is_due, || self.load_step(index));
    }

    /// Whether any of a stage's queries has an offset, if queries are columns.
    fn has_offsets(&self, stage: &Stage) -> Pred {
        let columns = self.side.pick(0, self.block.config.columns);
        let offset = |first| (stage.terms[Preprocess::OFFSET] + (warp::lane() + first) % columns * 4).load::<F32>();
        warp::any((0..columns).step_by(warp::LANES).fold(false.into(), |any: Pred, first| any | offset(first).ne(0.0)))
    }

    /// The warp's rows of a kept tensor, times the run of its streamed counterpart that starts at `first`.
    fn product(&self, at: usize, stage: &Stage, first: I32) -> Vec<Accumulator> {
        let Block { config, parameters, kept, .. } = self.block;
        let tokens = self.own(&parameters.kept[at], self.work.sequence.batch);
        let word = |row, byte| tokens.word(config.element, self.strips[0].0.row + row, byte);
        let own_rows = |tile: &SharedTile| tile.rows(self.block.scored_row(), config.team.warp_rows());
        let left = kept.get(at).map_or(OperandA::Words(&word), |tile| OperandA::Shared(own_rows(tile).into()));
        let (result, right) = (zeros(config.team.strips, config.run), stage.streamed[at].rows(first, config.run));
        let multiply = || mma_accumulate(&result, left, Operand::from(right).transposed(), config.at_once);
        // The assembler would start a narrow run's many loads during dropout's long arithmetic, and spill.
        if config.pools() && config.features.dropout {
            schedule_barrier(multiply)
        } else {
            multiply()
        }
        result
    }

    /// Works on the run of a step that starts at its column `first`. `take` gets the left operand of each of the
    /// sums, with that sum's index: P for dv, then dS for dq or dk.
    fn differentiate(
        &self,
        step: Step,
        stage: &Stage,
        has_offsets: Pred,
        first: I32,
        take: impl Fn(usize, &[Fragments]),
    ) {
        let Block { config, parameters, .. } = self.block;
        let (Config { element, run, features, .. }, problem) = (*config, &parameters.problem);
        let column = step.column + first;
        let coords = |strip: &Strip| ScoreCoords::new(self.side, self.work.sequence, step.head, strip.row, column);
        let of_columns = Terms::OfColumns { arrays: stage.terms.map(|array| array + first * 4), has_offsets };

        let scores = self.product(0, stage, first);
        let mut strips = Vec::new();
        for ((strip, terms), scores) in self.strips.iter().zip(&scores) {
            let (scoring, terms) =
                (Scoring::new(problem, features, &coords(strip), scores), terms.unwrap_or(of_columns));
            let edges = [strip.clear.miss(features, column, run), step.partly_masked];
            let known = (&terms, terms.has_offsets());
            let probabilities =
                Probabilities::new(problem, features, (&scoring, scores), known, edges, || coords(strip));
            strips.push((strip, terms, scores, probabilities));
        }
        if self.sums[1].is_some() {
            let each = strips
                .iter()
                .map(|(.., scores, of)| Fragments::rounded(element, scores, |cell, value| of.if_kept(cell, value)));
            take(1, &each.collect::<Vec<_>>());
        }
        if self.sums[0].is_none() {
            return;
        }

        let mut lefts = Vec::new();
        for ((strip, terms, _, probabilities), gradients) in strips.iter().zip(self.product(1, stage, first)) {
            probabilities.differentiate(&gradients, &terms.each(Preprocess::DELTA, &gradients));
            config.bias_gradient.inspect(|kind| kind.write(&parameters.bias_gradient, &coords(strip), &gradients));
            lefts.push(Fragments::rounded(element, &gradients, |cell, gradient| {
                probabilities.through_softcap(cell, gradient)
            }));
        }
        take(0, &lefts);
    }

    /// Lays the warp's left operand of a sum where all warps can read it.
    fn exchange(&self, stage: &Stage, at: usize, first: I32, lefts: &[Fragments]) {
        let config = self.block.config;
        for (strip, left) in lefts.iter().enumerate() {
            let rows = stage.exchange.rows(self.block.scored_row() + strip * Accumulator::ROWS, Accumulator::ROWS);
            ampere::store(Operand::columns(rows, first + at * config.columns, config.run), left);
        }
    }

    fn add_to_dq(&self, step: Step, stage: &Stage) {
        let (Block { config, parameters, kept, .. }, sequence) = (self.block, &self.work.sequence);
        let [dims, queries] = config.piece();
        let across = config.columns / queries;
        for_range(warp::index(), config.dim / dims * across, config.team.warps, |piece| {
            let (first_dim, first_query) = (piece / across * dims, piece % across * queries);
            let sums = zeros(dims / Accumulator::ROWS, queries);
            let keys = Operand::columns(kept[0], first_dim, dims).transposed();
            mma_accumulate(&sums, OperandA::Shared(keys), Operand::columns(stage.exchange, first_query, queries), 0);
            // Transposed like this, the threads of each addition fill half a square: one line of the cache.
            let [own_dim, own_query] = Accumulator::origin();
            let query = step.column + first_query + own_query;
            let number = parameters.problem.geometry.row_number(sequence, step.head, query);
            let places = [number, number + 1i64].map(|number| {
                let row = parameters.query_sums.square_row(config.dim, number);
                row.index(first_dim / SQUARE, SQUARE_BYTES).index(own_dim, 4)
            });
            let add = |is_whole: bool| {
                for (Cell { column, .. }, _) in sums[0].cells().filter(|(cell, _)| cell.half == 0) {
                    when((sequence.queries.length - query).gt(column) | is_whole, || {
                        let place = places[column % 2].index(column / SQUARE * config.dim / SQUARE, SQUARE_BYTES);
                        for at in 0..2 * sums.len() {
                            place.index(at, SQUARE_BYTES).add_float(sums[at / 2].at(Cell { half: at % 2, column }));
                        }
                    });
                }
            };
            branch((step.column + config.columns).le(sequence.queries.length), || add(true), || add(false));
        });
    }

    fn finish(&self) {
        let Block { config, parameters, .. } = self.block;
        let factors = [parameters.problem.scoring.scale, parameters.problem.dropout.gain];
        let element = if config.scheme.splits { Float::F32 } else { config.element };
        for ((sums, target), factor) in self.sums.iter().zip(&parameters.gradients).zip(factors) {
            let Some((first, sums)) = sums else { continue };
            let target = self.own(target, self.work.part * parameters.batch + self.work.sequence.batch);
            let ([row, across], summers) = (self.block.summed_place(), config.summers());
            for (strip, sums) in sums.iter().enumerate() {
                let (row, each) =
                    (self.work.row + row + strip * Accumulator::ROWS, if summers == 1 { sums.columns() } else { 16 });
                for column in (0..sums.columns()).step_by(each) {
                    let corner = [row, across * each + (first + column * summers)];
                    target.store(element, corner, &sums.part(column, each), [factor; 2]);
                }
            }
        }
    }
}
