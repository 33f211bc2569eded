//! Conversions between types.

use float8::F8E4M3;
use half::{bf16, f16};

use super::{Action, each_lane, float};
use crate::report::{Result, fail};
use crate::statement::{Statement, Type};

/// The value of a 16-bit float.
pub fn widened(kind: Type, bits: u16) -> f32 {
    match kind {
        Type::F16 => f16::from_bits(bits).to_f32(),
        _ => f32::from_bits(u32::from(bits) << 16),
    }
}

fn narrowed(kind: Type, register: u64) -> u64 {
    match (kind, float::value(register, false)) {
        (_, value) if value.is_nan() => 0x7FFF,
        (Type::F16, value) => f16::from_f32(value).to_bits().into(),
        (_, value) => bf16::from_f32(value).to_bits().into(),
    }
}

fn to_whole_number(statement: &mut Statement) -> Result<impl Fn(u64) -> f32 + use<>> {
    let round = match statement.one_of(&["rni", "rzi", "rmi", "rpi"])? {
        "rni" => f32::round_ties_even,
        "rzi" => f32::trunc,
        "rmi" => f32::floor,
        _ => f32::ceil,
    };
    let flush = statement.has("ftz");
    Ok(move |register| round(float::value(register, flush)))
}

fn saturated(kind: Type, value: i128) -> u64 {
    let least = if let Type::Signed(bits) = kind { -1 << (bits - 1) } else { 0 };
    value.clamp(least, least + (1 << kind.bits()) - 1) as u64
}

/// In two 16-bit floats at once. f64 holds the product exactly, and the sum closely enough to round it once more.
pub fn fma_of_pairs(statement: &mut Statement) -> Result<Action> {
    statement.require(&["rn"])?;
    let kind = if statement.one_of(&["f16x2", "bf16x2"])? == "f16x2" { Type::F16 } else { Type::Bf16 };
    each_lane(statement, move |pairs: [u64; 3]| {
        let half = |shift: u32| {
            let [a, b, term] = pairs.map(|pair| f64::from(widened(kind, (pair >> shift) as u16)));
            narrowed(kind, ((a * b + term) as f32).to_bits().into()) << shift
        };
        half(0) | half(16)
    })
}

fn convert_fp8(statement: &mut Statement) -> Result<Action> {
    statement.require(&["rn"])?;
    if statement.has("f16x2") {
        let wide = |byte: u64| narrowed(Type::F16, F8E4M3::from_bits(byte as u8).to_f32().to_bits().into());
        return each_lane(statement, move |[pair]| wide(pair >> 8) << 16 | wide(pair));
    }
    statement.require(&["satfinite", "f32"])?;
    let narrow = |register: u64| match float::value(register, false) {
        value if value.is_nan() => 0x7F,
        value => u64::from(F8E4M3::from_f32(value).to_bits()),
    };
    each_lane(statement, move |[high, low]| narrow(high) << 8 | narrow(low))
}

pub fn convert(statement: &mut Statement) -> Result<Action> {
    if statement.has("e4m3x2") {
        return convert_fp8(statement);
    }
    if let Some(pair) = statement.any_of(&["f16x2", "bf16x2"]) {
        statement.require(&["rn", "f32"])?;
        let kind = if pair == "f16x2" { Type::F16 } else { Type::Bf16 };
        let has_relu = statement.has("relu");
        let half = move |value| Some(narrowed(kind, value)).filter(|bits| !has_relu || bits & 0x8000 == 0).unwrap_or(0);
        return each_lane(statement, move |[high, low]| half(high) << 16 | half(low));
    }
    match (statement.data_type()?, statement.data_type()?) {
        (to @ (Type::F16 | Type::Bf16), Type::F32) => {
            statement.require(&["rn"])?;
            each_lane(statement, move |[value]| narrowed(to, value))
        }
        (Type::F32, from @ (Type::F16 | Type::Bf16)) => {
            each_lane(statement, move |[value]| widened(from, value as u16).to_bits().into())
        }
        (Type::F32, Type::F32) => {
            let round = to_whole_number(statement)?;
            each_lane(statement, move |[value]| float::bits(round(value), false))
        }
        (Type::F32, from) => {
            statement.require(&["rn"])?;
            each_lane(statement, move |[value]| float::bits(from.value(value) as f32, false))
        }
        (to, Type::F32) if to.is_integer() => {
            let round = to_whole_number(statement)?;
            each_lane(statement, move |[value]| saturated(to, round(value) as i128))
        }
        (to, from) if to.is_integer() && from.is_integer() => match statement.has("sat") {
            true => each_lane(statement, move |[value]| saturated(to, from.value(value))),
            false => each_lane(statement, move |[value]| to.value(from.value(value) as u64) as u64),
        },
        (to, from) => fail!(Unsupported, "cvt from {from:?} to {to:?} is not modelled"),
    }
}

/// Global memory and parameters have the same addresses as generic ones.
pub fn address(statement: &mut Statement) -> Result<Action> {
    statement.one_of(&["global", "param"])?;
    statement.allow(&["to", "u64"]);
    each_lane(statement, |[address]| address)
}
