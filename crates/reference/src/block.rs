//! The formulas of attention, for a block of rows that share their keys.
//!
//! They run in f64, which is the truth, and in f32 with the roundings of plain attention, which is the yardstick.

use std::ops::Range;

use ndarray::{Array2, Axis, LinalgScalar, s};

use crate::inputs::{Inputs, Query};
use crate::{Kv, Reader, rounded};
use undivided_core::DType;
use undivided_core::attention::Sequence;

/// The accumulators' type.
pub trait Real: LinalgScalar + Into<f64> + Send + Sync {
    fn of(value: f64) -> Self;
    /// `value` as it passes from one step to the next, in a problem of `dtype`.
    fn stored(dtype: DType, value: f64) -> Self;
}

impl Real for f64 {
    fn of(value: f64) -> Self {
        value
    }

    fn stored(_: DType, value: f64) -> Self {
        value
    }
}

impl Real for f32 {
    fn of(value: f64) -> Self {
        value as f32
    }

    fn stored(dtype: DType, value: f64) -> Self {
        // A score that overflows f16 stays whole: a yardstick of NaN would measure nothing.
        let narrow = rounded(dtype, value);
        (if narrow.is_finite() { narrow } else { value }) as f32
    }
}

fn gather<T: Real>(rows: impl ExactSizeIterator<Item: IntoIterator<Item = f64>>, width: usize) -> Array2<T> {
    let shape = (rows.len(), width);
    let mut values = Vec::with_capacity(shape.0 * width);
    rows.for_each(|row| values.extend(row.into_iter().map(T::of)));
    Array2::from_shape_vec(shape, values).expect("each row is `width` long")
}

/// The keys and values of one sequence and KV head.
pub struct Head<'a, T> {
    inputs: &'a Inputs<'a>,
    sequence: &'a Sequence,
    pub k: Array2<T>,
    pub v: Array2<T>,
}

/// The forward pass of some rows. The columns of its matrices are the keys of `span`.
pub struct Softmax<T> {
    pub span: Range<usize>,
    pub q: Array2<T>,
    pub qk: Array2<T>,
    /// Of each score, with respect to `scale·q·k`.
    derivatives: Array2<f64>,
    pub probabilities: Array2<T>,
    /// The probabilities after dropout.
    pub after_dropout: Array2<T>,
    pub out: Array2<T>,
    /// Each row's largest score, or 0 if it has none.
    pub shifts: Vec<f64>,
    pub log_sums: Vec<f64>,
    pub sink_probabilities: Vec<f64>,
}

/// The backward pass of some rows, through some keys, which are the columns of its matrices.
pub struct Gradients<T> {
    pub grad: Array2<T>,
    /// For each row, `grad·out` less the gradient of its LSE.
    pub deltas: Vec<f64>,
    pub dprobabilities: Array2<T>,
    pub dscores: Array2<T>,
    pub dq: Array2<f64>,
    pub dk: Array2<f64>,
    pub dv: Array2<T>,
}

impl<'a, T: Real> Head<'a, T> {
    pub fn load(inputs: &'a Inputs<'a>, sequence: &'a Sequence, kv_head: usize) -> Self {
        let rows = |which| (0..sequence.keys).map(move |key| inputs.key(which, sequence, key, kv_head));
        let sizes = &inputs.problem.sizes;
        let (k, v) = (gather(rows(Kv::Key), sizes.dim), gather(rows(Kv::Value), sizes.value_dim));
        Self { inputs, sequence, k, v }
    }

    pub fn forward(&self, rows: &[Query]) -> Softmax<T> {
        let (inputs, sequence, problem) = (self.inputs, self.sequence, self.inputs.problem);
        let stored = |value: f64| T::stored(problem.dtype, value);
        let seen = rows.iter().map(|row| sequence.keys_seen_by(row.query, problem.window));
        let span = seen.reduce(|all, one| all.start.min(one.start)..all.end.max(one.end)).unwrap_or(0..0);

        let q = gather::<T>(rows.iter().map(|&row| inputs.query(sequence, row)), problem.sizes.dim);
        let qk = q.dot(&self.k.slice(s![span.clone(), ..]).t());
        let (mut probabilities, mut after_dropout) = (Array2::zeros(qk.dim()), Array2::zeros(qk.dim()));
        let mut derivatives = Array2::zeros(qk.dim());
        let (mut shifts, mut log_sums, mut sink_probabilities) = (Vec::new(), Vec::new(), Vec::new());
        for (at, &row) in rows.iter().enumerate() {
            let (mut scorer, sink) = (inputs.scorer(sequence, row), inputs.sink(row.head));
            let score = |((key, &qk), derivative): ((usize, &T), &mut f64)| {
                let outputs = scorer(key, qk.into());
                *derivative = outputs.derivative;
                stored(outputs.value).into()
            };
            let mut terms: Vec<f64> = span.clone().zip(qk.row(at)).zip(derivatives.row_mut(at)).map(score).collect();
            let largest = terms.iter().copied().fold(sink, f64::max);
            let shift = if largest == f64::NEG_INFINITY { 0.0 } else { largest };
            terms.iter_mut().for_each(|term| *term = (*term - shift).exp());
            let sum = terms.iter().sum::<f64>() + (sink - shift).exp();
            let share = if sum == 0.0 { 0.0 } else { 1.0 / sum };
            for (column, term) in terms.iter().enumerate() {
                probabilities[[at, column]] = T::of(term * share);
                after_dropout[[at, column]] = stored(term * share * inputs.gain(sequence, row, span.start + column));
            }
            shifts.push(shift);
            log_sums.push(sum.ln());
            sink_probabilities.push((sink - shift).exp() * share);
        }
        let out = after_dropout.dot(&self.v.slice(s![span.clone(), ..])).mapv(|sum| stored(sum.into()));
        Softmax { span, q, qk, derivatives, probabilities, after_dropout, out, shifts, log_sums, sink_probabilities }
    }

    /// `keys` lie within the span. Like a fused kernel, it takes each row's delta from the stored output.
    pub fn backward(
        &self,
        rows: &[Query],
        softmax: &Softmax<T>,
        keys: &[usize],
        (grad, grad_lse): (&Reader, Option<&Reader>),
    ) -> Gradients<T> {
        let (inputs, sequence, problem) = (self.inputs, self.sequence, self.inputs.problem);
        let grad = gather::<T>(rows.iter().map(|row| grad.row(row.index(sequence))), problem.sizes.value_dim);
        let delta = |(at, row): (usize, &Query)| {
            let [batch, token, head] = row.index(sequence);
            grad.row(at).dot(&softmax.out.row(at)).into() - grad_lse.map_or(0.0, |lse| lse.get(&[batch, head, token]))
        };
        let deltas: Vec<f64> = rows.iter().enumerate().map(delta).collect();

        let mut dprobabilities = grad.dot(&self.v.select(Axis(0), keys).t());
        let [mut dscores, mut dqk, mut after_dropout] = [(); 3].map(|()| Array2::zeros(dprobabilities.dim()));
        for ((at, column), dprobability) in dprobabilities.indexed_iter_mut() {
            let place = [at, keys[column] - softmax.span.start];
            let probability: f64 = softmax.probabilities[place].into();
            if probability != 0.0 {
                *dprobability = *dprobability * T::of(inputs.gain(sequence, rows[at], keys[column]));
                let dscore = probability * ((*dprobability).into() - deltas[at]);
                dscores[[at, column]] = T::stored(problem.dtype, dscore);
                dqk[[at, column]] = T::stored(problem.dtype, dscore * softmax.derivatives[place]);
                after_dropout[[at, column]] = softmax.after_dropout[place];
            }
        }
        let scaled = |sums: Array2<T>| sums.mapv(|sum| problem.scale * sum.into());
        let dq = scaled(dqk.dot(&self.k.select(Axis(0), keys)));
        let (dk, dv) = (scaled(dqk.t().dot(&softmax.q)), after_dropout.t().dot(&grad));
        Gradients { grad, deltas, dprobabilities, dscores, dq, dk, dv }
    }
}
