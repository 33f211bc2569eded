//! Inputs that have broken attention libraries, with values that are known without the reference.

use std::f64::consts::LN_2;

use undivided_core::DType;
use undivided_core::attention::Causal;
use undivided_reference::Output::{Dbias, Dk, Dq, Dv, Lse, Out};

use crate::{Case, Fill, Operand};

const NONE: f64 = f64::NEG_INFINITY;

/// q = k = 0, v\[j\] = j and a gradient of 1: an output row is the mean of the indices of the keys that it sees.
fn means(name: &str, shape: [usize; 4]) -> Case {
    let fills = [Fill::all(0.0), Fill::all(0.0), Fill::by(|[_, key, _, _]| key as f64), Fill::all(1.0)];
    Case { fills, scale: Some(0.125), ..Case::new(format!("known/{name}"), shape) }
}

fn small(name: &str) -> Case {
    means(name, [1, 4, 1, 64])
}

fn masked_rows() -> Vec<Case> {
    let lowest = Operand::new(DType::F32, &[4, 4], Fill::all(f32::MIN.into()));
    vec![
        Case { mask: Some(Operand::mask(&[4, 4], |[_, _, query, _]| query != 2)), ..small("hidden_row") }
            .gives(Out, Fill::tokens([1.5, 1.5, 0.0, 1.5]))
            .gives(Lse, Fill::tokens([2.0 * LN_2, 2.0 * LN_2, NONE, 2.0 * LN_2]))
            .gives(Dq, Fill::all(0.0)),
        Case { bias: Some(lowest), ..small("lowest_finite_bias") }.gives(Out, Fill::all(1.5)).gives(Dv, Fill::all(1.0)),
        (small("causal_5x2").causal().lengths(5, 2))
            .gives(Out, Fill::tokens([0.0, 0.0, 0.0, 0.0, 0.5]))
            .gives(Lse, Fill::tokens([NONE, NONE, NONE, 0.0, LN_2])),
        Case { sinks: Some(Operand::new(DType::F32, &[1], Fill::all(0.0))), ..small("sink_of_an_empty_row") }
            .causal()
            .lengths(4, 3)
            .gives(Out, Fill::tokens([0.0, 0.0, 1.0 / 3.0, 0.75]))
            .gives(Lse, Fill::by(|[_, query, _, _]| (query as f64).ln_1p())),
    ]
}

fn extreme_scores() -> Vec<Case> {
    let causal =
        |name, value| small(name).causal().constant(value, value).gives(Out, Fill::tokens([0.0, 0.5, 1.0, 1.5]));
    vec![
        small("huge_scores").constant(131072.0, 131072.0).gives(Out, Fill::all(1.5)).gives(Dv, Fill::all(1.0)),
        (small("huge_negative_scores").constant(256.0, -256.0))
            .gives(Out, Fill::all(1.5))
            .gives(Lse, Fill::all(2.0 * LN_2 - 524288.0)),
        Case { scale: Some(0.0), ..causal("zero_scale", 1.0) },
        Case { scale: Some(-1.0), ..causal("negative_scale", 1.0) },
        Case { softcap: Some(1.0), ..causal("saturated_softcap", 8.0) },
    ]
}

fn not_a_number() -> Vec<Case> {
    let spoiled = |name, tensor: usize, token| {
        let spoil = move |fill: &Fill| fill.clone().except(f64::NAN, move |[_, at, _, _]| at == token);
        small(name).forward_only().with(|case| case.fills[tensor] = spoil(&case.fills[tensor]))
    };
    let first_five = |value| Fill::all(value).except(0.0, |[_, token, _, _]| token >= 5);
    vec![
        Case { key_range: Some([vec![0], vec![3]]), ..small("nan_beyond_a_range").lengths(4, 128) }
            .gives(Out, Fill::all(1.0)),
        Case { mask: Some(Operand::mask(&[4], |[.., key]| key != 3)), ..spoiled("nan_in_a_masked_key", 1, 3) }
            .gives(Out, Fill::all(1.0)),
        spoiled("nan_in_a_later_key", 1, 3).causal().gives(Out, Fill::tokens([0.0, 0.5, 1.0, f64::NAN])),
        (small("nan_beyond_the_sequences").packed(&[5], &[5]).lengths(8, 8))
            .gives(Out, first_five(2.0))
            .gives(Dq, Fill::all(0.0))
            .gives(Dk, Fill::all(0.0))
            .gives(Dv, first_five(1.0)),
        (spoiled("nan_in_another_sequence", 2, 3).packed(&[2, 2], &[2, 2]))
            .gives(Out, Fill::tokens([0.5, 0.5, f64::NAN, f64::NAN])),
        spoiled("nan_query", 0, 1).gives(Out, Fill::tokens([1.5, f64::NAN, 1.5, 1.5])),
        spoiled("nan_key", 1, 2).gives(Out, Fill::all(f64::NAN)),
        spoiled("nan_value", 2, 2).gives(Out, Fill::all(f64::NAN)),
    ]
}

fn geometry() -> Vec<Case> {
    let distance = Fill::by(|[_, _, query, key]| query as f64 - key as f64);
    let distance = Some(Operand::new(DType::F32, &[1025, 1025], distance));
    vec![
        small("causal_2x5").causal().lengths(2, 5).gives(Out, Fill::tokens([1.5, 2.0])),
        Case { causal: Causal::TopLeft, ..small("top_left_2x5").lengths(2, 5) }.gives(Out, Fill::tokens([0.0, 0.5])),
        Case { window: [1, 0], ..small("window_1_0") }.gives(Out, Fill::tokens([0.0, 0.5, 1.5, 2.5])),
        Case { window: [0, 0], ..small("window_0_0") }.gives(Out, Fill::tokens([0.0, 1.0, 2.0, 3.0])),
        Case { bias: distance, ..Case::new("known/distance_bias", [1, 1025, 1, 64]).causal() },
    ]
}

fn gradients() -> Vec<Case> {
    let zeros = Some(Operand::new(DType::F32, &[1, 4], Fill::all(0.0)));
    vec![
        Case { grad_lse: Some(Fill::all(1.0)), ..small("loss_of_the_lse").constant(0.0, 1.0) }
            .with(|case| case.fills[3] = Fill::all(0.0))
            .gives(Dq, Fill::all(0.125)),
        Case { bias: zeros, ..small("bias_gradient").lengths(1, 4) }
            .gives(Dbias, Fill::by(|[.., key]| [-24.0, -8.0, 8.0, 24.0][key])),
        Case { dropout: 1.0, ..small("all_dropped") }.gives(Out, Fill::all(0.0)).gives(Dv, Fill::all(0.0)),
    ]
}

fn empty_and_bad() -> Vec<Case> {
    let keyless = small("no_keys").lengths(4, 0).gives(Out, Fill::all(0.0)).gives(Lse, Fill::all(NONE));
    let keyless = keyless.gives(Dq, Fill::all(0.0));
    let bad = |name| Case { bad_lengths: true, ..means(name, [1, 8, 1, 64]) };
    let offsets = |name, offsets: &[i32]| Case { offsets: Some([offsets.to_vec(), offsets.to_vec()]), ..bad(name) };
    let spoiled =
        |case| [Out, Lse, Dq, Dk, Dv].into_iter().fold(case, |case: Case, it| case.gives(it, Fill::all(f64::NAN)));
    vec![
        means("no_batch", [0, 4, 1, 64]),
        means("no_heads", [1, 4, 0, 64]),
        small("no_queries").lengths(0, 4).gives(Dk, Fill::all(0.0)).gives(Dv, Fill::all(0.0)),
        small("no_sequences").packed(&[], &[]).lengths(4, 4).gives(Out, Fill::all(0.0)),
        keyless.named("causal").causal(),
        keyless,
        offsets("offsets_beyond_the_data", &[0, 8, 16]).gives(Out, Fill::all(3.5)),
        spoiled(offsets("offsets_that_go_back", &[0, 6, 4, 8])),
        offsets("negative_offsets", &[-3, 4, 8]).gives(Out, Fill::all(5.5).except(f64::NAN, |at| at[1] < 4)),
        offsets("one_offset_beyond", &[0, 2, 99, 6, 8])
            .gives(Out, Fill::by(|at| [0.5, f64::NAN, f64::NAN, 6.5][at[1] / 2])),
        spoiled(Case { offsets: Some([vec![0, 8], vec![0, 9]]), ..bad("keys_beyond_the_data") }),
        spoiled(Case { key_range: Some([vec![-5], vec![i32::MAX]]), ..bad("range_beyond_the_data") }),
        spoiled(Case { key_range: Some([vec![6], vec![2]]), ..bad("range_that_goes_back") }),
    ]
}

fn limits() -> Vec<Case> {
    let even = |name, shape| means(name, shape).gives(Out, Fill::all(1.5)).gives(Dv, Fill::all(1.0));
    vec![
        even("batch_65536", [65536, 4, 1, 64]),
        even("heads_65536", [1, 4, 65536, 64]),
        means("padded_tiles_pass_2^31", [16400, 1, 8, 128]).gives(Dv, Fill::all(1.0)).gives(Dq, Fill::all(0.0)),
    ]
}

pub fn cases() -> Vec<Case> {
    let small = [masked_rows(), extreme_scores(), not_a_number(), geometry(), gradients(), empty_and_bad()].concat();
    small.iter().flat_map(|case| [DType::Bf16, DType::F32].map(|dtype| case.typed(dtype))).chain(limits()).collect()
}
