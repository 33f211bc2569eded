//! A case as data, and the words in which the table is written.

use std::sync::Arc;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use undivided_core::DType;
use undivided_core::attention::dropout::philox;
use undivided_core::attention::{Causal, Layout};
use undivided_reference::Output;

use crate::Storage;
use crate::functions::{Blocks, Functions};

/// The size of a case. A path takes every case up to its tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    /// For the simulator and compute-sanitizer: at most about the work of (1, 300, 2, 128).
    Tiny,
    /// For the CPU.
    Medium,
    /// For the GPU: many waves, and the limits of grids.
    Large,
}

/// A tensor's values by index. Those of q, k, v and their like are (batch, token, head, dim) in every layout;
/// the others have leading axes added up to four.
#[derive(Clone)]
pub struct Fill(Arc<dyn Fn([usize; 4]) -> f64 + Send + Sync>);

impl Fill {
    pub fn by(value: impl Fn([usize; 4]) -> f64 + Send + Sync + 'static) -> Self {
        Self(Arc::new(value))
    }

    pub fn all(value: f64) -> Self {
        Self::by(move |_| value)
    }

    /// One value for each token.
    pub fn tokens<const COUNT: usize>(values: [f64; COUNT]) -> Self {
        Self::by(move |[_, token, _, _]| values[token])
    }

    pub fn normal(seed: u64, deviation: f64) -> Self {
        Self::by(move |index| {
            let mix = |mixed: u64, &at: &usize| (mixed ^ at as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(29);
            let mut random = SmallRng::seed_from_u64(index.iter().fold(mix(seed, &0), mix));
            deviation * random.sample::<f64, _>(rand_distr::StandardNormal)
        })
    }

    /// From −`limit` to `limit`.
    pub fn uniform(seed: u64, limit: f64) -> Self {
        Self::by(move |index| limit * f64::from(philox(seed, index.map(|at| at as u32))[0] as i32) / 2f64.powi(31))
    }

    /// These values, but `value` wherever `chosen` holds.
    pub fn except(self, value: f64, chosen: impl Fn([usize; 4]) -> bool + Send + Sync + 'static) -> Self {
        Self::by(move |index| if chosen(index) { value } else { self.at(index) })
    }

    pub fn at(&self, index: [usize; 4]) -> f64 {
        self.0(index)
    }
}

/// An optional input with a shape of its own.
#[derive(Clone)]
pub struct Operand {
    pub dtype: DType,
    pub shape: Vec<usize>,
    pub fill: Fill,
    pub storage: Storage,
}

impl Operand {
    pub fn new(dtype: DType, shape: &[usize], fill: Fill) -> Self {
        Self { dtype, shape: shape.to_vec(), fill, storage: Storage::Dense }
    }

    /// A boolean mask, from whether (batch, head, query, key) is seen.
    pub fn mask(shape: &[usize], seen: impl Fn([usize; 4]) -> bool + Send + Sync + 'static) -> Self {
        Self::new(DType::Bool, shape, Fill::by(move |index| f64::from(seen(index))))
    }

    pub fn stored(self, storage: Storage) -> Self {
        Self { storage, ..self }
    }
}

/// Whether the backward pass runs, and what it is told of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backprop {
    No,
    FromStatistics,
    FromLse,
}

/// One problem with its data. Tokens outside every sequence or key range hold NaN, whatever their fill.
#[derive(Clone)]
pub struct Case {
    pub name: String,
    pub dtype: DType,
    pub batch: usize,
    pub queries: usize,
    pub keys: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub dim: usize,
    pub value_dim: usize,
    pub layout: Layout,
    /// For q, k, v and the output's gradient.
    pub fills: [Fill; 4],
    pub storages: [Storage; 4],
    /// For the output, dq, dk and dv.
    pub result_storage: Storage,
    /// The offsets of packed queries and keys.
    pub offsets: Option<[Vec<i32>; 2]>,
    /// The starts and the ends.
    pub key_range: Option<[Vec<i32>; 2]>,
    /// The offsets or ranges are bad. A path refuses them, or records the fault and gives NaN in those sequences.
    pub bad_lengths: bool,
    pub scale: Option<f64>,
    pub causal: Causal,
    pub diagonal: Option<i64>,
    pub window: [i64; 2],
    pub softcap: Option<f64>,
    pub alibi: Option<Operand>,
    pub sinks: Option<Operand>,
    pub mask: Option<Operand>,
    pub prepared: bool,
    pub bias: Option<Operand>,
    pub functions: Option<Functions>,
    pub blocks: Option<Blocks>,
    pub dropout: f64,
    pub stored_seed: bool,
    pub allows_8_bits: bool,
    /// Whether the forward pass writes the LSE.
    pub lse: bool,
    pub backprop: Backprop,
    pub grad_lse: Option<Fill>,
    /// Whether the gradients of the bias and the sinks are wanted.
    pub extra_gradients: bool,
    pub deterministic: bool,
    /// Further runs of each pass, which must give the same bits.
    pub repeats: usize,
    /// Values known without the reference, by the index of [`Output::in_row_order`].
    pub literals: Vec<(Output, Fill)>,
}

impl Case {
    /// Normal bf16 inputs of (batch, tokens, heads, dim), forward and backward, with every option off.
    pub fn new(name: impl Into<String>, [batch, tokens, heads, dim]: [usize; 4]) -> Self {
        let name = name.into();
        let seed = name.bytes().fold(0u64, |seed, byte| seed.wrapping_mul(131).wrapping_add(byte.into()));
        Self {
            name,
            dtype: DType::Bf16,
            batch,
            queries: tokens,
            keys: tokens,
            heads,
            kv_heads: heads,
            dim,
            value_dim: dim,
            layout: Layout::Bshd,
            fills: [0, 1, 2, 3].map(|tensor| Fill::normal(seed.wrapping_mul(4) | tensor, 1.0)),
            storages: [Storage::Dense; 4],
            result_storage: Storage::Dense,
            offsets: None,
            key_range: None,
            bad_lengths: false,
            scale: None,
            causal: Causal::No,
            diagonal: None,
            window: [-1, -1],
            softcap: None,
            alibi: None,
            sinks: None,
            mask: None,
            prepared: false,
            bias: None,
            functions: None,
            blocks: None,
            dropout: 0.0,
            stored_seed: false,
            allows_8_bits: false,
            lse: true,
            backprop: Backprop::FromStatistics,
            grad_lse: None,
            extra_gradients: true,
            deterministic: false,
            repeats: 0,
            literals: Vec::new(),
        }
    }

    pub fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    /// This case under a longer name.
    pub fn named(&self, suffix: impl std::fmt::Display) -> Self {
        Self { name: format!("{}/{suffix}", self.name), ..self.clone() }
    }

    pub fn typed(&self, dtype: DType) -> Self {
        Self { dtype, ..self.named(dtype) }
    }

    pub fn causal(self) -> Self {
        Self { causal: Causal::BottomRight, ..self }
    }

    pub fn forward_only(self) -> Self {
        Self { backprop: Backprop::No, ..self }
    }

    pub fn lengths(self, queries: usize, keys: usize) -> Self {
        Self { queries, keys, ..self }
    }

    /// Packed sequences of these query and key lengths.
    pub fn packed(self, queries: &[usize], keys: &[usize]) -> Self {
        let offsets =
            |lengths: &[usize]| (0..=lengths.len()).map(|at| lengths[..at].iter().sum::<usize>() as i32).collect();
        let offsets = Some([offsets(queries), offsets(keys)]);
        Self { batch: 1, offsets, ..self.lengths(queries.iter().sum(), keys.iter().sum()) }
    }

    /// Every element of q and of k.
    pub fn constant(self, q: f64, k: f64) -> Self {
        self.with(|case| [case.fills[0], case.fills[1]] = [Fill::all(q), Fill::all(k)])
    }

    pub fn gives(self, output: Output, values: Fill) -> Self {
        self.with(|case| case.literals.push((output, values)))
    }

    /// The shape of the scores: (batch, heads, queries, keys).
    pub fn scores(&self) -> [usize; 4] {
        [self.batch, self.heads, self.queries, self.keys]
    }

    /// From the tiles of 128 by 128 that the case has, and their depth.
    pub fn tier(&self) -> Tier {
        let tiles = |queries: usize, keys: usize| queries.div_ceil(128) * keys.div_ceil(128).max(1);
        let tiles = match &self.offsets {
            Some([queries, keys]) => {
                let length = |pair: &[i32]| pair[1].abs_diff(pair[0]) as usize;
                queries
                    .windows(2)
                    .zip(keys.windows(2))
                    .map(|(queries, keys)| tiles(length(queries), length(keys)))
                    .sum()
            }
            None => self.batch * tiles(self.queries, self.keys),
        };
        let depth = self.dim.max(self.value_dim).next_multiple_of(64);
        match tiles * self.heads * depth * (1 + self.repeats) {
            ..=2560 => Tier::Tiny,
            2561..=70_000 => Tier::Medium,
            _ => Tier::Large,
        }
    }
}
