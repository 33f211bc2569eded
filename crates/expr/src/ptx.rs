//! The PTX evaluator. It emits a program's instructions for one element at a time into the kernel that is being built.
//!
//! An [`Emitter`] numbers values: an operation on registers that it has seen before is not emitted again. So over a
//! thread's fragment, whatever depends on the row alone is computed once for each row, and likewise for columns.

use std::collections::HashMap;
use std::f32::consts::LOG2_E;

use undivided_ptx::{F32, I32, Pred};

use crate::{Leaf, NORMAL_TAIL, Op, Outputs, Program, Step};

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Float(F32),
    /// `base + offset`. A fragment's columns share a base, and small offsets are carried through sums and added after a
    /// conversion to float. That saves an I2F for each element, which has a quarter of an FADD's throughput at best.
    Int {
        base: I32,
        offset: i32,
    },
    Bool(Pred),
}

impl From<F32> for Value {
    fn from(value: F32) -> Self {
        Self::Float(value)
    }
}

impl From<I32> for Value {
    fn from(base: I32) -> Self {
        Self::Int { base, offset: 0 }
    }
}

/// Use one within straight-line code, while the leaves' registers keep their values.
#[derive(Clone)]
pub struct Emitter {
    program: Program,
    scalars: Vec<F32>,
    /// Whether tanh must be accurate to f32. Otherwise it is `tanh.approx`, which suits 16-bit results.
    precise_tanh: bool,
    /// By the operation and the names of its operands.
    emitted: HashMap<String, Value>,
}

/// The value of a program that has nothing but inputs, to f32's accuracy.
pub fn apply(program: Program, inputs: &[F32]) -> F32 {
    let input = |leaf| match leaf {
        Leaf::Input(index) => inputs[index].into(),
        _ => panic!("expected only inputs, got {leaf:?}"),
    };
    Emitter::new(program, &[], true).emit(input).value
}

impl Emitter {
    /// `scalars` hold [`Code::scalars`](crate::Code::scalars).
    pub fn new(program: Program, scalars: &[F32], precise_tanh: bool) -> Self {
        Self { program, scalars: scalars.to_vec(), precise_tanh, emitted: HashMap::new() }
    }

    /// The builder drops the instructions of an output that goes unused.
    pub fn emit(&mut self, leaf_value: impl Fn(Leaf) -> Value) -> Outputs<F32> {
        let (program, mut results) = (self.program, Vec::<Value>::new());
        for step in &program.steps {
            results.push(match *step {
                Step::Float(bits) => F32::from(f64::from_bits(bits) as f32).into(),
                Step::Int(value) => I32::from(value).into(),
                Step::Scalar(index) => self.scalars[index].into(),
                Step::Leaf(leaf) => leaf_value(leaf),
                Step::Op { op, operands, .. } => self.with_offsets(op, operands.map(|step| results[step])),
            });
        }
        let float = |step: usize| match results[step] {
            Value::Float(value) => value,
            other => unreachable!("expected a float output, got {other:?}"),
        };
        Outputs { value: float(program.value), derivative: program.derivative.map_or(1.0.into(), float) }
    }

    /// Keeps integers' offsets apart from their bases for as long as it can.
    fn with_offsets(&mut self, op: Op, operands: [Value; 3]) -> Value {
        let [Value::Int { base: left, offset: left_offset }, Value::Int { base: right, offset: right_offset }, _] =
            operands
        else {
            return self.once(op, operands);
        };
        match op {
            Op::IntAdd | Op::IntSub => {
                let Value::Int { base, .. } = self.once(op, [left, right, right].map(Value::from)) else {
                    unreachable!("a sum of integers is an integer")
                };
                Value::Int { base, offset: left_offset + if op == Op::IntAdd { right_offset } else { -right_offset } }
            }
            Op::ToFloat => {
                let (base, offset) = (self.once(op, [left.into(); 3]), F32::from(left_offset as f32).into());
                if left_offset == 0 { base } else { self.once(Op::Add, [base, offset, offset]) }
            }
            Op::Distance => {
                let difference = self.with_offsets(Op::IntSub, operands);
                let difference = self.with_offsets(Op::ToFloat, [difference; 3]);
                self.once(Op::Abs, [difference; 3])
            }
            _ => self.once(op, operands),
        }
    }

    fn once(&mut self, op: Op, operands: [Value; 3]) -> Value {
        let key = format!("{op:?} {:?}", &operands[..op.signature().0.len()]);
        *self.emitted.entry(key).or_insert_with(|| instruction(op, operands, self.precise_tanh))
    }
}

fn instruction(op: Op, operands: [Value; 3], precise_tanh: bool) -> Value {
    use Value::{Bool, Float, Int};
    let mistyped = || -> Value { unreachable!("{op:?}: expected {:?}, got {operands:?}", op.signature().0) };
    match operands {
        [Float(a), Float(b), Float(c)] => match op {
            Op::Add => Float(a + b),
            Op::Sub => Float(a - b),
            Op::Mul => Float(a * b),
            Op::Div => Float(a / b),
            Op::MulAdd => Float(a.mul_add(b, c)),
            Op::Neg => Float(-a),
            Op::Abs => Float(a.abs()),
            Op::Exp2 => Float(a.exp2()),
            Op::Log2 => Float(a.log2()),
            Op::Tanh => Float(if precise_tanh { a.precise_tanh() } else { a.tanh() }),
            Op::Logistic => Float((a.exp2() + 1.0).recip()),
            Op::NormalCdf => Float(normal_cdf(a)),
            Op::Lt => Bool(a.lt(b)),
            Op::Le => Bool(a.le(b)),
            Op::Eq => Bool(a.eq(b)),
            _ => mistyped(),
        },
        [Int { base: a, offset: a_offset }, Int { base: b, offset: b_offset }, _] => {
            let (a, b) = (a + a_offset, b + b_offset);
            match op {
                Op::IntAdd => (a + b).into(),
                Op::IntSub => (a - b).into(),
                Op::IntMul => (a * b).into(),
                Op::IntLt => Bool(a.lt(b)),
                Op::IntEq => Bool(a.eq(b)),
                Op::ToFloat => Float(a.to_float()),
                _ => mistyped(),
            }
        }
        [Bool(a), Bool(b), _] => match op {
            Op::And => Bool(a & b),
            Op::Or => Bool(a | b),
            Op::Not => Bool(!a),
            _ => mistyped(),
        },
        [Bool(condition), Float(yes), Float(no)] => Float(condition.select(yes, no)),
        _ => mistyped(),
    }
}

fn normal_cdf(x: F32) -> F32 {
    let (t, bell) = (x.abs().mul_add(NORMAL_TAIL.rate, 1.0).recip(), (x * x * (-LOG2_E / 2.0)).exp2());
    let [first, rest @ ..] = NORMAL_TAIL.polynomial;
    let tail = rest.into_iter().fold(F32::from(first), |sum, term| sum.mul_add(t, term)) * t * bell;
    x.lt(0.0).select(tail, -tail + 1.0)
}
