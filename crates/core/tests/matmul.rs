//! Validation of matmul problems.

use std::collections::HashSet;

use proptest::prelude::*;
use undivided_core::matmul::{Activation, Gemm, Problem};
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
    let into = |out: View| Gemm::new(&Problem::matmul(&a, &b).unwrap(), &out).map(drop);
    let rows = [
        (Problem::matmul(&a, &dense(B, &[5, 4])).map(drop), "got 4 in a of shape [4, 4] and 5 in b"),
        (
            Problem::matmul(&dense(A, &[2, 4, 4]), &dense(B, &[3, 4, 4])).map(drop),
            "broadcast, got a of shape [2, 4, 4] and b of shape [3, 4, 4]",
        ),
        (Problem::matmul(&dense(A, &[]), &b).map(drop), "a to have at least one axis"),
        (Problem::linear(&a, &dense(B, &[4, 5]), None, None).map(drop), "5 in weight"),
        (
            Problem::linear(&a, &b, Some(&dense(B, &[3])), None).map(drop),
            "bias of shape [4] for weight's [4, 4], got [3]",
        ),
        (into(dense(OUT, &[4, 5])), "out of shape [4, 4], got [4, 5]"),
        (into(dense(B + 60, &[4, 4])), "overlaps b"),
        (into(View::new("out", OUT, DType::F32, &[4, 4], &[3, 1]).unwrap()), "no internal overlap"),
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
        let sizes = Gemm::new(&problem, &problem.output_layout().unwrap().at(OUT)).unwrap().sizes;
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
}
