//! The sum of two tensors, and its gradient.

use crate::raw::{self, Allocating, View, preallocated};
use crate::{Result, Tensor, TensorView, TensorViewMut};

/// `x + y`, of one type: f16, bf16 or f32. Their shapes broadcast as in NumPy.
///
/// ```
/// use undivided::TensorView;
///
/// let x = TensorView::from_slice(&[1f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// let sum = undivided::add(x, TensorView::from_slice(&[10f32, 20.0], &[2])?)?;
/// assert_eq!(sum.to_vec::<f32>()?, [11.0, 22.0, 13.0, 24.0]);
/// assert_eq!(undivided::add_backward(x, &[2])?.to_vec::<f32>()?, [4.0, 6.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn add<'t>(x: impl Into<TensorView<'t>>, y: impl Into<TensorView<'t>>) -> Result<Tensor> {
    let x = x.into();
    // SAFETY: the inputs are borrowed and on the stream.
    unsafe { raw::add(&mut Allocating(x.stream), &x.view, &y.into().beside("y", "x", x.stream)?, ()) }
}

/// Writes [`add`]'s result into the caller's memory.
pub fn add_into<'t>(
    x: impl Into<TensorView<'t>>,
    y: impl Into<TensorView<'t>>,
    out: impl Into<TensorViewMut<'t>>,
) -> Result<()> {
    let x = x.into();
    let (y, out) = (y.into().beside("y", "x", x.stream)?, out.into().0.beside("out", "x", x.stream)?);
    // SAFETY: every view is borrowed and on the stream, and the output is borrowed exclusively.
    preallocated(x.stream, |caller| unsafe { raw::add(caller, &x.view, &y, out) })
}

/// The gradient of an operand of [`add`] that has `shape`: `grad` summed, in f32, over the axes that it was broadcast
/// along. Where there are none that is a copy, and `grad` itself would do.
pub fn add_backward<'t>(grad: impl Into<TensorView<'t>>, shape: &[usize]) -> Result<Tensor> {
    let grad = grad.into();
    // SAFETY: the input is borrowed and on the stream.
    if let Some(sum) = unsafe { raw::add_backward(&mut Allocating(grad.stream), &grad.view, shape) }? {
        return Ok(sum);
    }
    let strides = &grad.strides()[grad.shape().len() - shape.len()..];
    let same = View::new("grad", grad.view.address, grad.dtype(), shape, strides)?;
    add(TensorView::of(same, grad.stream), &Tensor::zeros(grad.dtype(), &[], grad.stream)?)
}
