//! An attention call as the caller wrote it, not yet checked.

use super::{BlockMask, Functions};
use crate::View;

/// The order of the axes of q, k, v and the output.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Layout {
    /// (batch, sequence, heads, dim).
    #[default]
    Bshd,
    /// (batch, heads, sequence, dim).
    Bhsd,
}

/// Whether a query may see keys after its own, and which key is its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Causal {
    /// Queries see later keys too.
    #[default]
    No,
    /// The last query's own key is the last key in use, unless a diagonal is given.
    BottomRight,
    /// Query `i`'s own key is key `i`.
    TopLeft,
}

/// Where dropout's seed is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seed {
    Value(u64),
    /// One int64 on the device, read when the kernel runs, so that a graph's replays can differ.
    Stored(View),
}

/// `cu_seqlens_q` and `cu_seqlens_k`: where each packed sequence starts, and then where the last one ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offsets {
    pub queries: View,
    pub keys: View,
}

/// For each batch entry, keys `start..end` are in use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyRange {
    pub start: View,
    pub end: View,
}

/// The inputs and options of attention. All views lie on one device.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub q: View,
    pub k: View,
    pub v: View,
    /// Ignored for packed sequences, which are (tokens, heads, dim).
    pub layout: Layout,
    /// With these, the sequences are packed (varlen).
    pub offsets: Option<Offsets>,
    pub key_range: Option<KeyRange>,
    /// By default 1/√dim.
    pub scale: Option<f64>,
    pub causal: Causal,
    /// Query `i`'s own key is `i + diagonal`.
    pub diagonal: Option<i64>,
    /// Keys seen to the left and the right of a query's own; −1 is unbounded.
    pub window: [i64; 2],
    pub softcap: Option<f64>,
    pub alibi: Option<View>,
    pub sinks: Option<View>,
    pub mask: Option<View>,
    /// See [`prepared_for`](super::mask_blocks::prepared_for). With it, `mask` gives only the collapsed shape.
    pub prepared_mask: Option<View>,
    pub bias: Option<View>,
    pub functions: Option<Functions>,
    pub block_mask: Option<BlockMask>,
    pub dropout: f64,
    pub seed: Option<Seed>,
    /// `precision="fp8"`: a forward pass that saves no statistics may multiply in 8 bits, where that is faster.
    pub allows_8_bits: bool,
}

impl Call {
    /// Plain attention: every option is off.
    pub fn new(q: View, k: View, v: View) -> Self {
        Self {
            q,
            k,
            v,
            layout: Layout::Bshd,
            offsets: None,
            key_range: None,
            scale: None,
            causal: Causal::No,
            diagonal: None,
            window: [-1, -1],
            softcap: None,
            alibi: None,
            sinks: None,
            mask: None,
            prepared_mask: None,
            bias: None,
            functions: None,
            block_mask: None,
            dropout: 0.0,
            seed: None,
            allows_8_bits: false,
        }
    }
}
