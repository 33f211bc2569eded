//! Attention over a cache.
//!
//! A key head's rows are its group's query heads for each query in turn, so they share one read of the keys. There may
//! be just one, so here scores lie upright: a row for each of those, and a lane for each key.

mod append;
mod block;
mod streaming;
mod task;

use std::ops::Range;
use std::sync::OnceLock;

use undivided_core::attention::score_mod::{MAX_SCALARS, ScoreMod};
use undivided_core::attention::{Cached, CachedProblem};
use undivided_core::{Result, View};

use self::block::{Block, Running};
use self::task::{Panel, Task};
use super::ranges::{for_each_gap, pieces, shifted};
use crate::memory::{Memory, reserve};
use crate::pool::{Claims, Team};
use crate::simd::Simd;
use crate::tuning::{self, KEY_BLOCK};

pub fn cached<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Cached) -> Result<()> {
    let (problem, attention) = (&pass.problem, &pass.problem.attention);
    let sequences = problem.locate(|view| memory.integers(view))?;
    append::append(simd, memory, problem, &sequences)?;
    let rotated = append::rotated_queries(simd, memory, problem, &sequences)?;
    let lse = pass.lse.map(|address| attention.lse_layout().map(|layout| layout.at(address).broadcastable::<3>()));
    let q = rotated.as_ref().map_or(attention.q, |rotated| rotated.view);
    let score_mod = attention.score_mod();
    let pass =
        Pass { memory, problem, score_mod, scalars: score_mod.scalars(), q, out: pass.out, lse: lse.transpose()? };
    let queries = sequences.iter().map(|located| &located.sequence);
    pass.clear_gaps(&mut queries.map(|it| (it.batch, shifted(&(0..it.queries), it.query_start))));

    let (tasks, work) = task::list(attention, &sequences, team.threads)?;
    let mut parts = reserve(tasks.len())?;
    parts.resize_with(tasks.len(), OnceLock::new);
    team.share(tasks.len(), tuning::threads_for(work, team.threads), &|claims| {
        let mut block = Block::new(simd, &pass)?;
        for number in claims {
            let (task, mut heads) = (&tasks[number], pass.attend(&mut block, &tasks[number], claims)?);
            match task.parts {
                1 => task.panels().zip(&mut heads).for_each(|(panel, running)| running.finish(&pass, &panel)),
                _ => drop(parts[number].set(heads)),
            }
        }
        Ok(())
    })?;

    // A panel's parts are neighbours, and are joined in their order.
    let mut parts = tasks.iter().zip(parts).filter_map(|(task, heads)| Some((task, heads.into_inner()?)));
    while let Some((task, mut heads)) = parts.next() {
        for (_, others) in parts.by_ref().take(task.parts - 1) {
            heads.iter_mut().zip(&others).for_each(|(running, other)| running.join(other));
        }
        task.panels().zip(&mut heads).for_each(|(panel, running)| running.finish(&pass, &panel));
    }
    Ok(())
}

struct Pass<'a> {
    memory: Memory,
    problem: &'a CachedProblem,
    score_mod: ScoreMod<'a>,
    scalars: [f32; MAX_SCALARS],
    /// After its rotation.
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

    /// The key heads take turns on each block of slots, which follows the order of a cache's memory.
    fn attend<S: Simd>(&self, block: &mut Block<S>, task: &Task, claims: Claims) -> Result<Vec<Running<S>>> {
        let panels: Vec<Panel> = task.panels().collect();
        let start = |panel| Running::start(block.simd(), self, panel, task.is_first);
        let mut heads = panels.iter().map(start).collect::<Result<Vec<_>>>()?;
        let turns = |keys: Range<usize>| (0..panels.len()).map(move |head| (head, keys.clone()));
        let mut steps =
            pieces(task.keys.clone(), KEY_BLOCK).take_while(|_| claims.goes_on()).flat_map(turns).peekable();
        while let Some((head, keys)) = steps.next() {
            let turn = (&panels[head], &keys);
            block.attend(
                self,
                turn,
                steps.peek().map_or(turn, |(head, keys)| (&panels[*head], keys)),
                &mut heads[head],
            );
        }
        Ok(heads)
    }
}
