//! A tile of scores with every change and mask applied. Both passes get the same bits from here, which lets the
//! backward pass subtract a saved maximum exactly, however large it is.

use std::ops::{Range, RangeInclusive};

use undivided_core::allocation::list;
use undivided_core::attention::Problem;
use undivided_core::attention::mask_blocks::{SOME_HIDDEN, SOME_SEEN};
use undivided_core::attention::score_mod::{SCORE_TENSORS, ScoreMod};
use undivided_core::{Result, View};
use undivided_expr::{Leaf, Program};

use super::dropout::Dropout;
use super::function_mask::{FunctionMask, MaskTile};
use super::mask::{PreparedMask, Table, hide_by_bits};
use super::program::{KeyRows, TileProgram};
use super::ranges::shifted;
use super::task::Panel;
use crate::memory::Memory;
use crate::simd::expr::{Evaluator, Source};
use crate::simd::gemm::Beta;
use crate::simd::prefetch::Prefetcher;
use crate::simd::{Simd, Vector, lane_numbers, vectorized};
use crate::threads::Team;
use crate::tile::{Tile, tile_bytes};
use crate::tuning::{KEY_BLOCK, PANEL};

/// Scales that the exponential can take over without leaving f32's range.
const FOLDABLE_SCALES: RangeInclusive<f64> = 1e-9..=1e9;

/// A thread's tiles of keys by queries.
pub struct ScoreTiles<S: Simd> {
    pub scores: Tile<S>,
    /// Of each score with respect to `scale·q·k`, where the backward pass needs them.
    pub derivatives: Option<Tile<S>>,
    pub ahead: Prefetcher,
    /// Part of a per-score tensor or a mask as it lies in memory, and then transposed.
    staged: Tile<S>,
    terms: Vec<Tile<S>>,
    program: TileProgram<S>,
    mask: Option<MaskTile<S>>,
    /// If it is set, it gets a copy of q·k.
    pub products: Option<Tile<S>>,
}

impl<S: Simd> ScoreTiles<S> {
    pub fn new(simd: S, scoring: &Scoring, needs_derivatives: bool) -> Result<Self> {
        let (tile, program) = (|| Tile::new(simd, KEY_BLOCK, PANEL), scoring.score_mod.program);
        Ok(Self {
            scores: tile()?,
            derivatives: program.derivative.filter(|_| needs_derivatives).map(|_| tile()).transpose()?,
            staged: Tile::new(simd, PANEL, KEY_BLOCK)?,
            terms: list(SCORE_TENSORS, |_| tile())?,
            program: TileProgram::new(simd, scoring.memory, &scoring.score_mod, program),
            mask: scoring.function_mask.as_ref().map(|mask| mask.tile(simd)).transpose()?,
            products: None,
            ahead: Prefetcher::default(),
        })
    }

    pub fn bytes(program: Program) -> usize {
        (3 + SCORE_TENSORS) * tile_bytes(KEY_BLOCK, PANEL) + Evaluator::<S>::bytes(program)
    }
}

pub struct Scoring<'a> {
    pub memory: Memory,
    pub problem: &'a Problem,
    pub dropout: Option<Dropout>,
    pub score_mod: ScoreMod<'a>,
    /// The true score is this times a tile's. It is the scale if nothing needs true scores, and otherwise 1.
    pub unit: f64,
    mask: Option<PreparedMask>,
    function_mask: Option<FunctionMask<'a>>,
    /// Of either mask.
    table: Option<Table>,
}

impl<'a> Scoring<'a> {
    /// `true_scores` asks for a unit of 1.
    pub fn new<S: Simd>(simd: S, memory: Memory, team: &Team, problem: &'a Problem, true_scores: bool) -> Result<Self> {
        let (score_mod, scale) = (problem.score_mod(), &problem.scale);
        let plain = score_mod.only_scales && problem.sinks.is_none();
        let (mask, table) =
            problem.mask.as_ref().map(|mask| PreparedMask::new(memory, team, mask)).transpose()?.unzip();
        let function_mask = FunctionMask::new(memory, problem)?;
        Ok(Self {
            memory,
            problem,
            score_mod,
            dropout: problem.dropout.as_ref().map(|dropout| Dropout::new(memory, dropout)),
            unit: if plain && !true_scores && FOLDABLE_SCALES.contains(scale) { *scale } else { 1.0 },
            mask,
            table: function_mask.as_ref().map(|mask| mask.table(simd, team)).transpose()?.or(table),
            function_mask,
        })
    }

    /// `block` without its last keys that the panel cannot see, or `None` if it sees none.
    pub fn keys_to_score(&self, panel: &Panel, block: &Range<usize>) -> Option<Range<usize>> {
        let reach = panel.sequence.keys_in_reach(&panel.queries, self.problem.window);
        let keys = block.start..block.end.min(reach.end);
        let seen = reach.start.max(keys.start) < keys.end
            && self.table.as_ref().is_none_or(|table| table.entry(self.memory, panel, &keys) & SOME_SEEN != 0);
        seen.then_some(keys)
    }

    /// Fills `tiles.scores`. `k` starts with the rows of `keys`, and `q` is the panel transposed.
    pub fn score<S: Simd>(
        &self,
        panel: &Panel,
        keys: &Range<usize>,
        k: &Tile<S>,
        q: &Tile<S>,
        tiles: &mut ScoreTiles<S>,
    ) {
        let (problem, sequence) = (self.problem, panel.sequence);
        let ScoreTiles { scores, derivatives, ahead, staged, terms, program, mask, products } = tiles;
        let rows = KeyRows::new(keys);
        let indices = rows.against(panel);
        let mut load = |view: &View, terms: &mut Tile<S>| {
            let key_tokens = shifted(keys, sequence.key_start);
            self.memory.pairs(view, sequence.batch, panel.head, panel.tokens(), key_tokens).load(staged);
            terms.transpose_from(staged);
        };
        scores.multiply(k.as_a().first_rows(keys.len()), q, Beta::Zero, ahead);
        if let Some(products) = products {
            products.copy_from(scores);
        }
        if self.unit != problem.scale || !self.score_mod.only_scales {
            for (view, terms) in self.score_mod.per_score.iter().zip(&mut *terms) {
                view.inspect(|view| load(view, terms));
            }
            let terms = &*terms;
            program.run(&indices, scores, derivatives.as_mut(), &|leaf| match leaf {
                Leaf::PerHead(tensor) => {
                    let view = self.score_mod.per_head[tensor].expect("it is captured");
                    Source::Uniform(self.memory.get(view, &[sequence.index, panel.head]).to_bits())
                }
                Leaf::PerScore(tensor) => Source::Tile(terms[tensor].vectors()),
                _ => unreachable!("{leaf:?} is no tensor"),
            });
        }
        let terms = &mut terms[0];
        let is_partial = self.table.as_ref().is_some_and(|it| it.entry(self.memory, panel, keys) & SOME_HIDDEN != 0);
        if let Some((function, tile)) = self.function_mask.as_ref().zip(mask.as_mut()).filter(|_| is_partial) {
            function.evaluate(&indices, tile);
            hide_masked(scores, &tile.seen);
        }
        if let Some(mask) = self.mask.as_ref().filter(|_| is_partial) {
            if let Some(bits) = &mask.bits {
                hide_by_bits(self.memory, bits, (panel, keys), scores, terms);
            } else {
                load(&mask.values, terms);
                hide_masked(scores, terms);
            }
        }
        let seen_by = |query| sequence.keys_seen_by(query, problem.window);
        if seen_by(panel.queries.start).end < keys.end || seen_by(panel.queries.end - 1).start > keys.start {
            hide_outside(scores, panel.queries.start, |row| sequence.queries_seeing(keys.start + row, problem.window));
        }
    }
}

pub fn hide_masked<S: Simd>(scores: &mut Tile<S>, mask: &Tile<S>) {
    let simd = scores.simd;
    vectorized!(simd, {
        for (score, &byte) in scores.vectors_mut().iter_mut().zip(mask.vectors()) {
            *score = simd.splat(0.0).if_below(byte, *score, simd.splat(f32::NEG_INFINITY));
        }
    });
}

/// Hides each row from all but the queries that `seeing` gives for it.
fn hide_outside<S: Simd>(scores: &mut Tile<S>, first_query: usize, seeing: impl Fn(usize) -> Range<usize>) {
    let simd = scores.simd;
    vectorized!(simd, {
        let hidden = simd.splat(f32::NEG_INFINITY);
        for (key, row) in scores.rows_mut().enumerate() {
            let queries = seeing(key);
            let start = simd.splat((queries.start as i64 - first_query as i64) as f32);
            let end = simd.splat((queries.end as i64 - first_query as i64) as f32);
            let mut lanes = lane_numbers(simd);
            for score in row {
                *score = lanes.if_below(start, hidden, lanes.if_below(end, *score, hidden));
                lanes = lanes + simd.splat(S::LANES as f32);
            }
        }
    });
}
