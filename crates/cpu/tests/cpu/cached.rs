//! Attention over a cache, and merging, on each instruction set.

use undivided_cases::cached::{Case, merge, random, table, write};
use undivided_cases::run;
use undivided_core::DType;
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
fn dims_that_end_within_a_vector_pass_on_every_path() {
    let mut cases = Vec::new();
    for [dim, value_dim] in [[3, 5], [16, 17], [17, 16], [48, 47], [80, 80], [100, 100], [120, 72]] {
        // One row, four in registers and one more, and each side of where blocks are copied instead.
        for group in [1, 5, 8, 9] {
            for dtype in [DType::Bf16, DType::F16, DType::F32] {
                let case = Case::new(format!("{dim}, {value_dim}, {group}, {dtype}"), &[131, 1], [2 * group, 2, dim]);
                cases.push(Case { dtype, value_dim, ..case });
            }
        }
    }
    for path in paths() {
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
fn writing_by_slots_passes_on_every_path() {
    for path in paths() {
        run(path.name(), &write::table(), || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn more_random_cases_pass() {
    let cases: Vec<_> = (1000..1250).map(random).collect();
    run("random", &cases, || Cpu::new(Runner::new(Path::best()))).assert_passed();
}
