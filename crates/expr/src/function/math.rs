//! Users' functions of floats, and integer powers, in terms of the instructions that evaluators have.

use std::f64::consts::{FRAC_1_PI, FRAC_2_SQRT_PI, PI, SQRT_2};

use super::Function;
use crate::{Expr, Op};

/// Below this, a short Taylor series is exact to f32's rounding.
const SMALL: f64 = 0.25;

/// A function of one operand gets it twice.
pub fn on_floats(function: Function, a: Expr, b: Expr, is_strict: bool) -> Expr {
    use Function as F;
    let (unary, exact_quotient) = (|op| Expr::op(op, &[a]), || Expr::op(Op::ExactDiv, &[a, b]));
    // The quotient may round up to a whole number, which the remainder's sign shows.
    let floor_divide = || {
        let whole = Expr::op(Op::Floor, &[Expr::op(Op::ToF32, &[exact_quotient()])]);
        ((a - whole * b) * b).lt(0.0).select(whole - 1.0, whole)
    };
    // As in torch, NaN in either stays NaN, and at a tie each gets half of the gradient.
    let extreme = |takes_a: Expr, takes_b: Expr| takes_a.select(a, takes_b.select(b, a * 0.5 + b * 0.5));
    match function {
        F::Neg => -a,
        F::Abs => a.abs(),
        F::Detach => unary(Op::Detach),
        F::Relu => a.at_least(0.0),
        F::Floor => unary(Op::Floor),
        F::Round => unary(Op::Round),
        F::Exp => a.exp(),
        F::Exp2 => unary(Op::Exp2),
        // Near 0 the plain forms would cancel.
        F::Expm1 => near_zero(a, |n| 1.0 / factorial(n), a.exp() - 1.0),
        F::Log1p => near_zero(a, |n| -(-1f64).powi(n) / f64::from(n), (a + 1.0).ln()),
        F::Log => a.ln(),
        F::Log2 => unary(Op::Log2),
        F::Sqrt => unary(Op::Sqrt),
        F::Sin => sine(a, 0.0),
        F::Cos => sine(a, 0.5),
        F::Tanh => a.tanh(),
        F::Sigmoid => a.sigmoid(),
        F::Erf => erf(a),
        F::Add => a + b,
        F::Sub => a - b,
        F::Mul => a * b,
        F::Div if is_strict => exact_quotient(),
        F::Div => a / b,
        F::FloorDiv => floor_divide(),
        F::Remainder => a - floor_divide() * b,
        F::Pow => power(a, b),
        F::Minimum => extreme(a.lt(b), b.lt(a)),
        F::Maximum => extreme(b.lt(a), a.lt(b)),
        F::ClampMin => a.lt(b).select(b, a),
        F::ClampMax => a.at_most(b),
        F::Lt => a.lt(b),
        F::Le => a.le(b),
        F::Eq => a.equals(b),
        _ => a,
    }
}

fn factorial(n: i32) -> f64 {
    (1..=n).map(f64::from).product()
}

/// Highest power first.
fn polynomial(x: Expr, coefficients: impl Iterator<Item = f64>) -> Expr {
    coefficients.map(Expr::from).reduce(|sum, coefficient| sum * x + coefficient).expect("it has a term")
}

/// The Taylor series whose `coefficient`s start at the first power, where `x` is small, and `otherwise` elsewhere.
fn near_zero(x: Expr, coefficient: fn(i32) -> f64, otherwise: Expr) -> Expr {
    x.abs().lt(SMALL).select(polynomial(x, (1..=11).rev().map(coefficient)) * x, otherwise)
}

/// Near 0, `2Φ − 1` would cancel.
fn erf(x: Expr) -> Expr {
    let coefficient = |n: i32| FRAC_2_SQRT_PI * (-1f64).powi(n) / (factorial(n) * f64::from(2 * n + 1));
    let series = polynomial(x * x, (0..=4).rev().map(coefficient)) * x;
    x.abs().lt(SMALL).select(series, (x * SQRT_2).normal_cdf() * 2.0 - 1.0)
}

/// `sin(x + turn·π)`, to f32's rounding while `|x|` is below 10⁵.
fn sine(x: Expr, turn: f64) -> Expr {
    let half_turns = Expr::op(Op::Round, &[x * FRAC_1_PI + turn]);
    // Cody and Waite's reduction: the first parts of π are so short that their products are exact.
    let [first, second] = [201.0 / 64.0, 127.0 / 131072.0];
    let (count, parts) = (half_turns - turn, [first, second, PI - first - second]);
    let reduced = parts.into_iter().fold(x, |rest, part| rest - count * part);
    let coefficient = |n: i32| (-1f64).powi(n) / factorial(2 * n + 1);
    let sine = polynomial(reduced * reduced, (0..=6).rev().map(coefficient)) * reduced;
    is_whole(half_turns * 0.5).select(sine, -sine)
}

fn is_whole(x: Expr) -> Expr {
    Expr::op(Op::Floor, &[x]).equals(x)
}

fn power(base: Expr, exponent: Expr) -> Expr {
    let size = Expr::op(Op::Exp2, &[Expr::op(Op::Log2, &[base.abs()]) * exponent]);
    let of_negative = is_whole(exponent * 0.5).select(size, is_whole(exponent).select(-size, f64::NAN));
    // At these two, the logarithm's product or its derivative would be NaN.
    let of_zero = exponent.lt(0.0).select(f64::INFINITY, exponent.equals(0.0).select(1.0, 0.0));
    base.equals(0.0).select(of_zero, base.lt(0.0).select(of_negative, size))
}

/// Of two [`Long`](crate::Type::Long)s, by squaring. From 64 on, only bases of 0 and ±1 do not overflow; and they alone
/// give anything but 0 for a negative exponent.
pub fn integer_power(base: Expr, exponent: Expr) -> Expr {
    let (zero, one) = (Expr::long(0), Expr::long(1));
    let lacks = |bit: i64| Expr::op(Op::IntAnd, &[exponent, Expr::long(1 << bit)]).equals(zero);
    let step = |(result, square): (Expr, Expr), bit| (lacks(bit).select(result, result * square), square * square);
    let is_usual = zero.le(exponent) & exponent.lt(Expr::long(64));
    (is_usual | (base * base).equals(one)).select((0..6).fold((one, base), step).0, zero)
}
