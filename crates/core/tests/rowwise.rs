//! Row-wise passes merge the axes that they can.

use undivided_core::rowwise::{Pass, Softmax};
use undivided_core::{DType, View};

const LAST: Softmax = Softmax { dim: -1, log: false, algorithm: None };

fn dense(address: u64, shape: &[usize]) -> View {
    View::contiguous("a tensor", address, DType::F32, shape).unwrap()
}

#[test]
fn axes_merge_where_every_view_allows() {
    let (x, row) = (dense(0, &[2, 3, 4, 5]), dense(0, &[5]));
    let shape = |pass: Pass| pass.inputs[0].shape().to_vec();
    assert_eq!(shape(Pass::softmax(LAST, &x, &x).unwrap()), [1, 1, 24, 5]);
    assert_eq!(shape(Pass::softmax(Softmax { dim: 1, ..LAST }, &x, &x).unwrap()), [1, 2, 20, 3]);
    assert_eq!(shape(Pass::add(&x, &x, &x).unwrap()), [1, 1, 1, 120]);
    assert_eq!(shape(Pass::add(&x, &row, &x).unwrap()), [1, 1, 24, 5]);
}
