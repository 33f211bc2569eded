//! The matrix product on `mma.sync` and `cp.async`: for GPUs other than Hopper, and for f32.
//!
//! There is a block for each piece. All its warps copy steps of both operands into a ring of stages, a few steps ahead,
//! and each sums a rectangle of the tile.

use undivided_ptx::ampere::{self, Operand, OperandA};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, I32, SharedPointer, SharedTile, Target, TileShape, build, for_range, grid,
    parameters, warp, when,
};

use super::Layout;
use super::order::{OrderArguments, Piece};
use super::output::{Direct, Finish, OutputArguments};
use crate::kernels::parts::two_level::TwoLevel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub layouts: [Layout; 2],
    /// Down and across.
    pub warps: [usize; 2],
    /// The rows and the columns of each warp: powers of 2, from 16.
    pub warp_tile: [usize; 2],
    pub stages: usize,
    /// As for [`ampere::mma_accumulate`].
    pub at_once: usize,
    /// For very deep sums: see [`TwoLevel`].
    pub flush_interval: Option<usize>,
    pub finish: Finish,
    pub exit: Direct,
}

parameters! {
    /// A (batch, batch, rows, columns) as it lies, whose rows are whole, aligned chunks of 16 bytes.
    pub struct MatrixArguments => MatrixParameters {
        address: Address,
        /// In bytes.
        strides: [i64; 3],
        /// Rows and columns. What lies beyond loads as zero.
        extents: [i32; 2],
    }
}

parameters! {
    pub struct Arguments => Parameters {
        operands: [MatrixArguments; 2],
        order: OrderArguments,
        output: OutputArguments,
    }
}

impl Config {
    pub fn tile(&self) -> [usize; 2] {
        [0, 1].map(|side| self.warps[side] * self.warp_tile[side])
    }

    /// Of a step.
    pub fn depth(&self) -> usize {
        TileShape::ROW_BYTES / self.element.bytes()
    }

    pub fn threads(&self) -> usize {
        self.warps[0] * self.warps[1] * warp::LANES
    }

    /// Of the left (0) or the right operand in a stage.
    fn shape(&self, side: usize) -> TileShape {
        self.layouts[side].shape(self.element, self.tile()[side], self.depth())
    }

    pub fn stage_bytes(&self) -> usize {
        self.shape(0).bytes() + self.shape(1).bytes()
    }

    /// See [`Operand::interleaved`].
    fn is_interleaved(&self, side: usize) -> bool {
        self.element == Float::F32 && self.layouts[side] == Layout::Across
    }

    pub fn name(&self) -> String {
        let [rows, columns] = self.tile();
        super::name("mma", self.element, self.layouts, [rows, columns, self.depth()]) + &self.finish.suffix()
    }

    pub fn build(&self) -> Kernel {
        build::<Arguments>(&self.name(), Target::Ampere, self.threads(), |parameters, shared| {
            let buffers = shared.take("stages", self.stages * self.stage_bytes(), TileShape::ALIGNMENT);
            let (piece, (down, across)) =
                (parameters.order.piece(grid::block(), self.tile()), warp::index().div_rem(self.warps[1]));
            let own = [down * self.warp_tile[0], across * self.warp_tile[1]];
            let strips = self.warp_tile[0] / Accumulator::ROWS;
            let sums: Vec<_> = (0..strips).map(|_| Accumulator::new(self.warp_tile[1])).collect();
            let two_level = TwoLevel::new(self.flush_interval, self.depth(), sums.iter().map(|sums| (sums, None)));
            let block = Block { config: self, parameters, piece, buffers, own, sums: &sums, two_level };

            block.sum(Block::multiply);
            if self.element == Float::F32 {
                // Splitting an operand for the tensor cores turns an infinity, and values next to it, into NaN.
                let total =
                    sums.iter().flat_map(Accumulator::registers).fold(F32::from(0.0), |total, &sum| total + sum);
                when(grid::sync_block_or(total.ne(total)), || block.sum(Block::multiply_plainly));
            }

            let corner = piece.corner.further(own[0], own[1]);
            let finisher = self.finish.prepare(&parameters.output, corner.column, self.warp_tile[1]);
            for (strip, sums) in sums.iter().enumerate() {
                let corner = corner.further(strip * Accumulator::ROWS, 0);
                self.exit.store(&parameters.output, corner, piece.split, sums, &finisher);
            }
        })
    }
}

struct Block<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    piece: Piece,
    buffers: SharedPointer,
    /// This warp's first row and column in the tile.
    own: [I32; 2],
    sums: &'a [Accumulator],
    two_level: TwoLevel,
}

impl Block<'_> {
    fn tiles(&self, step: I32) -> [SharedTile; 2] {
        let stage = self.buffers + step % self.config.stages * self.config.stage_bytes();
        [0, 1].map(|side| self.config.shape(side).at(stage + side * self.config.shape(0).bytes()))
    }

    /// Sums the whole piece, with `multiply` for each step.
    fn sum(&self, multiply: fn(&Self, [SharedTile; 2])) {
        let (Piece { first_step, end_step, .. }, ahead) = (self.piece, self.config.stages - 1);
        let load = |step: I32| {
            when(step.lt(end_step), || (0..2).for_each(|side| self.start_load(side, step)));
            ampere::cp_async_commit();
        };
        for_range(first_step, first_step + ahead, 1, load);
        self.sums.iter().for_each(Accumulator::clear);
        self.two_level.start_tile();
        for_range(first_step, end_step, 1, |step| {
            ampere::cp_async_wait(ahead - 1);
            grid::sync_block();
            load(step + ahead);
            multiply(self, self.tiles(step));
            self.two_level.step();
        });
        self.two_level.finish_tile();
    }

    /// Eight threads take a row of a panel.
    fn start_load(&self, side: usize, step: I32) {
        const SHARERS: usize = TileShape::ROW_BYTES / TileShape::CHUNK_BYTES;
        let (config, matrix, corner) = (self.config, &self.parameters.operands[side], self.piece.corner);
        let (tile, bytes, apart) = (self.tiles(step)[side], config.element.bytes(), config.threads() / SHARERS);
        assert!(apart.is_multiple_of(8) && tile.shape.rows.is_multiple_of(apart), "{config:?} has too few rows");
        let (own_row, chunk) = (grid::thread() / SHARERS, grid::thread() % SHARERS);
        let target =
            tile.places(if config.is_interleaved(side) { Operand::interleaved_row(own_row) } else { own_row }, chunk);
        let [row, column] = config.layouts[side].place([corner.row, corner.column][side], step * config.depth());
        let (row, own_column) = (row + own_row, chunk * (TileShape::CHUNK_BYTES / bytes));
        let rows_left = matrix.extents[0] - row;
        let columns_left = (matrix.extents[1] - column).min(tile.shape.columns) - own_column;
        let start = matrix.address.strided(&[corner.batch[0], corner.batch[1], row], &matrix.strides);
        let mut source = start.index(column + own_column, bytes);
        for below in (0..tile.shape.rows).step_by(apart) {
            for panel in 0..tile.shape.panels() {
                let exists = rows_left.gt(below) & columns_left.gt(panel * config.depth());
                let source = source.index(panel, TileShape::ROW_BYTES);
                ampere::cp_async(target(below, panel * SHARERS / 2), source, TileShape::CHUNK_BYTES, exists);
            }
            source = source + matrix.strides[2] * apart as i64;
        }
    }

    fn multiply(&self, tiles: [SharedTile; 2]) {
        // Both as (outer, depth).
        let [left, right] = [0, 1].map(|side| {
            let (tile, first, count) = (tiles[side], self.own[side], self.config.warp_tile[side]);
            match self.config.layouts[side] {
                Layout::Along => tile.rows(first, count).into(),
                Layout::Across => Operand::columns(tile, first, count).interleaved().transposed(),
            }
        });
        ampere::mma_accumulate(self.sums, OperandA::Shared(left), right.transposed(), self.config.at_once);
    }

    /// In f32, without tensor cores.
    fn multiply_plainly(&self, tiles: [SharedTile; 2]) {
        let origin = Accumulator::origin();
        for_range(0, self.config.depth(), 1, |term| {
            let factor = |side: usize, further: usize| {
                let term = if self.config.is_interleaved(side) { Operand::interleaved_row(term) } else { term };
                let [row, column] = self.config.layouts[side].place(self.own[side] + origin[side] + further, term);
                (tiles[side].places(row, column / 4)(0, 0) + column % 4 * 4).load::<F32>()
            };
            let rights: Vec<F32> = (0..self.config.warp_tile[1]).map(|column| factor(1, column)).collect();
            for (strip, sums) in self.sums.iter().enumerate() {
                let lefts = [0, Cell::HALVES_APART].map(|below| factor(0, strip * Accumulator::ROWS + below));
                sums.update(|cell, sum| lefts[cell.half].mul_add(rights[cell.column], sum));
            }
        });
    }
}
