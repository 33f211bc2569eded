//! The warps that move data. All four follow the schedule, and copy a share of each tile.
//!
//! The threads' own copies take any page size, and write zeros for the slots that must not be read. Tensor copies
//! disturb the products less, so they take the steps that need neither.

use undivided_ptx::hopper::{Stage, TmaDescriptor, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::{I32, Pointer, Pred, Target, TileShape, ampere, branch, for_range, grid, warp, when};

use super::{BOX_GRAIN, Block, Turns};
use crate::kernels::cached::decode::Parameters;
use crate::kernels::cached::loading::{Grain, Loader, Source};
use crate::kernels::cached::rows::Rows;
use crate::kernels::cached::schedule::Piece;
use crate::kernels::cached::seams;
use crate::kernels::helpers::{self, TensorParameters};

const LOADER: Loader = Loader { threads: WARPGROUP_THREADS };

impl Block<'_> {
    pub fn load(&self, warp: I32) {
        let turns = Turns::new(0);
        helpers::griddep_sync(Target::Hopper);
        self.note(true.into(), [0.into(); Piece::WORDS]);
        self.schedule.each_piece(|piece| {
            when(warp.eq(0), || self.pieces.send(turns.piece, &piece.words()));
            turns.piece.set(turns.piece + 1);
            when(piece.steps[0].lt(piece.steps[1]), || self.load_piece(piece, &turns, warp));
            self.note(piece.share.is_first & piece.share.parts.gt(1), piece.words());
        });
        when(warp.eq(0), || self.pieces.end(turns.piece));
        ampere::cp_async_wait_all();
    }

    /// Leaves `words` for [`seams`].
    fn note(&self, test: Pred, words: [I32; Piece::WORDS]) {
        let note = seams::note_of(self.parameters, grid::block());
        when(test & grid::thread().eq(0), || {
            words.chunks(4).zip(0..).for_each(|(four, at)| note.index(at, 16).store_vector(four));
        });
    }

    /// Each lane finds one of its warp's rows, and tells the threads that copy it.
    fn load_piece(&self, piece: &Piece, turns: &Turns, warp: I32) {
        let (tiles, Parameters { q, k, v, slots, .. }) = (&self.config.tiles, self.parameters);
        let ([q_shape, k_shape, v_shape], [first, end], [low, high]) = (tiles.shapes(), piece.steps, piece.seen);
        let key_in = |step: I32| step * tiles.keys + LOADER.found_row();
        let slot_in = |step: I32| piece.located.sequence.keys.start + key_in(step);
        let look_up = |step: I32| slots.page_of(tiles.paging.size, piece.located.row, slot_in(step));
        let (page, is_read_once) = (I32::variable(look_up(first)), piece.rows.le(q_shape.rows));

        let query = Rows::new(tiles, self.parameters, piece, 0.into()).query(LOADER.found_row());
        fill(self.queries.stage(turns.queries), q_shape, (q, tiles.padded(tiles.dim)), query, false.into());
        turns.queries.set(turns.queries + 1);
        for_range(first, end, 1, |step| {
            let ([page_index, place], exists) = slots.place(tiles.paging.size, page.now(), slot_in(step));
            let is_wanted = exists & (key_in(step) - low).below(high - low);
            let row = |tensor: &TensorParameters| (tensor.at(&[page_index, place, piece.kv_head]), is_wanted);
            // Asked for after the copies, it would arrive after them.
            let next = look_up(step + 1);
            let (first_key, caches) = (step * tiles.keys, if tiles.mla { 1 } else { 2 });
            let buffers = [(self.keys, k_shape), (self.values, v_shape)].into_iter().take(caches);
            let buffers = buffers.map(|(pipeline, shape)| (pipeline.stage(turns.keys), shape));
            let by_boxes = || {
                let boxes = self.boxes(piece, warp, first_key, page);
                buffers.clone().zip(self.maps).for_each(|((slot, shape), map)| boxes.fill(slot, shape, map));
            };
            let by_threads = || {
                for ((slot, shape), source) in buffers.clone().zip([(k, tiles.dim), (v, tiles.value_dim)]) {
                    fill(slot, shape, source, row(source.0), is_read_once);
                }
            };
            let is_whole = first_key.ge(low) & (first_key + tiles.keys).le(high);
            // Keys that are read once come faster by threads.
            branch(warp::any(is_whole & !is_read_once & self.config.box_keys.is_some()), by_boxes, by_threads);
            page.set(next);
            turns.keys.set(turns.keys + 1);
        });
    }

    /// This warp's boxes of the step from `first_key`, given the page of each lane's found row.
    fn boxes(&self, piece: &Piece, warp: I32, first_key: I32, page: I32) -> Boxes {
        let (tiles, first_slot) = (&self.config.tiles, piece.located.sequence.keys.start + first_key);
        let keys = self.config.box_keys.expect("a kernel with tensor copies has boxes");
        let own = (0..tiles.keys).step_by(WARPGROUP_WARPS * keys).map(|further| {
            let row = warp * keys + further;
            // In every warp, lane `i` below 8 has found one of the rows from `i · BOX_GRAIN` on.
            let page = warp::shuffle(page, row / BOX_GRAIN);
            let ([page, slot], _) = self.parameters.slots.place(tiles.paging.size, page, first_slot + row);
            (row, [0.into(), slot, piece.kv_head, page].map(warp::uniform))
        });
        Boxes { keys, own: own.collect() }
    }
}

/// One warp's tensor copies of a step. A page out of range lies beyond the map's edge, and so reads as zero.
struct Boxes {
    keys: usize,
    /// Each one's first row, which may lie beyond the tile, and its coordinates.
    own: Vec<(I32, [I32; 4])>,
}

impl Boxes {
    fn fill(&self, slot: Stage, shape: TileShape, map: TmaDescriptor) {
        slot.wait_empty();
        for (row, place) in &self.own {
            let part = shape.at(slot.buffer).rows(*row, self.keys);
            when(row.lt(shape.rows), || slot.expect_tx(part.shape.bytes(), |done| map.load(part, place, done)));
        }
        slot.commit_for_all_lanes();
    }
}

/// Starts to fill `slot` with the rows that the lanes have `found` in a tensor of some dim.
fn fill(
    slot: Stage,
    shape: TileShape,
    (tensor, dim): (&TensorParameters, usize),
    found: (Pointer, Pred),
    is_read_once: Pred,
) {
    let (tile, source) = (shape.at(slot.buffer), Source { tensor, grain: Grain::Chunks, dim });
    let rows = LOADER.share(found, shape.rows);
    slot.wait_empty();
    branch(is_read_once, || LOADER.start_only_load(tile, source, &rows), || LOADER.start_load(tile, source, &rows));
    slot.commit_cp_async();
}
