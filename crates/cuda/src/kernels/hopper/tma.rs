//! TMA loads and stores of tiles of Q, K, V, O and their gradients.
//!
//! A dense tensor's map has the axes (dim, token, head, batch). Where sequences end within a tensor, its map is
//! *ragged*: (dim, token, head, end, wrap). The token axis has [`RAGGED_TOKENS`], and the `end` axis moves the base
//! address to a sequence's end, which puts the map's edge there: tokens beyond it load as zero, and are never stored.
//! The `wrap` axis subtracts the token axis's length again, by an address that wraps around 2⁶⁴. The map could not
//! simply start that much earlier: TMA touches its start for whatever lies beyond an edge.

use undivided_ptx::hopper::Stage;
use undivided_ptx::launch::TensorMap;
use undivided_ptx::{I32, SharedTile, TileShape, parameters};

use crate::kernels::parts::geometry::{Batching, Sequence, Side, Span};

pub const RAGGED_TOKENS: usize = 1 << 30;

parameters! {
    pub struct TmaArguments => TmaParameters {
        map: TensorMap,
        /// Along a ragged map's `end` axis: one batch entry, and one token.
        steps: [i32; 2],
    }
}

/// Where in a tensor a tile starts.
#[derive(Clone, Copy)]
pub struct TmaCoords {
    batch: I32,
    head: I32,
    token: I32,
    /// The sequence's, if the map is ragged.
    end: Option<I32>,
}

impl TmaCoords {
    /// `token` counts from the sequence's start.
    pub fn new(batching: Batching, side: Side, sequence: &Sequence, head: I32, token: I32) -> Self {
        let (span, batch) = (sequence.span(side), sequence.batch);
        if batching.is_ragged(side) {
            Self::ragged(batch, head, span, token)
        } else {
            Self { batch, head, token, end: None }
        }
    }

    /// In a ragged map. `token` counts from the start of `span`, and what lies beyond its end loads as zero.
    pub fn ragged(batch: I32, head: I32, span: Span, token: I32) -> Self {
        Self { batch, head, token: token - span.length + RAGGED_TOKENS, end: Some(span.start + span.length) }
    }
}

/// A tile within a buffer, and the tensor that it comes from or goes to.
#[derive(Clone, Copy)]
pub struct TmaTile {
    pub tensor: TmaParameters,
    pub shape: TileShape,
    /// Bytes from the buffer's start.
    pub offset: usize,
}

impl TmaTile {
    pub fn tile(&self, stage: &Stage) -> SharedTile {
        self.shape.at(stage.buffer + self.offset)
    }

    fn coordinates(&self, TmaCoords { batch, head, token, end }: TmaCoords) -> Vec<I32> {
        let [batch_step, token_step] = self.tensor.steps;
        match end {
            Some(end) => vec![0.into(), token, head, batch * batch_step + end * token_step, RAGGED_TOKENS.into()],
            None => vec![0.into(), token, head, batch],
        }
    }

    pub fn prefetch(&self, place: TmaCoords) {
        self.tensor.map.prefetch_tile(self.shape, &self.coordinates(place));
    }

    /// Starts to load `count` of its rows from `first`, with a map whose box has so many.
    pub fn load_rows(&self, stage: &Stage, first: I32, count: usize, place: TmaCoords) {
        self.tensor.map.load(self.tile(stage).rows(first, count), &self.coordinates(place), stage.full_barrier());
    }

    pub fn store(&self, stage: &Stage, place: TmaCoords) {
        self.tensor.map.store(self.tile(stage), &self.coordinates(place));
    }
}

/// Starts to load `tma_tiles` from `place` into an empty stage.
pub fn load(stage: &Stage, tma_tiles: &[TmaTile], place: TmaCoords) {
    let bytes: usize = tma_tiles.iter().map(|tile| tile.shape.bytes()).sum();
    stage.fill(bytes, |full| {
        for tile in tma_tiles {
            tile.tensor.map.load(tile.tile(stage), &tile.coordinates(place), full);
        }
    });
}
