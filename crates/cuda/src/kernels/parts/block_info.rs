//! A work tile, and the range of blocks of columns that it must visit.

use undivided_core::attention::mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_ptx::{I32, Pred, for_range, repeat_while, warp, when};

use super::geometry::{Sequence, Side};
use super::{Features, ProblemParameters};

/// How a kernel cuts the scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    pub side: Side,
    /// In a tile.
    pub rows: usize,
    /// In a block. Both are multiples of 16.
    pub columns: usize,
}

/// A tile of rows against blocks `min_block..max_block` of columns, for `heads` query heads from `head`.
#[derive(Clone, Copy)]
pub struct WorkTile {
    pub sequence: Sequence,
    pub head: I32,
    pub heads: I32,
    pub kv_head: I32,
    /// The tile's first row.
    pub row: I32,
    pub min_block: I32,
    pub max_block: I32,
    /// The blocks that it visits, over all heads.
    pub steps: I32,
    /// Which split of its tile this is, where several are summed.
    pub part: I32,
    /// Stream-K: if another thread block began this tile, 1 + the number of that block's run. Otherwise 0.
    pub resumes: I32,
    /// The tiles that this thread block has resumed before.
    pub resumed: I32,
    /// Like `resumes`, if another thread block will finish this tile.
    pub hands_over: I32,
}

/// One iteration of the mainloop.
#[derive(Clone, Copy)]
pub struct Step {
    pub head: I32,
    /// Its first column.
    pub column: I32,
    pub partly_masked: Pred,
}

/// Finds the blocks of a work tile that are not wholly masked. A whole warp runs each method.
#[derive(Clone, Copy)]
pub struct BlockInfo<'a> {
    pub problem: &'a ProblemParameters,
    pub features: Features,
    pub tiling: Tiling,
}

impl BlockInfo<'_> {
    /// The blocks that the window lets the tile at `row` see.
    pub fn blocks_in_band(&self, sequence: &Sequence, row: I32) -> [I32; 2] {
        let Tiling { side, rows, columns } = self.tiling;
        let band = self.problem.geometry.band(self.features.bounds, side, sequence);
        let end = band.end((row + rows).min(sequence.span(side).length) - 1).max(0);
        let max_block = end.div_ceil(columns);
        [band.start(row).map_or(0.into(), |start| start.lt(end).select(start.max(0) / columns, max_block)), max_block]
    }

    pub fn count(&self, work: &WorkTile) -> I32 {
        if self.features.mask.is_none() {
            return (work.max_block - work.min_block) * work.heads;
        }
        let count = I32::variable(0);
        self.each_head(work, |head| {
            // The consumers may be waiting for this tile, so two batches of loads are in flight.
            for_range(work.min_block, work.max_block, 2 * warp::LANES, |first| {
                let blocks = [0, warp::LANES].map(|offset| first + warp::lane() + offset);
                for (block, kinds) in blocks.map(|block| (block, self.look_up(work, head, block))) {
                    let seen = warp::ballot(block.lt(work.max_block) & (kinds & i32::from(SOME_SEEN)).ne(0));
                    count.set(count + seen.count_ones());
                }
            });
        });
        count
    }

    /// Visits blocks from the last to the first: those on a causal edge come first, and the maximum settles early.
    pub fn each_step(&self, work: &WorkTile, visit: impl FnOnce(Step)) {
        // With the heads outside, a causal tile would catch up with the longer one before it at each head.
        if self.features.orders_dq {
            return each_block(work, |block| {
                let column = block * self.tiling.columns;
                self.each_head(work, |head| visit(Step { head, column, partly_masked: false.into() }));
            });
        }
        self.each_head(work, |head| {
            let step = |block: I32, partly_masked| Step { head, column: block * self.tiling.columns, partly_masked };
            if self.features.mask.is_none() {
                return each_block(work, |block| visit(step(block, false.into())));
            }
            self.each_batch(work, head, |first, seen, hidden| {
                let left = I32::variable(seen);
                repeat_while(
                    || left.ne(0),
                    || {
                        let (block, partly_masked) = take_last(first, left, hidden);
                        visit(step(block, partly_masked));
                    },
                );
            });
        });
    }

    fn each_head(&self, work: &WorkTile, body: impl FnOnce(I32)) {
        match self.tiling.side {
            Side::Queries => body(work.head),
            Side::Keys => for_range(work.head, work.head + work.heads, 1, body),
        }
    }

    /// Looks up 32 blocks at a time. `body` gets the first, and a bit for each with seen and with hidden scores.
    fn each_batch(&self, work: &WorkTile, head: I32, body: impl FnOnce(I32, I32, I32)) {
        let first = I32::variable(work.max_block);
        repeat_while(
            || first.gt(work.min_block),
            || {
                first.set(first - warp::LANES);
                let [seen, hidden] = self.look_up_batch(work, head, first);
                body(first, seen, hidden);
            },
        );
    }

    fn look_up_batch(&self, work: &WorkTile, head: I32, first: I32) -> [I32; 2] {
        let block = first + warp::lane();
        let kinds = self.look_up(work, head, block);
        [SOME_SEEN, SOME_HIDDEN].map(|kind| warp::ballot(block.ge(work.min_block) & (kinds & i32::from(kind)).ne(0)))
    }

    /// Joins the entries of the mask's table that the tile's block touches. A block beyond the sequence is seen.
    fn look_up(&self, work: &WorkTile, head: I32, block: I32) -> I32 {
        let Tiling { side, rows, columns } = self.tiling;
        let entries = |of: Side, first: I32, count: usize| {
            let span = work.sequence.span(of);
            let is_aligned =
                !self.features.batching.is_ragged(of) && (count.is_multiple_of(BLOCK) || BLOCK.is_multiple_of(count));
            let offsets = (0..count).step_by(BLOCK).chain((!is_aligned).then_some(count - 1));
            offsets.map(|offset| (span.start + (first + offset).min(span.length - 1)) / BLOCK).collect::<Vec<_>>()
        };
        let column = block * columns;
        let exists = column.below(work.sequence.span(side.other()).length);
        let (table, column_entries) = (&self.problem.mask_blocks, entries(side.other(), column, columns));
        let mut kinds = exists.select(0, i32::from(SOME_SEEN));
        for row in entries(side, work.row, rows) {
            for &column in &column_entries {
                let [query, key] = side.orient([row, column]);
                let place = table.address.strided(&[work.sequence.batch, head, query, key], &table.strides);
                kinds = kinds | place.load_bits_if(exists, 1);
            }
        }
        kinds
    }
}

/// From the last to the first.
fn each_block(work: &WorkTile, body: impl FnOnce(I32)) {
    let block = I32::variable(work.max_block);
    repeat_while(
        || block.gt(work.min_block),
        || {
            block.set(block - 1);
            body(block);
        },
    );
}

/// The steps of [`BlockInfo::each_step`], one at each request: for a warp that loads a step while it works on another.
pub struct Cursor<'a> {
    block_info: BlockInfo<'a>,
    work: &'a WorkTile,
    head: I32,
    /// The first of the blocks that were looked at last. With a mask, a bit for each of those that are left, and for
    /// each with hidden scores.
    first: I32,
    left: I32,
    hidden: I32,
    pub has_step: Pred,
    /// With a mask, of the step that it is at.
    block: I32,
    partly_masked: Pred,
}

impl<'a> Cursor<'a> {
    /// At the work tile's first step.
    pub fn new(block_info: BlockInfo<'a>, work: &'a WorkTile) -> Self {
        let head = if block_info.tiling.side == Side::Keys { I32::variable(work.head) } else { work.head };
        let [first, left, hidden, block] = [work.max_block, 0.into(), 0.into(), 0.into()].map(I32::variable);
        let [has_step, partly_masked] = [false; 2].map(Pred::variable);
        let cursor = Self { block_info, work, head, first, left, hidden, has_step, block, partly_masked };
        cursor.advance();
        cursor
    }

    pub fn step(&self) -> Step {
        let partly_masked = self.partly_masked.now() & self.block_info.features.mask.is_some();
        let block = if self.block_info.features.mask.is_some() { self.block } else { self.first };
        Step { head: self.head.now(), column: block * self.block_info.tiling.columns, partly_masked }
    }

    pub fn advance(&self) {
        let Self { block_info, work, head, first, left, hidden, .. } = *self;
        let has_blocks = || {
            if block_info.tiling.side == Side::Queries {
                return first.gt(work.min_block);
            }
            let is_spent = first.le(work.min_block);
            head.set(is_spent.select(head + 1, head));
            first.set(is_spent.select(work.max_block, first));
            first.gt(work.min_block) & head.lt(work.head + work.heads)
        };
        if block_info.features.mask.is_none() {
            self.has_step.set(has_blocks());
            return first.set(first - 1);
        }
        let looks = || {
            let looks = Pred::variable(false);
            when(left.eq(0), || looks.set(has_blocks()));
            looks
        };
        repeat_while(looks, || {
            first.set(first - warp::LANES);
            let found = block_info.look_up_batch(work, head, first);
            left.set(found[0]);
            hidden.set(found[1]);
        });
        self.has_step.set(left.ne(0));
        when(self.has_step, || {
            let (block, partly_masked) = take_last(first, left, hidden);
            self.block.set(block);
            self.partly_masked.set(partly_masked);
        });
    }
}

/// Takes the last block of a batch out of `left`, and says whether it is partly masked.
fn take_last(first: I32, left: I32, hidden: I32) -> (I32, Pred) {
    let index = left.highest_bit();
    left.set(left ^ (I32::from(1) << index));
    (first + index, ((hidden >> index) & 1).ne(0))
}
