//! The split-KV producer's loads, in which all four warps share each tile.
//!
//! cp.async takes any page size, and writes zeros for the slots that must not be read. TMA disturbs the wgmmas less, so
//! it takes the blocks that need neither. An FP8 cache is [widened](super::widen) on the way.

use undivided_ptx::ampere::cp_async_wait;
use undivided_ptx::hopper::{Stage, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::{Float, I32, Pointer, Pred, TileShape, branch, for_range, warp, when};

use super::KvLayout;
use super::split_kv::SplitTiles;
use super::widen::Widening;
use crate::kernels::cached::cp_async::{CopyWidth, RowLoader, Source};
use crate::kernels::cached::pack_gqa::PackedRows;
use crate::kernels::cached::split_kv::Split;
use crate::kernels::helpers::TensorParameters;

/// The rows that the producer's threads copy side by side. A TMA box has a multiple of it.
pub const MIN_BOX_KEYS: usize = 16;

const LOADER: RowLoader = RowLoader { threads: WARPGROUP_THREADS };

pub struct Gather<'a> {
    tiles: &'a SplitTiles<'a>,
    warp: I32,
    page_size: Option<usize>,
    box_keys: Option<usize>,
    kv_iteration: I32,
}

/// A TMA box: its first row, which may lie beyond the block, and its coordinates.
struct TmaBox {
    row: I32,
    place: [I32; 4],
}

impl<'a> Gather<'a> {
    pub fn new(tiles: &'a SplitTiles<'a>, warp: I32) -> Self {
        let KvLayout::Cache { page_size, box_keys } = tiles.block.config.kv else { panic!("split-KV needs a cache") };
        Self { tiles, warp, page_size, box_keys, kv_iteration: I32::variable(0) }
    }

    /// Each lane finds the address of one of its warp's rows, and tells the threads that copy that row.
    pub fn load(&self, split: &Split, q_iteration: I32) {
        let (SplitTiles { block, tile, parameters, .. }, [first, end]) = (self.tiles, split.steps);
        let (main, cache, [low, high]) = (&parameters.main, &parameters.main.cache, split.seen);
        let key_in = |step: I32| step * tile.keys + LOADER.found_row();
        let slot_in = |step: I32| split.cached.sequence.keys.start + key_in(step);
        let look_up = |step: I32| cache.page_if(low.lt(high), self.page_size, split.cached.row, slot_in(step));
        let (page, is_read_once) = (I32::variable(look_up(first)), split.rows.le(tile.warp_layout.rows()));

        let query = PackedRows::new(tile, main, split, 0.into()).query(LOADER.found_row());
        let q = Source { tensor: &main.q, copy_width: CopyWidth::Bytes16, dim: tile.padded(tile.dim) };
        by_cp_async(self.tiles.q.stage(q_iteration), self.tiles.q_shape(), q, query, false.into());

        let k = (block.k, block.config.k_shape(), Source { tensor: &main.k, dim: tile.dim, ..q });
        let v = (block.v, block.config.v_shape(), Source { tensor: &main.v, dim: tile.value_dim, ..q });
        let operands = &[k, v][..if block.config.is_mla() { 1 } else { 2 }];
        let widening = |at: usize, iteration: I32| {
            let (pipeline, shape, _) = operands[at];
            Widening { loader: LOADER, stage: pipeline.stage(iteration), shape }
        };
        let finish_last_v = |still_running: usize| {
            if operands.len() > 1 {
                cp_async_wait(still_running);
                widening(1, self.kv_iteration - 1).finish();
            }
        };
        for_range(first, end, 1, |step| {
            let ([page_index, place], exists) = cache.place(self.page_size, page.now(), slot_in(step));
            let is_wanted = exists & (key_in(step) - low).below(high - low);
            let row = |tensor: &TensorParameters| (tensor.at(&[page_index, place, split.kv_head]), is_wanted);
            // Asked for after the copies, it would arrive after them.
            let (next_page, first_key) = (look_up(step + 1), step * tile.keys);
            let with_tma = || {
                let boxes = self.boxes(split, first_key, page);
                for (&(pipeline, shape, _), map) in operands.iter().zip(parameters.maps) {
                    let stage = pipeline.stage(self.kv_iteration);
                    stage.wait_empty();
                    for TmaBox { row, place } in &boxes {
                        let part = shape.at(stage.buffer).rows(*row, self.box_keys());
                        let load = |full| map.map.load(part, place, full);
                        when(row.lt(shape.rows), || stage.expect_tx(part.shape.bytes(), load));
                    }
                    stage.commit_for_all_lanes();
                }
            };
            let with_cp_async = || {
                for &(pipeline, shape, source) in operands {
                    by_cp_async(pipeline.stage(self.kv_iteration), shape, source, row(source.tensor), is_read_once);
                }
            };
            if tile.stored == Float::E4m3 {
                // Consumers take a block's K together with the V before it, and free those two at about one time.
                let start =
                    |at: usize| widening(at, self.kv_iteration).start(row(operands[at].2.tensor), operands[at].2.dim);
                start(0);
                when(step.gt(first), || finish_last_v(1));
                cp_async_wait(0);
                // Widening waits for its copies, so those should come from L2.
                let ([page_index, place], exists) = cache.place(self.page_size, next_page, slot_in(step + 1));
                let is_next = exists & (step + 1).lt(end) & (key_in(step + 1) - low).below(high - low);
                when(is_next & LOADER.found_row().lt(tile.keys), || {
                    operands.iter().for_each(|(.., source)| prefetch(source, [page_index, place, split.kv_head]));
                });
                widening(0, self.kv_iteration).finish();
                (1..operands.len()).for_each(start);
            } else {
                let is_whole = first_key.ge(low) & (first_key + tile.keys).le(high);
                // Keys that are read once come faster by cp.async.
                branch(warp::any(is_whole & !is_read_once & self.box_keys.is_some()), with_tma, with_cp_async);
            }
            page.set(next_page);
            self.kv_iteration.set(self.kv_iteration + 1);
        });
        if tile.stored == Float::E4m3 {
            finish_last_v(0);
        }
    }

    fn box_keys(&self) -> usize {
        self.box_keys.expect("a kernel with TMA loads has boxes")
    }

    /// This warp's boxes of the block from `first_key`, given the page of each lane's found row. A page out of range
    /// lies beyond the tensor map's edge, and so reads as zero.
    fn boxes(&self, split: &Split, first_key: I32, page: I32) -> Vec<TmaBox> {
        let first_slot = split.cached.sequence.keys.start + first_key;
        let own = (0..self.tiles.tile.keys).step_by(WARPGROUP_WARPS * self.box_keys()).map(|further| {
            let row = self.warp * self.box_keys() + further;
            // In every warp, lane `i` below 8 has found one of the rows from `i · MIN_BOX_KEYS` on.
            let page = warp::shuffle(page, row / MIN_BOX_KEYS);
            let ([page, slot], _) = self.tiles.parameters.main.cache.place(self.page_size, page, first_slot + row);
            TmaBox { row, place: [0.into(), slot, split.kv_head, page].map(warp::uniform) }
        });
        own.collect()
    }
}

/// Starts to fill `stage` with the rows that the lanes have `found`.
fn by_cp_async(stage: Stage, shape: TileShape, source: Source, found: (Pointer, Pred), is_read_once: Pred) {
    let (tile, rows) = (shape.at(stage.buffer), LOADER.share(found, shape.rows));
    stage.wait_empty();
    branch(
        is_read_once,
        || LOADER.start_evict_first_load(tile, source, &rows),
        || LOADER.start_load(tile, source, &rows),
    );
    stage.commit_cp_async();
}

/// Brings one row of an FP8 cache into L2.
fn prefetch(source: &Source, indices: [I32; 3]) {
    let row = source.tensor.at(&indices);
    (0..source.dim).step_by(TileShape::ROW_BYTES).for_each(|column| row.index(column, 1).prefetch());
}
