//! The plans of grouped GEMMs and of mixtures of experts.

use undivided_cases::experts::CLAMPED;
use undivided_cases::is_quick;
use undivided_core::experts::{Arrangement, Pass, Problem, Step};
use undivided_core::matmul::GroupedProblem;
use undivided_core::{DType, View};
use undivided_cuda::kernels::Variant;
use undivided_cuda::plan::{self, Chip, Plan};

use crate::{MMA_CARDS, assert_plans_are_clean};

fn view(at: u64, dtype: DType, shape: &[usize]) -> View {
    View::contiguous("it", at << 44, dtype, shape).unwrap()
}

/// Qwen3-30B-A3B's block.
fn block(dtype: DType, tokens: usize) -> Problem {
    let (ids, weights) = (view(4, DType::I64, &[tokens, 8]), view(5, DType::F32, &[tokens, 8]));
    let layers = [view(2, dtype, &[128, 1536, 2048]), view(3, dtype, &[128, 2048, 768])];
    Problem::new([view(1, dtype, &[tokens, 2048]), layers[0], layers[1], ids, weights], "gelu".parse().unwrap())
}

fn steps(problem: &Problem, trains: bool) -> Vec<Step> {
    let (out, saved) = (problem.output_layout().unwrap().at(6 << 44), problem.saved_layout().unwrap().at(7 << 44));
    let layouts = problem.gradient_layouts().into_array();
    let gradients = std::array::from_fn(|at| layouts[at].map(|it| it.at((10 + at as u64) << 44))).into();
    let passes =
        [Pass::Forward { out, saved: trains.then_some(saved) }, Pass::Backward { grad: out, saved, gradients }];
    let steps = |pass: &Pass| problem.steps(pass, &problem.workspace_layout(pass).unwrap().at(8 << 44)).unwrap();
    passes[..1 + usize::from(trains)].iter().flat_map(steps).collect()
}

fn plans(problem: &Problem, trains: bool, chip: &Chip) -> Vec<Plan> {
    steps(problem, trains).iter().map(|step| plan::experts(step, chip, true).unwrap()).collect()
}

#[test]
fn experts_assemble_cleanly() {
    let plain = block(DType::Bf16, 8192);
    let like_gpt_oss = Problem {
        gate_up_weight: view(2, DType::Bf16, &[128, 2048, 1536]).rearranged([0, 2, 1].map(Some)),
        gate_up_bias: Some(view(20, DType::Bf16, &[128, 1536])),
        down_bias: Some(view(21, DType::Bf16, &[128, 2048])),
        gate: CLAMPED.parse().unwrap(),
        arrangement: Arrangement::Interleaved,
        ..plain
    };
    let hopper = (Chip::H100, "sm_90a");
    let problems = [
        (plain, hopper),
        (like_gpt_oss, hopper),
        (block(DType::F16, 8192), hopper),
        (block(DType::F32, 8192), hopper),
        (plain, MMA_CARDS[0]),
    ];
    let all = problems
        .into_iter()
        .take(if is_quick() { 1 } else { problems.len() })
        .flat_map(|(problem, (chip, target))| plans(&problem, true, &chip).into_iter().map(move |plan| (plan, target)));
    assert_plans_are_clean(all);
}

#[test]
fn every_grouped_tile_assembles_cleanly() {
    let steps = [steps(&block(DType::Bf16, 8192), true), steps(&block(DType::F16, 9), false)].concat();
    let candidates = steps.iter().flat_map(|step| match step {
        Step::Gemm(gemm) => plan::matmul_candidates(gemm, &Chip::H100, true).unwrap(),
        Step::Gated(pass) => plan::gated_candidates(pass, &Chip::H100, true).unwrap(),
        _ => Vec::new(),
    });
    // Clusters need no more registers, so the widest tiles stand for them.
    let candidates = candidates.filter(|(it, _)| it.cluster == 1 || it.tile[0] * it.tile[1] == 128 * 256);
    assert_plans_are_clean(candidates.step_by(if is_quick() { 40 } else { 1 }).map(|(_, plan)| (plan, "sm_90a")));
}

#[test]
fn a_decoding_step_is_two_or_four_launches_with_no_copy() {
    for (tokens, expected) in [(1, 2), (2, 2), (8, 4), (64, 4)] {
        let plan = plans(&block(DType::Bf16, tokens), false, &Chip::H100).into_iter().reduce(Plan::then).unwrap();
        assert_eq!((plan.launches.len(), plan.scratch_bytes), (expected, 0));
        assert_plans_are_clean([(plan, "sm_90a")].into_iter());
    }
    let (chip, target) = MMA_CARDS[0];
    assert_plans_are_clean(plans(&block(DType::F32, 1), false, &chip).into_iter().map(|plan| (plan, target)));
}

#[test]
fn a_grouped_gemm_copies_nothing_and_checks_its_offsets() {
    let (x, offsets) = (view(1, DType::Bf16, &[65_536, 2048]), view(3, DType::I32, &[128]));
    for (a, b) in [(x, view(2, DType::Bf16, &[128, 2048, 1536])), (x.rearranged([1, 0].map(Some)), x)] {
        let problem = GroupedProblem::new(&a, &b, &offsets).unwrap();
        let gemm = problem.with_results(&problem.output_layout().unwrap().at(4 << 44), None).unwrap();
        let plan = plan::matmul(&gemm, &Chip::H100, true).unwrap();
        assert_eq!((plan.launches.len(), plan.scratch_bytes), (2, 0));
        assert_plans_are_clean([(plan, "sm_90a")].into_iter());
    }
}

#[test]
fn few_tokens_fill_the_chip_and_many_take_large_tiles() {
    let tiles = |tokens, trains| {
        let launches = plans(&block(DType::Bf16, tokens), trains, &Chip::H100).into_iter().flat_map(|it| it.launches);
        let configs =
            launches.filter_map(|it| if let Variant::Matmul(config) = it.kernel { Some(config) } else { None });
        configs.map(|config| config.tile()).collect::<Vec<_>>()
    };
    for ([_, width], columns) in tiles(9, false).into_iter().zip([1536, 2048]) {
        assert!(56 * columns / width >= Chip::H100.multiprocessors as usize / 2, "tiles of {width} columns");
    }
    let large = tiles(8192, true);
    assert!(large.len() == 6 && large.iter().all(|[rows, columns]| rows * columns >= 128 * 128), "{large:?}");
}
