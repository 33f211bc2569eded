//! The accuracy rule of softmax and add can fail.

use undivided_core::rowwise::{Pass, Softmax};
use undivided_core::{DType, View};
use undivided_reference::{Coverage, Memory, judge_rows};

const LAST: Softmax = Softmax { dim: -1, log: false, algorithm: None };

fn dense(address: u64, shape: &[usize]) -> View {
    View::contiguous("a tensor", address, DType::F32, shape).unwrap()
}

/// What the rule has against `out` as the softmax of zeros.
fn failure(shape: &[usize], out: &[f32], coverage: Coverage) -> Option<String> {
    let (x, out): (_, Vec<u8>) = (vec![0; 4 * out.len()], out.iter().flat_map(|value| value.to_ne_bytes()).collect());
    let pass = Pass::softmax(LAST, &dense(0, shape), &dense(1 << 40, shape)).unwrap();
    judge_rows(&pass, &Memory::from_iter([(0, &x[..]), (1 << 40, &out[..])]), coverage).unwrap().failure
}

#[test]
fn a_wide_softmax_is_held_to_the_size_of_its_weights() {
    let of_all = |weight: f32| failure(&[400_000], &vec![weight; 400_000], Coverage::All);
    assert_eq!(of_all(2.5e-6), None);
    for wrong in [0.0, 2.5001e-6, f32::NAN, f32::INFINITY] {
        assert!(of_all(wrong).is_some_and(|text| text.contains("400000 of 400000 wrong")), "{wrong} passes");
    }
}

#[test]
fn a_sample_has_the_last_row_and_any_that_is_not_finite() {
    for (place, wrong) in [(1999, 0.4), (1001, f32::NAN)] {
        let mut out = [0.5; 2000];
        out[place] = wrong;
        let found = failure(&[1000, 2], &out, Coverage::Sampled { seed: 0, budget: 1 });
        assert!(found.is_some_and(|text| text.contains(&format!("row {}, column 1", place / 2))));
    }
}
