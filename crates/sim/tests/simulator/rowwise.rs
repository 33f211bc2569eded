//! Softmax, add and their gradients, as the launches that the real planner makes.

use undivided_cases::rowwise::{Case, table};
use undivided_cases::{Checked, Tier};
use undivided_core::DType;
use undivided_core::rowwise::{Algorithm, Softmax};
use undivided_cuda::plan::Chip;

use crate::attention::{Planned, simulator};
use crate::tables::passes_on;

/// A few rows leave most of it idle, so long ones are spread.
#[test]
fn cases_pass_on_a_large_chip() {
    passes_on(table(Tier::Tiny), "simulator (Hopper, 32 multiprocessors)", Chip::H100, 32);
}

/// Any rows fill it, so blocks take whole rows or loop over long parts.
#[test]
fn cases_pass_on_one_multiprocessor() {
    passes_on(table(Tier::Tiny), "simulator (Ampere, 1 multiprocessor)", Chip::A100, 1);
}

#[test]
fn a_long_row_takes_the_kernels_that_are_meant_for_it() {
    let ways = [
        (Chip::H100, None, "_c8"),
        (Chip::H100, Some(Algorithm::Row), "softmax_online_256x32"),
        (Chip::A100, None, "softmax_parts_256x32"),
    ];
    for (model, algorithm, name) in ways {
        let case = Case::softmax("long", DType::Bf16, &[1, 50_257], Softmax { dim: 1, log: false, algorithm });
        let mut backend = Planned::like(model, simulator(32), 32, false);
        assert_eq!(case.check(&mut backend).failures, [""; 0]);
        let first = backend.kernels[0].build().name;
        assert!(first.ends_with(name), "{first} is not {name}");
    }
}
