//! Grouped GEMMs and mixtures of experts on each instruction set.

use undivided_cases::{Tier, experts, grouped, run};
use undivided_core::DType;
use undivided_core::matmul::GroupedAxis;
use undivided_cpu::Runner;

use crate::threads::EveryCount;
use crate::{Cpu, paths};

#[test]
fn grouped_gemms_pass_on_every_path() {
    let cases = [grouped::table(Tier::Tiny), grouped::random(1, 90)].concat();
    for path in paths() {
        run(path.name(), &cases, || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn experts_pass_on_every_path() {
    let cases = [experts::table(Tier::Tiny), experts::random(1, 60)].concat();
    for path in paths() {
        run(path.name(), &cases, || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn any_number_of_threads_gives_groups_the_same_bits() {
    let lengths = [1200, 3, 0, 300, 270, 1];
    let case = |axis| grouped::Case::new("threads", DType::Bf16, axis, (&lengths, 5), [130, 300]);
    run("threads", &[GroupedAxis::Rows, GroupedAxis::Depth].map(case), EveryCount::new).assert_passed();
}
