//! The common case of torch's SDPA. Its conditions are tested here, where shapes and strides cost no Python calls.

use pyo3::prelude::*;
use pyo3::types::PyDict;
use undivided::Device;
use undivided::raw::{self, Call, Causal, Outputs, View};
use undivided_core::attention::{Problem, Sizes};

use crate::attention::read_call;
use crate::error::Outcome;
use crate::framework::Framework;
use crate::operands::{Operands, Tensor};

/// Wider heads have no GPU kernel.
const MAX_GPU_DIM: usize = 512;
/// Up to this head dim, torch gives 16-bit inputs to a backend whose output has the query's stride order.
const MAX_FLASH_DIM: usize = 256;

/// `None` unless the arguments are a problem for our kernels as they stand. Otherwise the output, the statistics if
/// they are wanted, and whether the output's strides are known to be torch's.
#[pyfunction]
pub fn sdpa<'py>(
    framework: &Bound<Framework>,
    q: &Tensor<'py>,
    k: &Tensor<'py>,
    v: &Tensor<'py>,
    options: &Bound<'py, PyDict>,
    enable_gqa: bool,
    wants_statistics: bool,
) -> Outcome<Option<(Tensor<'py>, Option<Tensor<'py>>, bool)>> {
    let py = q.py();
    let Some((mut operands, q)) = readable(py, Operands::new(framework, "q", q))? else { return Ok(None) };
    let Some(call) = readable(py, read_call(&mut operands, q, k, v, options))? else { return Ok(None) };
    let (Ok(Problem { sizes, .. }), device) = (Problem::new(&call), operands.device()) else { return Ok(None) };
    let has_kernel = device == Device::Cpu || (sizes.dim.max(sizes.value_dim) <= MAX_GPU_DIM && device.path().is_ok());
    if !(has_kernel && (enable_gqa || sizes.heads == sizes.kv_heads)) {
        return Ok(None);
    }
    let places = Outputs { out: None, lse: None, statistics: wants_statistics.then_some(None) };
    // SAFETY: the views are of `operands`.
    let Outputs { out, statistics, .. } = unsafe { raw::attention(&mut operands, &call, places) }?;
    Ok(Some((out, statistics, keeps_stride_order(&call, &sizes, device))))
}

/// `None` for an argument of a type or a device that we do not take.
fn readable<T>(py: Python, read: Outcome<T>) -> Outcome<Option<T>> {
    read.map(Some).or_else(|raised| if raised.is_bad_argument(py) { Ok(None) } else { Err(raised) })
}

/// Whether every backend that torch may pick gives its output the query's stride order, as ours has. Asking torch
/// for its backend takes several microseconds.
fn keeps_stride_order(call: &Call, sizes: &Sizes, device: Device) -> bool {
    let has_unit_stride = |view: &View| view.strides().last() == Some(&1);
    let is_usual =
        sizes.dim == sizes.value_dim && call.dropout == 0.0 && call.bias.is_none_or(|bias| bias.dtype == call.q.dtype);
    if !is_usual || ![&call.q, &call.k, &call.v].into_iter().all(has_unit_stride) {
        return false;
    }
    let mask = call.mask.as_ref().or(call.bias.as_ref());
    let is_flash = mask.is_none()
        && call.q.dtype.bytes() == 2
        && sizes.dim <= MAX_FLASH_DIM
        && (sizes.queries == sizes.keys || call.causal == Causal::No);
    // The memory-efficient backend's output is (batch, sequence, heads, dim) in memory.
    let is_efficient = sizes.heads == sizes.kv_heads
        && sizes.dim.is_multiple_of(8)
        && mask.is_none_or(has_unit_stride)
        && matches!(*call.q.strides(), [batch, head, token, _] if head < token && token <= batch);
    device == Device::Cpu || is_flash || is_efficient
}
