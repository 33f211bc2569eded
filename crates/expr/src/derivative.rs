//! Forward-mode differentiation.

use std::f64::consts::{LN_2, LOG2_E};

use crate::expr::Node;
use crate::op::DENSITY_AT_ZERO;
use crate::{Expr, Op, Type};

/// `None` is a derivative that is zero everywhere, which costs no instruction.
type Tangent = Option<Expr>;

impl Expr {
    /// The derivative with respect to a variable `t`, where `input_tangent` is d(input 0)/dt. With 1, `t` is the input.
    ///
    /// At a select's boundary it is that of the branch taken.
    pub fn derivative(self, input_tangent: impl Into<Self>) -> Self {
        self.derivative_through(Self::input(0), input_tangent.into())
    }

    /// The same where `t` acts through any float subexpression, whose own derivative is `tangent`.
    pub fn derivative_through(self, through: Self, tangent: Self) -> Self {
        let tangent = self.fold(|expr, tangents: &[Tangent]| match expr.node() {
            _ if expr == through => Some(tangent),
            Node::Op(op, operands, Type::Float) if tangents.iter().any(Option::is_some) => {
                chain(*op, expr, operands, tangents)
            }
            _ => None,
        });
        tangent.unwrap_or(0.0.into())
    }
}

fn sum(first: Tangent, second: Tangent) -> Tangent {
    first.into_iter().chain(second).reduce(|first, second| first + second)
}

/// The tangent of `result`, which is `op` of `operands`.
fn chain(op: Op, result: Expr, operands: &[Expr], tangents: &[Tangent]) -> Tangent {
    let (x, dx, one) = (operands[0], tangents[0], Expr::from(1.0));
    let of_product = || sum(dx.map(|dx| dx * operands[1]), tangents[1].map(|dy| x * dy));
    match op {
        Op::Add => sum(dx, tangents[1]),
        Op::Sub => sum(dx, tangents[1].map(|dy| -dy)),
        Op::Mul => of_product(),
        Op::MulAdd => sum(of_product(), tangents[2]),
        Op::Div | Op::ExactDiv => Some(sum(dx, tangents[1].map(|dy| -result * dy))? / operands[1]),
        Op::Neg => Some(-dx?),
        Op::Abs => Some(x.lt(0.0).select(-dx?, x.le(0.0).select(0.0, dx?))),
        Op::Sqrt => Some(dx? * 0.5 / result),
        Op::ToF32 => dx,
        Op::Exp2 => Some(result * (dx? * LN_2)),
        Op::Log2 => Some(dx? * LOG2_E / x),
        Op::Tanh => Some((one - result * result) * dx?),
        Op::Logistic => Some((result - result * result) * (dx? * -LN_2)),
        Op::NormalCdf => Some((x * x * -0.5).exp() * (dx? * DENSITY_AT_ZERO)),
        // An infinite result has no derivative, so the other branch's serves, and the backward pass needs no select.
        Op::Select if says_is_infinite(x, operands[1]) || is_infinite(operands[1]) => tangents[2],
        Op::Select if is_infinite(operands[2]) => tangents[1],
        Op::Select if tangents[1] == tangents[2] => tangents[1],
        Op::Select => Some(x.select(tangents[1].unwrap_or(0.0.into()), tangents[2].unwrap_or(0.0.into()))),
        Op::Floor | Op::Round | Op::Detach => None,
        _ => unreachable!("{op:?} makes no float of floats"),
    }
}

/// Whether `condition` is `value == ±∞`.
fn says_is_infinite(condition: Expr, value: Expr) -> bool {
    let compared = condition.as_binary(Op::Eq);
    compared.is_some_and(|(left, right)| left == value && is_infinite(right))
}

fn is_infinite(value: Expr) -> bool {
    value.as_constant().is_some_and(f64::is_infinite)
}
