//! Each token gathers its experts' rows and sums them in the order of its choices, so that no result needs atomics.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{F32, Float, Target, for_range, parameters};

use super::{load_run, store_run};
use crate::kernels::helpers::{self, TensorArguments, with_task};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The type of the routing weights, if there are any.
    pub weights: Option<Float>,
    /// Columns of a thread: a [`RUN`](super::RUN), or 1.
    pub run: usize,
    /// Choices whose rows a thread loads together.
    pub unroll: usize,
}

parameters! {
    /// See [`Combine`](undivided_core::experts::Combine).
    pub struct Arguments => Parameters {
        rows: Address,
        tokens: i32,
        top_k: i32,
        columns: i32,
        weights: TensorArguments,
        terms: Address,
        out: TensorArguments,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        let Self { element, run, unroll, .. } = *self;
        helpers::build::<Arguments>("experts_combine", target, |parameters @ &Parameters { top_k, columns, .. }, _| {
            with_task(1, [parameters.tokens, columns / run], |[token, own]| {
                let (column, sums) = (own * run, (0..run).map(|_| F32::variable(0.0)).collect::<Vec<_>>());
                let (terms, row_bytes) =
                    (parameters.terms.index(column, element.bytes()), columns.widen() * element.bytes() as i64);
                for_range(0, top_k, unroll, |first| {
                    let row_of = |further: usize| {
                        let (choice, pair) = (first + further, token * top_k + first + further);
                        (choice, parameters.rows.index(pair, 4).load_words_if(choice.lt(top_k), 4, -1)[0])
                    };
                    let rows: Vec<_> = (0..unroll).map(row_of).collect();
                    let loads = rows.into_iter().map(|(choice, row)| {
                        let place = || parameters.weights.at(&[token, choice]);
                        let weight =
                            self.weights.map(|float| float.decode(place().load_bits_if(row.ge(0), float.bytes())));
                        (weight, load_run(terms + row.widen() * row_bytes, element, run, row.ge(0)))
                    });
                    for (weight, terms) in loads.collect::<Vec<_>>() {
                        for (&sum, term) in sums.iter().zip(terms) {
                            sum.set(weight.map_or_else(|| sum + term, |weight| term.mul_add(weight, sum)));
                        }
                    }
                });
                store_run(parameters.out.at(&[token, column]), element, &sums);
            });
        })
    }
}
