//! The kernels of softmax and add, at the sizes where threads hold the most.

use undivided_cases::is_quick;
use undivided_core::rowwise::{Algorithm, Pass, Softmax};
use undivided_core::{DType, Error, View};
use undivided_cuda::plan::{self, Chip};

use crate::{MMA_CARDS, assert_plans_are_clean};

fn passes(dtype: DType, log: bool) -> Vec<Pass> {
    let dense = |shape: &[usize]| View::contiguous("a tensor", 1 << 40, dtype, shape).unwrap();
    let mut passes = Vec::new();
    let shapes: [(&[usize], i64); 8] = [
        (&[512, 4096], 1),
        (&[512, 131_072], 1),
        (&[512, 131_071], 1),
        (&[512, 262_143], 1),
        (&[2, 1 << 22], 1),
        (&[64, 256, 512], 1),
        (&[64, 512, 512], 1),
        (&[100_000, 64], 0),
    ];
    for (shape, dim) in shapes {
        let (x, options) = (dense(shape), Softmax { dim, log, algorithm: None });
        passes.extend([Pass::softmax(options, &x, &x), Pass::softmax_gradient(options, &x, &x, &x)]);
    }
    let (x, row, column) = (dense(&[4096, 50_257]), dense(&[50_257]), dense(&[4096, 1]));
    let forced = Softmax { dim: 1, log, algorithm: Some(Algorithm::Row) };
    passes.extend([Pass::softmax(forced, &x, &x), Pass::add(&x, if log { &row } else { &x }, &x)]);
    let sums = Pass::sums(&x, if log { row } else { column }.shape(), |layout| Ok::<_, Error>(*layout));
    passes.into_iter().map(Result::unwrap).chain(sums.unwrap()).collect()
}

#[test]
fn softmax_and_add_assemble_cleanly() {
    let hopper = (Chip::H100, "sm_90a");
    let turns = [
        (DType::Bf16, false, hopper),
        (DType::F32, true, hopper),
        (DType::F16, true, MMA_CARDS[0]),
        (DType::F32, false, MMA_CARDS[3]),
    ];
    let plans = turns.into_iter().flat_map(|(dtype, log, (chip, architecture))| {
        passes(dtype, log).into_iter().map(move |pass| (plan::rowwise(&pass, &chip).unwrap(), architecture))
    });
    assert_plans_are_clean(plans.take(if is_quick() { 4 } else { usize::MAX }));
}
