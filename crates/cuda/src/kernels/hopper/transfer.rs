//! Tiles on their way between shared memory and q, k, v or one of their like.
//!
//! A dense tensor's map has the axes (dim, token, head, batch). Where sequences end within a tensor, its map is
//! *ragged*: (dim, token, head, end, wrap). The token axis has [`RAGGED_TOKENS`], and the next but one steps to a
//! sequence's end, which puts the map's edge there: tokens beyond it load as zero, and are never stored. The last axis
//! takes the token axis's length off again, by an address that wraps around 2⁶⁴. The map could not simply start that
//! much earlier: a copy touches its start for whatever lies beyond an edge.

use undivided_ptx::hopper::{Barrier, Stage};
use undivided_ptx::launch::TensorMap;
use undivided_ptx::{I32, SharedTile, TileShape, parameters};

use crate::kernels::parts::geometry::{Batching, Sequence, Side, Span};

pub const RAGGED_TOKENS: usize = 1 << 30;

parameters! {
    pub struct MapArguments => MapParameters {
        map: TensorMap,
        /// Along a ragged map's axis of ends: a batch entry, and a token.
        steps: [i32; 2],
    }
}

/// Where in a tensor a tile starts.
#[derive(Clone, Copy)]
pub struct Place {
    batch: I32,
    head: I32,
    token: I32,
    /// The sequence's, if the map is ragged.
    end: Option<I32>,
}

impl Place {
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
    pub tensor: MapParameters,
    pub shape: TileShape,
    /// Bytes from the buffer's start.
    pub offset: usize,
}

impl TmaTile {
    pub fn tile(&self, stage: &Stage) -> SharedTile {
        self.shape.at(stage.buffer + self.offset)
    }

    fn coordinates(&self, Place { batch, head, token, end }: Place) -> Vec<I32> {
        let [batch_step, token_step] = self.tensor.steps;
        match end {
            Some(end) => vec![0.into(), token, head, batch * batch_step + end * token_step, RAGGED_TOKENS.into()],
            None => vec![0.into(), token, head, batch],
        }
    }

    pub fn prefetch(&self, place: Place) {
        self.tensor.map.prefetch_tile(self.shape, &self.coordinates(place));
    }

    /// Starts to load `count` of its rows from `first`, with a map whose box has so many.
    pub fn load_rows(&self, stage: &Stage, first: usize, count: usize, place: Place, full: Barrier) {
        self.tensor.map.load(self.tile(stage).rows(first, count), &self.coordinates(place), full);
    }

    pub fn store(&self, stage: &Stage, place: Place) {
        self.tensor.map.store(self.tile(stage), &self.coordinates(place));
    }
}

/// Starts to load `tma_tiles` from `place` into an empty slot.
pub fn load(stage: &Stage, tma_tiles: &[TmaTile], place: Place) {
    let bytes: usize = tma_tiles.iter().map(|transfer| transfer.shape.bytes()).sum();
    stage.fill(bytes, |done| {
        for transfer in tma_tiles {
            transfer.tensor.map.load(transfer.tile(stage), &transfer.coordinates(place), done);
        }
    });
}
