//! The split-KV scheduler: each block computes its own share of the work from the true lengths, which the host never
//! reads.
//!
//! It works like stream-K. A *unit* is a few tiles of one sequence, which as many blocks take side by side: one of each
//! KV head, so that together they read whole slots, or several of one head, so that they share its keys in L2. Each
//! unit has an estimated cost. All units are laid end to end, and the total is cut into equal *runs*, one for each such
//! set of blocks. A tile that a cut passes through becomes several splits, whose partial results are
//! [combined](super::combine).
//!
//! With batch invariance, a tile is split by its own sequence's length instead. Each split is then a unit, and belongs
//! whole to the run in which it starts.

use undivided_ptx::{I32, Pred, branch, for_range, grid, parameters, repeat_while, warp, when};

use super::pack_gqa::PackedTile;
use crate::kernels::parts::geometry::{Band, Batching, GeometryParameters, Sequence, Side, Span};
use crate::kernels::parts::kv_cache::{CachedSequence, KvCacheParameters};

parameters! {
    pub struct SplitKvArguments => SplitKvParameters {
        kv_heads: i32,
        /// The blocks that take a run side by side.
        run_blocks: i32,
        runs: i32,
        /// The cost of one block of keys: where at most half of a tile's rows exist, and elsewhere.
        step_costs: [i32; 2],
        /// The cost of starting and ending a unit; at least 1.
        overhead: i32,
        /// A cut that would leave a split of no more than this cost moves to its unit's edge.
        margin: i32,
        /// The least cost of a run. With batch invariance, the fewest steps of a split.
        min_cost: i32,
        /// The most blocks of keys that a tile's window can reach.
        max_steps: i32,
        /// The rows that one split takes among the partial results. With batch invariance: the most splits of one
        /// query, which a sequence's queries share.
        room: i32,
        /// With batch invariance, a sequence's own rows choose its kernel. This launch takes those in this range.
        min_rows: i32,
        max_rows: i32,
    }
}

/// One tile against some of its keys.
#[derive(Clone, Copy)]
pub struct Split {
    pub cached: CachedSequence,
    pub band: Band,
    pub kv_head: I32,
    /// The tile's first row, and the rows of its sequence.
    pub row: I32,
    pub rows: I32,
    /// The first key that the tile sees, and the end. `steps` is the range of blocks of keys that this split takes.
    pub seen: [I32; 2],
    pub steps: [I32; 2],
    pub partials: Partials,
}

impl Split {
    pub const WORDS: usize = 16;

    /// What another warp needs to compute it: see [`SplitKvScheduler::split_from`].
    pub fn words(&self) -> [I32; Self::WORDS] {
        let Self { cached, kv_head, row, steps: [first, end], partials, .. } = self;
        let Sequence { index, queries, keys, diagonal, .. } = cached.sequence;
        let words = [
            [*first, *end, *row, *kv_head],
            [index, queries.start, queries.length, diagonal],
            [keys.start, keys.length, cached.row, partials.is_first.select(1, 0)],
            [partials.splits, partials.own_place, partials.place, partials.stride],
        ];
        std::array::from_fn(|at| words[at / 4][at % 4])
    }
}

/// Where a tile's partial results lie. Places count rows of the scratch, and are those of the tile's first row.
#[derive(Clone, Copy)]
pub struct Partials {
    /// The first split takes the sinks, and tells the combine step where the others are.
    pub is_first: Pred,
    /// The tile's number of splits, which only the first knows. With 1, it writes the output itself.
    pub splits: I32,
    pub own_place: I32,
    /// Split `j` after the first lies at `place + j · stride`.
    pub place: I32,
    pub stride: I32,
}

/// The units of one sequence.
struct SequenceWork {
    cached: CachedSequence,
    band: Band,
    rows: I32,
    /// Of each KV head.
    tiles: I32,
    /// The times that a run's blocks must take a tile each, to cover all KV heads.
    rounds: I32,
    /// Of each tile.
    splits: I32,
    first_step: I32,
    split_steps: I32,
    step_cost: I32,
    /// Of a unit, on average.
    cost: I32,
}

impl SequenceWork {
    fn units(&self) -> I32 {
        self.rounds * self.splits
    }
}

/// One block's tile of a unit.
struct Unit {
    exists: Pred,
    kv_head: I32,
    /// The tile's first row.
    row: I32,
    split_index: I32,
    cost: I32,
    /// The cost from the unit's start to where the run enters it.
    offset: I32,
}

pub struct SplitKvScheduler<'a> {
    pub parameters: &'a SplitKvParameters,
    pub geometry: &'a GeometryParameters,
    pub cache: &'a KvCacheParameters,
    pub tile: PackedTile,
    /// Otherwise a run has a block for each KV head, and each step costs 1.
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
        let last_row = (row + self.tile.warp_layout.rows()).min(rows) - 1;
        self.reach(band, [row, last_row.max(0)].map(|row| row / self.tile.group))
    }

    fn band(&self, sequence: &Sequence) -> Band {
        self.geometry.band(self.tile.features.bounds, Side::Queries, sequence)
    }

    fn sequence_work(&self, index: I32) -> SequenceWork {
        let SplitKvParameters { kv_heads, run_blocks, overhead, min_cost, max_steps, room, .. } = *self.parameters;
        let (cached, tiling) = (self.cache.locate(self.geometry, self.tile.features.batching, index), self.tile);
        let (band, queries) = (self.band(&cached.sequence), cached.sequence.queries.length);
        let (rows, [light, full]) = (queries * tiling.group, self.parameters.step_costs);
        let step_cost =
            if self.is_weighted { rows.le(tiling.warp_layout.rows() / 2).select(light, full) } else { 1.into() };
        let (first_step, split_steps, splits) = if tiling.batch_invariant {
            let [_, [first, end]] = self.reach(&band, [0.into(), queries - 1]);
            let split_steps = (end - first).div_ceil((room / queries.max(1)).max(1)).max(min_cost);
            (first, split_steps, (end - first).div_ceil(split_steps).max(1))
        } else {
            // The middle rows stand for all.
            let [_, [first, end]] = self.tile_reach(&band, (rows - tiling.warp_layout.rows()).max(0) / 2, rows);
            (first, end - first, 1.into())
        };
        let is_taken =
            (rows.ge(self.parameters.min_rows) & rows.le(self.parameters.max_rows)) | !tiling.batch_invariant;
        let tiles = is_taken.select(rows.div_ceil(tiling.warp_layout.rows()), 0);
        let rounds = if self.is_weighted { (tiles * kv_heads).div_ceil(run_blocks) } else { tiles };
        let cost = split_steps.min(max_steps) * step_cost + overhead;
        SequenceWork { cached, band, rows, tiles, rounds, splits, first_step, split_steps, step_cost, cost }
    }

    /// Sums the costs of all sequences, a share in each lane. Returns the cost of a run, and a sequence that starts no
    /// later than `run`, with the cost of all before it.
    fn measure(&self, run: I32) -> (I32, [I32; 2]) {
        let (sequences, lane, own) = (self.geometry.sequences, warp::lane(), I32::variable(0));
        let each = sequences.div_ceil(warp::LANES);
        for_range(lane * each, (lane * each + each).min(sequences), 1, |index| {
            let sequence_work = self.sequence_work(index);
            own.set(own + sequence_work.units() * sequence_work.cost);
        });
        let through = [1, 2, 4, 8, 16].into_iter().fold(own.now(), |sum, back: usize| {
            sum + lane.ge(back).select(warp::shuffle(sum, (lane - back).max(0)), 0)
        });
        let total = warp::shuffle(through, warp::LANES - 1);
        // With batch invariance the shortest run is a whole unit, so that each block starts at one.
        let overhead = if self.tile.batch_invariant { self.parameters.overhead } else { 0.into() };
        let length = total.div_ceil(self.parameters.runs).max(self.parameters.min_cost + overhead);
        let passed = warp::ballot(through.le(run * length)).count_ones();
        (length, [passed * each, warp::shuffle(through - own, passed.min(warp::LANES - 1))])
    }

    /// Runs `body` on each split of this block's run. All warps of a block compute the same ones.
    pub fn each_split(&self, body: impl FnOnce(&Split)) {
        self.visit_splits(false, body);
    }

    pub fn first_split(&self, body: impl FnOnce(&Split)) {
        self.visit_splits(true, body);
    }

    fn visit_splits(&self, only_first: bool, body: impl FnOnce(&Split)) {
        let SplitKvParameters { run_blocks, overhead, margin, .. } = *self.parameters;
        let (run, rank) = grid::block().div_rem(run_blocks);
        let (length, first) = self.measure(run);
        let ([index, start], position) = (first.map(I32::variable), I32::variable(run * length));
        let end = position + length;
        repeat_while(
            || position.lt(end) & index.lt(self.geometry.sequences),
            || {
                let sequence_work = self.sequence_work(warp::uniform(index.now()));
                let cost = sequence_work.units() * sequence_work.cost;
                let leave = || {
                    start.set(start + cost);
                    index.set(index + 1);
                };
                let enter = || {
                    let unit = self.unit(&sequence_work, rank, position - start);
                    let low = (overhead + margin).min(unit.cost);
                    let (edges, remaining) = ([low, (unit.cost - margin).max(low)], end - position + unit.offset);
                    position.set(position - unit.offset + unit.cost);
                    let is_ours = match self.tile.batch_invariant {
                        true => unit.offset.eq(0),
                        false => remaining.ge(edges[0]) & unit.offset.lt(edges[1]),
                    };
                    when(unit.exists & is_ours, || {
                        body(&self.split(&sequence_work, &unit, &Boundary { run, rank, length, remaining, edges }));
                        if only_first {
                            position.set(end);
                        }
                    });
                };
                branch(warp::any(!(position - start).below(cost)), leave, enter);
            },
        );
    }

    /// The unit at the cost `inside` a sequence, for the block of that `rank` in its run.
    ///
    /// Rounds take the tiles of all KV heads from the front and from the back alternately. Under a causal mask each
    /// such pair of rounds then costs the same, and the first one's own steps say where they meet.
    fn unit(&self, sequence_work: &SequenceWork, rank: I32, inside: I32) -> Unit {
        let (SplitKvParameters { kv_heads, run_blocks, overhead, .. }, tiling) = (*self.parameters, self.tile);
        let (number, offset) = inside.div_rem(sequence_work.cost);
        let (round, split_index) = number.div_rem(sequence_work.splits);
        let [round, kv_head, row, cost, offset] =
            [round, round * run_blocks + rank, 0.into(), sequence_work.cost, offset].map(I32::variable);
        when(sequence_work.tiles.gt(1), || {
            let (head, tile) = (round / 2 * run_blocks + rank).div_rem(sequence_work.tiles);
            if !tiling.batch_invariant {
                when((round | 1).lt(sequence_work.rounds), || {
                    let [_, [first, end]] =
                        self.tile_reach(&sequence_work.band, tile * tiling.warp_layout.rows(), sequence_work.rows);
                    let (both, in_both) = (sequence_work.cost * 2, round % 2 * sequence_work.cost + offset);
                    let front = ((end - first) * sequence_work.step_cost + overhead).min(both - 1);
                    let is_back = in_both.ge(front);
                    round.set(round / 2 * 2 + is_back.select(1, 0));
                    cost.set(is_back.select(both - front, front));
                    offset.set(in_both - is_back.select(front, 0));
                });
            }
            let is_back = (round % 2).ne(0);
            kv_head.set(is_back.select(kv_heads - 1 - head, head));
            row.set(is_back.select(sequence_work.tiles - 1 - tile, tile) * tiling.warp_layout.rows());
        });
        let exists = (round * run_blocks + rank).lt(sequence_work.tiles * kv_heads) | !self.is_weighted;
        Unit { exists, kv_head, row, split_index, cost, offset }
    }

    fn split(&self, sequence_work: &SequenceWork, unit: &Unit, boundary: &Boundary) -> Split {
        let (SplitKvParameters { kv_heads, run_blocks, runs, overhead, room, .. }, tiling) =
            (*self.parameters, self.tile);
        let (&SequenceWork { cached, band, rows, .. }, &Unit { kv_head, row, split_index, .. }) = (sequence_work, unit);
        let [seen, [first, end]] = self.tile_reach(&band, row, rows);
        let (steps, partials) = if tiling.batch_invariant {
            let from = sequence_work.first_step + split_index * sequence_work.split_steps;
            let place = (cached.sequence.index * kv_heads + kv_head) * room * tiling.group + row;
            let own_place = place + split_index * rows;
            let partials =
                Partials { is_first: split_index.eq(0), splits: sequence_work.splits, own_place, place, stride: rows };
            ([from, from + sequence_work.split_steps], partials)
        } else {
            // A block writes at most two partial results: for the split that ends its run, and for the one that starts
            // it.
            let (is_first, stride) = (unit.offset.lt(boundary.edges[0]), run_blocks * room);
            let place = boundary.run * stride + boundary.rank * room;
            let splits = (boundary.edges[1] - boundary.remaining).max(0).div_ceil(boundary.length) + 1;
            let partials =
                Partials { is_first, splits, own_place: place + is_first.select(runs * stride, 0), place, stride };
            // Costs are estimates, so the last split takes whatever is left.
            let [from, to] =
                [unit.offset, boundary.remaining].map(|at| first + (at - overhead).max(0) / sequence_work.step_cost);
            ([is_first.select(first, from), boundary.remaining.lt(boundary.edges[1]).select(to, end)], partials)
        };
        Split { cached, band, kv_head, row, rows, seen, steps: steps.map(|step| step.clamp(first, end)), partials }
    }

    /// The split of these [words](Split::words).
    pub fn split_from(&self, words: [I32; Split::WORDS]) -> Split {
        let [first, end, row, kv_head, index, start, length, diagonal, ..] = words;
        let [.., first_key, keys, cache_row, is_first, splits, own_place, place, stride] = words;
        let batch = if self.tile.features.batching == Batching::Packed { 0.into() } else { index };
        let (queries, keys) = (Span { start, length }, Span { start: first_key, length: keys });
        let sequence = Sequence { index, batch, queries, keys, diagonal };
        let cached = CachedSequence { sequence, row: cache_row, appended: Span { start: 0.into(), length: 0.into() } };
        let (band, rows) = (self.band(&sequence), length * self.tile.group);
        let partials = Partials { is_first: is_first.ne(0), splits, own_place, place, stride };
        let [seen, _] = self.tile_reach(&band, row, rows);
        Split { cached, band, kv_head, row, rows, seen, steps: [first, end], partials }
    }
}

/// How a run lies to a unit.
struct Boundary {
    run: I32,
    rank: I32,
    /// The cost of every run.
    length: I32,
    /// The cost from the unit's start to the run's end.
    remaining: I32,
    /// A cut before the first moves to the unit's start, and one from the second on to its end.
    edges: [I32; 2],
}
