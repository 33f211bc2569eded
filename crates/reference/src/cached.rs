//! The queries, keys and values of a cached problem, as attention sees them.

use crate::{Memory, Reader, rounded};
use undivided_core::attention::{CachedProblem, Located, Place};
use undivided_core::{DType, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kv {
    Key,
    Value,
}

/// It gives the same rows whether `memory` is from before the append or after it.
pub struct CachedRows<'a> {
    problem: &'a CachedProblem,
    pub sequences: Vec<Located>,
    /// These three are indexed by [`Kv`].
    caches: [Reader<'a>; 2],
    new: [Option<Reader<'a>>; 2],
    scales: [Option<Reader<'a>>; 2],
    cos_and_sin: Option<[Reader<'a>; 2]>,
}

impl<'a> CachedRows<'a> {
    pub fn new(problem: &'a CachedProblem, memory: &Memory<'a>) -> Result<Self> {
        let CachedProblem { attention, cache } = problem;
        let optional = |view: Option<_>| view.map(|view| memory.reader(&view)).transpose();
        let (cos, sin) = (optional(cache.rotary.map(|it| it.cos))?, optional(cache.rotary.map(|it| it.sin))?);
        Ok(Self {
            problem,
            sequences: problem.locate(|view| memory.integers(view))?,
            caches: [memory.reader(&attention.k)?, memory.reader(&attention.v)?],
            new: [optional(cache.new_k)?, optional(cache.new_v)?],
            scales: [optional(cache.scales.k)?, optional(cache.scales.v)?],
            cos_and_sin: cos.zip(sin).map(<[_; 2]>::from),
        })
    }

    pub(crate) fn is_rotated(&self) -> bool {
        self.cos_and_sin.is_some()
    }

    /// After RoPE a row is rounded to its type again, as a model would round it before attention.
    fn rotated(&self, mut row: Vec<f64>, dtype: DType, position: usize) -> Vec<f64> {
        let Some((rotary, tables)) = self.problem.cache.rotary.zip(self.cos_and_sin) else { return row };
        for pair in 0..rotary.pairs() {
            let ([first, second], [cos, sin]) = (rotary.columns(pair), tables.map(|it| it.get(&[position, pair])));
            let (x, y) = (row[first], row[second]);
            [row[first], row[second]] = [x * cos - y * sin, y * cos + x * sin].map(|value| rounded(dtype, value));
        }
        row
    }

    /// `row` is as q has it.
    pub(crate) fn query(&self, sequence: usize, query: usize, row: Vec<f64>) -> Vec<f64> {
        let Some(rotary) = self.problem.cache.rotary else { return row };
        self.rotated(row, self.problem.attention.dtype, self.sequences[sequence].position(query, rotary.queries))
    }

    fn scale(&self, which: Kv, sequence: usize, head: usize) -> f64 {
        self.scales[which as usize].map_or(1.0, |scales| scales.get(&[sequence, head]))
    }

    /// The key or the value that a [slot](Self::slot) stands for.
    pub(crate) fn scaled(&self, which: Kv, sequence: usize, slot: usize, head: usize) -> Vec<f64> {
        let scale = self.scale(which, sequence, head);
        self.slot(which, sequence, slot, head).into_iter().map(|stored| stored * scale).collect()
    }

    /// What a slot that is seen or appended holds after the append.
    pub fn slot(&self, which: Kv, sequence: usize, slot: usize, head: usize) -> Vec<f64> {
        let located = &self.sequences[sequence];
        if !located.appended.contains(&slot) {
            let Place { page, offset } = located.place(slot);
            return self.caches[which as usize].row([page, offset, head]).collect();
        }
        let token = [located.sequence.batch, located.sequence.query_start + slot - located.appended.start, head];
        let [key, value] = self.new.map(|new| new.map(|new| new.row(token).collect::<Vec<_>>()));
        let (dtype, cache_type) = (self.problem.cache.new_k.expect("it appends").dtype, self.problem.attention.k.dtype);
        let stored = |which: Kv, row: Vec<f64>| -> Vec<f64> {
            let scale = if dtype == cache_type { 1.0 } else { self.scale(which, sequence, head) };
            row.into_iter().map(|value| rounded(cache_type, value / scale)).collect()
        };
        let mut key = stored(Kv::Key, self.rotated(key.unwrap_or_default(), dtype, slot));
        let value = value.map(|value| stored(Kv::Value, value));
        // Values that are a view of the keys are written after them.
        if let Some(value) = value.as_ref().filter(|_| self.problem.is_mla()) {
            key[..value.len()].copy_from_slice(value);
        }
        match which {
            Kv::Key => key,
            Kv::Value => value.unwrap_or_else(|| key[..self.problem.attention.sizes.value_dim].to_vec()),
        }
    }
}
