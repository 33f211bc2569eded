//! One block of keys against one panel, and the panel's online softmax.

use std::ops::Range;

use undivided_core::attention::Sizes;
use undivided_core::attention::score_mod::HEAD_TENSORS;
use undivided_core::{DType, F8E4M3, Result, bf16, f16};
use undivided_expr::Leaf;

use super::streaming::{self, Slots};
use super::{Panel, Pass};
use crate::attention::function_mask::MaskTile;
use crate::attention::program::{Indices, TileProgram};
use crate::attention::scores::hide_masked;
use crate::memory::Matrix;
use crate::simd::convert::Stored;
use crate::simd::expr::Source;
use crate::simd::gemm::Beta;
use crate::simd::math::Exp;
use crate::simd::prefetch::Prefetcher;
use crate::simd::{Simd, Vector, floats, lane_numbers, over_lanes, vectorized};
use crate::tile::Tile;
use crate::tuning::{KEY_BLOCK, PANEL};

/// What a task holds of one panel.
pub struct PanelState<S: Simd> {
    q: Tile<S>,
    /// Not yet divided by the row sums.
    out: Tile<S>,
    rows: Vec<Row>,
    /// Each row's query and head, and the bits of that head's element of each per-head tensor.
    queries: [u32; PANEL],
    heads: [u32; PANEL],
    per_head: [[u32; PANEL]; HEAD_TENSORS],
    /// Of an FP8 cache's keys and values.
    scales: [Option<f32>; 2],
}

#[derive(Clone, Copy)]
struct Row {
    /// The greatest score so far, leaving out NaN.
    maximum: f32,
    /// The row sum so far, relative to the maximum.
    sum: f32,
}

impl<S: Simd> PanelState<S> {
    pub fn start(simd: S, pass: &Pass, panel: &Panel, takes_sinks: bool) -> Result<Self> {
        let (memory, problem, count) = (pass.memory, &pass.problem.attention, panel.rows.len());
        let Sizes { dim, value_dim, .. } = problem.sizes;
        let (mut q, mut out) = (Tile::new(simd, count, dim)?, Tile::new(simd, count, value_dim)?);
        q.gather([count, dim], panel.rows_of(memory, &pass.q));
        q.pack_k_major();
        out.reset(count, value_dim, 0.0);
        let (mut queries, mut heads, mut per_head) = ([0; PANEL], [0; PANEL], [[0; PANEL]; HEAD_TENSORS]);
        let row = |(row, [query, head]): (usize, [usize; 2])| {
            (queries[row], heads[row]) = (query as u32, head as u32);
            for (bits, view) in per_head.iter_mut().zip(pass.score_mod.per_head) {
                bits[row] = view.map_or(0, |view| memory.get(view, &[panel.located.sequence.index, head]).to_bits());
            }
            let sink = problem.sinks.filter(|_| takes_sinks).map_or(f32::NEG_INFINITY, |it| memory.get(&it, &[head]));
            let (maximum, sum) = crate::attention::softmax::after_sink(sink);
            Row { maximum, sum }
        };
        let rows = panel.places().enumerate().map(row).collect();
        let place = [panel.located.sequence.index, panel.kv_head];
        let scales = pass.problem.cache.scales.both().map(|view| Some(memory.get(&view?, &place)));
        Ok(Self { q, out, rows, queries, heads, per_head, scales })
    }

    /// Combines another split's result for the same rows.
    pub fn join(&mut self, other: &Self) {
        let join = |(own, other): (&mut Row, &Row)| {
            let maximum = own.maximum.max(other.maximum);
            let factors = [own.maximum, other.maximum].map(|old| (old - maximum.max(f32::MIN)).exp());
            (own.maximum, own.sum) = (maximum, own.sum * factors[0] + other.sum * factors[1]);
            factors
        };
        let factors: Vec<[f32; 2]> = self.rows.iter_mut().zip(&other.rows).map(join).collect();
        self.out.blend(&other.out, |row| factors[row]);
    }

    pub fn finish(&mut self, pass: &Pass, panel: &Panel) {
        let (memory, sequence, rows) = (pass.memory, &panel.located.sequence, &self.rows);
        let v_scale = self.scales[1].unwrap_or(1.0);
        self.out.scale_rows(|row| if rows[row].sum == 0.0 { 0.0 } else { rows[row].sum.recip() * v_scale });
        panel.rows_of(memory, &pass.out).enumerate().for_each(|(row, target)| target.store_from(&self.out, row));
        let Some(lse) = &pass.lse else { return };
        for ([query, head], row) in panel.places().zip(rows) {
            memory.set(lse, &[sequence.batch, head, sequence.query_start + query], row.maximum + row.sum.ln());
        }
    }
}

/// A block of keys, and the panel that attends to it.
#[derive(Clone, Copy)]
pub struct Block<'a> {
    pub panel: &'a Panel<'a>,
    pub keys: &'a Range<usize>,
}

/// One thread's tiles.
pub struct Worker<S: Simd> {
    /// Keys on their way to being transposed.
    staged: Tile<S>,
    k: Tile<S>,
    v: Tile<S>,
    scores: Tile<S>,
    program: TileProgram<S>,
    mask: Option<MaskTile<S>>,
    ahead: Prefetcher,
    /// Where the keys, the values and the next keys lie.
    runs: [Vec<Matrix>; 3],
}

impl<S: Simd> Worker<S> {
    pub fn new(simd: S, pass: &Pass) -> Result<Self> {
        let Sizes { dim, value_dim, .. } = pass.problem.attention.sizes;
        Ok(Self {
            staged: Tile::new(simd, KEY_BLOCK, dim)?,
            k: Tile::new(simd, dim, KEY_BLOCK)?,
            v: Tile::new(simd, KEY_BLOCK, value_dim)?,
            scores: Tile::new(simd, PANEL, KEY_BLOCK)?,
            program: TileProgram::new(simd, pass.memory, &pass.score_mod, pass.score_mod.program),
            mask: pass.mask.as_ref().map(|mask| mask.tile(simd)).transpose()?,
            ahead: Prefetcher::default(),
            runs: Default::default(),
        })
    }

    pub fn simd(&self) -> S {
        self.k.simd
    }

    /// Takes `current` into `state`, and prefetches the `next` block.
    pub fn attend(&mut self, pass: &Pass, current: Block, next: Block, state: &mut PanelState<S>) {
        let (memory, problem, Block { panel, keys }) = (pass.memory, &pass.problem.attention, current);
        if panel.rows.len() <= streaming::max_rows::<S>(problem) {
            return match problem.k.dtype {
                DType::F8E4M3 => self.stream::<F8E4M3>(pass, current, next, state),
                dtype if S::PAIRS || dtype == DType::Bf16 => self.stream::<bf16>(pass, current, next, state),
                DType::F16 => self.stream::<f16>(pass, current, next, state),
                _ => self.stream::<f32>(pass, current, next, state),
            };
        }
        let Sizes { dim, value_dim, .. } = problem.sizes;
        self.ahead.clear();
        for cache in [&problem.k, &problem.v] {
            next.panel.keys_of(memory, cache, next.keys).for_each(|rows| rows.prefetch(&mut self.ahead));
        }
        self.staged.gather([keys.len(), dim], panel.keys_of(memory, &problem.k, keys));
        self.staged.pack_k_major();
        self.k.transpose_from(&self.staged);
        self.scores.multiply(state.q.as_a(), &self.k, Beta::Zero, &mut self.ahead);
        let rescales = self.softmax_step(pass, current, state);
        self.scores.pack_k_major();
        self.v.gather([keys.len(), value_dim], panel.keys_of(memory, &problem.v, keys));
        self.v.pack_mn_major();
        state.out.multiply(self.scores.as_a(), &self.v, Beta::PerRow(&rescales), &mut self.ahead);
    }

    fn stream<T: Stored>(&mut self, pass: &Pass, current: Block, next: Block, state: &mut PanelState<S>) {
        let (problem, mut runs) = (&pass.problem.attention, std::mem::take(&mut self.runs));
        for (runs, (cache, Block { panel, keys })) in
            runs.iter_mut().zip([(&problem.k, current), (&problem.v, current), (&problem.k, next)])
        {
            runs.clear();
            runs.extend(panel.keys_of(pass.memory, cache, keys));
        }
        let mut slots = [Slots::<T>::NONE; 3];
        slots.iter_mut().zip(&runs).for_each(|(slots, runs)| slots.fill(runs));
        let [k, v, next_k] = &slots;
        k.score(&state.q, &mut self.scores, v);
        let rescales = self.softmax_step(pass, current, state);
        v.accumulate(&self.scores, &rescales, &mut state.out, next_k);
        self.runs = runs;
    }

    /// Turns q·k into P, and gives each row's rescale factor.
    fn softmax_step(&mut self, pass: &Pass, Block { panel, keys }: Block, state: &mut PanelState<S>) -> [f32; PANEL] {
        let (sequence, simd) = (&panel.located.sequence, self.simd());
        let indices = Indices {
            sequence,
            heads: Source::PerRow(&state.heads),
            queries: Source::PerRow(&state.queries),
            keys: Source::Counting(keys.start as i32),
            size: [panel.rows.len(), keys.len()],
        };
        if let Some(k_scale) = state.scales[0] {
            self.scores.scale_rows(|_| k_scale);
        }
        if pass.score_mod.only_scales {
            // With one row, a block is so small that dispatching the program would cost 4%.
            let (scores, scale) = (self.scores.vectors_mut(), pass.problem.attention.scale as f32);
            vectorized!(simd, {
                for score in scores {
                    *score = *score * simd.splat(scale);
                }
            });
        } else {
            self.program.run(&indices, &mut self.scores, None, &|leaf| match leaf {
                Leaf::PerHead(tensor) => Source::PerRow(&state.per_head[tensor]),
                _ => unreachable!("attention over a cache takes no per-score tensor"),
            });
        }
        if let Some((mask, tile)) = pass.mask.as_ref().zip(self.mask.as_mut()) {
            mask.evaluate(&indices, tile);
            hide_masked(&mut self.scores, &tile.seen);
        }
        let mut rescales = [0.0; PANEL];
        let rows = self.scores.rows_mut().zip(&mut state.rows).zip(&state.queries).zip(&mut rescales);
        vectorized!(simd, {
            for (((scores, row), &query), rescale) in rows {
                let seen = sequence.keys_seen_by(query as usize, pass.problem.attention.window);
                let lanes = [seen.start, seen.end].map(|edge| edge.clamp(keys.start, keys.end) - keys.start);
                if lanes != [0, scores.len() * S::LANES] {
                    hide_outside(simd, scores, lanes);
                }
                *rescale = online_softmax(simd, scores, row);
            }
        });
        rescales
    }
}

#[inline(always)]
fn hide_outside<S: Simd>(simd: S, scores: &mut [S::Vector], [start, end]: [usize; 2]) {
    let (hidden, start, end) = (simd.splat(f32::NEG_INFINITY), simd.splat(start as f32), simd.splat(end as f32));
    for (at, score) in scores.iter_mut().enumerate() {
        let lanes = lane_numbers(simd) + simd.splat((at * S::LANES) as f32);
        *score = lanes.if_below(start, hidden, lanes.if_below(end, *score, hidden));
    }
}

/// Turns a row's scores into probabilities relative to its new maximum, and gives its rescale factor.
#[inline(always)]
fn online_softmax<S: Simd>(simd: S, scores: &mut [S::Vector], row: &mut Row) -> f32 {
    let (exp, before) = (Exp::new(simd, 1.0), simd.splat(row.maximum));
    let (mut maximum, mut sum) = (before, simd.splat(0.0));
    for score in &*scores {
        maximum = score.max(maximum);
    }
    let maximum = over_lanes::<S, true>(maximum);
    // While a row has seen nothing, −∞ − −∞ would be NaN.
    let base = maximum.max(simd.splat(f32::MIN));
    for score in scores {
        *score = exp.of(*score - base);
        sum = sum + *score;
    }
    let rescale = floats(&[exp.of(before - base)])[0];
    (row.maximum, row.sum) = (floats(&[maximum])[0], row.sum * rescale + floats(&[over_lanes::<S, false>(sum)])[0]);
    rescale
}
