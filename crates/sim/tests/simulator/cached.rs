//! Attention over a cache, and merging, as the launches that the real planner makes.

use undivided_cases::cached::{Case, merge, table};
use undivided_cases::{Tier, run};
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};

fn passes_on(name: &str, model: Chip, multiprocessors: u32) {
    let step = if std::env::var_os("UNDIVIDED_QUICK").is_some() { 7 } else { 1 };
    let cases: Vec<Case> = table(Tier::Tiny).into_iter().step_by(step).collect();
    run(name, &cases, || Planned::like(model, simulator(multiprocessors), multiprocessors, false)).assert_passed();
}

/// Most sequences are cut into parts.
#[test]
fn cases_pass_on_a_large_chip() {
    passes_on("simulator (Hopper, 12 multiprocessors)", Chip::H100, 12);
}

/// Each block takes many sequences in turn, with few stages.
#[test]
fn cases_pass_on_a_small_card() {
    passes_on("simulator (99 KB, 2 multiprocessors)", Chip::RTX_4090, 2);
}

#[test]
fn merging_passes() {
    run("simulator", &merge::table(), || Planned::new(simulator(2), 2, false)).assert_passed();
}
