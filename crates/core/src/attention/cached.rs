//! Attention over a cache of keys and values: the call, its checks, and the pass.

use super::problem::ensure_float;
use super::{Call, Forward, MAX_LENGTH, Problem};
use crate::{DType, Result, View, ensure};

/// Where a sequence's queries sit, for their rotation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum QueryPositions {
    /// The last query at the last key, and none below 0.
    #[default]
    Own,
    /// Query `i` at `length + i`, as flash-attn has it with a causal mask or a window.
    Rising,
    /// All at `length`, as flash-attn has it otherwise.
    Fixed,
}

/// A rotary embedding of the queries and the new keys. A key's position is its slot, padding included.
#[derive(Clone, Copy, Debug)]
pub struct Rotary {
    /// (positions, pairs), of any float type. Columns beyond the pairs are left as they are.
    pub cos: View,
    pub sin: View,
    /// Pair `i` is columns `2i` and `2i + 1`; otherwise `i` and `i + pairs`.
    pub interleaved: bool,
    pub queries: QueryPositions,
}

impl Rotary {
    pub fn positions(&self) -> usize {
        self.cos.shape()[0]
    }

    pub fn pairs(&self) -> usize {
        self.cos.shape()[1]
    }

    /// Columns (x, y) become (x·cos − y·sin, y·cos + x·sin).
    pub fn columns(&self, pair: usize) -> [usize; 2] {
        if self.interleaved { [2 * pair, 2 * pair + 1] } else { [pair, pair + self.pairs()] }
    }
}

/// What a call says about its cache, not yet checked. All views lie on the device of q.
#[derive(Clone, Copy, Debug)]
pub struct Cache {
    /// For each sequence, the slots in use before the append.
    pub lengths: View,
    /// (rows, pages of a row). With it the caches are (pages, page size, heads, dim).
    pub pages: Option<View>,
    /// Each sequence's row of the caches, or of `pages`.
    pub rows: Option<View>,
    /// Each sequence's first slot that is no padding.
    pub starts: Option<View>,
    pub new_k: Option<View>,
    /// It may be left out where the values are a view of the keys.
    pub new_v: Option<View>,
    pub rotary: Option<Rotary>,
    /// `cu_seqlens_q`: q, `new_k` and `new_v` are (tokens, heads, dim).
    pub query_offsets: Option<View>,
    /// A sequence's result has the same bits whatever else is in the batch.
    pub batch_invariant: bool,
}

impl Cache {
    pub fn new(lengths: View) -> Self {
        Self {
            lengths,
            pages: None,
            rows: None,
            starts: None,
            new_k: None,
            new_v: None,
            rotary: None,
            query_offsets: None,
            batch_invariant: false,
        }
    }
}

/// A checked problem over a cache.
#[derive(Clone, Copy, Debug)]
pub struct CachedProblem {
    /// q, the options and the results' layouts. Its `k` and `v` are the caches, as (rows or pages, slots, heads, dim),
    /// and `sizes.keys` is the capacity of a sequence. Only [`Self::locate`] tells where its keys are.
    pub attention: Problem,
    /// Its `new_k` and `new_v` are (batch, tokens, heads, dim), like the problem's q.
    pub cache: Cache,
}

impl CachedProblem {
    /// The `k` and `v` of `call` are the caches.
    pub fn new(call: &Call, cache: &Cache) -> Result<Self> {
        let unsuited = [
            ("mask", call.mask.is_some()),
            ("bias", call.bias.is_some()),
            ("dropout", call.dropout != 0.0),
            ("key_range", call.key_range.is_some()),
            ("cu_seqlens_k", call.offsets.is_some()),
        ];
        for (name, given) in unsuited {
            ensure!(!given, Value, "{name} does not apply to attention over a cache");
        }
        let mut attention = attention(call, cache)?;
        attention.sizes.keys = capacity(&attention, cache)?;
        let mut problem = Self { attention, cache: *cache };
        (problem.cache.new_k, problem.cache.new_v) = problem.new_tokens()?;
        cache.rotary.iter().try_for_each(|rotary| check_rotary(rotary, attention.sizes.dim))?;
        Ok(problem)
    }

    /// Slots in a page. A row of a contiguous cache is one page.
    pub fn page_size(&self) -> usize {
        self.attention.k.shape()[1]
    }

    /// The pages of the caches, or their rows.
    pub fn page_count(&self) -> usize {
        self.attention.k.shape()[0]
    }

    /// What `rows` picks from.
    pub fn row_count(&self) -> usize {
        self.cache.pages.map_or(self.page_count(), |table| table.shape()[0])
    }

    /// Whether the values are the first columns of the keys, as in latent attention.
    pub fn is_mla(&self) -> bool {
        let Problem { k, v, sizes, .. } = &self.attention;
        let same_step = |axis: usize| v.shape()[axis] < 2 || k.strides()[axis] == v.strides()[axis];
        k.address == v.address && sizes.value_dim <= sizes.dim && (0..4).all(same_step)
    }

    fn new_tokens(&self) -> Result<(Option<View>, Option<View>)> {
        let (Self { attention, cache }, sizes) = (self, &self.attention.sizes);
        let Some(new_k) = cache.new_k else {
            ensure!(cache.new_v.is_none(), Value, "new_v came without new_k; give both");
            return Ok((None, None));
        };
        ensure!(
            cache.new_v.is_some() || self.is_mla(),
            Value,
            "new_k came without new_v; give both, unless v_cache is a view of k_cache's first columns"
        );
        ensure!(
            self.is_mla() || !attention.k.may_overlap(&attention.v),
            Value,
            "k_cache and v_cache share memory; to append, they must lie apart, or v_cache be k_cache's first columns"
        );
        let rank = if attention.is_packed() { 3 } else { 4 };
        let is_dense = rank == 4 && new_k.shape().len() == 4;
        let tokens = if is_dense { attention.in_token_order(&new_k).shape()[1].min(MAX_LENGTH) } else { sizes.queries };
        let checked = |name: &str, view: View, target: &View| {
            ensure!(
                view.dtype == target.dtype,
                Type,
                "{name} is {} but q is {}; they must agree",
                view.dtype,
                target.dtype
            );
            let shape = [sizes.batch, tokens, sizes.kv_heads, target.shape()[3]];
            let fits = attention.in_callers_order(&View::new(name, 0, view.dtype, &shape, &[0; 4])?);
            let (given, wanted) = (view.shape(), fits.shape());
            ensure!(given == wanted, Value, "{name} has shape {given:?}; {wanted:?} would fit");
            ensure!(
                !target.may_overlap_itself(),
                Value,
                "{name} would be written into a cache with strides {:?}, whose elements share memory",
                target.strides()
            );
            Ok(attention.in_token_order(&view))
        };
        let new_k = checked("new_k", new_k, &attention.k)?;
        Ok((Some(new_k), cache.new_v.map(|view| checked("new_v", view, &attention.v)).transpose()?))
    }
}

/// Checks all that attention has without a cache, on stand-ins that have q's batch and no keys.
fn attention(call: &Call, cache: &Cache) -> Result<Problem> {
    ensure_float("q", &call.q)?;
    let stand_in = |name: &str, view: &View| {
        let (shape, dtype) = (view.shape(), call.q.dtype);
        ensure!(view.dtype == dtype, Type, "{name} is {} but q is {dtype}; they must agree", view.dtype);
        let axes =
            if cache.pages.is_some() { "(pages, page size, heads, dim)" } else { "(batch, capacity, heads, dim)" };
        ensure!(shape.len() == 4, Value, "{name} has shape {shape:?}; it must have the 4 axes {axes}");
        let fits = shape.iter().all(|&extent| extent <= MAX_LENGTH);
        ensure!(fits, Value, "{name} has shape {shape:?}; no axis may exceed {MAX_LENGTH}");
        let ordered = call.layout.in_token_order(view);
        let shape = [call.q.shape().first().copied().unwrap_or(0), 0, ordered.shape()[2], ordered.shape()[3]];
        let empty = View::new(name, 0, dtype, &shape, &[0; 4])?;
        let is_packed = cache.query_offsets.is_some();
        Ok((
            ordered,
            if is_packed { empty.rearranged([1, 2, 3].map(Some)) } else { call.layout.in_token_order(&empty) },
        ))
    };
    let ((k, no_k), (v, no_v)) = (stand_in("k_cache", &call.k)?, stand_in("v_cache", &call.v)?);
    ensure!(
        k.shape()[..3] == v.shape()[..3],
        Value,
        "k_cache has shape {:?} but v_cache has {:?}; all but their last axes must agree",
        call.k.shape(),
        call.v.shape()
    );
    if let Some(offsets) = &cache.query_offsets {
        ensure!(
            offsets.elements() > 0,
            Value,
            "cu_seqlens_q is empty; it needs one more entry than there are sequences"
        );
    }
    let offsets = cache.query_offsets.map(|offsets| [offsets; 2]);
    let mut problem = Problem::new(&Call { k: no_k, v: no_v, offsets, ..*call })?;
    (problem.k, problem.v) = (k, v);
    Ok(problem)
}

/// Checks the tables of integers, and gives the slots of a sequence.
fn capacity(problem: &Problem, cache: &Cache) -> Result<usize> {
    let sequences = problem.sizes.sequences;
    for (name, view) in [("lengths", Some(cache.lengths)), ("rows", cache.rows), ("starts", cache.starts)] {
        let Some(view) = view else { continue };
        ensure!(view.dtype == DType::I32, Type, "{name} is {}; it must be int32", view.dtype);
        let shape = view.shape();
        ensure!(shape == [sequences], Value, "{name} has shape {shape:?}; (batch) = [{sequences}] would fit");
    }
    let (name, rows, pages_in_row) = match cache.pages {
        None => ("k_cache", problem.k.shape()[0], 1),
        Some(table) => {
            ensure!(table.dtype == DType::I32, Type, "pages is {}; it must be int32", table.dtype);
            let shape = table.shape();
            let fits = shape.len() == 2 && shape.iter().all(|&extent| extent <= MAX_LENGTH);
            ensure!(fits, Value, "pages has shape {shape:?}; (batch, pages of a sequence) would fit");
            ensure!(problem.k.shape()[1] > 0, Value, "k_cache has page size 0; it must be at least 1");
            ("pages", shape[0], shape[1])
        }
    };
    ensure!(
        cache.rows.is_some() || rows >= sequences,
        Value,
        "{name} has {rows} rows but the batch has {sequences} sequences; give a row for each, or pick them with rows"
    );
    Ok(pages_in_row.saturating_mul(problem.k.shape()[1]).min(MAX_LENGTH))
}

fn check_rotary(Rotary { cos, sin, .. }: &Rotary, dim: usize) -> Result<()> {
    ensure_float("rotary's cos", cos)?;
    ensure!(
        sin.dtype == cos.dtype,
        Type,
        "rotary's sin is {} but its cos is {}; they must agree",
        sin.dtype,
        cos.dtype
    );
    let shape = cos.shape();
    ensure!(
        matches!(*shape, [positions, pairs] if (1..=MAX_LENGTH).contains(&positions) && (1..=dim / 2).contains(&pairs)),
        Value,
        "rotary's cos has shape {shape:?}; (positions, pairs) would fit, with 1 to {} pairs for head dim {dim}",
        dim / 2
    );
    ensure!(sin.shape() == shape, Value, "rotary's sin has shape {:?} but its cos has {shape:?}", sin.shape());
    Ok(())
}

/// The pass: it appends the new keys and values, and then writes every element of its outputs.
#[derive(Clone, Copy, Debug)]
pub struct Cached {
    pub problem: CachedProblem,
    /// As in a [`Forward`].
    pub out: View,
    pub lse: Option<u64>,
}

impl Cached {
    /// The views are in the caller's order.
    pub fn new(problem: CachedProblem, out: &View, lse: Option<&View>) -> Result<Self> {
        Forward::new(problem.attention, out, lse, None).map(|Forward { out, lse, .. }| Self { problem, out, lse })
    }
}
