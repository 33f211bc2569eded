//! Which items a persistent thread block takes, computed from a few numbers. One whole warp runs this.
//!
//! Tiles are numbered by tickets. A *unit* is one head of one sequence, or one part of it where tiles are split.
//! Units form *sections* whose keys and values fit L2 together, and within a section the longest tiles come first.
//! Tickets are drawn from a counter, so that blocks which start late, behind another kernel, leave their share to the
//! others. Where there is no counter they go round robin.

use undivided_ptx::launch::Address;
use undivided_ptx::{I32, Pred, Register, branch, for_range, grid, parameters, repeat, repeat_while, warp, when};

use super::block_info::{BlockInfo, WorkTile};
use super::geometry::{Batching, GAPS, Sequence, Side};
use super::kv_cache::KvCacheParameters;

parameters! {
    pub struct ScheduleArguments => ScheduleParameters {
        /// Tiles in a unit, and tickets that are taken whole. Packed sequences count their own.
        tiles: i32,
        tickets: i32,
        /// Units in a sequence.
        units: i32,
        /// Units in a section; for packed sequences, that times their columns.
        section: i32,
        /// Two words that are zero between launches: tickets drawn, and blocks that have ended. If null, tickets
        /// go round robin.
        counters: Address,
        /// The blocks that start on the ticket of their own index, without waiting for the counter.
        assigned: i32,
        /// The tiles after `tickets` are shared (stream-K): their steps, laid end to end, are cut into `runs`, each
        /// with a further ticket.
        shared_steps: i32,
        runs: i32,
        run: i32,
        /// This many runs have one step more.
        longer_runs: i32,
        /// A split tile has a part for each share of its group's heads, and each share of its blocks.
        head_parts: i32,
        block_parts: i32,
        /// A serial ticket stands for this many sequences, and heads, in turn.
        serial: [i32; 2],
    }
}

/// The options of a schedule that change a kernel's text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Scheme {
    /// The last tiles may be shared between blocks. All tiles must be equal.
    pub shares: bool,
    /// There is no counter. Unless sequences are packed, there is a block for each ticket.
    pub direct: bool,
    /// Tiles are split into parts.
    pub splits: bool,
    /// One block takes all sequences or heads that add to the same element, so that their order is fixed.
    pub serial: bool,
}

pub struct Schedule<'a> {
    pub parameters: &'a ScheduleParameters,
    pub block_info: BlockInfo<'a>,
    pub scheme: Scheme,
    /// If given, the key ranges of a padded batch come from it.
    pub cache: Option<&'a KvCacheParameters>,
}

/// A ticket, decoded.
#[derive(Clone, Copy)]
struct Tile {
    sequence: I32,
    unit: I32,
    /// Its place among its unit's tiles, longest first.
    rank: I32,
    tiles: I32,
}

impl Schedule<'_> {
    /// Runs `body` on each of this block's items. Their `steps` are not counted yet.
    pub fn each_work_tile(&self, body: impl FnOnce(WorkTile)) {
        if self.block_info.features.batching == Batching::Packed {
            self.each_packed_tile(body);
        } else if self.scheme.direct {
            self.expand(self.dense_tile(grid::block()), body);
        } else if self.scheme.shares {
            self.each_stream_k_tile(body);
        } else {
            let ticket = self.first_ticket();
            repeat_while(
                || ticket.lt(self.parameters.tickets),
                || {
                    self.expand(self.dense_tile(ticket), body);
                    self.advance(ticket);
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
        !self.parameters.counters.is_null() & !self.scheme.direct
    }

    fn draw(&self, ticket: I32) {
        when(warp::lane().eq(0), || ticket.set(self.parameters.counters.fetch_add(1)));
        ticket.set(warp::uniform(ticket) + self.parameters.assigned);
    }

    /// Whether this block uses the counter before its first item.
    pub fn draws_first(&self) -> Pred {
        self.is_counted() & grid::block().ge(self.parameters.assigned)
    }

    fn first_ticket(&self) -> I32 {
        let ticket = I32::variable(grid::block());
        when(self.draws_first(), || self.draw(ticket));
        ticket
    }

    fn advance(&self, ticket: I32) {
        branch(self.is_counted(), || self.draw(ticket), || ticket.set(ticket + grid::blocks()));
    }

    /// The unit and the rank of a ticket among those of `units` units. The part-filled section comes first: at the
    /// end, its few short tiles could not even out its long ones.
    fn in_sections(ticket: I32, tiles: I32, units: I32, section: I32) -> (I32, I32) {
        let (index, within) = (units * tiles - 1 - ticket).div_rem(section * tiles);
        let (later, unit) = within.div_rem(section.min(units - index * section));
        (index * section + unit, tiles - 1 - later)
    }

    fn dense_tile(&self, ticket: I32) -> Tile {
        let ScheduleParameters { tiles, tickets, units, section, .. } = *self.parameters;
        let (unit, rank) = match self.block_info.features.has_equal_tiles() {
            true => ticket.div_rem(tiles),
            false => Self::in_sections(ticket, tiles, tickets / tiles, section),
        };
        let (sequence, unit) = unit.div_rem(units);
        Tile { sequence, unit, rank, tiles }
    }

    /// Whole tiles first, then runs, each backwards: the piece that the next run waits for comes first, and the piece
    /// that waits for the previous run comes last.
    fn each_stream_k_tile(&self, body: impl FnOnce(WorkTile)) {
        let ScheduleParameters { tickets, shared_steps, runs, run, longer_runs, .. } = *self.parameters;
        let steps = self.block_info.problem.geometry.keys.div_ceil(self.block_info.tiling.columns);
        let boundary = |index: I32| (index * run + index.min(longer_runs)).min(shared_steps);
        // The steps that the ticket's run has left, once it has begun.
        let (ticket, left, resumed) = (self.first_ticket(), I32::variable(0), I32::variable(0));
        repeat_while(
            || ticket.lt(tickets + runs),
            || {
                let (number, done, reached) = (I32::variable(ticket), I32::variable(0), I32::variable(steps));
                let index = ticket - tickets;
                when(index.ge(0), || {
                    let start = boundary(index);
                    let end = left.eq(0).select(boundary(index + 1), start + left);
                    let tile = (end - 1) / steps;
                    number.set(tickets + tile);
                    done.set((start - tile * steps).max(0));
                    reached.set(end - tile * steps);
                    left.set(tile * steps + done - start);
                });
                let (low, high) = (steps - reached, steps - done);
                let (resumes, hands_over) = (done.ne(0).select(index, 0), low.ne(0).select(index + 1, 0));
                self.expand(self.dense_tile(number), |work| {
                    body(WorkTile { low, high, resumes, resumed: resumed.now(), hands_over, ..work })
                });
                resumed.set(resumed + done.min(1));
                when(left.eq(0), || self.advance(ticket));
            },
        );
    }

    /// Sequences are taken 32 at a time, one in each lane, and among those the ones with most columns first.
    fn each_packed_tile(&self, body: impl FnOnce(WorkTile)) {
        let (geometry, tiling, units) =
            (&self.block_info.problem.geometry, self.block_info.tiling, self.parameters.units);
        let (ticket, base, total) = (self.first_ticket(), I32::variable(0), I32::variable(0));
        let (next_batch, slots) = (I32::variable(0), geometry.sequences + GAPS);
        let [first_ticket, tiles, columns] = [0; 3].map(I32::variable);
        let is_here = || (ticket - base).below(total);
        let read_batch = || {
            let index = next_batch + warp::lane();
            let sequence = geometry.sequence(Batching::Packed, tiling.side, index);
            tiles.set(index.lt(slots).select(sequence.span(tiling.side).length.div_ceil(tiling.rows), 0));
            columns.set(sequence.span(tiling.side.other()).length);
            let order = columns.min(1 << 25) * warp::LANES - warp::lane();
            base.set(base + total);
            total.set(warp::uniform(warp::reduce(tiles, warp::LANES, |a, b| a + b)) * units);
            let earlier = |lane: usize| warp::shuffle(order, lane).gt(order).select(warp::shuffle(tiles, lane), 0);
            first_ticket.set((0..warp::LANES).fold(I32::from(0), |sum, lane| sum + earlier(lane)) * units);
            next_batch.set(next_batch + warp::LANES);
        };
        let (goes_on, owner) = (Pred::unset(), I32::unset());
        repeat(|| {
            repeat_while(|| !is_here() & next_batch.lt(slots), read_batch);
            owner.set(warp::ballot((ticket - base - first_ticket).below(tiles * units)).highest_bit());
            goes_on.set(owner.ge(0));
            when(goes_on, || {
                let [within, tiles, columns] =
                    [ticket - base - first_ticket, tiles, columns].map(|value| warp::shuffle(value, owner));
                let section = (self.parameters.section / columns.max(1)).clamp(1, units);
                let (unit, rank) = Self::in_sections(within, tiles, units, section);
                self.expand(Tile { sequence: next_batch - warp::LANES + owner, unit, rank, tiles }, body);
                self.advance(ticket);
            });
            goes_on
        });
    }

    /// Runs `body` on the items that a ticket stands for.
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
            when(row.lt(sequence.span(side).length) | !is_padded, || body(self.work(sequence, unit, row)));
        };
        if !self.scheme.serial {
            return work(tile.sequence, tile.unit);
        }
        let [sequences, heads] = self.parameters.serial;
        for_range(0, sequences * heads, 1, |turn| {
            let (sequence, head) = turn.div_rem(heads);
            work(tile.sequence + sequence, tile.unit + head);
        });
    }

    fn work(&self, sequence: Sequence, unit: I32, row: I32) -> WorkTile {
        let (group, zero) = (self.block_info.problem.geometry.group, I32::from(0));
        let [head_parts, block_parts] = match self.scheme.splits {
            true => [self.parameters.head_parts, self.parameters.block_parts],
            false => [1, 1].map(I32::from),
        };
        let (owner, part) = unit.div_rem(head_parts * block_parts);
        let part = if self.scheme.splits { part } else { zero };
        let (head_part, block_part) = part.div_rem(block_parts);
        let share = |count: I32, parts: I32, index: I32| {
            let size = count.div_ceil(parts);
            [index, index + 1].map(|index| (index * size).min(count))
        };
        let [low, high] = self.block_info.blocks_in_band(&sequence, row);
        let [low, high] = share(high - low, block_parts, block_part).map(|block| low + block);
        let [first_head, end_head] = share(group, head_parts, head_part);
        let (head, heads, kv_head) = match self.block_info.tiling.side {
            Side::Queries => (owner, 1.into(), owner / group),
            Side::Keys => (owner * group + first_head, end_head - first_head, owner),
        };
        WorkTile {
            sequence,
            head,
            heads,
            kv_head,
            row,
            low,
            high,
            steps: zero,
            part,
            resumes: zero,
            resumed: zero,
            hands_over: zero,
        }
    }
}
