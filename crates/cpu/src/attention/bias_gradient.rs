//! The gradients of the bias and the sinks, which sum over rows that the main pass gives to different tasks.
//!
//! Here one task owns each part of the result and recomputes what falls into it, in a fixed order. That needs no
//! scratch of the bias's size, and gives the same bits for any number of threads.

use std::ops::Range;

use undivided_core::attention::{BackwardViews, Sequence, Sizes};
use undivided_core::{Result, View};

use super::ranges::{chunks, shifted};
use super::score_gradient::{PanelInputs, ScoreGradient};
use super::scores::Scoring;
use super::task::Panel;
use crate::simd::{Simd, floats, vectorized};
use crate::threads::Team;
use crate::tile::Tile;
use crate::tuning::{BIAS_SPAN, KEY_BLOCK, PANEL};

/// What one task sums, on the axes (batch, heads, queries, keys).
struct Part {
    /// In the gradient.
    target: [Range<usize>; 4],
    /// In the scores: all of an axis that the bias broadcasts.
    source: [Range<usize>; 4],
}

const PART_SIZE: [usize; 4] = [1, 1, PANEL, BIAS_SPAN];

impl Part {
    fn count(shape: &[usize]) -> usize {
        shape.iter().zip(PART_SIZE).map(|(extent, size)| extent.div_ceil(size)).product()
    }

    fn new(mut number: usize, shape: &[usize], sizes: &Sizes) -> Self {
        let target = [0, 1, 2, 3].map(|axis| {
            let (size, parts) = (PART_SIZE[axis], shape[axis].div_ceil(PART_SIZE[axis]));
            let start = number % parts * size;
            number /= parts;
            start..shape[axis].min(start + size)
        });
        let scores = [sizes.batch, sizes.heads, sizes.queries, sizes.keys];
        let source = [0, 1, 2, 3].map(|axis| if shape[axis] == 1 { 0..scores[axis] } else { target[axis].clone() });
        Self { target, source }
    }
}

fn panels<'a>(sequence: &'a Sequence, heads: Range<usize>, queries: Range<usize>) -> impl Iterator<Item = Panel<'a>> {
    heads.flat_map(move |head| chunks(queries.clone(), PANEL).map(move |queries| Panel { sequence, head, queries }))
}

pub fn bias_gradient<S: Simd>(
    simd: S,
    team: &Team,
    threads: usize,
    scoring: &Scoring,
    views: &BackwardViews,
    sequences: &[Sequence],
    dbias: &View,
) -> Result<()> {
    let (memory, problem, sizes, shape) = (scoring.memory, scoring.problem, &scoring.problem.sizes, dbias.shape());
    team.share(Part::count(shape), threads, &|queue| {
        let (mut inputs, mut scores) = (PanelInputs::new(simd, sizes)?, ScoreGradient::new(simd, scoring)?);
        let (mut k, mut v) = (Tile::new(simd, KEY_BLOCK, sizes.dim)?, Tile::new(simd, KEY_BLOCK, sizes.value_dim)?);
        let (mut sums, mut upright) = (Tile::new(simd, BIAS_SPAN, PANEL)?, Tile::new(simd, PANEL, BIAS_SPAN)?);
        for number in queue {
            let Part { target, source: [batches, heads, queries, key_tokens] } = Part::new(number, shape, sizes);
            sums.reset(target[3].len(), PANEL, 0.0);
            // With a bias, each batch entry is one sequence, or there are no rows at all.
            let sequences = sequences.get(batches).unwrap_or_default();
            for panel in sequences.iter().flat_map(|sequence| panels(sequence, heads.clone(), queries.clone())) {
                if !queue.is_running() {
                    break;
                }
                let Sequence { batch, key_start, keys: length, .. } = *panel.sequence;
                let in_sequence = |token: usize| token.saturating_sub(key_start).min(length);
                let blocks = chunks(in_sequence(key_tokens.start)..in_sequence(key_tokens.end), KEY_BLOCK);
                for (count, keys) in blocks.filter_map(|block| scoring.keys_to_score(&panel, &block)).enumerate() {
                    if count == 0 {
                        inputs.load(scoring, views, &panel, &mut scores);
                    }
                    let tokens = shifted(&keys, key_start);
                    for (view, tile) in [(&problem.k, &mut k), (&problem.v, &mut v)] {
                        tile.load_k_major(memory.tokens(view, batch, panel.head / sizes.group(), tokens.clone()));
                    }
                    scores.compute(scoring, &panel, &inputs, &keys, [&k, &v]);
                    add_rows(&mut sums, tokens.start - key_tokens.start, &scores.gradient);
                }
            }
            if shape[2] == 1 {
                upright.reshape(1, sums.height());
                for (total, row) in upright.floats_mut().iter_mut().zip(sums.rows()) {
                    *total = floats(row).iter().map(|&sum| f64::from(sum)).sum::<f64>() as f32;
                }
            } else {
                upright.transpose_from(&sums);
            }
            let [batch, head, queries, keys] = target;
            memory.pairs(dbias, batch.start, head.start, queries, keys).store(&upright);
        }
        Ok(())
    })
}

/// Adds `rows` to those of `sums` from `first` on. If `sums` has just one row, that takes them all.
fn add_rows<S: Simd>(sums: &mut Tile<S>, first: usize, rows: &Tile<S>) {
    let step = if sums.height() == 1 { 0 } else { sums.width() };
    vectorized!(sums.simd, {
        for (index, row) in rows.rows().enumerate() {
            for (sum, &term) in sums.vectors_mut()[(first + index) * step..].iter_mut().zip(row) {
                *sum = *sum + term;
            }
        }
    });
}

/// A sink is a score whose value is 0, so its gradient is its probability times `0 − delta`, summed over the head's
/// rows.
pub fn sinks_gradient<S: Simd>(
    simd: S,
    team: &Team,
    threads: usize,
    scoring: &Scoring,
    views: &BackwardViews,
    sequences: &[Sequence],
    [sinks, dsinks]: [&View; 2],
) -> Result<()> {
    let (memory, sizes) = (scoring.memory, &scoring.problem.sizes);
    team.share(sizes.heads, threads, &|queue| {
        let (mut inputs, mut spare) = (PanelInputs::new(simd, sizes)?, ScoreGradient::new(simd, scoring)?);
        for head in queue {
            let (sink, mut total) = (f64::from(memory.get(sinks, &[head])), 0.0);
            for panel in sequences.iter().flat_map(|sequence| panels(sequence, head..head + 1, 0..sequence.queries)) {
                inputs.load(scoring, views, &panel, &mut spare);
                for row in 0..panel.queries.len() {
                    let [maximum, inverse_sum, delta] =
                        [&inputs.maximum, &inputs.inverse_sum, &inputs.delta].map(|tile| f64::from(tile.floats()[row]));
                    total -= (sink - maximum).exp() * inverse_sum * delta;
                }
            }
            memory.set(dsinks, &[head], total as f32);
        }
        Ok(())
    })
}
