//! Validation, views, geometry and the dropout generator.

use proptest::prelude::*;
use undivided_core::attention::{
    Call, Causal, Forward, KeyRange, Layout, Offsets, Problem, Seed, Sequence, Window, dropout, mask_blocks,
};
use undivided_core::{DType, ErrorKind, Result, View};

fn view(dtype: DType, shape: &[usize]) -> View {
    View::contiguous("x", 0, dtype, shape).unwrap()
}

fn half(shape: &[usize]) -> View {
    view(DType::Bf16, shape)
}

fn plain() -> Call {
    let tensor = half(&[2, 4, 4, 64]);
    Call::new(tensor, tensor, tensor)
}

fn offsets(view: View) -> Option<Offsets> {
    Some(Offsets { queries: view, keys: view })
}

fn key_range(entries: usize) -> Option<KeyRange> {
    let start = view(DType::I32, &[entries]);
    Some(KeyRange { start, end: start.at(8) })
}

fn packed(entries: usize) -> Call {
    let tensor = half(&[8, 1, 64]);
    Call { offsets: offsets(view(DType::I32, &[entries])), ..Call::new(tensor, tensor, tensor) }
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{error:?} lacks one of {words:?}");
}

#[test]
fn bad_calls_name_the_argument_and_what_came() {
    let kv_heads = |heads| Call { k: half(&[2, 4, heads, 64]), v: half(&[2, 4, heads, 64]), ..plain() };
    let values: [(Call, &[&str]); 19] = [
        (Call { v: half(&[2, 7, 4, 64]), ..plain() }, &["expected v to have k's length 4, got 7"]),
        (kv_heads(0), &["the 0 KV heads, got 4"]),
        (kv_heads(3), &["the 3 KV heads, got 4"]),
        (Call { k: half(&[3, 4, 4, 64]), ..plain() }, &["k to have q's batch size 2, got 3"]),
        (Call { k: half(&[2, 4, 4, 32]), ..plain() }, &["head dim 64, got 32"]),
        (Call { v: half(&[2, 4, 4, 0]), ..plain() }, &["v to have a head dim", "got 0"]),
        (Call { q: half(&[4, 4, 64]), ..plain() }, &["q to have the 4 axes", "got shape [4, 4, 64]"]),
        (Call { scale: Some(f64::NAN), ..plain() }, &["scale", "NaN"]),
        (Call { scale: Some(1e60), ..plain() }, &["scale", "finite"]),
        (Call { softcap: Some(0.0), ..plain() }, &["softcap", "positive"]),
        (Call { window: [-2, 0], ..plain() }, &["window", "-2"]),
        (Call { causal: Causal::TopLeft, diagonal: Some(3), ..plain() }, &["diagonal", "got 3"]),
        (Call { dropout: 1.5, seed: Some(Seed::Value(0)), ..plain() }, &["dropout", "got 1.5"]),
        (Call { dropout: 0.5, ..plain() }, &["seed"]),
        (Call { alibi: Some(half(&[3])), ..plain() }, &["alibi", "[3]", "[4]"]),
        (Call { sinks: Some(half(&[2, 4])), ..plain() }, &["sinks", "[2, 4]"]),
        (Call { mask: Some(view(DType::Bool, &[3, 4])), ..plain() }, &["mask", "[3, 4]", "broadcast"]),
        (Call { key_range: key_range(3), ..plain() }, &["key_range", "3 entries"]),
        (Call { bias: Some(half(&[8, 8])), ..packed(2) }, &["bias", "packed"]),
    ];
    values.iter().for_each(|(call, words)| assert_refused(Problem::new(call), ErrorKind::Value, words));
    let types: [(Call, &[&str]); 4] = [
        (Call { v: view(DType::F32, &[2, 4, 4, 64]), ..plain() }, &["v to be bfloat16 like q, got float32"]),
        (Call { mask: Some(half(&[4, 4])), ..plain() }, &["mask to be bool, got bfloat16"]),
        (Call { bias: Some(view(DType::Bool, &[4, 4])), ..plain() }, &["bias", "got bool"]),
        (Call { offsets: offsets(view(DType::I64, &[2])), ..packed(2) }, &["cu_seqlens_q to be int32, got int64"]),
    ];
    types.iter().for_each(|(call, words)| assert_refused(Problem::new(call), ErrorKind::Type, words));
    let problem = Problem::new(&plain()).unwrap();
    assert_refused(Forward::new(problem, &half(&[2, 4, 4, 32]), None, None), ErrorKind::Value, &["out", "64"]);
}

#[test]
fn bad_lengths_are_named() {
    for (offsets, name, got) in
        [(&[0, 8, 16][..], "[2]", "got 16"), (&[0, 6, 4, 8], "[2]", "got 4"), (&[-1, 8], "[0]", "got -1")]
    {
        let sequences = Problem::new(&packed(offsets.len())).unwrap().list_sequences(|_| Ok(offsets.to_vec()));
        assert_refused(sequences, ErrorKind::Value, &[&format!("cu_seqlens_q{name}"), got]);
    }
    let padded = Problem::new(&Call { key_range: key_range(2), ..plain() }).unwrap();
    assert_refused(padded.list_sequences(|_| Ok(vec![0, 5])), ErrorKind::Value, &["key_range", "entry 1", "4 keys"]);
}

#[test]
fn bad_views_are_refused() {
    assert_refused(View::contiguous("q", 0, DType::F32, &[1; 5]), ErrorKind::Value, &["expected q", "got 5 axes"]);
    assert_refused(View::contiguous("q", 2, DType::F32, &[4]), ErrorKind::Value, &["multiple of 4"]);
    assert_refused(View::contiguous("q", 0, DType::F32, &[1 << 40; 2]), ErrorKind::Value, &["under 2^60 bytes"]);
    assert_refused(View::new("q", 0, DType::F32, &[3], &[isize::MIN]), ErrorKind::Value, &["under 2^60 bytes"]);
}

#[test]
fn the_output_has_the_stride_order_of_q() {
    let transposed = half(&[2, 5, 3, 64]).rearranged([0, 2, 1, 3].map(Some));
    let call = Call { layout: Layout::Bhsd, ..Call::new(transposed, transposed, half(&[2, 3, 5, 8])) };
    let out = Problem::new(&call).unwrap().output_layout();
    assert_eq!((out.shape(), out.strides()), (&[2, 3, 5, 8][..], &[120, 8, 24, 1][..]));
}

#[test]
fn addresses_follow_negative_and_broadcast_strides() {
    let mirrored = View::new("x", 100, DType::F32, &[1, 3], &[7, -2]).unwrap();
    assert_eq!(mirrored.broadcastable::<4>().address_of(&[9, 9, 9, 2]), 84);
    let expanded = View::new("mask", 0, DType::Bool, &[8, 130, 64], &[0, 64, 1]).unwrap();
    assert_eq!(mask_blocks::table_for(&expanded).unwrap().shape(), [1, 1, 3, 1]);
}

#[test]
fn a_padded_diagonal_ends_on_the_last_key_in_use() {
    let seen = |diagonal| {
        let call = Call { key_range: key_range(2), causal: Causal::BottomRight, diagonal, ..plain() };
        let problem = Problem::new(&call).unwrap();
        let sequence = problem.list_sequences(|view| Ok(vec![if view.address == 0 { 1 } else { 3 }; 2])).unwrap()[0];
        [0, 1, 2, 3].map(|query| sequence.keys_seen_by(query, problem.window).len())
    };
    assert_eq!(seen(None), [0, 0, 1, 2]);
    assert_eq!(seen(Some(0)), [0, 1, 2, 2]);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(0), ..Default::default() })]

    #[test]
    fn queries_and_keys_agree_on_who_sees_whom(
        (queries, keys, diagonal) in (0..20usize, 0..20usize, -25..25i64),
        [left, right] in [proptest::option::of(0..25u32), proptest::option::of(0..25u32)],
    ) {
        let sequence = Sequence { index: 0, batch: 0, query_start: 0, queries, key_start: 0, keys, diagonal };
        let (window, mut pairs) = (Window { left, right }, 0);
        for (query, key) in (0..queries).flat_map(|query| (0..keys).map(move |key| (query, key))) {
            let ahead = key as i64 - query as i64 - diagonal;
            let seen = left.is_none_or(|left| -ahead <= left.into()) && right.is_none_or(|right| ahead <= right.into());
            prop_assert_eq!(sequence.keys_seen_by(query, window).contains(&key), seen);
            prop_assert_eq!(sequence.queries_seeing(key, window).contains(&query), seen);
            pairs += u64::from(seen);
        }
        prop_assert_eq!(sequence.visible_pairs(window), pairs);
    }
}

/// Random123's known answers for Philox4x32-7.
#[test]
fn philox_gives_the_published_words() {
    assert_eq!(dropout::philox(0, [0; 4]), [0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48]);
    assert_eq!(dropout::philox(u64::MAX, [u32::MAX; 4]), [0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662]);
    let digits = dropout::philox(0x299f31d0_a4093822, [0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344]);
    assert_eq!(digits, [0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a]);
}

#[test]
fn every_weight_has_a_word_of_its_own() {
    let words = (0..4096).map(|at| dropout::word(1, at >> 11, at >> 10 & 1, at >> 5 & 31, at & 31));
    assert_eq!(words.collect::<std::collections::HashSet<_>>().len(), 4096);
}
