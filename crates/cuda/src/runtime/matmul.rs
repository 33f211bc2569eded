//! The GEMM on a stream.

use undivided_core::Result;
use undivided_core::matmul::Gemm;

use super::{Scratch, Stream};
use crate::plan;

/// # Safety
/// The views must be of memory on the stream's GPU that is there for the GEMM in stream order.
pub unsafe fn matmul(gemm: &Gemm, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, flags| plan::matmul(gemm, chip, flags), scratch) }
}
