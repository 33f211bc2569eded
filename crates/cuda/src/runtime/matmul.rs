//! The GEMM, and the layers that are made of GEMMs, on a stream.

use undivided_core::Result;
use undivided_core::cross_entropy::Step;
use undivided_core::matmul::{GatedGemm, Gemm, Groups};
use undivided_core::{experts, quantized};

use super::attention::{checks_lengths, read_integers};
use super::{Scratch, Stream};
use crate::plan;

/// # Safety
/// The views must be of memory on the stream's GPU that is there for the GEMM in stream order.
pub unsafe fn matmul(gemm: &Gemm, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe {
        if let Some(groups) = gemm.groups.filter(|groups| groups.is_checked)
            && checks_lengths(stream)?
        {
            Groups::ranges(&read_integers(&groups.offsets, stream)?, groups.extent(&gemm.sizes))?;
        }
        stream.run(|chip, flags| plan::matmul(gemm, chip, flags), scratch)
    }
}

/// # Safety
/// As for [`matmul`].
pub unsafe fn cross_entropy(step: &Step, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: as there.
    unsafe { stream.run(|chip, flags| plan::cross_entropy(step, chip, flags), scratch) }
}

/// # Safety
/// As for [`matmul`].
pub unsafe fn gated(pass: &GatedGemm, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: as there.
    unsafe { stream.run(|chip, flags| plan::gated(pass, chip, flags), scratch) }
}

/// # Safety
/// As for [`matmul`].
pub unsafe fn experts(step: &experts::Step, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: as there.
    unsafe { stream.run(|chip, flags| plan::experts(step, chip, flags), scratch) }
}

/// # Safety
/// As for [`matmul`].
pub unsafe fn quantized(pass: &quantized::Pass, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: as there.
    unsafe { stream.run(|chip, _| plan::quantized(pass, chip), scratch) }
}
