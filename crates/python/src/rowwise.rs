//! Softmax, add and their gradients. `_native.pyi` gives their arguments' types.

use pyo3::prelude::*;
use undivided::{Algorithm, Error, ErrorKind, internal};
use undivided_core::rowwise::{Pass, Softmax, add_layout, softmax_layout};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

/// The views must be of tensors that the caller holds, on the operands' device, and the outputs new.
fn run(operands: &Operands, pass: &Pass) -> Outcome<()> {
    // SAFETY: each function below sees to that.
    operands.run(|stream, scratch| unsafe { internal::rowwise(pass, stream, scratch) })
}

fn options(dim: i64, log: bool, algorithm: Option<&str>) -> Outcome<Softmax> {
    let algorithm = match algorithm {
        None => None,
        Some("row") => Some(Algorithm::Row),
        Some("online") => Some(Algorithm::Online),
        Some(other) => {
            let message = format!(r#"algorithm is {other:?}; "row", "online" or None would fit"#);
            return Err(Error::new(ErrorKind::Value, message).into());
        }
    };
    Ok(Softmax { dim, log, algorithm })
}

#[pyfunction]
pub fn softmax<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    dim: i64,
    log: bool,
    algorithm: Option<&str>,
) -> Outcome<Tensor<'py>> {
    let (options, (operands, x)) = (options(dim, log, algorithm)?, Operands::new(framework.get(), "x", x)?);
    let (tensor, out) = operands.output(&softmax_layout("x", &x)?)?;
    run(&operands, &Pass::softmax(options, &x, &out)?).map(|()| tensor)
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
    let (options, (mut operands, out)) = (options(dim, log, algorithm)?, Operands::new(framework.get(), "out", out)?);
    let grad = operands.input("grad", grad)?;
    let (tensor, dx) = operands.output(&softmax_layout("out", &out)?)?;
    run(&operands, &Pass::softmax_gradient(options, &grad, &out, &dx)?).map(|()| tensor)
}

#[pyfunction]
pub fn add<'py>(framework: &Bound<Framework>, x: &Tensor<'py>, y: &Tensor<'py>) -> Outcome<Tensor<'py>> {
    let (mut operands, x) = Operands::new(framework.get(), "x", x)?;
    let y = operands.input("y", y)?;
    let (tensor, out) = operands.output(&add_layout(&x, &y)?)?;
    run(&operands, &Pass::add(&x, &y, &out)?).map(|()| tensor)
}

#[pyfunction]
pub fn activate<'py>(framework: &Bound<Framework>, z: &Tensor<'py>, activation: &str) -> Outcome<Tensor<'py>> {
    let (operands, z) = Operands::new(framework.get(), "z", z)?;
    let (tensor, out) = operands.output(&softmax_layout("z", &z)?)?;
    run(&operands, &Pass::activate(activation.parse()?, &z, None, &out)?).map(|()| tensor)
}

#[pyfunction]
pub fn activate_backward<'py>(
    framework: &Bound<Framework>,
    grad: &Tensor<'py>,
    z: &Tensor<'py>,
    activation: &str,
) -> Outcome<Tensor<'py>> {
    let (mut operands, z) = Operands::new(framework.get(), "z", z)?;
    let grad = operands.input("grad", grad)?;
    let (tensor, dz) = operands.output(&softmax_layout("z", &z)?)?;
    run(&operands, &Pass::activate(activation.parse()?, &z, Some(&grad), &dz)?).map(|()| tensor)
}

/// `grad` summed to `shape`, or None if there is nothing to sum.
#[pyfunction]
pub fn add_backward<'py>(
    framework: &Bound<Framework>,
    grad: &Tensor<'py>,
    shape: Vec<usize>,
) -> Outcome<Option<Tensor<'py>>> {
    let ((operands, grad), mut sums) = (Operands::new(framework.get(), "grad", grad)?, Vec::new());
    let passes = Pass::sums(&grad, &shape, |layout| {
        operands.output(layout).map(|(tensor, view)| {
            sums.push(tensor);
            view
        })
    })?;
    passes.iter().try_for_each(|pass| run(&operands, pass))?;
    Ok(sums.pop())
}
