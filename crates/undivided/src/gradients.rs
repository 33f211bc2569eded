//! Attention's backward pass.

use undivided_core::View;
use undivided_core::attention::{self, Backward, BackwardViews};

use crate::attention::run_forward;
use crate::internal::{self, runtime::StreamScratch};
use crate::{Attention, Result, Tensor, TensorView};

/// The gradients of a loss by attention's results. The output's gradient alone converts to it.
#[derive(Clone, Copy, Debug)]
pub struct Upstream<'a> {
    grad: TensorView<'a>,
    grad_lse: Option<TensorView<'a>>,
}

impl<'a> Upstream<'a> {
    /// For a loss that depends on the log-sum-exp too.
    pub fn with_lse(grad: impl Into<TensorView<'a>>, grad_lse: impl Into<TensorView<'a>>) -> Self {
        Self { grad: grad.into(), grad_lse: Some(grad_lse.into()) }
    }
}

impl<'a, T: Into<TensorView<'a>>> From<T> for Upstream<'a> {
    fn from(grad: T) -> Self {
        Self { grad: grad.into(), grad_lse: None }
    }
}

/// The gradients of a loss by attention's inputs, each with its input's shape and type.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients {
    /// By q.
    pub dq: Tensor,
    /// By k, summed over the query heads that share a key head.
    pub dk: Tensor,
    /// By v, likewise.
    pub dv: Tensor,
    /// By the bias, if [`Attention::bias_gradient`] asked for it.
    pub dbias: Option<Tensor>,
    /// By the sinks, if there are any.
    pub dsinks: Option<Tensor>,
}

/// A forward pass with all that its backward pass needs: its borrowed inputs, its output and two numbers for each row.
///
/// ```
/// # use undivided::{Attention, TensorView};
/// let q = TensorView::from_slice(&[0f32; 2], &[1, 2, 1, 1])?;
/// let ones = TensorView::from_slice(&[1f32; 2], &[1, 2, 1, 1])?;
/// let saved = Attention::new().causal(true).forward_for_backward(q, q, ones)?;
/// assert_eq!(saved.out().to_vec::<f32>()?, [1.0, 1.0]);
/// assert_eq!(saved.backward(ones)?.dv.to_vec::<f32>()?, [1.5, 0.5]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Debug)]
pub struct Saved<'a> {
    attention: Attention<'a>,
    inputs: [TensorView<'a>; 3],
    out: Tensor,
    lse: Tensor,
    statistics: Tensor,
}

impl Saved<'_> {
    /// The output.
    pub fn out(&self) -> &Tensor {
        &self.out
    }

    /// Each row's log-sum-exp, as from [`Attention::forward_with_lse`].
    pub fn lse(&self) -> &Tensor {
        &self.lse
    }

    /// The inputs' gradients, from the output's, which may have any strides.
    pub fn backward<'t>(&self, grad: impl Into<Upstream<'t>>) -> Result<Gradients> {
        let statistics = attention::Saved::Statistics(self.statistics.view().view);
        self.attention.gradients(grad.into(), self.inputs, self.out.view(), statistics)
    }
}

impl<'a> Attention<'a> {
    /// The forward pass, keeping what the backward pass needs.
    pub fn forward_for_backward(
        &self,
        q: impl Into<TensorView<'a>>,
        k: impl Into<TensorView<'a>>,
        v: impl Into<TensorView<'a>>,
    ) -> Result<Saved<'a>> {
        let inputs = [q.into(), k.into(), v.into()];
        let (problem, stream) = self.problem(inputs)?;
        let mut out = Tensor::unwritten(&problem.output_layout(), stream)?;
        let mut lse = Tensor::unwritten(&problem.lse_layout()?, stream)?;
        let mut statistics = Tensor::unwritten(&problem.statistics_layout()?, stream)?;
        run_forward(problem, stream, out.view_mut(), Some(lse.view_mut()), Some(statistics.view_mut()))?;
        Ok(Saved { attention: *self, inputs, out, lse, statistics })
    }

    /// The backward pass from a given output and log-sum-exp, which may be those of more keys than `k`, as in ring
    /// attention.
    ///
    /// One f32 holds a row's sum less well as its scores grow, and not at all beyond 2²⁴;
    /// [`forward_for_backward`](Self::forward_for_backward) has no such limit.
    pub fn backward<'t>(
        &self,
        grad: impl Into<Upstream<'t>>,
        q: impl Into<TensorView<'t>>,
        k: impl Into<TensorView<'t>>,
        v: impl Into<TensorView<'t>>,
        out: impl Into<TensorView<'t>>,
        lse: impl Into<TensorView<'t>>,
    ) -> Result<Gradients> {
        let inputs = [q.into(), k.into(), v.into()];
        let lse = attention::Saved::Lse(lse.into().beside_q("lse", inputs[0].stream)?);
        self.gradients(grad.into(), inputs, out.into(), lse)
    }

    fn gradients(
        &self,
        upstream: Upstream,
        inputs: [TensorView; 3],
        out: TensorView,
        saved: attention::Saved,
    ) -> Result<Gradients> {
        let (problem, stream) = self.problem(inputs)?;
        let new = |layout: View| Tensor::unwritten(&layout, stream);
        let like = |input: TensorView| new(View::contiguous("the gradient", 0, input.dtype(), input.shape())?);
        let [dq, dk, dv] = problem.gradient_layouts();
        let gradients = Gradients {
            dq: new(dq)?,
            dk: new(dk)?,
            dv: new(dv)?,
            dbias: self.bias.filter(|_| self.bias_gradient).map(like).transpose()?,
            dsinks: self.sinks.map(like).transpose()?,
        };
        let views = BackwardViews {
            grad: upstream.grad.beside_q("grad", stream)?,
            out: out.beside_q("out", stream)?,
            saved,
            grad_lse: upstream.grad_lse.map(|view| view.beside_q("grad_lse", stream)).transpose()?,
            dq: gradients.dq.view().view,
            dk: gradients.dk.view().view,
            dv: gradients.dv.view().view,
            dbias: gradients.dbias.as_ref().map(internal::view_of),
            dsinks: gradients.dsinks.as_ref().map(internal::view_of),
        };
        let pass = Backward::new(problem, &views, self.deterministic)?;
        // SAFETY: every input is borrowed and on the stream, and the gradients are new.
        unsafe { internal::backward(&pass, stream, &mut StreamScratch::default()) }?;
        Ok(gradients)
    }
}
