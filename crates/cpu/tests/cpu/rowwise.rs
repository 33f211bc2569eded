//! Softmax, add and their gradients on each instruction set.

use undivided_cases::rowwise::{random, table};
use undivided_cases::{Tier, run};
use undivided_cpu::{Path, Runner};

use crate::Cpu;
use crate::threads::EveryCount;

#[test]
fn the_table_passes_on_every_path() {
    let quick = std::env::var_os("UNDIVIDED_QUICK").is_some();
    for path in Path::available().into_iter().take(if quick { 1 } else { usize::MAX }) {
        let cases = table(if path == Path::best() && !quick { Tier::Medium } else { Tier::Tiny });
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
