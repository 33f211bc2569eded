//! The Hopper GEMM's loads of an operand whose rows go through an index. TMA cannot gather, so two warps copy them with
//! `cp.async`, eight threads to a row of a panel. Rows beyond the group's end are filled with zeros.

use undivided_ptx::hopper::Stage;
use undivided_ptx::{I32, Pointer, Pred, SharedTile, TileShape, warp};

use super::groups::GroupParameters;
use super::hopper::Config;
use super::raster::WorkTile;
use crate::kernels::cached::cp_async::{CopyWidth, RowLoader, Source};
use crate::kernels::helpers::TensorParameters;

/// The first two of the producer warpgroup. The other two are store warps.
pub const WARPS: usize = 2;
const LOADER: RowLoader = RowLoader { threads: WARPS * warp::LANES };

/// A thread's part of one work tile's loads.
pub struct Gather<'a> {
    config: &'a Config,
    groups: &'a GroupParameters,
    operand: usize,
    work: WorkTile,
    /// For the next k-block: the one row that this thread looks up, in each part of the tile that the threads can.
    indices: Vec<I32>,
}

impl<'a> Gather<'a> {
    pub fn new(config: &'a Config, groups: &'a GroupParameters, operand: usize, work: WorkTile) -> Self {
        let gather = Self { config, groups, operand, work, indices: Vec::new() };
        Self { indices: gather.look_up(work.first_k_block).into_iter().map(I32::variable).collect(), ..gather }
    }

    /// The row and the column in memory where a k-block's tile starts.
    fn place(&self, k_block: I32) -> [I32; 2] {
        let outer = [self.work.origin.row, self.work.origin.column][self.operand];
        self.config.layouts[self.operand].place(outer, self.work.k(k_block, self.config.block_k))
    }

    fn look_up(&self, k_block: I32) -> Vec<I32> {
        let (first, end) = (self.place(k_block)[0] + LOADER.found_row(), self.work.group.expect("it has groups").end);
        let parts = (0..self.config.loaded(self.operand).rows).step_by(LOADER.threads);
        parts.map(|below| self.groups.index(first + below, end)).collect()
    }

    /// Starts to fill the `tile` of an empty `stage`.
    pub fn load(&self, stage: Stage, tile: SharedTile, k_block: I32) {
        let (matrix, bytes, column) = (&self.groups.source, tile.shape.element.bytes(), self.place(k_block)[1]);
        let (panel_columns, chunk_columns) = (TileShape::ROW_BYTES / bytes, TileShape::CHUNK_BYTES / bytes);
        let columns_left = matrix.columns - column - warp::lane() % (panel_columns / chunk_columns) * chunk_columns;
        let tensor = TensorParameters { address: matrix.address, strides: [0i64; 4].map(Into::into) };
        let source = Source { tensor: &tensor, copy_width: CopyWidth::Bytes16, dim: panel_columns };
        let indices: Vec<_> = self.indices.iter().map(|index| index.now()).collect();
        // Along K the rows change with each k-block. Asked for after the copies, they would arrive after them.
        if self.work.k_end().is_some() {
            self.indices.iter().zip(self.look_up(k_block + 1)).for_each(|(index, next)| index.set(next));
        }
        for (part, index) in indices.into_iter().enumerate() {
            let start = matrix.address.strided(&[index], &matrix.strides[2..]).index(column, bytes);
            let (rows, part) =
                (LOADER.share((start, index.ge(0)), LOADER.threads), tile.rows(part * LOADER.threads, LOADER.threads));
            for panel in 0..tile.shape.panels() {
                let has_column = columns_left.gt(panel * panel_columns);
                let in_panel = |&(start, exists): &(Pointer, Pred)| {
                    (start.index(panel, TileShape::ROW_BYTES), has_column & exists)
                };
                let target = part.panels(panel, panel_columns);
                LOADER.start_load(target, source, &rows.iter().map(in_panel).collect::<Vec<_>>());
            }
        }
        stage.commit_cp_async();
    }
}
