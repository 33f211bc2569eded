//! Attention over a cache, and merging, as the launches that the real planner makes.

use undivided_cases::cached::{merge, table, write};
use undivided_cases::{Checked, Tier, check, run};
use undivided_cuda::kernels::{Scheduler, Variant};
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, cases, simulator};
use crate::tables::{passes_on, thinning};

/// Most sequences are split (split-KV).
#[test]
fn cases_pass_on_a_large_chip() {
    passes_on(table(Tier::Tiny), "simulator (Hopper, 12 multiprocessors)", Chip::H100, 12);
}

/// Each block takes many sequences in turn, with few stages.
#[test]
fn cases_pass_on_a_small_card() {
    passes_on(table(Tier::Tiny), "simulator (99 KB, 2 multiprocessors)", Chip::RTX_4090, 2);
}

#[test]
fn prompts_take_whole_tiles() {
    let cases: Vec<_> = table(Tier::Tiny).into_iter().filter(|case| case.name.starts_with("prompt/")).collect();
    assert!(cases.len() > 10);
    for case in cases.into_iter().step_by(thinning()) {
        let mut backend = Planned::new(simulator(2), 2, true);
        assert_eq!(case.check(&mut backend).failures, [""; 0], "{}", case.name);
        let is_whole =
            |kernel: &Variant| matches!(kernel, Variant::Forward(it) if it.scheduler == Scheduler::WholeTiles);
        assert!(backend.kernels.iter().any(is_whole), "{}: it takes split-KV; the case needs other sizes", case.name);
    }
}

/// On a real chip, forward passes with few queries take these kernels.
#[test]
fn few_queries_use_split_kv() {
    let cases: Vec<_> = cases().into_iter().filter(|case| case.name.starts_with("few_queries/")).collect();
    for case in cases {
        let mut backend = Planned::new(simulator(132), 132, true);
        assert_eq!(check(&case, &mut backend).failures, [""; 0], "{}", case.name);
        let is_cut = backend.kernels.iter().any(|kernel| matches!(kernel, Variant::Combine(..)));
        assert!(is_cut, "{}: it takes the forward kernels; the case needs more keys", case.name);
    }
}

#[test]
fn writing_by_slots_passes() {
    for chip in [Chip::H100, Chip::RTX_4090] {
        run("simulator", &write::table(), || Planned::like(chip, simulator(2), 2, false)).assert_passed();
    }
}

#[test]
fn merging_passes() {
    run("simulator", &merge::table(), || Planned::new(simulator(2), 2, false)).assert_passed();
}
