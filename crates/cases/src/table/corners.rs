//! Options that meet at their extremes.

use undivided_core::DType::{Bf16, F32};
use undivided_core::attention::MAX_LENGTH;

use super::features::{blocky_mask, slopes};
use crate::{Backprop, Case, Fill, Operand};

fn corner(name: &str, shape: [usize; 4]) -> Case {
    Case::new(format!("corner/{name}"), shape)
}

fn sinks(logits: [f64; 2]) -> Option<Operand> {
    Some(Operand::new(F32, &[2], Fill::by(move |[.., head]| logits[head])))
}

fn empty() -> Vec<Case> {
    let with_options = |case: Case| {
        let sequences = case.offsets.as_ref().map_or(case.batch, |[offsets, _]| offsets.len() - 1);
        let alibi = Some(slopes(F32, &[sequences, 2]));
        Case { alibi, sinks: sinks([1.0, -2.0]), softcap: Some(5.0), dropout: 0.25, window: [3, 0], ..case }
    };
    let padded = |name, queries, keys| {
        let case = with_options(corner(name, [2, 0, 2, 64]).lengths(queries, keys));
        let bias = Some(Operand::new(F32, &case.scores(), Fill::normal(1, 1.0)));
        let key_range = Some([vec![0; 2], vec![keys as i32; 2]]);
        Case { mask: Some(blocky_mask(&case.scores(), 2)), bias, key_range, ..case }
    };
    let packed = |name, queries: &[usize], keys: &[usize]| corner(name, [1, 0, 2, 64]).packed(queries, keys);
    vec![
        padded("no_keys", 5, 0),
        padded("no_queries", 0, 5),
        with_options(packed("packed_without_keys", &[3, 2], &[0, 0])),
        with_options(packed("no_sequences", &[], &[]).lengths(4, 4)),
    ]
}

/// Kernels read 32 sequences at a time, and two gaps follow the last.
fn many_sequences() -> Vec<Case> {
    let sparse = |count: usize| {
        let lengths = |period: usize| -> Vec<_> {
            let is_used = |at: usize| !(32..64).contains(&at) && (at.is_multiple_of(period) || at + 1 == count);
            (0..count).map(|at| if is_used(at) { 3 + at } else { 0 }).collect()
        };
        let case = corner(&format!("sequences_{count}"), [1, 0, 1, 64]).packed(&lengths(6), &lengths(9)).causal();
        case.with(|case| {
            case.offsets.iter_mut().flatten().flatten().for_each(|offset| *offset += 2);
            (case.queries, case.keys) = (case.queries + 5, case.keys + 5);
        })
    };
    let garbage = [i32::MAX, 3, i32::MIN, 20, 0, -1].repeat(2);
    let offsets = Some([garbage.clone(), garbage.into_iter().rev().collect()]);
    let bad = Case { offsets, bad_lengths: true, ..corner("garbage_offsets", [1, 20, 1, 64]).causal() };
    vec![sparse(31), sparse(32), sparse(97), bad]
}

fn far_windows() -> Vec<Case> {
    let (far, key_range) = (MAX_LENGTH as i64, Some([vec![9], vec![60]]));
    let base = Case { key_range, ..corner("far", [1, 70, 1, 64]) };
    [(far, [far, -1]), (-far, [0, far]), (far, [2 * far - 1, 2 * far - 1]), (-far, [2 * far - 1, -1])]
        .into_iter()
        .zip(0..)
        .map(|((diagonal, window), at)| Case { diagonal: Some(diagonal), window, ..base.named(at) })
        .collect()
}

fn extreme_scores() -> Vec<Case> {
    let base = |name| corner(name, [1, 20, 2, 64]).lengths(20, 150);
    let bias = |fill| Some(Operand::new(F32, &[20, 150], fill));
    let hiding = bias(Fill::normal(1, 1.0).except(f64::NEG_INFINITY, |[.., key]| key == 3));
    let spoil = |case: &mut Case| case.fills[1] = case.fills[1].clone().except(f64::NAN, |[_, key, _, _]| key == 3);
    // One key stands out, so that the LSE has no sum to lose.
    let low = bias(Fill::all(-3e10).except(-1e10, |[_, _, query, key]| query == key));
    vec![
        Case { bias: hiding, ..base("nan_in_a_key_that_a_bias_hides").with(spoil).forward_only() },
        Case { bias: low, backprop: Backprop::FromLse, ..base("huge_lse") },
        Case { sinks: sinks([3e4, -3e4]), ..base("huge_sinks") },
        Case { sinks: sinks([8193.0, f64::NEG_INFINITY]), ..base("sinks_beside_huge_scores").constant(32.0, 32.0) },
        Case { scale: Some(1e-20), sinks: sinks([1.0, -2.0]), ..base("tiny_scale") },
        Case { softcap: Some(1e30), ..base("huge_softcap") },
    ]
}

fn ordered_bias_gradients() -> Vec<Case> {
    let key_range = Some([vec![0, 37, 5], vec![75, 76, 5]]);
    let base = Case { key_range, deterministic: true, repeats: 1, ..corner("ordered_bias", [3, 30, 2, 64]) };
    let biased = |(name, shape): (&str, [usize; 4])| Case {
        bias: Some(Operand::new(Bf16, &shape, Fill::normal(1, 1.0))),
        kv_heads: 1,
        ..base.named(name).lengths(30, 80).causal()
    };
    [("heads", [1, 2, 30, 80]), ("batch", [3, 1, 30, 80]), ("keys", [1, 1, 1, 80])].map(biased).into()
}

pub fn cases() -> Vec<Case> {
    [empty(), many_sequences(), far_windows(), extreme_scores(), ordered_bias_gradients()].concat()
}
