//! P and dS for one tile, from which every other gradient follows.

use std::ops::Range;

use undivided_core::Result;
use undivided_core::attention::{BackwardViews, Saved, Sizes};

use super::scores::{ScoreTiles, Scoring};
use super::task::Panel;
use crate::simd::gemm::Beta;
use crate::simd::math::Exp;
use crate::simd::{Simd, Vector, vectorized};
use crate::tile::{Tile, tile_bytes};
use crate::tuning::{KEY_BLOCK, PANEL};

/// What the backward pass reads of one panel.
pub struct PanelInputs<S: Simd> {
    pub q: Tile<S>,
    pub grad: Tile<S>,
    q_transposed: Tile<S>,
    grad_transposed: Tile<S>,
    /// A probability is `exp(score − maximum) · inverse_sum`. Empty rows and padding have maximum +∞ and 0 here.
    pub maximum: Tile<S>,
    pub inverse_sum: Tile<S>,
    /// `rowsum(dO ∘ O)`, less the LSE's gradient.
    pub delta: Tile<S>,
}

impl<S: Simd> PanelInputs<S> {
    pub fn new(simd: S, &Sizes { dim, value_dim, .. }: &Sizes) -> Result<Self> {
        Ok(Self {
            q: Tile::new(simd, PANEL, dim)?,
            grad: Tile::new(simd, PANEL, value_dim)?,
            q_transposed: Tile::new(simd, dim, PANEL)?,
            grad_transposed: Tile::new(simd, value_dim, PANEL)?,
            maximum: Tile::new(simd, 1, PANEL)?,
            inverse_sum: Tile::new(simd, 1, PANEL)?,
            delta: Tile::new(simd, 1, PANEL)?,
        })
    }

    pub fn bytes(sizes: &Sizes) -> usize {
        2 * (tile_bytes(PANEL, sizes.dim) + tile_bytes(PANEL, sizes.value_dim)) + tile_bytes(3, PANEL)
    }

    pub fn load(&mut self, scoring: &Scoring, views: &BackwardViews, panel: &Panel, spare: &mut ScoreGradient<S>) {
        let rows_of = |view| panel.rows(scoring.memory, view);
        rows_of(&views.out).load(&mut self.grad);
        spare.out_transposed.transpose_from(&self.grad);
        rows_of(&views.grad).load(&mut self.grad);
        self.grad_transposed.transpose_from(&self.grad);
        rows_of(&scoring.problem.q).load(&mut self.q);
        self.q_transposed.transpose_from(&self.q);
        self.delta.reset(1, panel.queries.len(), 0.0);
        add_column_products(&mut self.delta, &self.grad_transposed, &spare.out_transposed);
        for tile in [&mut self.q, &mut self.grad, &mut self.q_transposed, &mut self.grad_transposed] {
            tile.pack_mn_major();
        }
        self.load_rows(scoring, views, panel, &mut spare.gradient);
    }

    fn load_rows(&mut self, scoring: &Scoring, views: &BackwardViews, panel: &Panel, staged: &mut Tile<S>) {
        let (memory, queries) = (scoring.memory, panel.queries.len());
        let rows_of = |view| memory.queries(view, panel.sequence.batch, panel.head, panel.tokens());
        if let Some(view) = &views.grad_lse {
            rows_of(view).load(staged);
            for (delta, grad_lse) in self.delta.floats_mut().iter_mut().zip(&staged.floats()[..queries]) {
                *delta -= grad_lse;
            }
        }
        // An LSE is a maximum without a second row of log-sums.
        let (Saved::Statistics(saved) | Saved::Lse(saved)) = &views.saved;
        rows_of(saved).load(staged);
        let (maxima, log_sums) = staged.floats().split_at(staged.width() * S::LANES);
        self.maximum.reset(1, queries, f32::INFINITY);
        self.inverse_sum.reset(1, queries, 0.0);
        for (query, &maximum) in maxima[..queries].iter().enumerate() {
            let log_sum = log_sums.get(query).copied().unwrap_or(0.0);
            if maximum + log_sum == f32::NEG_INFINITY {
                self.delta.floats_mut()[query] = 0.0;
                continue;
            }
            (self.maximum.floats_mut()[query], self.inverse_sum.floats_mut()[query]) = (maximum, (-log_sum).exp());
        }
    }
}

/// Accumulates in the GEMM's own order, so that a query with a single key gets a score gradient of exactly 0.
fn add_column_products<S: Simd>(sums: &mut Tile<S>, left: &Tile<S>, right: &Tile<S>) {
    vectorized!(sums.simd, {
        for (left, right) in left.rows().zip(right.rows()) {
            for ((sum, &left), &right) in sums.vectors_mut().iter_mut().zip(left).zip(right) {
                *sum = left.mul_add(right, *sum);
            }
        }
    });
}

/// A thread's tiles for one block of keys against one panel.
pub struct ScoreGradient<S: Simd> {
    /// Its scores become the probabilities, after dropout.
    pub tiles: ScoreTiles<S>,
    /// With respect to the final scores, and so to the bias.
    pub gradient: Tile<S>,
    dropout_factors: Tile<S>,
    out_transposed: Tile<S>,
}

impl<S: Simd> ScoreGradient<S> {
    pub fn new(simd: S, scoring: &Scoring) -> Result<Self> {
        Ok(Self {
            tiles: ScoreTiles::new(simd, scoring, true)?,
            gradient: Tile::new(simd, KEY_BLOCK, PANEL)?,
            dropout_factors: Tile::new(simd, KEY_BLOCK, PANEL)?,
            out_transposed: Tile::new(simd, scoring.problem.sizes.value_dim, PANEL)?,
        })
    }

    pub fn bytes(scoring: &Scoring) -> usize {
        ScoreTiles::<S>::bytes(scoring.score_mod.program)
            + tile_bytes(2 * KEY_BLOCK + scoring.problem.sizes.value_dim, PANEL)
    }

    /// `k` and `v` start with the rows of `keys`, packed K-major.
    pub fn compute(
        &mut self,
        scoring: &Scoring,
        panel: &Panel,
        inputs: &PanelInputs<S>,
        keys: &Range<usize>,
        [k, v]: [&Tile<S>; 2],
    ) {
        let Self { tiles, gradient, dropout_factors, .. } = self;
        scoring.score(panel, keys, k, &inputs.q_transposed, tiles);
        gradient.multiply(v.as_a().first_rows(keys.len()), &inputs.grad_transposed, Beta::Zero, &mut tiles.ahead);
        if let Some(dropout) = scoring.dropout {
            dropout.fill(panel, keys, dropout.gain, dropout_factors);
            gradient.scale_by(dropout_factors);
        }
        through_softmax(&mut tiles.scores, gradient, inputs, scoring.unit);
        if scoring.dropout.is_some() {
            tiles.scores.scale_by(dropout_factors);
        }
    }
}

/// Turns S into P, and dP into dS.
fn through_softmax<S: Simd>(scores: &mut Tile<S>, gradient: &mut Tile<S>, inputs: &PanelInputs<S>, unit: f64) {
    let simd = scores.simd;
    vectorized!(simd, {
        let exp = Exp::new(simd, unit);
        for column in 0..scores.width() {
            let (maximum, inverse_sum) = (inputs.maximum.vectors()[column], inputs.inverse_sum.vectors()[column]);
            let delta = inputs.delta.vectors()[column];
            for (scores, gradients) in scores.rows_mut().zip(gradient.rows_mut()) {
                let probability = exp.of(scores[column] - maximum) * inverse_sum;
                (scores[column], gradients[column]) = (probability, probability * (gradients[column] - delta));
            }
        }
    });
}

/// From dS to the gradient of `scale·q·k`. A hidden score's is 0, though a user's function may have no derivative there.
pub fn through_score_mod<S: Simd>(gradient: &mut Tile<S>, derivatives: &Tile<S>) {
    let simd = gradient.simd;
    vectorized!(simd, {
        let zero = simd.splat(0.0);
        for (gradient, &derivative) in gradient.vectors_mut().iter_mut().zip(derivatives.vectors()) {
            let product = *gradient * derivative;
            *gradient = gradient.if_below(zero, product, zero.if_below(*gradient, product, *gradient));
        }
    });
}
