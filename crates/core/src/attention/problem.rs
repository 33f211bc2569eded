//! The checks that turn a call into a problem. No path repeats them.

use super::score_mod::Programs;
use super::{BlockMask, Call, Causal, Functions, KeyRange, Layout, Offsets, Seed, Sequences, Window, mask_blocks};
use crate::check::{ensure_dtype, ensure_float, ensure_same_dtype, ensure_shape};
use crate::{DType, Result, View, ensure};

/// The most tokens, heads or batch entries, and the largest diagonal. Sums of a few of them fit 32 bits.
pub const MAX_LENGTH: usize = 1 << 28;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    /// 1 for packed sequences.
    pub batch: usize,
    pub sequences: usize,
    /// Query tokens in a batch entry.
    pub queries: usize,
    /// Key tokens in a batch entry.
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    /// Of q and k.
    pub dim: usize,
    pub value_dim: usize,
}

impl Sizes {
    /// The GQA group size: query head `h` reads KV head `h / group`.
    pub fn group(&self) -> usize {
        (self.heads / self.kv_heads.max(1)).max(1)
    }

    /// Rows of the output, and elements of the LSE.
    pub fn rows(&self) -> usize {
        self.batch * self.heads * self.queries
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Mask {
    /// (batch, heads, queries, keys), with one element and stride 0 where it broadcasts.
    pub values: View,
    /// With this, no path reads `values`. Without it, a path that wants the table makes it.
    pub prepared: Option<mask_blocks::Prepared>,
}

#[derive(Clone, Copy, Debug)]
pub struct Dropout {
    /// A probability whose [`word`](super::dropout::word) is below this is dropped.
    pub threshold: u32,
    /// What kept probabilities are multiplied by: 1 / (1 − p), or 0 when p is 1.
    pub gain: f64,
    pub seed: Seed,
}

/// A checked attention problem, with its views in one order whatever the caller's layout.
#[derive(Clone, Copy, Debug)]
pub struct Problem {
    pub dtype: DType,
    pub sizes: Sizes,
    /// (batch, tokens, heads, dim), like `k` and `v`.
    pub q: View,
    pub k: View,
    pub v: View,
    pub sequences: Sequences,
    /// Finite as an f32; it may be zero or negative.
    pub scale: f64,
    /// `None`: the last query's own key is the last key in use.
    pub diagonal: Option<i32>,
    pub window: Window,
    pub softcap: Option<f64>,
    /// (sequences, heads), of any float type, with stride 0 where it broadcasts.
    pub alibi: Option<View>,
    /// (heads), of any float type.
    pub sinks: Option<View>,
    pub mask: Option<Mask>,
    /// (batch, heads, queries, keys), of any float type, with one element and stride 0 where it broadcasts.
    pub bias: Option<View>,
    pub functions: Option<Functions>,
    /// With stride 0 where it broadcasts. The sequences are dense, and there is no `mask`.
    pub block_mask: Option<BlockMask>,
    pub dropout: Option<Dropout>,
    /// See [`Call::allows_8_bits`].
    pub allows_8_bits: bool,
    pub(super) programs: Option<Programs>,
    layout: Layout,
}

impl Problem {
    pub fn new(call: &Call) -> Result<Self> {
        let dtype = call.q.dtype;
        ensure_float("q", &call.q)?;
        for (name, view) in [("q", &call.q), ("k", &call.k), ("v", &call.v)] {
            ensure_same_dtype(name, view, "q", dtype)?;
            let (rank, axes) = match (call.offsets.is_some(), call.layout) {
                (true, _) => (3, "(tokens, heads, dim)"),
                (false, Layout::Bshd) => (4, "(batch, sequence, heads, dim)"),
                (false, Layout::Bhsd) => (4, "(batch, heads, sequence, dim)"),
            };
            ensure_axes(name, view, rank, axes)?;
        }
        let [q, k, v] = [call.q, call.k, call.v].map(|view| call.layout.in_token_order(&view));
        let mut sizes = sizes(&q, &k, &v)?;
        let sequences = sequences(call, &mut sizes)?;
        let scale = call.scale.unwrap_or(1.0 / (sizes.dim as f64).sqrt());
        ensure!((scale as f32).is_finite(), Value, "expected scale to be a finite float32, got {scale:?}");
        if let Some(softcap) = call.softcap {
            let fits = softcap > 0.0 && (softcap as f32).is_normal();
            ensure!(fits, Value, "expected softcap to be a positive, finite float32, got {softcap:?}");
        }
        let is_plain = sequences == Sequences::Dense && call.mask.is_none();
        ensure!(
            is_plain || call.block_mask.is_none(),
            Value,
            "expected no mask, key_range or cu_seqlens beside block_mask, got one"
        );
        let mut problem = Self {
            dtype,
            sizes,
            q,
            k,
            v,
            sequences,
            scale,
            diagonal: diagonal(call)?,
            window: window(call)?,
            softcap: call.softcap,
            alibi: call.alibi.map(|slopes| alibi(&slopes, &sizes)).transpose()?,
            sinks: call.sinks.map(|logits| sinks(&logits, &sizes)).transpose()?,
            mask: call.mask.map(|values| mask(&values, call.prepared_mask, &sizes)).transpose()?,
            bias: call.bias.map(|terms| bias(&terms, &sizes)).transpose()?,
            functions: call.functions,
            block_mask: call.block_mask.map(|mask| mask.checked(&sizes)).transpose()?,
            dropout: dropout(call)?,
            allows_8_bits: call.allows_8_bits,
            programs: None,
            layout: call.layout,
        };
        if problem.functions.is_some() {
            problem.lower_functions(false)?;
        }
        Ok(problem)
    }

    pub fn is_packed(&self) -> bool {
        matches!(self.sequences, Sequences::Packed { .. })
    }

    /// A tensor in the caller's layout as (batch, tokens, heads, dim).
    pub fn in_token_order(&self, view: &View) -> View {
        self.layout.in_token_order(view)
    }

    /// The inverse of [`Self::in_token_order`].
    pub fn in_callers_order(&self, view: &View) -> View {
        if self.is_packed() { view.rearranged([1, 2, 3].map(Some)) } else { self.layout.in_token_order(view) }
    }
}

impl Layout {
    pub(super) fn in_token_order(self, view: &View) -> View {
        match (view.shape().len(), self) {
            (3, _) => view.rearranged([None, Some(0), Some(1), Some(2)]),
            (_, Self::Bshd) => *view,
            (_, Self::Bhsd) => view.rearranged([0, 2, 1, 3].map(Some)),
        }
    }
}

fn sizes(q: &View, k: &View, v: &View) -> Result<Sizes> {
    let extents = |view: &View| [0, 1, 2, 3].map(|axis| view.shape()[axis]);
    let [batch, queries, heads, dim] = extents(q);
    let [key_batch, keys, kv_heads, key_dim] = extents(k);
    let [value_batch, values, value_heads, value_dim] = extents(v);
    ensure!(key_batch == batch, Value, "expected k to have q's batch size {batch}, got {key_batch}");
    ensure!(value_batch == batch, Value, "expected v to have q's batch size {batch}, got {value_batch}");
    ensure!(values == keys, Value, "expected v to have k's length {keys}, got {values}");
    ensure!(value_heads == kv_heads, Value, "expected v to have k's {kv_heads} heads, got {value_heads}");
    ensure!(
        heads.is_multiple_of(kv_heads),
        Value,
        "expected q's heads to be a multiple of the {kv_heads} KV heads, got {heads}"
    );
    ensure!(key_dim == dim, Value, "expected k to have q's head dim {dim}, got {key_dim}");
    ensure!(dim > 0, Value, "expected q and k to have a head dim of at least 1, got 0");
    ensure!(value_dim > 0, Value, "expected v to have a head dim of at least 1, got 0");
    Ok(Sizes { batch, sequences: batch, queries, keys, heads, kv_heads, dim, value_dim })
}

fn sequences(call: &Call, sizes: &mut Sizes) -> Result<Sequences> {
    let entries = |name: &str, view: &View| {
        ensure_dtype(name, view, DType::I32)?;
        ensure!(view.shape().len() == 1, Value, "expected {name} to have one axis, got shape {:?}", view.shape());
        Ok(view.shape()[0])
    };
    if let Some(Offsets { queries: query_offsets, keys: key_offsets }) = call.offsets {
        let unsuited =
            [("key_range", call.key_range.is_some()), ("mask", call.mask.is_some()), ("bias", call.bias.is_some())];
        for (name, given) in unsuited {
            ensure!(!given, Value, "expected a padded batch with {name}, got packed sequences");
        }
        let (count, key_count) = (entries("cu_seqlens_q", &query_offsets)?, entries("cu_seqlens_k", &key_offsets)?);
        ensure!(
            count == key_count && (1..=MAX_LENGTH).contains(&count),
            Value,
            "expected cu_seqlens_q and cu_seqlens_k to have an entry for each sequence and one more, at most \
             {MAX_LENGTH}, got {count} and {key_count} entries"
        );
        sizes.sequences = count - 1;
        return Ok(Sequences::Packed { query_offsets, key_offsets });
    }
    let Some(KeyRange { start, end }) = call.key_range else { return Ok(Sequences::Dense) };
    for (name, view) in [("key_range's start", &start), ("key_range's end", &end)] {
        let count = entries(name, view)?;
        ensure!(
            count == sizes.batch,
            Value,
            "expected {name} to have the batch size {}, got {count} entries",
            sizes.batch
        );
    }
    Ok(Sequences::Padded { start, end })
}

fn diagonal(call: &Call) -> Result<Option<i32>> {
    let top_left = call.causal == Causal::TopLeft;
    let Some(diagonal) = call.diagonal else { return Ok(top_left.then_some(0)) };
    ensure!(!top_left || diagonal == 0, Value, "expected no diagonal or 0 with top-left causal, got {diagonal}");
    ensure!(
        diagonal.unsigned_abs() <= MAX_LENGTH as u64,
        Value,
        "expected diagonal within ±{MAX_LENGTH}, got {diagonal}"
    );
    Ok(Some(diagonal as i32))
}

fn window(call: &Call) -> Result<Window> {
    let [left, right] = call.window;
    ensure!(
        left >= -1 && right >= -1,
        Value,
        "expected window sides of 0 or more, or -1 for unbounded, got ({left}, {right})"
    );
    // No key is further than this from a query's own.
    let side = |keys: i64| (0..2 * MAX_LENGTH as i64).contains(&keys).then_some(keys as u32);
    Ok(Window { left: side(left), right: if call.causal == Causal::No { side(right) } else { Some(0) } })
}

/// `axes` names the `rank` axes, for the error.
pub(super) fn ensure_axes(name: &str, view: &View, rank: usize, axes: &str) -> Result<()> {
    let shape = view.shape();
    ensure!(shape.len() == rank, Value, "expected {name} to have the {rank} axes {axes}, got shape {shape:?}");
    let fits = shape.iter().all(|&extent| extent <= MAX_LENGTH);
    ensure!(fits, Value, "expected {name} to have no axis above {MAX_LENGTH}, got shape {shape:?}");
    Ok(())
}

fn alibi(slopes: &View, &Sizes { sequences, heads, .. }: &Sizes) -> Result<View> {
    ensure_float("alibi", slopes)?;
    let shape = slopes.shape();
    ensure!(
        shape == [heads] || shape == [sequences, heads] || shape == [1, heads],
        Value,
        "expected alibi of shape (heads) = [{heads}] or (batch, heads) = [{sequences}, {heads}], got {shape:?}"
    );
    Ok(slopes.broadcastable::<2>())
}

fn sinks(logits: &View, &Sizes { heads, .. }: &Sizes) -> Result<View> {
    ensure_float("sinks", logits)?;
    ensure_shape("sinks", logits, &[heads])?;
    Ok(*logits)
}

fn broadcast_to_scores(name: &str, view: &View, sizes: &Sizes) -> Result<View> {
    let (broadcast, scores) = (view.broadcastable::<4>(), [sizes.batch, sizes.heads, sizes.queries, sizes.keys]);
    ensure!(
        broadcast.shape().iter().zip(scores).all(|(&own, full)| own == 1 || own == full),
        Value,
        "expected {name} to broadcast to (batch, heads, queries, keys) = {scores:?}, got shape {:?}",
        view.shape()
    );
    Ok(broadcast)
}

fn mask(given: &View, prepared: Option<View>, sizes: &Sizes) -> Result<Mask> {
    let (values, whole) = (mask_blocks::collapsed(given)?, broadcast_to_scores("mask", given, sizes)?);
    let prepared = prepared.map(|prepared| mask_blocks::Prepared::new(&prepared, whole.shape())).transpose()?;
    Ok(Mask { values: if prepared.is_some() { whole } else { values }, prepared })
}

fn bias(terms: &View, sizes: &Sizes) -> Result<View> {
    ensure_float("bias", terms)?;
    broadcast_to_scores("bias", terms, sizes)
}

fn dropout(call: &Call) -> Result<Option<Dropout>> {
    let probability = call.dropout;
    ensure!((0.0..=1.0).contains(&probability), Value, "expected dropout between 0 and 1, got {probability}");
    if probability == 0.0 {
        return Ok(None);
    }
    ensure!(call.seed.is_some(), Value, "expected a seed for dropout {probability}, got no seed");
    if let Some(Seed::Stored(seed)) = call.seed {
        ensure_dtype("seed", &seed, DType::I64)?;
        ensure!(seed.elements() == 1, Value, "expected seed to hold one element, got shape {:?}", seed.shape());
    }
    let threshold = (probability * 2f64.powi(32)).round() as u32;
    let gain = if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 };
    Ok(call.seed.map(|seed| Dropout { threshold, gain, seed }))
}
