//! The forward pass. A task holds its panels' outputs while the blocks of keys pass by.

use std::ops::Range;

use undivided_core::attention::{Forward, Sizes};
use undivided_core::{Result, View};

use super::ranges::{for_each_gap, shifted};
use super::schedule::{Schedule, list_sequences, threads_for};
use super::scores::{ScoreTiles, Scoring};
use super::softmax::Softmax;
use super::task::{Panel, Task, Traffic};
use crate::memory::Memory;
use crate::simd::Simd;
use crate::simd::gemm::Beta;
use crate::threads::{TaskQueue, Team};
use crate::tile::{Tile, tile_bytes};
use crate::tuning::{Footprint, KEY_BLOCK, PANEL};

pub fn forward<S: Simd>(simd: S, memory: Memory, team: &Team, pass: &Forward) -> Result<()> {
    let (problem, sizes) = (&pass.problem, &pass.problem.sizes);
    let sequences = list_sequences(memory, problem)?;
    let outputs = Outputs::new(memory, pass)?;
    let mut covered =
        sequences.iter().map(|sequence| (sequence.batch, shifted(&(0..sequence.queries), sequence.query_start)));
    for_each_gap([sizes.batch, sizes.queries], &mut covered, &mut |batch, tokens| {
        for head in 0..sizes.heads {
            memory.tokens(&outputs.out, batch, head, tokens.clone()).clear();
            outputs.save_rows(batch, head, tokens.clone(), 1.0, |_| (f32::NEG_INFINITY, 0.0));
        }
    });

    let scoring = Scoring::new(simd, memory, team, problem, false)?;
    let threads = threads_for(problem, &sequences, 2, team);
    let schedule = Schedule::new(problem, &sequences, threads, Worker::<S>::footprint(&scoring))?;
    team.share(schedule.tasks, schedule.threads, &|queue| {
        let mut worker = Worker::new(simd, &scoring, schedule.panels_per_task)?;
        queue.filter_map(|number| schedule.task(number)).for_each(|task| worker.run(&scoring, &outputs, &task, queue));
        Ok(())
    })
}

struct Outputs {
    memory: Memory,
    out: View,
    lse: Option<View>,
    statistics: Option<View>,
}

impl Outputs {
    fn new(memory: Memory, &Forward { ref problem, out, lse, statistics }: &Forward) -> Result<Self> {
        let lse = lse.map(|address| problem.lse_layout().map(|layout| layout.at(address).broadcastable::<3>()));
        let statistics =
            statistics.map(|address| problem.statistics_layout().map(|layout| layout.at(address).broadcastable::<4>()));
        Ok(Self { memory, out, lse: lse.transpose()?, statistics: statistics.transpose()? })
    }

    /// `softmax` gives the maximum and the sum of each of the tokens.
    fn save_rows(
        &self,
        batch: usize,
        head: usize,
        tokens: Range<usize>,
        unit: f64,
        softmax: impl Fn(usize) -> (f32, f32),
    ) {
        let rows_of = |view| self.memory.queries(view, batch, head, tokens.clone());
        if let Some(lse) = &self.lse {
            rows_of(lse).fill(|_, query| softmax(query).0 * unit as f32 + softmax(query).1.ln());
        }
        if let Some(statistics) = &self.statistics {
            rows_of(statistics).fill(|part, query| if part == 0 { softmax(query).0 } else { softmax(query).1.ln() });
        }
    }
}

/// What a task holds of one panel.
struct PanelState<S: Simd> {
    /// Transposed.
    q: Tile<S>,
    /// Not yet divided by the row sum.
    out: Tile<S>,
    softmax: Softmax<S>,
}

/// One thread's tiles.
struct Worker<S: Simd> {
    panels: Vec<PanelState<S>>,
    /// A panel on its way to being transposed.
    staged_q: Tile<S>,
    k: Tile<S>,
    v: Tile<S>,
    tiles: ScoreTiles<S>,
    dropout_factors: Tile<S>,
}

impl<S: Simd> Worker<S> {
    fn footprint(scoring: &Scoring) -> Footprint {
        let sizes = &scoring.problem.sizes;
        let rows = |rows| tile_bytes(rows, sizes.dim) + tile_bytes(rows, sizes.value_dim);
        let fixed = rows(KEY_BLOCK)
            + tile_bytes(PANEL, sizes.dim)
            + ScoreTiles::<S>::bytes(scoring.score_mod.program)
            + tile_bytes(KEY_BLOCK, PANEL);
        Footprint { fixed, per_panel: rows(PANEL) + tile_bytes(3, PANEL) }
    }

    fn new(simd: S, scoring: &Scoring, panels: usize) -> Result<Self> {
        let Sizes { dim, value_dim, .. } = scoring.problem.sizes;
        let panel = |_| {
            let (q, out) = (Tile::new(simd, dim, PANEL)?, Tile::new(simd, PANEL, value_dim)?);
            Ok(PanelState { q, out, softmax: Softmax::new(simd)? })
        };
        Ok(Self {
            panels: (0..panels).map(panel).collect::<Result<_>>()?,
            staged_q: Tile::new(simd, PANEL, dim)?,
            k: Tile::new(simd, KEY_BLOCK, dim)?,
            v: Tile::new(simd, KEY_BLOCK, value_dim)?,
            tiles: ScoreTiles::new(simd, scoring, false)?,
            dropout_factors: Tile::new(simd, KEY_BLOCK, PANEL)?,
        })
    }

    fn run(&mut self, scoring: &Scoring, outputs: &Outputs, task: &Task, queue: TaskQueue) {
        let Self { panels, staged_q, k, v, tiles, dropout_factors } = self;
        let Scoring { memory, problem, .. } = *scoring;
        let traffic = Traffic {
            memory,
            panel_inputs: &[&problem.q],
            block_inputs: &[&problem.k, &problem.v],
            panel_output: &outputs.out,
        };
        for step in task.steps().take_while(|_| queue.is_running()) {
            if task.panels().any(|panel| scoring.keys_to_score(&panel, &step.block).is_some()) {
                k.load_k_major(task.key_rows(memory, &problem.k, &step.block));
                v.load_mn_major(task.key_rows(memory, &problem.v, &step.block));
            }
            for (number, (panel, state)) in task.panels().zip(&mut *panels).enumerate() {
                if step.is_first {
                    state.start(scoring, &panel, staged_q);
                }
                task.prefetch(&step, number, &traffic, &mut tiles.ahead);
                if let Some(keys) = scoring.keys_to_score(&panel, &step.block) {
                    scoring.score(&panel, &keys, k, &state.q, tiles);
                    let probabilities = &mut tiles.scores;
                    state.softmax.step(probabilities, scoring.unit);
                    if let Some(dropout) = scoring.dropout {
                        // The gain comes last, so that a row's largest probability is still exactly 1 in bf16.
                        dropout.fill(&panel, &keys, 1.0, dropout_factors);
                        probabilities.scale_by(dropout_factors);
                    }
                    probabilities.pack_mn_major();
                    let rescale = Beta::PerRow(state.softmax.rescale.floats());
                    state.out.multiply(probabilities.transposed(), v, rescale, &mut tiles.ahead);
                }
                if step.is_last {
                    state.finish(scoring, &panel, outputs);
                }
            }
        }
    }
}

impl<S: Simd> PanelState<S> {
    fn start(&mut self, &Scoring { memory, problem, .. }: &Scoring, panel: &Panel, staged: &mut Tile<S>) {
        panel.rows(memory, &problem.q).load(staged);
        self.q.transpose_from(staged);
        self.q.pack_mn_major();
        self.out.reset(panel.queries.len(), problem.sizes.value_dim, 0.0);
        let sink = problem.sinks.as_ref().map_or(f32::NEG_INFINITY, |sinks| memory.get(sinks, &[panel.head]));
        self.softmax.start(panel.queries.len(), sink);
    }

    fn finish(&mut self, scoring: &Scoring, panel: &Panel, outputs: &Outputs) {
        let (maxima, sums) = (self.softmax.maximum.floats(), self.softmax.sum.floats());
        let gain = scoring.dropout.map_or(1.0, |dropout| dropout.gain);
        self.out.scale_rows(|row| if sums[row] == 0.0 { 0.0 } else { gain / sums[row] });
        panel.rows(scoring.memory, &outputs.out).store(&self.out);
        outputs
            .save_rows(panel.sequence.batch, panel.head, panel.tokens(), scoring.unit, |row| (maxima[row], sums[row]));
    }
}
