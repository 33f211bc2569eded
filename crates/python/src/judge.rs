//! The accuracy rule for one pass of attention, so that the Python tests need no rule of their own.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use undivided::{Device, Error, ErrorKind};
use undivided_core::attention::{Call, Problem, Seed};
use undivided_reference::{Coverage, Expectation, Memory, Upstream};

use crate::attention::read_call;
use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

/// What is wrong with `results`: the output and the LSE, or with a `grad` the five gradients, as a pass gives them.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "Python's arguments")]
pub fn judge<'py>(
    framework: &Bound<Framework>,
    q: &Tensor<'py>,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    grad: &Tensor<'py>,
    grad_lse: &Tensor<'py>,
    results: Vec<Tensor<'py>>,
) -> Outcome<Vec<String>> {
    let (mut operands, q) = Operands::new(framework, "q", q)?;
    let call = read_call(&mut operands, q, k, v, options)?;
    if operands.device() != Device::Cpu || call.prepared_mask.is_some() {
        return Err(Error::new(ErrorKind::Value, "expected tensors on the CPU, and no prepared mask").into());
    }
    let (grad, grad_lse) = (operands.optional("grad", grad)?, operands.optional("grad_lse", grad_lse)?);
    let results = results.iter().map(|result| operands.optional("a result", result)).collect::<Outcome<Vec<_>>>()?;
    let Call { q, k, v, offsets, key_range, alibi, sinks, mask, bias, seed, .. } = call;
    let seed = if let Some(Seed::Stored(view)) = seed { Some(view) } else { None };
    let others = [alibi, sinks, mask, bias, seed, grad, grad_lse].into_iter().chain(results.iter().copied()).flatten();
    let lengths = [offsets.map(|it| [it.queries, it.keys]), key_range.map(|it| [it.start, it.end])];
    let views = [q, k, v].into_iter().chain(lengths.into_iter().flatten().flatten()).chain(others);
    let memory: Memory = (views.filter(|view| view.elements() > 0).map(|view| view.span()))
        .map(|span| {
            let (start, length) = (std::ptr::with_exposed_provenance(span.start as usize), span.end - span.start);
            // SAFETY: the span lies in a host tensor that is held here, and the GIL keeps Python from writing it.
            (span.start, unsafe { std::slice::from_raw_parts(start, length as usize) })
        })
        .collect();

    let (problem, has) = (Problem::new(&call)?, |at: usize| results.get(at).is_some_and(Option::is_some));
    let expectation = match grad {
        None => Expectation::forward(&problem, &memory, Coverage::All)?,
        Some(grad) => {
            let upstream = Upstream { grad, grad_lse, dbias: has(3), dsinks: has(4) };
            Expectation::backward(&problem, &upstream, &memory, Coverage::All)?
        }
    };
    let findings = expectation.tensors.iter().zip(results.iter().flatten()).map(|(it, view)| it.judge(view, &memory));
    Ok(findings.collect::<undivided::Result<Vec<_>>>()?.into_iter().filter_map(|finding| finding.failure).collect())
}
