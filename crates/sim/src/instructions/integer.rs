//! Moves, comparisons, and arithmetic on integers and predicates.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::{Action, Flow, action, each_lane, float};
use crate::report::{Result, ensure, fail};
use crate::statement::{Operand, Statement, Type};

/// Also packs registers into a wider one, and unpacks them.
pub fn mov(statement: &mut Statement) -> Result<Action> {
    let kind = statement.data_type()?;
    if statement.operands.iter().all(|operand| matches!(operand, Operand::Values(values) if values.len() == 1)) {
        return each_lane(statement, |[value]| value);
    }
    let (results, sources) = (statement.registers()?, statement.sources()?);
    let (result_bits, source_bits) = (kind.bits() / results.len() as u32, kind.bits() / sources.len() as u32);
    action(move |step| {
        let mut whole = [0; 32];
        for (source, index) in sources.iter().zip(0..) {
            for (whole, &part) in whole.iter_mut().zip(step.read(source)?) {
                *whole |= (Type::Unsigned(source_bits).value(part) as u64) << (index * source_bits);
            }
        }
        for (&result, index) in results.iter().zip(0..) {
            step.write(result, &whole.map(|whole| whole >> (index * result_bits)))?;
        }
        Ok(Flow::Next)
    })
}

pub fn select(statement: &mut Statement) -> Result<Action> {
    statement.data_type()?;
    each_lane(statement, |[yes, no, test]| if test & 1 == 1 { yes } else { no })
}

pub fn compare(statement: &mut Statement) -> Result<Action> {
    let (kind, flush) = (statement.data_type()?, statement.has("ftz"));
    ensure!(kind.is_integer() || kind == Type::F32, Unsupported, "setp is not modelled for {kind:?}");
    let relation = statement.one_of(&[
        "eq", "ne", "lt", "le", "gt", "ge", "lo", "ls", "hi", "hs", "equ", "neu", "ltu", "leu", "gtu", "geu", "num",
        "nan",
    ])?;
    let holds_for_nan = relation.ends_with('u') || relation == "nan";
    let orders: &[Ordering] = match relation.trim_end_matches('u') {
        "eq" => &[Equal],
        "ne" => &[Less, Greater],
        "lt" | "lo" => &[Less],
        "le" | "ls" => &[Less, Equal],
        "gt" | "hi" => &[Greater],
        "ge" | "hs" => &[Greater, Equal],
        "num" => &[Less, Equal, Greater],
        _ => &[],
    };
    let holds = move |a, b| {
        let order = match kind {
            Type::F32 => float::value(a, flush).partial_cmp(&float::value(b, flush)),
            _ => Some(kind.value(a).cmp(&kind.value(b))),
        };
        u64::from(order.map_or(holds_for_nan, |order| orders.contains(&order)))
    };
    match statement.any_of(&["and", "or"]) {
        Some("and") => each_lane(statement, move |[a, b, other]| holds(a, b) & other),
        Some(_) => each_lane(statement, move |[a, b, other]| holds(a, b) | other),
        None => each_lane(statement, move |[a, b]| holds(a, b)),
    }
}

/// Computes without overflow; the result is cut to its register.
fn exact<const N: usize>(
    statement: &mut Statement,
    compute: impl Fn([i128; N], u32) -> i128 + 'static,
) -> Result<Action> {
    let kind = statement.integer_type()?;
    each_lane(statement, move |inputs: [u64; N]| compute(inputs.map(|input| kind.value(input)), kind.bits()) as u64)
}

pub fn arithmetic(statement: &mut Statement) -> Result<Action> {
    if statement.name == "max" && statement.has("u16x2") {
        return each_lane(statement, |[a, b]| (a & 0xFFFF).max(b & 0xFFFF) | (a & 0xFFFF_0000).max(b & 0xFFFF_0000));
    }
    match statement.name {
        "add" => exact(statement, |[a, b], _| a + b),
        "sub" => exact(statement, |[a, b], _| a - b),
        "neg" => exact(statement, |[a], _| -a),
        "abs" => exact(statement, |[a], _| a.abs()),
        "min" => exact(statement, |[a, b], _| a.min(b)),
        "max" => exact(statement, |[a, b], _| a.max(b)),
        // What a division by zero gives is unspecified, so here it is poison.
        "div" => exact(statement, |[a, b], _| a.checked_div(b).unwrap_or(-1)),
        "rem" => exact(statement, |[a, b], _| a.checked_rem(b).unwrap_or(-1)),
        "and" => exact(statement, |[a, b], _| a & b),
        "or" => exact(statement, |[a, b], _| a | b),
        "xor" => exact(statement, |[a, b], _| a ^ b),
        "not" => exact(statement, |[a], _| !a),
        "shl" => exact(statement, |[a, count], bits| a << (count as u32).min(bits)),
        "shr" => exact(statement, |[a, count], bits| a >> (count as u32).min(bits)),
        "shf" => {
            statement.require(&["r", "wrap"])?;
            exact(statement, |[low, high, count], _| (high << 32 | low) >> (count & 31))
        }
        "popc" => exact(statement, |[a], _| a.count_ones().into()),
        "clz" => exact(statement, |[a], bits| (a.leading_zeros() + bits - 128).into()),
        "bfind" => exact(statement, |[a], _| a.max(!a).checked_ilog2().map_or(-1, i128::from)),
        "brev" => exact(statement, |[a], bits| ((a as u64).reverse_bits() >> (64 - bits)).into()),
        "prmt" => exact(statement, |[low, high, selectors], _| permute(high << 32 | low, selectors)),
        "mul" | "mad" => multiply(statement),
        name => fail!(Unsupported, "the instruction {name} is not modelled"),
    }
}

fn multiply(statement: &mut Statement) -> Result<Action> {
    let kind = statement.integer_type()?;
    let shift = if statement.one_of(&["lo", "hi", "wide"])? == "hi" { kind.bits() } else { 0 };
    let product = move |a, b| (kind.value(a).wrapping_mul(kind.value(b)) >> shift) as u64;
    match statement.name {
        "mul" => each_lane(statement, move |[a, b]| product(a, b)),
        _ => each_lane(statement, move |[a, b, term]| product(a, b).wrapping_add(term)),
    }
}

/// Each selector's low bits choose a byte; its high bit asks for that byte's sign instead.
fn permute(bytes: i128, selectors: i128) -> i128 {
    (0..4).fold(0, |result, index| {
        let selector = selectors >> (4 * index);
        let byte = bytes >> (8 * (selector & 7)) & 0xFF;
        result | (if selector & 8 == 0 { byte } else { (byte >> 7) * 0xFF }) << (8 * index)
    })
}
