//! The mainloop over one work tile's blocks, and its epilogue.

use std::ops::Range;

use undivided_ptx::ampere::{self, Operand, OperandA, cp_async_wait_all, mma_accumulate};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, Fragments, I32, Pred, SharedTile, branch, for_range, grid, repeat_while,
    schedule_barrier, warp, when,
};

use super::{Config, Cta, Stage};
use crate::kernels::helpers::dq_convert::{SQUARE, SQUARE_BYTES};
use crate::kernels::helpers::preprocess::RowStats;
use crate::kernels::mma::global_tile::{GlobalTile, TokenParameters};
use crate::kernels::mma::{MTile, zeros};
use crate::kernels::parts::block_info::{Cursor, Step, WorkTile};
use crate::kernels::parts::geometry::{QK, ScoreCoords, Side, VO};
use crate::kernels::parts::masking::BlockMasking;
use crate::kernels::parts::probabilities::{BlockStats, Probabilities, StatsSource};
use crate::kernels::parts::scoring::Scoring;
use crate::kernels::parts::two_level::TwoLevel;

/// The state of a warp during one work tile.
pub(super) struct Mainloop<'a> {
    cta: &'a Cta<'a>,
    work: &'a WorkTile,
    side: Side,
    cursor: Cursor<'a>,
    /// With the stats of the thread's two rows, if rows are queries.
    m_tiles: Vec<(MTile, Option<StatsSource>)>,
    /// dQ or dK at [`QK`] and dV at [`VO`], each with its first column.
    accs: [Option<(usize, Vec<Accumulator>)>; 2],
}

impl<'a> Mainloop<'a> {
    pub(super) fn new(cta: &'a Cta<'a>, work: &'a WorkTile) -> Self {
        let (Cta { config, parameters, block_info, .. }, side) = (cta, cta.block_info.tiling.side);
        let of_query = |query| {
            RowStats::of_query(parameters.preprocess, &block_info.problem.geometry, &work.sequence, work.head, query)
        };
        let with_stats = |m_tile: MTile| {
            let rows = ScoreCoords::new(side, work.sequence, work.head, m_tile.row, 0.into()).rows();
            (m_tile, (side == Side::Queries).then(|| StatsSource::Registers(rows.map(of_query))))
        };
        let m_tiles = config.layout.m_tiles(block_info, work, cta.scored_row()).into_iter().map(with_stats).collect();
        let open =
            |range: Range<usize>| (range.start, zeros(config.accumulated_m_tiles(), range.len() / config.dim_warps()));
        let accs = config.accumulated().map(|accumulated| accumulated.map(open));
        Self { cta, work, side, cursor: Cursor::new(*block_info, work), m_tiles, accs }
    }

    pub(super) fn run(&self) {
        let (Cta { config, parameters, resident, .. }, cursor) = (self.cta, &self.cursor);
        let index = if config.stages == 2 { I32::variable(0) } else { 0.into() };
        when(cursor.has_step, || {
            // Other warps may still be reading the previous work tile.
            grid::sync_block();
            for (tile, tensor) in resident.iter().zip(&parameters.resident) {
                self.own(tensor, self.work.sequence.batch).start_load(config.layout, *tile, self.work.row);
            }
            self.load_step(index);
            cp_async_wait_all();
            grid::sync_block();
        });
        let accs = self.accs.iter().flatten().flat_map(|(_, m_tiles)| m_tiles).map(|accs| (accs, None));
        let two_level = TwoLevel::new(config.features.flush_interval, config.columns, accs);
        two_level.start_tile();
        repeat_while(
            || cursor.has_step,
            || {
                if config.via_smem() {
                    self.step_via_smem(index)
                } else {
                    self.step(index)
                }
                two_level.step();
            },
        );
        two_level.finish_tile();
        self.finish();
    }

    /// P and dS stay in registers: each warp accumulates the rows whose scores it computed.
    fn step(&self, index: I32) {
        let (config, step, stage) = (self.cta.config, self.cursor.step(), self.cta.stage(index));
        self.cursor.advance();
        self.load_next_if(config.stages == 2, index);
        let has_offsets = self.has_offsets(&stage);
        let compute = |first| {
            self.differentiate(step, &stage, has_offsets, first, |at, operands| {
                let Some((column, accs)) = &self.accs[at] else { return };
                let right = Operand::columns(stage.streamed[at].rows(first, config.chunk), *column, accs[0].columns());
                let add = || mma_accumulate(accs, OperandA::Registers(operands), right, config.in_flight);
                // Interleaved with the next mma, the one for dV would spill.
                if at == VO {
                    schedule_barrier(add)
                } else {
                    add()
                }
                if at == QK && config.adds_dq {
                    self.store_scores(&stage, at, first, operands);
                }
            })
        };
        if config.chunk < config.columns {
            for_range(0, config.columns, config.chunk, compute)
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

    fn step_via_smem(&self, index: I32) {
        let (config, step, stage) = (self.cta.config, self.cursor.step(), self.cta.stage(index));
        self.cursor.advance();
        let (has_offsets, first) = (self.has_offsets(&stage), warp::index() % config.score_warps() * config.chunk);
        self.differentiate(step, &stage, has_offsets, first, |at, operands| {
            self.store_scores(&stage, at, first, operands)
        });
        grid::sync_block();
        self.load_next_if(config.stages == 2, index);
        let [row, across] = self.cta.accumulated_origin();
        for (at, accs) in self.accs.iter().enumerate() {
            let Some((_, accs)) = accs else { continue };
            let rows = stage.scores_tile.rows(row, accs.len() * Accumulator::ROWS);
            let left = OperandA::Stored(Operand::columns(rows, at * config.columns, config.columns));
            let right = Operand::strided(stage.streamed[at], across, config.dim_warps());
            mma_accumulate(accs, left, right, config.in_flight);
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

    /// The work tile's head and sequence in a tensor of its rows' side.
    fn own(&self, tensor: &TokenParameters, batch: I32) -> GlobalTile {
        tensor.of(batch, self.work.sequence.span(self.side), self.side.pick(self.work.head, self.work.kv_head))
    }

    /// Starts the `cp.async`s of the cursor's block into a stage.
    fn load_step(&self, index: I32) {
        let (Cta { config, parameters, .. }, sequence) = (self.cta, &self.work.sequence);
        let (step, stage, side) = (self.cursor.step(), self.cta.stage(index), self.side.other());
        for (tile, tensor) in stage.streamed.into_iter().zip(&parameters.streamed) {
            let tokens = tensor.of(sequence.batch, sequence.span(side), side.pick(step.head, self.work.kv_head));
            tokens.start_load(config.layout, tile, step.column);
        }
        for first in (0..side.pick(config.columns, 0)).step_by(config.layout.threads()) {
            let own = grid::thread() + first;
            when(own.lt(config.columns), || {
                let number = parameters.problem.geometry.row_number(sequence, step.head, step.column + own);
                let source = parameters.preprocess + number * RowStats::BYTES as i64;
                let exists = (step.column + own).lt(sequence.queries.length);
                for (kind, array) in stage.stats.into_iter().enumerate() {
                    ampere::cp_async(array + own * 4, source.index(kind, 4), 4, exists);
                }
            });
        }
    }

    /// Advances to the next stage, and starts loading it if a block is left.
    fn load_next_if(&self, is_due: bool, index: I32) {
        if is_due && self.cta.config.stages == 2 {
            index.set(index ^ 1);
        }
        when(self.cursor.has_step & is_due, || self.load_step(index));
    }

    /// Whether any query of the stage has a nonzero offset, if queries are the columns.
    fn has_offsets(&self, stage: &Stage) -> Pred {
        let columns = self.side.pick(0, self.cta.config.columns);
        let offset = |first| (stage.stats[RowStats::OFFSET] + (warp::lane() + first) % columns * 4).load::<F32>();
        warp::any((0..columns).step_by(warp::LANES).fold(false.into(), |any: Pred, first| any | offset(first).ne(0.0)))
    }

    /// S at [`QK`] or dP at [`VO`], for the warp's rows and the chunk that starts at column `first`.
    fn gemm(&self, at: usize, stage: &Stage, first: I32) -> Vec<Accumulator> {
        let Cta { config, parameters, resident, .. } = self.cta;
        let tokens = self.own(&parameters.resident[at], self.work.sequence.batch);
        let word = |row, byte| tokens.word(config.element, self.m_tiles[0].0.row + row, byte);
        let own_rows = |tile: &SharedTile| tile.rows(self.cta.scored_row(), config.layout.warp_rows());
        let left = resident.get(at).map_or(OperandA::Words(&word), |tile| OperandA::Shared(own_rows(tile).into()));
        let (result, right) =
            (zeros(config.layout.m_tiles, config.chunk), stage.streamed[at].rows(first, config.chunk));
        let multiply = || mma_accumulate(&result, left, Operand::from(right).transposed(), config.in_flight);
        // ptxas would hoist a narrow chunk's many loads into dropout's long arithmetic, and spill.
        if config.via_smem() && config.features.dropout {
            schedule_barrier(multiply)
        } else {
            multiply()
        }
        result
    }

    /// Computes P and dS for the chunk at column `first`. `take` gets each as an A operand: P with [`VO`], then dS with
    /// [`QK`].
    fn differentiate(
        &self,
        step: Step,
        stage: &Stage,
        has_offsets: Pred,
        first: I32,
        take: impl Fn(usize, &[Fragments]),
    ) {
        let Cta { config, parameters, .. } = self.cta;
        let (Config { element, chunk, features, .. }, problem) = (*config, &parameters.problem);
        let column = step.column + first;
        let coords = |m_tile: &MTile| ScoreCoords::new(self.side, self.work.sequence, step.head, m_tile.row, column);
        let of_columns = StatsSource::Shared { arrays: stage.stats.map(|array| array + first * 4), has_offsets };

        let scores = self.gemm(QK, stage, first);
        let mut m_tiles = Vec::new();
        for ((m_tile, stats), scores) in self.m_tiles.iter().zip(&scores) {
            let (scoring, stats) =
                (Scoring::new(problem, features, &coords(m_tile), scores), stats.unwrap_or(of_columns));
            let edges = [m_tile.clear.miss(features, column, chunk), step.partly_masked];
            let edges = BlockMasking::new(problem, features, edges, chunk, || coords(m_tile));
            let known = BlockStats { of_kind: &|kind| stats.each(kind, scores), has_offsets: stats.has_offsets() };
            let probabilities =
                Probabilities::new(problem, features, &scoring, scores, known, edges, || coords(m_tile));
            m_tiles.push((m_tile, stats, scores, probabilities));
        }
        if self.accs[VO].is_some() {
            let each = m_tiles
                .iter()
                .map(|(.., scores, of)| Fragments::rounded(element, scores, |cell, value| of.if_kept(cell, value)));
            take(VO, &each.collect::<Vec<_>>());
        }
        if self.accs[QK].is_none() {
            return;
        }

        let mut operands = Vec::new();
        for ((m_tile, stats, _, probabilities), gradients) in m_tiles.iter().zip(self.gemm(VO, stage, first)) {
            probabilities.differentiate(&gradients, &stats.each(RowStats::MINUS_DELTA, &gradients));
            config.bias_gradient.inspect(|kind| kind.write(&parameters.bias_gradient, &coords(m_tile), &gradients));
            probabilities.add_to_captured(&gradients, || coords(m_tile));
            operands.push(Fragments::rounded(element, &gradients, |cell, gradient| {
                probabilities.through_score_mod(cell, gradient)
            }));
        }
        take(QK, &operands);
    }

    /// Stores the warp's P or dS in shared memory, for all warps to read.
    fn store_scores(&self, stage: &Stage, at: usize, first: I32, operands: &[Fragments]) {
        let config = self.cta.config;
        for (m_tile, left) in operands.iter().enumerate() {
            let rows = stage.scores_tile.rows(self.cta.scored_row() + m_tile * Accumulator::ROWS, Accumulator::ROWS);
            ampere::store(Operand::columns(rows, first + at * config.columns, config.chunk), left);
        }
    }

    fn add_to_dq(&self, step: Step, stage: &Stage) {
        let (Cta { config, parameters, resident, .. }, sequence) = (self.cta, &self.work.sequence);
        let [dims, queries] = config.dq_tile();
        let across = config.columns / queries;
        for_range(warp::index(), config.dim / dims * across, config.layout.warps, |dq_tile| {
            let (first_dim, first_query) = (dq_tile / across * dims, dq_tile % across * queries);
            let accs = zeros(dims / Accumulator::ROWS, queries);
            let keys = Operand::columns(resident[QK], first_dim, dims).transposed();
            mma_accumulate(&accs, OperandA::Shared(keys), Operand::columns(stage.scores_tile, first_query, queries), 0);
            // With dQ transposed, each `red` of the warp covers half a square: one cache line.
            let [own_dim, own_query] = Accumulator::origin();
            let query = step.column + first_query + own_query;
            let number = parameters.problem.geometry.row_number(sequence, step.head, query);
            let places = [number, number + 1i64].map(|number| {
                let row = parameters.dq_accum.square_row(config.dim, number);
                row.index(first_dim / SQUARE, SQUARE_BYTES).index(own_dim, 4)
            });
            let add = |is_whole: bool| {
                for (Cell { column, .. }, _) in accs[0].cells().filter(|(cell, _)| cell.half == 0) {
                    when((sequence.queries.length - query).gt(column) | is_whole, || {
                        let place = places[column % 2].index(column / SQUARE * config.dim / SQUARE, SQUARE_BYTES);
                        for at in 0..2 * accs.len() {
                            place.index(at, SQUARE_BYTES).add_float(accs[at / 2].at(Cell { half: at % 2, column }));
                        }
                    });
                }
            };
            branch((step.column + config.columns).le(sequence.queries.length), || add(true), || add(false));
        });
    }

    fn finish(&self) {
        let Cta { config, parameters, .. } = self.cta;
        let factors = [parameters.problem.scoring.scale, parameters.problem.dropout.gain];
        let element = if config.mode.splits { Float::F32 } else { config.element };
        for ((accs, target), factor) in self.accs.iter().zip(&parameters.gradients).zip(factors) {
            let Some((first, accs)) = accs else { continue };
            let target = self.own(target, self.work.part * parameters.batch + self.work.sequence.batch);
            let ([row, across], dim_warps) = (self.cta.accumulated_origin(), config.dim_warps());
            for (m_tile, accs) in accs.iter().enumerate() {
                let row = self.work.row + row + m_tile * Accumulator::ROWS;
                let each = if dim_warps == 1 { accs.columns() } else { 16 };
                for column in (0..accs.columns()).step_by(each) {
                    let target_column = across * each + (first + column * dim_warps);
                    target.store(element, row, target_column, &accs.part(column, each), [factor; 2]);
                }
            }
        }
    }
}
