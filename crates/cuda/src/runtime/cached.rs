//! Attention over a cache, and merging, on a stream.

use undivided_core::Result;
use undivided_core::attention::{CacheWrite, Cached, Merge, MergeBackward};

use super::attention::{check_each, checks_lengths, read_integers};
use super::{Scratch, Stream};
use crate::plan;

/// # Safety
/// As for [`forward`](super::forward). If there is anything to append, the caches are outputs too.
pub unsafe fn cached(pass: &Cached, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    if checks_lengths(stream)? {
        // SAFETY: the caller vouches for the views.
        pass.problem.locate(|view| unsafe { read_integers(view, stream) })?;
    }
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, flags| plan::cached(pass, chip, flags), scratch) }
}

/// # Safety
/// As for [`forward`](super::forward), with the caches as the outputs.
pub unsafe fn write_cache(pass: &CacheWrite, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    if checks_lengths(stream)? {
        // SAFETY: the caller vouches for the views.
        unsafe { check_each(&pass.slots, stream, |token, slot| pass.place(token, slot).map(drop)) }?;
    }
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, _| plan::write_cache(pass, chip), scratch) }
}

/// # Safety
/// As for [`forward`](super::forward).
pub unsafe fn merge(pass: &Merge, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, _| plan::merge(pass, chip), scratch) }
}

/// # Safety
/// As for [`forward`](super::forward).
pub unsafe fn merge_backward(pass: &MergeBackward, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, _| plan::merge_backward(pass, chip), scratch) }
}
