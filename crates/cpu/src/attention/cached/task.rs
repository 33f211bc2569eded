//! Cuts a cached problem into tasks. Where keys are cut depends only on their own sequence, and so do a result's bits.

use std::ops::Range;

use undivided_core::attention::{Located, Problem};
use undivided_core::{Result, View};

use crate::attention::ranges::chunks;
use crate::memory::{Matrix, Memory, reserve};
use crate::tuning::{INTERLEAVED_HEADS, KEY_BLOCK, LOAD_ROWS, MAX_SPLITS, PANEL, SPLIT_KEYS, TASKS_PER_THREAD};

/// Up to [`PANEL`] rows of one KV head.
pub struct Panel<'a> {
    pub located: &'a Located,
    pub kv_head: usize,
    pub rows: Range<usize>,
    group: usize,
}

impl Panel<'_> {
    /// The query and the head of each row.
    pub fn places(&self) -> impl Iterator<Item = [usize; 2]> {
        self.rows.clone().map(|row| [row / self.group, self.kv_head * self.group + row % self.group])
    }

    /// Each of its rows in q, or in a tensor like it.
    pub fn rows_of(&self, memory: Memory, view: &View) -> impl Iterator<Item = Matrix> {
        let (batch, first) = (self.located.sequence.batch, self.located.sequence.query_start);
        self.places().map(move |[query, head]| memory.tokens(view, batch, head, first + query..first + query + 1))
    }

    /// `keys` in a cache, a page at a time.
    pub fn keys_of(&self, memory: Memory, cache: &View, keys: &Range<usize>) -> impl Iterator<Item = Matrix> {
        let start = self.located.sequence.key_start;
        let runs = self.located.runs(start + keys.start..start + keys.end);
        runs.map(move |(page, slots)| memory.tokens(cache, page, self.kv_head, slots))
    }
}

/// The same rows of some KV heads, against one of the `splits` of the keys that they see.
pub struct Task<'a> {
    located: &'a Located,
    kv_heads: Range<usize>,
    rows: Range<usize>,
    group: usize,
    pub keys: Range<usize>,
    pub splits: usize,
    /// The first split takes the sinks.
    pub is_first: bool,
}

impl<'a> Task<'a> {
    pub fn panels(&self) -> impl Iterator<Item = Panel<'a>> {
        let Self { located, group, .. } = *self;
        self.kv_heads.clone().map(move |kv_head| Panel { located, kv_head, rows: self.rows.clone(), group })
    }
}

/// The tasks, and roughly their multiply-adds.
pub fn list<'a>(problem: &Problem, sequences: &'a [Located], threads: usize) -> Result<(Vec<Task<'a>>, u64)> {
    let (sizes, group) = (&problem.sizes, problem.sizes.group());
    let rows = |located: &Located| if sizes.heads == 0 { 0 } else { located.sequence.queries * group };
    // Several panels are tasks enough.
    let splits = |located: &Located| match rows(located) {
        0..=PANEL => (located.seen.len() / SPLIT_KEYS).clamp(1, MAX_SPLITS),
        _ => 1,
    };
    let of_one_head: usize = sequences.iter().map(|located| rows(located).div_ceil(PANEL) * splits(located)).sum();
    let interleaved = (of_one_head * sizes.kv_heads / (threads * TASKS_PER_THREAD)).clamp(1, INTERLEAVED_HEADS);
    let (mut tasks, mut work) = (reserve(of_one_head * sizes.kv_heads.div_ceil(interleaved))?, 0);
    for located in sequences {
        let splits = splits(located);
        // Last rows first: under a causal mask they are the longest.
        for first in (0..rows(located)).step_by(PANEL).rev() {
            let rows = first..rows(located).min(first + PANEL);
            let seen = located.sequence.keys_in_reach(&(first / group..rows.end.div_ceil(group)), problem.window);
            let each = seen.len().div_ceil(splits).next_multiple_of(KEY_BLOCK);
            let edge = |part: usize| seen.end.min(seen.start + part * each);
            work += ((rows.len() + LOAD_ROWS) * (seen.len() + KEY_BLOCK) * sizes.kv_heads) as u64;
            for kv_heads in chunks(0..sizes.kv_heads, interleaved) {
                tasks.extend((0..splits).map(|part| Task {
                    located,
                    kv_heads: kv_heads.clone(),
                    rows: rows.clone(),
                    group,
                    keys: edge(part)..edge(part + 1),
                    splits,
                    is_first: part == 0,
                }));
            }
        }
    }
    Ok((tasks, work.saturating_mul((sizes.dim + sizes.value_dim) as u64)))
}
