//! Hiding scores: beyond the sequence, outside the window, and by a boolean mask.

use undivided_ptx::{Accumulator, I32, Pred, Register, warp, when};

use super::geometry::{Band, Patch};
use super::{Features, ProblemParameters};

/// The columns that all of a warp's rows see. Blocks within them skip [`hide_outside_band`].
#[derive(Clone, Copy)]
pub struct ClearColumns {
    start: I32,
    end: I32,
}

impl ClearColumns {
    pub fn unset() -> Self {
        Self { start: I32::unset(), end: I32::unset() }
    }

    pub fn set(self, band: &Band, warp_row: I32) {
        self.start.set(warp::uniform(band.start(warp_row + (Accumulator::ROWS - 1)).unwrap_or(0.into())));
        let is_whole = band.has_row(warp_row + (Accumulator::ROWS - 1));
        self.end.set(warp::uniform(is_whole.select(band.end(warp_row), 0)));
    }

    /// Whether some of `columns` from `first` are outside.
    pub fn miss(self, features: Features, first: I32, columns: usize) -> Pred {
        let is_bounded = features.bounds != super::geometry::Bounds::None;
        (first + columns).gt(self.end) | (first.lt(self.start) & is_bounded)
    }
}

/// Sets hidden scores to −∞, whatever they held. `on_edge` and `partly_masked` say which work this block needs;
/// `patch` is only called where it is used.
pub fn hide(
    problem: &ProblemParameters,
    features: Features,
    scores: &Accumulator,
    [on_edge, partly_masked]: [Pred; 2],
    patch: impl Fn() -> Patch,
) {
    when(on_edge, || {
        let patch = patch();
        let band = problem.geometry.band(features.bounds, patch.side, &patch.sequence);
        hide_outside_band(&band, (patch.rows(), patch.column), scores);
    });
    if let Some(access) = features.mask {
        when(partly_masked, || {
            let bytes = problem.mask.load(&patch(), access, 1, scores);
            for (score, byte) in scores.registers().iter().zip(bytes) {
                score.set((byte & 0xFF).ne(0).select(*score, f32::NEG_INFINITY));
            }
        });
    }
}

/// `rows` are the thread's two, and `column` is its first.
pub fn hide_outside_band(band: &Band, (rows, column): ([I32; 2], I32), scores: &Accumulator) {
    // Counted from the thread's first column, each limit meets only constants.
    let limits = rows
        .map(|row| (band.start(row).map(|start| start - column), band.has_row(row).select(band.end(row), 0) - column));
    scores.update(|cell, score| {
        let (start, end) = limits[cell.half];
        let seen = end.gt(cell.column) & start.map_or(true.into(), |start| start.le(cell.column));
        seen.select(score, f32::NEG_INFINITY)
    });
}
