//! The rule for norms passes what is right, and fails small errors.

use undivided_core::norm::{Backward, Call, Kind, Pass};
use undivided_core::{DType, View};
use undivided_reference::{Coverage, Memory, judge_norm};

const X: [f32; 4] = [40_000.0, 40_000.0, 40_002.0, 40_002.0];
const WEIGHT: [f32; 4] = [1.0, 2.0, 3.0, 4.0];
const GRAD: [f32; 4] = [4.0, 0.0, 0.0, 0.0];

/// Whether LayerNorm's output, dx and dweight pass.
fn verdicts(results: [[f32; 4]; 3]) -> Vec<bool> {
    let rows = [X, WEIGHT, GRAD].into_iter().chain(results);
    let bytes: Vec<u8> = rows.flatten().flat_map(f32::to_ne_bytes).collect();
    let [x, weight, grad, out, dx, dweight] =
        [0, 1, 2, 3, 4, 5].map(|row| View::contiguous("a row", 16 * row, DType::F32, &[4]).unwrap());
    let call = Call { weight: Some(weight), ..Call::new(x, Some(Kind::Layer), 0.0) };
    let backward = Backward { grad, grad_sum: None, dweight: Some(dweight), dbias: None };
    let memory: Memory = [(0, &bytes[..])].into_iter().collect();
    let passes = [Pass::forward(&call, &out, None), Pass::backward(&call, &backward, &dx)];
    let findings = passes.into_iter().flat_map(|pass| judge_norm(&pass.unwrap(), &memory, Coverage::All).unwrap());
    findings.map(|finding| finding.failure.is_none()).collect()
}

#[test]
fn each_result_is_held_to_its_own_bound_whatever_the_mean() {
    let right = [[-1.0, -2.0, 3.0, 4.0], [2.0, -2.0, 0.0, 0.0], [-4.0, 0.0, 0.0, 0.0]];
    assert_eq!(verdicts(right), [true; 3]);
    for (result, error) in (0..3).flat_map(|result| [2e-4, f32::NAN].map(|error| (result, error))) {
        let mut wrong = right;
        wrong[result][0] += error;
        assert_eq!(verdicts(wrong), [0, 1, 2].map(|at| at != result));
    }
}
