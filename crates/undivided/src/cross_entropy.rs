//! A linear layer with its cross-entropy loss.

use undivided_core::ensure;

use crate::raw::{self, Allocating, Captured, CrossEntropy, CrossEntropyOptions, Epilogue, Loss, View};
use crate::{DType, Reduction, Result, Tensor, TensorView};

/// The cross-entropy of the logits `x · weightᵀ + bias` with a class for each row. It holds only a chunk of the logits at
/// a time.
///
/// `x` is (rows, in), `weight` is (classes, in), and `target` is (rows) of i64. The loss is f32.
///
/// ```
/// # use undivided::{LinearCrossEntropy, TensorView};
/// let x = TensorView::from_slice(&[1f32, 1.0], &[2, 1])?;
/// let weight = TensorView::from_slice(&[0f32, 0.0], &[2, 1])?;
/// let target = TensorView::from_slice(&[1i64, -100], &[2])?;
/// let (loss, gradients) = LinearCrossEntropy::new().with_gradients(x, weight, target, None)?;
/// assert_eq!(loss.to_vec::<f32>()?, [2f32.ln()]);
/// assert_eq!(gradients.weight.to_vec::<f32>()?, [0.5, -0.5]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct LinearCrossEntropy<'a> {
    bias: Option<TensorView<'a>>,
    options: CrossEntropyOptions,
}

/// The gradients of a [`LinearCrossEntropy`], each in its tensor's type.
#[derive(Debug)]
pub struct LossGradients {
    /// Of the input.
    pub x: Tensor,
    /// Of the weight.
    pub weight: Tensor,
    /// Of the bias, if there is one.
    pub bias: Option<Tensor>,
}

impl<'a> LinearCrossEntropy<'a> {
    /// The mean over the rows whose target is not −100.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a term to each class's logits. It is (classes), in `x`'s type or f32.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Rows with this target have no loss and no gradient.
    pub fn ignore_index(self, ignore_index: i64) -> Self {
        Self { options: CrossEntropyOptions { ignore_index, ..self.options }, ..self }
    }

    /// How the rows' losses become the result.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { options: CrossEntropyOptions { reduction, ..self.options }, ..self }
    }

    /// The share of the target distribution, from 0 to 1, that is spread evenly over all classes.
    pub fn label_smoothing(self, label_smoothing: f64) -> Self {
        Self { options: CrossEntropyOptions { label_smoothing, ..self.options }, ..self }
    }

    /// The logits become `softcap · tanh(logits / softcap)`.
    pub fn softcap(self, softcap: f64) -> Self {
        Self { options: CrossEntropyOptions { softcap: Some(softcap), ..self.options }, ..self }
    }

    /// The loss alone.
    pub fn forward<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        weight: impl Into<TensorView<'t>>,
        target: impl Into<TensorView<'t>>,
    ) -> Result<Tensor> {
        let x = x.into();
        let (problem, places) =
            (self.problem(x, weight.into(), target.into())?, Loss { loss: (), sums: [None; 3], workspace: () });
        // SAFETY: the inputs are borrowed and on the stream.
        Ok(unsafe { raw::linear_cross_entropy(&mut Allocating(x.stream), &problem, None, places) }?.loss)
    }

    /// The loss and its gradients. `grad` is the loss's own gradient, in its shape and in f32. A mean or a sum can do
    /// without, for a gradient of 1.
    pub fn with_gradients<'t>(
        &self,
        x: impl Into<TensorView<'t>>,
        weight: impl Into<TensorView<'t>>,
        target: impl Into<TensorView<'t>>,
        grad: Option<TensorView<'t>>,
    ) -> Result<(Tensor, LossGradients)> {
        let x = x.into();
        let (problem, caller) = (self.problem(x, weight.into(), target.into())?, &mut Allocating(x.stream));
        let grad = grad.map(|grad| grad.beside("grad", "x", x.stream)).transpose()?;
        let (of_rows, factor) = if self.options.reduction == Reduction::None { (grad, None) } else { (None, grad) };
        let shape = factor.as_ref().map_or(&[][..], View::shape);
        ensure!(shape.is_empty(), Value, "expected grad of shape [] like the loss, got {shape:?}");
        let places = Loss { loss: (), sums: [Some(()), Some(()), problem.bias.map(drop)], workspace: () };
        // SAFETY: the inputs are borrowed and on the stream.
        let Loss { loss, sums, workspace } =
            unsafe { raw::linear_cross_entropy(caller, &problem, of_rows.as_ref(), places) }?;
        drop(workspace);
        let mut finish = |sum: Tensor, dtype: DType| -> Result<Tensor> {
            let (view, epilogue) = (sum.view().view, Epilogue::default().with(Captured::Scale, factor));
            if factor.is_none() && view.dtype == dtype {
                return Ok(sum);
            }
            // SAFETY: likewise.
            Ok(unsafe { raw::elementwise(caller, &view, dtype, &epilogue, (), None) }?.0)
        };
        let [Some(dx), Some(dweight), dbias] = sums else { unreachable!("both were given places") };
        let bias = dbias.zip(problem.bias).map(|(sum, bias)| finish(sum, bias.dtype)).transpose()?;
        Ok((loss, LossGradients { x: finish(dx, x.view.dtype)?, weight: finish(dweight, x.view.dtype)?, bias }))
    }

    fn problem(&self, x: TensorView, weight: TensorView, target: TensorView) -> Result<CrossEntropy> {
        let (weight, target) = (weight.beside("weight", "x", x.stream)?, target.beside("target", "x", x.stream)?);
        let bias = self.bias.map(|bias| bias.beside("bias", "x", x.stream)).transpose()?;
        CrossEntropy::new(&x.view, &weight, bias.as_ref(), &target, self.options)
    }
}
