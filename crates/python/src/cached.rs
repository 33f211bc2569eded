//! Attention over a cache, and merging. `_native.pyi` gives their arguments' types.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use undivided::internal;
use undivided_core::View;
use undivided_core::attention::{
    Cache, Cached, CachedProblem, Call, Merge, MergeBackward, MergeProblem, Part, QueryPositions, Rotary,
};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};
use crate::settings::{self, items};

fn query_positions(name: &Bound<PyAny>) -> PyResult<QueryPositions> {
    match name.extract::<String>()?.as_str() {
        "own" => Ok(QueryPositions::Own),
        "rising" => Ok(QueryPositions::Rising),
        "fixed" => Ok(QueryPositions::Fixed),
        other => Err(PyValueError::new_err(format!("there are no query positions {other:?}"))),
    }
}

/// The output and, if it is wanted, the log-sum-exp. The caches must be writable if there are new keys.
#[pyfunction]
pub fn attention_cached<'py>(
    framework: &Bound<Framework>,
    inputs: &Bound<'py, PyTuple>,
    settings: &Bound<PyTuple>,
    wants_lse: bool,
) -> Outcome<(Tensor<'py>, Option<Tensor<'py>>)> {
    let [q, k, v, lengths, pages, rows, starts, new_k, new_v, cos, sin, query_offsets, alibi, sinks] = &items(inputs)?;
    let [scale, causal, window, softcap, interleaved, positions, batch_invariant] = &items(settings)?;
    let (mut operands, q) = Operands::new(framework.get(), "q", q)?;
    let locate = if new_k.is_none() { Operands::input } else { Operands::in_place };
    let mut call = Call::new(q, locate(&mut operands, "k_cache", k)?, locate(&mut operands, "v_cache", v)?);
    (call.alibi, call.sinks) = (operands.optional("alibi", alibi)?, operands.optional("sinks", sinks)?);
    settings::apply_shared([scale, causal, window, softcap], &mut call)?;
    let mut cache = Cache {
        lengths: operands.input("lengths", lengths)?,
        pages: operands.optional("pages", pages)?,
        rows: operands.optional("rows", rows)?,
        starts: operands.optional("starts", starts)?,
        new_k: operands.apart_from(&[call.k, call.v], "new_k", new_k)?,
        new_v: operands.apart_from(&[call.k, call.v], "new_v", new_v)?,
        rotary: None,
        query_offsets: operands.optional("cu_seqlens_q", query_offsets)?,
        batch_invariant: batch_invariant.is_truthy()?,
    };
    if !(cos.is_none() && sin.is_none()) {
        let (cos, sin) = (operands.input("rotary's cos", cos)?, operands.input("rotary's sin", sin)?);
        cache.rotary =
            Some(Rotary { cos, sin, interleaved: interleaved.is_truthy()?, queries: query_positions(positions)? });
    }
    let problem = CachedProblem::new(&call, &cache)?;
    let out = operands.output(&problem.attention.output_layout())?;
    let lse = operands.optional_output(wants_lse.then(|| problem.attention.lse_layout()).transpose()?)?;
    let pass = Cached::new(problem, &out.1, lse.1.as_ref())?;
    // SAFETY: the views are of tensors that are held here, on the stream's device. The outputs are new, and the caller
    // has asked for the caches to be written.
    operands.run(|stream, scratch| unsafe { internal::cached(&pass, stream, scratch) })?;
    Ok((out.0, lse.0))
}

/// The parts of a merge, and the operands that they make.
fn parts<'a, 'py>(
    framework: &'a Framework,
    [outs, lses]: &'a [Vec<Tensor<'py>>; 2],
    layout: &Bound<PyAny>,
) -> Outcome<(MergeProblem, Operands<'a, 'py>)> {
    let first = outs.first().ok_or_else(|| PyValueError::new_err("outs is empty; there must be at least one part"))?;
    let (mut operands, _) = Operands::new(framework, "outs[0]", first)?;
    let mut views = |name: &str, tensors: &[Tensor<'py>]| -> Outcome<Vec<View>> {
        tensors.iter().enumerate().map(|(at, tensor)| operands.input(&format!("{name}[{at}]"), tensor)).collect()
    };
    let problem = MergeProblem::new(&views("outs", outs)?, &views("lses", lses)?, settings::layout(layout)?)?;
    Ok((problem, operands))
}

fn new_part<'py>(operands: &Operands<'_, 'py>, problem: &MergeProblem) -> Outcome<((Tensor<'py>, Tensor<'py>), Part)> {
    let (out, lse) = (operands.output(&problem.layouts.out)?, operands.output(&problem.layouts.lse)?);
    Ok(((out.0, lse.0), Part { out: out.1, lse: lse.1 }))
}

#[pyfunction]
pub fn merge<'py>(
    framework: &Bound<Framework>,
    outs: Vec<Tensor<'py>>,
    lses: Vec<Tensor<'py>>,
    layout: &Bound<PyAny>,
) -> Outcome<(Tensor<'py>, Tensor<'py>)> {
    let inputs = [outs, lses];
    let (problem, operands) = parts(framework.get(), &inputs, layout)?;
    let (tensors, merged) = new_part(&operands, &problem)?;
    let pass = Merge::new(problem, merged)?;
    // SAFETY: the views are of tensors that are held here, on the stream's device, and the results are new.
    operands.run(|stream, scratch| unsafe { internal::merge(&pass, stream, scratch) }).map(|()| tensors)
}

/// The gradients of `outs` and of `lses`. `results` are the merged output and LSE, and then their gradients.
#[pyfunction]
pub fn merge_backward<'py>(
    framework: &Bound<Framework>,
    outs: Vec<Tensor<'py>>,
    lses: Vec<Tensor<'py>>,
    layout: &Bound<PyAny>,
    results: &Bound<'py, PyTuple>,
) -> Outcome<(Vec<Tensor<'py>>, Vec<Tensor<'py>>)> {
    let (inputs, [out, lse, grad, grad_lse]) = ([outs, lses], &items(results)?);
    let (problem, mut operands) = parts(framework.get(), &inputs, layout)?;
    let merged = Part { out: operands.input("out", out)?, lse: operands.input("lse", lse)? };
    let grad = Part { out: operands.input("grad", grad)?, lse: operands.input("grad_lse", grad_lse)? };
    let (tensors, gradients): (_, Vec<_>) =
        inputs[0].iter().map(|_| new_part(&operands, &problem)).collect::<Outcome<_>>()?;
    let pass = MergeBackward::new(problem, merged, grad, &gradients)?;
    // SAFETY: the views are of tensors that are held here, on the stream's device, and the gradients are new.
    operands.run(|stream, scratch| unsafe { internal::merge_backward(&pass, stream, scratch) }).map(|()| tensors)
}
