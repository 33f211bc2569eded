//! The split-KV producer's loads from an FP8 cache. It widens each block once, so consumers see a 16-bit cache.
//!
//! It takes no further shared memory and no barrier. A thread's 16 bytes will fill two chunks of the stage, so cp.async
//! leaves them in one of those, and the same thread later widens them in place.

use undivided_ptx::ampere::{cp_async, cp_async_commit};
use undivided_ptx::hopper::{Stage, fence_proxy_async};
use undivided_ptx::{Float, I32, Pointer, Pred, SharedPointer, SharedTile, TileShape, e4m3, grid, warp, when};

use crate::kernels::cached::cp_async::{RowLoader, SHARERS};

/// The columns that a row's threads take at once: 128 bytes of the cache, and two panels of a tile.
const PASS_COLUMNS: usize = TileShape::ROW_BYTES;
const CHUNK_COLUMNS: usize = TileShape::CHUNK_BYTES;

/// One stage of K or V.
#[derive(Clone, Copy)]
pub struct Widening {
    pub loader: RowLoader,
    pub stage: Stage,
    pub shape: TileShape,
}

/// Whether the thread's bytes land in the second of its two chunks. Those in the second panel would otherwise use the
/// same banks as those in the first.
fn is_swapped() -> Pred {
    (grid::thread() % SHARERS).ge(SHARERS / 2)
}

impl Widening {
    /// Calls `visit` for each pass that the thread has columns in. It is given the first of those, and for each of the
    /// thread's rows the chunk where they land, and the other one.
    fn each_pass(&self, visit: impl Fn(I32, &[[SharedPointer; 2]])) {
        let (tile, own): (SharedTile, _) = (self.shape.at(self.stage.buffer), grid::thread() % SHARERS);
        let landing = own * 2 + is_swapped().select(1, 0);
        let places = [landing, landing ^ 1].map(|chunk| tile.places(self.loader.own_row(), chunk));
        for first in (0..self.shape.columns).step_by(PASS_COLUMNS) {
            let (column, rows) = (own * CHUNK_COLUMNS + first, self.loader.depths(self.shape.rows));
            let chunks: Vec<_> = rows.map(|below| places.each_ref().map(|place| place(below, first / 16))).collect();
            let is_whole = first + PASS_COLUMNS <= self.shape.columns;
            when(column.lt(self.shape.columns) | is_whole, || visit(column, &chunks));
        }
    }

    /// Starts to copy the rows that the lanes have `found`, as one group of cp.async. Columns from `dim` on are zero.
    pub fn start(&self, found: (Pointer, Pred), dim: usize) {
        let rows = self.loader.share(found, self.shape.rows);
        self.stage.wait_empty();
        self.each_pass(|column, chunks| {
            let has_column = column.lt(dim) | (dim == self.shape.columns);
            for (&(row, exists), [landing, _]) in rows.iter().zip(chunks) {
                cp_async(*landing, row.index(column, 1), TileShape::CHUNK_BYTES, exists & has_column);
            }
        });
        cp_async_commit();
    }

    /// Widens what has landed, and hands the stage to the consumers.
    pub fn finish(&self) {
        let Float::Half(half) = self.shape.element else { panic!("expected a 16-bit tile, got {:?}", self.shape) };
        self.each_pass(|_, chunks| {
            // A load cannot pass a store, so several come first.
            for chunks in chunks.chunks(4) {
                let loaded: Vec<[I32; 4]> = chunks.iter().map(|[landing, _]| landing.load_vector()).collect();
                for (places, words) in chunks.iter().zip(loaded) {
                    for (place, first) in places.iter().zip([0, 2]) {
                        let own = [first, first + 1].map(|at| is_swapped().select(words[at ^ 2], words[at]));
                        place.store_vector(own.map(|word| e4m3::widen(half, word)).as_flattened());
                    }
                }
            }
        });
        fence_proxy_async();
        warp::sync();
        self.stage.commit_for_all_lanes();
    }
}
