//! Attention over a cache, and merging, on each instruction set.

use undivided_cases::cached::{merge, random, table};
use undivided_cases::{Tier, run};
use undivided_cpu::{Path, Runner};

use crate::Cpu;

#[test]
fn the_tables_pass_on_every_path() {
    let quick = std::env::var_os("UNDIVIDED_QUICK").is_some();
    for path in Path::available().into_iter().take(if quick { 1 } else { usize::MAX }) {
        let cases = table(if path == Path::best() && !quick { Tier::Medium } else { Tier::Tiny });
        run(path.name(), &cases, || Cpu::new(Runner::new(path))).assert_passed();
        run(path.name(), &merge::table(), || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn more_random_cases_pass() {
    let cases: Vec<_> = (1000..1250).map(random).collect();
    run("random", &cases, || Cpu::new(Runner::new(Path::best()))).assert_passed();
}
