//! Merging the results of attention over parts of the keys.

use undivided_core::ensure;

use crate::raw::{self, Allocating, Caller, Outcome, Parts, preallocated};
use crate::{Layout, Result, Stream, Tensor, TensorView, TensorViewMut};

/// The output and the log-sum-exp over the union of disjoint sets of keys, from those over each set.
///
/// Outputs have the same type and shape: four axes in `layout`, or packed (tokens, heads, dim). Sums are taken in f32.
/// Where a log-sum-exp is −∞, that part's output is ignored. Give sinks to just one of the parts.
///
/// ```
/// # use undivided::{Attention, Layout, TensorView, merge};
/// let (zeros, values) = ([0f32; 3], [0f32, 3.0, 6.0]);
/// let (k, v) = (TensorView::from_slice(&zeros, &[1, 3, 1, 1])?, TensorView::from_slice(&values, &[1, 3, 1, 1])?);
/// let over = |start, keys| {
///     Attention::new().forward_with_lse(k.narrow(1, 0, 1)?, k.narrow(1, start, keys)?, v.narrow(1, start, keys)?)
/// };
/// let (first, rest) = (over(0, 1)?, over(1, 2)?);
/// let (out, _) = merge(&[first.0.view(), rest.0.view()], &[first.1.view(), rest.1.view()], Layout::Bshd)?;
/// assert!((out.to_vec::<f32>()?[0] - 3.0).abs() < 1e-6);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn merge(outs: &[TensorView], lses: &[TensorView], layout: Layout) -> Result<(Tensor, Tensor)> {
    run(&mut Allocating(stream_of(outs)?), outs, lses, layout, (), ())
}

/// Writes [`merge`]'s results into the caller's memory.
pub fn merge_into<'t>(
    outs: &[TensorView],
    lses: &[TensorView],
    layout: Layout,
    out: impl Into<TensorViewMut<'t>>,
    lse: impl Into<TensorViewMut<'t>>,
) -> Result<()> {
    let stream = stream_of(outs)?;
    let (out, lse) = (out.into().0.beside("out", "outs[0]", stream)?, lse.into().0.beside("lse", "outs[0]", stream)?);
    preallocated(stream, |caller| run(caller, outs, lses, layout, out, lse))
}

fn stream_of(outs: &[TensorView]) -> Result<Stream> {
    ensure!(!outs.is_empty(), Value, "expected at least one part in outs, got none");
    Ok(outs[0].stream)
}

/// `out` and `lse` are new, or borrowed exclusively and on the stream of `outs[0]`.
fn run<C: Caller>(
    caller: &mut C,
    outs: &[TensorView],
    lses: &[TensorView],
    layout: Layout,
    out: C::Place,
    lse: C::Place,
) -> Outcome<C, (C::Tensor, C::Tensor)> {
    let views = |name: &str, parts: &[TensorView]| -> Result<Vec<_>> {
        let beside =
            |(at, part): (usize, &TensorView)| part.beside(&format!("{name}[{at}]"), "outs[0]", outs[0].stream);
        parts.iter().enumerate().map(beside).collect()
    };
    let parts = Parts { outs: &views("outs", outs)?, lses: &views("lses", lses)?, layout };
    // SAFETY: the inputs are borrowed and on the stream.
    unsafe { raw::merge(caller, parts, out, lse) }
}
