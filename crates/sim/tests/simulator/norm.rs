//! The norms, RoPE and their gradients, as the launches that the real planner makes.

use undivided_cases::Tier;
use undivided_cases::norm::table;
use undivided_cuda::plan::Chip;

use crate::tables::passes_on;

/// The rows are too few to fill it, so they are spread over more threads.
#[test]
fn cases_pass_on_a_large_chip() {
    passes_on(table(Tier::Tiny), "simulator (Hopper, 32 multiprocessors)", Chip::H100, 32);
}

/// Threads hold several vectors, and persistent blocks take several steps.
#[test]
fn cases_pass_on_one_multiprocessor() {
    passes_on(table(Tier::Tiny), "simulator (Ampere, 1 multiprocessor)", Chip::A100, 1);
}
