//! RoPE as an operation of its own.

use crate::norm::{beside_x, forward, forward_into};
use crate::raw::{NormCall, Rotation};
use crate::{Layout, Result, Rotary, Tensor, TensorView, TensorViewMut};

/// Rotates queries or keys of shape (batch, tokens, heads, dim), or packed (tokens, heads, dim).
///
/// ```
/// use undivided::{ApplyRotary, Rotary, TensorView};
///
/// let (cos, sin) = (TensorView::from_slice(&[1f32, 0.0], &[2, 1])?, TensorView::from_slice(&[0f32, 1.0], &[2, 1])?);
/// let rotary = ApplyRotary::new(Rotary::new(cos, sin));
/// let out = rotary.forward(TensorView::from_slice(&[1f32, 2.0, 1.0, 2.0], &[1, 2, 1, 2])?)?;
/// assert_eq!(out.to_vec::<f32>()?, [1.0, 2.0, -2.0, 1.0]);
/// assert_eq!(rotary.backward(&out)?.to_vec::<f32>()?, [1.0, 2.0, 1.0, 2.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct ApplyRotary<'a> {
    rotary: Rotary<'a>,
    positions: Option<TensorView<'a>>,
    layout: Layout,
}

impl<'a> ApplyRotary<'a> {
    /// The positions count from 0 in each batch entry.
    pub fn new(rotary: Rotary<'a>) -> Self {
        Self { rotary, positions: None, layout: Layout::Bshd }
    }

    /// i32 or i64, of shape (tokens) or (batch, tokens). One that the tables lack is an error; on a GPU it makes that
    /// token NaN, and a later call returns the error.
    pub fn positions(self, positions: impl Into<TensorView<'a>>) -> Self {
        Self { positions: Some(positions.into()), ..self }
    }

    /// The order of the axes.
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    pub(crate) fn rotation(&self, x: TensorView) -> Result<Rotation> {
        let Rotary { cos, sin, interleaved } = self.rotary;
        let tables = [cos.beside("rotary's cos", "x", x.stream)?, sin.beside("rotary's sin", "x", x.stream)?];
        Rotation::of_tokens(&x.view, self.layout, tables, interleaved, beside_x("positions", self.positions, x)?)
    }

    /// The result has the type, the shape and the stride order of `x`.
    pub fn forward<'t>(&self, x: impl Into<TensorView<'t>>) -> Result<Tensor> {
        let x = x.into();
        forward(&NormCall::rotating(x.view, self.rotation(x)?), x)
    }

    /// Writes the result into the caller's memory.
    pub fn forward_into<'t>(&self, x: impl Into<TensorView<'t>>, out: impl Into<TensorViewMut<'t>>) -> Result<()> {
        let x = x.into();
        forward_into(&NormCall::rotating(x.view, self.rotation(x)?), x, out.into())
    }

    /// The gradient of `x`, from that of the output.
    pub fn backward<'t>(&self, grad: impl Into<TensorView<'t>>) -> Result<Tensor> {
        let grad = grad.into();
        forward(&NormCall::rotating(grad.view, self.rotation(grad)?.transposed()), grad)
    }
}
