//! The plans of attention that is allowed 8 bits: when they take them, and that their kernels assemble.

use undivided_cases::is_quick;
use undivided_core::attention::{Call, Causal, Forward, KeyRange, Offsets, Problem};
use undivided_core::{DType, View};
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::{self, Chip, Plan};

use crate::assert_plans_are_clean;

fn view(at: u64, dtype: DType, shape: &[usize]) -> View {
    View::contiguous("it", at << 48, dtype, shape).unwrap()
}

fn call(dtype: DType, shape: &[usize]) -> Call {
    let [q, k, v] = [1, 2, 3].map(|at| view(at, dtype, shape));
    Call { allows_8_bits: true, ..Call::new(q, k, v) }
}

fn planned(call: &Call, chip: &Chip, trains: bool) -> Plan {
    let problem = Problem::new(call).unwrap();
    let statistics = trains.then(|| problem.statistics_layout().unwrap().at(5 << 48));
    let pass = Forward::new(problem, &problem.output_layout().at(4 << 48), None, statistics.as_ref());
    plan::forward(&pass.unwrap(), chip, true).unwrap()
}

fn is_8_bit(plan: &Plan) -> bool {
    plan.launches.iter().any(|launch| matches!(launch.kernel, Variant::Forward(it) if it.is_8_bit()))
}

#[test]
fn eight_bits_are_taken_only_where_they_are_allowed_and_faster() {
    let long = call(DType::Bf16, &[1, 16384, 16, 128]);
    assert!(is_8_bit(&planned(&long, &Chip::H100, false)));
    assert!(!is_8_bit(&planned(&long, &Chip::H100, true)) && !is_8_bit(&planned(&long, &Chip::A100, false)));
    for other in [
        Call { allows_8_bits: false, ..long },
        Call { softcap: Some(30.0), ..long },
        Call { sinks: Some(view(6, DType::F32, &[16])), ..long },
        Call { scale: Some(-0.1), ..long },
        Call { window: [256, 0], ..long },
        Call { q: view(1, DType::Bf16, &[1, 1, 16, 128]), ..long },
        call(DType::Bf16, &[16, 512, 16, 128]),
        call(DType::Bf16, &[1, 16384, 16, 64]),
        call(DType::F32, &[1, 16384, 16, 128]),
    ] {
        assert!(!is_8_bit(&planned(&other, &Chip::H100, false)), "{other:?}");
    }
}

#[test]
fn eight_bit_kernels_assemble_cleanly() {
    let (list, dense) = (view(6, DType::I32, &[2]), call(DType::Bf16, &[2, 16384, 16, 128]));
    let padded = Call { key_range: Some(KeyRange { start: list, end: list }), ..dense };
    let packed = Call { offsets: Some(Offsets { queries: list, keys: list }), ..call(DType::F16, &[16384, 16, 128]) };
    let calls = [dense, padded, packed]
        .into_iter()
        .flat_map(|call| [call, Call { causal: Causal::BottomRight, ..call }, Call { window: [9000, 9000], ..call }]);
    assert_plans_are_clean(calls.take(if is_quick() { 1 } else { usize::MAX }).map(|call| {
        let plan = planned(&call, &Chip::H100, false);
        assert!(is_8_bit(&plan), "{call:?}");
        (plan, "sm_90a")
    }));
}
