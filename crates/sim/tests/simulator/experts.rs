//! Grouped GEMMs and mixtures of experts.

use std::collections::BTreeSet;

use undivided_cases::{Checked, Tier, experts, grouped, is_quick};
use undivided_core::DType;
use undivided_core::experts::Arrangement;
use undivided_core::matmul::GroupedAxis;
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};
use crate::matmul::candidates_pass;
use crate::tables::{passes_on, thinning};

#[test]
fn grouped_gemms_pass_on_both_paths() {
    passes_on(grouped::table(Tier::Tiny), "simulator (Hopper, 2 multiprocessors)", Chip::H100, 2);
    let halves = grouped::table(Tier::Tiny).into_iter().filter(|case| case.dtype != DType::F32);
    passes_on(halves.collect(), "simulator (99 KB, 3 multiprocessors)", Chip::RTX_4090, 3);
}

#[test]
fn experts_pass_on_both_paths() {
    passes_on(experts::table(Tier::Tiny), "simulator (Hopper, 3 multiprocessors)", Chip::H100, 3);
    let halves = experts::table(Tier::Tiny).into_iter().filter(|case| case.dtype != DType::F32);
    passes_on(halves.step_by(2).collect(), "simulator (99 KB, 3 multiprocessors)", Chip::RTX_4090, 3);
}

#[test]
fn every_grouped_tile_and_cluster_passes() {
    let case = |axis, lengths: &[usize], others| grouped::Case {
        poisoned: Some(lengths[0]),
        ..grouped::Case::new("candidates", DType::Bf16, axis, (lengths, 7), others)
    };
    candidates_pass(&[case(GroupedAxis::Rows, &[330, 70], [72, 272])], Chip::H100, 2);
    candidates_pass(&[case(GroupedAxis::Rows, &[3, 0, 70, 1, 2], [136, 139])], Chip::H100, 2);
    candidates_pass(&[case(GroupedAxis::Depth, &[70, 3, 0], [136, 272])], Chip::H100, 2);
}

/// Each turn takes the next candidates of all six GEMMs.
#[test]
fn gathers_pass_with_every_schedule() {
    let (case, mut seen) = (experts::Case::new("candidates", DType::Bf16, [140, 2], [2, 136, 136]), BTreeSet::new());
    for turn in (0..24).step_by(thinning()) {
        let mut backend = Planned::like(Chip::H100, simulator(2), 2, turn % 3 > 0);
        backend.candidate = Some(turn);
        let failures = case.check(&mut backend).failures;
        assert!(failures.is_empty(), "{:?}: {failures:#?}", backend.kernels);
        let configs =
            backend.kernels.iter().filter_map(|it| if let Variant::Matmul(config) = it { Some(config) } else { None });
        seen.extend(configs.filter(|it| it.gathered().is_some()).map(|it| it.name()));
    }
    for part in [
        "cluster2x1_grouped_m_gather_a_dual",
        "pingpong_grouped_m_gather_a",
        "k_gather_a",
        "cluster1x2_grouped_k_gather_b",
    ] {
        assert!(is_quick() || seen.iter().any(|name| name.contains(part)), "no kernel has {part}: {seen:#?}");
    }
}

#[test]
fn the_rule_for_experts_notices_a_wrong_gate() {
    fn replace_gate(kernel: &mut Variant, is_backward: bool) {
        if let Variant::ExpertsGate(config, _) = kernel
            && config.backward.is_some() == is_backward
        {
            config.gate = "gelu".parse().unwrap();
        }
    }
    let plain = experts::Case::new("planted", DType::Bf16, [12, 2], [2, 24, 24]);
    let case = experts::Case { arrangement: Arrangement::Interleaved, ..plain };
    let failures = |change| {
        let mut backend = Planned::like(Chip::H100, simulator(2), 2, true);
        backend.change = change;
        case.check(&mut backend).failures.join("\n")
    };
    assert_eq!(failures(|_| {}), "");
    let (forward, backward) = (failures(|it| replace_gate(it, false)), failures(|it| replace_gate(it, true)));
    assert!(forward.starts_with("out at") && !forward.contains("gradient"), "{forward}");
    for name in ["x", "gate_up_weight", "down_weight", "expert_weights"] {
        assert!(backward.contains(&format!("the gradient of {name} at")), "{name} passed: {backward}");
    }
}
