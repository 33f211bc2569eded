//! Attention's backward pass.

use crate::raw::{self, Allocating, BackwardInputs, Caller, Outcome, Outputs, View, preallocated};
use crate::view::optional;
use crate::{Attention, Result, Stream, Tensor, TensorView, TensorViewMut};

/// The gradients of attention's results. The output's gradient alone converts to it.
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

/// The gradients of attention's inputs, each with its input's shape and type.
///
/// With [`TensorViewMut`]s, it says where [`Saved::backward_into`] and [`Attention::backward_into`] write them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Gradients<T = Tensor> {
    /// Of q.
    pub dq: T,
    /// Of k, summed over the query heads that share a KV head.
    pub dk: T,
    /// Of v, likewise.
    pub dv: T,
    /// Of the bias. It is returned if [`Attention::bias_gradient`] asked for it.
    pub dbias: Option<T>,
    /// Of the sinks. It is returned if there are any.
    pub dsinks: Option<T>,
    /// Of the tensors of [`Attention::learned`], in their order. Each is contiguous.
    pub dcaptured: Vec<T>,
}

impl<T> Gradients<T> {
    /// Without `dbias`, `dsinks` and `dcaptured`. Set those fields to have them written too.
    pub fn new(dq: T, dk: T, dv: T) -> Self {
        Self { dq, dk, dv, dbias: None, dsinks: None, dcaptured: Vec::new() }
    }
}

impl Gradients<TensorViewMut<'_>> {
    fn on(self, stream: Stream) -> Result<Gradients<View>> {
        let dcaptured = self.dcaptured.into_iter().map(|it| it.0.beside_q("dcaptured", stream));
        Ok(Gradients {
            dq: self.dq.0.beside_q("dq", stream)?,
            dk: self.dk.0.beside_q("dk", stream)?,
            dv: self.dv.0.beside_q("dv", stream)?,
            dbias: optional("dbias", self.dbias.map(|dbias| dbias.0), stream)?,
            dsinks: optional("dsinks", self.dsinks.map(|dsinks| dsinks.0), stream)?,
            dcaptured: dcaptured.collect::<Result<_>>()?,
        })
    }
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
    q: TensorView<'a>,
    k: TensorView<'a>,
    v: TensorView<'a>,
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
        self.pass().new_gradients(grad.into())
    }

    /// Writes the inputs' gradients into the caller's memory, which may have any strides.
    pub fn backward_into<'t>(&self, grad: impl Into<Upstream<'t>>, gradients: Gradients<TensorViewMut>) -> Result<()> {
        self.pass().write_gradients(grad.into(), gradients)
    }

    fn pass(&self) -> Pass<'_> {
        let Self { ref attention, q, k, v, .. } = *self;
        Pass { attention, q, k, v, out: self.out.view(), saved: raw::Saved::Statistics(self.statistics.view().view) }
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
        let (q, k, v) = (q.into(), k.into(), v.into());
        let wanted = Outputs { out: (), lse: Some(()), statistics: Some(()) };
        let Outputs { out, lse, statistics } = self.new_outputs(q, k, v, wanted)?;
        let (lse, statistics) = lse.zip(statistics).expect("both were wanted");
        Ok(Saved { attention: *self, q, k, v, out, lse, statistics })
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
        self.pass(q.into(), k.into(), v.into(), out.into(), lse.into())?.new_gradients(grad.into())
    }

    /// Like [`backward`](Self::backward), into the caller's memory, which may have any strides.
    #[expect(clippy::too_many_arguments, reason = "those of `backward`, and the outputs")]
    pub fn backward_into<'t>(
        &self,
        grad: impl Into<Upstream<'t>>,
        q: impl Into<TensorView<'t>>,
        k: impl Into<TensorView<'t>>,
        v: impl Into<TensorView<'t>>,
        out: impl Into<TensorView<'t>>,
        lse: impl Into<TensorView<'t>>,
        gradients: Gradients<TensorViewMut>,
    ) -> Result<()> {
        self.pass(q.into(), k.into(), v.into(), out.into(), lse.into())?.write_gradients(grad.into(), gradients)
    }

    fn pass<'t>(
        &'t self,
        q: TensorView<'t>,
        k: TensorView<'t>,
        v: TensorView<'t>,
        out: TensorView<'t>,
        lse: TensorView,
    ) -> Result<Pass<'t>> {
        Ok(Pass { attention: self, q, k, v, out, saved: raw::Saved::Lse(lse.beside_q("lse", q.stream)?) })
    }
}

/// A forward pass that has run.
struct Pass<'a> {
    attention: &'a Attention<'a>,
    q: TensorView<'a>,
    k: TensorView<'a>,
    v: TensorView<'a>,
    out: TensorView<'a>,
    /// Borrowed, and on q's stream.
    saved: raw::Saved,
}

impl Pass<'_> {
    fn new_gradients(&self, upstream: Upstream) -> Result<Gradients> {
        let Attention { bias, bias_gradient, sinks, learned, .. } = *self.attention;
        let (dbias, dsinks) = (bias.filter(|_| bias_gradient).map(drop), sinks.map(drop));
        let places = Gradients { dbias, dsinks, dcaptured: vec![(); learned.len()], ..Gradients::new((), (), ()) };
        self.run(&mut Allocating(self.q.stream), upstream, places)
    }

    fn write_gradients(&self, upstream: Upstream, gradients: Gradients<TensorViewMut>) -> Result<()> {
        preallocated(self.q.stream, |caller| self.run(caller, upstream, gradients.on(self.q.stream)?))
    }

    /// The places are new, or borrowed exclusively and on q's stream.
    fn run<C: Caller>(
        &self,
        caller: &mut C,
        upstream: Upstream,
        places: Gradients<C::Place>,
    ) -> Outcome<C, Gradients<C::Tensor>> {
        let (call, stream) = (self.attention.call(self.q, self.k, self.v)?, self.q.stream);
        let inputs = BackwardInputs {
            grad: upstream.grad.beside_q("grad", stream)?,
            grad_lse: optional("grad_lse", upstream.grad_lse, stream)?,
            out: self.out.beside_q("out", stream)?,
            saved: self.saved,
            deterministic: self.attention.deterministic,
        };
        // SAFETY: the inputs are borrowed and on the stream.
        unsafe { raw::attention_backward(caller, &call, &inputs, places) }
    }
}
