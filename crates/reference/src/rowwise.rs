//! Softmax, add and their gradients in f64, and their accuracy rule.
//!
//! Each element has its own bound, so a row of 400,000 probabilities is held to their size: half a unit in
//! the last place of the result's type, plus what working in f32 may cost at that element. A NaN or an infinity must
//! be on both sides.

use std::collections::HashSet;
use std::ops::Range;

use rayon::prelude::*;

use crate::finding::{Element, Errors};
use crate::sampling::Random;
use crate::{Coverage, Finding, Memory, Reader};
use undivided_core::rowwise::{Operation, Pass};
use undivided_core::{DType, Result};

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
pub(crate) fn sum_error(count: usize) -> f64 {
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
pub(crate) fn rounding_error(dtype: DType, size: f64) -> f64 {
    let epsilon = dtype.epsilon() + if dtype == DType::F32 { 0.0 } else { 2.0 * EPSILON };
    (epsilon * size).max(dtype.smallest()) / 2.0
}

/// Which of `count` runs of `length` elements the coverage affords, or `None` for all.
pub(crate) fn sample_of(coverage: Coverage, count: usize, length: usize) -> Option<HashSet<usize>> {
    let Coverage::Sampled { seed, budget } = coverage else { return None };
    let affordable = (budget / ELEMENT_COST / length as u64).max(2) as usize;
    (affordable < count).then(|| Random::new(seed).indices(affordable, count).into_iter().collect())
}

/// Judges the output of `pass`, which lies in `memory` with its inputs. Rows that sampling leaves out are worked
/// out after all if they hold a NaN or an infinity.
pub fn judge_rows(pass: &Pass, memory: &Memory, coverage: Coverage) -> Result<Finding> {
    let inputs = pass.read().iter().map(|view| memory.reader(view)).collect::<Result<Vec<_>>>()?;
    let (out, operation, columns) = (memory.reader(&pass.out)?, pass.operation, pass.columns());
    let length = if operation.is_elementwise() { RUN.min(columns) } else { columns }.max(1);
    let runs_in_row = columns.div_ceil(length).max(1);
    let runs = if pass.out.elements() == 0 { 0 } else { pass.rows() * runs_in_row };
    let sample = sample_of(coverage, runs, length);
    let check = |(mut errors, checked): (Errors, usize), run: usize| {
        let (row, start) = (run / runs_in_row, run % runs_in_row * length);
        let [first, second, third] = pass.row_index(row);
        let values = |reader: &Reader, columns: Range<usize>| -> Vec<f64> {
            columns.map(|column| reader.get(&[first, second, third, column])).collect()
        };
        let got = values(&out, start..pass.out.shape()[3].min(start + length));
        if sample.as_ref().is_some_and(|sample| !sample.contains(&run)) && got.iter().all(|got| got.is_finite()) {
            return (errors, checked);
        }
        let given: Vec<_> = inputs.iter().map(|input| values(input, start..columns.min(start + length))).collect();
        let (dtype, right) = (pass.out.dtype, expected(operation, &given[0], &given[given.len() - 1]));
        for ((column, got), (exact, working)) in (start..).zip(got).zip(right) {
            let allowed = working + rounding_error(dtype, exact.abs() + working);
            errors.note(dtype, Element { index: [0, 0, row, column], got, exact: Some(exact), allowed });
        }
        (errors, checked + 1)
    };
    let parts = (0..runs).into_par_iter().fold(Default::default, check);
    let (errors, checked) = parts.reduce(Default::default, |one, other| (one.0.merged(other.0), one.1 + other.1));
    Ok(errors.finding(checked, runs, |[.., row, column]| format!("{} at row {row}, column {column}", operation.name())))
}
