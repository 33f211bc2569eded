//! Attention's passes. `_native.pyi` gives their arguments' types.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use undivided::Gradients;
use undivided::raw::{self, BackwardInputs, Call, Outputs, Saved, View};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};
use crate::options;

type Optional<'py> = Option<Tensor<'py>>;

/// The arguments that every pass takes. `q` is the first of the operands.
pub fn read_call<'py>(
    operands: &mut Operands<'_, 'py>,
    q: View,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
) -> Outcome<Call> {
    let mut call = Call::new(q, operands.input("k", k)?, operands.input("v", v)?);
    options::read(options, operands, &mut call)?;
    Ok(call)
}

/// The output, and if they are wanted the LSE and the statistics for [`attention_backward`].
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "Python's arguments")]
pub fn attention<'py>(
    framework: &Bound<Framework>,
    q: &Tensor<'py>,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    wants_lse: bool,
    wants_statistics: bool,
    out: Optional<'py>,
) -> Outcome<(Tensor<'py>, Optional<'py>, Optional<'py>)> {
    let (mut operands, q) = Operands::new(framework, "q", q)?;
    let (out, call) = (operands.out(out, &q)?, read_call(&mut operands, q, k, v, options)?);
    let places = Outputs { out, lse: wants_lse.then_some(None), statistics: wants_statistics.then_some(None) };
    // SAFETY: the views are of `operands`.
    let Outputs { out, lse, statistics } = unsafe { raw::attention(&mut operands, &call, places) }?;
    Ok((out, lse, statistics))
}

/// `_native.Backward`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Backward<'py> {
    grad: Tensor<'py>,
    grad_lse: Tensor<'py>,
    out: Tensor<'py>,
    lse: Tensor<'py>,
    statistics: Tensor<'py>,
    wants_dbias: bool,
    wants_dsinks: bool,
    deterministic: bool,
}

/// dq, dk and dv, and the gradients of the bias and the sinks if the call has them and they are wanted.
/// Those of the functions' learned tensors follow.
#[pyfunction]
pub fn attention_backward<'py>(
    framework: &Bound<Framework>,
    q: &Tensor<'py>,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    backward: Backward<'py>,
) -> Outcome<Bound<'py, PyTuple>> {
    let (mut operands, q) = Operands::new(framework, "q", q)?;
    let call = read_call(&mut operands, q, k, v, options)?;
    let inputs = BackwardInputs {
        grad: operands.input("grad", &backward.grad)?,
        grad_lse: operands.optional("grad_lse", &backward.grad_lse)?,
        out: operands.input("out", &backward.out)?,
        saved: match operands.optional("statistics", &backward.statistics)? {
            Some(statistics) => Saved::Statistics(statistics),
            None => Saved::Lse(operands.input("lse", &backward.lse)?),
        },
        deterministic: backward.deterministic,
    };
    let mut places = Gradients::new(None, None, None);
    places.dbias = (backward.wants_dbias && call.bias.is_some()).then_some(None);
    places.dsinks = (backward.wants_dsinks && call.sinks.is_some()).then_some(None);
    places.dcaptured = call.functions.iter().flat_map(|functions| functions.learned()).map(|_| None).collect();
    // SAFETY: the views are of `operands`.
    let found = unsafe { raw::attention_backward(&mut operands, &call, &inputs, places) }?;
    let all = [Some(found.dq), Some(found.dk), Some(found.dv), found.dbias, found.dsinks];
    Ok(PyTuple::new(k.py(), all.into_iter().chain(found.dcaptured.into_iter().map(Some)).collect::<Vec<_>>())?)
}

/// A mask's bits, and the table of its blocks.
#[pyfunction]
pub fn prepare_mask<'py>(framework: &Bound<Framework>, mask: &Tensor<'py>) -> Outcome<Tensor<'py>> {
    let (mut operands, mask) = Operands::new(framework, "mask", mask)?;
    // SAFETY: the view is of `operands`.
    unsafe { raw::prepare_mask(&mut operands, &mask, None) }
}
