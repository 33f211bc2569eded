//! The accuracy rule.
//!
//! Against f64, an element's error is at most 2× (gradients: 3×) the largest of plain attention, plus one rounding (f32:
//! a few). Plain attention rounds scores, weights, output and the scores' gradients to the type, and takes each row's
//! delta from the rounded output, as every fused kernel does. In a tiny problem it may be exact by luck, so the one
//! rounding has to carry the rule alone. It is therefore a rounding of the value and of the terms that sum to it, which
//! may cancel.
//!
//! On large 16-bit cases the output has two more bounds. Its RMS error is within 15% of what rounding only the weights
//! and the output gives. And no element's error exceeds the worst case of those roundings, where a weight that is most
//! of its row counts as exact: that bounds the tail.
//!
//! NaN or infinity on one side only fails, and what no key or query reaches is exactly 0 (the LSE: −∞).

use std::collections::HashMap;

use ndarray::Array1;
use rayon::prelude::*;

use crate::{Memory, Output, rounded};
use undivided_core::attention::Problem;
use undivided_core::{DType, Result, View, bf16, f16};

const OUTPUT_FACTOR: f64 = 2.0;
const GRADIENT_FACTOR: f64 = 3.0;
const RMS_FACTOR: f64 = 1.15;
/// With this many rows and elements, chance moves the RMS error by under 3%.
const RMS_SAMPLE: (usize, usize) = (256, 1 << 14);
/// A vector exponential may stop at the smallest normal f32 rather than at zero.
const NEARLY_ZERO: f64 = 1e-30;

/// The relative size of one rounding; in f32, of a few.
pub(crate) fn rounding(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::EPSILON.to_f64(),
        DType::Bf16 => bf16::EPSILON.to_f64(),
        _ => 4.0 * f64::from(f32::EPSILON),
    }
}

/// The relative error of a weight whose score is summed and scaled in f32: that score's absolute error. `products`
/// bounds the scaled `q·k`. It is capped so that huge scores excuse nothing that plain attention gets right.
pub(crate) fn score_rounding(largest_score: f64, products: f64) -> f64 {
    f64::from(f32::EPSILON) * (2.0 * largest_score.abs() + products / 2.0).min(8192.0)
}

/// The relative error of an f32 sum that takes its `terms` one by one, at about four standard deviations.
pub(crate) fn sum_rounding(terms: usize) -> f64 {
    0.75 * f64::from(f32::EPSILON) * (terms as f64).sqrt()
}

/// Whether a row's error is the sum of many 16-bit roundings and of little else, as the RMS rule assumes.
pub(crate) fn has_steady_error(dtype: DType, keys: usize, score_rounding: f64) -> bool {
    dtype != DType::F32 && keys >= 32 && score_rounding < rounding(dtype) / 8.0
}

/// One row of a result. `plain` and `best` are not yet rounded to the result's type.
pub(crate) struct Row {
    pub exact: Array1<f64>,
    pub plain: Array1<f64>,
    /// With only the weights rounded, where the RMS rule applies.
    pub best: Option<Array1<f64>>,
    /// The most that roundings can move each element, where the bound on the tail applies.
    pub worst: Option<Array1<f64>>,
    /// The relative size of one rounding.
    pub rounding: f64,
    /// The size of one rounding of each term, summed as independent errors.
    pub spread: f64,
}

impl Row {
    /// `squares` is the sum of the squares of an element's terms.
    pub fn new(exact: Array1<f64>, plain: Array1<f64>, rounding: f64, squares: f64) -> Self {
        Self { exact, plain, best: None, worst: None, rounding, spread: rounding * squares.sqrt() }
    }

    pub fn add(&mut self, other: &Self) {
        self.exact += &other.exact;
        self.plain += &other.plain;
        self.rounding = self.rounding.max(other.rounding);
        self.spread = self.spread.hypot(other.spread);
    }
}

/// The right values of one tensor, and the errors allowed.
pub struct Expected {
    pub output: Output,
    pub(crate) problem: Problem,
    pub(crate) rows: HashMap<[usize; 3], Row>,
    /// Whether only some rows were worked out.
    pub sampled: bool,
}

/// How one tensor compares with the reference.
#[derive(Clone, Debug)]
pub struct Finding {
    pub output: Output,
    /// The rows compared with the reference, of `rows`.
    pub checked_rows: usize,
    pub rows: usize,
    /// Infinite if a NaN or an infinity is on one side only.
    pub largest_error: f64,
    pub mean_error: f64,
    pub mean_square_error: f64,
    /// The largest error of plain attention.
    pub plain_error: f64,
    /// The largest share of its allowance that an element's error takes. Above 1 fails.
    pub allowance_used: f64,
    /// The RMS error over that of rounding only the weights and the output, where that rule applies.
    pub rms_ratio: Option<f64>,
    /// Where the tensor is wrong, and by how much.
    pub failure: Option<String>,
}

/// One element, compared.
#[derive(Clone, Copy, Default)]
struct Element {
    index: [usize; 4],
    got: f64,
    exact: Option<f64>,
    allowed: f64,
    used: f64,
}

#[derive(Default)]
struct Errors {
    worst: Element,
    wrong: usize,
    largest: f64,
    sum: f64,
    squares: f64,
    /// For the RMS rule: its rows, and the squared errors of the result and of the best, each row's over its spread.
    steady: (usize, f64, f64),
}

impl Errors {
    fn note(&mut self, element: Element, error: f64) {
        self.wrong += usize::from(element.used > 1.0);
        (self.largest, self.sum, self.squares) =
            (self.largest.max(error), self.sum + error, self.squares + error * error);
        if element.used > self.worst.used {
            self.worst = element;
        }
    }

    fn merged(self, other: Self) -> Self {
        Self {
            worst: if other.worst.used > self.worst.used { other.worst } else { self.worst },
            wrong: self.wrong + other.wrong,
            largest: self.largest.max(other.largest),
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
            steady: (self.steady.0 + other.steady.0, self.steady.1 + other.steady.1, self.steady.2 + other.steady.2),
        }
    }
}

/// Zero where both are NaN, or the same infinity in `dtype`; infinite where only one is not finite.
pub(crate) fn distance(dtype: DType, got: f64, exact: f64) -> f64 {
    match (got - exact).abs() {
        error if error.is_finite() => error,
        _ if got == rounded(dtype, exact) || (got.is_nan() && exact.is_nan()) => 0.0,
        _ => f64::INFINITY,
    }
}

impl Expected {
    /// The f64 value at an index of [`Output::in_row_order`], unless sampling left it out.
    pub fn value(&self, [first, second, third, last]: [usize; 4]) -> Option<f64> {
        let unreached = if self.output == Output::Lse { f64::NEG_INFINITY } else { 0.0 };
        self.rows.get(&[first, second, third]).map(|row| row.exact[last]).or((!self.sampled).then_some(unreached))
    }

    /// Judges `result`, which is in the caller's order and lies in `memory`.
    pub fn judge(&self, result: &View, memory: &Memory) -> Result<Finding> {
        let (view, dtype) = (self.output.in_row_order(&self.problem, result), result.dtype);
        let (reader, shape) = (memory.reader(&view)?, view.shape());
        let fits = |(index, row): (&[usize; 3], &Row)| {
            row.exact.len() == shape[3] && index.iter().zip(shape).all(|(at, extent)| at < extent)
        };
        undivided_core::ensure!(
            self.rows.iter().all(fits),
            Value,
            "{} has the wrong shape {:?}",
            self.output,
            result.shape()
        );

        let plain_error = self.plain_error(dtype);
        let factor = if matches!(self.output, Output::Out | Output::Lse) { OUTPUT_FACTOR } else { GRADIENT_FACTOR };
        let underflow = if dtype == DType::F16 { f16::MIN_POSITIVE_SUBNORMAL.to_f64() } else { NEARLY_ZERO };
        let is_large = |rows: usize| rows >= RMS_SAMPLE.0 && rows * shape[3] >= RMS_SAMPLE.1;
        let bounds_tail = is_large(self.rows.values().filter(|row| row.worst.is_some()).count());
        let compare = |mut errors: Errors, at: usize| {
            let leading = [at / (shape[1] * shape[2]), at / shape[2] % shape[1], at % shape[2]];
            let index = |last| [leading[0], leading[1], leading[2], last];
            let row = self.rows.get(&leading);
            let unreached = self.value(index(0)).filter(|_| row.is_none());
            if row.is_none() && self.sampled {
                for (last, got) in reader.row(leading).enumerate().filter(|(_, got)| got.is_nan() || *got > f64::MAX) {
                    let used = f64::INFINITY;
                    errors.note(Element { index: index(last), got, exact: None, allowed: 0.0, used }, used);
                }
                return errors;
            }
            for (last, got) in reader.row(leading).enumerate() {
                let exact = row.map_or(unreached.unwrap_or_default(), |row| row.exact[last]);
                let allowed = match row {
                    Some(row) if exact.is_finite() && (row.spread != 0.0 || exact != 0.0) => {
                        let of_value = row.rounding.max(rounding(dtype)) * exact;
                        let worst =
                            row.worst.as_ref().filter(|_| bounds_tail).map_or(f64::INFINITY, |worst| worst[last]);
                        (factor * plain_error + of_value.hypot(row.spread.max(0.0))).min(worst) + underflow
                    }
                    _ => NEARLY_ZERO,
                };
                let error = distance(dtype, got, exact);
                errors.note(
                    Element { index: index(last), got, exact: Some(exact), allowed, used: error / allowed },
                    error,
                );
            }
            if let Some(Row { exact, best: Some(best), spread, .. }) = row.filter(|row| row.spread > 0.0) {
                errors.steady.0 += 1;
                for ((got, &best), exact) in reader.row(leading).zip(best).zip(exact) {
                    errors.steady.1 += ((got - exact) / spread).powi(2);
                    errors.steady.2 += ((rounded(dtype, best) - exact) / spread).powi(2);
                }
            }
            errors
        };
        let rows = if shape[3] == 0 { 0 } else { shape[0] * shape[1] * shape[2] };
        let errors = (0..rows).into_par_iter().with_min_len(256).fold(Errors::default, compare);
        let errors = errors.reduce(Errors::default, Errors::merged);
        Ok(self.finding(&errors, [rows, shape[3]], plain_error, is_large(errors.steady.0)))
    }

    fn plain_error(&self, dtype: DType) -> f64 {
        let pairs = self.rows.values().flat_map(|row| row.plain.iter().zip(&row.exact));
        let errors = pairs.map(|(&plain, exact)| (rounded(dtype, plain) - exact).abs());
        errors.filter(|error| error.is_finite()).fold(0.0, f64::max)
    }

    fn finding(&self, errors: &Errors, [rows, width]: [usize; 2], plain_error: f64, is_large: bool) -> Finding {
        let (output, checked_rows) = (self.output, if self.sampled { self.rows.len() } else { rows });
        let (_, squares, best_squares) = errors.steady;
        let rms_ratio = (is_large && best_squares > 0.0).then(|| (squares / best_squares).sqrt());
        let Element { index, got, exact, allowed, used } = errors.worst;
        let failure = if errors.wrong > 0 {
            let wanted = exact.map_or("it must be finite".into(), |exact| {
                let error = (got - exact).abs();
                format!("the reference has {exact:.6e}: off by {error:.2e}, where {allowed:.2e} is allowed")
            });
            let (place, wrong) = (output.place(index), errors.wrong);
            Some(format!("{output} at {place} is {got:.6e} but {wanted} ({wrong} of {} wrong)", rows * width))
        } else {
            rms_ratio.filter(|&ratio| ratio > RMS_FACTOR).map(|ratio| {
                format!(
                    "{output} has {ratio:.2}x the RMS error of rounding weights and output; {RMS_FACTOR}x is allowed"
                )
            })
        };
        let elements = (checked_rows * width).max(1) as f64;
        Finding {
            output,
            checked_rows,
            rows,
            largest_error: errors.largest,
            mean_error: errors.sum / elements,
            mean_square_error: errors.squares / elements,
            plain_error,
            allowance_used: used,
            rms_ratio,
            failure,
        }
    }
}
