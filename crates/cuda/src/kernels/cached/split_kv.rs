//! Which keys a block takes, from the true lengths.
//!
//! A key head's rows are its group's query heads for each query in turn, and are cut into tiles. A crew of blocks
//! takes a unit of a sequence's tiles side by side: one of each key head, so that together they read whole slots, or
//! several of one, so that they share its keys in L2. The units lie on one line, each as wide as its steps and a
//! little more. The line is cut into equal runs, one for each crew.
//!
//! With batch invariance a tile is several units, cut by its sequence's own length, and no unit is cut again: it
//! belongs to the run in which it starts.

use undivided_ptx::{I32, Pred, branch, for_range, grid, parameters, repeat_while, warp, when};

use super::pack_gqa::PackedTile;
use crate::kernels::parts::geometry::{Band, Batching, GeometryParameters, Sequence, Side, Span};
use crate::kernels::parts::kv_cache::{KvCacheParameters, Located};

parameters! {
    pub struct SplitKvArguments => SplitKvParameters {
        kv_heads: i32,
        /// The blocks of a run.
        crew: i32,
        runs: i32,
        /// The width of a step: where no more than half of a tile's rows exist, and elsewhere.
        step_widths: [i32; 2],
        /// That of starting and ending a unit; at least 1.
        overhead: i32,
        /// A cut that would leave a part no wider than this moves to its unit's edge.
        margin: i32,
        /// No run is shorter; with batch invariance, no part.
        least_width: i32,
        /// No tile has more, through its window.
        most_steps: i32,
        /// The rows that one part of a tile takes among the partial results. With batch invariance: the most parts
        /// of one query, which a sequence's queries share.
        room: i32,
        /// With batch invariance, a sequence's own rows choose its kernel. This launch takes those in this range.
        min_rows: i32,
        max_rows: i32,
    }
}

/// One tile against some of its keys.
#[derive(Clone, Copy)]
pub struct Split {
    pub located: Located,
    pub band: Band,
    pub kv_head: I32,
    /// The tile's first row, and the rows of its sequence.
    pub row: I32,
    pub rows: I32,
    /// The first key that the tile sees and the end; likewise the steps of this piece.
    pub seen: [I32; 2],
    pub steps: [I32; 2],
    pub partials: Partials,
}

impl Split {
    pub const WORDS: usize = 16;

    /// What another warp needs to compute it: see [`SplitKvScheduler::split_from`].
    pub fn words(&self) -> [I32; Self::WORDS] {
        let Self { located, kv_head, row, steps: [first, end], partials, .. } = self;
        let Sequence { index, queries, keys, diagonal, .. } = located.sequence;
        let words = [
            [*first, *end, *row, *kv_head],
            [index, queries.start, queries.length, diagonal],
            [keys.start, keys.length, located.row, partials.is_first.select(1, 0)],
            [partials.parts, partials.own_place, partials.place, partials.stride],
        ];
        std::array::from_fn(|at| words[at / 4][at % 4])
    }
}

/// How a piece stands to the others of its tile. Places count rows of the partial results, for the tile's first row.
#[derive(Clone, Copy)]
pub struct Partials {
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
    /// Of each key head.
    tiles: I32,
    /// In which a crew takes all tiles.
    turns: I32,
    /// Of each tile.
    parts: I32,
    first_step: I32,
    part_steps: I32,
    step_width: I32,
    /// Of a unit, on average.
    width: I32,
}

impl Stretch {
    fn units(&self) -> I32 {
        self.turns * self.parts
    }
}

/// What one block has of a unit.
struct Unit {
    exists: Pred,
    kv_head: I32,
    /// The tile's first row.
    row: I32,
    part: I32,
    width: I32,
    /// From its start to where the block enters it.
    offset: I32,
}

pub struct SplitKvScheduler<'a> {
    pub parameters: &'a SplitKvParameters,
    pub geometry: &'a GeometryParameters,
    pub cache: &'a KvCacheParameters,
    pub tile: PackedTile,
    /// Otherwise a crew has a block for each key head, and each step has width 1.
    pub is_weighted: bool,
}

impl SplitKvScheduler<'_> {
    /// The keys that queries from `first` to `last` see, and the steps that hold them.
    fn reach(&self, band: &Band, [first, last]: [I32; 2]) -> [[I32; 2]; 2] {
        let low = band.start(first).map_or(0.into(), |start| start.max(0));
        let (end, step) = (band.end(last).max(low), low / self.tile.keys);
        [[low, end], [step, end.gt(low).select(end.div_ceil(self.tile.keys), step)]]
    }

    /// The same for the tile from `row`, of a sequence with `rows`.
    fn tile_reach(&self, band: &Band, row: I32, rows: I32) -> [[I32; 2]; 2] {
        let last_row = (row + self.tile.team.rows()).min(rows) - 1;
        self.reach(band, [row, last_row.max(0)].map(|row| row / self.tile.group))
    }

    fn band(&self, sequence: &Sequence) -> Band {
        self.geometry.band(self.tile.features.bounds, Side::Queries, sequence)
    }

    fn stretch(&self, index: I32) -> Stretch {
        let SplitKvParameters { kv_heads, crew, overhead, least_width, most_steps, room, .. } = *self.parameters;
        let (located, tiling) = (self.cache.locate(self.geometry, self.tile.features.batching, index), self.tile);
        let (band, queries) = (self.band(&located.sequence), located.sequence.queries.length);
        let (rows, [light, full]) = (queries * tiling.group, self.parameters.step_widths);
        let step_width = if self.is_weighted { rows.le(tiling.team.rows() / 2).select(light, full) } else { 1.into() };
        let (first_step, part_steps, parts) = if tiling.batch_invariant {
            let [_, [first, end]] = self.reach(&band, [0.into(), queries - 1]);
            let part_steps = (end - first).div_ceil((room / queries.max(1)).max(1)).max(least_width);
            (first, part_steps, (end - first).div_ceil(part_steps).max(1))
        } else {
            // The middle rows stand for all.
            let [_, [first, end]] = self.tile_reach(&band, (rows - tiling.team.rows()).max(0) / 2, rows);
            (first, end - first, 1.into())
        };
        let is_taken =
            (rows.ge(self.parameters.min_rows) & rows.le(self.parameters.max_rows)) | !tiling.batch_invariant;
        let tiles = is_taken.select(rows.div_ceil(tiling.team.rows()), 0);
        let turns = if self.is_weighted { (tiles * kv_heads).div_ceil(crew) } else { tiles };
        let width = part_steps.min(most_steps) * step_width + overhead;
        Stretch { located, band, rows, tiles, turns, parts, first_step, part_steps, step_width, width }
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
            sum + lane.ge(back).select(warp::shuffle(sum, (lane - back).max(0)), 0)
        });
        let total = warp::shuffle(through, warp::LANES - 1);
        // With batch invariance the shortest run is a whole unit, so that each block starts at one.
        let overhead = if self.tile.batch_invariant { self.parameters.overhead } else { 0.into() };
        let length = total.div_ceil(self.parameters.runs).max(self.parameters.least_width + overhead);
        let passed = warp::ballot(through.le(run * length)).count_ones();
        (length, [passed * each, warp::shuffle(through - own, passed.min(warp::LANES - 1))])
    }

    /// Runs `body` on each piece of this block's run. All warps of a block agree.
    pub fn each_split(&self, body: impl FnOnce(&Split)) {
        self.pieces(false, body);
    }

    pub fn first_split(&self, body: impl FnOnce(&Split)) {
        self.pieces(true, body);
    }

    fn pieces(&self, only_first: bool, body: impl FnOnce(&Split)) {
        let SplitKvParameters { crew, overhead, margin, .. } = *self.parameters;
        let (run, member) = grid::block().div_rem(crew);
        let (length, first) = self.measure(run);
        let ([index, start], position) = (first.map(I32::variable), I32::variable(run * length));
        let end = position + length;
        repeat_while(
            || position.lt(end) & index.lt(self.geometry.sequences),
            || {
                let stretch = self.stretch(warp::uniform(index.now()));
                let width = stretch.units() * stretch.width;
                let leave = || {
                    start.set(start + width);
                    index.set(index + 1);
                };
                let enter = || {
                    let unit = self.unit(&stretch, member, position - start);
                    let low = (overhead + margin).min(unit.width);
                    let (edges, remaining) = ([low, (unit.width - margin).max(low)], end - position + unit.offset);
                    position.set(position - unit.offset + unit.width);
                    let has_share = match self.tile.batch_invariant {
                        true => unit.offset.eq(0),
                        false => remaining.ge(edges[0]) & unit.offset.lt(edges[1]),
                    };
                    when(unit.exists & has_share, || {
                        body(&self.split(&stretch, &unit, &Cut { run, member, length, remaining, edges }));
                        if only_first {
                            position.set(end);
                        }
                    });
                };
                branch(warp::any(!(position - start).below(width)), leave, enter);
            },
        );
    }

    /// The unit that lies `inside` a stretch, for one `member` of a crew.
    ///
    /// Turns take the tiles of all key heads from the front and from the back alternately. Under a causal mask two
    /// such turns together are as wide as any other two, and the first one's own steps say where they meet.
    fn unit(&self, stretch: &Stretch, member: I32, inside: I32) -> Unit {
        let (SplitKvParameters { kv_heads, crew, overhead, .. }, tiling) = (*self.parameters, self.tile);
        let (number, offset) = inside.div_rem(stretch.width);
        let (turn, part) = number.div_rem(stretch.parts);
        let [turn, kv_head, row, width, offset] =
            [turn, turn * crew + member, 0.into(), stretch.width, offset].map(I32::variable);
        when(stretch.tiles.gt(1), || {
            let (head, tile) = (turn / 2 * crew + member).div_rem(stretch.tiles);
            if !tiling.batch_invariant {
                when((turn | 1).lt(stretch.turns), || {
                    let [_, [first, end]] = self.tile_reach(&stretch.band, tile * tiling.team.rows(), stretch.rows);
                    let (both, in_both) = (stretch.width * 2, turn % 2 * stretch.width + offset);
                    let front = ((end - first) * stretch.step_width + overhead).min(both - 1);
                    let is_back = in_both.ge(front);
                    turn.set(turn / 2 * 2 + is_back.select(1, 0));
                    width.set(is_back.select(both - front, front));
                    offset.set(in_both - is_back.select(front, 0));
                });
            }
            let is_back = (turn % 2).ne(0);
            kv_head.set(is_back.select(kv_heads - 1 - head, head));
            row.set(is_back.select(stretch.tiles - 1 - tile, tile) * tiling.team.rows());
        });
        let exists = (turn * crew + member).lt(stretch.tiles * kv_heads) | !self.is_weighted;
        Unit { exists, kv_head, row, part, width, offset }
    }

    fn split(&self, stretch: &Stretch, unit: &Unit, cut: &Cut) -> Split {
        let (SplitKvParameters { kv_heads, crew, runs, overhead, room, .. }, tiling) = (*self.parameters, self.tile);
        let (&Stretch { located, band, rows, .. }, &Unit { kv_head, row, part, .. }) = (stretch, unit);
        let [seen, [first, end]] = self.tile_reach(&band, row, rows);
        let (steps, partials) = if tiling.batch_invariant {
            let from = stretch.first_step + part * stretch.part_steps;
            let place = (located.sequence.index * kv_heads + kv_head) * room * tiling.group + row;
            let own_place = place + part * rows;
            let partials = Partials { is_first: part.eq(0), parts: stretch.parts, own_place, place, stride: rows };
            ([from, from + stretch.part_steps], partials)
        } else {
            // A block has one place for the part that it ends with, and one for the part that it starts with.
            let (is_first, stride) = (unit.offset.lt(cut.edges[0]), crew * room);
            let place = cut.run * stride + cut.member * room;
            let parts = (cut.edges[1] - cut.remaining).max(0).div_ceil(cut.length) + 1;
            let partials =
                Partials { is_first, parts, own_place: place + is_first.select(runs * stride, 0), place, stride };
            // Widths are estimates, so the last part takes whatever is left.
            let [from, to] = [unit.offset, cut.remaining].map(|at| first + (at - overhead).max(0) / stretch.step_width);
            ([is_first.select(first, from), cut.remaining.lt(cut.edges[1]).select(to, end)], partials)
        };
        Split { located, band, kv_head, row, rows, seen, steps: steps.map(|step| step.clamp(first, end)), partials }
    }

    /// The piece of these [words](Split::words).
    pub fn split_from(&self, words: [I32; Split::WORDS]) -> Split {
        let [first, end, row, kv_head, index, start, length, diagonal, ..] = words;
        let [.., first_key, keys, cache_row, is_first, parts, own_place, place, stride] = words;
        let batch = if self.tile.features.batching == Batching::Packed { 0.into() } else { index };
        let (queries, keys) = (Span { start, length }, Span { start: first_key, length: keys });
        let sequence = Sequence { index, batch, queries, keys, diagonal };
        let located = Located { sequence, row: cache_row, appended: Span { start: 0.into(), length: 0.into() } };
        let (band, rows) = (self.band(&sequence), length * self.tile.group);
        let partials = Partials { is_first: is_first.ne(0), parts, own_place, place, stride };
        Split {
            located,
            band,
            kv_head,
            row,
            rows,
            seen: self.tile_reach(&band, row, rows)[0],
            steps: [first, end],
            partials,
        }
    }
}

/// Where a run meets a unit.
struct Cut {
    run: I32,
    member: I32,
    /// Of every run.
    length: I32,
    /// From the unit's start to where the run ends.
    remaining: I32,
    /// Cuts before the first move to the unit's start, and those from the second on to its end.
    edges: [I32; 2],
}
