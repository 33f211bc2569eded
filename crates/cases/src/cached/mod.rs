//! The cases of attention over a cache, and of merging. Every slot that is not to be read holds NaN, and every entry of
//! a table that is not to be followed is far out of range.

mod check;
pub mod merge;
mod table;
pub mod write;

use undivided_core::DType;
use undivided_core::attention::{Causal, QueryPositions};

pub use self::table::{random, table};
use crate::{Fill, Operand, Storage, Tier};

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub dtype: DType,
    pub pairs: usize,
    pub interleaved: bool,
    pub queries: QueryPositions,
}

/// Of FP8 caches.
#[derive(Clone)]
pub struct Fp8 {
    /// Of the keys and of the values.
    pub scales: [Option<Operand>; 2],
    /// Whether the new keys and values are FP8 already.
    pub has_fp8_tokens: bool,
}

/// The integers of a call.
#[derive(Clone)]
pub struct Tables {
    pub lengths: Vec<i32>,
    pub rows: Vec<i32>,
    pub starts: Vec<i32>,
    pub offsets: Vec<i32>,
    pub pages: Vec<Vec<i32>>,
    /// Of RoPE's tables.
    pub positions: usize,
}

/// A path refuses such a call, or leaves the other sequences and all other slots as the sound call would.
#[derive(Clone, Copy)]
pub struct Fault {
    /// What the error must name.
    pub name: &'static str,
    pub spoil: fn(&mut Tables),
    /// The sequences that it strikes.
    pub sequences: &'static [usize],
    /// They get 0 and no error, in place of NaN and a record.
    pub is_padding: bool,
}

#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    pub fp8: Option<Fp8>,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub value_dim: usize,
    /// MLA: the values are a view of the keys.
    pub latent: bool,
    pub lengths: Vec<usize>,
    /// For each sequence; they differ only if `packed`.
    pub queries: Vec<usize>,
    /// With a token in no sequence at each end.
    pub packed: bool,
    /// Keys appended to each sequence. If `packed`, any but 0 means one for each query.
    pub new: usize,
    /// Whether a latent cache is given new values too.
    pub overlaid: bool,
    /// Slots beyond those of the longest sequence.
    pub spare: usize,
    pub page_size: Option<usize>,
    /// The sequences take the rows in reverse order, and leave one out.
    pub picks_rows: bool,
    pub starts: Option<Vec<usize>>,
    pub rotation: Option<Rotation>,
    pub scale: Option<f64>,
    pub causal: Causal,
    pub window: [i64; 2],
    pub softcap: Option<f64>,
    pub alibi: Option<Operand>,
    pub sinks: Option<Operand>,
    pub tree_mask: Option<Operand>,
    /// Each sequence is also run alone, and must give the same bits.
    pub batch_invariant: bool,
    /// Of q and the other small inputs, of the caches, and of the output.
    pub storages: [Storage; 3],
    /// Of q, k and v, by (sequence, token or slot, head, dim).
    pub fills: [Fill; 3],
    /// What every element of the output is known to be.
    pub known: Option<f64>,
    pub fault: Option<Fault>,
}

impl Case {
    /// One query for each of `lengths`, in bf16.
    pub fn new(name: impl Into<String>, lengths: &[usize], [heads, kv_heads, dim]: [usize; 3]) -> Self {
        Self {
            name: name.into(),
            dtype: DType::Bf16,
            fp8: None,
            heads,
            kv_heads,
            dim,
            value_dim: dim,
            latent: false,
            lengths: lengths.to_vec(),
            queries: vec![1; lengths.len()],
            packed: false,
            new: 0,
            overlaid: false,
            spare: 5,
            page_size: None,
            picks_rows: false,
            starts: None,
            rotation: None,
            scale: None,
            causal: Causal::BottomRight,
            window: [-1, -1],
            softcap: None,
            alibi: None,
            sinks: None,
            tree_mask: None,
            batch_invariant: false,
            storages: [Storage::Dense; 3],
            fills: [1, 2, 3].map(|seed| Fill::normal(seed, 1.0)),
            known: None,
            fault: None,
        }
    }

    /// The slots that a sequence has in use after the append.
    fn end(&self, sequence: usize) -> usize {
        self.lengths[sequence] + if self.packed && self.new > 0 { self.queries[sequence] } else { self.new }
    }

    /// The first slot that some query of a sequence sees, or the first new one if that comes earlier.
    fn first_used(&self, sequence: usize) -> usize {
        let start = self.starts.as_ref().map_or(0, |starts| starts[sequence]);
        let is_windowed = self.window[0] >= 0 && self.causal != Causal::TopLeft;
        let own = self.end(sequence).saturating_sub(self.queries[sequence]);
        start.max(if is_windowed { own.saturating_sub(self.window[0] as usize) } else { 0 }).min(self.lengths[sequence])
    }

    fn size(&self) -> Tier {
        let pairs: usize = (0..self.lengths.len()).map(|at| (self.queries[at] * self.heads + 64) * self.end(at)).sum();
        match pairs * (self.dim + self.value_dim) + self.lengths.len() * 100_000 {
            0..200_000_000 => Tier::Tiny,
            200_000_000..2_000_000_000 => Tier::Medium,
            _ => Tier::Large,
        }
    }
}
