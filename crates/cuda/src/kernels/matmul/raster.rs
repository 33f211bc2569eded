//! Rasterization: the order of the output's tiles.
//!
//! Work tiles go down a group of a few rows of tiles, then to its next column, and each group runs back the way that
//! the last one came. The tiles of a wave thus form a near square, and share their operands in L2.

use undivided_core::matmul::GroupedAxis;
use undivided_ptx::{I32, parameters};

use super::Coord;
use super::groups::Group;

parameters! {
    pub struct RasterArguments => RasterParameters {
        /// Tiles along M and N of one matrix. A cluster's tiles count as one.
        tiles_m: i32,
        tiles_n: i32,
        /// Rows of tiles in a group.
        group_m: i32,
        /// The extent of the batch's second axis.
        inner_batch: i32,
        splits: i32,
        /// The k-blocks of all of K, and of each split but the last. No split is empty.
        k_blocks: i32,
        k_blocks_per_split: i32,
        work_tiles: i32,
    }
}

/// One split of one tile of the output.
#[derive(Clone, Copy)]
pub struct WorkTile {
    pub origin: Coord,
    pub split: I32,
    pub first_k_block: I32,
    pub end_k_block: I32,
    /// In a grouped GEMM, the tile's group.
    pub group: Option<Group>,
}

impl WorkTile {
    /// The end of the rows that the tile may store, if that is not the output's.
    pub fn row_end(&self) -> Option<I32> {
        self.group.filter(|group| group.axis == GroupedAxis::Rows).map(|group| group.end)
    }

    /// Likewise for the terms that it may load.
    pub fn k_end(&self) -> Option<I32> {
        self.group.filter(|group| group.axis == GroupedAxis::Depth).map(|group| group.end)
    }

    /// With the first or the second half of its k-blocks, of which it must have two or more.
    pub fn half(self, half: I32) -> Self {
        let (middle, is_first) = ((self.first_k_block + self.end_k_block) / 2, half.eq(0));
        let first_k_block = is_first.select(self.first_k_block, middle);
        Self { first_k_block, end_k_block: is_first.select(middle, self.end_k_block), ..self }
    }

    /// Where a k-block starts along K.
    pub fn k(&self, k_block: I32, block_k: usize) -> I32 {
        let group = self.group.filter(|group| group.axis == GroupedAxis::Depth);
        group.iter().fold(k_block * block_k, |k, group| k + group.start)
    }
}

impl RasterParameters {
    /// `tile` is a tile's M and N.
    pub fn work_tile(&self, index: I32, tile: [usize; 2]) -> WorkTile {
        let Self { tiles_m: rows, tiles_n: columns, k_blocks, k_blocks_per_split, .. } = *self;
        let (layer, in_matrix) = index.div_rem(rows * columns);
        let (matrix, split) = layer.div_rem(self.splits);
        let (group, in_group) = in_matrix.div_rem(self.group_m * columns);
        let (column, row) = in_group.div_rem(self.group_m.min(rows - group * self.group_m));
        let column = (group & 1).eq(0).select(column, columns - 1 - column);
        let batch = matrix.div_rem(self.inner_batch).into();
        let origin = Coord { batch, row: (group * self.group_m + row) * tile[0], column: column * tile[1] };
        WorkTile {
            origin,
            split,
            first_k_block: split * k_blocks_per_split,
            end_k_block: k_blocks.min((split + 1) * k_blocks_per_split),
            group: None,
        }
    }
}
