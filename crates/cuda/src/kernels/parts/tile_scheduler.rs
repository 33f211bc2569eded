//! The tile scheduler: which work tiles a thread block takes, computed from a few numbers. One whole warp runs it.
//!
//! Work tiles are numbered by a work index. A *unit* is one head of one sequence, or one split of it. Units form
//! *sections* whose K and V fit L2 together, and within a section the longest tiles come first. Persistent blocks draw
//! indices from an atomic counter, so that those which start late, behind another kernel, leave their share to the
//! others. Without a counter they go round robin.

use undivided_ptx::launch::Address;
use undivided_ptx::{I32, Pred, Register, branch, for_range, grid, parameters, repeat, repeat_while, warp, when};

use super::block_info::{BlockInfo, WorkTile};
use super::geometry::{Batching, GAPS, Sequence, Side};
use super::kv_cache::KvCacheParameters;

parameters! {
    pub struct SchedulerArguments => SchedulerParameters {
        /// Tiles in a unit, and the work indices that are whole tiles. Packed sequences count their own.
        tiles: i32,
        work_count: i32,
        /// Units in a sequence.
        units: i32,
        /// Units in a section; for packed sequences, that times their columns.
        section: i32,
        /// Two words that are zero between launches: indices drawn, and blocks that have ended. If null, blocks go
        /// round robin.
        counters: Address,
        /// The blocks whose first work index is their own index, so that they need not wait for the counter.
        assigned: i32,
        /// Stream-K takes the tiles after `work_count`: their steps, laid end to end, are cut into `runs`, each with a
        /// further work index.
        stream_k_steps: i32,
        runs: i32,
        run: i32,
        /// This many runs have one step more.
        longer_runs: i32,
        /// A tile is split by its GQA group's heads, and by its blocks of columns.
        head_parts: i32,
        block_parts: i32,
        /// In serial mode, a work index stands for this many sequences, and heads, in turn.
        serial: [i32; 2],
        /// With a block mask, it may hold each unit's tiles as int32, longest first. Otherwise it is null.
        order: Address,
        /// Its bytes along (sequence, head).
        order_strides: [i32; 2],
    }
}

/// The options of a schedule that change a kernel's text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct SchedulerMode {
    /// Stream-K may take the last tiles. All tiles must be equal.
    pub stream_k: bool,
    /// Blocks are not persistent: unless sequences are packed, there is one for each work index.
    pub single_tile: bool,
    /// Tiles are split, and their partial results are summed later.
    pub splits: bool,
    /// One block takes all sequences or heads that add to the same element, so that their order is fixed.
    pub serial: bool,
}

pub struct TileScheduler<'a> {
    pub parameters: &'a SchedulerParameters,
    pub block_info: BlockInfo<'a>,
    pub mode: SchedulerMode,
    /// If given, the key ranges of a padded batch come from it.
    pub cache: Option<&'a KvCacheParameters>,
}

/// A work index, decoded.
#[derive(Clone, Copy)]
struct Tile {
    sequence: I32,
    unit: I32,
    /// Its place among its unit's tiles, longest first.
    rank: I32,
    tiles: I32,
}

impl TileScheduler<'_> {
    /// Runs `body` on each of this block's work tiles. Their `steps` are not counted yet.
    pub fn each_work_tile(&self, body: impl FnOnce(WorkTile)) {
        if self.block_info.features.batching == Batching::Packed {
            self.each_packed_tile(body);
        } else if self.mode.single_tile {
            self.expand(self.dense_tile(grid::block()), body);
        } else if self.mode.stream_k {
            self.each_stream_k_tile(body);
        } else {
            let work_index = self.first_work_index();
            repeat_while(
                || work_index.lt(self.parameters.work_count),
                || {
                    self.expand(self.dense_tile(work_index), body);
                    self.advance(work_index);
                },
            );
        }
    }

    /// Leaves the counters zero. Call it after [`Self::each_work_tile`].
    pub fn close(&self) {
        let counters = self.parameters.counters;
        when(self.is_counted() & warp::lane().eq(0), || {
            when((counters + 4).fetch_add(1).eq(grid::blocks() - 1), || counters.store_vector(&[I32::from(0); 2]));
        });
    }

    fn is_counted(&self) -> Pred {
        !self.parameters.counters.is_null() & !self.mode.single_tile
    }

    fn draw(&self, work_index: I32) {
        when(warp::lane().eq(0), || work_index.set(self.parameters.counters.fetch_add(1)));
        work_index.set(warp::uniform(work_index) + self.parameters.assigned);
    }

    /// Whether this block uses the counter before its first work tile.
    pub fn draws_first(&self) -> Pred {
        self.is_counted() & grid::block().ge(self.parameters.assigned)
    }

    fn first_work_index(&self) -> I32 {
        let work_index = I32::variable(grid::block());
        when(self.draws_first(), || self.draw(work_index));
        work_index
    }

    fn advance(&self, work_index: I32) {
        branch(self.is_counted(), || self.draw(work_index), || work_index.set(work_index + grid::blocks()));
    }

    /// The unit and the rank of a work index among those of `units` units. The part-filled section comes first: at the
    /// end, its few short tiles could not even out its long ones.
    fn in_sections(work_index: I32, tiles: I32, units: I32, section: I32) -> (I32, I32) {
        let (index, within) = (units * tiles - 1 - work_index).div_rem(section * tiles);
        let (later, unit) = within.div_rem(section.min(units - index * section));
        (index * section + unit, tiles - 1 - later)
    }

    fn dense_tile(&self, work_index: I32) -> Tile {
        let SchedulerParameters { tiles, work_count, units, section, .. } = *self.parameters;
        // Tiles that add to dQaccum in turn would wait for each other if they started together.
        let features = self.block_info.features;
        let (unit, rank) = match features.has_equal_tiles() && !features.orders_dq {
            true => work_index.div_rem(tiles),
            false => Self::in_sections(work_index, tiles, work_count / tiles, section),
        };
        let (sequence, unit) = unit.div_rem(units);
        Tile { sequence, unit, rank, tiles }
    }

    /// Whole tiles first, then runs, each backwards: the half tile that the next run waits for comes first, and the one
    /// that waits for the previous run comes last.
    fn each_stream_k_tile(&self, body: impl FnOnce(WorkTile)) {
        let SchedulerParameters { work_count, stream_k_steps, runs, run, longer_runs, .. } = *self.parameters;
        let steps = self.block_info.problem.geometry.keys.div_ceil(self.block_info.tiling.columns);
        let boundary = |index: I32| (index * run + index.min(longer_runs)).min(stream_k_steps);
        // The steps that the current run has left, once it has begun.
        let (work_index, left, resumed) = (self.first_work_index(), I32::variable(0), I32::variable(0));
        repeat_while(
            || work_index.lt(work_count + runs),
            || {
                let (number, done, reached) = (I32::variable(work_index), I32::variable(0), I32::variable(steps));
                let index = work_index - work_count;
                when(index.ge(0), || {
                    let start = boundary(index);
                    let end = left.eq(0).select(boundary(index + 1), start + left);
                    let tile = (end - 1) / steps;
                    number.set(work_count + tile);
                    done.set((start - tile * steps).max(0));
                    reached.set(end - tile * steps);
                    left.set(tile * steps + done - start);
                });
                let (min_block, max_block) = (steps - reached, steps - done);
                let (resumes, hands_over) = (done.ne(0).select(index, 0), min_block.ne(0).select(index + 1, 0));
                self.expand(self.dense_tile(number), |work| {
                    body(WorkTile { min_block, max_block, resumes, resumed: resumed.now(), hands_over, ..work })
                });
                resumed.set(resumed + done.min(1));
                when(left.eq(0), || self.advance(work_index));
            },
        );
    }

    /// Sequences are taken 32 at a time, one in each lane, and among those the ones with most columns first.
    fn each_packed_tile(&self, body: impl FnOnce(WorkTile)) {
        let (geometry, tiling, units) =
            (&self.block_info.problem.geometry, self.block_info.tiling, self.parameters.units);
        let (work_index, base, total) = (self.first_work_index(), I32::variable(0), I32::variable(0));
        let (next_batch, slots) = (I32::variable(0), geometry.sequences + GAPS);
        let [first_work_index, tiles, columns] = [0; 3].map(I32::variable);
        let is_here = || (work_index - base).below(total);
        let read_batch = || {
            let index = next_batch + warp::lane();
            let sequence = geometry.sequence(Batching::Packed, tiling.side, index);
            tiles.set(index.lt(slots).select(sequence.span(tiling.side).length.div_ceil(tiling.rows), 0));
            columns.set(sequence.span(tiling.side.other()).length);
            let order = columns.min(1 << 25) * warp::LANES - warp::lane();
            base.set(base + total);
            total.set(warp::uniform(warp::sum(tiles)) * units);
            let earlier = |lane: usize| warp::shuffle(order, lane).gt(order).select(warp::shuffle(tiles, lane), 0);
            first_work_index.set((0..warp::LANES).fold(I32::from(0), |sum, lane| sum + earlier(lane)) * units);
            next_batch.set(next_batch + warp::LANES);
        };
        let (goes_on, owner) = (Pred::unset(), I32::unset());
        repeat(|| {
            repeat_while(|| !is_here() & next_batch.lt(slots), read_batch);
            owner.set(warp::ballot((work_index - base - first_work_index).below(tiles * units)).highest_bit());
            goes_on.set(owner.ge(0));
            when(goes_on, || {
                let [within, tiles, columns] =
                    [work_index - base - first_work_index, tiles, columns].map(|value| warp::shuffle(value, owner));
                let section = (self.parameters.section / columns.max(1)).clamp(1, units);
                let (unit, rank) = Self::in_sections(within, tiles, units, section);
                self.expand(Tile { sequence: next_batch - warp::LANES + owner, unit, rank, tiles }, body);
                self.advance(work_index);
            });
            goes_on
        });
    }

    /// Runs `body` on the work tiles that an index stands for.
    fn expand(&self, tile: Tile, body: impl FnOnce(WorkTile)) {
        let work = |sequence: I32, unit: I32| {
            let (side, batching) = (self.block_info.tiling.side, self.block_info.features.batching);
            let geometry = &self.block_info.problem.geometry;
            let sequence = match self.cache {
                Some(cache) => cache.visible(geometry, self.block_info.features.bounds, sequence),
                None => geometry.sequence(batching, side, sequence),
            };
            // Under a causal mask, late queries and early keys have the most blocks.
            let row = side.pick(tile.tiles - 1 - tile.rank, tile.rank) * self.block_info.tiling.rows;
            let is_padded = batching == Batching::Padded && side == Side::Keys;
            when(row.lt(sequence.span(side).length) | !is_padded, || body(self.work(sequence, unit, row, tile.rank)));
        };
        if !self.mode.serial {
            return work(tile.sequence, tile.unit);
        }
        let [sequences, heads] = self.parameters.serial;
        for_range(0, sequences * heads, 1, |turn| {
            let (sequence, head) = turn.div_rem(heads);
            work(tile.sequence + sequence, tile.unit + head);
        });
    }

    fn work(&self, sequence: Sequence, unit: I32, mut row: I32, rank: I32) -> WorkTile {
        let (group, zero) = (self.block_info.problem.geometry.group, I32::from(0));
        let [head_parts, block_parts] = match self.mode.splits {
            true => [self.parameters.head_parts, self.parameters.block_parts],
            false => [1, 1].map(I32::from),
        };
        let (owner, part) = unit.div_rem(head_parts * block_parts);
        let part = if self.mode.splits { part } else { zero };
        let (head_part, block_part) = part.div_rem(block_parts);
        let share = |count: I32, parts: I32, index: I32| {
            let size = count.div_ceil(parts);
            [index, index + 1].map(|index| (index * size).min(count))
        };
        let [first_head, end_head] = share(group, head_parts, head_part);
        let (head, heads, kv_head) = match self.block_info.tiling.side {
            Side::Queries => (owner, 1.into(), owner / group),
            Side::Keys => (owner * group + first_head, end_head - first_head, owner),
        };
        if self.block_info.features.may_have_block_mask() {
            let SchedulerParameters { order, order_strides, .. } = *self.parameters;
            // All splits of a tile must find the same order.
            let own_head = self.block_info.tiling.side.pick(owner, owner * group);
            let place = order.index(sequence.index * order_strides[0] + own_head * order_strides[1] + rank * 4, 1);
            row = order.is_null().select(row, place.load_bits_if(!order.is_null(), 4) * self.block_info.tiling.rows);
        }
        let [min_block, max_block] = self.block_info.blocks_in_band(&sequence, row);
        let [min_block, max_block] =
            share(max_block - min_block, block_parts, block_part).map(|block| min_block + block);
        WorkTile {
            sequence,
            head,
            heads,
            kv_head,
            row,
            min_block,
            max_block,
            steps: zero,
            part,
            resumes: zero,
            resumed: zero,
            hands_over: zero,
        }
    }
}
