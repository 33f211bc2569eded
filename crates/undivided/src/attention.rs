//! Attention's options, and its forward pass.

use crate::raw::{self, Allocating, Call, Causal, KeyRange, Offsets, Outputs, Seed, preallocated};
use crate::view::optional;
use crate::{BlockMask, Expr, Layout, PreparedMask, Result, Tensor, TensorView, TensorViewMut};

/// Attention with a set of options. All are off at first, and any can be combined.
///
/// q, k and v are f16, bf16 or f32, with any strides. q's heads are a multiple of the KV heads (GQA), and v's head
/// dim may differ from q's and k's. A score is `scale·q·k`, then capped, then changed by `score_mod`, then given
/// the bias and ALiBi, then masked.
/// A row that sees no key has output 0, log-sum-exp −∞ and gradients 0. Options are checked when a pass runs.
///
/// ```
/// # use undivided::{Attention, TensorView};
/// let (zeros, values) = ([0f32; 4], [0f32, 1.0, 2.0, 3.0]);
/// let q = TensorView::from_slice(&zeros, &[1, 4, 1, 1])?;
/// let v = TensorView::from_slice(&values, &[1, 4, 1, 1])?;
/// let out = Attention::new().causal(true).window(Some(1), None).forward(q, q, v)?;
/// assert_eq!(out.to_vec::<f32>()?, [0.0, 0.5, 1.5, 2.5]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Attention<'a> {
    layout: Layout,
    cu_seqlens_q: Option<TensorView<'a>>,
    cu_seqlens_k: Option<TensorView<'a>>,
    key_start: Option<TensorView<'a>>,
    key_end: Option<TensorView<'a>>,
    scale: Option<f64>,
    causal: bool,
    diagonal: Option<i64>,
    window_left: Option<usize>,
    window_right: Option<usize>,
    softcap: Option<f64>,
    alibi: Option<TensorView<'a>>,
    pub(crate) sinks: Option<TensorView<'a>>,
    mask: Option<TensorView<'a>>,
    prepared_mask: Option<TensorView<'a>>,
    pub(crate) bias: Option<TensorView<'a>>,
    pub(crate) bias_gradient: bool,
    score_mod: Option<&'a Expr<'a>>,
    mask_mod: Option<&'a Expr<'a>>,
    block_mask: Option<&'a BlockMask<'a>>,
    pub(crate) learned: &'a [TensorView<'a>],
    fp8: bool,
    dropout: f64,
    seed: u64,
    stored_seed: Option<TensorView<'a>>,
    pub(crate) deterministic: bool,
}

impl<'a> Attention<'a> {
    /// Plain attention.
    pub fn new() -> Self {
        Self::default()
    }

    /// The order of the axes of q, k, v and the output; by default (batch, sequence, heads, dim).
    pub fn layout(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }

    /// Makes q, k and v (tokens, heads, dim), with sequences end to end. Sequence `i` has the queries from
    /// `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise its keys; both are i32. Tokens in no sequence get
    /// output 0. It does not go with a mask, a bias or a key range.
    pub fn packed(self, cu_seqlens_q: impl Into<TensorView<'a>>, cu_seqlens_k: impl Into<TensorView<'a>>) -> Self {
        Self { cu_seqlens_q: Some(cu_seqlens_q.into()), cu_seqlens_k: Some(cu_seqlens_k.into()), ..self }
    }

    /// For a padded batch: entry `i` uses only the keys from `start[i]` up to `end[i]`; both are i32.
    pub fn key_range(self, start: impl Into<TensorView<'a>>, end: impl Into<TensorView<'a>>) -> Self {
        Self { key_start: Some(start.into()), key_end: Some(end.into()), ..self }
    }

    /// What `q·k` is multiplied by: any finite number, by default 1/√dim.
    pub fn scale(self, scale: f64) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Whether a query sees no key after its own: see [`diagonal`](Self::diagonal).
    pub fn causal(self, causal: bool) -> Self {
        Self { causal, ..self }
    }

    /// Makes key `i + diagonal` query `i`'s own, for causal masks, windows and ALiBi. By default the last query's own
    /// is the last key in use; 0 is the top-left alignment.
    pub fn diagonal(self, diagonal: i64) -> Self {
        Self { diagonal: Some(diagonal), ..self }
    }

    /// A query sees only this many keys to each side of its own, and that one. `None` is unbounded.
    pub fn window(self, left: Option<usize>, right: Option<usize>) -> Self {
        Self { window_left: left, window_right: right, ..self }
    }

    /// Whether a forward pass for inference may quantize its 16-bit inputs to 8 bits, which costs about 4% of relative
    /// error. It does so only where that is faster: on Hopper, for long sequences with head dims of 65 to 128, and with
    /// no option that changes scores, no sinks, mask or dropout.
    pub fn fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// Replaces each scaled score `s` with `softcap·tanh(s / softcap)`.
    pub fn softcap(self, softcap: f64) -> Self {
        Self { softcap: Some(softcap), ..self }
    }

    /// Adds −slope × the distance from a query's own key. The slopes are (heads) or (batch, heads).
    pub fn alibi(self, slopes: impl Into<TensorView<'a>>) -> Self {
        Self { alibi: Some(slopes.into()), ..self }
    }

    /// One logit for each head, which joins every row's softmax and has no value.
    pub fn sinks(self, logits: impl Into<TensorView<'a>>) -> Self {
        Self { sinks: Some(logits.into()), ..self }
    }

    /// Booleans that broadcast to (batch, heads, queries, keys); true means seen.
    pub fn mask(self, mask: impl Into<TensorView<'a>>) -> Self {
        Self { mask: Some(mask.into()), prepared_mask: None, ..self }
    }

    /// Like [`mask`](Self::mask), from [`prepare_mask`](crate::prepare_mask).
    pub fn prepared_mask(self, mask: &'a PreparedMask) -> Self {
        Self { mask: Some(mask.outline), prepared_mask: Some(mask.bits.view()), ..self }
    }

    /// Terms added to the scores, which broadcast to (batch, heads, queries, keys). Only −∞ hides a key.
    pub fn bias(self, bias: impl Into<TensorView<'a>>) -> Self {
        Self { bias: Some(bias.into()), ..self }
    }

    /// Whether the backward pass gives the bias's gradient, which is as large as the bias.
    pub fn bias_gradient(self, bias_gradient: bool) -> Self {
        Self { bias_gradient, ..self }
    }

    /// Replaces each scaled score with a formula of [`Expr::score`] and its indices.
    pub fn score_mod(self, formula: &'a Expr<'a>) -> Self {
        Self { score_mod: Some(formula), ..self }
    }

    /// A query sees only the keys for which this formula of their indices is true.
    pub fn mask_mod(self, formula: &'a Expr<'a>) -> Self {
        Self { mask_mod: Some(formula), ..self }
    }

    /// Visits only the listed blocks, and applies [`mask_mod`](Self::mask_mod) only in the partial ones. It does not go
    /// with a mask, a key range, packed sequences or a cache.
    pub fn block_mask(self, mask: &'a BlockMask<'a>) -> Self {
        Self { block_mask: Some(mask), ..self }
    }

    /// The tensors of [`score_mod`](Self::score_mod) whose gradients the backward pass gives, as
    /// [`Gradients::dcaptured`](crate::Gradients::dcaptured).
    pub fn learned(self, tensors: &'a [TensorView<'a>]) -> Self {
        Self { learned: tensors, ..self }
    }

    /// Drops each element of the softmax with this probability, and scales up the rest.
    /// One seed drops the same ones on every device and in both passes.
    pub fn dropout(self, probability: f64, seed: u64) -> Self {
        Self { dropout: probability, seed, stored_seed: None, ..self }
    }

    /// Like [`dropout`](Self::dropout), with the seed in one i64 on the device, so that a graph's replays can differ.
    pub fn dropout_with_stored_seed(self, probability: f64, seed: impl Into<TensorView<'a>>) -> Self {
        Self { dropout: probability, stored_seed: Some(seed.into()), ..self }
    }

    /// Whether the GPU's backward pass gives the same bits on every run, at some cost in time. The forward pass and
    /// the CPU always do.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// The output, whose axes lie in memory in the order of q's.
    pub fn forward<'t>(
        &self,
        q: impl Into<TensorView<'t>>,
        k: impl Into<TensorView<'t>>,
        v: impl Into<TensorView<'t>>,
    ) -> Result<Tensor> {
        Ok(self.new_outputs(q.into(), k.into(), v.into(), Outputs { out: (), lse: None, statistics: None })?.out)
    }

    /// The output, and each row's natural log-sum-exp: f32 (batch, heads, queries), or (heads, tokens) if packed.
    pub fn forward_with_lse<'t>(
        &self,
        q: impl Into<TensorView<'t>>,
        k: impl Into<TensorView<'t>>,
        v: impl Into<TensorView<'t>>,
    ) -> Result<(Tensor, Tensor)> {
        let wanted = Outputs { out: (), lse: Some(()), statistics: None };
        let Outputs { out, lse, .. } = self.new_outputs(q.into(), k.into(), v.into(), wanted)?;
        Ok((out, lse.expect("it was wanted")))
    }

    /// Writes the output, and the log-sum-exp if there is a place for it, into the caller's memory. `lse` must be
    /// contiguous.
    pub fn forward_into<'t>(
        &self,
        q: impl Into<TensorView<'t>>,
        k: impl Into<TensorView<'t>>,
        v: impl Into<TensorView<'t>>,
        out: impl Into<TensorViewMut<'t>>,
        lse: Option<TensorViewMut>,
    ) -> Result<()> {
        let q = q.into();
        let call = self.call(q, k.into(), v.into())?;
        let (out, lse) = (out.into().0.beside_q("out", q.stream)?, optional("lse", lse.map(|lse| lse.0), q.stream)?);
        // SAFETY: every view is borrowed and on the stream, and the outputs are borrowed exclusively.
        preallocated(q.stream, |caller| unsafe {
            raw::attention(caller, &call, Outputs { out, lse, statistics: None })
        })
    }

    pub(crate) fn new_outputs(
        &self,
        q: TensorView,
        k: TensorView,
        v: TensorView,
        wanted: Outputs<()>,
    ) -> Result<Outputs<Tensor>> {
        // SAFETY: the inputs are borrowed and on the stream.
        unsafe { raw::attention(&mut Allocating(q.stream), &self.call(q, k, v)?, wanted) }
    }

    /// All of its views are on q's stream.
    pub(crate) fn call(&self, q: TensorView, k: TensorView, v: TensorView) -> Result<Call> {
        let stream = q.stream;
        let one = |name, view| optional(name, view, stream);
        let offsets = one("cu_seqlens_q", self.cu_seqlens_q)?.zip(one("cu_seqlens_k", self.cu_seqlens_k)?);
        let key_range = one("key_range's start", self.key_start)?.zip(one("key_range's end", self.key_end)?);
        let side = |keys: Option<usize>| keys.and_then(|keys| keys.try_into().ok()).unwrap_or(-1);
        Ok(Call {
            q: q.view,
            k: k.beside_q("k", stream)?,
            v: v.beside_q("v", stream)?,
            layout: self.layout,
            offsets: offsets.map(|(queries, keys)| Offsets { queries, keys }),
            key_range: key_range.map(|(start, end)| KeyRange { start, end }),
            scale: self.scale,
            causal: if self.causal { Causal::BottomRight } else { Causal::No },
            diagonal: self.diagonal,
            window: [side(self.window_left), side(self.window_right)],
            softcap: self.softcap,
            alibi: one("alibi", self.alibi)?,
            sinks: one("sinks", self.sinks)?,
            mask: one("mask", self.mask)?,
            prepared_mask: one("mask", self.prepared_mask)?,
            bias: one("bias", self.bias)?,
            functions: crate::expr::functions([self.score_mod, self.mask_mod], self.learned, stream)?,
            block_mask: self.block_mask.map(|mask| mask.on(stream)).transpose()?,
            allows_8_bits: self.fp8,
            dropout: self.dropout,
            seed: Some(one("seed", self.stored_seed)?.map_or(Seed::Value(self.seed), Seed::Stored)),
        })
    }
}
