//! GEMMs, softmax, activations and add. `_native.pyi` gives their arguments' types.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use undivided::Algorithm;
use undivided::raw::{self, Softmax};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

#[pyfunction]
#[pyo3(signature = (framework, a, b, out=None))]
pub fn matmul<'py>(
    framework: &Bound<Framework>,
    a: &Tensor<'py>,
    b: &Tensor<'py>,
    out: Option<Tensor<'py>>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, a) = Operands::new(framework, "a", a)?;
    let out = operands.out(out, &a)?;
    let b = operands.input("b", b)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::matmul(&mut operands, &a, &b, out) }
}

#[pyfunction]
#[pyo3(signature = (framework, x, weight, bias, activation, out=None))]
pub fn linear<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    weight: &Tensor<'py>,
    bias: &Tensor<'py>,
    activation: Option<&str>,
    out: Option<Tensor<'py>>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let out = operands.out(out, &x)?;
    let (weight, bias) = (operands.input("weight", weight)?, operands.optional("bias", bias)?);
    // SAFETY: the views are of `operands`.
    unsafe { raw::linear(&mut operands, &x, &weight, bias.as_ref(), activation.map(str::parse).transpose()?, out) }
}

fn softmax_options(dim: i64, log: bool, algorithm: Option<&str>) -> PyResult<Softmax> {
    let algorithm = algorithm.map(|name| match name {
        "row" => Ok(Algorithm::Row),
        "online" => Ok(Algorithm::Online),
        _ => Err(PyValueError::new_err(format!(r#"expected algorithm to be "row", "online" or None, got {name:?}"#))),
    });
    Ok(Softmax { dim, log, algorithm: algorithm.transpose()? })
}

#[pyfunction]
#[pyo3(signature = (framework, x, dim, log, algorithm, out=None))]
pub fn softmax<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    dim: i64,
    log: bool,
    algorithm: Option<&str>,
    out: Option<Tensor<'py>>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let out = operands.out(out, &x)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::softmax(&mut operands, softmax_options(dim, log, algorithm)?, &x, out) }
}

#[pyfunction]
pub fn softmax_backward<'py>(
    framework: &Bound<Framework>,
    grad: &Tensor<'py>,
    out: &Tensor<'py>,
    dim: i64,
    log: bool,
    algorithm: Option<&str>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, out) = Operands::new(framework, "out", out)?;
    let grad = operands.input("grad", grad)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::softmax_backward(&mut operands, softmax_options(dim, log, algorithm)?, &grad, &out, None) }
}

#[pyfunction]
pub fn activate<'py>(framework: &Bound<Framework>, x: &Tensor<'py>, activation: &str) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    // SAFETY: the view is of `operands`.
    unsafe { raw::activate(&mut operands, activation.parse()?, &x, None, None) }
}

#[pyfunction]
pub fn activate_backward<'py>(
    framework: &Bound<Framework>,
    grad: &Tensor<'py>,
    x: &Tensor<'py>,
    activation: &str,
) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let grad = operands.input("grad", grad)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::activate(&mut operands, activation.parse()?, &x, Some(&grad), None) }
}

#[pyfunction]
#[pyo3(signature = (framework, x, y, out=None))]
pub fn add<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    y: &Tensor<'py>,
    out: Option<Tensor<'py>>,
) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let out = operands.out(out, &x)?;
    let y = operands.input("y", y)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::add(&mut operands, &x, &y, out) }
}

/// `grad` summed to `shape`, or None if there is nothing to sum.
#[pyfunction]
pub fn add_backward<'py>(
    framework: &Bound<Framework>,
    grad: &Tensor<'py>,
    shape: Vec<usize>,
) -> Outcome<Option<Tensor<'py>>> {
    let (mut operands, grad) = Operands::new(framework, "grad", grad)?;
    // SAFETY: the view is of `operands`.
    unsafe { raw::add_backward(&mut operands, &grad, &shape) }
}
