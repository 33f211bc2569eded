//! A linear layer's cross-entropy loss and its gradients in f64, and their accuracy rule.
//!
//! The allowance is what the unfused operations may lose, to first order: the logits and their gradient are rounded to
//! the type of `x`, and all sums are f32. Every row's loss is worked out, and the gradients of some rows and classes.

use ndarray::{Array1, Array2, ArrayView2, Axis, s};
use rayon::prelude::*;
use undivided_core::cross_entropy::{Options, Problem, Reduction};
use undivided_core::{DType, Result, View};

use crate::finding::{Element, Errors};
use crate::matmul::spread;
use crate::sampling::Random;
use crate::{Coverage, Finding, Memory};

/// Rows and classes that one thread works out at a time.
const BLOCK: usize = 256;
/// A sample has at least this many rows, and as many classes.
const FEWEST: usize = 16;
/// Roundings of a gradient's terms: their own, and those of a bf16 sum over chunks.
const ROUNDINGS: f64 = 3.0;
const F32_EPSILON: f64 = f32::EPSILON as f64;

/// A right value, and the error allowed before it is rounded.
#[derive(Clone, Copy, Default)]
struct Bounded {
    exact: f64,
    allowed: f64,
}

/// The right values of the loss and of the gradients of x, the weight and the bias. It judges any number of results.
pub struct ExpectedCrossEntropy {
    results: [Vec<([usize; 2], Bounded)>; 4],
}

struct Inputs {
    dtype: DType,
    options: Options,
    x: Array2<f64>,
    weight: Array2<f64>,
    bias: Array1<f64>,
    /// `None` where the row is ignored.
    targets: Vec<Option<usize>>,
}

#[derive(Clone, Copy, Default)]
struct Row {
    /// Apart, since a huge maximum would swallow the logarithm.
    max: f64,
    log_sum: f64,
    /// What the rounded logits change their LSE by.
    lse_error: f64,
    loss: Bounded,
}

impl Inputs {
    /// In units of its terms, what an f32 sum of `count` products loses.
    fn lost(&self, count: usize) -> f64 {
        F32_EPSILON * (8.0 + (count as f64).sqrt() + if self.dtype == DType::F32 { 0.0 } else { count as f64 / 8.0 })
    }

    /// After the softcap.
    fn logits(&self, x: ArrayView2<f64>, weight: ArrayView2<f64>, bias: impl Fn(usize) -> f64) -> Array2<Bounded> {
        let norms = [x.view(), weight.view()].map(|matrix| matrix.map_axis(Axis(1), |row| row.dot(&row).sqrt()));
        let (products, lost) = (x.dot(&weight.t()), self.lost(x.ncols()));
        Array2::from_shape_fn(products.dim(), |(row, class)| {
            let logit = products[[row, class]] + bias(class);
            let allowed =
                (self.dtype.epsilon() / 2.0 + 4.0 * F32_EPSILON) * logit.abs() + lost * norms[0][row] * norms[1][class];
            let exact = self.options.softcap.map_or(logit, |softcap| softcap * (logit / softcap).tanh());
            Bounded { exact, allowed: if allowed.is_finite() { allowed } else { 0.0 } }
        })
    }

    fn rows(&self, first: usize) -> Vec<Row> {
        let (x, classes) = (self.x.slice(s![first..self.x.nrows().min(first + BLOCK), ..]), self.weight.nrows());
        let smoothing = self.options.label_smoothing;
        // Until the end, `log_sum` and `lse_error` are sums of exponentials, and the loss lacks the LSE.
        let mut rows = vec![Row { max: f64::MIN, ..Row::default() }; x.nrows()];
        for start in (0..classes).step_by(BLOCK) {
            let weight = self.weight.slice(s![start..classes.min(start + BLOCK), ..]);
            let logits = self.logits(x, weight, |class| self.bias[start + class]);
            for ((row, logits), target) in rows.iter_mut().zip(logits.rows()).zip(&self.targets[first..]) {
                let max = logits.iter().fold(row.max, |max, logit| max.max(logit.exact));
                let rescale = (row.max - max).exp();
                (row.max, row.log_sum, row.lse_error) = (max, row.log_sum * rescale, row.lse_error * rescale);
                for (class, &Bounded { exact, allowed }) in (start..).zip(logits) {
                    let power = (exact - max).exp();
                    (row.log_sum, row.lse_error) = (row.log_sum + power, row.lse_error + power * allowed);
                    let share = smoothing / classes as f64 + (1.0 - smoothing) * f64::from(Some(class) == *target);
                    if share > 0.0 {
                        row.loss.exact -= share * exact;
                        row.loss.allowed += share * allowed;
                    }
                }
            }
        }
        for (row, target) in rows.iter_mut().zip(&self.targets[first..]) {
            (row.lse_error, row.log_sum) = (row.lse_error / row.log_sum + 16.0 * F32_EPSILON, row.log_sum.ln());
            let exact = row.max + row.loss.exact + row.log_sum;
            let allowed = row.loss.allowed + row.lse_error + 4.0 * F32_EPSILON * exact.abs();
            row.loss = target.map_or(Bounded::default(), |_| Bounded { exact, allowed });
        }
        rows
    }

    /// The gradient of the logits of some `rows` and `classes`, and what a sum of `terms` of them may lose of each.
    fn gradient(&self, summaries: &[(Row, f64)], [rows, classes]: [&[usize]; 2], terms: usize) -> [Array2<f64>; 2] {
        let (x, weight) = (self.x.select(Axis(0), rows), self.weight.select(Axis(0), classes));
        let (logits, smoothing) =
            (self.logits(x.view(), weight.view(), |at| self.bias[classes[at]]), self.options.label_smoothing);
        let underflow = if self.dtype == DType::F16 { DType::F16.smallest() } else { f32::MIN_POSITIVE.into() };
        let both = Array2::from_shape_fn(logits.dim(), |(down, across)| {
            let (Some(target), (row, factor)) = (self.targets[rows[down]], summaries[rows[down]]) else {
                return [0.0; 2];
            };
            let Bounded { exact: logit, allowed } = logits[[down, across]];
            let probability = (logit - row.max - row.log_sum).exp();
            let share =
                smoothing / self.weight.nrows() as f64 + (1.0 - smoothing) * f64::from(classes[across] == target);
            let (slope, slope_error) = self
                .options
                .softcap
                .map_or((1.0, 0.0), |cap| (1.0 - (logit / cap).powi(2), allowed / cap + 8.0 * F32_EPSILON));
            let rounding = ROUNDINGS * self.dtype.epsilon() / 2.0 + self.lost(terms) + slope_error;
            let error = probability * (allowed + row.lse_error).exp_m1()
                + rounding * (probability - share).abs()
                + 4.0 * F32_EPSILON * share;
            [factor * (probability - share) * slope, factor.abs() * error + underflow]
        });
        [0, 1].map(|which| both.map(|pair| pair[which]))
    }
}

/// Each element of some `rows` of a matrix.
fn listed(rows: &[usize], [exact, allowed]: [Array2<f64>; 2]) -> Vec<([usize; 2], Bounded)> {
    let element = |((row, column), &exact)| ([rows[row], column], Bounded { exact, allowed: allowed[[row, column]] });
    exact.indexed_iter().map(element).collect()
}

impl ExpectedCrossEntropy {
    /// `grad` is that of each row's loss, for the reduction `none`. Without it the loss has the gradient 1.
    pub fn new(problem: &Problem, grad: Option<&View>, memory: &Memory, coverage: Coverage) -> Result<Self> {
        let (rows, classes, depth, options) =
            (problem.rows(), problem.classes(), problem.x.shape()[1], problem.options);
        let matrix = |view: &View| {
            memory
                .reader(view)
                .map(|it| Array2::from_shape_fn((view.shape()[0], depth), |(row, at)| it.get(&[row, at])))
        };
        let (target, [bias, grad]) =
            (memory.reader(&problem.target)?, [problem.bias.as_ref(), grad].map(|it| it.map(|it| memory.reader(it))));
        let (bias, grad) = (bias.transpose()?, grad.transpose()?);
        let targets = (0..rows)
            .map(|row| target.get(&[row]))
            .map(|it| (it != options.ignore_index as f64).then_some(it as usize));
        let inputs = Inputs {
            dtype: problem.x.dtype,
            options,
            x: matrix(&problem.x)?,
            weight: matrix(&problem.weight)?,
            bias: Array1::from_shape_fn(classes, |class| bias.map_or(0.0, |bias| bias.get(&[class]))),
            targets: targets.collect(),
        };
        let counted = inputs.targets.iter().flatten().count() as f64;
        let divisor = if options.reduction == Reduction::Mean { counted } else { 1.0 };
        let summaries: Vec<_> =
            (0..rows).into_par_iter().step_by(BLOCK).flat_map_iter(|first| inputs.rows(first)).collect();
        let losses = summaries.iter().map(|row| row.loss);
        let loss = match options.reduction {
            Reduction::None => losses.enumerate().map(|(row, loss)| ([row, 0], loss)).collect(),
            _ => {
                let [exact, allowed] =
                    losses.fold([0.0; 2], |sums, loss| [sums[0] + loss.exact, sums[1] + loss.allowed]);
                let allowed = allowed + F32_EPSILON * (8.0 + (rows as f64).sqrt()) * exact.abs();
                vec![([0; 2], Bounded { exact: exact / divisor, allowed: allowed / divisor })]
            }
        };
        let factors = (0..rows).map(|row| grad.map_or(1.0, |grad| grad.get(&[row])) / divisor);
        let summaries: Vec<_> = summaries.into_iter().zip(factors).collect();

        let all = [rows, classes].map(|end| (0..end).collect::<Vec<_>>());
        let some = |end: usize, others: usize| match coverage {
            Coverage::Sampled { seed, budget } if end > 0 => {
                spread(&mut Random::new(seed), FEWEST.max(budget as usize / (others * depth).max(1)), end)
            }
            _ => (0..end).collect(),
        };
        let (some_rows, some_classes) = (some(rows, classes), some(classes, rows));
        let add = |[a, b]: [Array2<f64>; 2], [c, d]: [Array2<f64>; 2]| [a + c, b + d];
        let zeros = |count: usize, width: usize| move || [(); 2].map(|()| Array2::zeros((count, width)));
        let dx = all[1].par_chunks(BLOCK).map(|block| {
            let ([exact, allowed], weight) =
                (inputs.gradient(&summaries, [&some_rows, block], classes), inputs.weight.select(Axis(0), block));
            [exact.dot(&weight), allowed.dot(&weight.abs())]
        });
        // The bias is the weight of a further input that is always 1.
        let both = all[0].par_chunks(BLOCK).map(|block| {
            let [exact, allowed] = inputs.gradient(&summaries, [block, &some_classes], rows);
            let x = Array2::from_shape_fn((block.len(), depth + 1), |(row, at)| {
                *inputs.x.get([block[row], at]).unwrap_or(&1.0)
            });
            [exact.t().dot(&x), allowed.t().dot(&x.abs())]
        });
        let dx = listed(&some_rows, dx.reduce(zeros(some_rows.len(), depth), add));
        let both = listed(&some_classes, both.reduce(zeros(some_classes.len(), depth + 1), add));
        let (dweight, dbias) = both.into_iter().partition(|([_, at], _)| *at < depth);
        Ok(Self { results: [loss, dx, dweight, dbias] })
    }

    /// Judges the loss or a gradient, for `which` of 0 to 3. It lies in `memory`, in any float type.
    pub fn judge(&self, which: usize, result: &View, memory: &Memory) -> Result<Finding> {
        let (reader, dtype, mut errors) = (memory.reader(result)?, result.dtype, Errors::default());
        for &(at, Bounded { exact, allowed }) in &self.results[which] {
            let (got, allowed) =
                (reader.get(&at[..result.shape().len()]), allowed + dtype.epsilon() * exact.abs() + dtype.smallest());
            errors.note(dtype, Element { index: [0, 0, at[0], at[1]], got, exact: Some(exact), allowed });
        }
        let (name, rank) = (["loss", "dx", "dweight", "dbias"][which], result.shape().len());
        Ok(errors.finding(self.results[which].len(), result.elements(), |index| {
            format!("{name} at {:?}", &index[2..2 + rank])
        }))
    }
}
