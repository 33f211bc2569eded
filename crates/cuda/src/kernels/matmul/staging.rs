//! The way of a Hopper block's results through shared memory, in panels of 64 × 64.
//!
//! Each warpgroup fills buffers of its own and goes on to its next tile, while a moving warp empties them.

use undivided_ptx::hopper::{
    self, Arrivals, Pipeline, Stage, TmaDescriptor, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one,
};
use undivided_ptx::{
    Accumulator, Float, Fragments, I32, SharedMemory, SharedPointer, SharedTile, TileShape, for_range, warp, when,
};

use super::Corner;
use super::output::{Finisher, OutputParameters};
use crate::kernels::hopper::roles::Warp;

pub const PANEL: usize = TileShape::PANEL_COLUMNS;
pub const PANEL_BYTES: usize = WARPGROUP_ROWS * TileShape::ROW_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staged {
    /// Of each warpgroup.
    pub buffers: usize,
    /// Whether tensor copies can reach the output. If not, the moving warps store it an element at a time; its
    /// columns must still be adjacent.
    pub mapped: bool,
    /// Whether the sums are those of bᵀ·aᵀ, which swaps the sides on which a tile's extent comes in fine steps.
    pub transposed: bool,
}

#[derive(Clone, Copy)]
pub struct Staging<'a> {
    pub pipeline: Pipeline,
    staged: Staged,
    element: Float,
    groups: usize,
    /// Strips of 64 rows, and columns, of each warpgroup.
    extents: [usize; 2],
    map: TmaDescriptor,
    output: &'a OutputParameters,
}

impl Staged {
    pub fn bytes(self, groups: usize) -> usize {
        groups * self.buffers * PANEL_BYTES
    }

    pub fn at<'a>(
        self,
        (shared, buffers): (&mut SharedMemory, SharedPointer),
        element: Float,
        [groups, strips, columns]: [usize; 3],
        (map, output): (TmaDescriptor, &'a OutputParameters),
    ) -> Staging<'a> {
        let pipeline = Pipeline::new(
            shared,
            buffers,
            PANEL_BYTES,
            groups * self.buffers,
            Arrivals { producers: WARPGROUP_WARPS, consumers: 1 },
        );
        Staging { pipeline, staged: self, element, groups, extents: [strips, columns], map, output }
    }
}

impl Staging<'_> {
    /// The strip and the first column of each of a warpgroup's panels. The last of a strip may overlap the one before.
    fn panels(&self) -> Vec<(usize, usize)> {
        let [strips, columns] = self.extents;
        let firsts = || (0..columns).step_by(PANEL).map(|first| first.min(columns - PANEL));
        (0..strips).flat_map(|strip| firsts().map(move |first| (strip, first))).collect()
    }

    /// The buffer of a `panel` of the block's `tile`, counted from 0.
    fn buffer(&self, group: I32, tile: I32, panel: usize) -> (Stage, SharedTile) {
        let stage = self.pipeline.stage((tile * self.panels().len() + panel) * self.groups + group);
        (stage, TileShape { element: self.element, rows: WARPGROUP_ROWS, columns: PANEL }.at(stage.buffer))
    }

    /// A computing warp finishes and hands over its sums.
    pub fn fill(&self, consumer: Warp, tile: I32, sums: &[Accumulator], finisher: &Finisher) {
        for (panel, (strip, first)) in self.panels().into_iter().enumerate() {
            let (rounded, (stage, buffer)) =
                (Fragments::new(self.element, PANEL), self.buffer(consumer.group, tile, panel));
            rounded.round_from(&sums[strip].part(first, PANEL), finisher.of_part(strip, first, PANEL));
            stage.wait_empty();
            match self.staged.transposed {
                true => buffer.store_transposed(consumer.warp % WARPGROUP_WARPS, &rounded),
                false => consumer.rows_of(buffer).store(&rounded),
            }
            if self.staged.mapped {
                hopper::fence_proxy_async();
            }
            warp::sync();
            stage.commit();
        }
    }

    /// A moving warp stores the results of a `group`, which start at `corner`.
    pub fn empty(&self, group: I32, tile: I32, corner: Corner) {
        let panels = self.panels();
        // Stores that are under way together.
        let lag = if self.staged.mapped { self.staged.buffers.min(panels.len()) } else { 1 };
        let release = |panel: usize, newer: usize| {
            if self.staged.mapped {
                when(elect_one(), || hopper::tma_store_wait(newer));
            }
            warp::sync();
            self.buffer(group, tile, panel).0.release();
        };
        for (panel, &(strip, first)) in panels.iter().enumerate() {
            let ((stage, buffer), corner) =
                (self.buffer(group, tile, panel), corner.further(strip * WARPGROUP_ROWS, first));
            let corner = if self.staged.transposed { corner.transposed() } else { corner };
            stage.wait_full();
            match self.staged.mapped {
                true => when(elect_one(), || {
                    self.map.store(buffer, &[corner.column, corner.row, corner.batch[1], corner.batch[0]]);
                    hopper::tma_store_commit();
                }),
                false => self.drain(buffer, corner),
            }
            (panel + 1).checked_sub(lag).inspect(|&oldest| release(oldest, lag - 1));
        }
        (0..lag - 1).rev().for_each(|newer| release(panels.len() - 1 - newer, newer));
    }

    /// Stores a panel of any alignment. Adjacent lanes take adjacent elements.
    fn drain(&self, buffer: SharedTile, corner: Corner) {
        /// The swizzle's period.
        const ROWS: usize = 8;
        let (lane, [rows, columns]) = (warp::lane(), self.output.extents);
        let (own, rows_left) = (corner.further(0, lane), (rows - corner.row).min(WARPGROUP_ROWS));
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
