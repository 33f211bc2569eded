//! The main kernel: tiles of queries against the keys of a block's run.
//!
//! Keys and values pass through a ring of stages, all of which are on their way while the block waits. For decoding a
//! block is one warp, and several share a multiprocessor, so one's start and end hide under the others' copies.

use undivided_ptx::ampere::{Left, Operand, await_copies_but, commit_copies, multiply_add};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{
    Accumulator, Cell, F32, Float, Fragments, I32, Pointer, Pred, SharedPointer, SharedTile, Target, TileShape, branch,
    for_range, grid, guessing, parameters, warp, when,
};

use super::combine::{PartialArguments, Record};
use super::loading::{Grain, KeyStream, Loader, Paging, Source};
use super::schedule::{Piece, Schedule, ScheduleArguments, Tiling};
use super::slots::SlotArguments;
use crate::kernels::mma::{Team, zeros};
use crate::kernels::parts::geometry::GeometryArguments;
use crate::kernels::parts::scoring::{Scoring, ScoringArguments};
use crate::kernels::parts::softmax::{RowSummary, Softmax};
use crate::kernels::parts::{Features, masking};
use crate::kernels::plain::{self, TensorArguments};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub dim: usize,
    pub value_dim: usize,
    /// The values are read from the keys' tile.
    pub latent: bool,
    pub grain: Grain,
    pub paging: Paging,
    pub group: usize,
    /// A block has such a team for each slice of the values' columns, and each finds the scores for itself.
    pub team: Team,
    pub slices: usize,
    /// In a step.
    pub keys: usize,
    pub stages: usize,
    /// See [`multiply_add`].
    pub at_once: usize,
    pub batch_invariant: bool,
    pub features: Features,
}

parameters! {
    pub struct Arguments => Parameters {
        /// q and the output have rows of whole, aligned chunks.
        q: TensorArguments,
        k: TensorArguments,
        v: TensorArguments,
        out: TensorArguments,
        /// (batch, token, head), or null.
        lse: TensorArguments,
        partial: PartialArguments,
        geometry: GeometryArguments,
        scoring: ScoringArguments,
        slots: SlotArguments,
        schedule: ScheduleArguments,
        /// The steps that a block asks for while the previous launch ends.
        early_steps: i32,
    }
}

impl Config {
    pub fn warps(&self) -> usize {
        self.team.warps * self.slices
    }

    /// A warp's columns of the values.
    pub fn slice(&self) -> usize {
        let columns = self.value_dim.div_ceil(self.slices).next_multiple_of(16);
        if self.slices == 1 { columns } else { columns.next_power_of_two() }
    }

    /// Of queries, keys and values.
    pub fn shapes(&self) -> [TileShape; 3] {
        let dim = self.dim.next_multiple_of(16);
        [(self.team.rows(), dim), (self.keys, dim), (self.keys, self.slices * self.slice())]
            .map(|(rows, columns)| TileShape { element: self.element, rows, columns })
    }

    pub fn stage_bytes(&self) -> usize {
        let [_, k, v] = self.shapes();
        k.bytes() + if self.latent { 0 } else { v.bytes() }
    }

    pub fn shared_bytes(&self) -> usize {
        self.shapes()[0].bytes() + self.stages * self.stage_bytes()
    }

    /// A dim, rounded up to whole chunks.
    pub fn padded(&self, dim: usize) -> usize {
        dim.next_multiple_of(TileShape::CHUNK_BYTES / self.element.bytes())
    }

    pub fn build(&self, target: Target) -> Kernel {
        let (Self { group, keys, batch_invariant, features, .. }, threads) = (*self, self.warps() * warp::LANES);
        undivided_ptx::build::<Arguments>("attention_cached", target, threads, |parameters, shared| {
            let q = self.shapes()[0].at(shared.take("queries", self.shapes()[0].bytes(), TileShape::ALIGNMENT));
            let ring = shared.take("keys and values", self.stages * self.stage_bytes(), TileShape::ALIGNMENT);
            let Parameters { geometry, slots, schedule, .. } = parameters;
            let tiling = Tiling { group, rows: self.team.rows(), keys, batch_invariant };
            let schedule = Schedule { parameters: schedule, geometry, slots, features, tiling };
            // Memory would idle until the previous launch has ended. That seldom changes a length, and if it does,
            // only the wrong keys are warm.
            if target == Target::Hopper && self.grain == Grain::Chunks {
                when(parameters.early_steps.gt(0), || {
                    guessing(|| schedule.first_piece(|piece| self.prefetch(parameters, piece)))
                });
            }
            plain::follow_previous_launch(target);
            schedule.each_piece(|piece| {
                let computation = Computation::new(self, parameters, piece, q, ring);
                when(piece.steps[0].lt(piece.steps[1]), || computation.stream_keys());
                when(computation.has_rows, || computation.finish());
            });
        })
    }

    fn stream<'a>(&self, parameters: &'a Parameters, &Piece { located, key_head, seen, .. }: &Piece) -> KeyStream<'a> {
        let (Self { paging, keys, .. }, loader) = (*self, Loader { threads: self.warps() * warp::LANES });
        KeyStream { loader, slots: &parameters.slots, paging, keys, located, key_head, wanted: seen }
    }

    fn prefetch(&self, parameters: &Parameters, piece: &Piece) {
        let (stream, [first, end]) = (self.stream(parameters, piece), piece.steps);
        for_range(first, end.min(first + parameters.early_steps), 1, |step| {
            let pages = stream.look_up(step);
            stream.prefetch(step, &pages, &parameters.k, self.dim * self.element.bytes());
            if !self.latent {
                stream.prefetch(step, &pages, &parameters.v, self.value_dim * self.element.bytes());
            }
        });
    }
}

/// One of a thread's rows.
#[derive(Clone, Copy)]
struct Row {
    in_tile: I32,
    exists: Pred,
    /// Rows beyond the sequence take its last one's.
    query: I32,
    head: I32,
}

/// The registers of a warp through one piece.
struct Computation<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    piece: &'a Piece,
    q: SharedTile,
    ring: SharedPointer,
    /// The warp's first row in the tile, and its first column of the values.
    corner: [I32; 2],
    has_rows: Pred,
    strips: Vec<Strip>,
    out: Vec<Accumulator>,
}

struct Strip {
    softmax: Softmax,
    queries: [I32; 2],
    slopes: Option<[F32; 2]>,
}

impl<'a> Computation<'a> {
    fn new(
        config: &'a Config,
        parameters: &'a Parameters,
        piece: &'a Piece,
        q: SharedTile,
        ring: SharedPointer,
    ) -> Self {
        let (Config { team, features, .. }, scoring) = (*config, &parameters.scoring);
        let (slice, member) =
            if config.warps() == 1 { (0.into(), 0.into()) } else { warp::index().div_rem(team.warps) };
        let corner = [member * team.warp_rows(), if config.slices == 1 { 0.into() } else { slice * config.slice() }];
        let has_rows = (piece.row + corner[0]).lt(piece.rows) | (team.warps == 1);
        let out = zeros(team.strips, config.slice());
        let mut computation = Self { config, parameters, piece, q, ring, corner, has_rows, strips: Vec::new(), out };
        for strip in 0..team.strips {
            let (rows, softmax) = (computation.rows(strip), Softmax::new(scoring));
            let both = |[first, second]: [Option<F32>; 2]| first.zip(second).map(<[F32; 2]>::from);
            let sinks = both(rows.map(|row| scoring.sink(features, row.head)));
            softmax
                .reset_rows(sinks.map(|sinks| sinks.map(|sink| piece.share.is_first.select(sink, f32::NEG_INFINITY))));
            let slopes = both(rows.map(|row| scoring.slope(features, piece.located.sequence.index, row.head)));
            computation.strips.push(Strip { softmax, queries: rows.map(|row| row.query), slopes });
        }
        computation
    }

    fn row(&self, in_tile: I32) -> Row {
        let (piece, group) = (self.piece, self.config.group);
        let (query, member) = (piece.row + in_tile).min(piece.rows - 1).div_rem(group);
        Row { in_tile, exists: (piece.row + in_tile).lt(piece.rows), query, head: piece.key_head * group + member }
    }

    fn rows(&self, strip: usize) -> [Row; 2] {
        let first = self.corner[0] + Accumulator::origin()[0] + strip * Accumulator::ROWS;
        [0, Cell::HALVES_APART].map(|below| self.row(first + below))
    }

    /// Its batch entry, token and head.
    fn indices(&self, row: &Row) -> [I32; 3] {
        let sequence = &self.piece.located.sequence;
        [sequence.batch, sequence.queries.start + row.query, row.head]
    }

    /// The keys and the values in the stage that lies `offset` bytes into the ring.
    fn stage(&self, offset: I32) -> [SharedTile; 2] {
        let ([_, k, v], address) = (self.config.shapes(), self.ring + offset);
        [k.at(address), v.at(address + if self.config.latent { 0 } else { k.bytes() })]
    }

    fn stream_keys(&self) {
        let (config, parameters, [first, end]) = (self.config, self.parameters, self.piece.steps);
        let (Config { keys, stages, grain, .. }, stream) = (*config, config.stream(parameters, self.piece));
        let loader = stream.loader;
        let pages: Vec<I32> = stream.look_up(first).into_iter().map(I32::variable).collect();

        // The previous piece's last barrier came after its last use of any tile.
        let rows = loader.depths(self.q.shape.rows).map(|below| self.row(loader.own_row() + below));
        let rows: Vec<_> = rows.map(|row| (parameters.q.at(&self.indices(&row)), row.exists)).collect();
        let source = Source { tensor: &parameters.q, grain: Grain::Chunks, dim: config.padded(config.dim) };
        loader.start_load(self.q, source, &rows);

        let offset = I32::variable(0);
        for_range(first, end + (stages - 1), 1, |loaded| {
            when(loaded.lt(end), || {
                let [k, v] = self.stage(offset.now());
                stream.start_load(loaded, &pages, k, Source { tensor: &parameters.k, grain, dim: config.dim });
                if !config.latent {
                    stream.start_load(
                        loaded,
                        &pages,
                        v,
                        Source { tensor: &parameters.v, grain, dim: config.value_dim },
                    );
                }
                pages.iter().zip(stream.look_up(loaded + 1)).for_each(|(page, next)| page.set(next));
            });
            commit_copies();
            // The stage that is filled next holds the oldest step.
            let next = offset + config.stage_bytes();
            offset.set(next.lt(stages * config.stage_bytes()).select(next, 0));
            let step = loaded - (stages - 1);
            when(step.ge(first), || {
                await_copies_but(stages - 1);
                grid::sync_block();
                when(self.has_rows, || self.step(step * keys, self.stage(offset.now())));
                grid::sync_block();
            });
        });
    }

    fn step(&self, first_key: I32, [k, v]: [SharedTile; 2]) {
        let (Config { element, team, keys, at_once, features, .. }, piece) = (*self.config, self.piece);
        let (scores, column) = (zeros(team.strips, keys), first_key + Accumulator::origin()[1]);
        let q = self.q.rows(self.corner[0], team.warp_rows());
        multiply_add(&scores, Left::Shared(q.into()), Operand::from(k).transposed(), at_once);

        let mut weights = Vec::new();
        for ((strip, scores), out) in self.strips.iter().zip(&scores).zip(&self.out) {
            let distances = strip.queries.map(|query| (query + piece.located.sequence.diagonal - column).to_float());
            let alibi = strip.slopes.map(|slopes| [slopes, distances]);
            Scoring::of_rows(&self.parameters.scoring, features, alibi).apply(scores);
            // A thread's second row has the later query.
            let starts_late = piece.band.start(strip.queries[1]).map_or(false.into(), |start| start.gt(first_key));
            when(warp::any(starts_late | piece.band.end(strip.queries[0]).lt(first_key + keys)), || {
                masking::hide_outside_band(&piece.band, (strip.queries, column), scores);
            });
            let (rescale, rounded) = (strip.softmax.track(scores, false), Fragments::new(element, keys));
            strip.softmax.weigh(scores);
            rounded.round_from(scores, |_, weight| weight);
            rescale.apply(out);
            weights.push(rounded);
        }
        let values = Operand::columns(v, self.corner[1], self.config.slice());
        multiply_add(&self.out, Left::Registers(&weights), values, at_once);
    }

    fn finish(&self) {
        for (index, (strip, sums)) in self.strips.iter().zip(&self.out).enumerate() {
            for (half, (row, summary)) in self.rows(index).iter().zip(strip.softmax.summarize()).enumerate() {
                let values: Vec<F32> = sums.row(half).map(|sum| sum * summary.inverse).collect();
                when(row.exists, || self.finish_row(row, &summary, &values));
            }
        }
    }

    /// The only piece of a tile writes its results. Any other leaves them to [`combine`](super::combine).
    fn finish_row(&self, row: &Row, summary: &RowSummary, values: &[F32]) {
        let (Parameters { out, lse, partial, .. }, share) = (self.parameters, &self.piece.share);
        let (indices, own_place) = (self.indices(row), share.own_place + row.in_tile);
        let column = self.corner[1] + Accumulator::origin()[1];
        when(share.is_first & column.eq(0), || {
            let record =
                Record { parts: share.parts, first: own_place, place: share.place + row.in_tile, stride: share.stride };
            record.store(partial.records.at(&indices));
        });
        let write_results = || {
            self.store(out.at(&indices), self.config.element, column, values);
            when(column.eq(0) & !lse.address.is_null(), || lse.at(&indices).store(summary.lse));
        };
        let write_part = || {
            self.store(partial.values_at(own_place), Float::Single, column, values);
            when(column.eq(0), || partial.level_at(own_place).store_vector(&[summary.offset, summary.log_sum]));
        };
        branch(share.is_first & share.parts.eq(1), write_results, write_part);
    }

    /// `values` are pairs, 8 columns apart from `column` on.
    fn store(&self, row: Pointer, float: Float, column: I32, values: &[F32]) {
        let (config, place) = (self.config, row.index(column, float.bytes()));
        let (dim, last_slice) = (config.padded(config.value_dim), (config.slices - 1) * config.slice());
        for (pair, further) in values.chunks(2).zip((0..).step_by(8)) {
            when(column.lt(dim as i32 - further as i32) | (last_slice + further + 8 <= dim), || {
                place.index(further, float.bytes()).store_floats(float, pair);
            });
        }
    }
}
