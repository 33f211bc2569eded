//! Quantizing, and GEMMs with FP8 operands.

use undivided_cases::matmul::RECIPES;
use undivided_cases::quantized::{BY_ROW, BY_RUN, BY_SQUARE, BY_TENSOR, Blocks};
use undivided_core::matmul::{self, Activation, GatedProblem, Gemm, GroupedProblem};
use undivided_core::quantized::{Operand, Pass, Quantize, Quantized};
use undivided_core::{DType, Result, View, experts, norm};
use undivided_cuda::plan;

use super::experts::{as_one_plan, expert_ids};
use super::problems::{BF16, Problem, problem};
use super::tensors::Tensors;

fn operand(tensors: &mut Tensors, shape: &[usize], blocks: Option<Blocks>) -> Result<Operand> {
    let Some(blocks) = blocks else { return Ok((&tensors.random(BF16, shape)?).into()) };
    let [data, scale] = Quantize::layouts(&View::contiguous("x", 0, BF16, shape)?, blocks, false)?;
    Operand::new("x", &tensors.random(data.dtype, shape)?, Some(&tensors.random(scale.dtype, scale.shape())?))
}

fn quantize(blocks: &'static [Blocks]) -> Problem {
    problem(format!("scaled: quantize {blocks:?}"), move |tensors, chip, _| {
        let (x, mut results) = (tensors.random(BF16, &[1000, 2056])?, [None; 2]);
        for (at, &blocks) in blocks.iter().enumerate() {
            let [data, scale] = Quantize::layouts(&x, blocks, at == 1)?;
            results[at] = Some(Quantized::new("x", &tensors.result(data)?, &tensors.result(scale)?)?);
        }
        Ok(vec![plan::quantized(&Pass::Quantize(Quantize::new(&x, results)?), chip)?])
    })
}

fn quantizing_norm(shape: [usize; 2], kind: norm::Kind) -> Problem {
    problem(format!("scaled: {kind:?} {shape:?}"), move |tensors, chip, _| {
        let (x, residual) = (tensors.random(BF16, &shape)?, tensors.random(BF16, &shape)?);
        let [data, scale] = Quantize::layouts(&x, BY_ROW, false)?;
        let out = Quantized::new("x", &tensors.result(data)?, &tensors.result(scale)?)?;
        let call = norm::Call { residual: Some(residual), ..norm::Call::new(x, Some(kind), 1e-5) };
        Ok(vec![plan::norm(&norm::Pass::quantizing(&call, &out, Some(&tensors.result(x)?))?, chip)?])
    })
}

/// All steps as one plan. Its first GEMM gathers FP8 rows if it `is_fp8`, and otherwise widens the weights.
fn mixture(sizes @ [tokens, count, hidden, intermediate]: [usize; 4], is_fp8: bool) -> Problem {
    problem(format!("scaled: experts {sizes:?}, FP8 {is_fp8}"), move |tensors, chip, flags| {
        let (x, ids) = (tensors.random(BF16, &[tokens, hidden])?, expert_ids(tensors, tokens, count)?);
        let first = operand(tensors, &[count, 2 * intermediate, hidden], Some(BY_SQUARE))?;
        let second = operand(tensors, &[count, hidden, intermediate], Some(BY_SQUARE))?;
        let inputs = [x, first.data, second.data, ids, tensors.random(BF16, ids.shape())?];
        let plain = experts::Problem::new(inputs, "silu".parse()?);
        let problem = experts::Problem { scales: [first.scale, second.scale], is_fp8, ..plain };
        let forward = |out| experts::Pass::Forward { out, saved: None };
        let workspace = tensors.result(problem.workspace_layout(&forward(x))?)?;
        tensors.results.clear();
        as_one_plan(&problem.steps(&forward(tensors.result(problem.output_layout()?)?), &workspace)?, chip, flags)
    })
}

#[derive(Clone, Copy, Debug)]
enum Form {
    Linear,
    Gated,
    Grouped,
}

fn layer(sizes @ [rows, depth, columns]: [usize; 3], blocks: [Option<Blocks>; 2], form: Form) -> Problem {
    problem(format!("scaled: {form:?} {sizes:?}, {blocks:?}"), move |tensors, chip, flags| {
        let x = operand(tensors, &[rows, depth], blocks[0])?;
        let weight = operand(tensors, &[columns, depth], blocks[1])?;
        let out = tensors.result(View::contiguous("out", 0, BF16, &[rows, columns])?)?;
        Ok(vec![match form {
            Form::Linear => {
                plan::matmul(&Gemm::new(&matmul::Problem::linear(x, weight, None, None)?, &out)?, chip, flags)
            }
            Form::Gated => {
                let problem = GatedProblem::new(x, weight, weight, Activation::Silu)?;
                plan::gated(&problem.with_results(&out, &tensors.random(BF16, out.shape())?, None)?, chip, flags)
            }
            Form::Grouped => {
                let weights = operand(tensors, &[3, columns, depth], blocks[1])?.transposed();
                let offsets =
                    tensors.given(DType::I32, &[3], || [rows / 3, rows / 3, rows].map(|it| it as f64).into())?;
                plan::matmul(&GroupedProblem::new(x, weights, &offsets)?.with_results(&out, None)?, chip, flags)
            }
        }?])
    })
}

pub fn all() -> Vec<Problem> {
    let mut all = Vec::from([&[BY_ROW][..], &[BY_TENSOR], &[BY_RUN, BY_SQUARE]].map(quantize));
    for sizes in [[9, 2064, 1032], [300, 272, 1000], [1000, 1040, 2200], [4100, 1040, 4104]] {
        all.extend(RECIPES[..6].iter().map(|&blocks| layer(sizes, blocks, Form::Linear)));
        all.extend([Form::Gated, Form::Grouped].map(|form| layer(sizes, RECIPES[1], form)));
    }
    for shape in [[1001, 72], [1001, 3080], [37, 70_008]] {
        all.extend([norm::Kind::Rms, norm::Kind::Layer].map(|kind| quantizing_norm(shape, kind)));
    }
    for sizes in [[3, 140, 528, 384], [9, 140, 528, 384], [2001, 33, 528, 400], [3001, 6, 1040, 768]] {
        all.extend([false, true].map(|is_fp8| mixture(sizes, is_fp8)));
    }
    all
}
