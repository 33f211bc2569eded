//! Softmax, add and their gradients on each instruction set.

use undivided_cases::rowwise::{random, table};
use undivided_cases::{Tier, run};
use undivided_cpu::{Path, Runner};

use crate::threads::EveryCount;
use crate::{Cpu, paths, tier_for};

#[test]
fn the_table_passes_on_every_path() {
    // AMX has no part in these.
    for path in paths().into_iter().filter(|&path| path != Path::AmxModel) {
        let cases = table(tier_for(path));
        run(path.name(), &cases, || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn more_random_cases_pass() {
    let cases: Vec<_> = (1000..1600).map(random).collect();
    run("random", &cases, || Cpu::new(Runner::new(Path::best()))).assert_passed();
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let is_shared =
        |name: &str| ["270001", "290000", "[4200, 65]", "[70000, 4]"].iter().any(|size| name.contains(size));
    let cases: Vec<_> = table(Tier::Tiny).into_iter().filter(|case| is_shared(&case.name)).collect();
    run("threads", &cases, EveryCount::new).assert_passed();
}
