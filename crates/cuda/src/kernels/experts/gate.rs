//! An expert's gate on its pre-activations, where no GEMM's epilogue applies it, and its gradient.
//!
//! A warp takes a part of one pair's row. Backward it takes the whole row, whose dot product with the gate's value is
//! the gradient of the pair's routing weight.

use undivided_core::experts::{Arrangement, Gate};
use undivided_expr::ptx::apply;
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, I32, Pointer, Target, for_range, parameters, warp, when};

use super::{load_run, store_run};
use crate::kernels::helpers::{self, TensorArguments, with_task};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub gate: Gate,
    pub arrangement: Arrangement,
    /// Columns of a thread: a [`RUN`](super::RUN), or 1.
    pub run: usize,
    pub backward: Option<BackwardTypes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BackwardTypes {
    pub grad: Float,
    pub weights: Float,
}

parameters! {
    /// See [`GatePass`](undivided_core::experts::GatePass). What is not wanted is null.
    pub struct Arguments => Parameters {
        rows: Address,
        pairs: i32,
        /// The warps for each pair.
        shares: i32,
        /// Of `hidden`.
        columns: i32,
        pre_activations: Address,
        hidden: Address,
        grad: Address,
        top_k: i32,
        weights: TensorArguments,
        dweights: TensorArguments,
        through_bias: Address,
        gradient: Address,
        factors: Address,
    }
}

impl Parameters {
    /// Where a `row` starts in a matrix with so many `bytes` for each of the gate's columns.
    fn row(&self, matrix: Pointer, row: I32, bytes: usize) -> Pointer {
        matrix + row.widen() * self.columns.widen() * bytes as i64
    }
}

/// One row of a matrix of pre-activations, or of their gradient.
struct Wide<'a> {
    config: &'a Config,
    start: Pointer,
    columns: I32,
}

impl Wide<'_> {
    /// A thread's values of each input, from a `column` of the gate's result.
    fn load(&self, column: I32) -> Vec<Vec<F32>> {
        let Config { element, arrangement, run, .. } = *self.config;
        let load = |first: I32, count| load_run(self.start.index(first, element.bytes()), element, count, true.into());
        if arrangement != Arrangement::Interleaved {
            return (0..arrangement.inputs()).map(|input| load(column + self.columns * input, run)).collect();
        }
        let both = load(column * 2, 2 * run);
        [0, 1].map(|input| both.iter().copied().skip(input).step_by(2).collect()).into()
    }

    fn store(&self, column: I32, inputs: &[Vec<F32>]) {
        let element = self.config.element;
        let store = |first: I32, values: &[F32]| store_run(self.start.index(first, element.bytes()), element, values);
        if self.config.arrangement != Arrangement::Interleaved {
            return inputs.iter().enumerate().for_each(|(input, values)| store(column + self.columns * input, values));
        }
        store(column * 2, &inputs[0].iter().zip(&inputs[1]).flat_map(|(&gate, &up)| [gate, up]).collect::<Vec<_>>());
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        let name = if self.backward.is_some() { "experts_gate_backward" } else { "experts_gate" };
        helpers::build::<Arguments>(name, target, |parameters, _| {
            with_task(warp::LANES, [parameters.pairs, parameters.shares], |[pair, share]| {
                let row = warp::uniform(parameters.rows.index(pair, 4).load());
                let Some(BackwardTypes { grad: grad_type, weights: weight_type }) = self.backward else {
                    return when(row.ge(0), || self.for_each_run(parameters, row, share, |_, _, values| values));
                };
                let (place, dweight) = (<[I32; 2]>::from(pair.div_rem(parameters.top_k)), F32::variable(0.0));
                let weight = parameters.weights.at(&place).load_float(weight_type);
                when(row.ge(0), || dweight.set(self.differentiate(parameters, grad_type, row, weight)));
                let is_wanted = warp::lane().eq(0) & !parameters.dweights.address.is_null();
                when(is_wanted, || parameters.dweights.at(&place).store_float(weight_type, dweight));
            });
        })
    }

    fn wide(&self, parameters: &Parameters, matrix: Pointer, row: I32) -> Wide<'_> {
        let start = parameters.row(matrix, row, self.arrangement.inputs() * self.element.bytes());
        Wide { config: self, start, columns: parameters.columns }
    }

    /// Writes `result` of a run's first column, its inputs and the gate's values to `hidden`.
    fn for_each_run(
        &self,
        parameters: &Parameters,
        row: I32,
        share: I32,
        result: impl FnOnce(I32, Vec<Vec<F32>>, Vec<F32>) -> Vec<F32>,
    ) {
        let pre_activations = self.wide(parameters, parameters.pre_activations, row);
        let hidden = parameters.row(parameters.hidden, row, self.element.bytes());
        let (first, step) =
            ((share * warp::LANES + warp::lane()) * self.run, parameters.shares * (warp::LANES * self.run));
        for_range(first, parameters.columns, step, |column| {
            let inputs = pre_activations.load(column);
            let elements: Vec<Vec<_>> =
                (0..self.run).map(|at| inputs.iter().map(|input| input[at]).collect()).collect();
            let values = elements.iter().map(|inputs| apply(self.gate.value, inputs)).collect();
            store_run(hidden.index(column, self.element.bytes()), self.element, &result(column, elements, values));
        });
    }

    /// Returns the gradient of the row's `weight`.
    fn differentiate(&self, parameters: &Parameters, grad_type: Float, row: I32, weight: F32) -> F32 {
        let (element, sum) = (self.element, F32::variable(0.0));
        let gradient = self.wide(parameters, parameters.gradient, row);
        let grad = parameters.row(parameters.grad, row, grad_type.bytes());
        self.for_each_run(parameters, row, 0.into(), |column, elements, values| {
            let grads = load_run(grad.index(column, grad_type.bytes()), grad_type, self.run, true.into());
            grads.iter().zip(&values).for_each(|(grad, &value)| sum.set(grad.mul_add(value, sum)));
            let of_input = |&derivative| {
                grads.iter().zip(&elements).map(|(&grad, inputs)| grad * weight * apply(derivative, inputs)).collect()
            };
            let derivatives = &self.gate.derivatives[..self.arrangement.inputs()];
            gradient.store(column, &derivatives.iter().map(of_input).collect::<Vec<_>>());
            values.into_iter().map(|value| value * weight).collect()
        });
        when(warp::lane().eq(0) & !parameters.factors.is_null(), || {
            store_run(parameters.factors.index(row, 2 * element.bytes()), element, &[weight, 1.0.into()]);
        });
        let through_bias = parameters.through_bias.index(row, 4).load_bits_if(!parameters.through_bias.is_null(), 4);
        warp::sum(sum) + F32::from_bits(through_bias)
    }
}
