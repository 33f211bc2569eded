//! Softmax, add and their gradients in f64, and their accuracy rule.
//!
//! Each element has its own bound, so a row of 400,000 weights is held to the size of those weights: half a unit in
//! the last place of the result's type, plus what working in f32 may cost at that element. A NaN or an infinity must
//! be on both sides.

use std::collections::HashSet;
use std::ops::Range;

use rayon::prelude::*;

use crate::rule::distance;
use crate::sampling::Random;
use crate::{Coverage, Finding, Memory, Output, Reader, rounded};
use undivided_core::rowwise::{Operation, Pass};
use undivided_core::{DType, Result, bf16, f16};

const EPSILON: f64 = f32::EPSILON as f64;
/// A vector exponential gives zero from about the smallest normal f32 down.
const FLUSHED: f64 = 4.0 * f32::MIN_POSITIVE as f64;
/// An activation is its argument times a gate from 0 to 1. This is that gate's error.
const GATE_ERROR: f64 = 4.0 * EPSILON;
/// Rows of independent elements are checked in runs of this many.
const RUN: usize = 4096;
/// An element's exponential takes about as long as this many multiply-adds.
const ELEMENT_COST: u64 = 128;

/// An element's right value, and the error that f32 arithmetic may add before it is rounded.
type Bounded = (f64, f64);

/// The error of an f32 sum of `count` terms, over the sum of their magnitudes.
fn sum_error(count: usize) -> f64 {
    EPSILON * (16.0 + (count as f64).sqrt() / 16.0)
}

/// The relative error of an f32 exponential, most of which is that of its argument.
fn exp_error(argument: f64) -> f64 {
    EPSILON * (4.0 + 2.0 * argument.abs().min(128.0))
}

/// The sum, and its error.
fn sum(terms: impl ExactSizeIterator<Item = f64>) -> Bounded {
    let relative = sum_error(terms.len());
    terms.fold((0.0, 0.0), |(sum, error), term| (sum + term, error + relative * term.abs()))
}

fn softmax(x: &[f64], log: bool) -> Vec<Bounded> {
    let largest = x.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    let powers: Vec<f64> = x.iter().map(|x| (x - largest).exp()).collect();
    let (total, summing) = sum(powers.iter().copied());
    let of_terms: f64 = x.iter().zip(&powers).map(|(x, power)| power * exp_error(x - largest)).sum();
    let (of_total, log_total) = ((summing + of_terms) / total, total.ln());
    let element = |(x, power): (&f64, &f64)| match x - largest {
        shifted if log => (shifted - log_total, of_total + 2.0 * EPSILON * (log_total - shifted)),
        shifted => (power / total, power / total * (of_total + exp_error(shifted)) + FLUSHED),
    };
    x.iter().zip(&powers).map(element).collect()
}

/// One row of the result.
fn expected(operation: Operation, first: &[f64], second: &[f64]) -> Vec<Bounded> {
    let pairs = || first.iter().copied().zip(second.iter().copied());
    match operation {
        Operation::Softmax => softmax(first, false),
        Operation::LogSoftmax => softmax(first, true),
        Operation::SoftmaxGradient => {
            let (mean, error) = sum(pairs().map(|(grad, out)| grad * out));
            let element = |(grad, out): (f64, f64)| {
                (out * (grad - mean), out.abs() * (error + 2.0 * EPSILON * (grad.abs() + mean.abs())))
            };
            pairs().map(element).collect()
        }
        Operation::LogSoftmaxGradient => {
            let (total, error) = sum(first.iter().copied());
            let element = |(grad, out): (f64, f64)| {
                let of_share = out.exp() * (error + total.abs() * exp_error(out)) + FLUSHED * total.abs();
                (grad - out.exp() * total, of_share + EPSILON * grad.abs())
            };
            pairs().map(element).collect()
        }
        Operation::Add => pairs().map(|(x, y)| (x + y, 0.0)).collect(),
        Operation::Activate(activation) => first.iter().map(|&x| (activation.apply(x), GATE_ERROR * x.abs())).collect(),
        Operation::ActivationGradient(activation) => {
            pairs().map(|(grad, x)| (grad * activation.slope(x), 2.0 * GATE_ERROR * grad.abs())).collect()
        }
        Operation::Sum => vec![sum(first.iter().copied())],
    }
}

/// The most that rounding a value of this size to `dtype` moves it, by way of f32.
fn rounding_error(dtype: DType, size: f64) -> f64 {
    let (epsilon, smallest) = match dtype {
        DType::F16 => (f16::EPSILON.to_f64() + 2.0 * EPSILON, f16::MIN_POSITIVE_SUBNORMAL.to_f64()),
        DType::Bf16 => (bf16::EPSILON.to_f64() + 2.0 * EPSILON, bf16::MIN_POSITIVE_SUBNORMAL.to_f64()),
        _ => (EPSILON, f32::from_bits(1).into()),
    };
    (epsilon * size).max(smallest) / 2.0
}

#[derive(Default)]
struct Errors {
    runs: usize,
    elements: usize,
    wrong: usize,
    largest: f64,
    sum: f64,
    squares: f64,
    of_rounding: f64,
    /// The largest share of an allowance, and if that is a failure, its account.
    worst: (f64, Option<String>),
}

impl Errors {
    fn merged(self, other: Self) -> Self {
        Self {
            runs: self.runs + other.runs,
            elements: self.elements + other.elements,
            wrong: self.wrong + other.wrong,
            largest: self.largest.max(other.largest),
            sum: self.sum + other.sum,
            squares: self.squares + other.squares,
            of_rounding: self.of_rounding.max(other.of_rounding),
            worst: if other.worst.0 > self.worst.0 { other.worst } else { self.worst },
        }
    }

    fn note(&mut self, dtype: DType, [row, column]: [usize; 2], got: f64, (exact, working): Bounded) {
        let error = distance(dtype, got, exact);
        let allowed = working + rounding_error(dtype, exact.abs() + working);
        let used = if error == 0.0 || error.is_infinite() { error } else { error / allowed };
        self.elements += 1;
        self.wrong += usize::from(used > 1.0);
        self.largest = self.largest.max(error);
        self.sum += error;
        self.squares += error * error;
        self.of_rounding = self.of_rounding.max(distance(dtype, rounded(dtype, exact), exact));
        if used > self.worst.0 {
            let account = || {
                let (place, limit) = (format!("row {row}, column {column}"), format!("{allowed:.2e} is allowed"));
                format!("at {place} is {got:.6e} but the reference has {exact:.6e}: off by {error:.2e}, where {limit}")
            };
            self.worst = (used, (used > 1.0).then(account));
        }
    }
}

/// Judges the output of `pass`, which lies in `memory` with its inputs. The finding's `plain_error` is that of rounding
/// the right values. Rows that sampling leaves out are worked out after all if they hold a NaN or an infinity.
pub fn judge_rows(pass: &Pass, memory: &Memory, coverage: Coverage) -> Result<Finding> {
    let inputs = pass.read().iter().map(|view| memory.reader(view)).collect::<Result<Vec<_>>>()?;
    let (out, operation, columns) = (memory.reader(&pass.out)?, pass.operation, pass.columns());
    let length = if operation.is_elementwise() { RUN.min(columns) } else { columns }.max(1);
    let runs_in_row = columns.div_ceil(length).max(1);
    let runs = if pass.out.elements() == 0 { 0 } else { pass.rows() * runs_in_row };
    let sample: Option<HashSet<usize>> = match coverage {
        Coverage::All => None,
        Coverage::Sampled { seed, budget } => {
            let affordable = (budget / ELEMENT_COST / length as u64).max(2) as usize;
            (affordable < runs).then(|| Random::new(seed).indices(affordable, runs).into_iter().collect())
        }
    };
    let check = |mut errors: Errors, run: usize| {
        let (row, start) = (run / runs_in_row, run % runs_in_row * length);
        let [first, second, third] = pass.row_index(row);
        let values = |reader: &Reader, columns: Range<usize>| -> Vec<f64> {
            columns.map(|column| reader.get(&[first, second, third, column])).collect()
        };
        let got = values(&out, start..pass.out.shape()[3].min(start + length));
        if sample.as_ref().is_some_and(|sample| !sample.contains(&run)) && got.iter().all(|got| got.is_finite()) {
            return errors;
        }
        let given: Vec<_> = inputs.iter().map(|input| values(input, start..columns.min(start + length))).collect();
        for ((column, got), right) in (start..).zip(got).zip(expected(operation, &given[0], &given[given.len() - 1])) {
            errors.note(pass.out.dtype, [row, column], got, right);
        }
        Errors { runs: errors.runs + 1, ..errors }
    };
    let errors = (0..runs).into_par_iter().fold(Errors::default, check).reduce(Errors::default, Errors::merged);
    let (name, wrong, elements) = (operation.name(), errors.wrong, errors.elements);
    Ok(Finding {
        output: Output::Out,
        checked_rows: errors.runs,
        rows: runs,
        largest_error: errors.largest,
        mean_error: errors.sum / elements.max(1) as f64,
        mean_square_error: errors.squares / elements.max(1) as f64,
        plain_error: errors.of_rounding,
        allowance_used: errors.worst.0,
        rms_ratio: None,
        failure: errors.worst.1.map(|account| format!("{name} {account} ({wrong} of {elements} wrong)")),
    })
}
