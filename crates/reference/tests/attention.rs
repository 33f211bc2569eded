//! The reference against calculus, and the rule against a small fused attention, right and wrong.

use undivided_core::attention::{Call, Causal, KeyRange, Problem, Seed, dropout};
use undivided_core::{DType, View};
use undivided_reference::{Coverage, Expectation, Finding, Memory, Output, Upstream, encode, rounded};

/// Contiguous tensors in one buffer.
#[derive(Default)]
struct Tensors(Vec<u8>);

impl Tensors {
    fn add(&mut self, dtype: DType, shape: &[usize], values: &[f64]) -> View {
        let view = View::contiguous("x", self.0.len() as u64, dtype, shape).unwrap();
        self.0.resize(self.0.len() + view.dense_bytes().next_multiple_of(8), 0);
        (0..view.elements()).for_each(|at| self.set(&view, at, values[at]));
        view
    }

    fn set(&mut self, view: &View, at: usize, value: f64) {
        let size = view.dtype.bytes();
        encode(view.dtype, value, &mut self.0[view.address as usize + at * size..][..size]);
    }

    fn memory(&self) -> Memory<'_> {
        [(0, self.0.as_slice())].into_iter().collect()
    }
}

fn normal(seed: u64, count: usize) -> Vec<f64> {
    let draw = |at| {
        let [radius, angle, ..] =
            dropout::philox(seed, [at as u32, 0, 0, 0]).map(|word| (word as f64 + 0.5) / 2f64.powi(32));
        (-2.0 * radius.ln()).sqrt() * (std::f64::consts::TAU * angle).cos()
    };
    (0..count).map(draw).collect()
}

fn index(shape: &[usize], at: usize) -> [usize; 4] {
    std::array::from_fn(|axis| at / shape[axis + 1..].iter().product::<usize>() % shape[axis])
}

#[test]
fn gradients_are_the_slopes_of_the_forward_pass() {
    const STEP: f64 = 1.0 / 4096.0;
    let mut tensors = Tensors::default();
    let shapes: [&[usize]; 8] =
        [&[2, 4, 4, 3], &[2, 6, 2, 3], &[2, 6, 2, 2], &[4, 1, 6], &[4], &[4], &[2, 4, 4, 2], &[2, 4, 4]];
    // On this grid, f32 holds each value and its two neighbours exactly.
    let values: Vec<Vec<_>> =
        (0..8).map(|seed| normal(seed, 200).iter().map(|x| (x / STEP).round() * STEP).collect()).collect();
    let [q, k, v, bias, sinks, alibi, grad, grad_lse] =
        std::array::from_fn(|at| tensors.add(DType::F32, shapes[at], &values[at]));
    let mask = tensors.add(DType::Bool, &[4, 6], &(0..24).map(|at| f64::from(at % 5 != 2)).collect::<Vec<_>>());
    let call = Call {
        key_range: Some(KeyRange {
            start: tensors.add(DType::I32, &[2], &[0.0, 1.0]),
            end: tensors.add(DType::I32, &[2], &[6.0, 5.0]),
        }),
        window: [2, 1],
        softcap: Some(1.5),
        alibi: Some(alibi),
        sinks: Some(sinks),
        mask: Some(mask),
        bias: Some(bias),
        dropout: 0.3,
        seed: Some(Seed::Value(5)),
        ..Call::new(q, k, v)
    };
    let problem = Problem::new(&call).unwrap();
    let loss = |tensors: &Tensors| {
        let forward = Expectation::forward(&problem, &tensors.memory(), Coverage::All).unwrap().tensors;
        let of_out = (0..64).map(|at| values[6][at] * forward[0].value(index(shapes[6], at)).unwrap());
        let of_lse = (0..32).map(|at| values[7][at] * forward[1].value([at / 16, at % 4, at / 4 % 4, 0]).unwrap());
        of_out.chain(of_lse).sum::<f64>()
    };
    let upstream = Upstream { grad, grad_lse: Some(grad_lse), dbias: true, dsinks: true };
    let gradients = Expectation::backward(&problem, &upstream, &tensors.memory(), Coverage::All).unwrap().tensors;
    for ((input, values), gradient) in [q, k, v, bias, sinks].iter().zip(&values).zip(gradients) {
        let (rows, mut largest) = (gradient.output.in_row_order(&problem, input), 0f64);
        for (at, value) in values[..input.elements()].iter().enumerate() {
            let [above, below, _] = [STEP, -STEP, 0.0].map(|step| {
                tensors.set(input, at, value + step);
                loss(&tensors)
            });
            let (slope, got) = ((above - below) / (2.0 * STEP), gradient.value(index(rows.shape(), at)).unwrap());
            assert!((slope - got).abs() < 1e-6, "{}[{at}] is {got}, the slope {slope}", gradient.output);
            largest = largest.max(got.abs());
        }
        assert!(largest > 0.1, "{} is too small to show anything", gradient.output);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    LastKeyMissed,
    WeightsTruncated,
    /// Weights are taken against another score than the largest, and divided by their sum after rounding.
    StaleMaximum,
    DeltaForgotten,
    Zeros,
    Unwritten,
}

/// One causal or full head as a fused kernel does it: f32 sums, weights rounded before they are normalised.
/// Gives out, the LSE, dq, dk and dv.
fn fused(dtype: DType, [q, k, v, grad]: &[Vec<f64>; 4], dim: usize, causal: bool, fault: Fault) -> [Vec<f64>; 5] {
    let (queries, keys, scale) = (q.len() / dim, k.len() / dim, (dim as f32).sqrt().recip());
    let round = |value: f32| rounded(dtype, value.into()) as f32;
    let row = |tensor: &[f64], at: usize| tensor[at * dim..][..dim].iter().map(|&x| x as f32).collect::<Vec<_>>();
    let dot = |one: &[f32], other: &[f32]| one.iter().zip(other).map(|(one, other)| one * other).sum::<f32>();
    let add = |sums: &mut [f32], at: usize, factor: f32, terms: &[f32]| {
        sums[at * dim..].iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term);
    };
    let [mut out, mut lse, mut dq, mut dk, mut dv] =
        [q.len(), queries, q.len(), k.len(), k.len()].map(|count| vec![0f32; count]);
    for (query, lse) in lse.iter_mut().enumerate() {
        let seen = if causal { (query + 1 + keys).saturating_sub(queries) } else { keys };
        let seen = seen - usize::from(fault == Fault::LastKeyMissed && query == queries - 1);
        let (own, grad) = (row(q, query), row(grad, query));
        let scores: Vec<_> = (0..seen).map(|key| scale * dot(&own, &row(k, key))).collect();
        let is_stale = fault == Fault::StaleMaximum;
        let shift = scores.iter().copied().take(if is_stale { 128 } else { seen }).fold(f32::MIN, f32::max);
        let rounded_sum = scores.iter().map(|score| round((score - shift).exp())).sum::<f32>();
        let sum = scores.iter().map(|score| (score - shift).exp()).sum::<f32>();
        *lse = shift + sum.ln();
        for (key, score) in scores.iter().enumerate() {
            let bits = (score - shift).exp().to_bits() & if fault == Fault::WeightsTruncated { !0xFFFF } else { !0 };
            add(&mut out, query, round(f32::from_bits(bits)) / if is_stale { rounded_sum } else { sum }, &row(v, key));
        }
        let stored: Vec<_> = out[query * dim..][..dim].iter().copied().map(round).collect();
        let delta = if fault == Fault::DeltaForgotten { 0.0 } else { dot(&grad, &stored) };
        for (key, score) in scores.iter().enumerate() {
            let weight = (score - *lse).exp();
            let dscore = scale * round(weight * (dot(&grad, &row(v, key)) - delta));
            add(&mut dq, query, dscore, &row(k, key));
            add(&mut dk, key, dscore, &own);
            add(&mut dv, key, round(weight), &grad);
        }
    }
    let mut results = [out, lse, dq, dk, dv].map(|sums| sums.into_iter().map(f64::from).collect::<Vec<_>>());
    for result in &mut results {
        match fault {
            Fault::Zeros => result.fill(0.0),
            Fault::Unwritten => *result.iter_mut().nth_back(333).unwrap() = f64::NAN,
            _ => {}
        }
    }
    results
}

/// Of k and v.
#[derive(Clone, Copy, Debug)]
enum Mean {
    Zero,
    Large,
    /// In one channel.
    Outlier,
}

fn judged(seed: u64, dtype: DType, shape: [usize; 3], mean: Mean, coverage: Coverage, fault: Fault) -> Vec<Finding> {
    let (causal, deviation) = (seed % 2 == 1, [1.0, 1.0, 2.5][seed as usize % 3]);
    let [queries, keys, dim] = shape;
    let (mut tensors, lengths) = (Tensors::default(), [queries, keys, keys, queries]);
    let values = std::array::from_fn(|which| {
        let mean = |at: usize| match mean {
            Mean::Large if matches!(which, 1 | 2) => 10.0,
            Mean::Outlier if matches!(which, 1 | 2) && at.is_multiple_of(dim) => 50.0,
            _ => 0.0,
        };
        let draws = normal(4 * seed + which as u64, lengths[which] * dim).into_iter().enumerate();
        draws.map(|(at, x)| rounded(dtype, deviation * x + mean(at))).collect::<Vec<_>>()
    });
    let [q, k, v, grad] = std::array::from_fn(|at| tensors.add(dtype, &[1, lengths[at], 1, dim], &values[at]));
    let call = Call { causal: if causal { Causal::BottomRight } else { Causal::No }, ..Call::new(q, k, v) };
    let problem = Problem::new(&call).unwrap();
    let likes = [q, problem.lse_layout().unwrap(), q, k, v];
    let results = fused(dtype, &values, dim, causal, fault);
    let views = likes.iter().zip(results).map(|(like, values)| tensors.add(like.dtype, like.shape(), &values));
    let (views, memory): (Vec<_>, _) = (views.collect(), tensors.memory());
    let upstream = Upstream { grad, grad_lse: None, dbias: false, dsinks: false };
    let passes = [
        Expectation::forward(&problem, &memory, coverage),
        Expectation::backward(&problem, &upstream, &memory, coverage),
    ];
    let expected = passes.into_iter().flat_map(|pass| pass.unwrap().tensors);
    expected.zip(views).map(|(expected, view)| expected.judge(&view, &memory).unwrap()).collect()
}

#[test]
fn right_results_pass_however_tiny_the_problem() {
    let mut nearest = 0f64;
    for seed in 0..30_000 {
        let [dtype, queries, keys, dim] = dropout::philox(seed, [0, 1, 0, 0]).map(|word| word as usize);
        let shape = [1 + queries % 3, [1, 2, 3, 5, 40, 65, 300][keys % 7], [1, 2, 8, 64][dim % 4]];
        let mean = [Mean::Zero, Mean::Zero, Mean::Large, Mean::Outlier][dim / 4 % 4];
        let dtype = [DType::F16, DType::Bf16, DType::F32][dtype % 3];
        for finding in judged(seed, dtype, shape, mean, Coverage::All, Fault::None) {
            assert_eq!(finding.failure, None, "seed {seed}, {dtype} {shape:?} {mean:?}");
            nearest = nearest.max(finding.allowance_used);
        }
    }
    println!("largest share of the allowance: {nearest}");
    assert!(nearest > 0.4, "the rule is far looser than it needs to be: {nearest}");
}

#[test]
fn wrong_results_fail_whether_sampled_or_not() {
    use Output::{Dk, Dq, Dv, Lse, Out};
    for coverage in [Coverage::All, Coverage::Sampled { seed: 3, budget: 1000 }] {
        for (dtype, fault, wrong) in [
            (DType::Bf16, Fault::None, &[][..]),
            (DType::F32, Fault::None, &[]),
            (DType::F16, Fault::LastKeyMissed, &[Out, Lse, Dq, Dk, Dv]),
            (DType::Bf16, Fault::WeightsTruncated, &[Out]),
            (DType::F32, Fault::WeightsTruncated, &[Out, Dq, Dk]),
            (DType::Bf16, Fault::DeltaForgotten, &[Dq, Dk]),
            (DType::Bf16, Fault::Zeros, &[Out, Lse, Dq, Dk, Dv]),
            (DType::Bf16, Fault::Unwritten, &[Out, Lse, Dq, Dk, Dv]),
        ] {
            let findings = judged(0, dtype, [700, 400, 64], Mean::Zero, coverage, fault);
            let failed: Vec<_> =
                findings.iter().filter(|found| found.failure.is_some()).map(|found| found.output).collect();
            assert_eq!(failed, wrong, "{dtype} {fault:?} {coverage:?}: {findings:#?}");
            assert!(findings.iter().all(|found| (found.checked_rows == found.rows) == (coverage == Coverage::All)));
        }
    }
}

#[test]
fn the_tail_tells_a_stale_maximum_from_the_true_one() {
    // These seeds have peaked scores.
    for seed in [2, 5, 8, 11] {
        let out = |fault| judged(seed, DType::Bf16, [1100, 1100, 64], Mean::Zero, Coverage::All, fault).swap_remove(0);
        let (right, stale) = (out(Fault::None), out(Fault::StaleMaximum));
        assert_eq!(right.failure, None);
        assert!(stale.allowance_used > 1.0 && stale.rms_ratio.unwrap() < 1.15, "{stale:?}");
    }
}

#[test]
fn large_means_pass_and_excuse_no_fault() {
    for (seed, mean) in (0..12).zip([Mean::Large, Mean::Outlier].into_iter().cycle()) {
        let dtype = [DType::Bf16, DType::F16, DType::F32][seed as usize / 4];
        let failed = |fault| {
            let findings = judged(seed, dtype, [300, 400, 64], mean, Coverage::All, fault);
            findings.iter().filter(|found| found.failure.is_some()).map(|found| found.output).collect::<Vec<_>>()
        };
        assert_eq!(failed(Fault::None), [], "seed {seed}");
        assert_eq!(failed(Fault::DeltaForgotten), [Output::Dq, Output::Dk], "seed {seed}");
    }
}
