//! The f64 evaluator, for the reference.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::captures::{Captures, Number};
use crate::{Leaf, Op, Outputs, Program, Step, Type};

pub struct Evaluator {
    program: Program,
    /// One for each step: the bits of an f64, an integer, or a boolean as 0 or 1.
    results: Vec<i64>,
}

fn bits(value: f64) -> i64 {
    value.to_bits().cast_signed()
}

fn float(bits: i64) -> f64 {
    f64::from_bits(bits.cast_unsigned())
}

impl Evaluator {
    pub fn new(program: Program, parameters: &[f64]) -> Self {
        let initial = |step: &Step| match *step {
            Step::Float(bits) => bits.cast_signed(),
            Step::Int(value) => value,
            Step::Scalar(index) => bits(program.scalars(parameters).nth(index).expect("the program lists its scalars")),
            Step::Leaf(_) | Step::Op { .. } => bits(f64::NAN),
        };
        Self { program, results: program.steps.iter().map(initial).collect() }
    }

    /// For a program that has [words](Leaf::Word).
    pub fn capturing(mut self, captures: &impl Captures) -> Self {
        for (step, result) in self.program.steps.iter().zip(&mut self.results) {
            if let Step::Leaf(Leaf::Word(word, width)) = *step {
                *result = cut(word.evaluate(captures), width);
            }
        }
        self
    }

    /// For a program that loads nothing. Integers and booleans come and go as floats.
    #[inline]
    pub fn evaluate(&mut self, leaf_value: impl Fn(Leaf) -> f64) -> Outputs<f64> {
        self.evaluate_loading(leaf_value, |tensor, _| panic!("expected a program without loads, got one of {tensor}"))
    }

    /// `load` gets a captured tensor's index, and an offset in elements.
    #[inline]
    pub fn evaluate_loading(
        &mut self,
        leaf_value: impl Fn(Leaf) -> f64,
        load: impl Fn(usize, i64) -> Number,
    ) -> Outputs<f64> {
        let Self { program, results } = self;
        for (index, (step, &result)) in program.steps.iter().zip(&program.types).enumerate() {
            results[index] = match *step {
                Step::Leaf(Leaf::Word(..)) => continue,
                Step::Leaf(leaf) if result == Type::Float => bits(leaf_value(leaf)),
                Step::Leaf(leaf) => leaf_value(leaf) as i64,
                Step::Op { op: Op::Load { tensor, .. }, operands, .. } => {
                    match load(tensor.into(), results[operands[1]]) {
                        Number::Float(value) => bits(value),
                        Number::Integer(value) if result == Type::Bool => (value != 0).into(),
                        Number::Integer(value) => value,
                    }
                }
                Step::Op { op, operands, .. } => cut(apply(op, operands.map(|step| results[step])), result),
                _ => continue,
            };
        }
        let output = |step: usize| match program.types[step] {
            Type::Float => float(results[step]),
            _ => results[step] as f64,
        };
        Outputs { value: output(program.value), derivative: program.derivative.map_or(1.0, output) }
    }
}

fn cut(value: i64, result: Type) -> i64 {
    if result == Type::Int { (value as i32).into() } else { value }
}

#[inline]
fn apply(op: Op, operands @ [first, second, third]: [i64; 3]) -> i64 {
    let [a, b, c] = operands.map(float);
    bits(match op {
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div | Op::ExactDiv => a / b,
        Op::MulAdd => a * b + c,
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Exp2 => a.exp2(),
        Op::Log2 => a.log2(),
        Op::Tanh => a.tanh(),
        Op::Logistic => 1.0 / (1.0 + a.exp2()),
        Op::NormalCdf => libm::erfc(-a * FRAC_1_SQRT_2) / 2.0,
        Op::Sqrt => a.sqrt(),
        Op::Floor => a.floor(),
        Op::Round => a.round_ties_even(),
        Op::ToF32 => (a as f32).into(),
        Op::Detach => a,
        Op::ToFloat => first as f64,
        Op::Distance => (first - second).abs() as f64,
        Op::Lt => return (a < b).into(),
        Op::Le => return (a <= b).into(),
        Op::Eq => return (a == b).into(),
        Op::ToLong => return a as i64,
        Op::And => return first & second,
        Op::Or => return first | second,
        Op::Not => return 1 - first,
        Op::Select => return if first != 0 { second } else { third },
        _ => return op.on_integers(first, second),
    })
}
