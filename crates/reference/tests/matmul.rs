//! The GEMM's accuracy rule tells right from wrong.

use undivided_core::attention::dropout::philox;
use undivided_core::matmul::Problem;
use undivided_core::{DType, View};
use undivided_reference::{Coverage, ExpectedMatmul, Memory, encode, rounded};

const A: u64 = 1 << 40;
const B: u64 = 2 << 40;
const OUT: u64 = 3 << 40;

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
    let expected = ExpectedMatmul::new(&problem, &memory, coverage).unwrap();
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
