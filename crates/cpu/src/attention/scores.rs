//! A tile of scores with every change and mask applied. Both passes get the same bits from here, which lets the
//! backward pass subtract a saved maximum exactly, however large it is.

use std::ops::{Range, RangeInclusive};

use undivided_core::attention::Problem;
use undivided_core::attention::mask_blocks::{SOME_HIDDEN, SOME_SEEN};
use undivided_core::{Result, View};

use super::dropout::Dropout;
use super::mask::{PreparedMask, hide_by_bits};
use super::ranges::shifted;
use super::task::Panel;
use crate::memory::Memory;
use crate::pool::Team;
use crate::simd::prefetch::Prefetcher;
use crate::simd::product::Old;
use crate::simd::{Simd, Vector, lane_numbers, math, vectorized};
use crate::tile::{Tile, tile_bytes};
use crate::tuning::{KEY_BLOCK, PANEL};

/// Scales that the exponential can take over without leaving f32's range.
const FOLDABLE_SCALES: RangeInclusive<f64> = 1e-9..=1e9;

/// A thread's tiles of keys by queries.
pub struct ScoreTiles<S: Simd> {
    pub scores: Tile<S>,
    /// The softcap's derivative at each score, if there is a softcap.
    pub softcap_slopes: Tile<S>,
    pub ahead: Prefetcher,
    /// Part of a bias or a mask as it lies in memory, and then transposed.
    staged: Tile<S>,
    terms: Tile<S>,
}

impl<S: Simd> ScoreTiles<S> {
    pub fn new(simd: S) -> Result<Self> {
        let tile = || Tile::new(simd, KEY_BLOCK, PANEL);
        Ok(Self {
            scores: tile()?,
            softcap_slopes: tile()?,
            staged: Tile::new(simd, PANEL, KEY_BLOCK)?,
            terms: tile()?,
            ahead: Prefetcher::default(),
        })
    }

    pub fn bytes() -> usize {
        4 * tile_bytes(KEY_BLOCK, PANEL)
    }
}

pub struct Scoring<'a> {
    pub memory: Memory,
    pub problem: &'a Problem,
    pub dropout: Option<Dropout>,
    /// The true score is this times a tile's. It is the scale if nothing needs true scores, and otherwise 1.
    pub unit: f64,
    mask: Option<PreparedMask>,
}

impl<'a> Scoring<'a> {
    /// `true_scores` asks for a unit of 1.
    pub fn new(memory: Memory, team: &Team, problem: &'a Problem, true_scores: bool) -> Result<Self> {
        let Problem { softcap, alibi, bias, sinks, scale, .. } = problem;
        let plain = softcap.is_none() && alibi.is_none() && bias.is_none() && sinks.is_none();
        Ok(Self {
            memory,
            problem,
            dropout: problem.dropout.as_ref().map(|dropout| Dropout::new(memory, dropout)),
            unit: if plain && !true_scores && FOLDABLE_SCALES.contains(scale) { *scale } else { 1.0 },
            mask: problem.mask.as_ref().map(|mask| PreparedMask::new(memory, team, mask)).transpose()?,
        })
    }

    /// `block` without its last keys that the panel cannot see, or `None` if it sees none.
    pub fn keys_to_score(&self, panel: &Panel, block: &Range<usize>) -> Option<Range<usize>> {
        let reach = panel.sequence.keys_in_reach(&panel.queries, self.problem.window);
        let keys = block.start..block.end.min(reach.end);
        let seen = reach.start.max(keys.start) < keys.end
            && self.mask.as_ref().is_none_or(|mask| mask.entry(self.memory, panel, &keys) & SOME_SEEN != 0);
        seen.then_some(keys)
    }

    /// Fills `tiles.scores`. `k` starts with the rows of `keys`, and `q` is the panel transposed.
    pub fn score<S: Simd>(
        &self,
        panel: &Panel,
        keys: &Range<usize>,
        k: &Tile<S>,
        q: &Tile<S>,
        tiles: &mut ScoreTiles<S>,
    ) {
        let (problem, sequence) = (self.problem, panel.sequence);
        let ScoreTiles { scores, softcap_slopes, ahead, staged, terms } = tiles;
        let mut load = |view: &View, terms: &mut Tile<S>| {
            let key_tokens = shifted(keys, sequence.key_start);
            self.memory.pairs(view, sequence.batch, panel.head, panel.tokens(), key_tokens).load(staged);
            terms.transpose_from(staged);
        };
        // How far the first query's own key lies after the first key.
        let offset = panel.queries.start as i64 + sequence.diagonal - keys.start as i64;

        scores.multiply(k.upright().first_rows(keys.len()), q, Old::Dropped, ahead);
        if self.unit != problem.scale {
            scale(scores, problem.scale as f32);
        }
        if let Some(softcap) = problem.softcap {
            cap(scores, softcap as f32, softcap_slopes, panel.queries.len());
        }
        if let Some(slopes) = &problem.alibi {
            add_alibi(scores, self.memory.get(slopes, &[sequence.index, panel.head]), offset);
        }
        if let Some(bias) = &problem.bias {
            load(bias, terms);
            add_bias(scores, terms);
        }
        if let Some(mask) = self.mask.as_ref().filter(|mask| mask.entry(self.memory, panel, keys) & SOME_HIDDEN != 0) {
            if let Some(bits) = &mask.bits {
                hide_by_bits(self.memory, bits, (panel, keys), scores, terms);
            } else {
                load(&mask.values, terms);
                hide_masked(scores, terms);
            }
        }
        let seen_by = |query| sequence.keys_seen_by(query, problem.window);
        if seen_by(panel.queries.start).end < keys.end || seen_by(panel.queries.end - 1).start > keys.start {
            hide_outside(scores, panel.queries.start, |row| sequence.queries_seeing(keys.start + row, problem.window));
        }
    }
}

fn scale<S: Simd>(scores: &mut Tile<S>, scale: f32) {
    let simd = scores.simd;
    vectorized!(simd, {
        for score in scores.vectors_mut() {
            *score = *score * simd.splat(scale);
        }
    });
}

fn cap<S: Simd>(scores: &mut Tile<S>, softcap: f32, slopes: &mut Tile<S>, queries: usize) {
    let simd = scores.simd;
    slopes.reshape(scores.height(), queries);
    vectorized!(simd, {
        let (one, inverse) = (simd.splat(1.0), simd.splat(softcap.recip()));
        for (score, slope) in scores.vectors_mut().iter_mut().zip(slopes.vectors_mut()) {
            let tanh = math::tanh(simd, *score * inverse);
            (*score, *slope) = (tanh * simd.splat(softcap), (one - tanh) * (one + tanh));
        }
    });
}

fn add_alibi<S: Simd>(scores: &mut Tile<S>, slope: f32, offset: i64) {
    let simd = scores.simd;
    vectorized!(simd, {
        for (key, row) in scores.rows_mut().enumerate() {
            let first = simd.splat((offset - key as i64) as f32);
            let mut lanes = lane_numbers(simd);
            for score in row {
                *score = math::abs(simd, first + lanes).mul_add(simd.splat(-slope), *score);
                lanes = lanes + simd.splat(S::LANES as f32);
            }
        }
    });
}

/// A bias of −∞ hides its key, even one that holds NaN.
fn add_bias<S: Simd>(scores: &mut Tile<S>, bias: &Tile<S>) {
    let simd = scores.simd;
    vectorized!(simd, {
        for (score, &term) in scores.vectors_mut().iter_mut().zip(bias.vectors()) {
            *score = term.if_below(simd.splat(f32::MIN), term, *score + term);
        }
    });
}

fn hide_masked<S: Simd>(scores: &mut Tile<S>, mask: &Tile<S>) {
    let simd = scores.simd;
    vectorized!(simd, {
        for (score, &byte) in scores.vectors_mut().iter_mut().zip(mask.vectors()) {
            *score = simd.splat(0.0).if_below(byte, *score, simd.splat(f32::NEG_INFINITY));
        }
    });
}

/// Hides each row from all but the queries that `seeing` gives for it.
fn hide_outside<S: Simd>(scores: &mut Tile<S>, first_query: usize, seeing: impl Fn(usize) -> Range<usize>) {
    let simd = scores.simd;
    vectorized!(simd, {
        let hidden = simd.splat(f32::NEG_INFINITY);
        for (key, row) in scores.rows_mut().enumerate() {
            let queries = seeing(key);
            let start = simd.splat((queries.start as i64 - first_query as i64) as f32);
            let end = simd.splat((queries.end as i64 - first_query as i64) as f32);
            let mut lanes = lane_numbers(simd);
            for score in row {
                *score = lanes.if_below(start, hidden, lanes.if_below(end, *score, hidden));
                lanes = lanes + simd.splat(S::LANES as f32);
            }
        }
    });
}
