//! `matmul` and `linear` on each instruction set.

use undivided_cases::matmul::{Case, random, table};
use undivided_cases::{Tier, cross_entropy, run};
use undivided_core::DType;
use undivided_core::matmul::Activation;
use undivided_cpu::{Path, Runner};

use crate::threads::EveryCount;
use crate::{Cpu, paths};

/// Across the edges of the CPU's own blocks, slices and ways. Types and layouts take turns.
fn own_edges() -> Vec<Case> {
    let few = (1..=9).flat_map(|rows| [[rows, 133, 77], [70, 133, rows]]);
    let sizes = few.chain([[1100, 70, 40], [50, 2101, 300], [3, 8300, 130], [2, 1030, 2101], [300, 9, 300]]);
    // Split-K, on each microkernel.
    let sizes = sizes.chain([[33, 8201, 17], [20, 9001, 270], [2, 20_011, 9], [40, 16_400, 1]]);
    let mut cases = Vec::new();
    for (turn, sizes) in sizes.enumerate() {
        for layout in 0..4 {
            let dtype = [DType::Bf16, DType::F32, DType::F16][(turn + layout) % 3];
            let case =
                Case::new(&format!("cpu_{layout}"), dtype, sizes).transposed([layout > 1, layout % 2 == 1, false]);
            cases.push(if turn % 3 == 1 {
                case.with_epilogue(Some(dtype), Some(Activation::ALL[layout]))
            } else {
                case
            });
        }
    }
    cases
}

#[test]
fn the_table_passes_on_every_path() {
    let cases = [table(Tier::Tiny), own_edges()].concat();
    let paths = paths();
    let without_bf16 = paths.contains(&Path::Avx512).then_some((Path::Avx512, false));
    for (path, bf16_dot) in paths.into_iter().map(|path| (path, true)).chain(without_bf16) {
        run(path.name(), &cases, || Cpu::new(Runner { bf16_dot, ..Runner::new(path) })).assert_passed();
    }
}

#[test]
fn more_random_cases_pass() {
    run("random", &[random(2, 300, 40), random(3, 20, 300)].concat(), || Cpu::new(Runner::new(Path::best())))
        .assert_passed();
}

#[test]
fn any_number_of_threads_gives_the_same_bits() {
    let cases: Vec<_> = own_edges().into_iter().filter(|case| case.sizes.iter().any(|&size| size > 1000)).collect();
    run("threads", &cases, EveryCount::new).assert_passed();
}

#[test]
fn the_loss_passes_on_every_path() {
    let cases = [cross_entropy::table(Tier::Tiny), cross_entropy::random(1, 45)].concat();
    for path in paths() {
        run(path.name(), &cases, || Cpu::new(Runner::new(path))).assert_passed();
    }
}

#[test]
fn quantizing_passes_on_every_path() {
    for path in paths() {
        run(path.name(), &undivided_cases::quantized::table(Tier::Tiny), || Cpu::new(Runner::new(path)))
            .assert_passed();
    }
}
