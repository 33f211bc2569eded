//! Attention on `mma.sync` and `cp.async`, for every GPU since Ampere.
//!
//! There is no warp specialization: each warp runs the tile scheduler, copies its share of every tile, and owns one or
//! two m-tiles of 16 rows. Each work tile has its own thread block, so the hardware balances the load.

pub mod backward;
pub mod forward;
pub mod global_tile;

use undivided_ptx::{Accumulator, I32, warp};

use super::parts::block_info::{BlockInfo, WorkTile};
use super::parts::masking::UnmaskedColumns;

/// How a thread block's warps divide a tile's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WarpLayout {
    pub warps: usize,
    /// 16-row tiles of each warp. Two share their B operand, which halves the loads from shared memory.
    pub m_tiles: usize,
}

/// The columns of a head that one launch computes, where all of them don't fit the registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Slice {
    pub first: usize,
    pub width: usize,
}

/// One of a warp's 16-row tiles.
#[derive(Clone, Copy)]
struct MTile {
    /// Its first row in the sequence.
    row: I32,
    clear: UnmaskedColumns,
}

impl WarpLayout {
    pub fn threads(self) -> usize {
        self.warps * warp::LANES
    }

    pub fn rows(self) -> usize {
        self.warps * self.warp_rows()
    }

    pub fn warp_rows(self) -> usize {
        self.m_tiles * Accumulator::ROWS
    }

    /// This warp's first row in the tile.
    fn own_row(self) -> I32 {
        warp::index() * self.warp_rows()
    }

    /// This warp's m-tiles, from row `first` of the work tile.
    fn m_tiles(self, block_info: &BlockInfo, work: &WorkTile, first: I32) -> Vec<MTile> {
        let band = block_info.problem.geometry.band(block_info.features.bounds, block_info.tiling.side, &work.sequence);
        let m_tile = |index: usize| {
            let (row, clear) = (work.row + first + index * Accumulator::ROWS, UnmaskedColumns::unset());
            clear.set(&band, row);
            MTile { row, clear }
        };
        (0..self.m_tiles).map(m_tile).collect()
    }
}

/// A zeroed accumulator for each m-tile.
pub fn zeros(m_tiles: usize, columns: usize) -> Vec<Accumulator> {
    (0..m_tiles).map(|_| Accumulator::new(columns)).inspect(Accumulator::clear).collect()
}
