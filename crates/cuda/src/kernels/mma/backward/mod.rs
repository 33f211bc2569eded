//! Attention backward. As on Hopper, a work tile's rows (queries or keys) stay resident while blocks of columns stream
//! past, through one or two stages. Each step computes S, P, dP and dS, and accumulates the rows' gradients: see
//! [`mainloop`].
//!
//! `mma.sync` is too slow to compute the scores twice, so the dK/dV kernel can compute dQ too: its warps store dSᵀ in
//! shared memory, and add tiles of dQᵀ = Kᵀ·dSᵀ to dQaccum with atomics, whose order varies between runs.
//!
//! With wide heads a warp has registers for few rows, or for only one gradient. Then P and dS can go *via shared
//! memory*, as in FlashAttention-2: each warp accumulates a part of the head dim for more rows, and no score is
//! computed twice.

mod mainloop;

use std::array::from_fn;
use std::ops::Range;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Float, I32, SharedMemory, SharedPointer, SharedTile, Target, TileShape, parameters, warp,
};

use self::mainloop::Mainloop;
use super::global_tile::TokenArguments;
use super::{Slice, WarpLayout};
use crate::kernels::helpers::dq_convert::DqAccumArguments;
use crate::kernels::helpers::preprocess::RowStats;
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::{BlockInfo, Tiling};
use crate::kernels::parts::geometry::{QK, VO};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::tile_scheduler::{SchedulerArguments, SchedulerMode, TileScheduler};
use crate::kernels::parts::{Features, ProblemArguments};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16.
    pub dim: usize,
    pub value_dim: usize,
    pub gradients: Gradients,
    /// The gradients' columns that this launch computes, clipped to each one's width.
    pub slice: Slice,
    /// Whether it also adds to dQaccum. That needs all of dK's columns, 16-bit elements and resident rows.
    pub adds_dq: bool,
    pub layout: WarpLayout,
    /// The columns of a block, and of the chunk of it whose scores are in registers at once.
    pub columns: usize,
    pub chunk: usize,
    /// The m-tiles that each warp accumulates, if P and dS go via shared memory. The head dims must then be multiples
    /// of 16 × [`Self::dim_warps`].
    pub smem_m_tiles: Option<usize>,
    /// One or two.
    pub stages: usize,
    /// Otherwise each step reads the rows from global memory: the last resort for the widest heads on small cards.
    pub resident_rows: bool,
    /// With splits, partial gradients go to scratch in f32.
    pub mode: SchedulerMode,
    pub bias_gradient: Option<BiasGradient>,
    /// See [`mma_accumulate`]. It is 0 for 16-bit elements.
    pub in_flight: usize,
    pub features: Features,
}

parameters! {
    /// Pairs are indexed by [`QK`] and [`VO`].
    pub struct Arguments => Parameters {
        resident: [TokenArguments; 2],
        streamed: [TokenArguments; 2],
        /// With splits, the parts are stacked along the batch axis, each of `batch` entries.
        gradients: [TokenArguments; 2],
        batch: i32,
        problem: ProblemArguments,
        schedule: SchedulerArguments,
        preprocess: Address,
        bias_gradient: ScoreTensorArguments,
        dq_accum: DqAccumArguments,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: self.gradients.side(), rows: self.rows(), columns: self.columns }
    }

    pub fn via_smem(&self) -> bool {
        self.smem_m_tiles.is_some()
    }

    /// The warps that compute scores for the same rows, each in a chunk of its own.
    pub fn score_warps(&self) -> usize {
        if self.via_smem() { self.columns / self.chunk } else { 1 }
    }

    pub fn rows(&self) -> usize {
        self.layout.rows() / self.score_warps()
    }

    pub fn accumulated_m_tiles(&self) -> usize {
        self.smem_m_tiles.unwrap_or(self.layout.m_tiles)
    }

    /// The warps that accumulate the same rows. They interleave along the head dim, 16 columns each.
    pub fn dim_warps(&self) -> usize {
        self.layout.warps * self.accumulated_m_tiles() * Accumulator::ROWS / self.rows()
    }

    /// The columns that it accumulates of dQ or dK, and of dV.
    pub fn accumulated(&self) -> [Option<Range<usize>>; 2] {
        let (Slice { first, width }, dims) = (self.slice, [self.dim, self.value_dim]);
        from_fn(|at| self.gradients.wanted()[at].then(|| first..dims[at].min(first + width)))
    }

    fn shapes(&self, rows: usize) -> [TileShape; 2] {
        [self.dim, self.value_dim].map(|columns| TileShape { element: self.element, rows, columns })
    }

    /// The resident tiles. dV alone needs only K.
    fn resident_shapes(&self) -> Vec<TileShape> {
        let count = usize::from(self.resident_rows) * (1 + usize::from(self.gradients.wanted()[QK]));
        self.shapes(self.rows())[..count].to_vec()
    }

    /// The tile that warps share: dS, and via shared memory P beside it.
    fn scores_shape(&self) -> TileShape {
        let count = if self.via_smem() { self.accumulated().iter().flatten().count() } else { self.adds_dq.into() };
        TileShape { element: self.element, rows: self.rows(), columns: count * self.columns }
    }

    /// The size and count of each buffer: a block's two tiles, the tile of scores, and the queries' stats.
    fn buffers(&self) -> [[usize; 2]; 3] {
        [
            [self.shapes(self.columns).map(TileShape::bytes).iter().sum(), self.stages],
            [self.scores_shape().bytes(), if self.via_smem() { 1 } else { self.stages }],
            [self.gradients.side().pick(0, RowStats::COUNT * 4 * self.columns), self.stages],
        ]
    }

    pub fn shared_bytes(&self) -> usize {
        let resident: usize = self.resident_shapes().into_iter().map(TileShape::bytes).sum();
        resident + self.buffers().map(|[bytes, count]| bytes * count).iter().sum::<usize>()
    }

    /// A warp's tile of dQᵀ: 32 × 32, if that leaves one for every warp.
    pub fn dq_tile(&self) -> [usize; 2] {
        let suits = |&[dims, queries]: &[usize; 2]| {
            let parts = self.dim / dims * (self.columns / queries);
            self.dim.is_multiple_of(dims) && self.columns.is_multiple_of(queries) && parts >= self.layout.warps
        };
        [[32, 32], [16, 32], [32, 16]].into_iter().find(suits).unwrap_or([16, 16])
    }

    pub fn build(&self) -> Kernel {
        let name = self.gradients.side().pick("attention_backward_queries_mma", "attention_backward_keys_mma");
        undivided_ptx::build::<Arguments>(name, Target::Ampere, self.layout.threads(), |parameters, shared| {
            let cta = Cta::new(*self, parameters, shared);
            let mode = SchedulerMode { single_tile: true, ..self.mode };
            let schedule =
                TileScheduler { cache: None, parameters: &parameters.schedule, block_info: cta.block_info, mode };
            schedule.each_work_tile(|work| Mainloop::new(&cta, &work).run());
        })
    }
}

/// The shared memory of a thread block.
struct Cta<'a> {
    config: Config,
    parameters: &'a Parameters,
    block_info: BlockInfo<'a>,
    resident: Vec<SharedTile>,
    /// Of each kind in [`Config::buffers`].
    buffers: [SharedPointer; 3],
}

/// One step's buffers in shared memory.
struct Stage {
    streamed: [SharedTile; 2],
    scores_tile: SharedTile,
    stats: [SharedPointer; RowStats::COUNT],
}

impl<'a> Cta<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let block_info = BlockInfo { problem: &parameters.problem, features: config.features, tiling: config.tiling() };
        let keep = |shape: TileShape| shape.at(shared.take("rows", shape.bytes(), TileShape::ALIGNMENT));
        let resident = config.resident_shapes().into_iter().map(keep).collect();
        let buffers = config.buffers().map(|[bytes, count]| shared.take("stages", count * bytes, TileShape::ALIGNMENT));
        Self { config, parameters, block_info, resident, buffers }
    }

    /// The first row of the work tile whose scores this warp computes.
    fn scored_row(&self) -> I32 {
        warp::index() / self.config.score_warps() * self.config.layout.warp_rows()
    }

    /// The first row that this warp accumulates, and its index among the [`Config::dim_warps`].
    fn accumulated_origin(&self) -> [I32; 2] {
        let (down, across) = warp::index().div_rem(self.config.dim_warps());
        [down * (self.config.accumulated_m_tiles() * Accumulator::ROWS), across]
    }

    fn stage(&self, index: I32) -> Stage {
        let (config, shapes) = (self.config, self.config.shapes(self.config.columns));
        let offsets = config.buffers().map(|[bytes, count]| if count > 1 { index * bytes } else { 0.into() });
        let [tiles, scores_tile, stats] = from_fn(|kind| self.buffers[kind] + offsets[kind]);
        Stage {
            streamed: [shapes[QK].at(tiles), shapes[VO].at(tiles + shapes[QK].bytes())],
            scores_tile: config.scores_shape().at(scores_tile),
            stats: from_fn(|kind| stats + kind * 4 * config.columns),
        }
    }
}
