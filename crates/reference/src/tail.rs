//! The most that roundings can move each element of a 16-bit output.
//!
//! A kernel that subtracts a row's maximum gives the largest probability exactly 1. One that does not rounds that
//! probability too, and on peaked rows its worst elements are up to twice as far off, though its RMS error hardly shows
//! it.

use ndarray::{Array1, Array2, Axis, s};

use crate::block::{Head, Softmax};
use crate::rule::rounding;
use undivided_core::DType;

/// A probability whose share of its row is above this is exact.
const DOMINANT: f64 = 0.5;
/// The relative error of a fast exponential, such as the polynomial in torch's CPU kernel.
const EXPONENTIAL: f64 = 1.0 / 8192.0;
/// For products of two errors.
const MARGIN: f64 = 1.02;
/// Half of f16's smallest step, of a probability of 1.
const F16_UNDERFLOW: f64 = 1.0 / (1u64 << 25) as f64;
/// Tensor cores truncate their f32 sum once for so many terms.
const TERMS_AT_ONCE: f64 = 16.0;

/// For each row and column of the output. `score_roundings` are the relative errors of each row's probabilities in f32.
pub fn worst_errors(dtype: DType, head: &Head<f64>, exact: &Softmax<f64>, score_roundings: &[f64]) -> Array2<f64> {
    let half_step = rounding(dtype) / 2.0;
    let truncation = f64::from(f32::EPSILON) * (exact.span.len() as f64 / TERMS_AT_ONCE + TERMS_AT_ONCE);
    let largest: Vec<f64> = exact.log_sums.iter().map(|log_sum| (-log_sum).exp()).collect();
    let relative = Array2::from_shape_fn(exact.probabilities.dim(), |place @ (row, _)| {
        let probability = exact.probabilities[place];
        let underflow = if dtype == DType::F16 { (F16_UNDERFLOW * largest[row] / probability).min(1.0) } else { 0.0 };
        // The dominant score's own error moves all the others against it.
        EXPONENTIAL
            + truncation
            + if probability > DOMINANT { 0.0 } else { half_step.max(underflow) + 2.0 * score_roundings[row] }
    });
    let of_terms = (&relative * &exact.after_dropout).dot(&head.v.slice(s![exact.span.clone(), ..]).mapv(f64::abs));
    let of_sum_and_output: Array1<f64> = (&relative * &exact.probabilities).sum_axis(Axis(1)) + half_step;
    (of_terms + exact.out.mapv(f64::abs) * of_sum_and_output.insert_axis(Axis(1))) * MARGIN
}
