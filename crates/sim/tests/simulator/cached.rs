//! Attention over a cache, and merging, as the launches that the real planner makes.

use undivided_cases::cached::{merge, table};
use undivided_cases::{Tier, run};
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};
use crate::tables::passes_on;

/// Most sequences are cut into parts.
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
fn merging_passes() {
    run("simulator", &merge::table(), || Planned::new(simulator(2), 2, false)).assert_passed();
}
