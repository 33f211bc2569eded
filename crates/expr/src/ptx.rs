//! The PTX evaluator. It emits a program's instructions for one element at a time into the kernel that is being built.
//!
//! An [`Emitter`] numbers values: an operation on registers that it has seen before is not emitted again. So over a
//! thread's fragment, whatever depends on the row alone is computed once for each row, and likewise for columns.

use std::collections::HashMap;
use std::f32::consts::LOG2_E;

use undivided_ptx::{F32, Half, I32, I64, Pointer, Pred};

use crate::captures::Element;
use crate::{Leaf, NORMAL_TAIL, Op, Outputs, Program, Step, Type};

#[derive(Clone, Copy, Debug)]
pub enum Value {
    Float(F32),
    /// `base + offset`. A fragment's columns share a base, and small offsets are carried through sums and added after a
    /// conversion to float. That saves an I2F for each element, which has a quarter of an FADD's throughput at best.
    Int {
        base: I32,
        offset: i32,
    },
    Long(I64),
    Bool(Pred),
}

impl Value {
    pub fn float(self) -> F32 {
        let Self::Float(value) = self else { panic!("expected a float, got {self:?}") };
        value
    }

    pub fn int(self) -> I32 {
        let Self::Int { base, offset } = self else { panic!("expected a 32-bit integer, got {self:?}") };
        base + offset
    }

    /// Of either width.
    pub fn long(self) -> I64 {
        if let Self::Long(value) = self { value } else { self.int().widen() }
    }

    pub fn boolean(self) -> Pred {
        let Self::Bool(value) = self else { panic!("expected a boolean, got {self:?}") };
        value
    }

    /// Equal for values in the same registers.
    pub fn name(self) -> String {
        format!("{self:?}")
    }
}

impl From<I64> for Value {
    fn from(value: I64) -> Self {
        Self::Long(value)
    }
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
        let Outputs { value, derivative } = self.emit_any(leaf_value);
        Outputs { value: value.float(), derivative: derivative.float() }
    }

    /// The same for outputs of any type.
    pub fn emit_any(&mut self, leaf_value: impl Fn(Leaf) -> Value) -> Outputs<Value> {
        let (program, mut results) = (self.program, Vec::<Value>::new());
        for (step, result) in program.steps.iter().zip(&program.types) {
            results.push(match *step {
                Step::Float(bits) => F32::from(f64::from_bits(bits) as f32).into(),
                Step::Int(value) if *result == Type::Long => I64::from(value).into(),
                Step::Int(value) if *result == Type::Bool => Value::Bool((value != 0).into()),
                Step::Int(value) => I32::from(value as i32).into(),
                Step::Scalar(index) => self.scalars[index].into(),
                Step::Leaf(leaf) => leaf_value(leaf),
                Step::Op { op, operands, .. } => self.with_offsets(op, operands.map(|step| results[step])),
            });
        }
        let derivative = program.derivative.map_or(F32::from(1.0).into(), |step| results[step]);
        Outputs { value: results[program.value], derivative }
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
        let key = format!("{op:?} {operands:?}");
        *self.emitted.entry(key).or_insert_with(|| instruction(op, operands, self.precise_tanh))
    }
}

fn instruction(op: Op, operands: [Value; 3], precise_tanh: bool) -> Value {
    use Value::{Bool, Float, Long};
    // The instructions that integers of both widths have.
    macro_rules! on_integers {
        ($a:expr, $b:expr, $others:expr) => {
            match op {
                Op::IntAdd => ($a + $b).into(),
                Op::IntSub => ($a - $b).into(),
                Op::IntMul => ($a * $b).into(),
                Op::IntDiv => $a.div_floor($b).into(),
                Op::IntMin => $a.min($b).into(),
                Op::IntMax => $a.max($b).into(),
                Op::IntAbs => $a.abs().into(),
                Op::UnsignedMin => $a.min_unsigned($b).into(),
                Op::IntAnd => ($a & $b).into(),
                Op::IntOr => ($a | $b).into(),
                Op::IntXor => ($a ^ $b).into(),
                Op::Shl => $a.shift_left(operands[1].int()).into(),
                Op::Shr => $a.shift_right(operands[1].int()).into(),
                Op::IntLt => Bool($a.lt($b)),
                Op::IntEq => Bool($a.eq($b)),
                Op::ToFloat => Float($a.to_float()),
                _ => $others,
            }
        };
    }
    match (op, operands) {
        (Op::Load { element, .. }, [address, offset, _]) => load(element, Pointer::at(address.long()), offset),
        (Op::Select, [Bool(test), Float(yes), Float(no)]) => Float(test.select(yes, no)),
        (Op::Select, [Bool(test), Long(yes), Long(no)]) => Long(test.select(yes, no)),
        (Op::Select, [test, yes, no]) => test.boolean().select(yes.int(), no.int()).into(),
        (Op::And, [a, b, _]) => Bool(a.boolean() & b.boolean()),
        (Op::Or, [a, b, _]) => Bool(a.boolean() | b.boolean()),
        (Op::Not, [a, ..]) => Bool(!a.boolean()),
        (Op::MulHi, [a, b, _]) => a.int().mul_hi(b.int()).into(),
        (_, [Float(a), b, c]) => on_floats(op, [a, b.float(), c.float()], precise_tanh),
        (_, [Long(a), b, _]) => on_integers!(a, b.long(), a.halves()[0].into()),
        (_, [a, b, _]) => on_integers!(a.int(), b.int(), a.long().into()),
    }
}

fn on_floats(op: Op, [a, b, c]: [F32; 3], precise_tanh: bool) -> Value {
    // A step of Newton's method. It gives NaN where the guess is 0 or infinite, and right as it is.
    let refined = |guess: F32, residual: F32, slope: F32| {
        let better = residual.mul_add(slope, guess);
        better.eq(better).select(better, guess)
    };
    Value::Float(match op {
        Op::Add => a + b,
        Op::Sub => a - b,
        Op::Mul => a * b,
        Op::Div => a / b,
        Op::ExactDiv => {
            let quotient = a / b;
            refined(quotient, (-quotient).mul_add(b, a), F32::from(1.0) / b)
        }
        Op::MulAdd => a.mul_add(b, c),
        Op::Neg => -a,
        Op::Abs => a.abs(),
        Op::Exp2 => a.exp2(),
        Op::Log2 => a.log2(),
        Op::Tanh if precise_tanh => a.precise_tanh(),
        Op::Tanh => a.tanh(),
        Op::Logistic => (a.exp2() + 1.0).recip(),
        Op::NormalCdf => normal_cdf(a),
        Op::Sqrt => {
            let root = a.sqrt();
            refined(root, (-root).mul_add(root, a), root.recip() * 0.5)
        }
        Op::Floor => a.floor(),
        Op::Round => a.round(),
        Op::ToF32 | Op::Detach => a,
        Op::ToLong => return a.to_integer().into(),
        Op::Lt => return Value::Bool(a.lt(b)),
        Op::Le => return Value::Bool(a.le(b)),
        Op::Eq => return Value::Bool(a.eq(b)),
        _ => unreachable!("{op:?} takes no floats"),
    })
}

fn load(element: Element, tensor: Pointer, offset: Value) -> Value {
    let at = |bytes: usize| match offset {
        Value::Long(offset) => tensor + offset * bytes as i64,
        _ => tensor.index(offset.int(), bytes),
    };
    match element {
        Element::F16 => Half::F16.unpack(at(2).load_bits(2))[0].into(),
        Element::Bf16 => Half::Bf16.unpack(at(2).load_bits(2))[0].into(),
        Element::F32 => at(4).load::<F32>().into(),
        Element::Bool => Value::Bool(at(1).load_bits(1).ne(0)),
        Element::U8 => at(1).load_bits(1).into(),
        Element::I32 => at(4).load::<I32>().into(),
        Element::I64 => at(8).load::<I64>().into(),
    }
}

fn normal_cdf(x: F32) -> F32 {
    let (t, bell) = (x.abs().mul_add(NORMAL_TAIL.rate, 1.0).recip(), (x * x * (-LOG2_E / 2.0)).exp2());
    let [first, rest @ ..] = NORMAL_TAIL.polynomial;
    let tail = rest.into_iter().fold(F32::from(first), |sum, term| sum.mul_add(t, term)) * t * bell;
    x.lt(0.0).select(tail, -tail + 1.0)
}
