//! Lengths, heads, head dims and strides.

use undivided_core::DType::{Bf16, F16, F32};
use undivided_core::attention::Layout;

use crate::{Backprop, Case, Fill, Operand, Storage};

fn lengths() -> Vec<Case> {
    let equal =
        [1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 385].map(|both| (both, both));
    let unequal = [(1, 300), (300, 1), (3, 1100), (64, 129), (129, 64), (128, 384), (384, 128), (177, 353)];
    let mut cases = Vec::new();
    for (turn, (queries, keys)) in equal.into_iter().chain(unequal).enumerate() {
        let case = Case::new(format!("length/{queries}x{keys}"), [1, 0, 1, [64, 128][turn % 2]]).lengths(queries, keys);
        let dtypes = [[Bf16, F32], [F32, F16], [F16, Bf16]][turn % 3];
        cases.extend([case.typed(dtypes[0]), case.named("causal").causal().typed(dtypes[1])]);
    }
    cases
}

fn heads_and_dims() -> Vec<Case> {
    let mut cases = Vec::new();
    for (heads, kv_heads, tokens) in [(4, 2, 140), (3, 1, 70), (6, 2, 33), (16, 1, 5), (14, 2, 1)] {
        let case = Case::new(format!("heads/{heads}_on_{kv_heads}"), [1, tokens, heads, 64]).lengths(tokens, 140);
        let case = Case { kv_heads, ..case };
        cases.extend([case.typed(F32), case.named("causal").causal(), case]);
    }
    let equal =
        [1, 2, 7, 8, 16, 24, 32, 46, 64, 72, 80, 96, 100, 128, 160, 192, 200, 255, 256].map(|both| (both, both));
    let unequal = [(192, 128), (64, 128), (128, 64), (256, 8), (1, 256), (40, 3)];
    for (dim, value_dim) in equal.into_iter().chain(unequal) {
        let case = Case { value_dim, ..Case::new(format!("dim/{dim}_{value_dim}"), [1, 140, 2, dim]) };
        cases.extend([case.typed(Bf16), case.typed(F32)]);
        if matches!((dim, value_dim), (64, 64) | (128 | 192, 128) | (256, 256)) {
            cases.extend([case.typed(F16), case.named("causal").causal(), case.named("causal").causal().typed(F16)]);
        }
    }
    for (dim, value_dim) in [(257, 257), (320, 320), (512, 512), (512, 64), (64, 400)] {
        let case = Case { value_dim, ..Case::new(format!("dim/{dim}_{value_dim}"), [1, 70, 2, dim]) };
        cases.extend([case.typed(Bf16), Case { kv_heads: 1, ..case.named("causal").causal().typed(F32) }]);
    }
    // What must happen once, or the same way, in all slices of a wide head's columns.
    let bias = Some(Operand::new(F32, &[50, 50], Fill::normal(3, 1.0)));
    cases.push(Case { bias, dropout: 0.25, ..Case::new("dim/384_384/bias_and_dropout", [1, 50, 2, 384]).typed(F16) });
    // Where several warps find the scores of one row.
    for (dim, dtype) in [(128, Bf16), (256, F32), (320, Bf16)] {
        let case = Case { kv_heads: 1, ..Case::new(format!("dim/{dim}_{dim}"), [2, 70, 2, dim]).typed(dtype) };
        let of_keys = Some(Operand::new(F32, &[1, 70], Fill::normal(4, 1.0)));
        cases.extend([
            case.named("packed").packed(&[75, 9], &[3, 133]).causal(),
            Case { softcap: Some(5.0), dropout: 0.25, ..case.named("softcap_and_dropout") },
            Case { bias: of_keys, deterministic: true, ..case.named("bias_of_keys") },
        ]);
    }
    cases
}

fn strides() -> Vec<Case> {
    use Storage::{Dense, Expanded, Mirrored, Misaligned, Reversed, Sliced, Transposed};
    let base = Case::new("strides", [2, 70, 3, 64]);
    let mut cases = Vec::new();
    for storage in [Sliced, Misaligned, Transposed, Reversed, Mirrored] {
        let case = base.named(format!("{storage:?}").to_lowercase());
        let inputs = Case { storages: [storage; 4], ..case.named("inputs") };
        let results = Case { result_storage: storage, grad_lse: Some(Fill::normal(1, 1.0)), ..case.named("results") };
        cases.extend([
            Case { layout: Layout::Bhsd, storages: [storage; 4], ..results.named("bhsd").typed(F32) },
            Case { storages: [storage; 4], ..results.named("packed").packed(&[40, 9], &[3, 70]) },
            inputs,
            results,
        ]);
    }
    for (name, storages) in [
        ("shared_keys", [Dense, Expanded(0b101), Expanded(0b101), Dense]),
        ("shared_queries", [Expanded(0b1), Dense, Dense, Dense]),
        ("grad_of_a_sum", [Dense, Dense, Dense, Expanded(0b1111)]),
        ("grad_transposed", [Dense, Dense, Dense, Transposed]),
        ("mixed", [Sliced, Misaligned, Reversed, Sliced]),
    ] {
        cases.push(Case { storages, ..base.named(name) });
    }
    cases.push(Case {
        storages: [Sliced; 4],
        result_storage: Sliced,
        dim: 46,
        value_dim: 70,
        ..base.named("odd_dims")
    });
    cases
}

/// Without a backward pass to follow, a GPU runs these with split-KV.
fn few_queries() -> Vec<Case> {
    let base = |name: &str, batch, queries, keys| {
        let case = Case::new(format!("few_queries/{name}"), [batch, 0, 4, 64]).lengths(queries, keys);
        Case { kv_heads: 1, ..case.forward_only() }
    };
    let of_heads = |deviation| Some(Operand::new(F32, &[4], Fill::normal(1, deviation)));
    let ranges = Some([vec![37, 100], vec![630, 100]]);
    vec![
        base("one", 1, 1, 1270),
        Case { layout: Layout::Bhsd, lse: false, ..base("causal", 1, 3, 1100).causal().typed(F32) },
        Case { key_range: ranges.clone(), ..base("key_range", 2, 2, 640).causal().typed(F32) },
        Case { key_range: ranges, diagonal: Some(500), ..base("diagonal", 2, 4, 640).causal().typed(F32) },
        Case { window: [1000, 0], softcap: Some(3.0), alibi: of_heads(0.01), ..base("window", 1, 2, 1200) },
        Case { sinks: of_heads(3.0), dim: 46, value_dim: 20, ..base("sinks", 1, 1, 1200).typed(F32) },
        Case { storages: [Storage::Misaligned; 4], result_storage: Storage::Reversed, ..base("strides", 1, 1, 1200) },
        Case { storages: [Storage::Expanded(0b1); 4], ..base("shared", 2, 1, 640).typed(F32) },
        Case { backprop: Backprop::FromLse, ..base("from_lse", 1, 2, 1270) },
        Case { heads: 32, kv_heads: 8, dim: 128, value_dim: 128, ..base("many_rows", 2, 40, 9000).causal() },
    ]
}

/// Decoding steps with a padding mask or a bias. The padding covers whole splits, or all keys.
fn few_masked_queries() -> Vec<Case> {
    const KEYS: usize = 637;
    let base = |name: &str, queries| {
        let case = Case::new(format!("few_queries/masked/{name}"), [2, 0, 4, 64]).lengths(queries, KEYS);
        Case { kv_heads: 1, ..case.forward_only() }
    };
    let is_padding = |pads: [usize; 2]| move |[batch, _, _, key]: [usize; 4]| key < pads[batch];
    let padding = |pads| Some(Operand::mask(&[2, 1, 1, KEYS], move |at| !is_padding(pads)(at)));
    let additive =
        |dtype, low, pads| Some(Operand::new(dtype, &[2, 1, 1, KEYS], Fill::all(0.0).except(low, is_padding(pads))));
    let with_nan =
        |case: Case| case.with(|case| case.fills[1] = case.fills[1].clone().except(f64::NAN, |[_, key, ..]| key < 200));
    let scattered = |shape: &[usize]| Operand::mask(shape, |[b, h, q, key]| (key + 2 * b + 3 * h + 5 * q) % 7 < 4);
    let terms = |dtype, shape: &[usize]| Operand::new(dtype, shape, Fill::normal(5, 2.0));
    let (bf16_min, scores) = (-255.0 * 2f64.powi(120), [2, 4, 3, KEYS]);
    vec![
        Case { mask: padding([301, 200]), ..with_nan(base("padding", 1)) },
        Case { mask: padding([KEYS, KEYS - 1]), ..base("empty_row", 1) },
        Case { bias: additive(Bf16, f64::NEG_INFINITY, [KEYS, 200]), ..with_nan(base("minus_infinity", 1)) },
        Case { bias: additive(Bf16, bf16_min, [KEYS, 301]), ..base("lowest_bf16", 1) },
        Case { bias: additive(F32, f32::MIN.into(), [301, KEYS]), ..base("lowest_f32", 1).typed(F32) },
        Case { mask: Some(scattered(&scores)), bias: Some(terms(Bf16, &scores)), ..base("every_axis", 3).causal() },
        Case {
            mask: Some(scattered(&[3, KEYS]).stored(Storage::Reversed)),
            bias: Some(terms(F32, &[4, 1, KEYS]).stored(Storage::Mirrored)),
            kv_heads: 2,
            key_range: Some([vec![37, 100], vec![630, 100]]),
            ..base("key_range", 3).typed(F32)
        },
        Case {
            batch: 1,
            heads: 1,
            value_dim: 256,
            mask: Some(scattered(&[1, 1200])),
            ..base("wide", 1).lengths(1, 1200)
        },
        Case { bias: Some(terms(F32, &[4, 5, KEYS])), ..base("two_warps", 5).typed(F32) },
        Case {
            heads: 32,
            kv_heads: 8,
            dim: 128,
            value_dim: 128,
            mask: Some(scattered(&[2, 1, 16, 9001])),
            bias: Some(terms(Bf16, &[32, 16, 9001])),
            ..base("many_rows", 16).lengths(16, 9001)
        },
    ]
}

/// Enough rows for the RMS rule; then enough tiles for many waves, and for stream-K.
fn large() -> Vec<Case> {
    let mut cases = Vec::new();
    for (shape, kv_heads, dtype) in [
        ([1, 300, 2, 128], 2, Bf16),
        ([1, 1000, 2, 64], 2, F16),
        ([1, 1100, 2, 128], 1, Bf16),
        ([1, 900, 2, 256], 2, Bf16),
        ([1, 2100, 1, 64], 1, F32),
        ([1, 1536, 24, 128], 24, Bf16),
        ([3, 1999, 14, 64], 2, F16),
        ([2, 2500, 5, 256], 5, F16),
        ([1, 1300, 3, 512], 1, Bf16),
        ([1, 4100, 4, 128], 2, F32),
        ([1, 7001, 3, 128], 3, Bf16),
        ([150, 130, 8, 64], 4, Bf16),
    ] {
        let name = format!("size/{}", shape.map(|extent| extent.to_string()).join("x"));
        let case = Case { kv_heads, ..Case::new(name, shape) }.typed(dtype);
        cases.extend([case.named("causal").causal(), case]);
    }
    let wide = |name: &str| Case::new(format!("size/{name}"), [2, 4000, 8, 128]);
    let ragged: Vec<_> = (0..300).map(|at| at * at * 7 % 411).collect();
    let short: Vec<_> = (0..5000).map(|at| at % 7).collect();
    cases.extend([
        Case { window: [700, -1], ..wide("window").causal() },
        Case { key_range: Some([vec![0, 1111], vec![1500, 4000]]), backprop: Backprop::FromLse, ..wide("key_range") },
        Case { value_dim: 128, dim: 192, kv_heads: 2, ..wide("dim_192_128").causal() },
        Case { kv_heads: 2, ..wide("few_queries").lengths(3, 30000) },
        wide("few_keys").lengths(9000, 3),
        Case { heads: 2, kv_heads: 2, ..wide("ragged").packed(&ragged, &ragged).causal() },
        Case { heads: 2, kv_heads: 1, ..wide("short_sequences").packed(&short, &short) },
        // Long enough for dQaccum, with each of its register budgets.
        Case { dim: 64, value_dim: 64, ..wide("dim_64_dropout").with(|case| case.dropout = 0.1) },
        Case { dim: 96, value_dim: 96, ..wide("dim_96").causal() },
        Case { dim: 32, value_dim: 32, softcap: Some(5.0), ..wide("dim_32_softcap") },
        Case { dim: 64, value_dim: 64, ..wide("dim_64_packed").packed(&[4500, 3001], &[4500, 3001]) },
        wide("packed").packed(&[4500, 3001], &[4500, 3001]).causal(),
        Case { deterministic: true, repeats: 19, ..Case::new("size/deterministic", [2, 2048, 4, 64]) },
        Case { deterministic: true, repeats: 3, kv_heads: 2, ..wide("deterministic_grouped").causal() },
        Case { deterministic: true, repeats: 3, dim: 64, value_dim: 64, ..wide("deterministic_dim_64") },
    ]);
    cases
}

pub fn cases() -> Vec<Case> {
    [lengths(), heads_and_dims(), strides(), few_queries(), few_masked_queries(), large()].concat()
}
