//! A mask function and a block mask: which tiles they hide, and what they hide in the others.

use std::ops::Range;

use undivided_core::allocation::list;
use undivided_core::attention::block_mask::{FULL, PARTIAL, UNLISTED};
use undivided_core::attention::mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_core::attention::score_mod::ScoreMod;
use undivided_core::attention::{BlockMask, Problem, Sequence, Sizes};
use undivided_core::{DType, Result, View};

use super::mask::Table;
use super::program::{Indices, KeyRows, TileProgram, nothing_loaded};
use super::ranges::chunks;
use super::task::Panel;
use crate::memory::{Memory, Scratch};
use crate::simd::{Simd, floats, floats_mut};
use crate::threads::Team;
use crate::tile::Tile;
use crate::tuning::{KEY_BLOCK, PANEL};

/// A byte for each block of a block mask.
struct Kinds {
    bytes: Vec<u8>,
    shape: [usize; 4],
    size: [usize; 2],
}

impl Kinds {
    fn new(memory: Memory, mask: &BlockMask, sizes: &Sizes) -> Result<Self> {
        let shape @ [_, heads, rows, columns] = mask.kinds_shape(sizes);
        let mut bytes = list(shape.into_iter().fold(1, usize::saturating_mul), |_| Ok(UNLISTED))?;
        for (number, kinds) in bytes.chunks_exact_mut(columns.max(1)).enumerate() {
            let (batch, head, row) = (number / rows / heads, number / rows % heads, number % rows);
            for (lists, kind) in mask.lists() {
                let count = memory.integer(&lists.counts, &[batch, head, row]).max(0) as usize;
                for at in 0..count.min(lists.indices.shape()[3]) {
                    let block = memory.integer(&lists.indices, &[batch, head, row, at]);
                    kinds.get_mut(block as usize).into_iter().for_each(|own| *own = kind);
                }
            }
        }
        Ok(Self { bytes, shape, size: mask.size })
    }

    fn row(&self, batch: usize, head: usize, query: usize) -> &[u8] {
        let [batches, heads, rows, columns] = self.shape;
        &self.bytes[((batch % batches * heads + head % heads) * rows + query / self.size[0]) * columns..][..columns]
    }
}

pub struct FunctionMask<'a> {
    memory: Memory,
    score_mod: ScoreMod<'a>,
    shape: [usize; 4],
    kinds: Option<Kinds>,
}

/// A thread's room for a [`FunctionMask`].
pub struct MaskTile<S: Simd> {
    program: Option<TileProgram<S>>,
    /// 1 where a score is seen, and 0 elsewhere.
    pub seen: Tile<S>,
}

impl<'a> FunctionMask<'a> {
    pub fn new(memory: Memory, problem: &'a Problem) -> Result<Option<Self>> {
        let Some(shape) = problem.function_mask_shape() else { return Ok(None) };
        let kinds = problem.block_mask.map(|mask| Kinds::new(memory, &mask, &problem.sizes)).transpose()?;
        Ok(Some(Self { memory, score_mod: problem.score_mod(), shape, kinds }))
    }

    pub fn tile<S: Simd>(&self, simd: S) -> Result<MaskTile<S>> {
        let program = self.score_mod.mask.map(|program| TileProgram::new(simd, self.memory, &self.score_mod, program));
        Ok(MaskTile { program, seen: Tile::new(simd, KEY_BLOCK.max(PANEL), KEY_BLOCK.max(PANEL))? })
    }

    /// The union of the kinds of the blocks that these scores lie in.
    pub fn listed(&self, batch: usize, head: usize, queries: &Range<usize>, keys: &Range<usize>) -> u8 {
        let Some(kinds @ Kinds { size, .. }) = &self.kinds else { return PARTIAL };
        let rows =
            (queries.start / size[0]..queries.end.div_ceil(size[0])).map(|row| kinds.row(batch, head, row * size[0]));
        rows.flat_map(|row| &row[keys.start / size[1]..keys.end.div_ceil(size[1])]).fold(0, |all, kind| all | kind)
    }

    /// Fills `tile.seen`.
    pub fn evaluate<S: Simd>(&self, indices: &Indices<S::Vector>, MaskTile { program, seen }: &mut MaskTile<S>) {
        let [rows, columns] = indices.size;
        match program {
            Some(program) => program.run(indices, seen, None, &nothing_loaded),
            None => seen.reset(rows, columns, 1.0),
        }
        let Some(kinds) = &self.kinds else { return };
        let block_of = |row, column| {
            let [head, query, key] = [indices.heads, indices.queries, indices.keys].map(|it| it.index(row, column));
            [head % kinds.shape[1], query / kinds.size[0], key / kinds.size[1]]
        };
        let kind_of =
            |[head, row, column]: [usize; 3]| kinds.row(indices.sequence.batch, head, row * kinds.size[0])[column];
        for (row, seen) in seen.rows_mut().enumerate() {
            // Most rows lie in one block.
            let run = if block_of(row, 0) == block_of(row, columns - 1) { columns } else { 1 };
            for (column, seen) in (0..).step_by(run).zip(floats_mut(seen)[..columns].chunks_mut(run)) {
                match kind_of(block_of(row, column)) {
                    PARTIAL => {}
                    kind => seen.fill((kind == FULL).into()),
                }
            }
        }
    }

    /// The table of its blocks. A mask that all heads share is evaluated once for them.
    pub fn table<S: Simd>(&self, simd: S, team: &Team) -> Result<Table> {
        let ([batches, heads, queries, keys], bands) = (self.shape, self.shape[2].div_ceil(BLOCK));
        let table =
            Scratch::new(View::contiguous("mask", 0, DType::U8, &[batches, heads, bands, keys.div_ceil(BLOCK)])?)?;
        // Evaluating a mask takes about as long as 16 multiply-adds.
        let threads = team.threads_for((table.view.elements() as u64).saturating_mul(16 * (BLOCK * BLOCK) as u64));
        team.share(batches * heads * bands, threads, &|queue| {
            let mut tile = self.tile(simd)?;
            for task in queue {
                let (batch, head, band) = (task / bands / heads, task / bands % heads, task % bands);
                let sequence =
                    &Sequence { index: batch, batch, query_start: 0, queries, key_start: 0, keys, diagonal: 0 };
                let panel = Panel { sequence, head, queries: band * BLOCK..queries.min((band + 1) * BLOCK) };
                for (block, keys) in chunks(0..keys, BLOCK).enumerate() {
                    let entry = self.classify(&panel, &keys, &mut tile);
                    self.memory.set(&table.view, &[batch, head, band, block], entry.into());
                }
            }
            Ok(())
        })?;
        Ok(Table::own(table))
    }

    fn classify<S: Simd>(&self, panel: &Panel, keys: &Range<usize>, tile: &mut MaskTile<S>) -> u8 {
        let listed = self.listed(panel.sequence.batch, panel.head, &panel.queries, keys);
        if listed != PARTIAL {
            return listed;
        }
        self.evaluate(&KeyRows::new(keys).against(panel), tile);
        let in_row = |row| floats(row)[..panel.queries.len()].iter().filter(|&&seen| seen > 0.0).count();
        let count: usize = tile.seen.rows().map(in_row).sum();
        (u8::from(count > 0) * SOME_SEEN) | (u8::from(count < keys.len() * panel.queries.len()) * SOME_HIDDEN)
    }
}
