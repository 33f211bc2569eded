//! GEMMs, with the plans that the planner chooses and with those that it passes over.

use undivided_cases::matmul::{Case, RECIPES, table};
use undivided_cases::{Checked, Storage, Tier};
use undivided_core::DType;
use undivided_core::matmul::Activation;
use undivided_cuda::plan::Chip;

use crate::attention::{NO_SUCH_CANDIDATE, Planned, simulator};
use crate::tables::{passes_on, thinning};

/// Most of it would idle, so the planner uses split-K.
#[test]
fn cases_pass_on_a_large_hopper_chip() {
    passes_on(table(Tier::Tiny), "simulator (Hopper, 16 multiprocessors)", Chip::H100, 16);
}

/// Each block takes several tiles.
#[test]
fn cases_pass_on_a_small_hopper_chip() {
    passes_on(table(Tier::Tiny), "simulator (Hopper, 2 multiprocessors)", Chip::H100, 2);
}

#[test]
fn cases_pass_in_99_kb() {
    passes_on(table(Tier::Tiny), "simulator (99 KB, 3 multiprocessors)", Chip::RTX_4090, 3);
}

/// The cases take turns through the candidates, which are in the same order for each. Some have no flags.
pub fn candidates_pass(cases: &[impl Checked], model: Chip, multiprocessors: u32) {
    candidates_pass_among("", cases, model, multiprocessors);
}

fn candidates_pass_among(among: &'static str, cases: &[impl Checked], model: Chip, multiprocessors: u32) {
    for (turn, candidate) in (0..).step_by(thinning()).enumerate() {
        let mut backend = Planned::like(model, simulator(multiprocessors), multiprocessors, turn % 5 > 0);
        (backend.candidate, backend.among) = (Some(candidate), among);
        let case = &cases[turn % cases.len()];
        let failures = case.check(&mut backend).failures;
        if candidate > 0 && failures == [NO_SUCH_CANDIDATE] {
            return;
        }
        assert!(failures.is_empty(), "{} with {:?}: {failures:#?}", case.name(), backend.kernels);
    }
}

fn in_every_layout(case: Case) -> Vec<Case> {
    [[false, true], [false, false], [true, false], [true, true]]
        .map(|[a, b]| case.clone().transposed([a, b, false]))
        .into()
}

#[test]
fn every_hopper_tile_and_cluster_passes() {
    let case = Case::new("candidates", DType::Bf16, [264, 136, 528]);
    let mut cases = in_every_layout(case.clone());
    cases.push(case.clone().with_epilogue(Some(DType::F32), None));
    cases.push(case.clone().transposed([false, true, false]).with_epilogue(Some(DType::Bf16), None));
    let misaligned = case.stored([Storage::Dense, Storage::Dense, Storage::Misaligned]);
    cases.push(misaligned.with_epilogue(Some(DType::Bf16), Some(Activation::Relu)));
    candidates_pass(&cases, Chip::H100, 2);
}

#[test]
fn every_split_and_every_plan_for_few_rows_passes() {
    candidates_pass(&in_every_layout(Case::new("split", DType::F16, [72, 328, 104]))[..3], Chip::H100, 12);
    candidates_pass(&in_every_layout(Case::new("few_rows", DType::F16, [24, 1000, 136]))[..2], Chip::H100, 6);
}

#[test]
fn clusters_split_k() {
    let case = |sizes| Case::new("cluster", DType::Bf16, sizes);
    let tall = case([136, 3080, 72]);
    let few = [case([3, 3080, 40]), case([40, 3088, 64]).in_fp8(RECIPES[1])];
    candidates_pass_among("1x1x2", &[tall.clone().transposed([true, false, false]), tall], Chip::H100, 4);
    for case in case([72, 3080, 120]).in_every_layer().into_iter().chain(few).step_by(thinning()) {
        candidates_pass_among("1x1x2", &[case], Chip::H100, 2);
    }
}

#[test]
fn every_mma_tile_passes_in_every_layout() {
    for dtype in [DType::F16, DType::F32] {
        for case in in_every_layout(Case::new("candidates", dtype, [136, 264, 136])).into_iter().step_by(thinning()) {
            candidates_pass(&[case], Chip::A100, 8);
        }
    }
}

/// Ragged, with several tiles for each block and an odd count of them for some.
#[test]
fn every_hopper_tile_passes_with_the_layers_epilogues() {
    let cases = Case::new("layers", DType::Bf16, [264, 72, 400]).in_every_layer();
    candidates_pass(&cases, Chip::H100, 2);
    for case in cases.into_iter().step_by(thinning()) {
        candidates_pass_among("pingpong", &[case], Chip::H100, 2);
    }
}

#[test]
fn the_loss_passes_on_both_paths() {
    let cases = || undivided_cases::cross_entropy::table(Tier::Tiny);
    passes_on(cases(), "simulator (Hopper, 4 multiprocessors)", Chip::H100, 4);
    passes_on(
        cases().into_iter().rev().step_by(2).collect(),
        "simulator (99 KB, 3 multiprocessors)",
        Chip::RTX_4090,
        3,
    );
}

#[test]
fn every_dual_gemm_passes() {
    let case = |sizes| Case::new("dual", DType::Bf16, sizes).gated(Activation::Silu);
    candidates_pass(&[case([264, 72, 200]), case([264, 72, 200]).transposed([true, true, false])], Chip::H100, 2);
    candidates_pass(&[case([200, 72, 139])], Chip::H100, 2);
    candidates_pass(&[case([9, 200, 139])], Chip::H100, 3);
}

#[test]
fn quantizing_passes_on_both_paths() {
    let cases = || undivided_cases::quantized::table(Tier::Tiny);
    passes_on(cases(), "simulator (Hopper, 4 multiprocessors)", Chip::H100, 4);
    passes_on(cases().into_iter().step_by(3).collect(), "simulator (99 KB, 3 multiprocessors)", Chip::RTX_4090, 3);
}

#[test]
fn every_fp8_tile_passes() {
    let case = |recipe: usize, rows| Case::new("candidates", DType::Bf16, [rows, 272, 272]).in_fp8(RECIPES[recipe]);
    candidates_pass(&[0, 1].map(|recipe| case(recipe, 264)), Chip::H100, 2);
    candidates_pass(&[case(1, 136).gated(Activation::Silu), case(1, 136).gated(Activation::Relu)], Chip::H100, 2);
    candidates_pass(&[4, 5].map(|recipe| case(recipe, 72)), Chip::H100, 8);
}
