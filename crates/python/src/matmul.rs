//! Matrix products. `_native.pyi` gives their arguments' types.

use pyo3::prelude::*;
use undivided::internal;
use undivided_core::matmul::{Problem, Product};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

/// Into `out`, or into a new tensor if that is None.
fn run<'py>(mut operands: Operands<'_, 'py>, problem: &Problem, out: &Tensor<'py>) -> Outcome<Tensor<'py>> {
    let (tensor, view) = match out.is_none() {
        true => operands.output(&problem.output_layout()?)?,
        false => (out.clone(), operands.in_place("out", out)?),
    };
    let product = Product::new(problem, &view)?;
    // SAFETY: the views are of tensors that are held here, on the stream's device, and `out` overlaps nothing.
    operands.run(|stream, scratch| unsafe { internal::matmul(&product, stream, scratch) })?;
    Ok(tensor)
}

#[pyfunction]
pub fn matmul<'py>(
    framework: &Bound<Framework>,
    a: &Tensor<'py>,
    b: &Tensor<'py>,
    out: &Tensor<'py>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, a) = Operands::new(framework.get(), "a", a)?;
    let problem = Problem::matmul(&a, &operands.input("b", b)?)?;
    run(operands, &problem, out)
}

#[pyfunction]
pub fn linear<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    weight: &Tensor<'py>,
    bias: &Tensor<'py>,
    activation: Option<&str>,
    out: &Tensor<'py>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework.get(), "x", x)?;
    let (weight, bias) = (operands.input("weight", weight)?, operands.optional("bias", bias)?);
    run(operands, &Problem::linear(&x, &weight, bias.as_ref(), activation.map(str::parse).transpose()?)?, out)
}
