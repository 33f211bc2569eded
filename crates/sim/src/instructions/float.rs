//! Arithmetic on f32. What the card approximates is computed to full precision.

use super::{Action, each_lane};
use crate::report::{Result, fail};
use crate::statement::Statement;

fn flushed(value: f32, flush: bool) -> f32 {
    if flush && value.is_subnormal() { 0f32.copysign(value) } else { value }
}

/// The f32 in a register. `flush` is `.ftz`.
pub fn value(register: u64, flush: bool) -> f32 {
    flushed(f32::from_bits(register as u32), flush)
}

/// A result in a register. The card makes only one NaN.
pub fn bits(value: f32, flush: bool) -> u64 {
    if value.is_nan() { 0x7FFF_FFFF } else { flushed(value, flush).to_bits().into() }
}

fn rounded<const N: usize>(statement: &mut Statement, compute: impl Fn([f32; N]) -> f32 + 'static) -> Result<Action> {
    statement.allow(&["f32", "rn", "approx", "full"]);
    let flush = statement.has("ftz");
    each_lane(statement, move |inputs: [u64; N]| bits(compute(inputs.map(|input| value(input, flush))), flush))
}

pub fn arithmetic(statement: &mut Statement) -> Result<Action> {
    let name = statement.name;
    match name {
        "add" => rounded(statement, |[a, b]| a + b),
        "sub" => rounded(statement, |[a, b]| a - b),
        "mul" => rounded(statement, |[a, b]| a * b),
        "fma" => rounded(statement, |[a, b, term]| a.mul_add(b, term)),
        // It multiplies by a reciprocal, which is zero for the largest divisors.
        "div" if statement.has("approx") => {
            rounded(statement, |[a, b]| if b.abs() > 2f32.powi(126) { a * (0.0 / b) } else { a / b })
        }
        "div" => rounded(statement, |[a, b]| a / b),
        "rcp" => rounded(statement, |[a]| a.recip()),
        "sqrt" => rounded(statement, |[a]| a.sqrt()),
        "rsqrt" => rounded(statement, |[a]| a.sqrt().recip()),
        "ex2" => rounded(statement, |[a]| a.exp2()),
        "lg2" => rounded(statement, |[a]| a.log2()),
        "tanh" => rounded(statement, |[a]| a.tanh()),
        "neg" => rounded(statement, |[a]| -a),
        "abs" => rounded(statement, |[a]| a.abs()),
        "copysign" => rounded(statement, |[sign, magnitude]| magnitude.copysign(sign)),
        "min" | "max" => {
            let (larger, keeps_nan) = (statement.name == "max", statement.has("NaN"));
            rounded(statement, move |[a, b]| match (a.is_nan(), b.is_nan()) {
                (false, false) if a.total_cmp(&b).is_gt() == larger => a,
                (false, false) => b,
                _ if keeps_nan => f32::NAN,
                (true, _) => b,
                (false, true) => a,
            })
        }
        _ => fail!(Unsupported, "the instruction {name} is not modelled for f32"),
    }
}
