//! The accuracy rule.
//!
//! Against f64, an element's error is at most 2× (gradients: 3×) the largest of plain attention, plus one rounding
//! (f32: a few). Plain attention rounds S, P, the output and dS to the type, and takes each row's delta from the
//! rounded output, as every fused kernel does. In a tiny problem it may be exact by luck, so the one rounding has to
//! carry the rule alone. It is therefore a rounding of the value and of the terms that sum to it, which may cancel.
//!
//! On large 16-bit cases the output has two more bounds. Its RMS error is within 15% of what rounding only P and the
//! output gives. And no element's error exceeds the worst case of those roundings, where a probability that is most of
//! its row counts as exact: that bounds the tail.
//!
//! Where 8 bits are allowed, [`eight_bit`](crate::eight_bit) sizes the roundings.
//!
//! NaN or infinity on one side only fails, and what no key or query reaches is exactly 0 (the LSE: −∞).

use std::collections::HashMap;

use ndarray::Array1;
use rayon::prelude::*;

use crate::finding::{Element, Errors};
use crate::{Finding, Memory, Output, rounded};
use undivided_core::attention::Problem;
use undivided_core::{DType, Result, View, ensure};

const OUTPUT_FACTOR: f64 = 2.0;
const GRADIENT_FACTOR: f64 = 3.0;
const RMS_FACTOR: f64 = 1.15;
/// With this many rows and elements, chance moves the RMS error by under 3%.
const RMS_ROWS: usize = 256;
const RMS_ELEMENTS: usize = 1 << 14;
/// A vector exponential may stop at the smallest normal f32 rather than at zero.
const NEARLY_ZERO: f64 = 1e-30;

/// The relative size of one rounding; in f32, of a few.
pub(crate) fn rounding(dtype: DType) -> f64 {
    dtype.epsilon() * if dtype == DType::F32 { 4.0 } else { 1.0 }
}

/// The relative error of a probability whose score is summed and scaled in f32: that score's absolute error. `qk_bound`
/// bounds the scaled `q·k`. It is capped so that huge scores excuse nothing that plain attention gets right.
pub(crate) fn score_rounding(largest_score: f64, qk_bound: f64) -> f64 {
    f64::from(f32::EPSILON) * (2.0 * largest_score.abs() + qk_bound / 2.0).min(8192.0)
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
    /// With only the probabilities rounded, where the RMS rule applies.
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

/// For the RMS rule: the squared errors of the result and of the best, each row's over its spread.
#[derive(Clone, Copy, Default)]
struct Squares {
    rows: usize,
    got: f64,
    best: f64,
}

impl Squares {
    fn merged(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, got: self.got + other.got, best: self.best + other.best }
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
        let (output, fits) = (self.output, self.rows.iter().all(fits));
        ensure!(fits, Value, "expected {output} of the problem's shape, got {:?}", result.shape());

        let plain_error = self.plain_error(dtype);
        let factor = if matches!(self.output, Output::Out | Output::Lse) { OUTPUT_FACTOR } else { GRADIENT_FACTOR };
        let underflow = if dtype == DType::F16 { dtype.smallest() } else { NEARLY_ZERO };
        let is_large = |rows: usize| rows >= RMS_ROWS && rows * shape[3] >= RMS_ELEMENTS;
        let bounds_tail = is_large(self.rows.values().filter(|row| row.worst.is_some()).count());
        let compare = |(mut errors, mut squares): (Errors, Squares), at: usize| {
            let leading = [at / (shape[1] * shape[2]), at / shape[2] % shape[1], at % shape[2]];
            let index = |last| [leading[0], leading[1], leading[2], last];
            let row = self.rows.get(&leading);
            let unreached = self.value(index(0)).filter(|_| row.is_none());
            if row.is_none() && self.sampled {
                for (last, got) in reader.row(leading).enumerate().filter(|(_, got)| got.is_nan() || *got > f64::MAX) {
                    errors.note(dtype, Element { index: index(last), got, exact: None, allowed: 0.0 });
                }
                return (errors, squares);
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
                errors.note(dtype, Element { index: index(last), got, exact: Some(exact), allowed });
            }
            // A row that a sink leaves at the edge of f32's range may underflow, however well it is rounded.
            if let Some(Row { exact, best: Some(best), spread, .. }) = row.filter(|row| row.spread > NEARLY_ZERO) {
                squares.rows += 1;
                for ((got, &best), exact) in reader.row(leading).zip(best).zip(exact) {
                    squares.got += ((got - exact) / spread).powi(2);
                    squares.best += ((rounded(dtype, best) - exact) / spread).powi(2);
                }
            }
            (errors, squares)
        };
        let rows = if shape[3] == 0 { 0 } else { shape[0] * shape[1] * shape[2] };
        let parts = (0..rows).into_par_iter().with_min_len(256).fold(Default::default, compare);
        let (errors, squares) =
            parts.reduce(Default::default, |one, other| (one.0.merged(other.0), one.1.merged(other.1)));
        let checked_rows = if self.sampled { self.rows.len() } else { rows };
        let finding = errors.finding(checked_rows, rows, |index| format!("{output} at {}", output.place(index)));
        let rms_ratio = (is_large(squares.rows) && squares.best > 0.0).then(|| (squares.got / squares.best).sqrt());
        let too_noisy = rms_ratio.filter(|&ratio| ratio > RMS_FACTOR).map(|ratio| {
            format!("{output} has {ratio:.2}x the RMS error of rounding P and the output; {RMS_FACTOR}x is allowed")
        });
        Ok(Finding { output, plain_error, rms_ratio, failure: finding.failure.or(too_noisy), ..finding })
    }

    fn plain_error(&self, dtype: DType) -> f64 {
        let pairs = self.rows.values().flat_map(|row| row.plain.iter().zip(&row.exact));
        let errors = pairs.map(|(&plain, exact)| (rounded(dtype, plain) - exact).abs());
        errors.filter(|error| error.is_finite()).fold(0.0, f64::max)
    }
}
