//! Attention over a KV cache, and merging. `_native.pyi` gives their arguments' types.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use undivided::raw::{self, Cache, CacheScales, CacheWrite, Call, Part, Parts, View};

use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};
use crate::options;

/// The output and, if it is wanted, the LSE.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "Python's arguments")]
pub fn attention_cached<'py>(
    framework: &Bound<Framework>,
    q: &Tensor<'py>,
    k_cache: &Tensor<'py>,
    v_cache: &Tensor<'py>,
    lengths: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    wants_lse: bool,
    out: Option<Tensor<'py>>,
) -> Outcome<(Tensor<'py>, Option<Tensor<'py>>)> {
    let (mut operands, q) = Operands::new(framework, "q", q)?;
    let out = operands.out(out, &q)?;
    let mut call = Call::new(q, operands.input("k_cache", k_cache)?, operands.input("v_cache", v_cache)?);
    let mut cache = Cache::new(operands.input("lengths", lengths)?);
    options::read_cached(options, &mut operands, &mut call, &mut cache)?;
    if cache.new_k.is_some() {
        operands.mark_written("k_cache", k_cache)?;
        operands.mark_written("v_cache", v_cache)?;
    }
    // SAFETY: the views are of `operands`, and the new tokens lie apart from the caches.
    unsafe { raw::attention_cached(&mut operands, &call, &cache, out, wants_lse.then_some(None)) }
}

#[pyfunction]
#[pyo3(signature = (framework, k_cache, v_cache, new_k, new_v, slots, k_scale=None, v_scale=None))]
#[expect(clippy::too_many_arguments, reason = "Python's arguments")]
pub fn write_cache<'py>(
    framework: &Bound<Framework>,
    k_cache: &Tensor<'py>,
    v_cache: &Tensor<'py>,
    new_k: &Tensor<'py>,
    new_v: &Tensor<'py>,
    slots: &Tensor<'py>,
    k_scale: Option<&Tensor<'py>>,
    v_scale: Option<&Tensor<'py>>,
) -> Outcome<()> {
    let (mut operands, k) = Operands::new(framework, "k_cache", k_cache)?;
    let v = operands.input("v_cache", v_cache)?;
    operands.mark_written("k_cache", k_cache)?;
    operands.mark_written("v_cache", v_cache)?;
    let mut apart = |name, tensor| operands.apart_from(&[k, v], name, tensor);
    let (new_k, new_v, slots) = (apart("new_k", new_k)?, apart("new_v", new_v)?, apart("slots", slots)?);
    let mut scale = |name, tensor: Option<_>| tensor.map_or(Ok(None), |tensor| apart(name, tensor));
    let scales = CacheScales { k: scale("k_scale", k_scale)?, v: scale("v_scale", v_scale)? };
    let missing = |name| PyTypeError::new_err(format!("expected {name} to be a tensor, got None"));
    let (new_k, slots) = (new_k.ok_or_else(|| missing("new_k"))?, slots.ok_or_else(|| missing("slots"))?);
    let pass = CacheWrite::new(&k, &v, &new_k, new_v.as_ref(), &slots)?.with_scales(scales)?;
    // SAFETY: the views are of `operands`, and the inputs lie apart from the caches.
    unsafe { raw::write_cache(&mut operands, &pass) }
}

/// Calls `run` with the parts of a merge.
fn with_parts<'py, T>(
    framework: &Bound<Framework>,
    outs: &[Tensor<'py>],
    lses: &[Tensor<'py>],
    layout: &Bound<PyAny>,
    run: impl FnOnce(&mut Operands<'_, 'py>, Parts) -> Outcome<T>,
) -> Outcome<T> {
    let first = outs.first().ok_or_else(|| PyValueError::new_err("expected at least one part in outs, got none"))?;
    let (mut operands, _) = Operands::new(framework, "outs[0]", first)?;
    let mut views = |name: &str, tensors: &[Tensor<'py>]| -> Outcome<Vec<View>> {
        tensors.iter().enumerate().map(|(at, tensor)| operands.input(&format!("{name}[{at}]"), tensor)).collect()
    };
    let parts = Parts { outs: &views("outs", outs)?, lses: &views("lses", lses)?, layout: options::layout(layout)? };
    run(&mut operands, parts)
}

#[pyfunction]
pub fn merge<'py>(
    framework: &Bound<Framework>,
    outs: Vec<Tensor<'py>>,
    lses: Vec<Tensor<'py>>,
    layout: &Bound<PyAny>,
) -> Outcome<(Tensor<'py>, Tensor<'py>)> {
    // SAFETY: the views are of `operands`.
    with_parts(framework, &outs, &lses, layout, |operands, parts| unsafe { raw::merge(operands, parts, None, None) })
}

/// The gradients of `outs`, and then those of `lses`.
#[pyfunction]
#[expect(clippy::too_many_arguments, reason = "Python's arguments")]
pub fn merge_backward<'py>(
    framework: &Bound<Framework>,
    outs: Vec<Tensor<'py>>,
    lses: Vec<Tensor<'py>>,
    layout: &Bound<PyAny>,
    out: &Tensor<'py>,
    lse: &Tensor<'py>,
    grad: &Tensor<'py>,
    grad_lse: &Tensor<'py>,
) -> Outcome<Vec<Tensor<'py>>> {
    with_parts(framework, &outs, &lses, layout, |operands, parts| {
        let merged = Part { out: operands.input("out", out)?, lse: operands.input("lse", lse)? };
        let grad = Part { out: operands.input("grad", grad)?, lse: operands.input("grad_lse", grad_lse)? };
        // SAFETY: the views are of `operands`.
        let gradients = unsafe { raw::merge_backward(operands, parts, merged, grad) }?;
        let (of_outs, of_lses): (Vec<_>, Vec<_>) = gradients.into_iter().unzip();
        Ok([of_outs, of_lses].concat())
    })
}
