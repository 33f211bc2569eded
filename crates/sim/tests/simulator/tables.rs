//! Runs an operation's table of cases on a simulated chip.

use undivided_cases::{Checked, is_quick, run};
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};

/// A quick run takes every so many cases.
pub fn thinning() -> usize {
    if is_quick() { 7 } else { 1 }
}

pub fn passes_on(table: Vec<impl Checked>, name: &str, model: Chip, multiprocessors: u32) {
    let cases: Vec<_> = table.into_iter().step_by(thinning()).collect();
    run(name, &cases, || Planned::like(model, simulator(multiprocessors), multiprocessors, true)).assert_passed();
}
