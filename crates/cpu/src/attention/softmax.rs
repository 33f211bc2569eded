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
    /// The row sum so far, relative to the maximum.
    pub sum: Tile<S>,
    /// The last step's factor for the row sum and the output's accumulator.
    pub rescale: Tile<S>,
}

impl<S: Simd> Softmax<S> {
    pub fn new(simd: S) -> Result<Self> {
        let row = || Tile::new(simd, 1, PANEL);
        Ok(Self { maximum: row()?, sum: row()?, rescale: row()? })
    }

    pub fn start(&mut self, queries: usize, sink: f32) {
        let (maximum, sum) = after_sink(sink);
        self.maximum.reset(1, queries, maximum);
        self.sum.reset(1, queries, sum);
        self.rescale.reshape(1, queries);
    }

    /// Takes in a tile of scores, and turns them into probabilities relative to the new maximum.
    pub fn step(&mut self, scores: &mut Tile<S>, unit: f64) {
        let mut column = 0;
        while column < scores.width() {
            column += match scores.width() - column {
                4.. if S::TILE_WIDTH >= 4 => self.step_columns::<4>(scores, column, unit),
                2.. => self.step_columns::<2>(scores, column, unit),
                _ => self.step_columns::<1>(scores, column, unit),
            };
        }
    }

    /// Takes `WIDTH` vectors of each row, whose chains of instructions hide each other's latency. Returns `WIDTH`.
    fn step_columns<const WIDTH: usize>(&mut self, scores: &mut Tile<S>, first: usize, unit: f64) -> usize {
        let simd = scores.simd;
        vectorized!(simd, {
            let (exp, zeros) = (Exp::new(simd, unit), [simd.splat(0.0); WIDTH]);
            let (mut maxima, mut bases, mut sums) = (zeros, zeros, zeros);
            maxima.copy_from_slice(&self.maximum.vectors()[first..][..WIDTH]);
            for row in scores.rows() {
                for (maximum, score) in maxima.iter_mut().zip(&row[first..][..WIDTH]) {
                    *maximum = score.max(*maximum);
                }
            }
            for (base, maximum) in bases.iter_mut().zip(maxima) {
                // While a query has seen nothing, −∞ − −∞ would be NaN.
                *base = maximum.max(simd.splat(f32::MIN));
            }
            for row in scores.rows_mut() {
                let (row, mut probabilities) = (&mut row[first..][..WIDTH], zeros);
                for column in 0..WIDTH {
                    probabilities[column] = row[column] - bases[column];
                }
                let probabilities = exp.of_each(probabilities);
                for column in 0..WIDTH {
                    (row[column], sums[column]) = (probabilities[column], sums[column] + probabilities[column]);
                }
            }
            for (at, column) in (first..first + WIDTH).enumerate() {
                let (maximum, sum) = (&mut self.maximum.vectors_mut()[column], &mut self.sum.vectors_mut()[column]);
                let rescale = exp.of(*maximum - bases[at]);
                (*maximum, *sum) = (maxima[at], sum.mul_add(rescale, sums[at]));
                self.rescale.vectors_mut()[column] = rescale;
            }
        });
        WIDTH
    }
}
