//! The norms and RoPE on a stream.

use undivided_core::norm::{Pass, Rotation};
use undivided_core::{DType, Result};

use super::attention::checks_lengths;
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
    let span = view.span();
    let mut bytes = vec![0; (span.end - span.start) as usize];
    // SAFETY: the caller vouches for the view, and these are the bytes from one of its ends to the other.
    unsafe { stream.download(span.start, &mut bytes) }?;
    (0..view.elements()).try_for_each(|at| {
        let address = view.address_of(&view.row_index(at));
        let bytes = &bytes[(address - span.start) as usize..];
        let position = match view.dtype {
            DType::I64 => i64::from_ne_bytes(bytes.as_chunks().0[0]),
            _ => i32::from_ne_bytes(bytes.as_chunks().0[0]).into(),
        };
        rotation.checked_position(position).map(drop)
    })
}
