//! Masking: sets scores to −∞ beyond the sequence, outside the causal or local window, and by a boolean mask.

use undivided_ptx::{Accumulator, Cell, I32, Pointer, Pred, Register, warp, when};

use super::geometry::{Band, ScoreCoords, Sequence, Side};
use super::score_tensor::Access;
use super::{Features, ProblemParameters};

/// How a kernel reads a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MaskLayout {
    Bytes(Access),
    /// A prepared mask, in a kernel whose rows are this side. Its last stride is that of a 64-bit word.
    Bits(Side),
}

/// The columns that all of a warp's rows see. Blocks within them skip [`hide_outside_band`].
#[derive(Clone, Copy)]
pub struct UnmaskedColumns {
    start: I32,
    end: I32,
}

impl UnmaskedColumns {
    pub fn unset() -> Self {
        Self { start: I32::unset(), end: I32::unset() }
    }

    pub fn set(self, band: &Band, warp_row: I32) {
        self.start.set(warp::uniform(band.start(warp_row + (Accumulator::ROWS - 1)).unwrap_or(0.into())));
        let is_whole = band.has_row(warp_row + (Accumulator::ROWS - 1));
        self.end.set(warp::uniform(is_whole.select(band.end(warp_row), 0)));
    }

    /// Whether a block of `columns` from `first` reaches outside them.
    pub fn miss(self, features: Features, first: I32, columns: usize) -> Pred {
        let is_bounded = features.bounds != super::geometry::Bounds::None;
        (first + columns).gt(self.end) | (first.lt(self.start) & is_bounded)
    }
}

/// Which masking a block needs. Interior blocks need none, and branch round it.
#[derive(Clone, Copy)]
pub struct BlockMasking {
    /// It crosses the window's edge or the sequence's end.
    pub on_edge: Pred,
    /// The boolean mask hides some of it.
    pub partly_masked: Pred,
}

/// Sets masked scores to −∞, whatever they held. `coords` is a closure so that its instructions stay in the branches.
pub fn hide(
    problem: &ProblemParameters,
    features: Features,
    scores: &Accumulator,
    BlockMasking { on_edge, partly_masked }: BlockMasking,
    coords: impl Fn() -> ScoreCoords,
) {
    when(on_edge, || {
        let coords = coords();
        let band = problem.geometry.band(features.bounds, coords.side, &coords.sequence);
        hide_outside_band(&band, coords.rows(), coords.column, scores);
    });
    if let Some(layout) = features.mask {
        when(partly_masked, || {
            let bits = match layout {
                MaskLayout::Bytes(access) => {
                    problem.mask.load(&coords(), access, 1, scores).into_iter().map(|byte| byte & 0xFF).collect()
                }
                MaskLayout::Bits(Side::Queries) => bits_along_rows(problem, &coords(), scores),
                MaskLayout::Bits(Side::Keys) => bits_along_columns(problem, &coords(), scores),
            };
            for (score, bit) in scores.registers().iter().zip(bits) {
                score.set(bit.ne(0).select(*score, f32::NEG_INFINITY));
            }
        });
    }
}

/// Where the 32-bit word with a key's bit lies in a query's row. Keys beyond the mask get the last word.
fn word_of(problem: &ProblemParameters, row: Pointer, key: I32) -> Pointer {
    let key = key.min(problem.geometry.keys - 1).max(0);
    row.strided(&[key / 64], &problem.mask.strides[3..]).index(key / 32 % 2, 4)
}

/// For each score, a value that is 0 if it is hidden. A thread loads a few words for each of its queries.
fn bits_along_rows(problem: &ProblemParameters, coords: &ScoreCoords, scores: &Accumulator) -> Vec<I32> {
    let (Sequence { batch, queries, keys, .. }, mask) = (coords.sequence, &problem.mask);
    let first = keys.start + coords.column;
    let words = coords.rows().map(|row| {
        let row =
            mask.address.strided(&[batch, coords.head, queries.start + row.min(queries.length - 1)], &mask.strides);
        let load = |at: usize| word_of(problem, row, first + 32 * at).load();
        let loaded: Vec<I32> = (0..=scores.columns().div_ceil(32)).map(load).collect();
        loaded.windows(2).map(|pair| pair[0].funnel_right(pair[1], first)).collect::<Vec<_>>()
    });
    scores.cells().map(|(cell, _)| words[cell.half][cell.column / 32] & (1 << (cell.column % 32))).collect()
}

/// The same where rows are keys: a word for each score.
fn bits_along_columns(problem: &ProblemParameters, coords: &ScoreCoords, scores: &Accumulator) -> Vec<I32> {
    let (Sequence { batch, queries, keys, .. }, mask) = (coords.sequence, &problem.mask);
    let first = mask.address.strided(&[batch, coords.head, queries.start + coords.column], &mask.strides);
    let rows =
        coords.rows().map(|row| (word_of(problem, first, keys.start + row), I32::from(1) << ((keys.start + row) % 32)));
    let load = |(cell, _): (Cell, _)| {
        let (place, bit) = rows[cell.half];
        let exists = (queries.length - coords.column).gt(cell.column);
        (place + mask.strides[2] * cell.column as i64).load_bits_if(exists, 4) & bit
    };
    scores.cells().map(load).collect()
}

/// `rows` are the thread's two, and `column` is its first.
pub fn hide_outside_band(band: &Band, rows: [I32; 2], column: I32, scores: &Accumulator) {
    // Relative to the thread's first column, each limit is compared with immediates only.
    let limits = rows
        .map(|row| (band.start(row).map(|start| start - column), band.has_row(row).select(band.end(row), 0) - column));
    scores.update(|cell, score| {
        let (start, end) = limits[cell.half];
        let seen = end.gt(cell.column) & start.map_or(true.into(), |start| start.le(cell.column));
        seen.select(score, f32::NEG_INFINITY)
    });
}
