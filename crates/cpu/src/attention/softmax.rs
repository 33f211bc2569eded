//! The online softmax of a panel.

use undivided_core::Result;

use crate::simd::math::Exp;
use crate::simd::{Simd, Vector, vectorized};
use crate::tile::Tile;
use crate::tuning::PANEL;

/// A row's first maximum and sum. A sink is a first score without a value, and there is none at −∞.
pub fn after_sink(sink: f32) -> (f32, f32) {
    match sink {
        f32::NEG_INFINITY => (sink, 0.0),
        _ if sink.is_finite() => (sink, 1.0),
        _ => (0.0, f32::NAN),
    }
}

/// Each tile is one row, with a lane for each query.
pub struct Softmax<S: Simd> {
    /// The greatest score so far, leaving out NaN.
    pub maximum: Tile<S>,
    /// Of the weights so far, each relative to the maximum.
    pub sum: Tile<S>,
    /// What the last step multiplied all earlier weights by.
    pub decay: Tile<S>,
}

impl<S: Simd> Softmax<S> {
    pub fn new(simd: S) -> Result<Self> {
        let row = || Tile::new(simd, 1, PANEL);
        Ok(Self { maximum: row()?, sum: row()?, decay: row()? })
    }

    pub fn start(&mut self, queries: usize, sink: f32) {
        let (maximum, sum) = after_sink(sink);
        self.maximum.reset(1, queries, maximum);
        self.sum.reset(1, queries, sum);
        self.decay.reshape(1, queries);
    }

    /// Takes in a tile of scores, and turns them into weights relative to the new maximum.
    pub fn step(&mut self, scores: &mut Tile<S>, unit: f64) {
        let simd = scores.simd;
        vectorized!(simd, {
            let (exp, width) = (Exp::new(simd, unit), scores.width());
            let (maxima, sums, decays) = (self.maximum.vectors_mut(), self.sum.vectors_mut(), self.decay.vectors_mut());
            for column in 0..width {
                // Four chains hide the instruction's latency.
                let mut chains = [maxima[column]; 4];
                let mut fours = scores.vectors().chunks_exact(4 * width);
                for rows in &mut fours {
                    for (row, chain) in chains.iter_mut().enumerate() {
                        *chain = rows[row * width + column].max(*chain);
                    }
                }
                let mut maximum = chains[0].max(chains[1]).max(chains[2].max(chains[3]));
                for row in fours.remainder().chunks_exact(width) {
                    maximum = row[column].max(maximum);
                }
                // While a query has seen nothing, −∞ − −∞ would be NaN.
                let base = maximum.max(simd.splat(f32::MIN));
                let mut sum = simd.splat(0.0);
                for row in scores.rows_mut() {
                    row[column] = exp.of(row[column] - base);
                    sum = sum + row[column];
                }
                decays[column] = exp.of(maxima[column] - base);
                sums[column] = sums[column].mul_add(decays[column], sum);
                maxima[column] = maximum;
            }
        });
    }
}
