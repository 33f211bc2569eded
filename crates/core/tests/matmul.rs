//! The matrix product's checks, and that its rule tells right from wrong.

use std::collections::HashSet;

use proptest::prelude::*;
use undivided_core::attention::dropout::philox;
use undivided_core::matmul::{Activation, Problem, Product};
use undivided_core::reference::{Coverage, ExpectedProduct, Memory, encode, rounded};
use undivided_core::{DType, ErrorKind, View};

const A: u64 = 1 << 40;
const B: u64 = 2 << 40;
const OUT: u64 = 3 << 40;

fn dense(address: u64, shape: &[usize]) -> View {
    View::contiguous("it", address, DType::F32, shape).unwrap()
}

#[test]
fn shapes_are_those_of_torch() {
    let rows: [[&[usize]; 3]; 7] = [
        [&[3], &[3], &[]],
        [&[2, 3], &[3], &[2]],
        [&[3], &[3, 4], &[4]],
        [&[3], &[5, 3, 4], &[5, 4]],
        [&[6, 5, 2, 3], &[3], &[6, 5, 2]],
        [&[6, 1, 2, 3], &[5, 3, 4], &[6, 5, 2, 4]],
        [&[0, 2, 0], &[1, 0, 4], &[0, 2, 4]],
    ];
    for [a, b, out] in rows {
        assert_eq!(Problem::matmul(&dense(A, a), &dense(B, b)).unwrap().output_layout().unwrap().shape(), out);
    }
}

#[test]
fn errors_name_the_cause() {
    let (a, b) = (dense(A, &[4, 4]), dense(B, &[4, 4]));
    let into = |out: View| Product::new(&Problem::matmul(&a, &b).unwrap(), &out).map(drop);
    let rows = [
        (Problem::matmul(&a, &dense(B, &[5, 4])).map(drop), "a has 4 (shape [4, 4]) but b has 5"),
        (Problem::matmul(&dense(A, &[2, 4, 4]), &dense(B, &[3, 4, 4])).map(drop), "2 meets 3"),
        (Problem::matmul(&dense(A, &[]), &b).map(drop), "a has no axes"),
        (Problem::linear(&a, &dense(B, &[4, 5]), None, None).map(drop), "weight has 5"),
        (Problem::linear(&a, &b, Some(&dense(B, &[3])), None).map(drop), "bias has shape [3]"),
        (into(dense(OUT, &[4, 5])), "it must be [4, 4]"),
        (into(dense(B + 60, &[4, 4])), "out overlaps b"),
        (into(View::new("out", OUT, DType::F32, &[4, 4], &[3, 1]).unwrap()), "overlaps itself"),
        ("tanh".parse::<Activation>().map(drop), "relu, gelu, gelu_tanh, silu"),
    ];
    for (result, words) in rows {
        let error = result.unwrap_err();
        assert!(error.kind() == ErrorKind::Value && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn an_even_batch_that_shares_b_becomes_rows() {
    let sizes = |a: View| {
        let problem = Problem::linear(&a, &dense(B, &[7, 3]), None, None).unwrap();
        let sizes = Product::new(&problem, &problem.output_layout().unwrap().at(OUT)).unwrap().sizes;
        (sizes.batch, sizes.rows)
    };
    assert_eq!(sizes(dense(A, &[2, 5, 4, 3])), ([1, 1], 40));
    assert_eq!(sizes(dense(A, &[5, 1, 3])), ([1, 1], 5));
    assert_eq!(sizes(View::new("a", A, DType::F32, &[5, 4, 3], &[15, 3, 1]).unwrap()), ([1, 5], 4));
}

#[test]
fn columns_of_one_matrix_lie_apart() {
    let columns = |first: u64| View::new("it", A + 4 * first, DType::F32, &[9, 4], &[8, 1]).unwrap();
    assert!(!columns(0).may_overlap(&columns(4)) && columns(0).may_overlap(&columns(3)));
}

proptest! {
    #[test]
    fn no_overlap_is_missed(axes in [(1..5usize, -9..10isize), (1..5, -9..10), (1..5, -9..10), (1..5, -9..10)], offset in 0..20u64) {
        let view = |at, axes: &[(usize, isize)]| {
            let view = View::new("it", at, DType::F32, &[axes[0].0, axes[1].0], &[axes[0].1, axes[1].1]).unwrap();
            let places = (0..view.elements()).map(|at| view.address_of(&[at / axes[1].0, at % axes[1].0]));
            (view, places.collect::<HashSet<_>>())
        };
        let ((one, its), (other, others)) = (view(A, &axes[..2]), view(A + 4 * offset, &axes[2..]));
        prop_assert!(one.may_overlap(&other) || its.is_disjoint(&others));
        prop_assert!(one.may_overlap_itself() || its.len() == one.elements());
    }

    #[test]
    fn slopes_are_derivatives(x in -8.0..8.0f64) {
        for activation in Activation::ALL.into_iter().filter(|_| x.abs() > 1e-5) {
            let quotient = (activation.apply(x + 1e-6) - activation.apply(x - 1e-6)) / 2e-6;
            prop_assert!((quotient - activation.slope(x)).abs() < 1e-7, "{activation}");
        }
    }
}

#[test]
fn activations_have_their_known_values() {
    for (activation, value) in Activation::ALL.into_iter().zip([0.0, -0.158655254, -0.158808009, -0.268941421]) {
        assert!((activation.apply(-1.0) - value).abs() < 1e-9 && activation.apply(f64::NAN).is_nan(), "{activation}");
    }
}

/// Whether the rule passes the product whose element at a row and a column is `sum` of the pairs of its factors.
fn passes(dtype: DType, coverage: Coverage, sum: impl Fn([usize; 2], &[[f32; 2]]) -> f32) -> bool {
    const SHAPE: [usize; 2] = [96, 1024];
    let [side, depth] = SHAPE;
    let value = |seed, at: usize| rounded(dtype, f64::from(philox(seed, [at as u32; 4])[0] as i32) / 1e9) as f32;
    let [a, b] = [1, 2].map(|seed| (0..side * depth).map(|at| value(seed, at)).collect::<Vec<_>>());
    let element = |at: usize| {
        let pairs: Vec<_> = (0..depth).map(|term| [a[at / side * depth + term], b[at % side * depth + term]]).collect();
        sum([at / side, at % side], &pairs)
    };
    let stored = [&a, &b, &(0..side * side).map(element).collect()].map(|values| {
        let mut bytes = vec![0; values.len() * dtype.bytes()];
        bytes.chunks_mut(dtype.bytes()).zip(values).for_each(|(bytes, &value)| encode(dtype, value.into(), bytes));
        bytes
    });
    let memory: Memory = [A, B, OUT].into_iter().zip(stored.iter().map(Vec::as_slice)).collect();
    let [x, weight] = [A, B].map(|address| View::contiguous("it", address, dtype, &SHAPE).unwrap());
    let problem = Problem::linear(&x, &weight, None, None).unwrap();
    let expected = ExpectedProduct::new(&problem, &memory, coverage).unwrap();
    assert_eq!(expected.sampled, coverage != Coverage::All);
    expected.judge(&problem.output_layout().unwrap().at(OUT), &memory).unwrap().failure.is_none()
}

#[test]
fn the_rule_takes_f32_sums_and_nothing_coarser() {
    let plain = |pairs: &[[f32; 2]]| pairs.iter().map(|[a, b]| a * b).sum::<f32>();
    for dtype in [DType::F16, DType::Bf16, DType::F32] {
        assert!(passes(dtype, Coverage::All, |_, pairs| plain(pairs)));
        assert!(!passes(dtype, Coverage::All, |at, pairs| plain(&pairs[usize::from(at[0] == 70)..])));
        let halves =
            |_, pairs: &[_]| pairs.chunks(512).map(|half| rounded(DType::F16, plain(half).into())).sum::<f64>();
        assert!(!passes(dtype, Coverage::All, |at, pairs| halves(at, pairs) as f32));
    }
    let tf32 = |value: f32| f32::from_bits((value.to_bits() + 0x1000) & !0x1FFF);
    assert!(!passes(DType::F32, Coverage::All, |_, pairs| pairs.iter().map(|&[a, b]| tf32(a) * tf32(b)).sum()));

    let sample = Coverage::Sampled { seed: 3, budget: 0 };
    assert!(passes(DType::F32, sample, |_, pairs| plain(pairs)));
    assert!(!passes(DType::F32, sample, |at, pairs| if at.map(|at| at / 12) == [3, 5] { 0.0 } else { plain(pairs) }));
    assert!(!passes(DType::F32, sample, |at, pairs| if at == [40, 41] { f32::NAN } else { plain(pairs) }));
}
