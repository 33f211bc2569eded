//! What [`combine`](super::combine) does, after the kernel for many rows. Most of those rows are whole, so this one
//! visits only the tiles that were cut: each block of that kernel has noted the one that it left unfinished.

use undivided_ptx::launch::Kernel;
use undivided_ptx::{I32, Pointer, Target, for_range, grid, warp, when};

use super::combine::{Part, Record};
use super::decode::{self, Arguments, Parameters};
use super::rows::Rows;
use super::schedule::Piece;
use crate::kernels::helpers::{self, THREADS};
use crate::kernels::parts::geometry::{Batching, GAPS, Side, Span};

/// Of a thread: one chunk of the output.
const COLUMNS: usize = 8;

/// Where the note of one of the main kernel's blocks lies: the [words](Piece::words) of a piece.
pub fn note_of(parameters: &Parameters, block: I32) -> Pointer {
    parameters.partial.records.address.index(block, 4 * Piece::WORDS)
}

/// It takes the main kernel's arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub tiles: decode::Config,
    /// The parts that a thread loads at once.
    pub depth: usize,
}

impl Config {
    /// The threads of a row.
    fn sharers(&self) -> usize {
        self.tiles.value_dim.div_ceil(COLUMNS)
    }

    /// For each block of the main kernel, whose tiles have at most `rows`.
    pub fn blocks(&self, rows: usize) -> usize {
        (rows * self.sharers()).div_ceil(THREADS)
    }

    pub fn build(&self) -> Kernel {
        undivided_ptx::build::<Arguments>("attention_cached_seams", Target::Hopper, THREADS, |parameters, _| {
            let (Parameters { partial, out, lse, geometry, scoring, schedule, .. }, tiles) = (parameters, &self.tiles);
            let (block, seam) = grid::block().div_rem(schedule.runs * schedule.crew);
            let (in_tile, chunk) = (block * THREADS + grid::thread()).div_rem(self.sharers());
            let store = |part: Part<COLUMNS>, indices: [I32; 3], chunk: I32| {
                let (place, lse) = (out.at(&indices), (lse.address, lse.at(&indices)));
                part.store(tiles.element, place, chunk * COLUMNS, lse, scoring.unit);
            };
            helpers::griddep_sync(Target::Hopper);
            let words = [0, 1, 2, 3].map(|at| note_of(parameters, seam).index(at, 16).load_vector::<I32, 4>());
            let gap = |gap: usize| geometry.sequence(Batching::Packed, Side::Queries, geometry.sequences + gap).queries;
            let gaps: Vec<Span> = (0..GAPS).filter(|_| tiles.features.batching == Batching::Packed).map(gap).collect();

            let piece = tiles.schedule(parameters, true).piece_from(std::array::from_fn(|at| words[at / 4][at % 4]));
            let (indices, exists) = Rows::new(tiles, parameters, &piece, 0.into()).place(in_tile);
            when(piece.share.parts.gt(1) & exists & in_tile.lt(schedule.room), || {
                let record = Record::of(&piece.share, in_tile);
                let part = partial.join(&record, chunk * COLUMNS, scoring.unit_log2, (0.into(), 1), self.depth);
                store(part, indices, chunk);
            });
            for tokens in gaps {
                self.each_chunk(tokens, geometry.heads, |indices, chunk| store(Part::empty(), indices, chunk));
            }
        })
    }

    /// Shares out the chunks of packed `tokens` over the launch.
    fn each_chunk(&self, tokens: Span, heads: I32, body: impl FnOnce([I32; 3], I32)) {
        let warps = THREADS / warp::LANES;
        for_range(grid::block() * warps + warp::index(), tokens.length * heads, grid::blocks() * warps, |row| {
            let (token, head) = row.div_rem(heads);
            let indices = [0.into(), tokens.start + token, head];
            for_range(warp::lane(), self.sharers(), warp::LANES, |chunk| body(indices, chunk));
        });
    }
}
