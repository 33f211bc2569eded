//! A problem's inputs as numbers, and what its options do to one score.

use undivided_core::attention::score_mod::{HEAD_TENSORS, SCORE_TENSORS, ScoreMod};
use undivided_expr::{Leaf, Outputs, exact};

use crate::{CachedRows, Kv, Memory, Reader};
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
    /// Indexed by [`Kv`].
    keys: [Reader<'a>; 2],
    pub cached: Option<CachedRows<'a>>,
    score_mod: ScoreMod<'a>,
    per_head: [Option<Reader<'a>>; HEAD_TENSORS],
    per_score: [Option<Reader<'a>>; SCORE_TENSORS],
    sinks: Option<Reader<'a>>,
    mask: Option<Reader<'a>>,
    seed: u64,
}

fn readers<'a, const N: usize>(memory: &Memory<'a>, views: [Option<&View>; N]) -> Result<[Option<Reader<'a>>; N]> {
    let mut readers = [None; N];
    for (reader, view) in readers.iter_mut().zip(views) {
        *reader = view.map(|view| memory.reader(view)).transpose()?;
    }
    Ok(readers)
}

impl<'a> Inputs<'a> {
    pub fn is_rotated(&self) -> bool {
        self.cached.as_ref().is_some_and(CachedRows::is_rotated)
    }

    pub fn new(problem: &'a Problem, memory: &Memory<'a>) -> Result<Self> {
        let optional = |view: Option<View>| view.map(|view| memory.reader(&view)).transpose();
        let score_mod = problem.score_mod();
        Ok(Self {
            problem,
            q: memory.reader(&problem.q)?,
            keys: [memory.reader(&problem.k)?, memory.reader(&problem.v)?],
            cached: None,
            score_mod,
            per_head: readers(memory, score_mod.per_head)?,
            per_score: readers(memory, score_mod.per_score)?,
            sinks: optional(problem.sinks)?,
            mask: optional(problem.mask.map(|mask| mask.values))?,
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

    /// In a cache, a key that no query sees need not exist.
    pub fn key(&self, which: Kv, sequence: &Sequence, key: usize, head: usize) -> Vec<f64> {
        match &self.cached {
            None => self.keys[which as usize].row([sequence.batch, sequence.key_start + key, head]).collect(),
            Some(cached) if cached.sequences[sequence.index].seen.contains(&key) => {
                cached.slot(which, sequence.index, sequence.key_start + key, head)
            }
            Some(_) => vec![0.0; [self.problem.sizes.dim, self.problem.sizes.value_dim][which as usize]],
        }
    }

    /// For one row: from a key and its `q·k`, the score and its derivative. A hidden key's score is −∞.
    pub fn scorer(&self, sequence: &Sequence, row: Query) -> impl FnMut(usize, f64) -> Outputs<f64> {
        let seen = sequence.keys_seen_by(row.query, self.problem.window);
        let mut evaluator = exact::Evaluator::new(self.score_mod.program, &self.score_mod.parameters);
        let load = |tensor: &Option<Reader>, index: &[usize]| tensor.as_ref().expect("it is captured").get(index);
        move |key, qk| {
            let index = [sequence.batch, row.head, sequence.query_start + row.query, sequence.key_start + key];
            if !seen.contains(&key) || self.mask.as_ref().is_some_and(|mask| mask.get(&index) == 0.0) {
                return Outputs { value: f64::NEG_INFINITY, derivative: 0.0 };
            }
            evaluator.evaluate(|leaf| match leaf {
                Leaf::Input(_) => qk,
                Leaf::Query => row.query as f64,
                Leaf::Key => key as f64,
                Leaf::Diagonal => sequence.diagonal as f64,
                Leaf::PerHead(tensor) => load(&self.per_head[tensor], &[sequence.index, row.head]),
                Leaf::PerScore(tensor) => load(&self.per_score[tensor], &index),
            })
        }
    }

    /// −∞ where there are no sinks.
    pub fn sink(&self, head: usize) -> f64 {
        self.sinks.map_or(f64::NEG_INFINITY, |sinks| sinks.get(&[head]))
    }

    /// What dropout multiplies a probability by.
    #[inline]
    pub fn gain(&self, sequence: &Sequence, row: Query, key: usize) -> f64 {
        self.problem.dropout.as_ref().map_or(1.0, |dropout| {
            let word = dropout::word(self.seed, sequence.index as u32, row.head as u32, row.query as u32, key as u32);
            if word >= dropout.threshold { dropout.gain } else { 0.0 }
        })
    }
}
