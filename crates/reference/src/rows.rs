//! Runs a job's rows in f64 and as plain attention, and notes for each row of each result how large a rounding is
//! there.

use std::collections::HashMap;
use std::sync::Mutex;

use ndarray::{Array1, Array2, ArrayView1, s};
use rayon::prelude::*;
use undivided_core::attention::score_mod::LoadGradient;

use crate::block::{Head, Softmax};
use crate::captured::CapturedSums;
use crate::eight_bit::{self, CentredKeys};
use crate::inputs::{Inputs, Query};
use crate::rule::{self, Row};
use crate::sampling::{BLOCK_ROWS, Job, Purpose};
use crate::{Output, Reader, rounded, tail};

/// The rows of each [`Output`], by their first three indices.
#[derive(Default)]
pub struct RowsByOutput(pub HashMap<Output, HashMap<[usize; 3], Row>>);

impl RowsByOutput {
    fn add(&mut self, output: Output, index: [usize; 3], row: Row) {
        self.0.entry(output).or_default().entry(index).and_modify(|sum| sum.add(&row)).or_insert(row);
    }

    pub fn merged(mut self, other: Self) -> Self {
        for (output, rows) in other.0 {
            rows.into_iter().for_each(|(index, row)| self.add(output, index, row));
        }
        self
    }
}

/// What the backward pass starts from.
pub struct Grads<'a> {
    pub grad: Reader<'a>,
    pub grad_lse: Option<Reader<'a>>,
    pub dbias: bool,
    pub loads: &'a [LoadGradient],
}

fn mean_squares(rows: &Array2<f64>) -> Vec<f64> {
    rows.outer_iter().map(|row| row.dot(&row) / row.len() as f64).collect()
}

fn widened(row: ArrayView1<f32>) -> Array1<f64> {
    row.mapv(f64::from)
}

/// What the forward pass tells of a row's roundings.
struct Scale {
    /// The relative size of one rounding of a probability.
    rounding: f64,
    /// The part of it that comes from f32 scores.
    score_rounding: f64,
    /// The sum of the squares of the output's terms.
    squares: f64,
}

struct Worker<'a> {
    inputs: &'a Inputs<'a>,
    job: &'a Job<'a>,
    exact: Head<'a, f64>,
    plain: Head<'a, f32>,
    key_squares: Vec<f64>,
    value_squares: Vec<f64>,
    /// Where the pass may run in 8 bits.
    centred: Option<CentredKeys>,
}

pub fn run(inputs: &Inputs, job: &Job, grads: Option<&Grads>) -> RowsByOutput {
    let exact = Head::load(inputs, job.sequence, job.kv_head);
    let (key_squares, value_squares) = (mean_squares(&exact.k), mean_squares(&exact.v));
    let plain = Head::load(inputs, job.sequence, job.kv_head);
    let centred = (inputs.problem.allows_8_bits && grads.is_none()).then(|| CentredKeys::new(&exact.k));
    let worker = Worker { inputs, job, exact, plain, key_squares, value_squares, centred };
    let all = Mutex::new(RowsByOutput::default());
    job.rows.par_chunks(BLOCK_ROWS).for_each(|rows| {
        let (exact, plain) = (worker.exact.forward(rows), worker.plain.forward(rows));
        let found = match grads {
            None => worker.forward(rows, &exact, &plain),
            Some(grads) => worker.backward(rows, &exact, &plain, grads),
        };
        let mut all = all.lock().expect("no block panics");
        found.into_iter().for_each(|(output, index, row)| all.add(output, index, row));
    });
    all.into_inner().expect("no block panics")
}

type Found = Vec<(Output, [usize; 3], Row)>;

impl Worker<'_> {
    fn scales(&self, exact: &Softmax<f64>) -> Vec<Scale> {
        let problem = self.inputs.problem;
        let largest_key = self.key_squares[exact.span.clone()].iter().copied().fold(0.0, f64::max);
        let scale = |(at, query): (usize, f64)| {
            let qk_bound = problem.scale.abs() * problem.sizes.dim as f64 * (query * largest_key).sqrt();
            let score_rounding = rule::score_rounding(exact.shifts[at], qk_bound);
            let terms = exact.after_dropout.row(at).into_iter().zip(&self.value_squares[exact.span.clone()]);
            let squares = terms.map(|(probability, value)| probability * probability * value).sum();
            let of_sums = rule::sum_rounding(exact.span.len());
            Scale { rounding: rule::rounding(problem.dtype) + score_rounding + of_sums, score_rounding, squares }
        };
        mean_squares(&exact.q).into_iter().enumerate().map(scale).collect()
    }

    fn forward(&self, rows: &[Query], exact: &Softmax<f64>, plain: &Softmax<f32>) -> Found {
        let dtype = self.inputs.problem.dtype;
        let after_dropout = exact.after_dropout.mapv(|probability| rounded(dtype, probability));
        let best = after_dropout.dot(&self.exact.v.slice(s![exact.span.clone(), ..]));
        let (scales, mut found) = (self.scales(exact), Found::new());
        let score_roundings: Vec<f64> = scales.iter().map(|scale| scale.score_rounding).collect();
        // A fast tanh, and rotated queries that round the other way, move scores by more than f32's rounding.
        let has_fast_tanh = self.inputs.problem.score_mod().program.ops().any(|op| op == undivided_expr::Op::Tanh);
        let has_exact_scores = !has_fast_tanh && !self.inputs.is_rotated();
        let worst = (dtype != undivided_core::DType::F32 && has_exact_scores)
            .then(|| tail::worst_errors(dtype, &self.exact, exact, &score_roundings));
        for (at, Scale { rounding, score_rounding, squares }) in scales.into_iter().enumerate() {
            let index = rows[at].index(self.job.sequence);
            let deviation =
                self.centred.as_ref().map(|keys| keys.deviation(exact.q.row(at), self.inputs.problem.scale));
            let of_8_bits = deviation.map_or(0.0, |deviation| eight_bit::DEVIATIONS * deviation);
            let rounding = rounding + of_8_bits;
            let mut out = Row::new(exact.out.row(at).to_owned(), widened(plain.out.row(at)), rounding, squares);
            let keys = exact.after_dropout.row(at).iter().filter(|&&probability| probability > 0.0).count();
            out.best = rule::has_steady_error(dtype, keys, score_rounding).then(|| best.row(at).to_owned());
            out.worst = worst.as_ref().filter(|_| out.best.is_some()).map(|worst| worst.row(at).to_owned());
            if let Some(deviation) = deviation {
                // For the RMS rule, a result that is one standard deviation off.
                (out.best, out.worst) = (out.best.map(|_| &out.exact + deviation * squares.sqrt()), None);
            }
            found.push((Output::Out, index, out));

            // An absolute error of the LSE is a relative one of the sum, which a path may take of rounded
            // probabilities.
            let probabilities = exact.probabilities.row(at);
            let of_sum = (rule::rounding(dtype) + of_8_bits) * probabilities.dot(&probabilities).sqrt();
            let sums = [exact.shifts[at] + exact.log_sums[at], plain.shifts[at] + plain.log_sums[at]];
            let [exact, plain] = sums.map(|sum| Array1::from_elem(1, sum));
            let spread = of_sum + score_rounding + rule::rounding(undivided_core::DType::F32);
            found.push((Output::Lse, index, Row { spread, ..Row::new(exact, plain, 0.0, 0.0) }));
        }
        found
    }

    fn backward(&self, rows: &[Query], softmax: &Softmax<f64>, plain: &Softmax<f32>, grads: &Grads) -> Found {
        let (problem, sequence, purpose) = (self.inputs.problem, self.job.sequence, &self.job.purpose);
        let keys: Vec<usize> = match purpose {
            Purpose::Keys(keys) => keys.iter().copied().filter(|key| softmax.span.contains(key)).collect(),
            _ => softmax.span.clone().collect(),
        };
        let upstream = (&grads.grad, grads.grad_lse.as_ref());
        let exact = self.exact.backward(rows, softmax, &keys, upstream);
        let (plain_sinks, plain) = (&plain.sink_probabilities, self.plain.backward(rows, plain, &keys, upstream));
        let mut captured = CapturedSums::new(self.inputs, sequence, grads.loads);

        let (query_squares, grad_squares) = (mean_squares(&softmax.q), mean_squares(&exact.grad));
        let (mut dk_squares, mut dv_squares) = (vec![0.0; keys.len()], vec![0.0; keys.len()]);
        let scales = self.scales(softmax);
        let mean_keys = (!matches!(purpose, Purpose::Keys(_)))
            .then(|| softmax.probabilities.dot(&self.exact.k.slice(s![softmax.span.clone(), ..])));
        let mut found = Found::new();
        for (at, &Scale { rounding, squares, .. }) in scales.iter().enumerate() {
            // A score's gradient is a difference, whose error is that of its two sides.
            let terms = exact.grad.row(at).into_iter().zip(softmax.out.row(at));
            let delta_squares = terms.map(|(grad, out)| grad * grad * (out * out + squares)).sum::<f64>();
            let delta_squares = delta_squares + exact.deltas[at].powi(2);
            let (mut dq_squares, mut largest) = (0.0, 0f64);
            for (column, &key) in keys.iter().enumerate() {
                let place = [at, key - softmax.span.start];
                let sides = exact.dprobabilities[[at, column]].powi(2) + delta_squares;
                let dscore = softmax.probabilities[place].powi(2) * sides;
                largest = largest.max(dscore);
                dq_squares += dscore * problem.scale.powi(2) * self.key_squares[key];
                dk_squares[column] += dscore * problem.scale.powi(2) * query_squares[at];
                dv_squares[column] += softmax.after_dropout[place].powi(2) * grad_squares[at];
            }
            let Some(mean_keys) = &mean_keys else { continue };
            // The delta's error is the same in every term, so it multiplies the mean of the keys, however many they
            // are.
            let largest_mean = mean_keys.row(at).fold(0.0, |largest, mean| mean.abs().max(largest));
            dq_squares += delta_squares * (problem.scale * largest_mean).powi(2);
            let index @ [batch, token, head] = rows[at].index(sequence);
            let dq = Row::new(exact.dq.row(at).to_owned(), plain.dq.row(at).to_owned(), rounding, dq_squares);
            found.push((Output::Dq, index, dq));

            if problem.sinks.is_some() {
                let probability = softmax.sink_probabilities[at];
                let shares = [-probability * exact.deltas[at], -plain_sinks[at] * plain.deltas[at]];
                let [exact, plain] = shares.map(|share| Array1::from_elem(1, share));
                let squares = probability.powi(2) * delta_squares;
                found.push((Output::Dsinks, [0, 0, head], Row::new(exact, plain, rounding, squares)));
            }
            captured.add_row((at, rows[at]), &keys, softmax, (&exact, &plain), delta_squares);
            if let Some(bias) = problem.bias.filter(|_| grads.dbias && !keys.is_empty()) {
                let within = |axis: usize, index: usize| index % bias.shape()[axis];
                let [mut exact_row, mut plain_row] = [(); 2].map(|()| Array1::zeros(bias.shape()[3]));
                for (column, key) in keys.iter().enumerate() {
                    exact_row[within(3, sequence.key_start + key)] += exact.dscores[[at, column]];
                    plain_row[within(3, sequence.key_start + key)] += f64::from(plain.dscores[[at, column]]);
                }
                // In a sum over keys, the delta's error is the same in every term.
                let squares = largest + if exact_row.len() == 1 { delta_squares } else { 0.0 };
                let index = [within(0, batch), within(1, head), within(2, token)];
                found.push((Output::Dbias, index, Row::new(exact_row, plain_row, rounding, squares)));
            }
        }
        let rounding = scales.iter().map(|scale| scale.rounding).fold(0.0, f64::max);
        found.extend(captured.rows(rounding).map(|(tensor, row)| (Output::Dcaptured(tensor), [0; 3], row)));
        if !matches!(purpose, Purpose::Queries) {
            for (at, key) in keys.iter().enumerate() {
                let index = [sequence.batch, sequence.key_start + key, self.job.kv_head];
                let dk = Row::new(exact.dk.row(at).to_owned(), plain.dk.row(at).to_owned(), rounding, dk_squares[at]);
                let dv = Row::new(exact.dv.row(at).to_owned(), widened(plain.dv.row(at)), rounding, dv_squares[at]);
                found.extend([(Output::Dk, index, dk), (Output::Dv, index, dv)]);
            }
        }
        found
    }
}
