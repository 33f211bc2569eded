//! The backward pass. A task holds its panels' dq while the blocks of keys pass by, and adds to each block's dk and dv
//! in the order that its [semaphore](super::semaphores) sets.

use std::ops::Range;

use undivided_core::attention::{Backward, BackwardViews, Saved, Sequence, Sizes};
use undivided_core::{DType, Result, View};

use super::bias_gradient::{bias_gradient, sinks_gradient};
use super::captured_gradient::{CapturedSums, Scatter};
use super::ranges::{blocks_in_reach, for_each_gap, shifted};
use super::schedule::{Schedule, list_sequences, threads_for};
use super::score_gradient::{PanelInputs, ScoreGradient, through_score_mod};
use super::scores::{ScoreTiles, Scoring};
use super::semaphores::Semaphores;
use super::task::{Step, Task, Traffic};
use crate::memory::{Memory, Scratch};
use crate::simd::Simd;
use crate::simd::gemm::Beta;
use crate::threads::{TaskQueue, Team};
use crate::tile::{Tile, tile_bytes};
use crate::tuning::{Footprint, KEY_BLOCK, PANEL};

pub fn backward<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Backward) -> Result<()> {
    let (problem, views) = (&pass.problem, &pass.views);
    let sequences = list_sequences(memory, problem)?;
    let scoring = Scoring::new(simd, memory, team, problem, matches!(views.saved, Saved::Lse(_)))?;
    let threads = threads_for(problem, &sequences, 5, team);
    let schedule = Schedule::new(problem, &sequences, threads, Worker::<S>::footprint(&scoring))?.in_order();
    let accum = DkvAccum::new(pass, &sequences, schedule.splits_kv_heads)?;
    let captured = CapturedSums::new(pass)?;

    clear_unreached(memory, pass, &sequences);
    team.share(schedule.tasks, schedule.threads, &|queue| {
        let mut worker = Worker::new(simd, &scoring, &captured, schedule.panels_per_task)?;
        queue
            .filter_map(|number| schedule.task(number))
            .for_each(|task| worker.run(&scoring, views, &accum, &task, queue));
        Ok(())
    })?;
    captured.store(memory, pass);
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

/// Where dk and dv are accumulated in f32 across tasks.
struct DkvAccum {
    dk: View,
    dv: View,
    semaphores: Semaphores,
    _scratch: Option<[Scratch; 2]>,
}

impl DkvAccum {
    fn new(Backward { problem, views, .. }: &Backward, sequences: &[Sequence], shared: bool) -> Result<Self> {
        let Sizes { batch, keys, kv_heads, dim, value_dim, .. } = problem.sizes;
        let semaphores = Semaphores::new(sequences, kv_heads)?;
        if problem.dtype == DType::F32 || !shared {
            return Ok(Self { dk: views.dk, dv: views.dv, semaphores, _scratch: None });
        }
        let scratch = |width| {
            let by_head = View::contiguous("k", 0, DType::F32, &[batch, kv_heads, keys, width])?;
            Scratch::new(by_head.rearranged([0, 2, 1, 3].map(Some)))
        };
        let (dk, dv) = (scratch(dim)?, scratch(value_dim)?);
        Ok(Self { dk: dk.view, dv: dv.view, semaphores, _scratch: Some([dk, dv]) })
    }
}

/// One thread's tiles.
struct Worker<'a, S: Simd> {
    /// Each panel's inputs, and its dq before scaling.
    panels: Vec<(PanelInputs<S>, Tile<S>)>,
    k: Tile<S>,
    v: Tile<S>,
    dk: Tile<S>,
    dv: Tile<S>,
    scores: ScoreGradient<S>,
    scatter: Option<Scatter<'a, S>>,
    /// k and dS are each needed both K-major and MN-major.
    spare_k: Tile<S>,
    spare_gradient: Tile<S>,
}

impl<'a, S: Simd> Worker<'a, S> {
    fn footprint(scoring: &Scoring) -> Footprint {
        let sizes = &scoring.problem.sizes;
        let blocks = 3 * tile_bytes(KEY_BLOCK, sizes.dim) + 2 * tile_bytes(KEY_BLOCK, sizes.value_dim);
        Footprint {
            fixed: blocks + ScoreGradient::<S>::bytes(scoring) + tile_bytes(KEY_BLOCK, PANEL),
            per_panel: PanelInputs::<S>::bytes(sizes) + tile_bytes(PANEL, sizes.dim),
        }
    }

    fn new(simd: S, scoring: &Scoring, captured: &'a CapturedSums, panels: usize) -> Result<Self> {
        let sizes = &scoring.problem.sizes;
        let panel = |_| Ok((PanelInputs::new(simd, sizes)?, Tile::new(simd, PANEL, sizes.dim)?));
        let block = |columns| Tile::new(simd, KEY_BLOCK, columns);
        let (mut scores, scatter) = (ScoreGradient::new(simd, scoring)?, Scatter::new(simd, scoring, captured)?);
        scores.tiles.products = scatter.as_ref().map(|_| block(PANEL)).transpose()?;
        Ok(Self {
            panels: (0..panels).map(panel).collect::<Result<_>>()?,
            k: block(sizes.dim)?,
            v: block(sizes.value_dim)?,
            dk: block(sizes.dim)?,
            dv: block(sizes.value_dim)?,
            scores,
            scatter,
            spare_k: block(sizes.dim)?,
            spare_gradient: block(PANEL)?,
        })
    }

    fn run(&mut self, scoring: &Scoring, views: &BackwardViews, accum: &DkvAccum, task: &Task, queue: TaskQueue) {
        let (memory, problem) = (scoring.memory, scoring.problem);
        for step in task.steps() {
            let block = &step.block;
            let rows_of = |view| task.key_rows(memory, view, block);
            let is_seen = task.panels().any(|panel| scoring.keys_to_score(&panel, block).is_some());
            let permit = if block.is_empty() { None } else { accum.semaphores.acquire(task, block, queue) };
            if !queue.is_running() {
                return;
            }
            // A hidden block only releases its semaphore, unless this task must zero or store the accumulators.
            let permit = permit.filter(|permit| is_seen || permit.is_first || permit.is_last);
            if permit.as_ref().is_some_and(|permit| permit.is_first) {
                self.dk.reset(block.len(), problem.sizes.dim, 0.0);
                self.dv.reset(block.len(), problem.sizes.value_dim, 0.0);
            } else if permit.is_some() {
                rows_of(&accum.dk).load(&mut self.dk);
                rows_of(&accum.dv).load(&mut self.dv);
            }
            self.add_block(scoring, views, accum, task, &step, is_seen);
            let Some(permit) = permit else { continue };
            if permit.is_last {
                self.dk.scale_rows(|_| problem.scale as f32);
            }
            rows_of(if permit.is_last { &views.dk } else { &accum.dk }).store(&self.dk);
            rows_of(if permit.is_last { &views.dv } else { &accum.dv }).store(&self.dv);
        }
    }

    /// Adds what a block and each panel give to dq, dk and dv.
    fn add_block(
        &mut self,
        scoring: &Scoring,
        views: &BackwardViews,
        accum: &DkvAccum,
        task: &Task,
        step: &Step,
        is_seen: bool,
    ) {
        let Self { panels, k, v, dk, dv, scores, scatter, spare_k, spare_gradient } = self;
        let (memory, problem) = (scoring.memory, scoring.problem);
        let block = if is_seen { step.block.clone() } else { 0..0 };
        let [k_major, k_mn_major] = k.load_both_majors(task.key_rows(memory, &problem.k, &block), spare_k);
        v.load_k_major(task.key_rows(memory, &problem.v, &block));
        let traffic = Traffic {
            memory,
            panel_inputs: &[&views.out, &views.grad, &problem.q],
            block_inputs: &[&problem.k, &problem.v, &accum.dk, &accum.dv],
            panel_output: &views.dq,
        };
        for (number, (panel, (inputs, dq))) in task.panels().zip(panels).enumerate() {
            if step.is_first {
                inputs.load(scoring, views, &panel, scores);
                dq.reset(panel.queries.len(), problem.sizes.dim, 0.0);
            }
            task.prefetch(step, number, &traffic, &mut scores.tiles.ahead);
            if let Some(keys) = scoring.keys_to_score(&panel, &block) {
                scores.compute(scoring, &panel, inputs, &keys, [k_major, v]);
                if let Some((scatter, products)) = scatter.as_mut().zip(scores.tiles.products.as_ref()) {
                    scatter.add(&panel, &keys, products, &scores.gradient);
                }
                let ScoreGradient {
                    tiles: ScoreTiles { scores: probabilities, derivatives, ahead, .. }, gradient, ..
                } = scores;
                probabilities.pack_k_major();
                dv.multiply(probabilities.as_a(), &inputs.grad, Beta::One, ahead);
                if let Some(derivatives) = derivatives {
                    through_score_mod(gradient, derivatives);
                }
                let [ds_k_major, ds_mn_major] = gradient.pack_both_majors(spare_gradient);
                dk.multiply(ds_k_major.as_a(), &inputs.q, Beta::One, ahead);
                dq.multiply(ds_mn_major.transposed(), k_mn_major, Beta::One, ahead);
            }
            if step.is_last {
                let inverse_sums = inputs.inverse_sum.floats();
                dq.scale_rows(|row| if inverse_sums[row] == 0.0 { 0.0 } else { problem.scale as f32 });
                panel.rows(memory, &views.dq).store(dq);
            }
        }
    }
}
