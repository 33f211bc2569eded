//! The f64 evaluator, for the reference. Integers are exact in an f64, and booleans are 0 and 1.

use std::f64::consts::FRAC_1_SQRT_2;

use crate::{Leaf, Op, Outputs, Program, Step};

pub struct Evaluator {
    program: Program,
    /// One for each step.
    results: Vec<f64>,
}

impl Evaluator {
    pub fn new(program: Program, parameters: &[f64]) -> Self {
        let initial = |step: &Step| match *step {
            Step::Float(bits) => f64::from_bits(bits),
            Step::Int(value) => value.into(),
            Step::Scalar(index) => program.scalars(parameters).nth(index).expect("the program lists its scalars"),
            Step::Leaf(_) | Step::Op { .. } => f64::NAN,
        };
        Self { program, results: program.steps.iter().map(initial).collect() }
    }

    #[inline]
    pub fn evaluate(&mut self, leaf_value: impl Fn(Leaf) -> f64) -> Outputs<f64> {
        let Self { program, results } = self;
        for (index, step) in program.steps.iter().enumerate() {
            match *step {
                Step::Leaf(leaf) => results[index] = leaf_value(leaf),
                Step::Op { op, operands, .. } => results[index] = apply(op, operands.map(|step| results[step])),
                _ => {}
            }
        }
        Outputs { value: results[program.value], derivative: program.derivative.map_or(1.0, |step| results[step]) }
    }
}

#[inline]
fn apply(op: Op, [a, b, c]: [f64; 3]) -> f64 {
    match op {
        Op::Add | Op::IntAdd => a + b,
        Op::Sub | Op::IntSub => a - b,
        Op::Mul | Op::IntMul | Op::And => a * b,
        Op::Div => a / b,
        Op::MulAdd => a * b + c,
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Exp2 => a.exp2(),
        Op::Log2 => a.log2(),
        Op::Tanh => a.tanh(),
        Op::Logistic => 1.0 / (1.0 + a.exp2()),
        Op::NormalCdf => libm::erfc(-a * FRAC_1_SQRT_2) / 2.0,
        Op::Lt | Op::IntLt => (a < b).into(),
        Op::Le => (a <= b).into(),
        Op::Eq | Op::IntEq => (a == b).into(),
        Op::ToFloat => a,
        Op::Distance => (a - b).abs(),
        Op::Or => a.max(b),
        Op::Not => 1.0 - a,
        Op::Select => [c, b][usize::from(a != 0.0)],
    }
}
