//! Which keys a block takes, from the true lengths.
//!
//! A key head's rows are its group's query heads for each query in turn. Every tile of them is a unit on one line,
//! as wide as its steps and a little more, and the line is cut into equal runs. Each run has a block for each key
//! head. Those blocks move side by side, so together they read whole slots.
//!
//! With batch invariance a tile is several units, cut by its sequence's own length, and no unit is cut again: it
//! belongs to the run in which it starts.

use undivided_ptx::{I32, Pred, branch, for_range, grid, parameters, repeat_while, warp, when};

use super::slots::{Located, SlotParameters};
use crate::kernels::parts::Features;
use crate::kernels::parts::geometry::{Band, GeometryParameters, Side};

parameters! {
    pub struct ScheduleArguments => ScheduleParameters {
        key_heads: i32,
        runs: i32,
        /// The steps that starting and ending a unit are worth; at least 1.
        overhead: i32,
        /// No run is shorter; with batch invariance, no part.
        least_steps: i32,
        /// No tile has more, through its window.
        most_steps: i32,
        /// The rows that one part of a tile takes among the partial results. With batch invariance: the most parts
        /// of one query, which a sequence's queries share.
        room: i32,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tiling {
    /// Query heads for each key head.
    pub group: usize,
    /// In a tile.
    pub rows: usize,
    /// In a step.
    pub keys: usize,
    pub batch_invariant: bool,
}

/// One tile against some of its keys.
pub struct Piece {
    pub located: Located,
    pub band: Band,
    pub key_head: I32,
    /// The tile's first row, and the rows of its sequence.
    pub row: I32,
    pub rows: I32,
    /// The first key that the tile sees and the end; likewise the steps of this piece.
    pub seen: [I32; 2],
    pub steps: [I32; 2],
    pub share: Share,
}

/// How a piece stands to the others of its tile. Places count rows of the partial results, for the tile's first row.
pub struct Share {
    /// The first takes the sinks, and tells where the others are.
    pub is_first: Pred,
    /// Of the tile; only the first piece knows. With 1, it writes the results itself.
    pub parts: I32,
    pub own_place: I32,
    /// Part `j` after the first lies at `place + j · stride`.
    pub place: I32,
    pub stride: I32,
}

/// A sequence's stretch of the line.
struct Stretch {
    located: Located,
    band: Band,
    rows: I32,
    tiles: I32,
    /// Of each tile.
    parts: I32,
    first_step: I32,
    part_steps: I32,
    /// Of each unit.
    width: I32,
}

impl Stretch {
    fn units(&self) -> I32 {
        self.tiles * self.parts
    }
}

pub struct Schedule<'a> {
    pub parameters: &'a ScheduleParameters,
    pub geometry: &'a GeometryParameters,
    pub slots: &'a SlotParameters,
    pub features: Features,
    pub tiling: Tiling,
}

impl Schedule<'_> {
    /// The keys that queries from `first` to `last` see, and the steps that hold them.
    fn reach(&self, band: &Band, [first, last]: [I32; 2]) -> [[I32; 2]; 2] {
        let low = band.start(first).map_or(0.into(), |start| start.max(0));
        let (end, step) = (band.end(last).max(low), low / self.tiling.keys);
        [[low, end], [step, end.gt(low).select(end.div_ceil(self.tiling.keys), step)]]
    }

    fn stretch(&self, index: I32) -> Stretch {
        let ScheduleParameters { overhead, least_steps, most_steps, room, .. } = *self.parameters;
        let located = self.slots.locate(self.geometry, self.features.batching, index);
        let band = self.geometry.band(self.features.bounds, Side::Queries, &located.sequence);
        let queries = located.sequence.queries.length;
        let (rows, [_, [first_step, end]]) = (queries * self.tiling.group, self.reach(&band, [0.into(), queries - 1]));
        let (mut part_steps, mut parts) = (end - first_step, I32::from(1));
        if self.tiling.batch_invariant {
            part_steps = part_steps.div_ceil((room / queries.max(1)).max(1)).max(least_steps);
            parts = (end - first_step).div_ceil(part_steps).max(1);
        }
        let (tiles, width) = (rows.div_ceil(self.tiling.rows), part_steps.min(most_steps) + overhead);
        Stretch { located, band, rows, tiles, parts, first_step, part_steps, width }
    }

    /// Each lane adds up a share of the sequences. Gives the length of a run, and a sequence that starts no later than
    /// `run`, with its place on the line.
    fn measure(&self, run: I32) -> (I32, [I32; 2]) {
        let (sequences, lane, own) = (self.geometry.sequences, warp::lane(), I32::variable(0));
        let each = sequences.div_ceil(warp::LANES);
        for_range(lane * each, (lane * each + each).min(sequences), 1, |index| {
            let stretch = self.stretch(index);
            own.set(own + stretch.units() * stretch.width);
        });
        let through = [1, 2, 4, 8, 16].into_iter().fold(own.now(), |sum, back: usize| {
            sum + lane.ge(back).select(warp::from_lane(sum, (lane - back).max(0)), 0)
        });
        let total = warp::from_lane(through, warp::LANES - 1);
        // With batch invariance the shortest run is a whole unit, so that each block starts at one.
        let overhead = if self.tiling.batch_invariant { self.parameters.overhead } else { 0.into() };
        let length = total.div_ceil(self.parameters.runs).max(self.parameters.least_steps + overhead);
        let passed = warp::ballot(through.le(run * length)).count_ones();
        (length, [passed * each, warp::from_lane(through - own, passed.min(warp::LANES - 1))])
    }

    /// Runs `body` on each piece of this block's run. All warps of a block agree.
    pub fn each_piece(&self, body: impl FnOnce(&Piece)) {
        self.pieces(false, body);
    }

    pub fn first_piece(&self, body: impl FnOnce(&Piece)) {
        self.pieces(true, body);
    }

    fn pieces(&self, only_first: bool, body: impl FnOnce(&Piece)) {
        let (run, key_head) = grid::block().div_rem(self.parameters.key_heads);
        let (length, first) = self.measure(run);
        let ([index, start], position) = (first.map(I32::variable), I32::variable(run * length));
        let end = position + length;
        repeat_while(
            || position.lt(end) & index.lt(self.geometry.sequences),
            || {
                let stretch = self.stretch(warp::uniform(index.now()));
                let (unit, offset) = (position - start).div_rem(stretch.width);
                let leave = || {
                    start.set(start + stretch.units() * stretch.width);
                    index.set(index + 1);
                };
                let enter = || {
                    let cut = Cut { run, length, offset, remaining: end - position + offset };
                    position.set(position - offset + stretch.width);
                    when(offset.eq(0) | !self.tiling.batch_invariant, || {
                        body(&self.piece(&stretch, unit, key_head, &cut));
                        if only_first {
                            position.set(end);
                        }
                    });
                };
                branch(warp::any(!unit.below(stretch.units())), leave, enter);
            },
        );
    }

    fn piece(&self, stretch: &Stretch, unit: I32, key_head: I32, cut: &Cut) -> Piece {
        let (ScheduleParameters { key_heads, runs, overhead, room, .. }, tiling) = (*self.parameters, self.tiling);
        let Stretch { located, band, rows, .. } = *stretch;
        let (turn, part) = unit.div_rem(stretch.parts);
        // Under a causal mask, a first and a last tile together take as long as any such pair.
        let row = (turn % 2).eq(0).select(turn / 2, stretch.tiles - 1 - turn / 2) * tiling.rows;
        let last_row = (row + tiling.rows).min(rows) - 1;
        let [seen, [first, end]] = self.reach(&band, [row, last_row].map(|row| row / tiling.group));
        let (steps, share) = if tiling.batch_invariant {
            let from = stretch.first_step + part * stretch.part_steps;
            let place = (located.sequence.index * key_heads + key_head) * room * tiling.group + row;
            let own_place = place + part * rows;
            let share = Share { is_first: part.eq(0), parts: stretch.parts, own_place, place, stride: rows };
            ([from, from + stretch.part_steps], share)
        } else {
            // A run has one place for the part that it ends with, and one for the part that it starts with.
            let (is_first, stride) = (cut.offset.eq(0), key_heads * room);
            let place = cut.run * stride + key_head * room;
            let parts = (stretch.width - cut.remaining).max(0).div_ceil(cut.length) + 1;
            let share = Share { is_first, parts, own_place: place + is_first.select(runs * stride, 0), place, stride };
            ([cut.offset, cut.remaining].map(|edge| first + (edge - overhead)), share)
        };
        Piece { located, band, key_head, row, rows, seen, steps: steps.map(|step| step.clamp(first, end)), share }
    }
}

/// Where a run meets a unit.
struct Cut {
    run: I32,
    /// Of every run.
    length: I32,
    /// From the unit's start to where the run enters it, and to where the run ends.
    offset: I32,
    remaining: I32,
}
