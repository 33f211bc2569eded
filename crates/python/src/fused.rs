//! Layers that are made of GEMMs with epilogues. `_native.pyi` gives their arguments' types.

use pyo3::prelude::*;
use undivided::raw::{self, Captured, CrossEntropy, CrossEntropyOptions, Epilogue, Gated, Loss, View};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};
use crate::quantized::float_named;

type Pair<'py> = (Tensor<'py>, Option<Tensor<'py>>);

/// The optional tensors of an epilogue.
fn epilogue<'py>(
    operands: &mut Operands<'_, 'py>,
    activation: Option<&str>,
    captured: &[(Captured, &Option<Tensor<'py>>)],
) -> Outcome<Epilogue<View>> {
    let mut epilogue = Epilogue::new(activation.map(str::parse).transpose()?);
    for &(which, tensor) in captured {
        epilogue[which] = tensor.as_ref().map(|tensor| operands.input(which.name(), tensor)).transpose()?;
    }
    Ok(epilogue)
}

#[pyfunction]
#[pyo3(signature = (framework, x, weight, activation, *, bias=None, scale=None, residual=None, gate=None, up=None, second=false, out=None, scales=[None, None], dtype=None))]
#[expect(clippy::too_many_arguments, reason = "Python names them")]
pub fn fused_linear<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    weight: &Tensor<'py>,
    activation: Option<&str>,
    bias: Option<Tensor<'py>>,
    scale: Option<Tensor<'py>>,
    residual: Option<Tensor<'py>>,
    gate: Option<Tensor<'py>>,
    up: Option<Tensor<'py>>,
    second: bool,
    out: Option<Tensor<'py>>,
    scales: [Option<Tensor<'py>>; 2],
    dtype: Option<&str>,
) -> Outcome<Pair<'py>> {
    use Captured::{Bias, Gate, Residual, Scale, Up};
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let (out, weight) = (operands.out(out, &x)?, operands.input("weight", weight)?);
    let captured = [(Bias, &bias), (Scale, &scale), (Residual, &residual), (Gate, &gate), (Up, &up)];
    let epilogue = epilogue(&mut operands, activation, &captured)?;
    let factors = [operands.scaled("x", &x, &scales[0])?, operands.scaled("weight", &weight, &scales[1])?];
    let dtype = dtype.map(float_named).transpose()?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::fused_linear(&mut operands, factors, dtype, &epilogue, out, second.then_some(None)) }
}

#[pyfunction]
#[pyo3(signature = (framework, x, dtype, activation, *, scale=None, gate=None, up=None, second=false))]
#[expect(clippy::too_many_arguments, reason = "Python names them")]
pub fn elementwise<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    dtype: &str,
    activation: Option<&str>,
    scale: Option<Tensor<'py>>,
    gate: Option<Tensor<'py>>,
    up: Option<Tensor<'py>>,
    second: bool,
) -> Outcome<Pair<'py>> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let captured = [(Captured::Scale, &scale), (Captured::Gate, &gate), (Captured::Up, &up)];
    let epilogue = epilogue(&mut operands, activation, &captured)?;
    let dtype = float_named(dtype)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::elementwise(&mut operands, &x, dtype, &epilogue, None, second.then_some(None)) }
}

/// The result, and with `keep` the pre-activations of the up projection and of the gate.
#[pyfunction]
#[pyo3(signature = (framework, x, gate_weight, up_weight, activation, keep, out=None, *, scales=[None, None, None], dtype=None))]
#[expect(clippy::too_many_arguments, reason = "Python names them")]
pub fn gated_linear<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    gate_weight: &Tensor<'py>,
    up_weight: &Tensor<'py>,
    activation: &str,
    keep: bool,
    out: Option<Tensor<'py>>,
    scales: [Option<Tensor<'py>>; 3],
    dtype: Option<&str>,
) -> Outcome<(Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>)> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let places = Gated { out: operands.out(out, &x)?, gate: None, up: keep.then_some(None) };
    let (gate_weight, up_weight) =
        (operands.input("gate_weight", gate_weight)?, operands.input("up_weight", up_weight)?);
    let factors = [
        operands.scaled("x", &x, &scales[0])?,
        operands.scaled("gate_weight", &gate_weight, &scales[1])?,
        operands.scaled("up_weight", &up_weight, &scales[2])?,
    ];
    let dtype = dtype.map(float_named).transpose()?;
    // SAFETY: the views are of `operands`.
    let Gated { out, gate, up } =
        unsafe { raw::gated_linear(&mut operands, factors, dtype, activation.parse()?, places) }?;
    Ok((out, up, keep.then_some(gate)))
}

/// The loss, and the `wanted` sums for the gradients of x, the weight and the bias.
#[pyfunction]
#[pyo3(signature = (framework, x, weight, target, bias, ignore_index, reduction, label_smoothing, softcap, *, wanted=[false; 3], sums_in_f32=false, grad=None, out=None))]
#[expect(clippy::too_many_arguments, reason = "they are those of Python's function")]
pub fn linear_cross_entropy<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    weight: &Tensor<'py>,
    target: &Tensor<'py>,
    bias: &Tensor<'py>,
    ignore_index: i64,
    reduction: &str,
    label_smoothing: f64,
    softcap: Option<f64>,
    wanted: [bool; 3],
    sums_in_f32: bool,
    grad: Option<Tensor<'py>>,
    out: Option<Tensor<'py>>,
) -> Outcome<(Tensor<'py>, [Option<Tensor<'py>>; 3])> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let places =
        Loss { loss: operands.out(out, &x)?, sums: wanted.map(|wanted| wanted.then_some(None)), workspace: None };
    let (weight, target) = (operands.input("weight", weight)?, operands.input("target", target)?);
    let (bias, grad) =
        (operands.optional("bias", bias)?, grad.as_ref().map(|grad| operands.input("grad", grad)).transpose()?);
    let options = CrossEntropyOptions { ignore_index, reduction: reduction.parse()?, label_smoothing, softcap };
    let mut problem = CrossEntropy::new(&x, &weight, bias.as_ref(), &target, options)?;
    problem.sums_in_f32 |= sums_in_f32;
    // SAFETY: the views are of `operands`.
    let Loss { loss, sums, .. } = unsafe { raw::linear_cross_entropy(&mut operands, &problem, grad.as_ref(), places) }?;
    Ok((loss, sums))
}
