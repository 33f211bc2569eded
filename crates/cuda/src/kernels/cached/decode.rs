//! The decode kernel: [split-KV](super::split_kv) over tiles of [packed GQA heads](super::pack_gqa), on `mma.sync`.
//!
//! K and V pass through a multistage cp.async pipeline. For decoding a block is one warp, and several share an SM, so
//! one's prologue and epilogue hide under the others' copies.

use undivided_ptx::ampere::{Operand, OperandA, cp_async_commit, cp_async_wait, mma_accumulate};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{
    Accumulator, Float, Fragments, I32, Pred, SharedPointer, SharedTile, Target, TileShape, for_range, grid,
    schedule_barrier, speculative_loads, warp, when,
};

use super::cp_async::{CopyWidth, KeyStream, PageEntries, Paging, RowLoader, Source};
use super::pack_gqa::{PackedRows, PackedTile, RowState, StepElements};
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
    /// V is the first columns of K.
    pub mla: bool,
    pub copy_width: CopyWidth,
    pub paging: Paging,
    pub group: usize,
    /// A block has such warps for each slice of V's columns, and each slice computes the scores again.
    pub warp_layout: WarpLayout,
    pub slices: usize,
    /// In a step.
    pub keys: usize,
    pub stages: usize,
    /// Shared memory that a block takes even if it needs less, so that no SM gets more blocks than others.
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
        let Self { element, dim, value_dim, group, warp_layout, slices, keys, batch_invariant, features, .. } = *self;
        PackedTile { element, dim, value_dim, group, warp_layout, slices, keys, batch_invariant, features }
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
        [(self.warp_layout.rows(), dim), (self.keys, dim), (self.keys, self.slices * self.slice())]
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
            let (schedule, entries) = (tile.scheduler(parameters, false), PageEntries::none());
            // Memory would idle until the previous launch has ended, so prefetch by the lengths as they are now. If
            // that launch changes them, only the wrong keys are in L2.
            if target == Target::Hopper && self.copy_width == CopyWidth::Bytes16 {
                when(parameters.early_steps.gt(0), || {
                    speculative_loads(|| schedule.first_split(|split| self.prefetch(parameters, split, &entries)))
                });
            }
            helpers::griddep_sync(target);
            // If the guess was right, the first pages come together with the lengths.
            entries.read(&parameters.cache, self.paging);
            schedule.each_split(|split| {
                let consumer = Consumer::new((self, &tile), parameters, split, q, pipeline);
                when(split.steps[0].lt(split.steps[1]), || consumer.stream_keys(&entries));
                entries.forget();
                when(consumer.has_rows, || consumer.finish());
            });
        })
    }

    fn stream<'a>(&self, parameters: &'a Parameters, &Split { cached, kv_head, seen, .. }: &Split) -> KeyStream<'a> {
        let (Self { paging, keys, is_read_once, .. }, loader) =
            (*self, RowLoader { threads: self.warps() * warp::LANES });
        KeyStream { loader, cache: &parameters.cache, paging, keys, cached, kv_head, wanted: seen, is_read_once }
    }

    fn prefetch(&self, parameters: &Parameters, split: &Split, entries: &PageEntries) {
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

/// The registers of a warp through one split.
struct Consumer<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    split: &'a Split,
    q: SharedTile,
    pipeline: SharedPointer,
    rows: PackedRows<'a>,
    has_rows: Pred,
    m_tiles: Vec<(Softmax, RowState)>,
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
        let out = zeros(config.warp_layout.m_tiles, config.slice());
        let m_tiles: Vec<_> =
            (0..config.warp_layout.m_tiles).map(|_| (Softmax::new(&parameters.scoring), RowState::new(tile))).collect();
        for (index, (softmax, state)) in m_tiles.iter().enumerate() {
            rows.reset(index, softmax);
            rows.assign(index, state);
        }
        let accumulators = out.iter().zip(m_tiles.iter().map(|(softmax, _)| Some(softmax)));
        let two_level = TwoLevel::new(config.features.flush_interval, config.keys, accumulators);
        // Under a window the first step depends on the tile's height, which the batch chooses.
        two_level.start_at(if config.batch_invariant { split.steps[0] } else { 0.into() });
        Self { config, parameters, split, q, pipeline, rows, has_rows: rows.exist(), m_tiles, out, two_level }
    }

    /// K and V in the stage that lies `offset` bytes into the pipeline.
    fn stage(&self, offset: I32) -> [SharedTile; 2] {
        let ([_, k, v], address) = (self.config.shapes(), self.pipeline + offset);
        [k.at(address), v.at(address + if self.config.mla { 0 } else { k.bytes() })]
    }

    fn stream_keys(&self, entries: &PageEntries) {
        let (config, parameters, [first, end]) = (self.config, self.parameters, self.split.steps);
        let (Config { keys, stages, copy_width, .. }, stream) = (*config, config.stream(parameters, self.split));
        let loader = stream.loader;
        stream.look_up(first, entries);

        // The previous split's last barrier came after its last use of any tile.
        let rows: Vec<_> =
            loader.depths(self.q.shape.rows).map(|below| self.rows.query(loader.own_row() + below)).collect();
        let source =
            Source { tensor: &parameters.q, copy_width: CopyWidth::Bytes16, dim: config.tile().padded(config.dim) };
        loader.start_load(self.q, source, &rows);

        let offset = I32::variable(0);
        for_range(first, end + (stages - 1), 1, |loaded| {
            // A block mask comes without pages, so a skipped step loses no look-up.
            when(loaded.lt(end) & self.rows.is_listed(loaded), || {
                let ([k, v], pages) = (self.stage(offset.now()), stream.pages(loaded, [first, end], entries));
                stream.start_load(loaded, &pages, k, Source { tensor: &parameters.k, copy_width, dim: config.dim });
                if !config.mla {
                    stream.start_load(
                        loaded,
                        &pages,
                        v,
                        Source { tensor: &parameters.v, copy_width, dim: config.value_dim },
                    );
                }
            });
            cp_async_commit();
            // The stage that is filled next holds the oldest step.
            let next = offset + config.stage_bytes();
            offset.set(next.lt(stages * config.stage_bytes()).select(next, 0));
            let step = loaded - (stages - 1);
            when(step.ge(first), || {
                // These arrive during the wait for the keys.
                let elements = self.m_tiles.iter().map(|(_, state)| self.rows.load_elements(state, step)).collect();
                cp_async_wait(stages - 1);
                grid::sync_block();
                when(self.has_rows & self.rows.is_listed(step), || {
                    self.step(step * keys, self.stage(offset.now()), elements)
                });
                grid::sync_block();
            });
        });
    }

    fn step(&self, first_key: I32, [k, v]: [SharedTile; 2], elements: Vec<StepElements>) {
        let (Config { element, warp_layout, keys, at_once, .. }, corner) = (*self.config, self.rows.corner);
        let (scores, q) = (zeros(warp_layout.m_tiles, keys), self.q.rows(corner[0], warp_layout.warp_rows()));
        mma_accumulate(&scores, OperandA::Shared(q.into()), Operand::from(k).transposed(), at_once);

        let mut probs = Vec::new();
        for ((((softmax, state), scores), out), elements) in
            self.m_tiles.iter().zip(&scores).zip(&self.out).zip(elements)
        {
            let score = || self.rows.score(state, first_key, elements, scores);
            // With the elements' loads to wait for in the same block, ptxas loads most of Q and K at once, and spills.
            if self.config.features.loads_per_score() {
                schedule_barrier(score)
            } else {
                score()
            }
            let (rescale, rounded) = (softmax.track(scores), Fragments::new(element, keys));
            softmax.exponentiate(scores);
            rounded.round_from(scores, |_, prob| prob);
            rescale.apply(out);
            probs.push(rounded);
        }
        let values = Operand::columns(v, corner[1], self.config.slice());
        let add_values = || mma_accumulate(&self.out, OperandA::Registers(&probs), values, at_once);
        // Two m-tiles leave no registers for the V that ptxas would load during the softmax.
        if warp_layout.m_tiles == 1 {
            add_values()
        } else {
            schedule_barrier(add_values)
        }
        self.two_level.step();
    }

    fn finish(&self) {
        self.two_level.finish_tile();
        for (index, ((softmax, _), acc)) in self.m_tiles.iter().zip(&self.out).enumerate() {
            self.rows.record(index);
            self.rows.finish(index, softmax.summarize(), acc);
        }
    }
}
