//! Attention's passes on a stream.

use undivided_core::attention::{Backward, Forward, Problem, Sequences};
use undivided_core::{DType, Result, View};

use super::{Scratch, Stream};
use crate::plan;

/// # Safety
/// The views must be of memory on the stream's GPU that is there for the pass in stream order. Outputs may overlap
/// nothing.
pub unsafe fn forward(pass: &Forward, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe {
        check_lengths(&pass.problem, stream)?;
        stream.run(|chip, flags| plan::forward(pass, chip, flags), scratch)
    }
}

/// # Safety
/// As for [`forward`].
pub unsafe fn backward(pass: &Backward, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe {
        check_lengths(&pass.problem, stream)?;
        stream.run(|chip, flags| plan::backward(pass, chip, flags), scratch)
    }
}

/// # Safety
/// As for [`forward`].
pub unsafe fn prepare_mask(mask: &View, prepared: &View, stream: Stream, scratch: &mut dyn Scratch) -> Result<()> {
    // SAFETY: the caller vouches for the views, and the planner for its launches.
    unsafe { stream.run(|chip, _| plan::prepare_mask(mask, prepared, chip), scratch) }
}

unsafe fn check_lengths(problem: &Problem, stream: Stream) -> Result<()> {
    if problem.sequences != Sequences::Dense && checks_lengths(stream)? {
        // SAFETY: the caller vouches for the views.
        problem.list_sequences(|view| unsafe { read_integers(view, stream) })?;
    }
    Ok(())
}

/// With `UNDIVIDED_CHECK=1`, a call waits for its lengths and checks them. Under capture they do not exist yet.
pub(super) fn checks_lengths(stream: Stream) -> Result<bool> {
    if std::env::var_os("UNDIVIDED_CHECK").is_none_or(|value| value != "1") {
        return Ok(false);
    }
    let _entered = stream.enter()?;
    Ok(stream.capture_in_progress()?.is_none())
}

/// Waits for the int32 values of a view with one axis.
///
/// # Safety
/// The view must be of memory on the stream's GPU.
pub(super) unsafe fn read_integers(view: &View, stream: Stream) -> Result<Vec<i32>> {
    let Some(last) = view.elements().checked_sub(1) else { return Ok(Vec::new()) };
    let (first, last) = (view.address, view.address_of(&[last]));
    let mut span = vec![0; first.abs_diff(last) as usize + size_of::<i32>()];
    // SAFETY: the caller vouches for the view, and these are the bytes from one of its ends to the other.
    unsafe { stream.download(first.min(last), &mut span) }?;
    let (words, _) = span.as_chunks();
    let word = |index| words[(view.address_of(&[index]) - first.min(last)) as usize / size_of::<i32>()];
    Ok((0..view.elements()).map(|index| i32::from_ne_bytes(word(index))).collect())
}

/// Waits for the int32 or int64 values of a view with up to three axes, and gives each to `check`, with its number.
///
/// # Safety
/// The view must be of memory on the stream's GPU.
pub(super) unsafe fn check_each(view: &View, stream: Stream, check: impl Fn(usize, i64) -> Result<()>) -> Result<()> {
    if view.elements() == 0 {
        return Ok(());
    }
    let span = view.span();
    let mut bytes = vec![0; (span.end - span.start) as usize];
    // SAFETY: the caller vouches for the view, and these are the bytes from one of its ends to the other.
    unsafe { stream.download(span.start, &mut bytes) }?;
    (0..view.elements()).try_for_each(|at| {
        let bytes = &bytes[(view.address_of(&view.row_index(at)) - span.start) as usize..];
        let value = match view.dtype {
            DType::I64 => i64::from_ne_bytes(bytes.as_chunks().0[0]),
            _ => i32::from_ne_bytes(bytes.as_chunks().0[0]).into(),
        };
        check(at, value)
    })
}
