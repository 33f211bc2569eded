//! The norms and RoPE. `_native.pyi` gives their arguments' types.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use undivided::DType;
use undivided::raw::{self, NormCall, NormGradients, NormKind, Pairing, Rotation, View};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};
use crate::options::{both, layout, number};

/// The one of `choices` that `value` names.
fn named<T: Copy>(choices: &[T], name_of: fn(T) -> &'static str, value: &Bound<PyAny>) -> PyResult<T> {
    let name: &str = value.extract()?;
    let found = choices.iter().copied().find(|&choice| name_of(choice) == name.trim_start_matches("torch."));
    let names = || choices.iter().copied().map(name_of).collect::<Vec<_>>();
    found.ok_or_else(|| PyValueError::new_err(format!("expected one of {:?}, got {name:?}", names())))
}

/// `_native.NormOptions`.
fn read<'py>(options: &Bound<'py, PyDict>, operands: &mut Operands<'_, 'py>, x: View) -> Outcome<NormCall> {
    let (mut call, mut cos, mut sin, mut positions, mut tokens) = (NormCall::new(x, None, 0.0), None, None, None, None);
    let mut pairing = Pairing { head_dim: call.columns(), interleaved: false, per_column: false, transposed: false };
    for (name, value) in options {
        match name.extract::<&str>()? {
            "eps" => call.eps = number("eps", &value)?,
            "layout" => tokens = Some(layout(&value)?),
            _ if value.is_none() => {}
            "kind" => call.kind = Some(named(&NormKind::ALL, NormKind::name, &value)?),
            "dtype" => call.dtype = named(&[DType::F16, DType::Bf16, DType::F32], DType::name, value.str()?.as_any())?,
            "residual" => call.residual = operands.optional("residual", &value)?,
            "weight" => call.weight = operands.optional("weight", &value)?,
            "bias" => call.bias = operands.optional("bias", &value)?,
            "plus_one" => call.plus_one = value.is_truthy()?,
            "cos" => cos = operands.optional("rotary's cos", &value)?,
            "sin" => sin = operands.optional("rotary's sin", &value)?,
            "positions" => positions = operands.optional("positions", &value)?,
            "head_dim" => pairing.head_dim = value.extract()?,
            "interleaved" => pairing.interleaved = value.is_truthy()?,
            "per_column" => pairing.per_column = value.is_truthy()?,
            "transposed" => pairing.transposed = value.is_truthy()?,
            name => return Err(PyValueError::new_err(format!("expected an option of a norm, got {name:?}")).into()),
        }
    }
    call.rotation = match (both("rotary's cos and sin", cos, sin)?, tokens) {
        (None, _) => None,
        (Some((cos, sin)), None) => Some(Rotation { cos, sin, positions, pairing }),
        (Some((cos, sin)), Some(layout)) => {
            Some(Rotation { pairing, ..Rotation::of_tokens(&x, layout, [cos, sin], pairing.interleaved, positions)? })
        }
    };
    Ok(call)
}

/// The output, and the sum if there is a residual.
#[pyfunction]
#[pyo3(signature = (framework, x, options, out=None))]
pub fn norm<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    out: Option<Tensor<'py>>,
) -> Outcome<(Tensor<'py>, Option<Tensor<'py>>)> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let out = operands.out(out, &x)?;
    let call = read(options, &mut operands, x)?;
    // SAFETY: the views are of `operands`.
    unsafe { raw::norm(&mut operands, &call, out, call.residual.map(|_| None)) }
}

/// The FP8 output's data and scale, and the sum if there is a residual.
#[pyfunction]
pub fn quantizing_norm<'py>(
    framework: &Bound<Framework>,
    x: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
) -> Outcome<(Tensor<'py>, Tensor<'py>, Option<Tensor<'py>>)> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let call = read(options, &mut operands, x)?;
    // SAFETY: the views are of `operands`.
    let ([data, scale], sum) =
        unsafe { raw::quantizing_norm(&mut operands, &call, [None, None], call.residual.map(|_| None)) }?;
    Ok((data, scale, sum))
}

/// The gradients of `x`, and of the weight and the bias if they are `wanted`.
#[pyfunction]
pub fn norm_backward<'py>(
    framework: &Bound<Framework>,
    grad: &Tensor<'py>,
    grad_sum: &Tensor<'py>,
    x: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    wanted: [bool; 2],
) -> Outcome<(Tensor<'py>, Option<Tensor<'py>>, Option<Tensor<'py>>)> {
    let (mut operands, x) = Operands::new(framework, "x", x)?;
    let (grad, grad_sum) = (operands.input("grad", grad)?, operands.optional("the sum's gradient", grad_sum)?);
    let (call, [weight, bias]) = (read(options, &mut operands, x)?, wanted.map(|wanted| wanted.then_some(None)));
    let places = NormGradients { x: None, weight, bias };
    // SAFETY: the views are of `operands`.
    let found = unsafe { raw::norm_backward(&mut operands, &call, &grad, grad_sum.as_ref(), places) }?;
    Ok((found.x, found.weight, found.bias))
}
