//! The Hopper GEMM's epilogue through shared memory, in panels of 64 × 64.
//!
//! Each consumer warpgroup writes to buffers of its own and goes on to its next work tile, while a store warp drains
//! them. That warp also loads the panels of captured matrices into a free buffer, where the results then replace them.

use undivided_core::matmul::Captured;
use undivided_ptx::hopper::{self, Arrivals, Pipeline, TmaDescriptor, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one};
use undivided_ptx::{
    Accumulator, Float, Fragments, I32, SharedMemory, SharedPointer, SharedTile, TileShape, for_range,
    schedule_barrier, warp, when,
};

use super::Coord;
use super::epilogue::{Access, Epilogue, EpilogueParameters, OutputParameters, Source, TileEpilogue};
use super::groups::box_at;
use super::hopper::{Config, Parameters};
use super::raster::WorkTile;
use crate::kernels::helpers::TensorParameters;
use crate::kernels::hopper::roles::Warp;

pub const PANEL: usize = TileShape::PANEL_COLUMNS;
pub const PANEL_BYTES: usize = WARPGROUP_ROWS * TileShape::ROW_BYTES;
/// Columns that a consumer finishes at a time where registers are scarce.
const PIECE: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Staged {
    /// Of 16 bits, which is what `stmatrix` takes.
    pub element: Float,
    /// For each warpgroup. Each has [`Staged::buffer_panels`].
    pub buffers: usize,
    /// Whether TMA can store the results. If not, the store warps write them element by element, which still needs a
    /// column stride of 1.
    pub tma: bool,
    /// Whether the kernel computes bᵀ·aᵀ and transposes while staging. N comes in steps of 16 and M of 64, so that can
    /// fill a wave better.
    pub transposed: bool,
}

#[derive(Clone, Copy)]
pub struct Staging<'a> {
    /// Of results, from the consumers to the store warps.
    results: Pipeline,
    /// Of captured panels, the other way through the same buffers. A full stage of it stands for an empty one of
    /// `results`.
    captured: Option<Pipeline>,
    staged: Staged,
    config: &'a Config,
    map: TmaDescriptor,
    output: &'a OutputParameters,
    sources: &'a EpilogueParameters,
}

/// One use of a buffer.
#[derive(Clone)]
struct Step {
    m_tile: usize,
    first_column: usize,
    /// The results that it holds, a panel each.
    results: std::ops::Range<usize>,
}

impl Staged {
    /// Results share a buffer only if they are made from the same captured panels.
    pub fn buffer_panels(epilogue: Epilogue) -> usize {
        match epilogue.with_access(&[Access::Tma]).len() {
            0 => 1,
            captured => captured.max(epilogue.results()),
        }
    }

    pub fn bytes(self, warpgroups: usize, epilogue: Epilogue) -> usize {
        warpgroups * self.buffers * Self::buffer_panels(epilogue) * PANEL_BYTES
    }
}

impl<'a> Staging<'a> {
    pub fn new(
        shared: &mut SharedMemory,
        buffers: SharedPointer,
        config: &'a Config,
        staged: Staged,
        parameters: &'a Parameters,
        sources: &'a EpilogueParameters,
    ) -> Self {
        let (bytes, stages) =
            (Staged::buffer_panels(config.epilogue) * PANEL_BYTES, config.warpgroups * staged.buffers);
        let mut pipeline =
            |producers| Pipeline::new(shared, buffers, bytes, stages, Arrivals { producers, consumers: 1 });
        let results = pipeline(WARPGROUP_WARPS);
        let captured = (!config.epilogue.with_access(&[Access::Tma]).is_empty()).then(|| pipeline(1));
        Self { results, captured, staged, config, map: parameters.out, output: &parameters.output, sources }
    }

    pub fn pipelines(&self) -> impl Iterator<Item = Pipeline> {
        [self.results].into_iter().chain(self.captured)
    }

    fn loaded(&self) -> Vec<Captured> {
        self.config.epilogue.with_access(&[Access::Tma])
    }

    /// A warpgroup's steps for one tile. An m-tile's last panel may overlap the one before.
    fn steps(&self) -> Vec<Step> {
        let (Config { m_tiles, epilogue, .. }, columns) = (*self.config, self.config.out_columns());
        let together = if self.captured.is_some() { epilogue.results() } else { 1 };
        let mut steps = Vec::new();
        for m_tile in 0..m_tiles {
            for first_column in (0..columns).step_by(PANEL).map(|first| first.min(columns - PANEL)) {
                let firsts = (0..epilogue.results()).step_by(together);
                steps.extend(firsts.map(|first| Step { m_tile, first_column, results: first..first + together }));
            }
        }
        steps
    }

    /// The pipelines' iteration for `step` of a warpgroup's tile number `tile`.
    fn iteration(&self, warpgroup: I32, tile: I32, step: usize) -> I32 {
        (tile * self.steps().len() + step) * self.config.warpgroups + warpgroup
    }

    fn panel(&self, buffer: SharedPointer, index: usize) -> SharedTile {
        TileShape { element: self.staged.element, rows: WARPGROUP_ROWS, columns: PANEL }
            .at(buffer + index * PANEL_BYTES)
    }

    /// A consumer warp applies the epilogue and writes its rows to shared memory.
    pub fn write(&self, consumer: Warp, tile: I32, accs: &[Accumulator], tile_epilogue: &TileEpilogue) {
        let (element, loaded) = (self.staged.element, self.loaded());
        for (number, Step { m_tile, first_column, results }) in self.steps().into_iter().enumerate() {
            let iteration = self.iteration(consumer.warpgroup, tile, number);
            let stage = self.results.stage(iteration);
            let own_rows = |index: usize| consumer.rows_of(self.panel(stage.buffer, index));
            let rounded = |first: usize, count: usize| -> Vec<Fragments> {
                let staged = |which| {
                    let (fragments, index) =
                        (Fragments::new(element, count), loaded.iter().position(|&it| it == which));
                    own_rows(index.expect("it comes by TMA")).load_columns_into(first, &fragments);
                    fragments.values()
                };
                let part = accs[m_tile].part(first_column + first, count);
                let value = tile_epilogue.of_part(m_tile, first_column + first, &part, staged);
                results
                    .clone()
                    .map(|result| Fragments::rounded(element, &part, |cell, acc| value(result, cell, acc)))
                    .collect()
            };
            if self.config.epilogue.is_heavy() {
                self.captured.map_or_else(|| stage.wait_empty(), |captured| captured.stage(iteration).wait_full());
                let piece = PIECE / loaded.len().clamp(1, 2);
                for first in (0..PANEL).step_by(piece) {
                    schedule_barrier(|| {
                        let pieces = rounded(first, piece);
                        pieces.iter().enumerate().for_each(|(index, it)| own_rows(index).store_columns(first, it));
                    });
                }
            } else {
                let whole = &rounded(0, PANEL)[0];
                stage.wait_empty();
                match self.staged.transposed {
                    true => self.panel(stage.buffer, 0).store_transposed(consumer.warp % WARPGROUP_WARPS, whole),
                    false => own_rows(0).store(whole),
                }
            }
            if self.staged.tma {
                hopper::fence_proxy_async();
            }
            warp::sync();
            stage.commit();
        }
    }

    /// A store warp writes out the panels of `warpgroup`, whose first element is the origin of `work`.
    pub fn store(&self, warpgroup: I32, tile: I32, work: &WorkTile) {
        let (origin, row_end) = (work.origin, work.row_end());
        let (steps, Staged { buffers, tma, transposed, .. }) = (self.steps(), self.staged);
        let origin_of = |step: usize| {
            let origin = origin.offset(steps[step].m_tile * WARPGROUP_ROWS, steps[step].first_column);
            if transposed { origin.transposed() } else { origin }
        };
        let coordinates = |at: Coord| box_at([at.column, at.row], at.batch, None);
        let maps: Vec<_> = self.loaded().into_iter().filter_map(|which| self.sources.of(which).map()).collect();
        let load = |step: usize| {
            let Some(captured) = self.captured.filter(|_| step < steps.len()) else { return };
            let stage = captured.stage(self.iteration(warpgroup, tile, step));
            stage.fill(maps.len() * PANEL_BYTES, |done| {
                for (index, map) in maps.iter().enumerate() {
                    map.load(self.panel(stage.buffer, index), &coordinates(origin_of(step)), done);
                }
            });
        };
        // The first panels arrive during the mainloop, and the others wait in L2.
        (0..buffers).for_each(load);
        when(if maps.is_empty() { false.into() } else { elect_one() }, || {
            let shape = TileShape { element: self.staged.element, rows: WARPGROUP_ROWS, columns: PANEL };
            for step in buffers..steps.len() {
                maps.iter().for_each(|map| map.prefetch_tile(shape, &coordinates(origin_of(step))));
            }
        });
        // TMA stores in flight. A buffer that waits for captured panels is refilled as soon as it can be.
        let lag = if tma && self.captured.is_none() { buffers.min(steps.len()) } else { 1 };
        let release = |step: usize, newer: usize| {
            if tma {
                when(elect_one(), || hopper::tma_store_wait(newer));
            }
            warp::sync();
            match self.captured {
                Some(_) => load(step + buffers),
                None => self.results.stage(self.iteration(warpgroup, tile, step)).release(),
            }
        };
        let first = if tma { Source::Map(self.map) } else { Source::Tensor(self.output.tensor) };
        let targets: Vec<_> = [first].into_iter().chain(self.sources.further.into_iter().flatten()).collect();
        for (number, step) in steps.iter().enumerate() {
            let (stage, origin) = (self.results.stage(self.iteration(warpgroup, tile, number)), origin_of(number));
            let panels =
                || targets[step.results.clone()].iter().zip((0..).map(|index| self.panel(stage.buffer, index)));
            stage.wait_full();
            match tma {
                true => when(elect_one(), || {
                    panels().for_each(|(target, panel)| {
                        let place = box_at([origin.column, origin.row], origin.batch, row_end);
                        target.map().iter().for_each(|map| map.store(panel, &place))
                    });
                    hopper::tma_store_commit();
                }),
                false => {
                    panels().for_each(|(target, panel)| self.store_unaligned(panel, &target.tensor(), origin, row_end))
                }
            }
            (number + 1).checked_sub(lag).inspect(|&oldest| release(oldest, lag - 1));
        }
        (0..lag - 1).rev().for_each(|newer| release(steps.len() - 1 - newer, newer));
    }

    /// Stores a panel of any alignment. Adjacent lanes take adjacent elements.
    fn store_unaligned(&self, buffer: SharedTile, tensor: &TensorParameters, origin: Coord, row_end: Option<I32>) {
        /// The swizzle's period.
        const ROWS: usize = 8;
        let (lane, rows, columns) = (warp::lane(), row_end.unwrap_or(self.output.rows), self.output.columns);
        let (own, rows_left) = (origin.offset(0, lane), (rows - origin.row).min(WARPGROUP_ROWS));
        let has_column = [0, warp::LANES].map(|further| (own.column + further).lt(columns));
        let start = own.within(tensor);
        for_range(0, rows_left, ROWS, |first| {
            let (eight, mut target) = (buffer.rows(first, ROWS), start + first.widen() * tensor.strides[2]);
            let load = |row: usize| {
                let place = eight.places(row.into(), lane / 8);
                [0, 2].map(|pairs| (place(0, pairs) + lane % 8 * 2).load_half_word())
            };
            for (row, halves) in std::array::from_fn::<_, ROWS, _>(load).into_iter().enumerate() {
                for (half, bits) in halves.into_iter().enumerate() {
                    let exists = (rows_left - first).gt(row) & has_column[half];
                    target.index(half * warp::LANES, 2).store_bits_if(exists, bits, 2);
                }
                target = target + tensor.strides[2];
            }
        });
    }
}
