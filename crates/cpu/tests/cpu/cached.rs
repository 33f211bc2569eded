//! Attention over a cache, and merging, on each instruction set.

use undivided_cases::cached::{merge, random, table};
use undivided_cases::run;
use undivided_cpu::{Path, Runner};

use crate::{Cpu, paths, tier_for};

#[test]
fn the_table_passes_on_every_path() {
    for path in paths() {
        let cases = table(tier_for(path));
        run(path.name(), &cases, || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn merging_passes_on_every_path() {
    for path in paths() {
        run(path.name(), &merge::table(), || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn more_random_cases_pass() {
    let cases: Vec<_> = (1000..1250).map(random).collect();
    run("random", &cases, || Cpu::new(Runner::new(Path::best()))).assert_passed();
}
