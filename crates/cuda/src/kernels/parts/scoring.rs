//! From products q·k to scores: scale, softcap, bias and ALiBi, in that order.

use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, F32, I32, parameters};

use super::Features;
use super::geometry::ScoreCoords;
use super::score_tensor::{Access, ScoreTensorArguments};

parameters! {
    pub struct ScoringArguments => ScoringParameters {
        scale: f32,
        /// What a score, as it stands in the registers, must be multiplied by to be the true score…
        unit: f32,
        /// …and to be an exponent of 2.
        unit_log2: f32,
        /// Its inverse: the score that doubles a weight.
        octave: f32,
        softcap: f32,
        scale_over_softcap: f32,
        bias: ScoreTensorArguments,
        alibi: Address,
        /// Bytes along (sequence, head).
        alibi_strides: [i64; 2],
        sinks: Address,
        sink_stride: i64,
    }
}

/// The changes to one block of scores. Making it starts their loads, so make it while the product runs.
pub struct Scoring<'a> {
    parameters: &'a ScoringParameters,
    features: Features,
    bias: Vec<I32>,
    /// For each of the thread's rows: its [`slope`](ScoringParameters::slope), and the distance to its first column.
    alibi: Option<[[F32; 2]; 2]>,
}

impl<'a> Scoring<'a> {
    pub fn new(
        problem: &'a super::ProblemParameters,
        features: Features,
        coords: &ScoreCoords,
        scores: &Accumulator,
    ) -> Self {
        let parameters = &problem.scoring;
        let bias = features.bias.map_or_else(Vec::new, |(float, access)| {
            if access == Access::Pairs {
                parameters.bias.prefetch_next(coords, float.bytes(), scores.columns());
            }
            parameters.bias.load(coords, access, float.bytes(), scores)
        });
        // A gap between packed sequences has no slope, and needs none.
        let sequence = coords.sequence.index.min(problem.geometry.sequences - 1).max(0);
        let alibi = parameters.slope(features, sequence, coords.head).map(|slope| {
            let diagonal = coords.side.pick(coords.sequence.diagonal, -coords.sequence.diagonal);
            [[slope; 2], coords.rows().map(|row| (row + diagonal - coords.column).to_float())]
        });
        Self { parameters, features, bias, alibi }
    }

    /// For rows that may be of different heads. There is no bias.
    pub fn of_rows(parameters: &'a ScoringParameters, features: Features, alibi: Option<[[F32; 2]; 2]>) -> Self {
        Self { parameters, features, bias: Vec::new(), alibi }
    }

    /// Changes `scores` in place. Returns the softcap's derivative at each of them, which is 1 without a softcap.
    pub fn apply(&self, scores: &Accumulator) -> Vec<F32> {
        let parameters = self.parameters;
        let change = |(index, (cell, product)): (usize, (Cell, F32))| {
            if !self.features.scales_first {
                return 1.0.into();
            }
            let (unscaled, factor, derivative) = if self.features.softcap {
                let tanh = if self.features.precise { F32::precise_tanh } else { F32::tanh };
                let tanh = tanh(product * parameters.scale_over_softcap);
                (tanh, parameters.softcap, tanh.mul_add(-tanh, 1.0))
            } else {
                (product, parameters.scale, 1.0.into())
            };
            let mut score = match self.features.bias {
                // A bias of −∞ hides its key, even one that holds NaN.
                Some((float, _)) => {
                    let term = float.decode(self.bias[index]);
                    term.eq(f32::NEG_INFINITY).select(term, unscaled.mul_add(factor, term))
                }
                None => unscaled * factor,
            };
            if let Some([slopes, distances]) = self.alibi {
                score = (distances[cell.half] - cell.column as f32).abs().mul_add(slopes[cell.half], score);
            }
            product.set(score);
            derivative
        };
        scores.cells().enumerate().map(change).collect()
    }
}

impl ScoringParameters {
    /// What a step away from its own key adds to a query's score: minus ALiBi's slope.
    pub fn slope(&self, features: Features, sequence: I32, head: I32) -> Option<F32> {
        features.alibi.map(|float| -self.alibi.strided(&[sequence, head], &self.alibi_strides).load_float(float))
    }

    /// A head's sink logit, as a true score.
    pub fn sink(&self, features: Features, head: I32) -> Option<F32> {
        features.sinks.map(|float| self.sinks.strided(&[head], &[self.sink_stride]).load_float(float))
    }
}
