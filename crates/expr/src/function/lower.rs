//! From a [`Graph`] and its [`Facts`] to [`Expr`]s.

use super::facts::{Fact, Facts, Kind, TensorFact, common_kind};
use super::{Function, Graph, Node, math};
use crate::captures::Word;
use crate::expr::Node as ExprNode;
use crate::{Expr, Leaf, Op, Type};

pub struct Lowered {
    /// A float.
    pub score: Option<Expr>,
    /// A boolean.
    pub mask: Option<Expr>,
    /// Each once.
    pub float_loads: Vec<FloatLoad>,
}

/// An element that a function reads, and so may have a gradient.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FloatLoad {
    pub tensor: usize,
    pub value: Expr,
    /// Its offset in a contiguous copy of the tensor, in 32 bits.
    pub dense_offset: Expr,
}

/// A lowered node.
#[derive(Clone, Copy)]
struct Operand<'a> {
    node: &'a Node,
    fact: Fact,
    expr: Expr,
}

impl Lowered {
    /// `score` and `query` are the functions' arguments. Captured number `i`, if it is a float, is
    /// [`Expr::parameter`]`(first_parameter + i)`.
    pub fn new(graph: &Graph, Facts(facts): &Facts, score: Expr, query: Expr, first_parameter: usize) -> Self {
        let (mut lowered, mut float_loads) = (Vec::<Operand>::new(), Vec::new());
        for ((node, &fact), is_strict) in graph.nodes.iter().zip(facts).zip(strict_nodes(graph)) {
            let operands: Vec<_> = node.operands().iter().map(|&at| lowered[at]).collect();
            let width = if fact.is_narrow { Type::Int } else { Type::Long };
            let expr = match *node {
                Node::Score => score,
                Node::Input(index) => Expr::input(index),
                Node::Sequence => Leaf::Sequence.into(),
                Node::Head => Leaf::Head.into(),
                Node::Query => query,
                Node::Key => Leaf::Key.into(),
                Node::DraftQuery => Leaf::Query.into(),
                Node::DraftKey => Expr::from(Leaf::Key) - Leaf::Diagonal,
                Node::Number(index) if fact.kind == Kind::Float => {
                    fact.literal.map_or(Expr::parameter(first_parameter + index), |bits| f64::from_bits(bits).into())
                }
                Node::Number(index) => Leaf::Word(Word::Number(index as u8), width).into(),
                Node::Integer(value) => resized(Expr::long(value), width),
                Node::Float(bits) => f64::from_bits(bits).into(),
                Node::Boolean(value) => Expr::boolean(value),
                Node::Load(tensor, _) => {
                    let load = load(tensor, fact.tensor.expect("a load has a tensor"), &operands);
                    float_loads.extend((fact.kind == Kind::Float && !float_loads.contains(&load)).then_some(load));
                    load.value
                }
                Node::Apply(function, _) => {
                    let float = |operand: &Operand| operand.float(first_parameter, is_strict);
                    apply(function, fact, &operands, is_strict, float)
                }
            };
            let is_rounded = is_strict && fact.kind == Kind::Float;
            lowered.push(Operand { node, fact, expr: if is_rounded { Expr::op(Op::ToF32, &[expr]) } else { expr } });
        }
        let score = graph.score_mod.map(|node| lowered[node].float(first_parameter, false));
        Self { score, mask: graph.mask_mod.map(|node| lowered[node].expr), float_loads }
    }
}

/// The nodes that are computed in f32 just as they are written: those that lead to a comparison or a rounding, where the
/// last bit can decide, as in T5's buckets. What depends on the score has no exact bits to keep.
fn strict_nodes(graph: &Graph) -> Vec<bool> {
    use Function as F;
    let mut reads_score: Vec<bool> = Vec::new();
    for node in &graph.nodes {
        let is_argument = matches!(node, Node::Score | Node::Input(_));
        reads_score.push(is_argument || node.operands().iter().any(|&operand| reads_score[operand]));
    }
    let mut strict = vec![false; graph.nodes.len()];
    for (index, node) in graph.nodes.iter().enumerate().rev().filter(|(index, _)| !reads_score[*index]) {
        let Node::Apply(function, operands) = node else { continue };
        strict[index] |= matches!(function, F::Lt | F::Le | F::Eq | F::Floor | F::Round | F::FloorDiv | F::Remainder)
            || matches!(function, F::ToBool | F::ToU8 | F::ToI8 | F::ToI16 | F::ToI32 | F::ToI64);
        let is_strict = strict[index];
        operands.iter().for_each(|&operand| strict[operand] |= is_strict);
    }
    strict
}

impl Operand<'_> {
    fn float(&self, first_parameter: usize, is_strict: bool) -> Expr {
        let float = match (self.node, self.fact.kind) {
            (_, Kind::Float) => return self.expr,
            (_, Kind::Bool) => self.expr.select(1.0, 0.0),
            // As parameters and constants, these fold into other factors.
            (Node::Number(index), _) => Expr::parameter(first_parameter + index),
            (Node::Integer(value), _) => (*value as f64).into(),
            _ => match self.expr.node() {
                ExprNode::Op(Op::IntAbs, operands, Type::Int) => operands[0].to_float().abs(),
                _ => self.expr.to_float(),
            },
        };
        if is_strict { Expr::op(Op::ToF32, &[float]) } else { float }
    }

    /// In the width that it has.
    fn integer(&self) -> Expr {
        if self.fact.kind == Kind::Bool { self.expr.select(1, 0) } else { self.expr }
    }
}

fn resized(integer: Expr, width: Type) -> Expr {
    match (integer.node(), width) {
        _ if integer.result() == width => integer,
        (ExprNode::Int(value), _) => Expr::long((*value).into()),
        (ExprNode::Long(value), _) => (*value as i32).into(),
        (ExprNode::Op(Op::Widen, operands, _), _) => operands[0],
        (_, Type::Long) => Expr::op(Op::Widen, &[integer]),
        _ => Expr::op(Op::Narrow, &[integer]),
    }
}

fn load(
    tensor: usize,
    TensorFact { element, is_small, has_unit_stride }: TensorFact,
    indices: &[Operand],
) -> FloatLoad {
    let width = if is_small { Type::Int } else { Type::Long };
    let clamped = |(index, axis): (&Operand, u8)| {
        let own = if is_small { index.expr.result() } else { Type::Long };
        let (value, last) = (resized(index.expr, own), Leaf::Word(Word::LastIndex(tensor as u8, axis), own).into());
        let [zero, one] = [0, 1].map(|constant| resized(constant.into(), own));
        let wrapped = if index.fact.is_natural { value } else { value.lt(zero).select(value + (last + one), value) };
        // Beyond a sequence's end, kernels compute indices that no analysis covers.
        resized(Expr::op(Op::UnsignedMin, &[wrapped, last]), width)
    };
    let indices: Vec<_> = indices.iter().zip(0..).map(clamped).collect();
    let offset = |stride: fn(u8, u8) -> Word, has_unit_stride: bool| {
        let term = |(&index, axis): (&Expr, u8)| match has_unit_stride && usize::from(axis) + 1 == indices.len() {
            true => index,
            false => index * Leaf::Word(stride(tensor as u8, axis), width),
        };
        indices.iter().zip(0..).map(term).reduce(|sum, term| sum + term).unwrap_or(0.into())
    };
    let address = Leaf::Word(Word::Address(tensor as u8), Type::Long).into();
    let value = Expr::op(Op::Load { tensor: tensor as u8, element }, &[address, offset(Word::Stride, has_unit_stride)]);
    FloatLoad { tensor, value, dense_offset: resized(offset(Word::DenseStride, true), Type::Int) }
}

fn apply(function: Function, fact: Fact, all: &[Operand], is_strict: bool, float: impl Fn(&Operand) -> Expr) -> Expr {
    use Function as F;
    let (first, a, b) = (all[0].expr, all[all.len().saturating_sub(2)], all[all.len() - 1]);
    match (function, common_kind(&[a.fact.kind, b.fact.kind])) {
        (F::ToBool, Kind::Bool) => first,
        (F::ToBool, Kind::Float) => !first.equals(0.0),
        (F::ToBool, _) => !first.equals(resized(0.into(), first.result())),
        (F::Where, Kind::Float) => first.select(float(&a), float(&b)),
        (F::Where, Kind::Bool) => (first & a.expr) | (!first & b.expr),
        (F::ToU8 | F::ToI8 | F::ToI16 | F::ToI32 | F::ToI64, Kind::Float) => {
            wrapped(Expr::op(Op::ToLong, &[first]), fact)
        }
        (_, common) if common == Kind::Float || fact.kind == Kind::Float => {
            math::on_floats(function, float(&a), float(&b), is_strict)
        }
        (_, Kind::Bool) if fact.kind == Kind::Bool => on_booleans(function, a.expr, b.expr),
        _ => {
            // A comparison needs only its operands' width.
            let is_narrow = [a, b].iter().all(|it| it.integer().result() == Type::Int) && fact.is_narrow;
            let result = on_integers(function, first, [a, b], if is_narrow { Type::Int } else { Type::Long });
            if fact.kind == Kind::Bool { result } else { wrapped(result, fact) }
        }
    }
}

fn on_booleans(function: Function, a: Expr, b: Expr) -> Expr {
    use Function as F;
    match function {
        F::Not => !a,
        F::Mul | F::And | F::Minimum | F::ClampMax => a & b,
        F::Add | F::Or | F::Maximum | F::ClampMin => a | b,
        F::Lt => !a & b,
        F::Le => !a | b,
        F::Eq => (a & b) | !(a | b),
        F::Xor => (a | b) & !(a & b),
        _ => a,
    }
}

/// `first` is the condition of a `where`.
fn on_integers(function: Function, first: Expr, operands: [Operand; 2], width: Type) -> Expr {
    use Function as F;
    let [a, b] = operands.map(|operand| resized(operand.integer(), width));
    let (constant, op) = (|value: i32| resized(value.into(), width), |op, a, b| Expr::op(op, &[a, b]));
    let count = || match operands[1].integer() {
        count if count.result() == Type::Int => count,
        count => resized(op(Op::UnsignedMin, count, Expr::long(64)), Type::Int),
    };
    match function {
        F::Neg => constant(0) - a,
        F::Abs => Expr::op(Op::IntAbs, &[a]),
        F::Not => op(Op::IntXor, a, constant(-1)),
        F::Relu => op(Op::IntMax, a, constant(0)),
        F::Add => a + b,
        F::Sub => a - b,
        F::Mul => a * b,
        F::FloorDiv => quotient(a, b, operands),
        F::Remainder => a - quotient(a, b, operands) * b,
        F::Pow => math::integer_power(a, b),
        F::Minimum | F::ClampMax => op(Op::IntMin, a, b),
        F::Maximum | F::ClampMin => op(Op::IntMax, a, b),
        F::Lt => a.lt(b),
        F::Le => a.le(b),
        F::Eq => a.equals(b),
        F::And => op(Op::IntAnd, a, b),
        F::Or => op(Op::IntOr, a, b),
        F::Xor => op(Op::IntXor, a, b),
        F::Shl => op(Op::Shl, a, count()),
        F::Shr => op(Op::Shr, a, count()),
        F::Where => first.select(a, b),
        _ => a,
    }
}

/// A division takes about 25 instructions. By a captured number it is a multiplication, whose factor the host finds.
fn quotient(a: Expr, b: Expr, [dividend, divisor]: [Operand; 2]) -> Expr {
    let is_simple = a.result() == Type::Int && dividend.fact.is_narrow && divisor.fact.is_positive;
    let (&Node::Number(index), true) = (divisor.node, is_simple) else { return Expr::op(Op::IntDiv, &[a, b]) };
    let [multiplier, shift] =
        [Word::Multiplier, Word::Shift].map(|word| Leaf::Word(word(index as u8), Type::Int).into());
    let divided = |natural: Expr| Expr::op(Op::Shr, &[Expr::op(Op::MulHi, &[natural + natural, multiplier]), shift]);
    if dividend.fact.is_natural {
        return divided(a);
    }
    // For a negative a, the floor of a / b is !(!a / b).
    let sign = Expr::op(Op::Shr, &[a, 31.into()]);
    Expr::op(Op::IntXor, &[divided(Expr::op(Op::IntXor, &[a, sign])), sign])
}

/// An integer result in the range of its type, and in 32 bits if that has no more.
fn wrapped(integer: Expr, fact: Fact) -> Expr {
    let low = resized(integer, Type::Int);
    let extended = |unused: i32| Expr::op(Op::Shr, &[Expr::op(Op::Shl, &[low, unused.into()]), unused.into()]);
    match fact.kind {
        Kind::I64 if !fact.is_narrow => integer,
        Kind::U8 if fact.wraps => Expr::op(Op::IntAnd, &[low, 255.into()]),
        Kind::I8 if fact.wraps => extended(24),
        Kind::I16 if fact.wraps => extended(16),
        _ => low,
    }
}
