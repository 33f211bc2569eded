//! Seeded combinations of every option, each with some of its numbers pushed to an extreme.

use undivided_core::DType::{self, Bf16, F16, F32};
use undivided_core::{bf16, f16};

use super::random::{Dice, random};
use crate::{Backprop, Case, Fill, Operand, Tier};

fn lowest(dtype: DType) -> f64 {
    match dtype {
        F16 => f16::MIN.to_f64(),
        Bf16 => bf16::MIN.to_f64(),
        _ => f32::MIN.into(),
    }
}

/// Multiplies one of q, k, v and the output's gradient.
fn magnify(case: &mut Case, tensor: usize, factor: f64) {
    let fill = case.fills[tensor].clone();
    case.fills[tensor] = Fill::by(move |index| fill.at(index) * factor);
}

/// A bias that stands in for a mask, as models write them. Every fifth row has nothing else.
fn hiding_bias(case: &Case, dice: &mut Dice) -> Operand {
    let dtype = dice.pick(&[F32, case.dtype]);
    let (hidden, edge) = (dice.pick(&[lowest(dtype), -1e4, f64::NEG_INFINITY]), dice.up_to(case.keys));
    let is_left = dice.one_in(2);
    let fill = Fill::all(0.0).except(hidden, move |[_, _, query, key]| query % 5 == 3 || (key < edge) == is_left);
    Operand::new(dtype, &[case.queries, case.keys], fill)
}

/// The tiny case of `seed`.
pub fn extreme(seed: u64) -> Case {
    let (mut case, mut dice) = (random(1000 + seed, Tier::Tiny), Dice::new(seed));
    let (is_f16, each_head) = (case.dtype == F16, |value| Fill::by(move |[.., head]| value / (1 + head) as f64));
    let kind =
        dice.pick(&["scores", "small", "values", "gradient", "scale", "bias", "bias", "alibi", "sinks", "softcap"]);
    match kind {
        "scores" => {
            let factor = dice.pick(&[8.0, 100.0, if is_f16 { 300.0 } else { 1e6 }]);
            (0..2).for_each(|tensor| magnify(&mut case, tensor, factor));
        }
        "small" => (0..4).for_each(|tensor| magnify(&mut case, tensor, if is_f16 { 1e-2 } else { 1e-6 })),
        "values" => magnify(&mut case, 2, if is_f16 { 100.0 } else { 1e30 }),
        "gradient" => magnify(&mut case, 3, if is_f16 { 100.0 } else { 1e30 }),
        "scale" => case.scale = Some(dice.pick(&[1e-9, -1e-30, 30.0, -30.0, if is_f16 { 5.0 } else { 1e7 }])),
        "bias" if case.offsets.is_none() => case.bias = Some(hiding_bias(&case, &mut dice)),
        "alibi" => case.alibi = Some(Operand::new(F32, &[case.heads], each_head(dice.pick(&[-3.0, 50.0, 1e9])))),
        "sinks" => case.sinks = Some(Operand::new(F32, &[case.heads], each_head(dice.pick(&[-1e35, 40.0, 1e35])))),
        _ => case.softcap = Some(dice.pick(&[1e-20, 0.1, 1e4, 1e20])),
    }
    // One LSE cannot hold the sum of a row of huge scores.
    Case { name: format!("extreme/{seed:03}/{kind}/{}", case.dtype), backprop: Backprop::FromStatistics, ..case }
}
