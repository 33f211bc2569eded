//! The warps that move data. All four follow the schedule, and copy a share of each tile. Their own copies can take
//! any page size, and write zeros for the slots that must not be read.

use undivided_ptx::hopper::{GROUP_THREADS, Slot};
use undivided_ptx::{I32, Pointer, Pred, Target, TileShape, ampere, branch, for_range, grid, when};

use super::{Block, Parameters, Turns};
use crate::kernels::cached::loading::{Grain, Loader, Source};
use crate::kernels::cached::rows::Rows;
use crate::kernels::cached::schedule::Piece;
use crate::kernels::cached::seams;
use crate::kernels::plain::{self, TensorParameters};

const LOADER: Loader = Loader { threads: GROUP_THREADS };

impl Block<'_> {
    pub fn load(&self, warp: I32) {
        let turns = Turns::new(0);
        plain::follow_previous_launch(Target::Hopper);
        self.note(true.into(), [0.into(); Piece::WORDS]);
        self.schedule.each_piece(|piece| {
            when(warp.eq(0), || self.pieces.send(turns.piece, &piece.words()));
            turns.piece.set(turns.piece + 1);
            when(piece.steps[0].lt(piece.steps[1]), || self.load_piece(piece, &turns));
            self.note(piece.share.is_first & piece.share.parts.gt(1), piece.words());
        });
        when(warp.eq(0), || self.pieces.end(turns.piece));
        ampere::await_copies();
    }

    /// Leaves `words` for [`seams`].
    fn note(&self, test: Pred, words: [I32; Piece::WORDS]) {
        let note = seams::note_of(self.parameters, grid::block());
        when(test & grid::thread().eq(0), || {
            words.chunks(4).zip(0..).for_each(|(four, at)| note.index(at, 16).store_vector(four));
        });
    }

    /// Each lane finds one of its warp's rows, and tells the threads that copy it.
    fn load_piece(&self, piece: &Piece, turns: &Turns) {
        let (tiles, Parameters { q, k, v, slots, .. }) = (&self.config.tiles, self.parameters);
        let ([q_shape, k_shape, v_shape], [first, end], [low, high]) = (tiles.shapes(), piece.steps, piece.seen);
        let key_in = |step: I32| step * tiles.keys + LOADER.found_row();
        let slot_in = |step: I32| piece.located.sequence.keys.start + key_in(step);
        let look_up = |step: I32| slots.page_of(tiles.paging.size, piece.located.row, slot_in(step));
        let (page, is_read_once) = (I32::variable(look_up(first)), piece.rows.le(q_shape.rows));

        let query = Rows::new(tiles, self.parameters, piece, 0.into()).query(LOADER.found_row());
        fill(self.queries.slot(turns.queries), q_shape, (q, tiles.padded(tiles.dim)), query, false.into());
        turns.queries.set(turns.queries + 1);
        for_range(first, end, 1, |step| {
            let ([page_index, place], exists) = slots.place(tiles.paging.size, page.now(), slot_in(step));
            let is_wanted = exists & (key_in(step) - low).below(high - low);
            let row = |tensor: &TensorParameters| (tensor.at(&[page_index, place, piece.key_head]), is_wanted);
            // Asked for after the copies, it would arrive after them.
            let next = look_up(step + 1);
            fill(self.keys.slot(turns.keys), k_shape, (k, tiles.dim), row(k), is_read_once);
            if !tiles.latent {
                fill(self.values.slot(turns.keys), v_shape, (v, tiles.value_dim), row(v), is_read_once);
            }
            page.set(next);
            turns.keys.set(turns.keys + 1);
        });
    }
}

/// Starts to fill `slot` with the rows that the lanes have `found` in a tensor of some dim.
fn fill(
    slot: Slot,
    shape: TileShape,
    (tensor, dim): (&TensorParameters, usize),
    found: (Pointer, Pred),
    is_read_once: Pred,
) {
    let (tile, source) = (shape.at(slot.buffer), Source { tensor, grain: Grain::Chunks, dim });
    let rows = LOADER.share(found, shape.rows);
    slot.await_empty();
    branch(is_read_once, || LOADER.start_only_load(tile, source, &rows), || LOADER.start_load(tile, source, &rows));
    slot.publish_copies();
}
