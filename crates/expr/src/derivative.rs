//! Forward-mode differentiation.

use std::f64::consts::{LN_2, LOG2_E};

use crate::expr::Node;
use crate::op::DENSITY_AT_ZERO;
use crate::{Expr, Op, Type};

/// `None` is a derivative that is zero everywhere, which costs no instruction.
type Tangent = Option<Expr>;

/// A tangent that a select has cut off wherever `is_live` fails. It stays 0 there whatever multiplies it later, even
/// a pole: so does the gradient that torch's backward pass sends through `sqrt(relu(x))`.
#[derive(Clone, Copy, PartialEq)]
struct Guarded {
    tangent: Expr,
    is_live: Option<Expr>,
}

impl Guarded {
    fn everywhere(tangent: Expr) -> Self {
        Self { tangent, is_live: None }
    }

    fn value(self) -> Expr {
        self.is_live.map_or(self.tangent, |is_live| is_live.select(self.tangent, 0.0))
    }

    /// Cut off where `condition` fails, too.
    fn only_if(self, condition: Expr) -> Self {
        Self { is_live: Some(self.is_live.map_or(condition, |is_live| is_live & condition)), ..self }
    }
}

impl Expr {
    /// The derivative with respect to a variable `t`, where `input_tangent` is d(input 0)/dt. With 1, `t` is the input.
    ///
    /// At a select's boundary it is that of the branch taken.
    pub fn derivative(self, input_tangent: impl Into<Self>) -> Self {
        self.derivative_through(Self::input(0), input_tangent.into())
    }

    /// The same where `t` acts through any float subexpression, whose own derivative is `tangent`.
    pub fn derivative_through(self, through: Self, tangent: Self) -> Self {
        let tangent = self.fold(|expr, tangents: &[Option<Guarded>]| match expr.node() {
            _ if expr == through => Some(Guarded::everywhere(tangent)),
            Node::Op(Op::Select, operands, Type::Float) => of_select(operands, tangents[1], tangents[2]),
            Node::Op(op, operands, Type::Float) => guarded_chain(*op, expr, operands, tangents),
            _ => None,
        });
        tangent.map_or(0.0.into(), Guarded::value)
    }
}

fn of_select(operands: &[Expr], yes: Option<Guarded>, no: Option<Guarded>) -> Option<Guarded> {
    let condition = operands[0];
    match (yes, no) {
        // An infinite result has no derivative, so the other branch's serves, and the backward pass needs no select.
        _ if says_is_infinite(condition, operands[1]) || is_infinite(operands[1]) => no,
        _ if is_infinite(operands[2]) || yes == no => yes,
        (Some(yes), Some(no)) => {
            let is_live = match (yes.is_live, no.is_live) {
                (Some(first), Some(second)) => Some((condition & first) | (!condition & second)),
                (first, second) => first.map(|first| first | !condition).or(second.map(|second| second | condition)),
            };
            let is_same = yes.tangent == no.tangent;
            Some(Guarded {
                tangent: if is_same { yes.tangent } else { condition.select(yes.tangent, no.tangent) },
                is_live,
            })
        }
        _ => yes.map(|yes| yes.only_if(condition)).or(no.map(|no| no.only_if(!condition))),
    }
}

/// [`chain`] for the operands of each guard apart, and their sum.
fn guarded_chain(op: Op, result: Expr, operands: &[Expr], tangents: &[Option<Guarded>]) -> Option<Guarded> {
    let guards: Vec<_> = tangents.iter().flatten().map(|it| it.is_live).collect();
    let distinct = guards.iter().enumerate().filter(|&(at, guard)| !guards[..at].contains(guard));
    let terms = distinct.filter_map(|(_, &is_live)| {
        let own = |it: &Option<Guarded>| it.filter(|it| it.is_live == is_live).map(|it| it.tangent);
        Some(Guarded { tangent: chain(op, result, operands, &tangents.iter().map(own).collect::<Vec<_>>())?, is_live })
    });
    terms.reduce(|first, second| Guarded {
        tangent: first.value() + second.value(),
        is_live: first.is_live.zip(second.is_live).map(|(first, second)| first | second),
    })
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
