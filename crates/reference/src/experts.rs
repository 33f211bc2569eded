//! A mixture of experts and its gradients in f64, and its accuracy rule.
//!
//! Each value carries its noise: the sum of the squares of the largest errors that the roundings before it may add. The
//! roundings are those of the unfused operations, and each GEMM loses what an f32 accumulator does. A result may be off
//! by its own rounding, plus [`SPREAD`] times the root of its noise.

use ndarray::{Array2, ArrayView2, Axis, Zip, concatenate, s};
use rayon::prelude::*;
use undivided_core::experts::{Arrangement, Problem, Tensors};
use undivided_core::{DType, Result, View};
use undivided_expr::{Leaf, Program, exact};

use crate::finding::{Element, Errors};
use crate::matmul::spread;
use crate::sampling::Random;
use crate::{Coverage, Finding, Memory, Reader};

/// It covers the worst case of nine errors. Of more, it is over five standard deviations.
const SPREAD: f64 = 3.0;
/// What f32 may lose in a gate's formula, in its epsilon.
const FORMULA_ULPS: f64 = 16.0;
/// A sample has at least this many tokens.
const FEWEST: usize = 4;

#[derive(Clone)]
struct Noisy {
    value: Array2<f64>,
    /// `None` for an input.
    noise: Option<Array2<f64>>,
}

impl Noisy {
    fn exact(shape: (usize, usize), at: impl Fn(usize, usize) -> f64) -> Self {
        Self { value: Array2::from_shape_fn(shape, |(row, column)| at(row, column)), noise: None }
    }

    fn noise(&self) -> Array2<f64> {
        self.noise.clone().unwrap_or_else(|| Array2::zeros(self.value.dim()))
    }

    fn map(&self, change: impl Fn(ArrayView2<f64>) -> Array2<f64>) -> Self {
        Self { value: change(self.value.view()), noise: self.noise.as_ref().map(|noise| change(noise.view())) }
    }

    fn transposed(&self) -> Self {
        self.map(|matrix| matrix.t().to_owned())
    }

    /// After so many roundings.
    fn rounded(self, dtype: DType, times: f64) -> Self {
        let noise = self.noise() + self.value.mapv(|value| times * rounding(dtype, value).powi(2));
        Self { noise: Some(noise), ..self }
    }

    fn dot(&self, other: &Self) -> Self {
        let (left, right, depth) = (self.value.pow2(), other.value.pow2(), self.value.ncols() as f64);
        let value = self.value.dot(&other.value);
        let lost = f64::from(f32::EPSILON) * (4.0 + depth.sqrt() + depth / 8.0);
        let mut noise = (left.dot(&right) + value.pow2()) * lost.powi(2);
        self.noise.iter().for_each(|own| noise += &own.dot(&right));
        other.noise.iter().for_each(|others| noise += &left.dot(others));
        Self { value, noise: Some(noise) }
    }

    /// Element by element. `other` may be one column.
    fn times(&self, other: &Self) -> Self {
        let noise = self.noise() * other.value.pow2() + self.value.pow2() * other.noise();
        Self { value: &self.value * &other.value, noise: Some(noise) }
    }

    /// `other` may be one row.
    fn plus(self, other: Option<&Self>) -> Self {
        other.map_or(self.clone(), |other| Self {
            noise: Some(self.noise() + other.noise()),
            value: self.value + &other.value,
        })
    }

    /// A program of two inputs. It is evaluated around them too, which covers the jumps of a clamp's derivative.
    fn apply(program: Program, [gate, up]: &[Self; 2]) -> Self {
        let mut evaluator = exact::Evaluator::new(program, &[]);
        let (mut value, mut noise) = (gate.value.clone(), gate.noise());
        Zip::from(&mut value).and(&mut noise).and(&up.value).and(&up.noise()).for_each(
            |value, noise, &up, up_noise| {
                let (gate, steps) = (*value, [noise.sqrt(), up_noise.sqrt()]);
                let mut at = |[gate, up]: [f64; 2]| {
                    evaluator.evaluate(|leaf| if leaf == Leaf::Input(0) { gate } else { up }).value
                };
                *value = at([gate, up]);
                let corners = [[-1.0, -1.0], [-1.0, 1.0], [1.0, -1.0], [1.0, 1.0]];
                let change =
                    corners.map(|[left, right]| (at([gate + left * steps[0], up + right * steps[1]]) - *value).abs());
                let lost =
                    FORMULA_ULPS * f64::from(f32::EPSILON) * (value.abs() + (1.0 + gate.abs()) * (1.0 + up.abs()));
                *noise = (change.into_iter().fold(0.0, f64::max) + lost).powi(2);
            },
        );
        Self { value, noise: Some(noise) }
    }
}

fn rounding(dtype: DType, value: f64) -> f64 {
    dtype.epsilon() / 2.0 * value.abs() + if dtype == DType::F16 { dtype.smallest() } else { f32::MIN_POSITIVE.into() }
}

/// One expert's part of the results.
struct Share {
    /// For each of its rows: the token's place among the chosen ones, and the choice.
    pairs: Vec<[usize; 2]>,
    out: Noisy,
    gradients: Tensors<Option<Noisy>>,
}

struct Inputs<'a> {
    problem: &'a Problem,
    tensors: Tensors<Option<Reader<'a>>>,
    grad: Option<Reader<'a>>,
    tokens: &'a [usize],
}

impl Inputs<'_> {
    fn share(&self, expert: usize, pairs: Vec<[usize; 2]>) -> Share {
        let (Problem { gate, arrangement, x: View { dtype, .. }, .. }, tensors) = (*self.problem, &self.tensors);
        let (hidden_size, width, columns) =
            (self.problem.x.shape()[1], self.problem.width(), self.problem.intermediate());
        let given = |reader: Option<Reader<'_>>, shape, index: &dyn Fn(usize, usize) -> [usize; 3], axes: usize| {
            reader.map(|reader| Noisy::exact(shape, |row, column| reader.get(&index(row, column)[..axes])))
        };
        let token = |row: usize| self.tokens[pairs[row][0]];
        let of_tokens = |reader| given(reader, (pairs.len(), hidden_size), &|row, column| [token(row), column, 0], 2);
        let weight =
            |reader, shape| given(reader, shape, &|row, column| [expert, row, column], 3).expect("it is an input");
        let bias = |reader, columns| given(reader, (1, columns), &|_, column| [expert, column, 0], 2);
        let routing = given(tensors.expert_weights, (pairs.len(), 1), &|row, _| [token(row), pairs[row][1], 0], 2);
        let (x, routing) = of_tokens(tensors.x).zip(routing).expect("they are inputs");
        let (first, second) =
            (weight(tensors.gate_up_weight, (width, hidden_size)), weight(tensors.down_weight, (hidden_size, columns)));
        let (first_bias, second_bias) = (bias(tensors.gate_up_bias, width), bias(tensors.down_bias, hidden_size));

        let wide = first.dot(&x.transposed()).transposed().plus(first_bias.as_ref()).rounded(dtype, 1.0);
        let inputs = [0, 1].map(|input| match arrangement {
            Arrangement::Halves => wide.map(|it| it.slice(s![.., input * columns..(input + 1) * columns]).to_owned()),
            Arrangement::Interleaved => wide.map(|it| it.slice(s![.., input..;2]).to_owned()),
            Arrangement::Ungated => wide.clone(),
        });
        let hidden = Noisy::apply(gate.value, &inputs).rounded(dtype, 2.0);
        let unweighted = second.dot(&hidden.transposed()).transposed().plus(second_bias.as_ref());
        let out = unweighted.rounded(dtype, 2.0).times(&routing);
        let Some(grad) = of_tokens(self.grad) else { return Share { pairs, out, gradients: Tensors::default() } };

        let ones = |rows, columns| Noisy::exact((rows, columns), |_, _| 1.0);
        let of_hidden = grad.dot(&second).rounded(dtype, 1.0);
        let of_inputs = gate.derivatives.map(|it| Noisy::apply(it, &inputs).times(&of_hidden).times(&routing));
        let arranged = |[gate, up]: [Array2<f64>; 2]| match arrangement {
            Arrangement::Halves => concatenate![Axis(1), gate, up],
            Arrangement::Interleaved => {
                Array2::from_shape_fn((pairs.len(), width), |(row, at)| [&gate, &up][at % 2][(row, at / 2)])
            }
            Arrangement::Ungated => gate,
        };
        let (value, noise) = (of_inputs.each_ref().map(|it| it.value.clone()), of_inputs.each_ref().map(Noisy::noise));
        let of_wide = Noisy { value: arranged(value), noise: Some(arranged(noise)) }.rounded(dtype, 1.0);
        let through_bias = second_bias.map(|bias| grad.dot(&bias.transposed()));
        let gradients = Tensors {
            x: Some(of_wide.dot(&first).rounded(dtype, 1.0)),
            gate_up_weight: Some(of_wide.transposed().dot(&x)),
            down_weight: Some(grad.transposed().dot(&hidden.times(&routing).rounded(dtype, 1.0))),
            expert_weights: Some(of_hidden.times(&hidden).dot(&ones(columns, 1)).plus(through_bias.as_ref())),
            gate_up_bias: Some(ones(1, pairs.len()).dot(&of_wide)),
            down_bias: Some(routing.rounded(dtype, 1.0).transposed().dot(&grad)),
        };
        Share { pairs, out, gradients }
    }
}

/// The right values of a mixture of experts, and the errors allowed. It judges any number of results.
pub struct ExpectedExperts {
    /// Those that were worked out.
    tokens: Vec<usize>,
    /// For each expert.
    shares: Vec<Share>,
}

impl ExpectedExperts {
    /// With `grad`, that of the output, it also has the gradients, and its coverage is whole.
    pub fn new(problem: &Problem, grad: Option<&View>, memory: &Memory, coverage: Coverage) -> Result<Self> {
        let (all, top_k) = (problem.tokens(), problem.expert_ids.shape()[1]);
        let tokens = match coverage {
            Coverage::Sampled { seed, budget } if grad.is_none() && all > 0 => {
                let work = top_k.max(1) * problem.x.shape()[1] * (problem.width() + problem.intermediate());
                spread(&mut Random::new(seed), FEWEST.max((budget / work as u64) as usize), all)
            }
            _ => (0..all).collect(),
        };
        let (ids, mut pairs) = (memory.reader(&problem.expert_ids)?, vec![Vec::new(); problem.experts()]);
        for (place, choice) in (0..tokens.len()).flat_map(|place| (0..top_k).map(move |choice| (place, choice))) {
            let id = ids.get(&[tokens[place], choice]);
            pairs.get_mut(id as usize).filter(|_| id >= 0.0).into_iter().for_each(|own| own.push([place, choice]));
        }
        let reader = |view: Option<&View>| view.map(|view| memory.reader(view)).transpose();
        let readers =
            problem.inputs().into_array().iter().map(|view| reader(view.as_ref())).collect::<Result<Vec<_>>>()?;
        let tensors = std::array::from_fn(|at| readers[at]).into();
        let inputs = Inputs { problem, tensors, grad: reader(grad)?, tokens: &tokens };
        let used = pairs.into_par_iter().enumerate().filter(|(_, pairs)| grad.is_some() || !pairs.is_empty());
        let shares = used.map(|(expert, pairs)| inputs.share(expert, pairs)).collect();
        Ok(Self { tokens, shares })
    }

    pub fn judge_output(&self, out: &View, memory: &Memory) -> Result<Finding> {
        self.judge_tokens("out", out, memory, |share| &share.out)
    }

    /// `which` indexes [`Tensors::NAMES`].
    pub fn judge_gradient(&self, which: usize, result: &View, memory: &Memory) -> Result<Finding> {
        fn of(share: &Share, which: usize) -> &Noisy {
            share.gradients.each_ref()[which].as_ref().expect("the reference was given a gradient")
        }
        let (name, reader) = (Tensors::<()>::NAMES[which], memory.reader(result)?);
        let name = &format!("the gradient of {name}");
        if matches!(Tensors::<()>::NAMES[which], "x" | "expert_weights") {
            return self.judge_tokens(name, result, memory, |share| of(share, which));
        }
        let mut errors = Errors::default();
        for (expert, share) in self.shares.iter().enumerate() {
            note(&mut errors, of(share, which), result.dtype, &reader, |row, column| match result.shape().len() {
                2 => [expert, column, 0, 0],
                _ => [expert, row, column, 0],
            });
        }
        let rows = result.elements();
        Ok(errors.finding(rows, rows, |index| format!("{name} at {:?}", &index[..result.shape().len()])))
    }

    /// For a result with a row for each token. A `part` that is narrower has the one element of its choice.
    fn judge_tokens(
        &self,
        name: &str,
        result: &View,
        memory: &Memory,
        part: impl Fn(&Share) -> &Noisy,
    ) -> Result<Finding> {
        let shape = (self.tokens.len(), result.shape()[1]);
        let (mut value, mut noise) = (Array2::zeros(shape), Array2::zeros(shape));
        for share in &self.shares {
            let (terms, noises) = (&part(share).value, part(share).noise());
            for (row, &[place, choice]) in share.pairs.iter().enumerate() {
                let first = if terms.ncols() == shape.1 { 0 } else { choice };
                for (column, &term) in terms.row(row).iter().enumerate() {
                    value[(place, first + column)] += term;
                    noise[(place, first + column)] += noises[(row, column)] + rounding(DType::F32, 4.0 * term).powi(2);
                }
            }
        }
        let (sums, mut errors) = (Noisy { value, noise: Some(noise) }, Errors::default());
        note(&mut errors, &sums, result.dtype, &memory.reader(result)?, |place, column| {
            [self.tokens[place], column, 0, 0]
        });
        let describe = |[token, column, ..]: [usize; 4]| format!("{name} at token {token}, column {column}");
        Ok(errors.finding(self.tokens.len(), result.shape()[0], describe))
    }
}

fn note(
    errors: &mut Errors,
    expected: &Noisy,
    dtype: DType,
    result: &Reader,
    index: impl Fn(usize, usize) -> [usize; 4],
) {
    let noise = expected.noise();
    for ((row, column), &exact) in expected.value.indexed_iter() {
        let (index, allowed) = (index(row, column), rounding(dtype, exact) + SPREAD * noise[(row, column)].sqrt());
        let allowed = if allowed.is_finite() { allowed } else { 0.0 };
        errors.note(dtype, Element { index, got: result.get(&index), exact: Some(exact), allowed });
    }
}
