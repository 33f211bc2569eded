//! Each option alone, on a shape with a whole tile and a partial one; then on several tiles.

use undivided_core::DType;
use undivided_core::attention::{Causal, Layout};

use crate::{Backprop, Case, Fill, Operand, Storage};

/// A mask whose blocks are wholly seen, wholly hidden or mixed.
pub fn blocky_mask(shape: &[usize], seed: u64) -> Operand {
    let (blocks, elements) = (Fill::normal(seed, 1.0), Fill::normal(!seed, 0.2));
    Operand::mask(shape, move |index @ [batch, head, query, key]| {
        blocks.at([batch, head, query / 128, key / 128]) + elements.at(index).clamp(-0.5, 0.5) > -0.1
    })
}

pub fn slopes(dtype: DType, shape: &[usize]) -> Operand {
    Operand::new(dtype, shape, Fill::by(|[_, _, batch, head]| 0.5f64.powi((1 + batch % 3 + 2 * (head % 4)) as i32)))
}

fn geometry(base: &Case) -> Vec<Case> {
    let (queries, keys) = (base.queries, base.keys);
    let (left, end) = (keys as i64 / 3, keys as i32);
    let ranges = Some([vec![0, 37], vec![end / 2, end - 3]]);
    let ragged = base.named("packed").packed(&[queries, 0, 1, 70, 5], &[keys, 9, 65, 30, 0]);
    let surrounded = |case: &mut Case| {
        case.offsets.iter_mut().flatten().flatten().for_each(|offset| *offset += 7);
        (case.queries, case.keys) = (case.queries + 20, case.keys + 30);
    };
    vec![
        base.named("causal").causal(),
        base.named("causal_more_queries").causal().lengths(keys + 130, keys - 100),
        Case { causal: Causal::TopLeft, ..base.named("top_left") },
        Case { diagonal: Some(-70), ..base.named("diagonal_below").causal() },
        Case { diagonal: Some(keys as i64), ..base.named("diagonal_beyond").causal() },
        Case { window: [left, -1], ..base.named("window_left") },
        Case { window: [-1, 17], ..base.named("window_right") },
        Case { window: [20, left], ..base.named("window") },
        Case { window: [left, -1], ..base.named("window_causal").causal() },
        Case { key_range: ranges.clone(), ..base.named("key_range") },
        Case { key_range: ranges.clone(), ..base.named("key_range_causal").causal() },
        Case { key_range: ranges, diagonal: Some(10), ..base.named("key_range_diagonal").causal() },
        Case { key_range: Some([vec![5, end - 1], vec![5, end]]), ..base.named("key_range_empty") },
        ragged.named("causal").causal(),
        ragged.named("surrounded").with(surrounded),
        ragged,
    ]
}

fn scores(base: &Case) -> Vec<Case> {
    let (batch, heads) = (base.batch, base.heads);
    let sinks = |dtype| Some(Operand::new(dtype, &[heads], Fill::by(|[.., head]| 4.0 - 3.0 * head as f64)));
    let peaked = |case: &mut Case| case.fills[..2].clone_from_slice(&[Fill::normal(1, 3.0), Fill::normal(2, 3.0)]);
    // Each key's score is above the last one's, so that the running maximum never rests.
    let rising = |case: &mut Case| {
        let spread = case.fills[0].clone();
        case.fills[0] = Fill::by(move |index| 1.0 + spread.at(index));
        case.fills[1] = Fill::by(|[_, key, _, _]| key as f64 / 32.0);
    };
    vec![
        Case { scale: Some(0.3), ..base.named("scale") },
        Case { scale: Some(-0.125), ..base.named("negative_scale").causal() },
        Case { scale: Some(0.0), ..base.named("zero_scale").causal() },
        Case { scale: Some(1000.0), ..base.named("huge_scale").causal() },
        base.named("peaked").with(peaked),
        base.named("rising").with(rising),
        Case { softcap: Some(2.0), ..base.named("softcap") },
        Case { softcap: Some(50.0), ..base.named("softcap_wide").causal() },
        Case { alibi: Some(slopes(DType::F32, &[heads])), ..base.named("alibi") },
        Case { alibi: Some(slopes(DType::F32, &[batch, heads])), ..base.named("alibi_per_batch").causal() },
        Case { sinks: sinks(DType::F32), ..base.named("sinks") },
        Case { sinks: sinks(DType::Bf16), backprop: Backprop::FromLse, ..base.named("sinks_from_lse").causal() },
        Case { dropout: 0.25, ..base.named("dropout") },
        Case { dropout: 0.5, stored_seed: true, ..base.named("dropout_stored_seed").causal() },
    ]
}

fn masks_and_biases(base: &Case) -> Vec<Case> {
    let full @ [batch, heads, queries, keys] = base.scores();
    let masked = |name: &str, mask| Case { mask: Some(mask), ..base.named(format!("mask_{name}")) };
    let biased = |name: &str, bias| Case { bias: Some(bias), ..base.named(format!("bias_{name}")) };
    let terms = |shape: &[usize]| Operand::new(DType::F32, shape, Fill::normal(3, 1.0));
    let hiding = Fill::normal(4, 1.0).except(f64::NEG_INFINITY, |[_, _, query, key]| query % 50 == 3 || key < 130);
    let mut cases = vec![
        masked("expanded", blocky_mask(&full, 5).stored(Storage::Expanded(0b11))),
        masked("transposed", blocky_mask(&full, 6).stored(Storage::Transposed)),
        Case { prepared: true, ..masked("documents", Operand::mask(&full[2..], |at| at[2] / 100 == at[3] / 100)) },
        biased("hiding", Operand::new(DType::F32, &full[2..], hiding)),
        biased("bfloat16", Operand { dtype: DType::Bf16, ..terms(&full) }),
        biased("transposed", terms(&full).stored(Storage::Transposed)),
        Case { extra_gradients: false, ..biased("without_gradient", terms(&full)) },
    ];
    let broadcasts: [(&str, &[usize]); 5] = [
        ("full", &full),
        ("shared", &[queries, keys]),
        ("keys", &[batch, 1, 1, keys]),
        ("queries", &[heads, queries, 1]),
        ("scalar", &[1]),
    ];
    for (seed, (name, shape)) in (7..).zip(broadcasts) {
        let mask = masked(name, blocky_mask(shape, seed));
        cases.extend([Case { prepared: true, ..mask.named("prepared") }, mask, biased(name, terms(shape))]);
    }
    cases
}

fn passes(base: &Case) -> Vec<Case> {
    let repeated = Case { deterministic: true, repeats: 1, ..base.named("deterministic") };
    vec![
        base.named("plain"),
        Case { layout: Layout::Bhsd, ..base.named("bhsd") },
        Case { kv_heads: 1, ..base.named("one_kv_head") },
        Case { lse: false, ..base.named("output_only").forward_only() },
        Case { backprop: Backprop::FromLse, ..base.named("from_lse").causal().lengths(base.keys, base.queries) },
        Case { grad_lse: Some(Fill::normal(12, 3.0)), ..base.named("grad_lse") },
        Case { kv_heads: 1, ..repeated.named("grouped").causal() },
        repeated,
    ]
}

pub fn cases() -> Vec<Case> {
    let all = |base: Case| [geometry, scores, masks_and_biases, passes].map(|group| group(&base)).concat();
    let small = all(Case::new("feature", [2, 135, 2, 64]).lengths(135, 150));
    let mut cases: Vec<_> = small.iter().flat_map(|case| [case.typed(DType::Bf16), case.typed(DType::F32)]).collect();
    cases.extend(all(Case::new("tiles", [2, 520, 2, 64]).lengths(520, 700)));
    // Large enough for a GPU to skip its blocks. Its first rows see no key at 0.
    let causal = Fill::by(|[.., query, key]| if key <= query && query > 70 { 0.0 } else { -3.3e38 });
    let bias = Some(Operand::new(DType::Bf16, &[2104, 2104], causal));
    cases.push(Case { bias, kv_heads: 4, extra_gradients: false, ..Case::new("float_mask", [2, 2104, 16, 64]) });
    cases
}
