//! The gradients of the tensors that a score function captures, from a block of rows.

use std::collections::{BTreeMap, HashMap};

use ndarray::Array1;
use undivided_core::attention::Sequence;
use undivided_core::attention::score_mod::LoadGradient;
use undivided_expr::Outputs;

use crate::block::{Gradients, Softmax};
use crate::inputs::{Inputs, Query};
use crate::rule::Row;

/// For each element of one tensor.
struct Sums {
    exact: Array1<f64>,
    plain: Array1<f64>,
    /// Of its terms' sides.
    squares: Array1<f64>,
}

pub struct CapturedSums<'a> {
    inputs: &'a Inputs<'a>,
    sequence: &'a Sequence,
    loads: &'a [LoadGradient],
    /// By tensor.
    sums: BTreeMap<usize, Sums>,
}

impl<'a> CapturedSums<'a> {
    pub fn new(inputs: &'a Inputs<'a>, sequence: &'a Sequence, loads: &'a [LoadGradient]) -> Self {
        let tensors: Vec<_> = inputs.problem.functions.iter().flat_map(|functions| functions.tensors()).collect();
        let zeros = |load: &LoadGradient| {
            let [exact, plain, squares] = [(); 3].map(|()| Array1::zeros(tensors[load.tensor].elements()));
            (load.tensor, Sums { exact, plain, squares })
        };
        Self { inputs, sequence, loads, sums: loads.iter().map(zeros).collect() }
    }

    /// Adds row `at` of the block. `keys` are the columns of the gradients.
    pub fn add_row(
        &mut self,
        (at, row): (usize, Query),
        keys: &[usize],
        softmax: &Softmax<f64>,
        (exact, plain): (&Gradients<f64>, &Gradients<f32>),
        delta_squares: f64,
    ) {
        for load in self.loads {
            let sums = self.sums.get_mut(&load.tensor).expect("each load's tensor has sums");
            let (mut evaluate, mut weights) = (self.inputs.evaluator(load.program, self.sequence, row), HashMap::new());
            for (column, &key) in keys.iter().enumerate() {
                let place = [at, key - softmax.span.start];
                if softmax.probabilities[place] == 0.0 {
                    continue;
                }
                let Outputs { value: factor, derivative: offset } = evaluate(key, softmax.qk[place]);
                let (element, weight) = (offset as usize, softmax.probabilities[place] * factor);
                sums.exact[element] += exact.dscores[[at, column]] * factor;
                sums.plain[element] += f64::from(plain.dscores[[at, column]]) * factor;
                sums.squares[element] += (weight * exact.dprobabilities[[at, column]]).powi(2);
                *weights.entry(element).or_insert(0.0) += weight.abs();
            }
            // The delta's error is the same in all of a row's terms.
            weights.into_iter().for_each(|(element, weight)| sums.squares[element] += weight * weight * delta_squares);
        }
    }

    pub fn rows(self, rounding: f64) -> impl Iterator<Item = (usize, Row)> {
        self.sums.into_iter().map(move |(tensor, Sums { exact, plain, squares })| {
            (tensor, Row::new(exact, plain, rounding, squares.fold(0.0, |most, &it| it.max(most))))
        })
    }
}
