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

/// Scores that rise far above a row's earlier ones, in either order of the keys: by `slope` at each key, or in one leap
/// that only some rows make.
pub fn climbs() -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, dim) in [(Bf16, 64), (F16, 128), (Bf16, 80), (Bf16, 256)] {
        let base = Case::new("climb", [1, 70, 1, dim]).lengths(70, 650).typed(dtype).forward_only();
        let with = |name: String, height: Box<dyn Fn(usize) -> f64 + Send + Sync>| {
            let (mut case, [q, k, ..]) = (base.named(format!("{dim}/{name}")), base.fills.clone());
            let root = (dim as f64).sqrt();
            case.fills[0] =
                Fill::by(move |at @ [_, row, _, column]| if column == 0 { (row % 3) as f64 } else { q.at(at) });
            case.fills[1] =
                Fill::by(move |at @ [_, key, _, column]| if column == 0 { root * height(key) } else { k.at(at) });
            case
        };
        let slopes =
            [-0.1, -0.025, 0.025].map(|slope| with(format!("by_{slope}"), Box::new(move |key| slope * key as f64)));
        let leaps = [6.0, 17.0, 200.0, 3000.0]
            .map(|leap| with(format!("leap_{leap}"), Box::new(move |key| if key == 300 { leap } else { 0.0 })));
        for factor in if dtype == F16 { [1e-3, 1e4] } else { [1e-30, 1e30] } {
            cases.push(slopes[1].named(format!("values_{factor:e}")).with(|case| magnify(case, 2, factor)));
        }
        let without_lse = |case: Case| [Case { lse: false, ..case.named("output_only") }, case];
        cases.extend(slopes.into_iter().chain(leaps).flat_map(without_lse));
    }
    cases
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
