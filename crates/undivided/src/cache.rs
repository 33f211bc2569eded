//! Attention over a KV cache.

use crate::raw::{self, Allocating, CacheWrite, Caller, Outcome, QueryPositions, preallocated};
use crate::view::optional;
use crate::{Attention, Result, Tensor, TensorView, TensorViewMut};

/// A rotary position embedding (RoPE) of the queries and the new keys.
///
/// A key's position is its slot in its sequence, and the last query's is the last key's.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Rotary<'a> {
    pub(crate) cos: TensorView<'a>,
    pub(crate) sin: TensorView<'a>,
    pub(crate) interleaved: bool,
}

impl<'a> Rotary<'a> {
    /// Both are (positions, pairs), of any float type. Columns `i` and `i + pairs` of a head rotate together, and those
    /// from `2 · pairs` on are left as they are.
    pub fn new(cos: impl Into<TensorView<'a>>, sin: impl Into<TensorView<'a>>) -> Self {
        Self { cos: cos.into(), sin: sin.into(), interleaved: false }
    }

    /// Whether columns `2i` and `2i + 1` rotate together instead.
    pub fn interleaved(self, interleaved: bool) -> Self {
        Self { interleaved, ..self }
    }
}

/// The scales of FP8 caches: a key or a value is what its cache holds, times its scale.
///
/// Each is f32 of shape () or (KV heads), and in attention also (batch, KV heads). A token is divided by it on its way
/// into the cache, and saturates at ±448. One that is FP8 already is stored as it is.
///
/// ```
/// # use undivided::{Attention, Cache, CacheScales, F8E4M3, TensorView, TensorViewMut};
/// let (mut k, mut v) = ([F8E4M3::ZERO; 2], [F8E4M3::ZERO; 2]);
/// let [k_cache, v_cache] = [&mut k, &mut v].map(|cache| TensorViewMut::from_slice(cache, &[1, 1, 2, 1]));
/// let token = TensorView::from_slice(&[1024f32; 2], &[1, 1, 2, 1])?;
/// let scales = CacheScales::new(TensorView::from_slice(&[1f32], &[])?, TensorView::from_slice(&[1f32, 4.0], &[2])?);
/// let cache = Cache::appending(k_cache?, v_cache?, TensorView::from_slice(&[0], &[1])?, token, token);
/// assert_eq!(Attention::new().forward_cached(token, cache.scales(scales))?.to_vec::<f32>()?, [448.0, 1024.0]);
/// assert_eq!(v.map(|stored| stored.to_f32()), [448.0, 256.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct CacheScales<'a> {
    k: TensorView<'a>,
    v: TensorView<'a>,
}

impl<'a> CacheScales<'a> {
    /// Of the keys and of the values. For MLA, give the same twice.
    pub fn new(k_scale: impl Into<TensorView<'a>>, v_scale: impl Into<TensorView<'a>>) -> Self {
        Self { k: k_scale.into(), v: v_scale.into() }
    }

    /// Like [`write_cache`], into FP8 caches with these scales.
    pub fn write_cache<'t>(
        self,
        k_cache: impl Into<TensorViewMut<'t>>,
        v_cache: impl Into<TensorViewMut<'t>>,
        new_k: impl Into<TensorView<'t>>,
        new_v: impl Into<TensorView<'t>>,
        slots: impl Into<TensorView<'t>>,
    ) -> Result<()> {
        write([k_cache.into(), v_cache.into()], [new_k.into(), new_v.into()], slots.into(), Some(self))
    }
}

/// A KV cache, as one call of [`Attention::forward_cached`] uses it.
///
/// The caches are (batch, capacity, KV heads, dim), of q's type or [FP8](CacheScales). `lengths` is i32, and counts each
/// sequence's slots in use before anything is appended; it is not changed. Other slots are ignored. On a GPU the host
/// reads none of the integers, so a captured call serves every step.
///
/// ```
/// # use undivided::{Attention, Cache, TensorView, TensorViewMut};
/// let (mut k, mut v) = ([0f32; 4], [0.0, 2.0, f32::NAN, f32::NAN]);
/// let (zero, four) = (TensorView::from_slice(&[0f32], &[1; 4])?, TensorView::from_slice(&[4f32], &[1; 4])?);
/// let [k_cache, v_cache] = [&mut k, &mut v].map(|cache| TensorViewMut::from_slice(cache, &[1, 4, 1, 1]));
/// let cache = Cache::appending(k_cache?, v_cache?, TensorView::from_slice(&[2], &[1])?, zero, four);
/// assert_eq!(Attention::new().forward_cached(zero, cache)?.to_vec::<f32>()?, [2.0]);
/// assert_eq!(v[..3], [0.0, 2.0, 4.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct Cache<'a> {
    /// Both were borrowed exclusively if there is anything to append. That is why a call consumes the cache.
    k: TensorView<'a>,
    values: Values<'a>,
    lengths: TensorView<'a>,
    new_k: Option<TensorView<'a>>,
    new_v: Option<TensorView<'a>>,
    scales: Option<CacheScales<'a>>,
    pages: Option<TensorView<'a>>,
    rows: Option<TensorView<'a>>,
    starts: Option<TensorView<'a>>,
    rotary: Option<Rotary<'a>>,
    query_offsets: Option<TensorView<'a>>,
    tree_mask: Option<TensorView<'a>>,
    batch_invariant: bool,
}

#[derive(Debug)]
enum Values<'a> {
    Separate(TensorView<'a>),
    /// This many of the keys' first columns.
    Latent(usize),
}

impl<'a> Cache<'a> {
    fn of(k: TensorView<'a>, values: Values<'a>, lengths: TensorView<'a>) -> Self {
        let (new_k, new_v, pages, rows, starts, rotary, query_offsets, tree_mask, batch_invariant) = Default::default();
        Self {
            k,
            values,
            lengths,
            new_k,
            new_v,
            scales: None,
            pages,
            rows,
            starts,
            rotary,
            query_offsets,
            tree_mask,
            batch_invariant,
        }
    }

    /// A cache that is only read.
    pub fn new(k: impl Into<TensorView<'a>>, v: impl Into<TensorView<'a>>, lengths: impl Into<TensorView<'a>>) -> Self {
        Self::of(k.into(), Values::Separate(v.into()), lengths.into())
    }

    /// A cache to which `new_k` and `new_v`, (batch, tokens, heads, dim), are appended first.
    pub fn appending(
        k: impl Into<TensorViewMut<'a>>,
        v: impl Into<TensorViewMut<'a>>,
        lengths: impl Into<TensorView<'a>>,
        new_k: impl Into<TensorView<'a>>,
        new_v: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { new_k: Some(new_k.into()), new_v: Some(new_v.into()), ..Self::new(k.into().0, v.into().0, lengths) }
    }

    /// For multi-head latent attention (MLA): the values are the first `value_dim` columns of the keys.
    pub fn latent(k: impl Into<TensorView<'a>>, value_dim: usize, lengths: impl Into<TensorView<'a>>) -> Self {
        Self::of(k.into(), Values::Latent(value_dim), lengths.into())
    }

    /// Like [`latent`](Self::latent), with `new_k` appended first.
    pub fn latent_appending(
        k: impl Into<TensorViewMut<'a>>,
        value_dim: usize,
        lengths: impl Into<TensorView<'a>>,
        new_k: impl Into<TensorView<'a>>,
    ) -> Self {
        Self { new_k: Some(new_k.into()), ..Self::latent(k.into().0, value_dim, lengths) }
    }

    /// For FP8 caches. Without it their scales are 1.
    pub fn scales(self, scales: CacheScales<'a>) -> Self {
        Self { scales: Some(scales), ..self }
    }

    /// Makes the caches (pages, page size, heads, dim). The page table is i32 (batch, pages of a sequence);
    /// entries that a call does not need may hold anything.
    pub fn pages(self, table: impl Into<TensorView<'a>>) -> Self {
        Self { pages: Some(table.into()), ..self }
    }

    /// An i32 for each sequence, which picks its row of the caches, or of the page table.
    pub fn rows(self, rows: impl Into<TensorView<'a>>) -> Self {
        Self { rows: Some(rows.into()), ..self }
    }

    /// An i32 for each sequence: the slots before it are padding. Lengths count them too.
    pub fn starts(self, starts: impl Into<TensorView<'a>>) -> Self {
        Self { starts: Some(starts.into()), ..self }
    }

    /// Rotates the queries, and the new keys on their way into the cache.
    pub fn rotary(self, rotary: Rotary<'a>) -> Self {
        Self { rotary: Some(rotary), ..self }
    }

    /// Makes q and the new keys and values (tokens, heads, dim). Sequence `i` has the tokens from `cu_seqlens_q[i]` up
    /// to `cu_seqlens_q[i + 1]`, which is i32. Tokens in no sequence get output 0.
    pub fn packed(self, cu_seqlens_q: impl Into<TensorView<'a>>) -> Self {
        Self { query_offsets: Some(cu_seqlens_q.into()), ..self }
    }

    /// For a speculative draft: booleans (batch or 1, 1, queries, queries), which say which of its sequence's last
    /// `queries` keys each query sees. They hide no earlier key. It does not go with [`packed`](Self::packed).
    pub fn tree_mask(self, mask: impl Into<TensorView<'a>>) -> Self {
        Self { tree_mask: Some(mask.into()), ..self }
    }

    /// Whether a sequence's result has the same bits whatever else is in the batch. On the CPU it always has.
    pub fn batch_invariant(self, batch_invariant: bool) -> Self {
        Self { batch_invariant, ..self }
    }

    /// `out` and `lse` are new, or borrowed exclusively and on q's stream.
    fn run<C: Caller>(
        self,
        caller: &mut C,
        attention: &Attention,
        q: TensorView,
        out: C::Place,
        lse: Option<C::Place>,
    ) -> Outcome<C, (C::Tensor, Option<C::Tensor>)> {
        let optional = |name, view| optional(name, view, q.stream);
        let v = match self.values {
            Values::Separate(v) => v,
            Values::Latent(value_dim) => self.k.narrow(3, 0, value_dim)?,
        };
        let rotary = |Rotary { cos, sin, interleaved }| -> Result<_> {
            let (cos, sin) = (cos.beside_q("rotary's cos", q.stream)?, sin.beside_q("rotary's sin", q.stream)?);
            Ok(raw::Rotary { cos, sin, interleaved, queries: QueryPositions::Own })
        };
        let cache = raw::Cache {
            lengths: self.lengths.beside_q("lengths", q.stream)?,
            pages: optional("pages", self.pages)?,
            rows: optional("rows", self.rows)?,
            starts: optional("starts", self.starts)?,
            new_k: optional("new_k", self.new_k)?,
            new_v: optional("new_v", self.new_v)?,
            scales: raw::CacheScales {
                k: optional("k_scale", self.scales.map(|scales| scales.k))?,
                v: optional("v_scale", self.scales.map(|scales| scales.v))?,
            },
            rotary: self.rotary.map(rotary).transpose()?,
            query_offsets: optional("cu_seqlens_q", self.query_offsets)?,
            tree_mask: optional("tree_mask", self.tree_mask)?,
            batch_invariant: self.batch_invariant,
        };
        // SAFETY: the inputs are borrowed and on the stream, the caches exclusively if there is anything to append.
        unsafe { raw::attention_cached(caller, &attention.call(q, self.k, v)?, &cache, out, lse) }
    }
}

/// Over a cache, masks, biases, dropout and key ranges are errors. There is no backward pass.
impl Attention<'_> {
    /// Appends what `cache` has to append, and gives the output over all of its keys. For several queries of a
    /// sequence, you will usually want [`causal`](Self::causal).
    pub fn forward_cached<'t>(&self, q: impl Into<TensorView<'t>>, cache: Cache) -> Result<Tensor> {
        let q = q.into();
        Ok(cache.run(&mut Allocating(q.stream), self, q, (), None)?.0)
    }

    /// The output and the log-sum-exp, as from [`forward_with_lse`](Self::forward_with_lse).
    pub fn forward_cached_with_lse<'t>(&self, q: impl Into<TensorView<'t>>, cache: Cache) -> Result<(Tensor, Tensor)> {
        let q = q.into();
        let (out, lse) = cache.run(&mut Allocating(q.stream), self, q, (), Some(()))?;
        Ok((out, lse.expect("it was wanted")))
    }

    /// Writes the results into the caller's memory, like [`forward_into`](Self::forward_into).
    pub fn forward_cached_into<'t>(
        &self,
        q: impl Into<TensorView<'t>>,
        cache: Cache,
        out: impl Into<TensorViewMut<'t>>,
        lse: Option<TensorViewMut>,
    ) -> Result<()> {
        let q = q.into();
        let (out, lse) = (out.into().0.beside_q("out", q.stream)?, optional("lse", lse.map(|lse| lse.0), q.stream)?);
        preallocated(q.stream, |caller| cache.run(caller, self, q, out, lse))
    }
}

/// Writes token `i` of `new_k` and `new_v`, (tokens, heads, dim), to slot `slots[i]` of the caches.
///
/// The caches are (pages, page size, heads, dim), and slot `s` is row `s % page size` of page `s / page size`. `slots`
/// is i32 or i64, and a negative one is skipped. Tokens beyond its length are not read. A slot beyond the cache is an
/// error; on a GPU that token is skipped, and a later call returns the error.
///
/// ```
/// # use undivided::{TensorView, TensorViewMut, write_cache};
/// let (mut k, mut v) = ([7f32; 4], [7f32; 4]);
/// let [k_cache, v_cache] = [&mut k, &mut v].map(|cache| TensorViewMut::from_slice(cache, &[2, 2, 1, 1]));
/// let new = TensorView::from_slice(&[1.0, f32::NAN], &[2, 1, 1])?;
/// write_cache(k_cache?, v_cache?, new, new, TensorView::from_slice(&[2i64, -1], &[2])?)?;
/// assert_eq!(k, [7.0, 7.0, 1.0, 7.0]);
/// # Ok::<(), undivided::Error>(())
/// ```
pub fn write_cache<'t>(
    k_cache: impl Into<TensorViewMut<'t>>,
    v_cache: impl Into<TensorViewMut<'t>>,
    new_k: impl Into<TensorView<'t>>,
    new_v: impl Into<TensorView<'t>>,
    slots: impl Into<TensorView<'t>>,
) -> Result<()> {
    write([k_cache.into(), v_cache.into()], [new_k.into(), new_v.into()], slots.into(), None)
}

fn write(
    [k_cache, v_cache]: [TensorViewMut; 2],
    [new_k, new_v]: [TensorView; 2],
    slots: TensorView,
    scales: Option<CacheScales>,
) -> Result<()> {
    let TensorView { view: k_cache, stream, .. } = k_cache.0;
    let beside = |name, view: TensorView| view.beside(name, "k_cache", stream);
    let (new_k, new_v) = (beside("new_k", new_k)?, beside("new_v", new_v)?);
    let (v_cache, slots) = (beside("v_cache", v_cache.0)?, beside("slots", slots)?);
    let scales = raw::CacheScales {
        k: scales.map(|scales| beside("k_scale", scales.k)).transpose()?,
        v: scales.map(|scales| beside("v_scale", scales.v)).transpose()?,
    };
    let pass = CacheWrite::new(&k_cache, &v_cache, &new_k, Some(&new_v), &slots)?.with_scales(scales)?;
    // SAFETY: every view is borrowed and on the stream, and the caches are borrowed exclusively.
    preallocated(stream, |caller| unsafe { raw::write_cache(caller, &pass) })
}
