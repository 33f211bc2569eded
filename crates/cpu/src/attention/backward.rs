//! The backward pass. A task holds its panels' dq while the blocks of keys pass by, and adds to each block's dk and dv
//! in its [turn](super::turns).

use std::ops::Range;

use undivided_core::attention::{Backward, BackwardViews, Saved, Sequence, Sizes};
use undivided_core::{DType, Result, View};

use super::bias_gradient::{bias_gradient, sinks_gradient};
use super::ranges::{blocks_in_reach, for_each_gap, shifted};
use super::schedule::{Schedule, list_sequences, threads_for};
use super::score_gradient::{PanelInputs, ScoreGradient};
use super::scores::{ScoreTiles, Scoring};
use super::task::{Step, Task, Traffic};
use super::turns::Turns;
use crate::memory::{Memory, Scratch};
use crate::pool::{Claims, Team};
use crate::simd::Simd;
use crate::simd::product::Old;
use crate::tile::{Tile, tile_bytes};
use crate::tuning::{Footprint, KEY_BLOCK, PANEL};

pub fn backward<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Backward) -> Result<()> {
    let (problem, views) = (&pass.problem, &pass.views);
    let sequences = list_sequences(memory, problem)?;
    let scoring = Scoring::new(memory, team, problem, matches!(views.saved, Saved::Lse(_)))?;
    let threads = threads_for(problem, &sequences, 5, team.threads);
    let schedule = Schedule::new(problem, &sequences, threads, Worker::<S>::footprint(&scoring))?.in_order();
    let sums = KeySums::new(pass, &sequences, schedule.splits_kv_heads)?;

    clear_unreached(memory, pass, &sequences);
    team.share(schedule.tasks, schedule.threads, &|claims| {
        let mut worker = Worker::new(simd, &scoring, schedule.panels_per_task)?;
        claims
            .filter_map(|number| schedule.task(number))
            .for_each(|task| worker.run(&scoring, views, &sums, &task, claims));
        Ok(())
    })?;
    if let Some(dbias) = &views.dbias {
        bias_gradient(simd, team, schedule.threads, &scoring, views, &sequences, dbias)?;
    }
    if let (Some(sinks), Some(dsinks)) = (&problem.sinks, &views.dsinks) {
        sinks_gradient(simd, team, schedule.threads, &scoring, views, &sequences, [sinks, dsinks])?;
    }
    Ok(())
}

/// Clears the gradients that no task will write.
fn clear_unreached(memory: Memory, Backward { problem, views, .. }: &Backward, sequences: &[Sequence]) {
    let sizes = &problem.sizes;
    let clear = |view: &View, covered: &dyn Fn(&Sequence) -> Range<usize>| {
        let mut covered = sequences.iter().map(|sequence| (sequence.batch, covered(sequence)));
        for_each_gap([sizes.batch, view.shape()[1]], &mut covered, &mut |batch, tokens| {
            (0..view.shape()[2]).for_each(|head| memory.tokens(view, batch, head, tokens.clone()).clear());
        });
    };
    clear(&views.dq, &|sequence| shifted(&(0..sequence.queries), sequence.query_start));
    for view in [&views.dk, &views.dv] {
        clear(view, &|sequence| {
            let queries = 0..if sizes.heads == 0 { 0 } else { sequence.queries };
            shifted(&blocks_in_reach(sequence, &queries, problem.window), sequence.key_start)
        });
    }
}

/// Where dk and dv wait in f32 between one task's turn and the next.
struct KeySums {
    dk: View,
    dv: View,
    turns: Turns,
    _scratch: Option<[Scratch; 2]>,
}

impl KeySums {
    fn new(Backward { problem, views, .. }: &Backward, sequences: &[Sequence], shared: bool) -> Result<Self> {
        let Sizes { batch, keys, kv_heads, dim, value_dim, .. } = problem.sizes;
        let turns = Turns::new(sequences, kv_heads)?;
        if problem.dtype == DType::F32 || !shared {
            return Ok(Self { dk: views.dk, dv: views.dv, turns, _scratch: None });
        }
        let scratch = |width| {
            let by_head = View::contiguous("k", 0, DType::F32, &[batch, kv_heads, keys, width])?;
            Scratch::new(by_head.rearranged([0, 2, 1, 3].map(Some)))
        };
        let (dk, dv) = (scratch(dim)?, scratch(value_dim)?);
        Ok(Self { dk: dk.view, dv: dv.view, turns, _scratch: Some([dk, dv]) })
    }
}

/// One thread's tiles.
struct Worker<S: Simd> {
    /// Each panel's inputs, and its dq before scaling.
    panels: Vec<(PanelInputs<S>, Tile<S>)>,
    k: Tile<S>,
    v: Tile<S>,
    dk: Tile<S>,
    dv: Tile<S>,
    scores: ScoreGradient<S>,
    /// k and the scores' gradient are each summed in both directions.
    spare_k: Tile<S>,
    spare_gradient: Tile<S>,
}

impl<S: Simd> Worker<S> {
    fn footprint(scoring: &Scoring) -> Footprint {
        let sizes = &scoring.problem.sizes;
        let blocks = 3 * tile_bytes(KEY_BLOCK, sizes.dim) + 2 * tile_bytes(KEY_BLOCK, sizes.value_dim);
        Footprint {
            fixed: blocks + ScoreGradient::<S>::bytes(scoring) + tile_bytes(KEY_BLOCK, PANEL),
            per_panel: PanelInputs::<S>::bytes(sizes) + tile_bytes(PANEL, sizes.dim),
        }
    }

    fn new(simd: S, scoring: &Scoring, panels: usize) -> Result<Self> {
        let sizes = &scoring.problem.sizes;
        let panel = |_| Ok((PanelInputs::new(simd, sizes)?, Tile::new(simd, PANEL, sizes.dim)?));
        let block = |columns| Tile::new(simd, KEY_BLOCK, columns);
        Ok(Self {
            panels: (0..panels).map(panel).collect::<Result<_>>()?,
            k: block(sizes.dim)?,
            v: block(sizes.value_dim)?,
            dk: block(sizes.dim)?,
            dv: block(sizes.value_dim)?,
            scores: ScoreGradient::new(simd, scoring)?,
            spare_k: block(sizes.dim)?,
            spare_gradient: block(PANEL)?,
        })
    }

    fn run(&mut self, scoring: &Scoring, views: &BackwardViews, sums: &KeySums, task: &Task, claims: Claims) {
        let (memory, problem) = (scoring.memory, scoring.problem);
        for step in task.steps() {
            let block = &step.block;
            let rows_of = |view| task.key_rows(memory, view, block);
            let is_seen = task.panels().any(|panel| scoring.keys_to_score(&panel, block).is_some());
            let turn = if block.is_empty() { None } else { sums.turns.take(task, block, claims) };
            if !claims.goes_on() {
                return;
            }
            // A hidden block only passes its turn on, unless that must start or finish the sums.
            let turn = turn.filter(|turn| is_seen || turn.is_first || turn.is_last);
            if turn.as_ref().is_some_and(|turn| turn.is_first) {
                self.dk.reset(block.len(), problem.sizes.dim, 0.0);
                self.dv.reset(block.len(), problem.sizes.value_dim, 0.0);
            } else if turn.is_some() {
                rows_of(&sums.dk).load(&mut self.dk);
                rows_of(&sums.dv).load(&mut self.dv);
            }
            self.add_block(scoring, views, sums, task, &step, is_seen);
            let Some(turn) = turn else { continue };
            if turn.is_last {
                self.dk.scale_rows(|_| problem.scale as f32);
            }
            rows_of(if turn.is_last { &views.dk } else { &sums.dk }).store(&self.dk);
            rows_of(if turn.is_last { &views.dv } else { &sums.dv }).store(&self.dv);
        }
    }

    /// Adds what a block and each panel give to dq, dk and dv.
    fn add_block(
        &mut self,
        scoring: &Scoring,
        views: &BackwardViews,
        sums: &KeySums,
        task: &Task,
        step: &Step,
        is_seen: bool,
    ) {
        let Self { panels, k, v, dk, dv, scores, spare_k, spare_gradient } = self;
        let (memory, problem) = (scoring.memory, scoring.problem);
        let block = if is_seen { step.block.clone() } else { 0..0 };
        task.key_rows(memory, &problem.k, &block).load(k);
        task.key_rows(memory, &problem.v, &block).load(v);
        let [k_across, k_down] = k.ready_to_sum_both_ways(spare_k);
        v.ready_to_sum_across();
        let traffic = Traffic {
            memory,
            panel_inputs: &[&views.out, &views.grad, &problem.q],
            block_inputs: &[&problem.k, &problem.v, &sums.dk, &sums.dv],
            panel_output: &views.dq,
        };
        for (number, (panel, (inputs, dq))) in task.panels().zip(panels).enumerate() {
            if step.is_first {
                inputs.load(scoring, views, &panel, scores);
                dq.reset(panel.queries.len(), problem.sizes.dim, 0.0);
            }
            task.prefetch(step, number, &traffic, &mut scores.tiles.ahead);
            if let Some(keys) = scoring.keys_to_score(&panel, &block) {
                scores.compute(scoring, &panel, inputs, &keys, [k_across, v]);
                let ScoreGradient { tiles: ScoreTiles { scores: weights, derivatives, ahead, .. }, gradient, .. } =
                    scores;
                weights.ready_to_sum_across();
                dv.multiply(weights.upright(), &inputs.grad, Old::Kept, ahead);
                if let Some(derivatives) = derivatives {
                    gradient.scale_by(derivatives);
                }
                let [gradient_across, gradient_down] = gradient.ready_to_sum_both_ways(spare_gradient);
                dk.multiply(gradient_across.upright(), &inputs.q, Old::Kept, ahead);
                dq.multiply(gradient_down.transposed(), k_down, Old::Kept, ahead);
            }
            if step.is_last {
                let shares = inputs.share.floats();
                dq.scale_rows(|row| if shares[row] == 0.0 { 0.0 } else { problem.scale as f32 });
                panel.rows(memory, &views.dq).store(dq);
            }
        }
    }
}
