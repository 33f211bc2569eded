//! The decode kernel: [split-KV](super::split_kv) over tiles of [packed GQA heads](super::pack_gqa), on `mma.sync`.
//!
//! K and V pass through a multistage cp.async pipeline. For decoding a block is one warp, and several share an SM, so
//! one's prologue and epilogue hide under the others' copies. An [FP8](super::fp8) cache is widened in registers.

use undivided_ptx::ampere::{Operand, OperandA, cp_async_commit, cp_async_wait, mma_accumulate};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{
    Accumulator, F32, Float, Fragments, Half, I32, Pred, SharedPointer, SharedTile, Target, TileShape, for_range, grid,
    schedule_barrier, speculative_loads, warp, when,
};

use super::cp_async::{CopyWidth, KeyStream, PageEntries, Paging, RowLoader, Source};
use super::pack_gqa::{PackedRows, PackedTile, RowState, StepElements, Sums};
use super::split_kv::Split;
use super::{Arguments, Parameters, fp8, scales};
use crate::kernels::helpers;
use crate::kernels::mma::{WarpLayout, zeros};
use crate::kernels::parts::Features;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::two_level::TwoLevel;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Of the queries and the output.
    pub element: Float,
    /// The cache's: the same, or FP8.
    pub stored: Float,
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
    /// Whether it has a mask or a bias, and all rows share those.
    pub shares_elements: bool,
    pub batch_invariant: bool,
    pub features: Features,
}

impl Config {
    pub fn tile(&self) -> PackedTile {
        let Self { element, stored, dim, value_dim, group, warp_layout, slices, keys, .. } = *self;
        let Self { batch_invariant, features, .. } = *self;
        PackedTile { element, stored, dim, value_dim, group, warp_layout, slices, keys, batch_invariant, features }
    }

    /// Whether it has 16-bit queries and an FP8 cache.
    fn widens_to_half(&self) -> bool {
        self.stored == Float::E4m3 && self.element != Float::F32
    }

    /// The type of the MMAs.
    fn operand(&self) -> Float {
        if self.widens_to_half() { Float::Half(Half::F16) } else { self.element }
    }

    fn prob_gain(&self) -> f32 {
        if self.operand() == self.element { 1.0 } else { fp8::PROB_GAIN }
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
        let of_cache = |columns| TileShape { element: self.stored, rows: self.keys, columns };
        let q = TileShape { element: self.element, rows: self.warp_layout.rows(), columns: dim };
        [q, of_cache(dim), of_cache(self.slices * self.slice())]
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
            stream.prefetch(step, &pages, &parameters.k, self.dim * self.stored.bytes());
            if !self.mla {
                stream.prefetch(step, &pages, &parameters.v, self.value_dim * self.stored.bytes());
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
    v_scale: Option<F32>,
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
        let (has_rows, v_scale) = (rows.exist(), rows.scale(scales::VALUES));
        Self { config, parameters, split, q, pipeline, rows, has_rows, m_tiles, out, two_level, v_scale }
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
        if config.widens_to_half() {
            cp_async_commit();
        }

        let (k_scale, offset) = (self.rows.scale(scales::KEYS), I32::variable(0));
        let ahead = config.shares_elements.then(|| self.rows.load_shared_elements(first));
        for_range(first, end + (stages - 1), 1, |loaded| {
            // A block mask comes without pages, so a skipped step loses no look-up.
            when(loaded.lt(end) & self.rows.is_listed(loaded), || {
                let ([k, v], pages) = (self.stage(offset.now()), stream.pages(loaded, [first, end], entries));
                stream.start_load(loaded, &pages, k, Source { tensor: &parameters.k, copy_width, dim: config.dim });
                if !config.mla {
                    let source = Source { tensor: &parameters.v, copy_width, dim: config.value_dim };
                    stream.start_load(loaded, &pages, v, source);
                }
            });
            cp_async_commit();
            // The stage that is filled next holds the oldest step.
            let next = offset + config.stage_bytes();
            offset.set(next.lt(stages * config.stage_bytes()).select(next, 0));
            let step = loaded - (stages - 1);
            if let Some(k_scale) = k_scale {
                when(step.eq(first), || self.prepare_queries(k_scale));
            }
            when(step.ge(first), || {
                // These arrive during the wait for the keys. Shared ones take few registers, and come a step ahead.
                let load =
                    |state| ahead.as_ref().map_or_else(|| self.rows.load_elements(state, step), |it| it.spread(keys));
                let elements = self.m_tiles.iter().map(|(_, state)| load(state)).collect();
                if let Some(ahead) = &ahead {
                    let next = self.rows.load_shared_elements(step + 1);
                    ahead.words().zip(next.words()).for_each(|(it, next)| it.set(next));
                }
                cp_async_wait(stages - 1);
                grid::sync_block();
                when(self.has_rows & self.rows.is_listed(step), || {
                    self.step(step * keys, self.stage(offset.now()), elements)
                });
                grid::sync_block();
            });
        });
    }

    /// Over an FP8 cache, it runs while the first keys are on their way.
    fn prepare_queries(&self, k_scale: F32) {
        let (config, corner) = (self.config, self.rows.corner);
        if !config.widens_to_half() {
            return self.m_tiles.iter().for_each(|(_, state)| state.set_factors(k_scale, None));
        }
        cp_async_wait(config.stages);
        grid::sync_block();
        let tile = |index: usize| self.q.rows(corner[0] + index * Accumulator::ROWS, Accumulator::ROWS);
        let gains_of = |index| (config.operand() != config.element).then(|| fp8::query_gains(tile(index)));
        let gains: Vec<_> = (0..self.m_tiles.len()).map(gains_of).collect();
        // The warps of all slices read the same rows.
        grid::sync_block();
        for (index, ((_, state), gains)) in self.m_tiles.iter().zip(gains).enumerate() {
            when(corner[1].eq(0), || fp8::reorder_queries(tile(index), gains));
            state.set_factors(k_scale, gains);
        }
    }

    fn step(&self, first_key: I32, [k, v]: [SharedTile; 2], elements: Vec<StepElements>) {
        let (Config { warp_layout, keys, at_once, .. }, corner) = (*self.config, self.rows.corner);
        let (scores, mut q) = (zeros(warp_layout.m_tiles, keys), self.q.rows(corner[0], warp_layout.warp_rows()));
        let (element, gain) = (self.config.operand(), self.config.prob_gain());
        q.shape.element = element;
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
            rounded.round_from(scores, |_, prob| if gain == 1.0 { prob } else { prob * gain });
            rescale.apply(out);
            probs.push(rounded);
        }
        let values = Operand::columns(v, corner[1], self.config.slice());
        let add_values = || mma_accumulate(&self.out, OperandA::Registers(&probs), values, at_once);
        // Two m-tiles leave no registers for the V that ptxas would load during the softmax, nor do wide values in FP8.
        if warp_layout.m_tiles == 1 && !(self.config.widens_to_half() && self.config.slice() > 128) {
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
            let factor = self.v_scale.map(|scale| scale * self.config.prob_gain().recip());
            self.rows.finish(index, softmax.summarize(), Sums { acc, factor, in_fours: self.config.widens_to_half() });
        }
    }
}
