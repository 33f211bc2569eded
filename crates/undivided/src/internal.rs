//! What this project's own crates need besides [`raw`](crate::raw): the GPU runtime, and the views behind tensors.
//!
//! This module is internal. Its interface may change in any release.

use undivided_core::{View, ensure};
pub use undivided_cpu::stop_when;
pub use undivided_cuda::runtime;

pub use crate::storage::prefer_huge_pages;
use crate::{Device, Result, Stream, Tensor, TensorView};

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
