//! The split-KV producer's loads from an FP8 cache. It widens each block once, so consumers see a 16-bit cache.
//!
//! It takes no further shared memory. A row's 128 bytes will fill two panels of the stage, so cp.async leaves them in
//! the first, and the same eight threads later widen them in place. They land side by side, or cp.async would not
//! coalesce them.

use undivided_ptx::ampere::{cp_async, cp_async_commit};
use undivided_ptx::hopper::{Stage, fence_proxy_async};
use undivided_ptx::{Float, I32, Pointer, Pred, SharedPointer, TileShape, e4m3, grid, warp, when};

use crate::kernels::cached::cp_async::{RowLoader, SHARERS};

/// The columns that a row's threads take at once, and those of each.
const PASS_COLUMNS: usize = TileShape::ROW_BYTES;
const OWN_COLUMNS: usize = TileShape::CHUNK_BYTES;
/// A load cannot pass a store, so the loads of this many rows come first.
const ROWS_AT_ONCE: usize = 4;

/// One stage of K or V.
#[derive(Clone, Copy)]
pub struct Widening {
    pub loader: RowLoader,
    pub stage: Stage,
    pub shape: TileShape,
}

fn sharer() -> I32 {
    grid::thread() % SHARERS
}

impl Widening {
    /// The first column of each pass.
    fn passes(&self) -> impl Iterator<Item = usize> {
        (0..self.shape.columns).step_by(PASS_COLUMNS)
    }

    /// Whether the thread's columns of the pass from `first` are below `end`.
    fn has_columns(first: usize, end: usize) -> Pred {
        (sharer() * OWN_COLUMNS + first).lt(end) | (first + PASS_COLUMNS <= end)
    }

    /// A `chunk` of the pass from `first`, in each of the thread's rows.
    fn places(&self, first: usize, chunk: I32) -> Vec<SharedPointer> {
        let place = self.shape.at(self.stage.buffer).places(self.loader.own_row(), chunk);
        self.loader.depths(self.shape.rows).map(|below| place(below, first / 16)).collect()
    }

    /// Starts to copy the rows that the lanes have `found`, as one group of cp.async. Columns from `dim` on are zero.
    pub fn start(&self, found: (Pointer, Pred), dim: usize) {
        let rows = self.loader.share(found, self.shape.rows);
        self.stage.wait_empty();
        for first in self.passes() {
            let (column, has_columns) = (sharer() * OWN_COLUMNS + first, Self::has_columns(first, dim));
            for (&(row, exists), landing) in rows.iter().zip(self.places(first, sharer())) {
                cp_async(landing, row.index(column, 1), TileShape::CHUNK_BYTES, exists & has_columns);
            }
        }
        cp_async_commit();
    }

    /// Widens what has landed, and hands the stage to the consumers.
    pub fn finish(&self) {
        let Float::Half(half) = self.shape.element else { panic!("expected a 16-bit tile, got {:?}", self.shape) };
        // Threads in the second panel store their second chunk first, or they would use the banks of those in the first.
        let is_swapped = sharer().ge(SHARERS / 2);
        let chunk = sharer() * 2 + is_swapped.select(1, 0);
        for first in self.passes() {
            let [landed, earlier, later] = [sharer(), chunk, chunk ^ 1].map(|chunk| self.places(first, chunk));
            for (landed, start) in landed.chunks(ROWS_AT_ONCE).zip((0..).step_by(ROWS_AT_ONCE)) {
                let loaded: Vec<[I32; 4]> = landed.iter().map(|place| place.load_vector()).collect();
                warp::sync();
                when(Self::has_columns(first, self.shape.columns), || {
                    for (words, row) in loaded.iter().zip(start..) {
                        for (place, at) in [(earlier[row], 0), (later[row], 2)] {
                            let own = [at, at + 1].map(|at| is_swapped.select(words[at ^ 2], words[at]));
                            place.store_vector(own.map(|word| e4m3::widen(half, word)).as_flattened());
                        }
                    }
                });
            }
        }
        fence_proxy_async();
        warp::sync();
        self.stage.commit_for_all_lanes();
    }
}
