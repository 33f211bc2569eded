//! The norms and RoPE on a stream.

use undivided_core::Result;
use undivided_core::norm::{Pass, Rotation};

use super::attention::{check_each, checks_lengths};
use super::{Scratch, Stream};
use crate::plan;

/// # Safety
/// As for [`forward`](super::forward).
pub unsafe fn norm(pass: &Pass, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe {
        pass.call.rotation.iter().try_for_each(|rotation| check_positions(rotation, stream))?;
        stream.run(|chip, _| plan::norm(pass, chip), scratch)
    }
}

unsafe fn check_positions(rotation: &Rotation, stream: Stream) -> Result<()> {
    let Some(view) = rotation.positions.filter(|view| view.elements() > 0) else { return Ok(()) };
    if !checks_lengths(stream)? {
        return Ok(());
    }
    // SAFETY: the caller vouches for the view.
    unsafe { check_each(&view, stream, |_, position| rotation.checked_position(position).map(drop)) }
}
