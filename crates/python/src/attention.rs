//! Attention's passes. `_native.pyi` gives their arguments' types.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use undivided::internal;
use undivided_core::View;
use undivided_core::attention::{Backward, BackwardViews, Call, Forward, Problem, Saved, Seed, mask_blocks};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};
use crate::settings::{self, items};

type Optional<'py> = Option<Tensor<'py>>;

/// `inputs` is `_native.Inputs`.
pub fn call<'a, 'py>(
    framework: &'a Framework,
    inputs: &'a [Tensor<'py>; 13],
    settings: &Bound<PyTuple>,
) -> Outcome<(Call, Operands<'a, 'py>)> {
    let [q, k, v, bias, sinks, alibi, mask, prepared, start, end, query_offsets, key_offsets, seed] = inputs;
    let (mut operands, q) = Operands::new(framework, "q", q)?;
    let mut call = Call::new(q, operands.input("k", k)?, operands.input("v", v)?);
    call.bias = operands.optional("bias", bias)?;
    call.sinks = operands.optional("sinks", sinks)?;
    call.alibi = operands.optional("alibi", alibi)?;
    call.mask = operands.optional("mask", mask)?;
    call.prepared_mask = operands.optional("mask", prepared)?;
    call.seed = operands.optional("seed", seed)?.map(Seed::Stored);
    if !(start.is_none() && end.is_none()) {
        call.key_range = Some([operands.input("key_range's start", start)?, operands.input("key_range's end", end)?]);
    }
    if !(query_offsets.is_none() && key_offsets.is_none()) {
        call.offsets =
            Some([operands.input("cu_seqlens_q", query_offsets)?, operands.input("cu_seqlens_k", key_offsets)?]);
    }
    settings::apply(settings, &mut call)?;
    Ok((call, operands))
}

/// The output, and if they are wanted the log-sum-exp and the statistics for [`backward`].
#[pyfunction]
pub fn forward<'py>(
    framework: &Bound<Framework>,
    inputs: &Bound<'py, PyTuple>,
    settings: &Bound<PyTuple>,
    wants_lse: bool,
    wants_statistics: bool,
) -> Outcome<(Tensor<'py>, Optional<'py>, Optional<'py>)> {
    let inputs = items(inputs)?;
    let (call, operands) = call(framework.get(), &inputs, settings)?;
    let problem = Problem::new(&call)?;
    let out = operands.output(&problem.output_layout())?;
    let lse = operands.optional_output(wants_lse.then(|| problem.lse_layout()).transpose()?)?;
    let statistics = operands.optional_output(wants_statistics.then(|| problem.statistics_layout()).transpose()?)?;
    let pass = Forward::new(problem, &out.1, lse.1.as_ref(), statistics.1.as_ref())?;
    // SAFETY: the views are of tensors that are held here, on the stream's device, and the outputs are new.
    operands.run(|stream, scratch| unsafe { internal::forward(&pass, stream, scratch) })?;
    Ok((out.0, lse.0, statistics.0))
}

/// dq, dk and dv, and if they are wanted the gradients of the bias and the sinks. `results` is `_native.Results`.
#[pyfunction]
pub fn backward<'py>(
    framework: &Bound<Framework>,
    inputs: &Bound<'py, PyTuple>,
    settings: &Bound<PyTuple>,
    results: &Bound<'py, PyTuple>,
    wants_dbias: bool,
    wants_dsinks: bool,
    deterministic: bool,
) -> Outcome<(Tensor<'py>, Tensor<'py>, Tensor<'py>, Optional<'py>, Optional<'py>)> {
    let (inputs, [grad, grad_lse, out, lse, statistics]) = (items(inputs)?, items(results)?);
    let (call, mut operands) = call(framework.get(), &inputs, settings)?;
    let problem = Problem::new(&call)?;
    let (grad, out) = (operands.input("grad", &grad)?, operands.input("out", &out)?);
    let grad_lse = operands.optional("grad_lse", &grad_lse)?;
    let saved = match operands.optional("statistics", &statistics)? {
        Some(statistics) => Saved::Statistics(statistics),
        None => Saved::Lse(operands.input("lse", &lse)?),
    };
    let gradient_of = |input: Option<View>| {
        let layout = input.map(|input| View::contiguous("the gradient", 0, input.dtype, input.shape()));
        operands.optional_output(layout.transpose()?)
    };
    let [dq, dk, dv] = problem.gradient_layouts();
    let (dq, dk, dv) = (operands.output(&dq)?, operands.output(&dk)?, operands.output(&dv)?);
    let dbias = gradient_of(call.bias.filter(|_| wants_dbias))?;
    let dsinks = gradient_of(call.sinks.filter(|_| wants_dsinks))?;
    let views =
        BackwardViews { grad, out, saved, grad_lse, dq: dq.1, dk: dk.1, dv: dv.1, dbias: dbias.1, dsinks: dsinks.1 };
    let pass = Backward::new(problem, &views, deterministic)?;
    // SAFETY: the views are of tensors that are held here, on the stream's device, and the gradients are new.
    operands.run(|stream, scratch| unsafe { internal::backward(&pass, stream, scratch) })?;
    Ok((dq.0, dk.0, dv.0, dbias.0, dsinks.0))
}

/// A mask's bits, and the table of its blocks.
#[pyfunction]
pub fn prepare_mask<'py>(framework: &Bound<Framework>, mask: &Tensor<'py>) -> Outcome<Tensor<'py>> {
    let (operands, mask) = Operands::new(framework.get(), "mask", mask)?;
    let (prepared, view) = operands.output(&mask_blocks::prepared_for(&mask)?)?;
    // SAFETY: the mask is the caller's, and the result is new and on its device.
    operands.run(|stream, scratch| unsafe { internal::prepare_mask(&mask, &view, stream, scratch) })?;
    Ok(prepared)
}
