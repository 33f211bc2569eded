//! Matrix products.

use undivided_core::matmul::{Problem, Product};

use crate::internal::{self, runtime::StreamScratch};
use crate::{Activation, Result, Stream, Tensor, TensorView, TensorViewMut};

/// `a · b`, with sums in f32, as a new contiguous tensor.
///
/// Both are f16, bf16 or f32, with any strides. The last two axes are the matrices, and those before them broadcast. A
/// vector is a row of `a` or a column of `b`, and the result lacks that axis.
///
/// ```
/// # use undivided::{TensorView, matmul};
/// let a = TensorView::from_slice(&[1f32, 2.0, 3.0, 4.0], &[2, 2])?;
/// assert_eq!(matmul(a, a.transpose(0, 1)?)?.to_vec::<f32>()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn matmul<'t>(a: impl Into<TensorView<'t>>, b: impl Into<TensorView<'t>>) -> Result<Tensor> {
    Checked::matmul(a.into(), b.into())?.run()
}

/// Like [`matmul`], into the caller's memory, which may have any strides.
pub fn matmul_into<'t>(
    a: impl Into<TensorView<'t>>,
    b: impl Into<TensorView<'t>>,
    out: impl Into<TensorViewMut<'t>>,
) -> Result<()> {
    Checked::matmul(a.into(), b.into())?.run_into(out.into())
}

/// A linear layer: `activation(x · weightᵀ + bias)` in one kernel, rounded once.
///
/// `x` is (…, in), and `weight` is (out, in).
///
/// ```
/// # use undivided::{Activation, Linear, TensorView};
/// let x = TensorView::from_slice(&[1f32, 2.0], &[1, 2])?;
/// let weight = TensorView::from_slice(&[1f32, 1.0, -1.0, -1.0], &[2, 2])?;
/// let bias = TensorView::from_slice(&[0.5f32, 0.5], &[2])?;
/// let out = Linear::new().bias(bias).activation(Activation::Relu).forward(x, weight)?;
/// assert_eq!(out.to_vec::<f32>()?, [3.5, 0.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Linear<'a> {
    bias: Option<TensorView<'a>>,
    activation: Option<Activation>,
}

impl<'a> Linear<'a> {
    /// Without a bias or an activation.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a term to each column. It is (out), in `x`'s type or f32.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Applies a function to each sum, after the bias.
    pub fn activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// The result, which is contiguous.
    pub fn forward<'t>(&self, x: impl Into<TensorView<'t>>, weight: impl Into<TensorView<'t>>) -> Result<Tensor> {
        self.checked(x.into(), weight.into())?.run()
    }

    /// Writes the result into the caller's memory, which may have any strides.
    pub fn forward_into<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        weight: impl Into<TensorView<'t>>,
        out: impl Into<TensorViewMut<'t>>,
    ) -> Result<()> {
        self.checked(x.into(), weight.into())?.run_into(out.into())
    }

    fn checked(&self, x: TensorView, weight: TensorView) -> Result<Checked> {
        let bias = self.bias.map(|bias| bias.beside("bias", "x", x.stream)).transpose()?;
        let problem =
            Problem::linear(&x.view, &weight.beside("weight", "x", x.stream)?, bias.as_ref(), self.activation)?;
        Ok(Checked { problem, first: "x", stream: x.stream })
    }
}

/// A problem whose views are still borrowed, with the name and the stream of its first argument.
struct Checked {
    problem: Problem,
    first: &'static str,
    stream: Stream,
}

impl Checked {
    fn matmul(a: TensorView, b: TensorView) -> Result<Self> {
        Ok(Self { problem: Problem::matmul(&a.view, &b.beside("b", "a", a.stream)?)?, first: "a", stream: a.stream })
    }

    fn run(&self) -> Result<Tensor> {
        let mut out = Tensor::unwritten(&self.problem.output_layout()?, self.stream)?;
        self.run_into(out.view_mut())?;
        Ok(out)
    }

    fn run_into(&self, out: TensorViewMut) -> Result<()> {
        let product = Product::new(&self.problem, &out.0.beside("out", self.first, self.stream)?)?;
        // SAFETY: every view is borrowed and on the stream, and the output is borrowed exclusively.
        unsafe { internal::matmul(&product, self.stream, &mut StreamScratch::default()) }
    }
}
