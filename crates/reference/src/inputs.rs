//! A problem's inputs as numbers, and what its options do to one score.

use crate::{CachedRows, Memory, Reader};
use undivided_core::attention::{Problem, Seed, Sequence, dropout};
use undivided_core::{Result, View};

/// One row of the scores. `query` counts from its sequence's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Query {
    pub query: usize,
    pub head: usize,
}

impl Query {
    /// Its (batch, token, head).
    pub fn index(&self, sequence: &Sequence) -> [usize; 3] {
        [sequence.batch, sequence.query_start + self.query, self.head]
    }
}

pub struct Inputs<'a> {
    pub problem: &'a Problem,
    q: Reader<'a>,
    /// k and v.
    keys: [Reader<'a>; 2],
    pub cached: Option<CachedRows<'a>>,
    alibi: Option<Reader<'a>>,
    sinks: Option<Reader<'a>>,
    mask: Option<Reader<'a>>,
    bias: Option<Reader<'a>>,
    seed: u64,
}

impl<'a> Inputs<'a> {
    pub fn is_rotated(&self) -> bool {
        self.cached.as_ref().is_some_and(CachedRows::is_rotated)
    }

    pub fn new(problem: &'a Problem, memory: &Memory<'a>) -> Result<Self> {
        let optional = |view: Option<View>| view.map(|view| memory.reader(&view)).transpose();
        Ok(Self {
            problem,
            q: memory.reader(&problem.q)?,
            keys: [memory.reader(&problem.k)?, memory.reader(&problem.v)?],
            cached: None,
            alibi: optional(problem.alibi)?,
            sinks: optional(problem.sinks)?,
            mask: optional(problem.mask.map(|mask| mask.values))?,
            bias: optional(problem.bias)?,
            seed: match problem.dropout.map(|dropout| dropout.seed) {
                Some(Seed::Value(seed)) => seed,
                Some(Seed::Stored(view)) => memory.reader(&view)?.seed(),
                None => 0,
            },
        })
    }

    pub fn query(&self, sequence: &Sequence, row: Query) -> Vec<f64> {
        let values = self.q.row(row.index(sequence)).collect();
        match &self.cached {
            Some(cached) => cached.query(sequence.index, row.query, values),
            None => values,
        }
    }

    /// A key if `which` is 0, and its value if it is 1. In a cache, one that no query sees need not exist.
    pub fn key(&self, which: usize, sequence: &Sequence, key: usize, head: usize) -> Vec<f64> {
        match &self.cached {
            None => self.keys[which].row([sequence.batch, sequence.key_start + key, head]).collect(),
            Some(cached) if cached.sequences[sequence.index].seen.contains(&key) => {
                cached.slot(which, sequence.index, sequence.key_start + key, head)
            }
            Some(_) => vec![0.0; [self.problem.sizes.dim, self.problem.sizes.value_dim][which]],
        }
    }

    /// For one row, the score of a key from its `q·k`; −∞ if the key is hidden.
    pub fn scorer(&self, sequence: &Sequence, row: Query) -> impl Fn(usize, f64) -> f64 {
        let seen = sequence.keys_seen_by(row.query, self.problem.window);
        let slope = self.alibi.map_or(0.0, |slopes| slopes.get(&[sequence.index, row.head]));
        let own = row.query as i64 + sequence.diagonal;
        move |key, product| {
            let index = [sequence.batch, row.head, sequence.query_start + row.query, sequence.key_start + key];
            let bias = self.bias.as_ref().map_or(0.0, |bias| bias.get(&index));
            let masked = self.mask.as_ref().is_some_and(|mask| mask.get(&index) == 0.0);
            if !seen.contains(&key) || masked || bias == f64::NEG_INFINITY {
                return f64::NEG_INFINITY;
            }
            let scaled = self.problem.scale * product;
            let capped = self.problem.softcap.map_or(scaled, |cap| cap * (scaled / cap).tanh());
            capped + bias - slope * (own - key as i64).abs() as f64
        }
    }

    /// The derivative of a capped score by the scaled one.
    pub fn softcap_slope(&self, product: f64) -> f64 {
        self.problem.softcap.map_or(1.0, |cap| 1.0 - (self.problem.scale * product / cap).tanh().powi(2))
    }

    /// −∞ where there are no sinks.
    pub fn sink(&self, head: usize) -> f64 {
        self.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.get(&[head]))
    }

    /// What dropout multiplies a weight by.
    #[inline]
    pub fn gain(&self, sequence: &Sequence, row: Query, key: usize) -> f64 {
        self.problem.dropout.as_ref().map_or(1.0, |dropout| {
            let word = dropout::word(self.seed, sequence.index as u32, row.head as u32, row.query as u32, key as u32);
            if word >= dropout.threshold { dropout.gain } else { 0.0 }
        })
    }
}
