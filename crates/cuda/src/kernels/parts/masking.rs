//! Masking: sets scores to −∞ beyond the sequence, outside the causal or local window, and by a boolean mask or a
//! mask function.

use undivided_ptx::{Accumulator, Cell, I32, Pointer, Pred, Register, warp, when};

use super::geometry::{Band, Batching, ScoreCoords, Sequence, Side};
use super::mask_mod::MaskMod;
use super::program::Fragment;
use super::score_tensor::Access;
use super::{Features, ProblemParameters};

/// How a kernel reads a mask.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MaskLayout {
    Bytes(Access),
    /// Packed bits, whose 64-bit words run along the kernel's rows. Its last stride is that of a word.
    BitsAlongRows,
    /// A prepared mask, whose words hold keys, in a kernel whose rows are keys.
    BitsAlongColumns,
    /// The kernel evaluates it in the blocks that are partly masked.
    Function(MaskMod),
    /// There is only a table, which a bias gave.
    Blocks,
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
pub struct BlockMasking {
    /// It crosses the window's edge or the sequence's end.
    on_edge: Pred,
    /// The mask hides some of it.
    partly_masked: Pred,
    /// For each of the thread's rows, the block's bits, if they are aligned and so few enough to load early.
    words: Option<[Vec<I32>; 2]>,
}

impl BlockMasking {
    /// It may issue loads, so make it while the MMA for q·k is in flight. `coords` is a closure so that its instructions
    /// stay in the branches.
    pub fn new(
        problem: &ProblemParameters,
        features: Features,
        [on_edge, partly_masked]: [Pred; 2],
        columns: usize,
        coords: impl Fn() -> ScoreCoords,
    ) -> Self {
        let words = (features.has_aligned_bits() && columns.is_power_of_two()).then(|| {
            let words = [(); 2].map(|()| (0..columns.div_ceil(32)).map(|_| I32::variable(0)).collect::<Vec<_>>());
            when(partly_masked, || {
                let coords = coords();
                for (row, words) in bit_rows(problem, &coords).into_iter().zip(&words) {
                    for (pair, offset) in words.chunks(2).zip((0..).step_by(64)) {
                        let place =
                            word_of(problem, row, coords.side.other(), coords.block_column + offset, pair.len());
                        let loaded = place.load_words_if(true.into(), 4 * pair.len(), 0);
                        pair.iter().zip(loaded).for_each(|(word, loaded)| word.set(loaded));
                    }
                }
            });
            words
        });
        Self { on_edge, partly_masked, words }
    }

    /// Sets masked scores to −∞, whatever they held.
    pub fn hide(
        &self,
        problem: &ProblemParameters,
        features: Features,
        scores: &Accumulator,
        coords: impl Fn() -> ScoreCoords,
    ) {
        when(self.on_edge, || {
            let coords = coords();
            let band = problem.geometry.band(features.bounds, coords.side, &coords.sequence);
            hide_outside_band(&band, coords.rows(), coords.column, scores);
        });
        let Some(layout) = features.mask else { return };
        when(self.partly_masked, || {
            let bits = match (layout, &self.words) {
                (MaskLayout::Function(function), _) => return function.hide(Fragment::of(&coords()), scores),
                (MaskLayout::Blocks, _) => return,
                (MaskLayout::Bytes(access), _) => {
                    problem.mask.load(&coords(), access, 1, scores).into_iter().map(|byte| byte & 0xFF).collect()
                }
                (MaskLayout::BitsAlongRows, Some(words)) => {
                    let first = if scores.columns() < 32 { coords().column % 32 } else { Accumulator::origin()[1] };
                    bits_of(words.each_ref().map(|row| row.iter().map(|&word| word >> first).collect()), scores)
                }
                (MaskLayout::BitsAlongRows, None) => unaligned_bits(problem, &coords(), scores),
                (MaskLayout::BitsAlongColumns, _) => bits_along_columns(problem, &coords(), scores),
            };
            for (score, bit) in scores.registers().iter().zip(bits) {
                score.set(bit.ne(0).select(*score, f32::NEG_INFINITY));
            }
        });
    }
}

impl Features {
    /// Whether a block of a power of two of columns starts at a multiple of that in the mask's bits.
    pub fn has_aligned_bits(&self) -> bool {
        self.mask == Some(MaskLayout::BitsAlongRows) && self.batching == Batching::Dense
    }
}

/// Where the one or two 32-bit `words` with the bit of a token of `side` lie in a row of bits. Tokens beyond the mask get
/// the last.
fn word_of(problem: &ProblemParameters, row: Pointer, side: Side, token: I32, words: usize) -> Pointer {
    let token = token.min(problem.geometry.tokens(side) - 1).max(0);
    let pair = row.strided(&[token / 64], &problem.mask.strides[3..]);
    if words == 2 { pair } else { pair.index(token / 32 % 2, 4) }
}

/// Where the bits of a thread's two rows start.
fn bit_rows(problem: &ProblemParameters, coords: &ScoreCoords) -> [Pointer; 2] {
    let (rows, mask) = (coords.row_span(), &problem.mask);
    let indices = |row: I32| [coords.sequence.batch, coords.head, rows.start + row.min(rows.length - 1)];
    coords.rows().map(|row| mask.address.strided(&indices(row), &mask.strides))
}

/// For each score, a value that is 0 if it is hidden. Each row's `words` start at the thread's first column.
fn bits_of(words: [Vec<I32>; 2], scores: &Accumulator) -> Vec<I32> {
    scores.cells().map(|(cell, _)| words[cell.half][cell.column / 32] & (1 << (cell.column % 32))).collect()
}

fn unaligned_bits(problem: &ProblemParameters, coords: &ScoreCoords, scores: &Accumulator) -> Vec<I32> {
    let first = coords.column_span().start + coords.column;
    let words = bit_rows(problem, coords).map(|row| {
        let load = |at: usize| word_of(problem, row, coords.side.other(), first + 32 * at, 1).load();
        let loaded: Vec<I32> = (0..=scores.columns().div_ceil(32)).map(load).collect();
        loaded.windows(2).map(|pair| pair[0].funnel_right(pair[1], first)).collect()
    });
    bits_of(words, scores)
}

/// Where rows are keys but words run along keys: a word for each score.
fn bits_along_columns(problem: &ProblemParameters, coords: &ScoreCoords, scores: &Accumulator) -> Vec<I32> {
    let (Sequence { batch, queries, keys, .. }, mask) = (coords.sequence, &problem.mask);
    let first = mask.address.strided(&[batch, coords.head, queries.start + coords.column], &mask.strides);
    let rows = coords.rows().map(|row| {
        (word_of(problem, first, Side::Keys, keys.start + row, 1), I32::from(1) << ((keys.start + row) % 32))
    });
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
