//! Attention backward. As on Hopper, one kernel keeps rows of either side and their gradients, while blocks of the
//! other side's tokens stream past.
//!
//! Here products are too slow to compute the scores on both sides, so the keys' side can find dq as well: its warps
//! lay their dSᵀ side by side in shared memory, and add pieces of dqᵀ = kᵀ·dSᵀ to f32 sums in scratch. The order of
//! those additions varies from run to run.
//!
//! The sums of wide heads leave a warp registers for few rows, or for only one gradient. With *pooling*, warps lay all
//! their P and dS in shared memory, and each then sums some columns of more rows. No score is then found twice.

mod computing;

use std::array::from_fn;
use std::ops::Range;

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{
    Accumulator, Float, I32, SharedMemory, SharedPointer, SharedTile, Target, TileShape, parameters, warp,
};

use self::computing::Consumer;
use super::Team;
use super::tokens::TokenArguments;
use crate::kernels::helpers::dq_convert::DqAccumArguments;
use crate::kernels::helpers::preprocess::Preprocess;
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::{BlockInfo, Tiling};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::{Schedule, ScheduleArguments, Scheme};
use crate::kernels::parts::score_tensor::ScoreTensorArguments;
use crate::kernels::parts::{Features, ProblemArguments};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16.
    pub dim: usize,
    pub value_dim: usize,
    pub gradients: Gradients,
    /// The gradients' columns that this launch finds, as far as they reach: the first, and how many.
    pub slice: [usize; 2],
    /// Whether it also adds to dq. It needs dk's whole width, 16-bit elements and the rows in shared memory.
    pub adds_dq: bool,
    pub team: Team,
    /// In a block, and in the runs of it whose scores the registers hold.
    pub columns: usize,
    pub run: usize,
    /// With pooling, the strips that each warp sums. The head dims are multiples of 16 for each of [`Self::summers`].
    pub pooled_strips: Option<usize>,
    /// Buffers for blocks: one or two.
    pub stages: usize,
    /// Otherwise each step reads them from global memory: the last resort for the widest heads on small cards.
    pub keeps_rows: bool,
    /// A split tile's parts go to scratch, in f32.
    pub scheme: Scheme,
    pub bias_gradient: Option<BiasGradient>,
    /// See [`mma_accumulate`]. It is 0 for 16-bit elements.
    pub at_once: usize,
    pub features: Features,
}

parameters! {
    /// Of each pair, the first is as wide as q and k, and the second as v.
    pub struct Arguments => Parameters {
        kept: [TokenArguments; 2],
        streamed: [TokenArguments; 2],
        /// The parts of split tiles lie one after the other, each of `batch` entries.
        gradients: [TokenArguments; 2],
        batch: i32,
        problem: ProblemArguments,
        schedule: ScheduleArguments,
        preprocess: Address,
        bias_gradient: ScoreTensorArguments,
        query_sums: DqAccumArguments,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: self.gradients.side(), rows: self.rows(), columns: self.columns }
    }

    pub fn pools(&self) -> bool {
        self.pooled_strips.is_some()
    }

    /// The warps that find scores of the same rows, each in a run of its own.
    pub fn scorers(&self) -> usize {
        if self.pools() { self.columns / self.run } else { 1 }
    }

    pub fn rows(&self) -> usize {
        self.team.rows() / self.scorers()
    }

    pub fn summed_strips(&self) -> usize {
        self.pooled_strips.unwrap_or(self.team.strips)
    }

    /// The warps that sum the same rows. They take turns through the head dim, 16 columns at a time.
    pub fn summers(&self) -> usize {
        self.team.warps * self.summed_strips() * Accumulator::ROWS / self.rows()
    }

    /// The columns of dq or dk, and of dv, that it sums.
    pub fn summed(&self) -> [Option<Range<usize>>; 2] {
        let ([first, count], dims) = (self.slice, [self.dim, self.value_dim]);
        from_fn(|at| self.gradients.wanted()[at].then(|| first..dims[at].min(first + count)))
    }

    fn shapes(&self, rows: usize) -> [TileShape; 2] {
        [self.dim, self.value_dim].map(|columns| TileShape { element: self.element, rows, columns })
    }

    /// Those in shared memory. For dv alone nothing but k is kept.
    fn kept_shapes(&self) -> Vec<TileShape> {
        let count = usize::from(self.keeps_rows) * (1 + usize::from(self.gradients.wanted()[0]));
        self.shapes(self.rows())[..count].to_vec()
    }

    /// Of what the warps pass each other: dS, and with pooling P beside it.
    fn exchange_shape(&self) -> TileShape {
        let count = if self.pools() { self.summed().iter().flatten().count() } else { self.adds_dq.into() };
        TileShape { element: self.element, rows: self.rows(), columns: count * self.columns }
    }

    /// The bytes and the number of each kind of buffer: a step's two tiles, its exchange, and its queries' terms.
    fn buffers(&self) -> [[usize; 2]; 3] {
        [
            [self.shapes(self.columns).map(TileShape::bytes).iter().sum(), self.stages],
            [self.exchange_shape().bytes(), if self.pools() { 1 } else { self.stages }],
            [self.gradients.side().pick(0, Preprocess::COUNT * 4 * self.columns), self.stages],
        ]
    }

    pub fn shared_bytes(&self) -> usize {
        let kept: usize = self.kept_shapes().into_iter().map(TileShape::bytes).sum();
        kept + self.buffers().map(|[bytes, count]| bytes * count).iter().sum::<usize>()
    }

    /// The dims and the queries in a warp's piece of dqᵀ: 32 of each, if that leaves a piece for every warp.
    pub fn piece(&self) -> [usize; 2] {
        let suits = |&[dims, queries]: &[usize; 2]| {
            let pieces = self.dim / dims * (self.columns / queries);
            self.dim.is_multiple_of(dims) && self.columns.is_multiple_of(queries) && pieces >= self.team.warps
        };
        [[32, 32], [16, 32], [32, 16]].into_iter().find(suits).unwrap_or([16, 16])
    }

    pub fn build(&self) -> Kernel {
        let name = self.gradients.side().pick("attention_backward_queries_mma", "attention_backward_keys_mma");
        undivided_ptx::build::<Arguments>(name, Target::Ampere, self.team.threads(), |parameters, shared| {
            let block = Block::new(*self, parameters, shared);
            let scheme = Scheme { direct: true, ..self.scheme };
            let schedule = Schedule { parameters: &parameters.schedule, block_info: block.block_info, scheme };
            schedule.each_work_tile(|work| Consumer::new(&block, &work).run());
        })
    }
}

/// What all items of a block share.
struct Block<'a> {
    config: Config,
    parameters: &'a Parameters,
    block_info: BlockInfo<'a>,
    kept: Vec<SharedTile>,
    /// Of each kind in [`Config::buffers`].
    buffers: [SharedPointer; 3],
}

/// Where one step lies in shared memory.
struct Stage {
    streamed: [SharedTile; 2],
    exchange: SharedTile,
    terms: [SharedPointer; Preprocess::COUNT],
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let block_info = BlockInfo { problem: &parameters.problem, features: config.features, tiling: config.tiling() };
        let keep = |shape: TileShape| shape.at(shared.take("rows", shape.bytes(), TileShape::ALIGNMENT));
        let kept = config.kept_shapes().into_iter().map(keep).collect();
        let buffers = config.buffers().map(|[bytes, count]| shared.take("stages", count * bytes, TileShape::ALIGNMENT));
        Self { config, parameters, block_info, kept, buffers }
    }

    /// The tile's first row whose scores this warp finds.
    fn scored_row(&self) -> I32 {
        warp::index() / self.config.scorers() * self.config.team.warp_rows()
    }

    /// The tile's first row that this warp sums, and its place among those that do.
    fn summed_place(&self) -> [I32; 2] {
        let (down, across) = warp::index().div_rem(self.config.summers());
        [down * (self.config.summed_strips() * Accumulator::ROWS), across]
    }

    fn stage(&self, index: I32) -> Stage {
        let (config, shapes) = (self.config, self.config.shapes(self.config.columns));
        let offsets = config.buffers().map(|[bytes, count]| if count > 1 { index * bytes } else { 0.into() });
        let [tiles, exchange, terms] = from_fn(|kind| self.buffers[kind] + offsets[kind]);
        Stage {
            streamed: [shapes[0].at(tiles), shapes[1].at(tiles + shapes[0].bytes())],
            exchange: config.exchange_shape().at(exchange),
            terms: from_fn(|kind| terms + kind * 4 * config.columns),
        }
    }
}
