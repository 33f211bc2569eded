//! `mma.sync` of 16 rows by 8 columns.

use std::array::from_fn;

use super::convert::widened;
use super::wgmma::{Strip, multiply};
use super::{Action, Flow, action, float};
use crate::report::{Result, ensure};
use crate::statement::{Statement, Type};
use crate::warp::Lanes;

/// The bits of an f32 that count as TF32.
const TF32_BITS: u32 = !0 << 13;

pub fn decode(statement: &mut Statement) -> Result<Action> {
    statement.whole_warp();
    statement.require(&["row", "col", "f32", "f32"])?;
    let name = statement.one_of(&["f16", "bf16", "tf32"])?;
    statement.require(&[name, if name == "tf32" { "m16n8k8" } else { "m16n8k16" }])?;
    let results = statement.registers()?;
    let operands = [statement.sources()?, statement.sources()?, statement.sources()?];
    let counts = [results.len(), operands[0].len(), operands[1].len(), operands[2].len()];
    ensure!(counts == [4, 4, 2, 4], Unsupported, "expected lists of [4, 4, 2, 4] registers for mma, got {counts:?}");
    let sources = operands.concat();
    action(move |step| {
        let mut inputs = [&[0; 32]; 10];
        for (input, source) in inputs.iter_mut().zip(&sources) {
            *input = step.read(source)?;
        }
        let (left, right, accumulator) = (&inputs[..4], [inputs[4], inputs[5]], &inputs[6..]);
        let halves = [0, 1].map(|half| {
            let (left, accumulator) =
                ([left[half], left[half + 2]], [accumulator[2 * half], accumulator[2 * half + 1]]);
            match name {
                "tf32" => tf32(left, right, accumulator),
                _ => of_halves(if name == "f16" { Type::F16 } else { Type::Bf16 }, left, right, accumulator),
            }
        });
        for (&result, values) in results.iter().zip(halves.as_flattened()) {
            step.write(result, values)?;
        }
        Ok(Flow::Next)
    })
}

/// Eight rows. Lane `4r + c` holds k = `2c` and `2c + 1` of row or column `r`, in each half of K.
fn of_halves(kind: Type, left: [&Lanes; 2], right: [&Lanes; 2], accumulator: [&Lanes; 2]) -> [Lanes; 2] {
    let strip = |registers: [&Lanes; 2]| -> Strip {
        let element = |inner: usize, outer: usize| registers[inner / 8][4 * outer + inner % 8 / 2] >> (inner % 2 * 16);
        from_fn(|inner| from_fn(|outer| widened(kind, element(inner, outer) as u16)))
    };
    let products = multiply(&strip(left), &strip(right));
    let sum =
        |odd: usize, lane: usize| float::value(accumulator[odd][lane], false) + products.as_flattened()[2 * lane + odd];
    from_fn(|odd| from_fn(|lane| float::bits(sum(odd, lane), false)))
}

/// Eight rows. Lane `4r + c` holds k = `c` of row or column `r`, in each half of K. As on a GPU, the operands and the
/// result are truncated: a kernel that wants f32's accuracy must allow for both.
fn tf32(left: [&Lanes; 2], right: [&Lanes; 2], accumulator: [&Lanes; 2]) -> [Lanes; 2] {
    let [left, right] = [left, right].map(|registers| -> [[f64; 8]; 8] {
        let element = |inner: usize, outer: usize| registers[inner / 4][4 * outer + inner % 4] as u32 & TF32_BITS;
        from_fn(|inner| from_fn(|outer| f32::from_bits(element(inner, outer)).into()))
    });
    let mut exact: [[f64; 8]; 8] =
        from_fn(|row| from_fn(|column| float::value(accumulator[column % 2][4 * row + column / 2], false).into()));
    for (left, right) in left.iter().zip(&right) {
        for (row, left) in exact.iter_mut().zip(left) {
            row.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
        }
    }
    let cut = |exact: f64| f64::from_bits(exact.to_bits() & !0 << (f64::MANTISSA_DIGITS - f32::MANTISSA_DIGITS)) as f32;
    from_fn(|odd| from_fn(|lane| float::bits(cut(exact.as_flattened()[2 * lane + odd]), false)))
}
