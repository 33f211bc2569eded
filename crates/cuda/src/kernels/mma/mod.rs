//! Attention on `mma.sync` and `cp.async`, which every GPU since Ampere has.
//!
//! All warps of a block do the same: each follows the schedule by itself, copies its share of every tile, and owns
//! one or two strips of 16 rows. There is a block for each ticket, so the hardware balances the load.

pub mod backward;
pub mod forward;
pub mod tokens;

use undivided_ptx::{Accumulator, I32, warp};

use super::parts::block_info::{BlockInfo, WorkTile};
use super::parts::masking::ClearColumns;

/// How a block's warps share a tile's rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Team {
    pub warps: usize,
    /// Of each warp. Two halve its loads from shared memory, if the registers hold both.
    pub strips: usize,
}

/// One of a warp's strips.
#[derive(Clone, Copy)]
struct Strip {
    /// Its first row in the sequence.
    row: I32,
    clear: ClearColumns,
}

impl Team {
    pub fn threads(self) -> usize {
        self.warps * warp::LANES
    }

    pub fn rows(self) -> usize {
        self.warps * self.warp_rows()
    }

    pub fn warp_rows(self) -> usize {
        self.strips * Accumulator::ROWS
    }

    /// This warp's first row in the tile.
    fn own_row(self) -> I32 {
        warp::index() * self.warp_rows()
    }

    /// This warp's, from the tile's row `first`.
    fn strips(self, block_info: &BlockInfo, work: &WorkTile, first: I32) -> Vec<Strip> {
        let band = block_info.problem.geometry.band(block_info.features.bounds, block_info.tiling.side, &work.sequence);
        let strip = |index: usize| {
            let (row, clear) = (work.row + first + index * Accumulator::ROWS, ClearColumns::unset());
            clear.set(&band, row);
            Strip { row, clear }
        };
        (0..self.strips).map(strip).collect()
    }
}

/// Zeros, for each of `strips`.
pub fn zeros(strips: usize, columns: usize) -> Vec<Accumulator> {
    (0..strips).map(|_| Accumulator::new(columns)).inspect(Accumulator::clear).collect()
}
