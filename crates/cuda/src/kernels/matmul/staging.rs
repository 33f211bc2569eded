//! The Hopper GEMM's epilogue through shared memory, in panels of 64 × 64.
//!
//! Each consumer warpgroup writes to buffers of its own and goes on to its next work tile, while a store warp drains
//! them.

use undivided_ptx::hopper::{
    self, Arrivals, Pipeline, Stage, TmaDescriptor, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one,
};
use undivided_ptx::{
    Accumulator, Float, Fragments, I32, SharedMemory, SharedPointer, SharedTile, TileShape, for_range, warp, when,
};

use super::Coord;
use super::epilogue::{OutputParameters, TileEpilogue};
use super::hopper::{Config, Parameters};
use crate::kernels::hopper::roles::Warp;

pub const PANEL: usize = TileShape::PANEL_COLUMNS;
pub const PANEL_BYTES: usize = WARPGROUP_ROWS * TileShape::ROW_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staged {
    /// Of 16 bits, which is what `stmatrix` takes.
    pub element: Float,
    /// Panels for each warpgroup.
    pub buffers: usize,
    /// Whether TMA can store the output. If not, the store warps write it element by element, which still needs a
    /// column stride of 1.
    pub tma: bool,
    /// Whether the kernel computes bᵀ·aᵀ and transposes while staging. N comes in steps of 16 and M of 64, so that can
    /// fill a wave better.
    pub transposed: bool,
}

#[derive(Clone, Copy)]
pub struct Staging<'a> {
    pub pipeline: Pipeline,
    staged: Staged,
    config: &'a Config,
    map: TmaDescriptor,
    output: &'a OutputParameters,
}

impl Staged {
    pub fn bytes(self, warpgroups: usize) -> usize {
        warpgroups * self.buffers * PANEL_BYTES
    }
}

impl<'a> Staging<'a> {
    pub fn new(
        shared: &mut SharedMemory,
        buffers: SharedPointer,
        config: &'a Config,
        staged: Staged,
        parameters: &'a Parameters,
    ) -> Self {
        let arrivals = Arrivals { producers: WARPGROUP_WARPS, consumers: 1 };
        let pipeline = Pipeline::new(shared, buffers, PANEL_BYTES, config.warpgroups * staged.buffers, arrivals);
        Self { pipeline, staged, config, map: parameters.out, output: &parameters.output }
    }

    /// The m-tile and first column of each of a warpgroup's panels. An m-tile's last panel may overlap the one before.
    fn panels(&self) -> Vec<(usize, usize)> {
        let Config { m_tiles, block_n: columns, .. } = *self.config;
        let firsts = || (0..columns).step_by(PANEL).map(|first| first.min(columns - PANEL));
        (0..m_tiles).flat_map(|m_tile| firsts().map(move |first| (m_tile, first))).collect()
    }

    /// The buffer for `panel` of the thread block's work tile number `tile`.
    fn buffer(&self, warpgroup: I32, tile: I32, panel: usize) -> (Stage, SharedTile) {
        let stage = self.pipeline.stage((tile * self.panels().len() + panel) * self.config.warpgroups + warpgroup);
        (stage, TileShape { element: self.staged.element, rows: WARPGROUP_ROWS, columns: PANEL }.at(stage.buffer))
    }

    /// A consumer warp applies the epilogue and writes its rows to shared memory.
    pub fn write(&self, consumer: Warp, tile: I32, accs: &[Accumulator], tile_epilogue: &TileEpilogue) {
        for (panel, (m_tile, first)) in self.panels().into_iter().enumerate() {
            let (rounded, (stage, buffer)) =
                (Fragments::new(self.staged.element, PANEL), self.buffer(consumer.warpgroup, tile, panel));
            rounded.round_from(&accs[m_tile].part(first, PANEL), tile_epilogue.of_part(m_tile, first, PANEL));
            stage.wait_empty();
            match self.staged.transposed {
                true => buffer.store_transposed(consumer.warp % WARPGROUP_WARPS, &rounded),
                false => consumer.rows_of(buffer).store(&rounded),
            }
            if self.staged.tma {
                hopper::fence_proxy_async();
            }
            warp::sync();
            stage.commit();
        }
    }

    /// A store warp writes out the panels of `warpgroup`, whose first element is at `origin`.
    pub fn store(&self, warpgroup: I32, tile: I32, origin: Coord) {
        let panels = self.panels();
        // TMA stores in flight.
        let lag = if self.staged.tma { self.staged.buffers.min(panels.len()) } else { 1 };
        let release = |panel: usize, newer: usize| {
            if self.staged.tma {
                when(elect_one(), || hopper::tma_store_wait(newer));
            }
            warp::sync();
            self.buffer(warpgroup, tile, panel).0.release();
        };
        for (panel, &(m_tile, first)) in panels.iter().enumerate() {
            let ((stage, buffer), origin) =
                (self.buffer(warpgroup, tile, panel), origin.offset(m_tile * WARPGROUP_ROWS, first));
            let origin = if self.staged.transposed { origin.transposed() } else { origin };
            stage.wait_full();
            match self.staged.tma {
                true => when(elect_one(), || {
                    self.map.store(buffer, &[origin.column, origin.row, origin.batch[1], origin.batch[0]]);
                    hopper::tma_store_commit();
                }),
                false => self.store_unaligned(buffer, origin),
            }
            (panel + 1).checked_sub(lag).inspect(|&oldest| release(oldest, lag - 1));
        }
        (0..lag - 1).rev().for_each(|newer| release(panels.len() - 1 - newer, newer));
    }

    /// Stores a panel of any alignment. Adjacent lanes take adjacent elements.
    fn store_unaligned(&self, buffer: SharedTile, origin: Coord) {
        /// The swizzle's period.
        const ROWS: usize = 8;
        let (lane, rows, columns) = (warp::lane(), self.output.rows, self.output.columns);
        let (own, rows_left) = (origin.offset(0, lane), (rows - origin.row).min(WARPGROUP_ROWS));
        let has_column = [0, warp::LANES].map(|further| (own.column + further).lt(columns));
        let start = self.output.at(own);
        for_range(0, rows_left, ROWS, |first| {
            let (eight, mut target) = (buffer.rows(first, ROWS), start + first.widen() * self.output.strides[2]);
            let load = |row: usize| {
                let place = eight.places(row.into(), lane / 8);
                [0, 2].map(|pairs| (place(0, pairs) + lane % 8 * 2).load_half_word())
            };
            for (row, halves) in std::array::from_fn::<_, ROWS, _>(load).into_iter().enumerate() {
                for (half, bits) in halves.into_iter().enumerate() {
                    let exists = (rows_left - first).gt(row) & has_column[half];
                    target.index(half * warp::LANES, 2).store_bits_if(exists, bits, 2);
                }
                target = target + self.output.strides[2];
            }
        });
    }
}
