//! Quantizing, and GEMMs with FP8 operands.

use undivided_cases::matmul::RECIPES;
use undivided_cases::quantized::{BY_ROW, BY_RUN, BY_SQUARE, BY_TENSOR, Blocks};
use undivided_core::matmul::{self, Activation, GatedProblem, Gemm, GroupedProblem};
use undivided_core::quantized::{Operand, Pass, Quantize, Quantized};
use undivided_core::{DType, Result, View};
use undivided_cuda::plan;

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
    all
}
