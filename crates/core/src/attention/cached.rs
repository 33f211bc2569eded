//! Attention over a KV cache: the call, its checks, and the pass.

use super::cache_scales::ensure_same_or_fp8;
use super::problem::ensure_axes;
use super::tree_mask::with_tree_mask;
use super::{CacheScales, Call, Forward, MAX_LENGTH, Offsets, Problem};
use crate::check::{ensure_dtype, ensure_float, ensure_same_dtype, ensure_shape};
use crate::{DType, Result, View, ensure};

/// The positions of a sequence's queries, for RoPE.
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

/// RoPE for the queries and the new keys. A key's position is its slot, padding included.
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
    /// The page table: (rows, pages of a row). With it the caches are (pages, page size, heads, dim).
    pub pages: Option<View>,
    /// Each sequence's row of the caches, or of `pages`.
    pub rows: Option<View>,
    /// Each sequence's first slot that is no padding.
    pub starts: Option<View>,
    pub new_k: Option<View>,
    /// It may be left out where the values are a view of the keys.
    pub new_v: Option<View>,
    pub scales: CacheScales,
    pub rotary: Option<Rotary>,
    /// `cu_seqlens_q`: q, `new_k` and `new_v` are (tokens, heads, dim).
    pub query_offsets: Option<View>,
    /// Booleans (batch or 1, 1, queries, queries): which of a sequence's last `queries` keys each query sees.
    pub tree_mask: Option<View>,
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
            scales: CacheScales::default(),
            rotary: None,
            query_offsets: None,
            tree_mask: None,
            batch_invariant: false,
        }
    }
}

/// A checked problem over a cache.
#[derive(Clone, Copy, Debug)]
pub struct CachedProblem {
    /// q, the options and the results' layouts. Its `k` and `v` are the caches, as (rows or pages, slots, heads, dim),
    /// of q's type or FP8, and `sizes.keys` is the capacity of a sequence. Only [`Self::locate`] tells where its keys
    /// are.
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
            ("block_mask", call.block_mask.is_some()),
            ("dropout", call.dropout != 0.0),
            ("precision", call.allows_8_bits),
            ("key_range", call.key_range.is_some()),
            ("cu_seqlens_k", call.offsets.is_some()),
        ];
        for (name, given) in unsuited {
            ensure!(!given, Value, "expected no {name} in attention over a cache, got one");
        }
        let mut attention = attention(call, cache)?;
        attention.sizes.keys = capacity(&attention, cache)?;
        attention.functions = match &cache.tree_mask {
            Some(tree) => with_tree_mask(call.functions, tree, &attention)?,
            None => call.functions,
        };
        if attention.functions.is_some() {
            attention.lower_functions(true)?;
        }
        let mut problem = Self { attention, cache: *cache };
        (problem.cache.new_k, problem.cache.new_v) = problem.new_tokens()?;
        problem.cache.scales = cache.scales.checked(&attention.k, problem.is_mla(), Some(attention.sizes.sequences))?;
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

    /// Whether the values are the first columns of the keys, as in MLA.
    pub fn is_mla(&self) -> bool {
        is_mla(&self.attention.k, &self.attention.v)
    }

    pub fn is_fp8(&self) -> bool {
        self.attention.k.dtype == DType::F8E4M3
    }

    fn new_tokens(&self) -> Result<(Option<View>, Option<View>)> {
        let (Self { attention, cache }, sizes) = (self, &self.attention.sizes);
        let Some(new_k) = cache.new_k else {
            ensure!(cache.new_v.is_none(), Value, "expected new_k and new_v together, got new_v without new_k");
            return Ok((None, None));
        };
        ensure_writable(&attention.k, &attention.v, cache.new_v.is_some(), cache.pages.is_some())?;
        let rank = if attention.is_packed() { 3 } else { 4 };
        let is_dense = rank == 4 && new_k.shape().len() == 4;
        let tokens = if is_dense { attention.in_token_order(&new_k).shape()[1].min(MAX_LENGTH) } else { sizes.queries };
        let ensure_type = if self.is_fp8() { ensure_same_or_fp8 } else { ensure_same_dtype };
        ensure_type("new_k", &new_k, "q", attention.dtype)?;
        let checked = |name: &str, view: View, target: &View| {
            ensure_same_dtype(name, &view, "new_k", new_k.dtype)?;
            let shape = [sizes.batch, tokens, sizes.kv_heads, target.shape()[3]];
            let fits = attention.in_callers_order(&View::new(name, 0, view.dtype, &shape, &[0; 4])?);
            ensure_shape(name, &view, fits.shape())?;
            Ok(attention.in_token_order(&view))
        };
        let new_k = checked("new_k", new_k, &attention.k)?;
        Ok((Some(new_k), cache.new_v.map(|view| checked("new_v", view, &attention.v)).transpose()?))
    }
}

pub(super) fn is_mla(k: &View, v: &View) -> bool {
    let same_step = |axis: usize| v.shape()[axis] < 2 || k.strides()[axis] == v.strides()[axis];
    k.address == v.address && v.shape()[3] <= k.shape()[3] && (0..4).all(same_step)
}

/// Whether both are the pages of one pool, some pages apart, as transformers keeps them. Only the pages that a call
/// names tell keys from values, and it is for the caller to keep those apart, as it does two sequences' pages.
fn share_a_pool(k: &View, v: &View) -> bool {
    let page_bytes = k.strides()[0].unsigned_abs().saturating_mul(k.dtype.bytes()) as u64;
    let distance = k.address.abs_diff(v.address);
    k.at(0) == v.at(0) && distance > 0 && distance.is_multiple_of(page_bytes)
}

/// Checks that new keys, and new values if there are any, can be written into these caches.
pub(super) fn ensure_writable(k: &View, v: &View, has_new_v: bool, is_paged: bool) -> Result<()> {
    ensure!(
        has_new_v || is_mla(k, v),
        Value,
        "expected new_k and new_v together unless v_cache is k_cache's first columns, got new_k without new_v"
    );
    ensure!(
        is_mla(k, v) || !k.may_overlap(v) || (is_paged && share_a_pool(k, v)),
        Value,
        "expected k_cache and v_cache to lie apart for an append, or v_cache to be k_cache's first columns, got two \
         that share memory"
    );
    for (name, cache) in [("new_k", k), ("new_v", v)] {
        ensure!(
            !cache.may_overlap_itself(),
            Value,
            "expected a cache that {name} can be written into, got strides {:?}, whose elements share memory",
            cache.strides()
        );
    }
    Ok(())
}

/// Checks all that attention has without a cache, on stand-ins that have q's batch and no keys.
fn attention(call: &Call, cache: &Cache) -> Result<Problem> {
    ensure_float("q", &call.q)?;
    ensure_same_or_fp8("k_cache", &call.k, "q", call.q.dtype)?;
    let stand_in = |name: &str, view: &View| {
        let dtype = call.q.dtype;
        ensure_same_dtype(name, view, "k_cache", call.k.dtype)?;
        let axes =
            if cache.pages.is_some() { "(pages, page size, heads, dim)" } else { "(batch, capacity, heads, dim)" };
        ensure_axes(name, view, 4, axes)?;
        let ordered = call.layout.in_token_order(view);
        let shape = [call.q.shape().first().copied().unwrap_or(0), 0, ordered.shape()[2], ordered.shape()[3]];
        let empty = View::new(name, 0, dtype, &shape, &[0; 4])?;
        let is_packed = cache.query_offsets.is_some();
        let empty = if is_packed { empty.rearranged([1, 2, 3].map(Some)) } else { call.layout.in_token_order(&empty) };
        Ok((ordered, empty))
    };
    let ((k, no_k), (v, no_v)) = (stand_in("k_cache", &call.k)?, stand_in("v_cache", &call.v)?);
    ensure!(
        k.shape()[..3] == v.shape()[..3],
        Value,
        "expected v_cache of k_cache's shape {:?} in all but the last axis, got {:?}",
        call.k.shape(),
        call.v.shape()
    );
    if let Some(offsets) = &cache.query_offsets {
        ensure!(
            offsets.elements() > 0,
            Value,
            "expected cu_seqlens_q to have an entry for each sequence and one more, got none"
        );
    }
    let offsets = cache.query_offsets.map(|offsets| Offsets { queries: offsets, keys: offsets });
    let mut problem = Problem::new(&Call { k: no_k, v: no_v, offsets, functions: None, ..*call })?;
    (problem.k, problem.v) = (k, v);
    Ok(problem)
}

/// Checks the tables of integers, and gives the slots of a sequence.
fn capacity(problem: &Problem, cache: &Cache) -> Result<usize> {
    let sequences = problem.sizes.sequences;
    for (name, view) in [("lengths", Some(cache.lengths)), ("rows", cache.rows), ("starts", cache.starts)] {
        let Some(view) = view else { continue };
        ensure_dtype(name, &view, DType::I32)?;
        ensure_shape(name, &view, &[sequences])?;
    }
    let (name, rows, pages_in_row) = match cache.pages {
        None => ("k_cache", problem.k.shape()[0], 1),
        Some(table) => {
            ensure_dtype("pages", &table, DType::I32)?;
            ensure_axes("pages", &table, 2, "(batch, pages of a sequence)")?;
            ensure!(problem.k.shape()[1] > 0, Value, "expected k_cache to have a page size of at least 1, got 0");
            ("pages", table.shape()[0], table.shape()[1])
        }
    };
    ensure!(
        cache.rows.is_some() || rows >= sequences,
        Value,
        "expected {name} to have a row for each of {sequences} sequences, or rows to pick them, got {rows} rows"
    );
    Ok(pages_in_row.saturating_mul(problem.k.shape()[1]).min(MAX_LENGTH))
}

fn check_rotary(Rotary { cos, sin, .. }: &Rotary, dim: usize) -> Result<()> {
    ensure_float("rotary's cos", cos)?;
    ensure_same_dtype("rotary's sin", sin, "its cos", cos.dtype)?;
    let shape = cos.shape();
    ensure!(
        matches!(*shape, [positions, pairs] if (1..=MAX_LENGTH).contains(&positions) && (1..=dim / 2).contains(&pairs)),
        Value,
        "expected rotary's cos of shape (positions, pairs), with 1 to {} pairs for head dim {dim}, got {shape:?}",
        dim / 2
    );
    ensure_shape("rotary's sin", sin, shape)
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
