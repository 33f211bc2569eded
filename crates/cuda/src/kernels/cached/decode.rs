//! The main kernel: tiles of queries against the keys of a block's run.
//!
//! Keys and values pass through a ring of stages, all of which are on their way while the block waits. For decoding a
//! block is one warp, and several share a multiprocessor, so one's start and end hide under the others' copies.

use undivided_ptx::ampere::{Operand, OperandA, cp_async_commit, cp_async_wait, mma_accumulate};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{
    Accumulator, Float, Fragments, I32, Pred, SharedPointer, SharedTile, Target, TileShape, for_range, grid,
    schedule_barrier, speculative_loads, warp, when,
};

use super::loading::{Entries, Grain, KeyStream, Loader, Paging, Source};
use super::pack_gqa::{PackedRows, PackedTile, RowState};
use super::split_kv::Split;
use super::{Arguments, Parameters};
use crate::kernels::helpers;
use crate::kernels::mma::{WarpLayout, zeros};
use crate::kernels::parts::Features;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::two_level::TwoLevel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub dim: usize,
    pub value_dim: usize,
    /// The values are read from the keys' tile.
    pub mla: bool,
    pub grain: Grain,
    pub paging: Paging,
    pub group: usize,
    /// A block has such a team for each slice of the values' columns, and each finds the scores for itself.
    pub team: WarpLayout,
    pub slices: usize,
    /// In a step.
    pub keys: usize,
    pub stages: usize,
    /// Shared memory that a block takes even if it needs less, so that no multiprocessor gets more blocks than others.
    pub least_bytes: usize,
    /// See [`mma_accumulate`].
    pub at_once: usize,
    /// See [`EvictFirst`](undivided_ptx::ampere::EvictFirst).
    pub is_read_once: bool,
    pub batch_invariant: bool,
    pub features: Features,
}

impl Config {
    pub fn tile(&self) -> PackedTile {
        let Self { element, dim, value_dim, group, team, slices, keys, batch_invariant, features, .. } = *self;
        PackedTile { element, dim, value_dim, group, team, slices, keys, batch_invariant, features }
    }

    pub fn warps(&self) -> usize {
        self.tile().warps()
    }

    pub fn slice(&self) -> usize {
        self.tile().slice()
    }

    /// Of queries, keys and values.
    pub fn shapes(&self) -> [TileShape; 3] {
        let dim = self.dim.next_multiple_of(16);
        [(self.team.rows(), dim), (self.keys, dim), (self.keys, self.slices * self.slice())]
            .map(|(rows, columns)| TileShape { element: self.element, rows, columns })
    }

    pub fn stage_bytes(&self) -> usize {
        let [_, k, v] = self.shapes();
        k.bytes() + if self.mla { 0 } else { v.bytes() }
    }

    pub fn shared_bytes(&self) -> usize {
        self.shapes()[0].bytes() + self.stages * self.stage_bytes()
    }

    pub fn build(&self, target: Target) -> Kernel {
        let (tile, threads) = (self.tile(), self.warps() * warp::LANES);
        undivided_ptx::build::<Arguments>("attention_cached", target, threads, |parameters, shared| {
            let q = self.shapes()[0].at(shared.take("queries", self.shapes()[0].bytes(), TileShape::ALIGNMENT));
            let pipeline = shared.take("keys and values", self.stages * self.stage_bytes(), TileShape::ALIGNMENT);
            shared.take("unused", self.least_bytes.saturating_sub(self.shared_bytes()), 1);
            let (schedule, entries) = (tile.scheduler(parameters, false), Entries::none());
            // Memory would idle until the previous launch has ended. That seldom changes a length, and if it does,
            // only the wrong keys are warm.
            if target == Target::Hopper && self.grain == Grain::Chunks {
                when(parameters.early_steps.gt(0), || {
                    speculative_loads(|| schedule.first_split(|split| self.prefetch(parameters, split, &entries)))
                });
            }
            helpers::griddep_sync(target);
            // If the guess was right, the first pages come together with the lengths.
            entries.read(&parameters.cache, self.paging);
            schedule.each_split(|split| {
                let computation = Consumer::new((self, &tile), parameters, split, q, pipeline);
                when(split.steps[0].lt(split.steps[1]), || computation.stream_keys(&entries));
                entries.forget();
                when(computation.has_rows, || computation.finish());
            });
        })
    }

    fn stream<'a>(&self, parameters: &'a Parameters, &Split { located, kv_head, seen, .. }: &Split) -> KeyStream<'a> {
        let (Self { paging, keys, is_read_once, .. }, loader) = (*self, Loader { threads: self.warps() * warp::LANES });
        KeyStream { loader, cache: &parameters.cache, paging, keys, located, kv_head, wanted: seen, is_read_once }
    }

    fn prefetch(&self, parameters: &Parameters, split: &Split, entries: &Entries) {
        let (stream, [first, end]) = (self.stream(parameters, split), split.steps);
        let end = end.min(first + parameters.early_steps);
        when(first.lt(end), || stream.look_up(first, entries));
        for_range(first, end, 1, |step| {
            let pages = stream.pages(step, [first, end], entries);
            stream.prefetch(step, &pages, &parameters.k, self.dim * self.element.bytes());
            if !self.mla {
                stream.prefetch(step, &pages, &parameters.v, self.value_dim * self.element.bytes());
            }
        });
    }
}

/// The registers of a warp through one piece.
struct Consumer<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    split: &'a Split,
    q: SharedTile,
    pipeline: SharedPointer,
    rows: PackedRows<'a>,
    has_rows: Pred,
    strips: Vec<(Softmax, RowState)>,
    out: Vec<Accumulator>,
    two_level: TwoLevel,
}

impl<'a> Consumer<'a> {
    fn new(
        (config, tile): (&'a Config, &'a PackedTile),
        parameters: &'a Parameters,
        split: &'a Split,
        q: SharedTile,
        pipeline: SharedPointer,
    ) -> Self {
        let rows = PackedRows::new(tile, parameters, split, warp::index());
        let out = zeros(config.team.m_tiles, config.slice());
        let strips: Vec<_> =
            (0..config.team.m_tiles).map(|_| (Softmax::new(&parameters.scoring), RowState::new(tile))).collect();
        for (index, (softmax, state)) in strips.iter().enumerate() {
            rows.reset(index, softmax);
            rows.assign(index, state);
        }
        let accumulators = out.iter().zip(strips.iter().map(|(softmax, _)| Some(softmax)));
        let two_level = TwoLevel::new(config.features.flush_interval, config.keys, accumulators);
        two_level.start_tile();
        Self { config, parameters, split, q, pipeline, rows, has_rows: rows.exist(), strips, out, two_level }
    }

    /// The keys and the values in the stage that lies `offset` bytes into the ring.
    fn stage(&self, offset: I32) -> [SharedTile; 2] {
        let ([_, k, v], address) = (self.config.shapes(), self.pipeline + offset);
        [k.at(address), v.at(address + if self.config.mla { 0 } else { k.bytes() })]
    }

    fn stream_keys(&self, entries: &Entries) {
        let (config, parameters, [first, end]) = (self.config, self.parameters, self.split.steps);
        let (Config { keys, stages, grain, .. }, stream) = (*config, config.stream(parameters, self.split));
        let loader = stream.loader;
        stream.look_up(first, entries);

        // The previous piece's last barrier came after its last use of any tile.
        let rows: Vec<_> =
            loader.depths(self.q.shape.rows).map(|below| self.rows.query(loader.own_row() + below)).collect();
        let source = Source { tensor: &parameters.q, grain: Grain::Chunks, dim: config.tile().padded(config.dim) };
        loader.start_load(self.q, source, &rows);

        let offset = I32::variable(0);
        for_range(first, end + (stages - 1), 1, |loaded| {
            when(loaded.lt(end), || {
                let ([k, v], pages) = (self.stage(offset.now()), stream.pages(loaded, [first, end], entries));
                stream.start_load(loaded, &pages, k, Source { tensor: &parameters.k, grain, dim: config.dim });
                if !config.mla {
                    stream.start_load(
                        loaded,
                        &pages,
                        v,
                        Source { tensor: &parameters.v, grain, dim: config.value_dim },
                    );
                }
            });
            cp_async_commit();
            // The stage that is filled next holds the oldest step.
            let next = offset + config.stage_bytes();
            offset.set(next.lt(stages * config.stage_bytes()).select(next, 0));
            let step = loaded - (stages - 1);
            when(step.ge(first), || {
                cp_async_wait(stages - 1);
                grid::sync_block();
                when(self.has_rows, || self.step(step * keys, self.stage(offset.now())));
                grid::sync_block();
            });
        });
    }

    fn step(&self, first_key: I32, [k, v]: [SharedTile; 2]) {
        let (Config { element, team, keys, at_once, .. }, corner) = (*self.config, self.rows.corner);
        let (scores, q) = (zeros(team.m_tiles, keys), self.q.rows(corner[0], team.warp_rows()));
        mma_accumulate(&scores, OperandA::Shared(q.into()), Operand::from(k).transposed(), at_once);

        let mut weights = Vec::new();
        for (((softmax, state), scores), out) in self.strips.iter().zip(&scores).zip(&self.out) {
            self.rows.score(state, first_key, scores);
            let (rescale, rounded) = (softmax.track(scores), Fragments::new(element, keys));
            softmax.weigh(scores);
            rounded.round_from(scores, |_, weight| weight);
            rescale.apply(out);
            weights.push(rounded);
        }
        let values = Operand::columns(v, corner[1], self.config.slice());
        let add_values = || mma_accumulate(&self.out, OperandA::Registers(&weights), values, at_once);
        // Two strips have no registers for the values that the assembler would load during the softmax.
        if team.m_tiles == 1 {
            add_values()
        } else {
            schedule_barrier(add_values)
        }
        self.two_level.step();
    }

    fn finish(&self) {
        self.two_level.finish_tile();
        for (index, ((softmax, _), sums)) in self.strips.iter().zip(&self.out).enumerate() {
            self.rows.record(index);
            self.rows.finish(index, softmax.summarize(), sums);
        }
    }
}
