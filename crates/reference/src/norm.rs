//! The norms, RoPE and their gradients in f64, and their accuracy rule.
//!
//! As for softmax, each element has its own bound: half a unit in the last place of the result's type, plus what
//! working in f32 may cost there. That cost is carried through the formulas beside each value.

use std::ops::{Add, Mul, Neg};

use rayon::prelude::*;
use undivided_core::norm::{Backward, Kind, Pairing, Pass, Rotation};
use undivided_core::{Result, View};

use crate::finding::{Element, Errors};
use crate::rowwise::{rounding_error, sample_of, sum_error};
use crate::{Coverage, Finding, Memory};

const EPSILON: f64 = f32::EPSILON as f64;

/// A right value, and the error that f32 arithmetic may have put into it.
#[derive(Clone, Copy, Default)]
struct Bounded {
    value: f64,
    error: f64,
}

impl Bounded {
    fn exact(value: f64) -> Self {
        Self { value, error: 0.0 }
    }

    fn rounded(value: f64, error: f64) -> Self {
        Self { value, error: error + EPSILON * value.abs() }
    }

    /// As a term of a sum with this [`sum_error`].
    fn term(self, relative: f64) -> Self {
        Self { error: self.error + relative * self.value.abs(), ..self }
    }

    fn plus_term(self, term: Self) -> Self {
        Self { value: self.value + term.value, error: self.error + term.error }
    }
}

impl Add for Bounded {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self::rounded(self.value + other.value, self.error + other.error)
    }
}

impl Mul for Bounded {
    type Output = Self;
    fn mul(self, other: Self) -> Self {
        let error = self.error * (other.value.abs() + other.error) + other.error * self.value.abs();
        Self::rounded(self.value * other.value, error)
    }
}

impl Neg for Bounded {
    type Output = Self;
    fn neg(self) -> Self {
        Self { value: -self.value, ..self }
    }
}

type Row = Vec<Bounded>;

fn zip(first: &[Bounded], second: &[Bounded], combine: impl Fn(Bounded, Bounded) -> Bounded) -> Row {
    first.iter().zip(second).map(|(&first, &second)| combine(first, second)).collect()
}

fn mean(row: &[Bounded]) -> Bounded {
    let relative = sum_error(row.len());
    let sum = row.iter().fold(Bounded::default(), |sum, value| sum.plus_term(value.term(relative)));
    Bounded::rounded(sum.value / row.len() as f64, sum.error / row.len() as f64)
}

/// The normalized row, and the reciprocal of its standard deviation.
fn normalize(kind: Kind, eps: f64, mut row: Row) -> (Row, Bounded) {
    if kind == Kind::Layer {
        // A large mean excuses nothing: only the error of its error is allowed.
        let center = mean(&row);
        row.iter_mut().for_each(|value| *value = *value + Bounded::exact(-center.value));
        let error = mean(&row).error + sum_error(row.len()) * center.error;
        row.iter_mut().for_each(|value| value.error += error);
    }
    let variance = mean(&zip(&row, &row, Mul::mul)) + Bounded::rounded(eps, 0.0);
    let value = variance.value.sqrt().recip();
    let rstd = Bounded::rounded(value, value * (variance.error / variance.value / 2.0 + 2.0 * EPSILON));
    (row.into_iter().map(|value| value * rstd).collect(), rstd)
}

struct Reference<'a> {
    pass: &'a Pass,
    memory: &'a Memory<'a>,
}

impl Reference<'_> {
    fn read(&self, view: &View, index: [usize; 3]) -> Result<Row> {
        Ok(self.memory.reader(view)?.row(index).map(Bounded::exact).collect())
    }

    /// `row`, combined with that of `view` if there is one.
    fn with(
        &self,
        row: Row,
        view: Option<View>,
        index: [usize; 3],
        by: impl Fn(Bounded, Bounded) -> Bounded,
    ) -> Result<Row> {
        Ok(if let Some(view) = view { zip(&row, &self.read(&view, index)?, by) } else { row })
    }

    fn weighted(&self, row: Row, index: [usize; 3]) -> Result<Row> {
        let offset = Bounded::exact(f64::from(self.pass.call.plus_one));
        self.with(row, self.pass.call.weight, index, |value, weight| value * (weight + offset))
    }

    /// Multiplies each pair by its 2 × 2 matrix, which is NaN at a position that the tables lack.
    fn rotated(&self, mut row: Row, index: [usize; 3]) -> Result<Row> {
        let Some(rotation @ Rotation { cos, sin, positions, pairing }) = self.pass.call.rotation else {
            return Ok(row);
        };
        let (Pairing { head_dim, interleaved, per_column, transposed }, pairs) = (pairing, rotation.pairs());
        let index = match positions {
            Some(positions) => {
                let position = self.read(&positions, index)?[0].value as i64;
                rotation.checked_position(position).ok().map(|position| [0, 0, position])
            }
            None => Some(index),
        };
        let table = |view| index.map_or(Ok(vec![Bounded::exact(f64::NAN); 2 * pairs]), |index| self.read(view, index));
        let (cos, sin) = (table(&cos)?, table(&sin)?);
        for (head, pair) in (0..row.len()).step_by(head_dim).flat_map(|head| (0..pairs).map(move |pair| (head, pair))) {
            let columns = if interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + pairs] };
            let [first, second] = if per_column { columns } else { [pair; 2] };
            let matrix = [[cos[first], -sin[first]], [sin[second], cos[second]]];
            let entry = |to: usize, from: usize| if transposed { matrix[from][to] } else { matrix[to][from] };
            let given = columns.map(|column| row[head + column]);
            (0..2).for_each(|to| row[head + columns[to]] = entry(to, 0) * given[0] + entry(to, 1) * given[1]);
        }
        Ok(row)
    }

    /// The output, and the sum.
    fn forward(&self, index: [usize; 3]) -> Result<[Row; 2]> {
        let call = &self.pass.call;
        let sum = self.with(self.read(&call.x, index)?, call.residual, index, Add::add)?;
        let normalized = call.kind.map_or_else(|| sum.clone(), |kind| normalize(kind, call.eps, sum.clone()).0);
        let shifted = self.with(self.weighted(normalized, index)?, call.bias, index, Add::add)?;
        Ok([self.rotated(shifted, index)?, sum])
    }

    /// This row's terms of the gradients of the weight and the bias, and if it `is_judged` the gradient of `x`.
    fn backward(&self, (backward, kind): (Backward, Kind), index: [usize; 3], is_judged: bool) -> Result<[Row; 3]> {
        let (normalized, rstd) = normalize(kind, self.pass.call.eps, self.read(&self.pass.call.x, index)?);
        let (grad, mut dx) = (self.rotated(self.read(&backward.grad, index)?, index)?, Row::new());
        if is_judged {
            let weighted = self.weighted(grad.clone(), index)?;
            let slope = mean(&zip(&weighted, &normalized, Mul::mul));
            let offset = if kind == Kind::Layer { mean(&weighted) } else { Bounded::default() };
            dx = zip(&weighted, &normalized, |grad, value| (grad + -offset + -(value * slope)) * rstd);
        }
        Ok([zip(&grad, &normalized, Mul::mul), grad, self.with(dx, backward.grad_sum, index, Add::add)?])
    }

    fn is_finite(&self, index: [usize; 3]) -> Result<bool> {
        let mut outputs = [self.pass.out].into_iter().chain(self.pass.sum);
        outputs.try_fold(true, |all, view| Ok(all && self.memory.reader(&view)?.row(index).all(f64::is_finite)))
    }

    fn compare(&self, errors: &mut Errors, view: &View, row: usize, right: &[Bounded]) -> Result<()> {
        let index = self.pass.out.row_index(row);
        for (column, (got, right)) in self.memory.reader(view)?.row(index).zip(right).enumerate() {
            let allowed = right.error + rounding_error(view.dtype, right.value.abs() + right.error);
            let index = [index[0], index[1], index[2], column];
            errors.note(view.dtype, Element { index, got, exact: Some(right.value), allowed });
        }
        Ok(())
    }
}

/// What some rows of a group have given.
#[derive(Default)]
struct Tally {
    /// Of the output or dx, the sum, dweight and dbias.
    errors: [Errors; 4],
    /// For dweight and dbias. They are empty before the first row.
    sums: [Row; 2],
}

impl Tally {
    fn merged(mut self, other: Self) -> Self {
        for (own, other) in self.errors.iter_mut().zip(other.errors) {
            *own = std::mem::take(own).merged(other);
        }
        for (own, other) in self.sums.iter_mut().zip(other.sums).filter(|(_, other)| !other.is_empty()) {
            *own = if own.is_empty() { other } else { zip(own, &other, Bounded::plus_term) };
        }
        self
    }
}

/// Judges each output of `pass`, which lie in `memory` with its inputs. The findings are in the order of the output or
/// dx, the sum, dweight and dbias. Rows that sampling leaves out are judged after all if they are not finite.
pub fn judge_norm(pass: &Pass, memory: &Memory, coverage: Coverage) -> Result<Vec<Finding>> {
    let (reference, backward) = (Reference { pass, memory }, pass.backward.zip(pass.call.kind));
    let gradients = pass.backward.map_or([None; 2], |backward| [backward.dweight, backward.dbias]);
    let rows = pass.rows() / pass.groups().max(1);
    let (sample, relative) = (sample_of(coverage, pass.rows(), pass.call.columns().max(1)), sum_error(rows));
    let of_row = |row: usize| -> Result<Tally> {
        let (mut tally, index) = (Tally::default(), pass.out.row_index(row));
        let is_judged = sample.as_ref().is_none_or(|sample| sample.contains(&row)) || !reference.is_finite(index)?;
        if let Some(backward) = backward {
            let [terms @ .., dx] = reference.backward(backward, index, is_judged)?;
            tally.sums = terms.map(|terms| terms.into_iter().map(|term| term.term(relative)).collect());
            reference.compare(&mut tally.errors[0], &pass.out, row, &dx)?;
        } else if is_judged {
            let [out, sum] = reference.forward(index)?;
            reference.compare(&mut tally.errors[0], &pass.out, row, &out)?;
            pass.sum.iter().try_for_each(|view| reference.compare(&mut tally.errors[1], view, row, &sum))?;
        }
        Ok(tally)
    };
    let merged = |one: Tally, other| Ok(one.merged(other));
    let of_group = |group: usize| -> Result<Tally> {
        let numbers = (group * rows..(group + 1) * rows).into_par_iter();
        let Tally { mut errors, sums } = numbers.map(of_row).try_reduce(Tally::default, merged)?;
        for ((gradient, sums), errors) in gradients.iter().zip(&sums).zip(&mut errors[2..]) {
            match gradient {
                Some(view) if rows > 0 => reference.compare(errors, view, group * rows, sums)?,
                _ => {}
            }
        }
        Ok(Tally { errors, ..Tally::default() })
    };
    let groups = if pass.call.columns() == 0 { 0 } else { pass.groups() };
    let Tally { mut errors, .. } = (0..groups).into_par_iter().map(of_group).try_reduce(Tally::default, merged)?;
    // With no rows, the gradients of the parameters are zero.
    for (view, errors) in gradients.iter().zip(&mut errors[2..]).filter(|_| rows == 0) {
        let Some(view) = view else { continue };
        let reader = memory.reader(view)?;
        for got in (0..groups).flat_map(|group| reader.row(view.row_index(group))) {
            errors.note(view.dtype, Element { index: [0; 4], got, exact: Some(0.0), allowed: 0.0 });
        }
    }
    let names = [if backward.is_some() { "dx" } else { "out" }, "sum", "dweight", "dbias"];
    let written = [true, pass.sum.is_some(), gradients[0].is_some(), gradients[1].is_some()];
    let checked = sample.map_or(pass.rows(), |sample| sample.len());
    let finding = |(errors, name): (Errors, &str)| {
        errors.finding(checked, pass.rows(), |[row @ .., column]| format!("{name} at row {row:?}, column {column}"))
    };
    Ok(errors
        .into_iter()
        .zip(names)
        .zip(written)
        .filter(|(_, written)| *written)
        .map(|(own, _)| finding(own))
        .collect())
}
