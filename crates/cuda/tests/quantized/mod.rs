//! The kernels that quantize, and the GEMMs with FP8 operands, assemble.

use undivided_cases::is_quick;
use undivided_cases::matmul::RECIPES;
use undivided_cases::quantized::{BY_ROW, BY_RUN, BY_SQUARE, BY_TENSOR, Blocks};
use undivided_core::matmul::{Activation, Captured, Epilogue, GatedProblem, Gemm, GroupedProblem, Problem};
use undivided_core::quantized::{Block, Operand, Pass, Quantize, Quantized};
use undivided_core::{DType, View};
use undivided_cuda::plan::{self, Chip, Estimate, Plan};

use crate::{MMA_CARDS, assert_plans_are_clean};

fn view(at: u64, dtype: DType, shape: &[usize]) -> View {
    View::contiguous("it", at << 44, dtype, shape).unwrap()
}

fn quantized(at: u64, shape: &[usize], blocks: Blocks, is_column_major: bool) -> Quantized {
    let [data, scale] = Quantize::layouts(&view(0, DType::Bf16, shape), blocks, is_column_major).unwrap();
    Quantized::new("it", &data.at(at << 44), &scale.at((at + 20) << 44)).unwrap()
}

fn operand(at: u64, shape: &[usize], blocks: Option<Blocks>) -> Operand {
    blocks.map_or((&view(at, DType::Bf16, shape)).into(), |blocks| quantized(at, shape, blocks, false).into())
}

#[test]
fn quantizing_assembles_cleanly() {
    let kinds: [&[Blocks]; 5] =
        [&[BY_ROW], &[BY_RUN], &[BY_TENSOR], &[BY_RUN, BY_SQUARE], &[BY_RUN, [Block::Of128, Block::One]]];
    let plans =
        [(DType::Bf16, 4096), (DType::F32, 4095), (DType::Bf16, 15_360)].into_iter().flat_map(|(dtype, side)| {
            kinds
                .into_iter()
                .zip([(Chip::H100, "sm_90a"), (Chip::H100, "sm_90a"), MMA_CARDS[0]].into_iter().cycle())
                .map(move |(blocks, (chip, architecture))| {
                    let results =
                        [0, 1].map(|at| blocks.get(at).map(|&it| quantized(2 + at as u64, &[side; 2], it, at == 1)));
                    let pass = Pass::Quantize(Quantize::new(&view(1, dtype, &[side; 2]), results).unwrap());
                    (plan::quantized(&pass, &chip).unwrap(), architecture)
                })
        });
    assert_plans_are_clean(plans.step_by(if is_quick() { 8 } else { 1 }));
}

/// Those that fill the registers.
fn largest(candidates: Vec<(Estimate, Plan)>) -> impl Iterator<Item = Plan> {
    let is_large = |it: &Estimate| it.tile[0] * it.tile[1] >= 128 * 128 && it.splits == 1 && !it.kernel.contains("1x2");
    candidates.into_iter().filter(move |(estimate, _)| is_large(estimate)).map(|(_, plan)| plan)
}

#[test]
fn the_largest_fp8_tiles_assemble_cleanly() {
    let (chip, mut plans, [out, other, third]) =
        (Chip::H100, Vec::new(), [3, 4, 5].map(|at| view(at, DType::Bf16, &[4096; 2])));
    let (vector, offsets) = (view(6, DType::Bf16, &[4096]), view(7, DType::I32, &[8]));
    let epilogue = Epilogue::new(Some(Activation::GeluTanh)).with(Captured::Residual, Some(other));
    let epilogue = epilogue.with(Captured::Bias, Some(vector)).with(Captured::Scale, Some(vector));
    for (turn, [of_x, of_weight]) in RECIPES.into_iter().take(if is_quick() { 1 } else { 5 }).enumerate() {
        let (x, weight) = (operand(1, &[4096; 2], of_x), operand(2, &[4096; 2], of_weight));
        let gemm = Gemm::new(&Problem::fused(x, weight, None, &epilogue).unwrap(), &out).unwrap();
        let gated = GatedProblem::new(x, weight, weight, Activation::Silu).unwrap();
        let gated = gated.with_results(&out, &other, Some(&third)).unwrap();
        let operands = [x, operand(2, &[8, 4096, 4096], of_weight).transposed()];
        let gathered = (turn % 2 == 1).then(|| (0, view(8, DType::I32, &[4096])));
        let grouped = GroupedProblem::trusted(operands, &offsets, gathered).unwrap().with_results(&out, None).unwrap();
        plans.extend(largest(plan::matmul_candidates(&gemm, &chip, true).unwrap()));
        plans.extend(largest(plan::gated_candidates(&gated, &chip, true).unwrap()));
        plans.extend(largest(plan::matmul_candidates(&grouped, &chip, true).unwrap()));
    }
    let step = if is_quick() { 20 } else { 3 };
    assert_plans_are_clean(plans.into_iter().step_by(step).map(|plan| (plan, "sm_90a")));
}

#[test]
fn few_rows_read_an_fp8_weight_where_it_lies() {
    for ((chip, architecture), blocks) in [((Chip::H100, "sm_90a"), BY_RUN), (MMA_CARDS[0], BY_SQUARE)] {
        let problem = Problem::linear(operand(1, &[16, 8192], None), operand(2, &[8192; 2], Some(blocks)), None, None);
        let gemm = Gemm::new(&problem.unwrap(), &view(3, DType::Bf16, &[16, 8192])).unwrap();
        assert!(plan::matmul_estimate(&gemm, &chip).unwrap().copied.is_empty());
        let whole = plan::matmul_candidates(&gemm, &chip, true).unwrap().into_iter().filter(|(it, _)| it.splits == 1);
        assert_plans_are_clean(whole.step_by(if is_quick() { 5 } else { 1 }).map(|(_, plan)| (plan, architecture)));
    }
}
