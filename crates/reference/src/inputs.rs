//! A problem's inputs as numbers, and what its options do to one score.

use undivided_core::attention::block_mask::{FULL, PARTIAL, UNLISTED};
use undivided_core::attention::score_mod::{HEAD_TENSORS, SCORE_TENSORS, ScoreMod};
use undivided_expr::{Leaf, Outputs, Program, exact};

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
    captured: Vec<Reader<'a>>,
    /// A block mask's counts and indices, the most that a list holds, and the kind that it gives its blocks.
    block_lists: Vec<([Reader<'a>; 2], usize, u8)>,
    seed: u64,
}

/// In a mask or a bias.
fn score_index(sequence: &Sequence, row: Query, key: usize) -> [usize; 4] {
    [sequence.batch, row.head, sequence.query_start + row.query, sequence.key_start + key]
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
        let captured = problem.functions.iter().flat_map(|functions| functions.tensors());
        let block_lists = problem.block_mask.iter().flat_map(|mask| mask.lists()).map(|(lists, kind)| {
            Ok(([memory.reader(&lists.counts)?, memory.reader(&lists.indices)?], lists.indices.shape()[3], kind))
        });
        Ok(Self {
            problem,
            captured: captured.map(|view| memory.reader(view)).collect::<Result<_>>()?,
            block_lists: block_lists.collect::<Result<_>>()?,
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
                cached.scaled(which, sequence.index, sequence.key_start + key, head)
            }
            Some(_) => vec![0.0; [self.problem.sizes.dim, self.problem.sizes.value_dim][which as usize]],
        }
    }

    /// For one row: from a key and its `q·k`, the outputs of one of the problem's programs.
    pub fn evaluator(
        &self,
        program: Program,
        sequence: &Sequence,
        row: Query,
    ) -> impl FnMut(usize, f64) -> Outputs<f64> {
        let mut evaluator = exact::Evaluator::new(program, &self.score_mod.parameters());
        if let Some(functions) = self.score_mod.functions {
            evaluator = evaluator.capturing(functions);
        }
        let load = |tensor: &Option<Reader>, index: &[usize]| tensor.as_ref().expect("it is captured").get(index);
        move |key, qk| {
            let leaf_value = |leaf| match leaf {
                Leaf::Input(_) => qk,
                Leaf::Query => row.query as f64,
                Leaf::Key => key as f64,
                Leaf::Diagonal => sequence.diagonal as f64,
                Leaf::Sequence => sequence.index as f64,
                Leaf::Head => row.head as f64,
                Leaf::PerHead(tensor) => load(&self.per_head[tensor], &[sequence.index, row.head]),
                Leaf::PerScore(tensor) => load(&self.per_score[tensor], &score_index(sequence, row, key)),
                Leaf::Word(..) => unreachable!("the evaluator has its words"),
            };
            evaluator.evaluate_loading(leaf_value, |tensor, offset| self.captured[tensor].number(offset))
        }
    }

    /// For one row: the kind of a key's block. Without a block mask all are partial.
    fn block_kinds(&self, sequence: &Sequence, row: Query) -> impl Fn(usize) -> u8 {
        let size = self.problem.block_mask.map_or([usize::MAX; 2], |mask| mask.size);
        let unlisted = if self.block_lists.is_empty() { PARTIAL } else { UNLISTED };
        let mut kinds = vec![unlisted; sequence.keys.div_ceil(size[1])];
        for ([counts, indices], room, kind) in &self.block_lists {
            let list = [sequence.batch, row.head, row.query / size[0]];
            for block in indices.row(list).take((counts.get(&list) as usize).min(*room)).filter(|&it| it >= 0.0) {
                kinds.get_mut(block as usize).into_iter().for_each(|own| *own = *kind);
            }
        }
        move |key| kinds[key / size[1]]
    }

    /// For one row: from a key and its `q·k`, the score and its derivative. A hidden key's score is −∞.
    pub fn scorer(&self, sequence: &Sequence, row: Query) -> impl FnMut(usize, f64) -> Outputs<f64> {
        let (seen, kind) = (sequence.keys_seen_by(row.query, self.problem.window), self.block_kinds(sequence, row));
        let mut score = self.evaluator(self.score_mod.program, sequence, row);
        let mut mask_mod = self.score_mod.mask.map(|program| self.evaluator(program, sequence, row));
        move |key, qk| {
            let is_seen = seen.contains(&key)
                && self.mask.as_ref().is_none_or(|mask| mask.get(&score_index(sequence, row, key)) != 0.0)
                && kind(key) != UNLISTED
                && (kind(key) == FULL || mask_mod.as_mut().is_none_or(|mask| mask(key, qk).value != 0.0));
            if is_seen { score(key, qk) } else { Outputs { value: f64::NEG_INFINITY, derivative: 0.0 } }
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
