//! What this project's own crates need: passes on raw views, and the GPU runtime with its graphs and events.
//!
//! This module is internal. Its interface may change in any release.

use std::panic::{AssertUnwindSafe, catch_unwind};

use undivided_core::attention::{Backward, Cached, Forward, Merge, MergeBackward};
use undivided_core::{View, ensure};
use undivided_cpu::Runner;
pub use undivided_cpu::stop_when;
pub use undivided_cuda::runtime;
use undivided_cuda::runtime::Scratch;

use crate::device::{cpu_path, ensure_forced_path};
pub use crate::storage::prefer_huge_pages;
use crate::{Device, Error, ErrorKind, Result, Stream, Tensor, TensorView};

/// Runs a pass on the device of `stream`. Only a GPU takes `scratch`.
///
/// # Safety
/// The views must be of memory on that device which is there for the pass. Outputs may overlap nothing.
pub unsafe fn forward(pass: &Forward, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.forward(pass), |gpu| runtime::forward(pass, gpu, scratch)) }
}

/// # Safety
/// As for [`forward`].
pub unsafe fn backward(pass: &Backward, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.backward(pass), |gpu| runtime::backward(pass, gpu, scratch)) }
}

/// # Safety
/// As for [`forward`].
pub unsafe fn prepare_mask(mask: &View, prepared: &View, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe {
        dispatch(
            stream,
            |cpu| cpu.prepare_mask(mask, prepared),
            |gpu| runtime::prepare_mask(mask, prepared, gpu, scratch),
        )
    }
}

/// Softmax, add, or one of their gradients.
///
/// # Safety
/// As for [`forward`].
pub unsafe fn rowwise(pass: &undivided_core::rowwise::Pass, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.rowwise(pass), |gpu| runtime::rowwise(pass, gpu, scratch)) }
}

/// A matrix product.
///
/// # Safety
/// As for [`forward`].
pub unsafe fn matmul(
    product: &undivided_core::matmul::Product,
    stream: Stream,
    scratch: &mut dyn Scratch,
) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.matmul(product), |gpu| runtime::matmul(product, gpu, scratch)) }
}

/// # Safety
/// As for [`forward`]. If there is anything to append, the caches are outputs too.
pub unsafe fn cached(pass: &Cached, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.cached(pass), |gpu| runtime::cached(pass, gpu, scratch)) }
}

/// # Safety
/// As for [`forward`].
pub unsafe fn merge(pass: &Merge, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.merge(pass), |gpu| runtime::merge(pass, gpu, scratch)) }
}

/// # Safety
/// As for [`forward`].
pub unsafe fn merge_backward(pass: &MergeBackward, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views.
    unsafe { dispatch(stream, |cpu| cpu.merge_backward(pass), |gpu| runtime::merge_backward(pass, gpu, scratch)) }
}

fn dispatch(
    stream: Stream,
    on_cpu: impl FnOnce(Runner) -> Result<()>,
    on_gpu: impl FnOnce(runtime::Stream) -> Result<()>,
) -> Result<()> {
    let run = || match stream.on_gpu()? {
        None => on_cpu(Runner::new(cpu_path()?)),
        Some(stream) => ensure_forced_path(stream.gpu()).and_then(|()| on_gpu(stream)),
    };
    // The kernel builder asserts its rules. Should a variant break one, the caller's process goes on.
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        Err(Error::new(ErrorKind::Device, format!("a bug in undivided stopped the call: {}", panic_text(&*panic))))
    })
}

/// The message of a caught panic.
pub fn panic_text(panic: &dyn std::any::Any) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied()).unwrap_or("?")
}

/// Checks that the argument `name` is on the device of the argument `first`.
pub fn ensure_same_device(name: &str, own: Device, first: &str, wanted: Device) -> Result<()> {
    ensure!(own == wanted, Value, "expected {name} on {wanted} like {first}, got {own}");
    Ok(())
}

/// The stream of a tensor.
pub fn stream_of(tensor: TensorView) -> Stream {
    tensor.stream
}

/// Where the argument `name` lies, if it is on the `stream` of the argument `first`.
pub fn view_beside(tensor: TensorView, name: &str, first: &str, stream: Stream) -> Result<View> {
    tensor.beside(name, first, stream)
}

/// The runtime's stream, or `None` on the CPU.
pub fn on_gpu(stream: Stream) -> Result<Option<runtime::Stream>> {
    stream.on_gpu()
}

/// A tensor with the dense `layout`, whose elements are not yet written.
///
/// # Safety
/// All of them must be written before any is read.
pub unsafe fn unwritten(layout: &View, stream: Stream) -> Result<Tensor> {
    Tensor::unwritten(layout, stream)
}
