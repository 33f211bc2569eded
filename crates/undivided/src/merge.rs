//! Joining the results of attention over parts of the keys.

use undivided_core::attention::{Merge, MergeProblem, Part};
use undivided_core::ensure;

use crate::internal::{self, runtime::StreamScratch};
use crate::{Layout, Result, Tensor, TensorView};

/// The output and the log-sum-exp over the union of disjoint sets of keys, from those over each set.
///
/// Outputs have the same type and shape: four axes in `layout`, or packed (tokens, heads, dim). Sums are taken in f32.
/// Where a log-sum-exp is −∞, that part's output is not felt. Give sinks to just one of the parts.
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
    let views = |parts: &[TensorView]| parts.iter().map(|part| part.view).collect::<Vec<_>>();
    let problem = MergeProblem::new(&views(outs), &views(lses), layout)?;
    let stream = outs[0].stream;
    for (name, parts) in [("outs", outs), ("lses", lses)] {
        for (at, TensorView { stream: own, .. }) in parts.iter().enumerate() {
            ensure!(*own == stream, Value, "{name}[{at}] is on {own:?} but outs[0] is on {stream:?}; they must agree");
        }
    }
    let Part { out, lse } = problem.layouts;
    let (out, lse) = (Tensor::unwritten(&out, stream)?, Tensor::unwritten(&lse, stream)?);
    let pass = Merge::new(problem, Part { out: out.view().view, lse: lse.view().view })?;
    // SAFETY: every view is borrowed and on the stream, and the results are new.
    unsafe { internal::merge(&pass, stream, &mut StreamScratch::default()) }?;
    Ok((out, lse))
}
