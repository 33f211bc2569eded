//! Building formulas. Operators simplify as they go, so a plainly written formula gets the instructions of a tuned one:
//!
//! - Constant and parameter factors are collected: `(x·a) / b` becomes `x · (a/b)`.
//! - A product followed by a sum or a difference becomes a fused multiply-add.
//! - Equal subexpressions are one node.

use std::f64::consts::{LN_2, LOG2_E};
use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use crate::intern::{Interned, Interner};
use crate::monomial::Monomial;
use crate::{Leaf, Op, Type};

/// A formula for one element. Building one from operands of the wrong [`Type`] panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Expr(Interned<Node>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Scalar(Monomial),
    Int(i32),
    Long(i64),
    Bool(bool),
    Leaf(Leaf),
    Op(Op, Vec<Expr>, Type),
}

impl Expr {
    fn new(node: Node) -> Self {
        static NODES: Interner<Node> = Interner::new();
        Self(NODES.intern(node))
    }

    pub(crate) fn op(op: Op, operands: &[Self]) -> Self {
        let got: Vec<_> = operands.iter().map(|it| it.result()).collect();
        let (expected, result) = op.signature(&got);
        assert!(got == expected, "{op:?}: expected operands {expected:?}, got {got:?}");
        Self::new(Node::Op(op, operands.to_vec(), result))
    }

    pub(crate) fn node(self) -> &'static Node {
        self.0.0
    }

    pub fn result(self) -> Type {
        match self.node() {
            Node::Scalar(_) => Type::Float,
            Node::Int(_) => Type::Int,
            Node::Long(_) => Type::Long,
            Node::Bool(_) => Type::Bool,
            Node::Leaf(leaf) => leaf.result(),
            Node::Op(.., result) => *result,
        }
    }

    /// See [`Leaf::Input`].
    pub fn input(index: usize) -> Self {
        Leaf::Input(index).into()
    }

    /// A float that each call supplies. Changing it needs no new kernel.
    pub fn parameter(index: usize) -> Self {
        Self::new(Node::Scalar(Monomial::parameter(index)))
    }

    pub(crate) fn as_scalar(self) -> Option<Monomial> {
        if let Node::Scalar(scalar) = self.node() { Some(*scalar) } else { None }
    }

    pub(crate) fn as_constant(self) -> Option<f64> {
        self.as_scalar()?.as_constant()
    }

    /// Its operands, if it is a binary `op`.
    pub(crate) fn as_binary(self, op: Op) -> Option<(Self, Self)> {
        match self.node() {
            Node::Op(own, operands, _) if *own == op => Some((operands[0], operands[1])),
            _ => None,
        }
    }

    fn is_int(self) -> bool {
        matches!(self.result(), Type::Int | Type::Long)
    }

    pub fn abs(self) -> Self {
        Self::op(Op::Abs, &[self])
    }

    pub fn exp(self) -> Self {
        Self::op(Op::Exp2, &[self * LOG2_E])
    }

    pub fn ln(self) -> Self {
        Self::op(Op::Log2, &[self]) * LN_2
    }

    pub fn tanh(self) -> Self {
        Self::op(Op::Tanh, &[self])
    }

    /// See [`Op::Logistic`].
    pub fn logistic(self) -> Self {
        Self::op(Op::Logistic, &[self])
    }

    pub fn sigmoid(self) -> Self {
        (self * -LOG2_E).logistic()
    }

    pub fn normal_cdf(self) -> Self {
        Self::op(Op::NormalCdf, &[self])
    }

    /// NaN in `self` stays NaN.
    pub fn at_most(self, limit: impl Into<Self>) -> Self {
        let limit = limit.into();
        limit.lt(self).select(limit, self)
    }

    /// NaN in `self` stays NaN.
    pub fn at_least(self, limit: impl Into<Self>) -> Self {
        let limit = limit.into();
        self.le(limit).select(limit, self)
    }

    pub fn to_float(self) -> Self {
        Self::op(Op::ToFloat, &[self])
    }

    /// See [`Op::Distance`].
    pub fn distance(self, other: impl Into<Self>) -> Self {
        Self::op(Op::Distance, &[self, other.into()])
    }

    pub fn lt(self, other: impl Into<Self>) -> Self {
        Self::op(if self.is_int() { Op::IntLt } else { Op::Lt }, &[self, other.into()])
    }

    pub fn le(self, other: impl Into<Self>) -> Self {
        if self.is_int() { !other.into().lt(self) } else { Self::op(Op::Le, &[self, other.into()]) }
    }

    pub fn equals(self, other: impl Into<Self>) -> Self {
        Self::op(if self.is_int() { Op::IntEq } else { Op::Eq }, &[self, other.into()])
    }

    /// `yes` where this condition holds, and `no` elsewhere.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::op(Op::Select, &[self, yes.into(), no.into()])
    }

    /// This formula with `argument` in place of input 0.
    pub fn at(self, argument: Self) -> Self {
        self.fold(|expr, operands| match expr.node() {
            Node::Leaf(Leaf::Input(0)) => argument,
            Node::Op(op, ..) => Self::op(*op, operands),
            _ => expr,
        })
    }

    /// Visits each node once, after its operands. `visit` gets what it returned for those.
    pub(crate) fn fold<T: Copy>(self, mut visit: impl FnMut(Self, &[T]) -> T) -> T {
        self.fold_new(&mut Default::default(), &mut visit)
    }

    /// Like [`Self::fold`], for the nodes that are not yet `visited`.
    pub(crate) fn fold_new<T: Copy>(
        self,
        visited: &mut std::collections::HashMap<Self, T>,
        visit: &mut impl FnMut(Self, &[T]) -> T,
    ) -> T {
        if let Some(&known) = visited.get(&self) {
            return known;
        }
        let operands = if let Node::Op(_, operands, _) = self.node() { &operands[..] } else { &[] };
        let operands: Vec<T> = operands.iter().map(|operand| operand.fold_new(visited, visit)).collect();
        let result = visit(self, &operands);
        visited.insert(self, result);
        result
    }
}

impl From<f64> for Expr {
    fn from(value: f64) -> Self {
        Self::new(Node::Scalar(Monomial::constant(value)))
    }
}

impl From<i32> for Expr {
    fn from(value: i32) -> Self {
        Self::new(Node::Int(value))
    }
}

impl Expr {
    pub(crate) fn long(value: i64) -> Self {
        Self::new(Node::Long(value))
    }

    pub(crate) fn boolean(value: bool) -> Self {
        Self::new(Node::Bool(value))
    }
}

impl From<Leaf> for Expr {
    fn from(leaf: Leaf) -> Self {
        Self::new(Node::Leaf(leaf))
    }
}

impl<R: Into<Self>> Add<R> for Expr {
    type Output = Self;

    fn add(self, other: R) -> Self {
        let other = other.into();
        match (self.as_binary(Op::Mul), other.as_binary(Op::Mul)) {
            (_, Some((left, right))) => Self::op(Op::MulAdd, &[left, right, self]),
            (Some((left, right)), _) => Self::op(Op::MulAdd, &[left, right, other]),
            _ => Self::op(if self.is_int() { Op::IntAdd } else { Op::Add }, &[self, other]),
        }
    }
}

impl<R: Into<Self>> Sub<R> for Expr {
    type Output = Self;

    fn sub(self, other: R) -> Self {
        let other = other.into();
        match other.as_binary(Op::Mul) {
            Some((left, right)) => Self::op(Op::MulAdd, &[left, -right, self]),
            None => Self::op(if self.is_int() { Op::IntSub } else { Op::Sub }, &[self, other]),
        }
    }
}

impl<R: Into<Self>> Mul<R> for Expr {
    type Output = Self;

    fn mul(self, other: R) -> Self {
        let other = other.into();
        // A scalar factor always ends up on the right.
        match (self.as_scalar(), other.as_scalar(), self.as_binary(Op::Mul)) {
            _ if self.is_int() || other.is_int() => Self::op(Op::IntMul, &[self, other]),
            (Some(left), Some(right), _) => Self::new(Node::Scalar(left.times(right))),
            (Some(_), None, _) => other * self,
            (_, Some(_), Some((value, factor))) if factor.as_scalar().is_some() => value * (factor * other),
            _ if other.as_constant() == Some(1.0) && self.result() == Type::Float => self,
            _ => Self::op(Op::Mul, &[self, other]),
        }
    }
}

impl<R: Into<Self>> Div<R> for Expr {
    type Output = Self;

    fn div(self, other: R) -> Self {
        let other = other.into();
        match other.as_scalar() {
            Some(divisor) => self.mul(Self::new(Node::Scalar(divisor.recip()))),
            None => Self::op(Op::Div, &[self, other]),
        }
    }
}

impl Neg for Expr {
    type Output = Self;

    fn neg(self) -> Self {
        self.as_constant().map_or_else(|| Self::op(Op::Neg, &[self]), |value| (-value).into())
    }
}

impl BitAnd for Expr {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self::op(Op::And, &[self, other])
    }
}

impl BitOr for Expr {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self::op(Op::Or, &[self, other])
    }
}

impl Not for Expr {
    type Output = Self;

    fn not(self) -> Self {
        Self::op(Op::Not, &[self])
    }
}
