//! The GEMM's plans: what they choose, what they need, and that their kernels assemble.

use std::collections::BTreeMap;

use undivided_cases::is_quick;
use undivided_core::cross_entropy::{self, Options, Outputs};
use undivided_core::matmul::{Activation, Captured, GatedProblem, Gemm, Problem};
use undivided_core::{DType, View};
use undivided_cuda::plan::{self, Chip};

use crate::{MMA_CARDS, assert_plans_are_clean};

const LAYOUTS: [[bool; 2]; 4] = [[false, true], [false, false], [true, false], [true, true]];

/// Dense, with a and b transposed in memory or not.
fn gemm(dtype: DType, [rows, depth, columns]: [usize; 3], transposed: [bool; 2]) -> Gemm {
    let matrix = |at: u64, shape: [usize; 2], transposed: bool| {
        let strides = if transposed { [1, shape[0] as isize] } else { [shape[1] as isize, 1] };
        View::new("it", at << 44, dtype, &shape, &strides).unwrap()
    };
    let (a, b) = (matrix(1, [rows, depth], transposed[0]), matrix(2, [depth, columns], transposed[1]));
    Gemm::new(&Problem::matmul(&a, &b).unwrap(), &matrix(3, [rows, columns], false)).unwrap()
}

fn with_epilogue(gemm: Gemm, activation: Activation) -> Gemm {
    let mut gemm = capturing(gemm, Captured::Bias, gemm.dtype, [0, 1]);
    gemm.epilogue.activation = Some(activation);
    gemm
}

/// With a tensor that has these strides along rows and columns.
fn capturing(mut gemm: Gemm, which: Captured, dtype: DType, [row, column]: [isize; 2]) -> Gemm {
    gemm.epilogue[which] =
        View::new("it", (4 + which as u64) << 44, dtype, gemm.out.shape(), &[0, 0, row, column]).ok();
    gemm
}

/// The epilogues of the layers, and of the loss's gradient.
fn in_every_layer(plain: Gemm) -> Vec<Gemm> {
    use Captured::{Bias, Gate, Residual, Scale, Up};
    let (dtype, whole) = (plain.dtype, [plain.sizes.columns as isize, 1]);
    let with_second = |gemm: Gemm| Gemm { second: Some(plain.out.at(10 << 44)), ..gemm };
    let mut gated = with_second(capturing(plain, Gate, dtype, whole));
    gated.epilogue.activation = Some(Activation::Gelu);
    let mut wide = capturing(capturing(plain, Scale, DType::F32, [0, 0]), Residual, DType::F32, whole);
    wide.out.dtype = DType::F32;
    let mut gradient = capturing(plain, Up, dtype, whole);
    gradient.epilogue.activation = Some(Activation::Gelu);
    let scaled = capturing(capturing(plain, Bias, dtype, [0, 1]), Scale, DType::F32, [0, 1]);
    let everything = with_second(with_epilogue(capturing(scaled, Residual, dtype, whole), Activation::Gelu));
    vec![
        with_second(with_epilogue(plain, Activation::Gelu)),
        everything,
        gated,
        capturing(gated, Up, dtype, whole),
        gradient,
        wide,
    ]
}

/// The GEMMs alternate through the candidates whose tiles are `wanted`.
fn assert_candidates_are_clean(
    gemms: &[Gemm],
    wanted: fn([usize; 3]) -> bool,
    (chip, architecture): (Chip, &'static str),
) {
    let step = gemms.len() * if is_quick() { 40 } else { 1 };
    let plans = gemms.iter().enumerate().flat_map(|(turn, gemm)| {
        let candidates = plan::matmul_candidates(gemm, &chip, true).unwrap().into_iter();
        candidates.filter(move |(estimate, _)| wanted(estimate.tile)).skip(turn).step_by(step)
    });
    assert_plans_are_clean(plans.map(|(_, plan)| (plan, architecture)));
}

#[test]
fn hopper_gemms_assemble_cleanly() {
    let mut gemms = LAYOUTS.map(|layout| gemm(DType::Bf16, [4096; 3], layout)).to_vec();
    let odd = gemm(DType::F16, [4096, 4095, 4095], LAYOUTS[0]);
    gemms.extend([odd, with_epilogue(odd, Activation::Silu), with_epilogue(gemms[0], Activation::Gelu)]);
    assert_candidates_are_clean(&gemms, |_| true, (Chip::H100, "sm_90a"));
    let small = [[8, 8192, 4096], [256, 8192, 256], [8, 8192, 4095]].map(|sizes| gemm(DType::F16, sizes, LAYOUTS[0]));
    assert_candidates_are_clean(
        &[small, small.map(|small| with_epilogue(small, Activation::GeluTanh))].concat(),
        |_| true,
        (Chip::H100, "sm_90a"),
    );
}

/// Each of these fills the registers of its number of warpgroups.
#[test]
fn the_largest_tiles_fit_the_costliest_epilogue_with_every_store() {
    let [aligned, odd] = [4096, 4095].map(|columns| gemm(DType::F16, [4096, 4096, columns], LAYOUTS[0]));
    let transposed = Gemm { out: aligned.out.rearranged([0, 1, 3, 2].map(Some)), ..aligned };
    let gemms = [aligned, odd, transposed].map(|gemm| with_epilogue(gemm, Activation::Gelu));
    let is_largest = |[rows, columns, _]: [usize; 3]| [[128, 256], [192, 192], [256, 192]].contains(&[rows, columns]);
    assert_candidates_are_clean(&gemms, is_largest, (Chip::H100, "sm_90a"));
    let only_bias = [aligned, odd, transposed].map(|gemm| capturing(gemm, Captured::Bias, gemm.dtype, [0, 1]));
    assert_candidates_are_clean(&only_bias, |tile| tile == [256, 192, 64], (Chip::H100, "sm_90a"));
    let is_transposed = |[rows, columns, _]: [usize; 3]| columns == 256 && (176..=192).contains(&rows);
    assert_candidates_are_clean(&only_bias[..1], is_transposed, (Chip::H100, "sm_90a"));
}

#[test]
fn the_layers_epilogues_fit_the_largest_tiles() {
    let problems = [
        (DType::Bf16, 4096, (Chip::H100, "sm_90a")),
        (DType::Bf16, 4095, (Chip::H100, "sm_90a")),
        (DType::Bf16, 4096, MMA_CARDS[0]),
        (DType::F32, 4096, (Chip::H100, "sm_90a")),
    ];
    let mut plans = Vec::new();
    for (dtype, columns, (chip, architecture)) in problems {
        for gemm in in_every_layer(gemm(dtype, [4096, 4096, columns], LAYOUTS[0])) {
            // For each height of a tile and each schedule, the widest comes last.
            let candidates = plan::matmul_candidates(&gemm, &chip, true).unwrap().into_iter();
            let large = candidates.filter(|(it, _)| it.splits == 1 && it.tile[0] >= 128);
            let widest: BTreeMap<_, _> =
                large.map(|(it, plan)| ((it.tile[0], it.kernel.contains("pingpong")), plan)).collect();
            plans.extend(widest.into_values().map(|plan| (plan, architecture)));
        }
    }
    assert_plans_are_clean(plans.into_iter().step_by(if is_quick() { 40 } else { 1 }));
}

#[test]
fn clusters_that_split_k_assemble_cleanly() {
    let plain = gemm(DType::Bf16, [768, 8192, 1536], LAYOUTS[0]);
    let plans = in_every_layer(plain).into_iter().chain([plain]).flat_map(|gemm| {
        let candidates = plan::matmul_candidates(&gemm, &Chip::H100, true).unwrap().into_iter();
        let splitting = candidates.filter(|(it, _)| it.kernel.contains("cluster1x1x2") && it.tile[0] >= 128);
        let widest: BTreeMap<_, _> = splitting.map(|(it, plan)| (it.tile[0], (plan, "sm_90a"))).collect();
        assert!(!widest.is_empty());
        widest.into_values()
    });
    assert_plans_are_clean(plans.step_by(if is_quick() { 40 } else { 1 }));
}

#[test]
fn a_gated_layer_is_one_dual_gemm_that_assembles_cleanly() {
    for (rows, keeps) in [(8192, true), (8192, false), (4, false)] {
        let matrix = |at: u64, shape: [usize; 2]| View::contiguous("it", at << 44, DType::Bf16, &shape).unwrap();
        let (x, [gate, up]) = (matrix(1, [rows, 2048]), [2, 3].map(|at| matrix(at, [8192, 2048])));
        let results = [4, 5, 6].map(|at| matrix(at, [rows, 8192]));
        let problem = GatedProblem::new(&x, &gate, &up, Activation::Gelu).unwrap();
        let pass = problem.with_results(&results[0], &results[1], keeps.then_some(&results[2])).unwrap();
        assert_eq!(plan::gated(&pass, &Chip::H100, true).unwrap().launches.len(), 1);
        let candidates = plan::gated_candidates(&pass, &Chip::H100, true).unwrap().into_iter();
        let plans = candidates.filter(|(it, _)| !it.kernel.contains("1x2")).map(|(_, plan)| (plan, "sm_90a"));
        assert_plans_are_clean(plans.step_by(if is_quick() {
            40
        } else if keeps {
            1
        } else {
            3
        }));
    }
}

#[test]
fn the_loss_assembles_cleanly() {
    let plans = [(DType::Bf16, 128_256, None), (DType::F16, 50_257, Some(30.0)), (DType::F32, 1000, Some(30.0))].map(
        |(dtype, classes, softcap)| {
            let view = |at: u64, dtype, shape: &[usize]| View::contiguous("it", at << 44, dtype, shape).unwrap();
            let options = Options { softcap, label_smoothing: softcap.map_or(0.0, |_| 0.1), ..Options::default() };
            let (x, weight, target) =
                (view(1, dtype, &[8192, 2048]), view(2, dtype, &[classes, 2048]), view(3, DType::I64, &[8192]));
            let problem = cross_entropy::Problem::new(
                &x,
                &weight,
                softcap.map(|_| view(9, dtype, &[classes])).as_ref(),
                &target,
                options,
            )
            .unwrap();
            let (loss, workspace) =
                (problem.loss_layout().unwrap().at(4 << 44), problem.workspace_layout().unwrap().at(5 << 44));
            let sums = std::array::from_fn(|at| Some(problem.sum_layouts().unwrap()[at].at((6 + at as u64) << 44)));
            let steps = [sums, [None; 3]].map(|sums| problem.steps(&Outputs { loss, sums, workspace }, None).unwrap());
            steps.concat().into_iter().map(|step| (plan::cross_entropy(&step, &Chip::H100, true).unwrap(), "sm_90a"))
        },
    );
    assert_plans_are_clean(plans.into_iter().flatten().take(if is_quick() { 2 } else { usize::MAX }));
}

#[test]
fn mma_gemms_assemble_cleanly_for_every_card() {
    for (card, layout) in MMA_CARDS.into_iter().chain([(Chip::H100, "sm_90a")]).zip(LAYOUTS.into_iter().cycle()) {
        for dtype in [DType::F32, DType::Bf16].into_iter().filter(|&dtype| dtype == DType::F32 || card.0 != Chip::H100)
        {
            let odd = with_epilogue(gemm(dtype, [4096, 4096, 4095], layout), Activation::Gelu);
            assert_candidates_are_clean(&[gemm(dtype, [4096; 3], layout), odd], |_| true, card);
        }
    }
}

#[test]
fn scratch_is_at_most_a_copy_of_each_misaligned_operand_and_32_mb() {
    let sides = [1, 7, 16, 200, 1024, 2560, 50257];
    for sizes in sides
        .into_iter()
        .flat_map(|rows| sides.into_iter().flat_map(move |depth| sides.map(|columns| [rows, depth, columns])))
    {
        for (chip, transposed) in
            [Chip::H100, Chip::A100].into_iter().flat_map(|chip| LAYOUTS.map(|layout| (chip, layout)))
        {
            let padded = |shape: [usize; 2], transposed: bool| {
                let (rows, columns) = (shape[usize::from(transposed)], shape[usize::from(!transposed)]);
                if columns % 8 == 0 { 0 } else { 2 * rows * columns.next_multiple_of(64) }
            };
            let copies = padded([sizes[0], sizes[1]], transposed[0]) + padded([sizes[1], sizes[2]], transposed[1]);
            let plan = plan::matmul(&gemm(DType::Bf16, sizes, transposed), &chip, true).unwrap();
            assert!(plan.scratch_bytes <= copies + (32 << 20), "{sizes:?} {transposed:?}: {}", plan.scratch_bytes);
        }
    }
}

#[test]
fn a_misaligned_result_is_written_in_place() {
    let plan = plan::matmul(&gemm(DType::F16, [8192, 2560, 50257], LAYOUTS[0]), &Chip::H100, true).unwrap();
    assert_eq!((plan.launches.len(), plan.scratch_bytes), (1, 0));
}

#[test]
fn few_rows_and_few_tiles_fill_the_chip() {
    for sizes in [[1, 8192, 8192], [16, 14336, 4096], [128, 65536, 128]] {
        let estimate = plan::matmul_estimate(&gemm(DType::Bf16, sizes, LAYOUTS[0]), &Chip::H100).unwrap();
        assert!(estimate.waves > 0.45 && estimate.copied.is_empty(), "{sizes:?}: {estimate:?}");
    }
}

/// 1536 columns in tiles of 96 or 144 would straddle cache lines, and as many rows do not.
#[test]
fn the_problem_is_transposed_where_that_fills_the_chip() {
    let estimate = plan::matmul_estimate(&gemm(DType::F16, [1536; 3], LAYOUTS[1]), &Chip::H100).unwrap();
    assert!(estimate.kernel.ends_with("_transposed") && (0.95..=1.0).contains(&estimate.waves), "{estimate:?}");
}

/// Its loads would straddle cache lines, which costs more than a fuller last wave gains.
#[test]
fn no_odd_width_runs_across_the_rows_of_a_square() {
    for side in [3072, 5120, 8192] {
        let estimate = plan::matmul_estimate(&gemm(DType::F16, [side; 3], LAYOUTS[1]), &Chip::H100).unwrap();
        assert!(estimate.tile[1].is_multiple_of(64), "{side}: {estimate:?}");
    }
}
