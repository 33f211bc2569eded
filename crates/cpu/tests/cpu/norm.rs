//! The norms, RoPE and their gradients on each instruction set.

use undivided_cases::{Checked, Tier, norm, run};
use undivided_cpu::{Path, Runner};

use crate::threads::EveryCount;
use crate::{Cpu, paths, tier_for};

#[test]
fn the_table_passes_on_every_path_with_vectors() {
    for path in paths().into_iter().filter(|&path| path != Path::AmxModel) {
        run(path.name(), &norm::table(tier_for(path)), || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn random_norms_pass() {
    let cases: Vec<_> = (1000..1600).map(norm::random).collect();
    run("random norms", &cases, || Cpu::new(Runner::new(Path::best()))).assert_passed();
}

#[test]
fn the_gradients_of_parameters_have_the_same_bits_on_any_number_of_threads() {
    let mut cases = norm::table(Tier::Medium);
    cases.retain(|case| case.tier() == Tier::Medium);
    run("norms on threads", &cases, EveryCount::new).assert_passed();
}
