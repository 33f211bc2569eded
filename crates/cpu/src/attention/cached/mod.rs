//! Attention over a KV cache.
//!
//! Rows are GQA-packed: for each query, all heads that share a KV head, and so one read of the keys. There may be just
//! one row, so here scores are not transposed: each lane is a key.

mod append;
mod block;
mod streaming;
mod task;

use std::ops::Range;
use std::sync::OnceLock;

use undivided_core::attention::block_mask::UNLISTED;
use undivided_core::attention::score_mod::ScoreMod;
use undivided_core::attention::{Cached, CachedProblem};
use undivided_core::{Result, View};

pub use self::append::write_cache;
use self::block::{Block, PanelState, Worker};
use self::task::{Panel, Task};
use super::function_mask::FunctionMask;
use super::ranges::{chunks, for_each_gap, shifted};
use crate::memory::{Memory, reserve};
use crate::simd::Simd;
use crate::threads::{TaskQueue, Team};
use crate::tuning::KEY_BLOCK;

pub fn cached<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Cached) -> Result<()> {
    let (problem, attention) = (&pass.problem, &pass.problem.attention);
    let sequences = problem.locate(|view| memory.integers(view))?;
    append::append(simd, memory, problem, &sequences)?;
    let rotated = append::rotated_queries(simd, memory, problem, &sequences)?;
    let lse = pass.lse.map(|address| attention.lse_layout().map(|layout| layout.at(address).broadcastable::<3>()));
    let q = rotated.as_ref().map_or(attention.q, |rotated| rotated.view);
    let (score_mod, mask) = (attention.score_mod(), FunctionMask::new(memory, attention)?);
    let pass = Pass { memory, problem, score_mod, mask, q, out: pass.out, lse: lse.transpose()? };
    let queries = sequences.iter().map(|located| &located.sequence);
    pass.clear_gaps(&mut queries.map(|it| (it.batch, shifted(&(0..it.queries), it.query_start))));

    let (tasks, work) = task::list(attention, &sequences, team.threads)?;
    let mut splits = reserve(tasks.len())?;
    splits.resize_with(tasks.len(), OnceLock::new);
    team.share(tasks.len(), team.threads_for(work), &|queue| {
        let mut worker = Worker::new(simd, &pass)?;
        for number in queue {
            let (task, mut heads) = (&tasks[number], pass.attend(&mut worker, &tasks[number], queue)?);
            match task.splits {
                1 => task.panels().zip(&mut heads).for_each(|(panel, state)| state.finish(&pass, &panel)),
                _ => drop(splits[number].set(heads)),
            }
        }
        Ok(())
    })?;

    // The split-KV combine step. A panel's splits are neighbours, and are combined in their order.
    let mut splits = tasks.iter().zip(splits).filter_map(|(task, heads)| Some((task, heads.into_inner()?)));
    while let Some((task, mut heads)) = splits.next() {
        for (_, others) in splits.by_ref().take(task.splits - 1) {
            heads.iter_mut().zip(&others).for_each(|(state, other)| state.join(other));
        }
        task.panels().zip(&mut heads).for_each(|(panel, state)| state.finish(&pass, &panel));
    }
    Ok(())
}

struct Pass<'a> {
    memory: Memory,
    problem: &'a CachedProblem,
    score_mod: ScoreMod<'a>,
    /// Only a forward pass with few queries has one.
    mask: Option<FunctionMask<'a>>,
    /// After RoPE.
    q: View,
    out: View,
    lse: Option<View>,
}

impl Pass<'_> {
    /// Writes the results of the tokens that are not `covered` by a sequence.
    fn clear_gaps(&self, covered: &mut dyn Iterator<Item = (usize, Range<usize>)>) {
        let (memory, sizes) = (self.memory, &self.problem.attention.sizes);
        for_each_gap([sizes.batch, sizes.queries], covered, &mut |batch, tokens| {
            for head in 0..sizes.heads {
                memory.tokens(&self.out, batch, head, tokens.clone()).clear();
                if let Some(lse) = &self.lse {
                    memory.queries(lse, batch, head, tokens.clone()).fill(|_, _| f32::NEG_INFINITY);
                }
            }
        });
    }

    /// The KV heads are interleaved on each block of slots, which follows the order of a cache's memory.
    fn attend<S: Simd>(&self, worker: &mut Worker<S>, task: &Task, queue: TaskQueue) -> Result<Vec<PanelState<S>>> {
        let panels: Vec<Panel> = task.panels().collect();
        let start = |panel| PanelState::start(worker.simd(), self, panel, task.is_first);
        let mut heads = panels.iter().map(start).collect::<Result<Vec<_>>>()?;
        let of_heads = |keys: Range<usize>| (0..panels.len()).map(move |head| (head, keys.clone()));
        let is_listed = |(head, keys): &(usize, Range<usize>)| {
            let (Some(mask), panel) = (&self.mask, &panels[*head]) else { return true };
            let batch = panel.located.sequence.batch;
            panel.places().any(|[query, head]| mask.listed(batch, head, &(query..query + 1), keys) != UNLISTED)
        };
        let blocks = chunks(task.keys.clone(), KEY_BLOCK).take_while(|_| queue.is_running());
        let mut steps = blocks.flat_map(of_heads).filter(is_listed).peekable();
        while let Some((head, keys)) = steps.next() {
            let current = Block { panel: &panels[head], keys: &keys };
            let next = steps.peek().map_or(current, |(head, keys)| Block { panel: &panels[*head], keys });
            worker.attend(self, current, next, &mut heads[head]);
        }
        Ok(heads)
    }
}
