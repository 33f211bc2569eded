//! The functions of `candle-flash-attn` on undivided's CPU kernels, with a backward pass.
//!
//! Names, arguments and meaning are that crate's. Tensors are f16, bf16 or f32, with any strides and any head dim. They
//! must be on the CPU: any other device is an error.
//!
//! ```
//! use candle_core::{DType, Device, Tensor, Var};
//!
//! // (batch, sequence, heads, dim)
//! let q = Tensor::zeros((1, 2, 1, 1), DType::F32, &Device::Cpu)?;
//! let v = Var::from_slice(&[0f32, 2.0], (1, 2, 1, 1), &Device::Cpu)?;
//! let out = undivided_candle::flash_attn(&q, &q, &v, 1.0, true)?;
//! assert_eq!(out.flatten_all()?.to_vec1::<f32>()?, [0.0, 1.0]);
//!
//! let gradients = out.sum_all()?.backward()?;
//! assert_eq!(gradients.get(&v).unwrap().flatten_all()?.to_vec1::<f32>()?, [1.5, 0.5]);
//! # Ok::<(), candle_core::Error>(())
//! ```
//!
//! # Arguments
//! | Argument | Meaning |
//! |---|---|
//! | `q`, `k`, `v` | (batch, sequence, heads, dim); for `varlen`, (tokens, heads, dim). q's heads are a multiple of k's and v's |
//! | `softmax_scale` | What `q·k` is multiplied by, usually 1/√dim |
//! | `causal` | A query sees no key after its own. The last query's own key is the last key |
//! | `window_size_left`, `window_size_right` | The keys seen to each side of a query's own. `None` is unbounded |
//! | `alibi_slopes` | (heads) or (batch, heads). Adds −slope × the distance from a query's own key. It gets no gradient |
//! | `softcap` | Replaces each scaled score `s` with `softcap·tanh(s / softcap)`. 0 is off |
//! | `seqlens_q`, `seqlens_k` | Where each sequence starts, and where the last ends: u32, i32 or i64 |
//! | `max_seqlen_q`, `max_seqlen_k` | At least the longest sequence's length |
//!
//! A query that sees no key has output 0 and gradients 0.

#![warn(missing_docs)]
#![expect(clippy::too_many_arguments, reason = "the signatures are those of candle-flash-attn")]

mod memory;
mod operation;
mod paged;
mod sequences;

use candle_core::{Result, Tensor};

use operation::Attention;
use sequences::Packing;

/// Attention on a batch of equal lengths.
pub fn flash_attn(q: &Tensor, k: &Tensor, v: &Tensor, softmax_scale: f32, causal: bool) -> Result<Tensor> {
    flash_attn_windowed(q, k, v, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] in a window. `None, Some(0)` is causal.
pub fn flash_attn_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    flash_attn_alibi_windowed_softcap(q, k, v, None, softmax_scale, window_size_left, window_size_right, 0.0)
}

/// [`flash_attn`] with ALiBi.
pub fn flash_attn_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    flash_attn_alibi_windowed(q, k, v, alibi_slopes, softmax_scale, None, causal.then_some(0))
}

/// [`flash_attn`] with ALiBi, in a window.
pub fn flash_attn_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let (left, right) = (window_size_left, window_size_right);
    flash_attn_alibi_windowed_softcap(q, k, v, Some(alibi_slopes), softmax_scale, left, right, 0.0)
}

/// [`flash_attn`] with every option.
pub fn flash_attn_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let plain = Attention::new(softmax_scale, window_size_left, window_size_right, softcap);
    Attention { alibi: alibi_slopes.cloned(), ..plain }.apply(q, k, v)
}

/// Attention on sequences that lie end to end. Tokens in no sequence get output 0.
pub fn flash_attn_varlen(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let right = causal.then_some(0);
    flash_attn_varlen_windowed(q, k, v, seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, None, right)
}

/// [`flash_attn_varlen`] in a window.
pub fn flash_attn_varlen_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let packing = Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?;
    let plain = Attention::new(softmax_scale, window_size_left, window_size_right, 0.0);
    Attention { packing: Some(packing), ..plain }.apply(q, k, v)
}

/// [`flash_attn_varlen`] with ALiBi.
pub fn flash_attn_varlen_alibi(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    causal: bool,
) -> Result<Tensor> {
    let packing = Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?;
    let plain = Attention::new(softmax_scale, None, causal.then_some(0), 0.0);
    Attention { packing: Some(packing), alibi: Some(alibi_slopes.clone()), ..plain }.apply(q, k, v)
}

/// [`flash_attn_varlen`] with ALiBi, in a window.
pub fn flash_attn_varlen_alibi_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
) -> Result<Tensor> {
    let packing = Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?;
    let plain = Attention::new(softmax_scale, window_size_left, window_size_right, 0.0);
    Attention { packing: Some(packing), alibi: Some(alibi_slopes.clone()), ..plain }.apply(q, k, v)
}

/// [`flash_attn_varlen`] with every option.
pub fn flash_attn_varlen_alibi_windowed_softcap(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    alibi_slopes: Option<&Tensor>,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    softcap: f32,
) -> Result<Tensor> {
    let packing = Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?;
    let plain = Attention::new(softmax_scale, window_size_left, window_size_right, softcap);
    Attention { packing: Some(packing), alibi: alibi_slopes.cloned(), ..plain }.apply(q, k, v)
}

/// [`flash_attn_varlen_windowed`] on a paged cache. It copies the keys and values that are in use.
///
/// `k` and `v` are (pages, `page_block_size`, heads, dim), and `block_table` (sequences, most pages) lists each
/// sequence's pages. `mm_prefix_ranges` is (sequences, ranges, 2): the tokens from a range's start up to its end see
/// each other, whatever the window. A sequence with such a range takes a byte for each pair of a query and a key.
pub fn flash_attn_varlen_paged_windowed(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    seqlens_q: &Tensor,
    seqlens_k: &Tensor,
    block_table: &Tensor,
    mm_prefix_ranges: Option<&Tensor>,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    softmax_scale: f32,
    window_size_left: Option<usize>,
    window_size_right: Option<usize>,
    page_block_size: usize,
    softcap: Option<f32>,
) -> Result<Tensor> {
    let Packing { queries, keys } = Packing::new(seqlens_q, seqlens_k, max_seqlen_q, max_seqlen_k)?;
    let (k, v) = paged::gathered(k, v, &keys, block_table, page_block_size)?;
    let plain = Attention::new(softmax_scale, window_size_left, window_size_right, softcap.unwrap_or(0.0));
    let packing = Packing { queries, keys: keys.shifted_to_zero() };
    match mm_prefix_ranges {
        None => Attention { packing: Some(packing), ..plain }.apply(q, &k, &v),
        Some(ranges) => paged::attend_with_prefixes(&plain, q, &k, &v, &packing, ranges),
    }
}
