//! The GEMM on `mma.sync` and `cp.async`: for GPUs other than Hopper, for f32, and for few rows by an FP8 weight.
//!
//! Each work tile has a thread block. All its warps copy k-blocks of A and B into a multistage pipeline, `stages − 1`
//! ahead, and each accumulates its own warp tile. The epilogue stores from registers. An FP8 B is widened in registers.

use undivided_ptx::ampere::{self, Operand, OperandA};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Cell, F32, Float, I32, Parameter, SharedPointer, SharedTile, Target, TileShape, build, for_range,
    grid, parameters, warp, when,
};

use super::epilogue::{DirectStore, Epilogue, EpilogueParameters, OutputArguments};
use super::groups::{GroupArguments, GroupParameters, GroupedTiles, Grouping};
use super::raster::{RasterArguments, WorkTile};
use super::scales::{Scaling, ScalingParameters, TileScales, WarpTile};
use super::{A, B, Layout};
use crate::kernels::helpers::griddep_sync;
use crate::kernels::mma::zeros;
use crate::kernels::parts::two_level::TwoLevel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The types and layouts of [`A`] and [`B`]. The output's type is in `store`.
    pub elements: [Float; 2],
    pub layouts: [Layout; 2],
    /// Warps along M and N.
    pub warps: [usize; 2],
    /// Each warp's M and N: powers of 2, from 16.
    pub warp_tile: [usize; 2],
    pub stages: usize,
    /// As for [`ampere::mma_accumulate`].
    pub in_flight: usize,
    /// For very large K: see [`TwoLevel`].
    pub flush_interval: Option<usize>,
    pub epilogue: Epilogue,
    pub store: DirectStore,
    /// Its [`GroupArguments`] come before those of the epilogue.
    pub grouping: Option<Grouping>,
    /// Its arguments come between those.
    pub scaling: Scaling,
    /// Hopper widens FP8 with fewer instructions.
    pub target: Target,
}

parameters! {
    /// An operand as stored, (batch, batch, rows, columns), whose rows are whole, aligned chunks of 16 bytes.
    pub struct MatrixArguments => MatrixParameters {
        address: Address,
        /// In bytes.
        strides: [i64; 3],
        /// What lies beyond these loads as zero.
        rows: i32,
        columns: i32,
    }
}

parameters! {
    pub struct Arguments => Parameters {
        operands: [MatrixArguments; 2],
        raster: RasterArguments,
        output: OutputArguments,
    }
}

impl Config {
    pub fn tile(&self) -> [usize; 2] {
        [A, B].map(|operand| self.warps[operand] * self.warp_tile[operand])
    }

    /// One swizzled row of B, whose type is not the wider.
    pub fn block_k(&self) -> usize {
        TileShape::ROW_BYTES / self.elements[B].bytes()
    }

    pub fn threads(&self) -> usize {
        self.warps[0] * self.warps[1] * warp::LANES
    }

    /// The tile of [`A`] or [`B`] in a stage.
    fn shape(&self, operand: usize) -> TileShape {
        self.layouts[operand].shape(self.elements[operand], self.tile()[operand], self.block_k())
    }

    pub fn stage_bytes(&self) -> usize {
        self.shape(A).bytes() + self.shape(B).bytes()
    }

    /// See [`Operand::interleaved`].
    fn is_interleaved(&self, operand: usize) -> bool {
        self.elements[operand] == Float::F32 && self.layouts[operand] == Layout::MnMajor
    }

    pub fn name(&self) -> String {
        let [rows, columns] = self.tile();
        let name = super::name("mma", self.elements, self.layouts, [rows, columns, self.block_k()]);
        name + &Grouping::suffix(self.grouping) + &self.scaling.suffix() + &self.epilogue.suffix()
    }

    pub fn build(&self) -> Kernel {
        build::<Arguments>(&self.name(), self.target, self.threads(), |parameters, shared| {
            let groups = self.grouping.map(|_| GroupArguments::declare("_groups"));
            let (scales, sources) = (self.scaling.declare(false), self.epilogue.declare(false));
            griddep_sync(self.target);
            let buffers = shared.take("stages", self.stages * self.stage_bytes(), TileShape::ALIGNMENT);
            let run = |work| self.run(parameters, groups.as_ref(), (&scales, &sources), buffers, work);
            let Some((Grouping { axis, .. }, groups)) = self.grouping.zip(groups.as_ref()) else {
                return run(parameters.raster.work_tile(grid::block(), self.tile()));
            };
            // The grid has as many blocks as any offsets could need.
            let [rows, columns] = self.tile();
            let tiles = GroupedTiles::new(axis, &groups.offsets, &parameters.raster, [rows, columns, self.block_k()]);
            when(grid::block().lt(tiles.count), || run(tiles.work_tile(grid::block())));
        })
    }

    fn run(
        &self,
        parameters: &Parameters,
        groups: Option<&GroupParameters>,
        (scales, sources): (&ScalingParameters, &EpilogueParameters),
        buffers: SharedPointer,
        work: WorkTile,
    ) {
        let (down, across) = warp::index().div_rem(self.warps[1]);
        let own = [down * self.warp_tile[0], across * self.warp_tile[1]];
        let m_tiles = self.warp_tile[0] / Accumulator::ROWS;
        let accs: Vec<_> = (0..m_tiles).map(|_| Accumulator::new(self.warp_tile[1])).collect();
        let two_level = TwoLevel::new(self.flush_interval, self.block_k(), accs.iter().map(|accs| (accs, None)));
        let (origin, output, columns) = (work.origin.offset(own[0], own[1]), &parameters.output, self.warp_tile[1]);
        let origins: Vec<_> = (0..m_tiles).map(|m_tile| origin.offset(m_tile * Accumulator::ROWS, 0)).collect();
        let extents = [work.row_end().unwrap_or(output.rows), output.columns];
        let gather = groups.filter(|_| self.grouping.is_some_and(|grouping| grouping.gathered == Some(A)));
        let tile = WarpTile { work, block_k: self.block_k(), origins: &origins, columns, extents, gather };
        let scales = (scales, &tile);
        let cta = Cta { config: self, parameters, groups, scales, work, buffers, own, accs: &accs, two_level };

        cta.mainloop(Cta::multiply);
        if self.elements[A] == Float::F32 {
            // 3xTF32 turns an infinity, or a value that rounds to one, into NaN. Such a tile is redone with FMAs.
            let total = accs.iter().flat_map(Accumulator::registers).fold(F32::from(0.0), |total, &sum| total + sum);
            when(grid::sync_block_or(total.ne(total)), || cta.mainloop(Cta::multiply_with_fma));
        }

        let tile_epilogue = self.epilogue.prepare(sources, extents, origins, columns);
        self.store.store(output, work.split, &accs, &tile_epilogue);
    }
}

struct Cta<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    groups: Option<&'a GroupParameters>,
    scales: (&'a ScalingParameters, &'a WarpTile<'a>),
    work: WorkTile,
    buffers: SharedPointer,
    /// This warp's first row and column in the tile.
    own: [I32; 2],
    accs: &'a [Accumulator],
    two_level: TwoLevel,
}

impl Cta<'_> {
    fn tiles(&self, k_block: I32) -> [SharedTile; 2] {
        let stage = self.buffers + k_block % self.config.stages * self.config.stage_bytes();
        [A, B].map(|operand| self.config.shape(operand).at(stage + operand * self.config.shape(A).bytes()))
    }

    /// The mainloop, with `multiply` for each k-block.
    fn mainloop(&self, multiply: fn(&Self, &[Accumulator], [SharedTile; 2])) {
        let (WorkTile { first_k_block, end_k_block, .. }, ahead) = (self.work, self.config.stages - 1);
        let load = |k_block: I32| {
            when(k_block.lt(end_k_block), || (0..2).for_each(|operand| self.start_load(operand, k_block)));
            ampere::cp_async_commit();
        };
        for_range(first_k_block, first_k_block + ahead, 1, load);
        let scales = TileScales::new(self.config.scaling, self.scales.0, self.scales.1);
        self.accs.iter().for_each(Accumulator::clear);
        self.two_level.start_tile();
        for_range(first_k_block, end_k_block, 1, |k_block| {
            ampere::cp_async_wait(ahead - 1);
            grid::sync_block();
            load(k_block + ahead);
            if self.config.scaling.varies_along_k() {
                let columns = self.config.warp_tile[1];
                let partials = zeros(self.accs.len(), columns);
                scales.advance(k_block);
                multiply(self, &partials, self.tiles(k_block));
                for (m_tile, (accs, partial)) in self.accs.iter().zip(&partials).enumerate() {
                    scales.promotion(m_tile, 0, columns)(accs, partial);
                }
            } else {
                multiply(self, self.accs, self.tiles(k_block));
            }
            self.two_level.step();
        });
        self.two_level.finish_tile();
        scales.finish(self.accs);
    }

    /// Starts the `cp.async`s of one operand's k-block. Eight threads take a row of a panel.
    fn start_load(&self, operand: usize, k_block: I32) {
        const ROW_THREADS: usize = TileShape::ROW_BYTES / TileShape::CHUNK_BYTES;
        let (config, matrix, origin) = (self.config, &self.parameters.operands[operand], self.work.origin);
        let (tile, bytes, row_step) =
            (self.tiles(k_block)[operand], config.elements[operand].bytes(), config.threads() / ROW_THREADS);
        assert!(
            row_step.is_multiple_of(8) && tile.shape.rows.is_multiple_of(row_step),
            "expected a multiple of {row_step} rows, got {config:?}"
        );
        let (own_row, chunk) = (grid::thread() / ROW_THREADS, grid::thread() % ROW_THREADS);
        let target = tile
            .places(if config.is_interleaved(operand) { Operand::interleaved_row(own_row) } else { own_row }, chunk);
        let [row, column] =
            config.layouts[operand].place([origin.row, origin.column][operand], self.work.k(k_block, config.block_k()));
        let (row, own_column) = (row + own_row, chunk * (TileShape::CHUNK_BYTES / bytes));
        let end = self.work.k_end().or(self.work.row_end().filter(|_| operand == A)).unwrap_or(matrix.rows);
        let rows_left = end - row;
        let columns_left = (matrix.columns - column).min(tile.shape.columns) - own_column;
        let start_of = |row| {
            let start = matrix.address.strided(&[origin.batch[0], origin.batch[1], row], &matrix.strides);
            start.index(column + own_column, bytes)
        };
        let gathers = self.groups.filter(|_| config.grouping.is_some_and(|it| it.gathered == Some(operand)));
        let belows = (0..tile.shape.rows).step_by(row_step);
        let indices: Vec<_> =
            belows.clone().map(|below| gathers.map(|groups| groups.index(row + below, end))).collect();
        let mut source = start_of(row);
        for (below, index) in belows.zip(indices) {
            source = index.map_or(source, start_of);
            for panel in 0..tile.shape.panels() {
                let exists = rows_left.gt(below) & columns_left.gt(panel * TileShape::ROW_BYTES / bytes);
                let source = source.index(panel, TileShape::ROW_BYTES);
                ampere::cp_async(target(below, panel * ROW_THREADS / 2), source, TileShape::CHUNK_BYTES, exists);
            }
            source = source + matrix.strides[2] * row_step as i64;
        }
    }

    fn multiply(&self, accs: &[Accumulator], tiles: [SharedTile; 2]) {
        // As (M, K) and (N, K).
        let [left, right] = [A, B].map(|operand| {
            let (tile, first, count) = (tiles[operand], self.own[operand], self.config.warp_tile[operand]);
            match self.config.layouts[operand] {
                Layout::KMajor => tile.rows(first, count).into(),
                Layout::MnMajor => Operand::columns(tile, first, count).interleaved().transposed(),
            }
        });
        let left =
            if self.config.elements[B] == Float::E4m3 { OperandA::BesideFp8(left) } else { OperandA::Shared(left) };
        ampere::mma_accumulate(accs, left, right.transposed(), self.config.in_flight);
    }

    /// In f32 with FMAs, without tensor cores.
    fn multiply_with_fma(&self, accs: &[Accumulator], tiles: [SharedTile; 2]) {
        let origin = Accumulator::origin();
        for_range(0, self.config.block_k(), 1, |term| {
            let factor = |operand: usize, further: usize| {
                let term = if self.config.is_interleaved(operand) { Operand::interleaved_row(term) } else { term };
                let [row, column] =
                    self.config.layouts[operand].place(self.own[operand] + origin[operand] + further, term);
                (tiles[operand].places(row, column / 4)(0, 0) + column % 4 * 4).load::<F32>()
            };
            let rights: Vec<F32> = (0..self.config.warp_tile[1]).map(|column| factor(B, column)).collect();
            for (m_tile, accs) in accs.iter().enumerate() {
                let lefts = [0, Cell::HALVES_APART].map(|below| factor(A, m_tile * Accumulator::ROWS + below));
                accs.update(|cell, sum| lefts[cell.half].mul_add(rights[cell.column], sum));
            }
        });
    }
}
