//! Softmax, add and their gradients, as the launches that the real planner makes.

use undivided_cases::rowwise::{Case, table};
use undivided_cases::{Tier, run};
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};

fn passes_on(name: &str, model: Chip, multiprocessors: u32) {
    let step = if std::env::var_os("UNDIVIDED_QUICK").is_some() { 7 } else { 1 };
    let cases: Vec<Case> = table(Tier::Tiny).into_iter().step_by(step).collect();
    run(name, &cases, || Planned::like(model, simulator(multiprocessors), multiprocessors, false)).assert_passed();
}

/// A few rows leave most of it idle, so long ones are spread.
#[test]
fn cases_pass_on_a_large_chip() {
    passes_on("simulator (Hopper, 32 multiprocessors)", Chip::H100, 32);
}

/// Any rows fill it, so blocks take whole rows or loop over long parts.
#[test]
fn cases_pass_on_one_multiprocessor() {
    passes_on("simulator (Ampere, 1 multiprocessor)", Chip::A100, 1);
}
