//! The errors that attention may have where it is allowed 8 bits: INT8 for q·k, and FP8 for P·V.
//!
//! They are many independent roundings, so the rule gives each row a standard deviation. No element may be off by more
//! than [`DEVIATIONS`] of those beyond the 16-bit allowance, and on large cases the RMS error is within 15% of one.

use ndarray::{Array2, ArrayView1, Axis};

pub const DEVIATIONS: f64 = 6.0;
/// The relative RMS error of rounding to FP8 is 2.7%. Both P and v have it.
const OF_PRODUCT: f64 = 0.038;

fn largest<'a>(values: impl IntoIterator<Item = &'a f64>) -> f64 {
    values.into_iter().fold(0.0, |largest, value| value.abs().max(largest))
}

/// The keys of a head, less their mean.
pub struct CentredKeys {
    largest: f64,
    /// The mean of their squared lengths.
    square: f64,
}

impl CentredKeys {
    pub fn new(keys: &Array2<f64>) -> Self {
        let finite: Vec<usize> = (0..keys.nrows()).filter(|&key| keys.row(key).sum().is_finite()).collect();
        let keys = keys.select(Axis(0), &finite);
        let Some(mean) = keys.mean_axis(Axis(0)) else { return Self { largest: 0.0, square: 0.0 } };
        let centred = keys - mean;
        Self { largest: largest(&centred), square: centred.iter().map(|it| it * it).sum::<f64>() / finite.len() as f64 }
    }

    /// The standard deviation of the relative error of each term of a query's output.
    pub fn deviation(&self, query: ArrayView1<f64>, scale: f64) -> f64 {
        // A rounding to whole steps has a twelfth of a step's square as its variance.
        let variance = |largest: f64| (largest / 127.0).powi(2) / 12.0;
        let of_product = query.dot(&query) * variance(self.largest) + self.square * variance(largest(query));
        OF_PRODUCT.hypot(scale * of_product.sqrt())
    }
}
