//! Softmax, add and their gradients on a stream.

use undivided_core::Result;
use undivided_core::rowwise::Pass;

use super::{Scratch, Stream};
use crate::plan;

/// # Safety
/// As for [`forward`](super::forward).
pub unsafe fn rowwise(pass: &Pass, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, _| plan::rowwise(pass, chip), scratch) }
}
