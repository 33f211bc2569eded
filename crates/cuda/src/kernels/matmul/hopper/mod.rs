//! The GEMM on Hopper: persistent and warp-specialized, with TMA and wgmma.
//!
//! 1. The producer warp runs the tile scheduler and loads k-blocks of A and B into a pipeline, running ahead into the
//!    next work tile. In a cluster of two, each thread block loads half of the tile that both need, and multicasts it.
//! 2. One to three consumer warpgroups run the mainloop, each on its own rows. In the ping-pong schedule two of them
//!    take whole tiles in turn, so that each one's epilogue runs under the other's wgmmas.
//! 3. They apply the epilogue, and store from registers or stage the result in shared memory.
//! 4. A store warp for each consumer writes the staged panels out, during the next mainloop.
//!
//! A cluster may instead [split K](cluster_split).
//!
//! In a dual GEMM, the halves of B's tile are the same rows of two weights. A thread then holds both factors of a gated
//! layer's element, and the output's tile is half as wide.
//!
//! With [groups](super::groups) the work tiles come from their offsets, and an operand may be [gathered](super::gather).
//!
//! TMA is several times slower on an out-of-bounds row. So the last tile along M or N is shifted back into the matrix,
//! and rewrites some of its neighbour's results with the same bits, unless the result replaces the residual. If the
//! matrix is smaller than a tile, the box is cut short, and the accumulators that nobody stores hold garbage.

mod cluster_split;
mod consumer;
mod producer;

use undivided_ptx::hopper::{self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, cluster};
use undivided_ptx::launch::{Address, Kernel, TensorMap};
use undivided_ptx::{
    Float, I32, Parameter, SharedTile, Target, TileShape, branch, build, grid, parameters, warp, when,
};

use self::cluster_split::ClusterSplit;
use super::epilogue::{DirectStore, Epilogue, EpilogueParameters, OutputArguments, Source};
use super::groups::{GroupArguments, GroupParameters, GroupedTiles, Grouping};
use super::raster::{RasterArguments, WorkTile};
use super::row_reduction::{ReductionArguments, ReductionParameters, RowReduction};
use super::scales::{Scaling, ScalingParameters};
use super::scheduler::Scheduler;
use super::staging::{Staged, Staging};
use super::{A, B, Coord, Layout, gather};
use crate::kernels::hopper::roles::{self, one_each};

/// How the epilogue writes the output, and in which type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Store {
    Staged(Staged),
    Direct(DirectStore),
    /// Its [`ReductionArguments`] follow those of the epilogue.
    Reduced(RowReduction),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// The types and layouts of [`A`] and [`B`]. The output's type is in `store`.
    pub elements: [Float; 2],
    pub layouts: [Layout; 2],
    pub warpgroups: usize,
    /// Whether each of two warpgroups has tiles of its own. Otherwise they cooperate on one.
    pub ping_pong: bool,
    /// 64-row tiles of each warpgroup.
    pub m_tiles: usize,
    pub block_n: usize,
    pub block_k: usize,
    pub stages: usize,
    /// Thread blocks along M and N. At most one is 2.
    pub cluster: [usize; 2],
    /// Thread blocks along K: 2 only if no others are.
    pub cluster_k: usize,
    /// Whether a warpgroup issues the next k-block's wgmmas before it waits for the previous ones.
    pub overlaps: bool,
    /// For very large K: see [`TwoLevel`](crate::kernels::parts::two_level::TwoLevel).
    pub flush_interval: Option<usize>,
    pub epilogue: Epilogue,
    pub store: Store,
    /// Its [`GroupArguments`] come before those of the epilogue.
    pub grouping: Option<Grouping>,
    /// Its arguments come between those.
    pub scaling: Scaling,
}

parameters! {
    pub struct Arguments => Parameters {
        /// A and B as stored, (batch, batch, rows, columns), with boxes of at most [`Config::loaded`].
        operands: [TensorMap; 2],
        /// The bytes that a stage's full barrier expects.
        tx_bytes: i32,
        /// Where the last tiles along M and N start: multiples of 8.
        last_row: i32,
        last_column: i32,
        /// Used only with [`Staged::tma`].
        out: TensorMap,
        raster: RasterArguments,
        /// For the [`Scheduler`], or null.
        counter: Address,
        output: OutputArguments,
    }
}

impl Config {
    pub fn tile(&self) -> [usize; 2] {
        [self.cooperating() * self.m_tiles * WARPGROUP_ROWS, self.block_n]
    }

    /// Of the output's tile.
    pub fn out_columns(&self) -> usize {
        if self.epilogue.is_dual() { self.block_n / 2 } else { self.block_n }
    }

    /// The warpgroups that work on one tile.
    fn cooperating(&self) -> usize {
        if self.ping_pong { 1 } else { self.warpgroups }
    }

    /// The columns of the partial sums, if k-blocks are promoted. Beside the accumulators, registers hold up to 192.
    pub fn promoted_columns(&self) -> Option<usize> {
        let promotes = self.scaling.promotes(self.elements[A]);
        promotes.then_some(if self.block_n > 192 { self.block_n / 2 } else { self.block_n })
    }

    pub fn cluster_blocks(&self) -> usize {
        self.multicast_blocks() * self.cluster_k
    }

    /// The thread blocks that fill each other's stages.
    pub fn multicast_blocks(&self) -> usize {
        self.cluster[0] * self.cluster[1]
    }

    /// The tile of [`A`] or [`B`] in a stage.
    fn shape(&self, operand: usize) -> TileShape {
        self.layouts[operand].shape(self.elements[operand], self.tile()[operand], self.block_k)
    }

    /// The thread blocks of a cluster that need the same tile of an operand.
    pub fn multicast(&self, operand: usize) -> usize {
        self.cluster[1 - operand]
    }

    /// The part of an operand's tile that one thread block loads.
    pub fn loaded(&self, operand: usize) -> TileShape {
        let shape = self.shape(operand);
        TileShape { rows: shape.rows / self.multicast(operand), ..shape }
    }

    pub fn gathered(&self) -> Option<usize> {
        self.grouping?.gathered
    }

    pub fn stage_bytes(&self) -> usize {
        self.shape(A).bytes() + self.shape(B).bytes()
    }

    pub fn staging_bytes(&self) -> usize {
        if let Store::Staged(staged) = self.store { staged.bytes(self.warpgroups, self.epilogue) } else { 0 }
    }

    pub fn stores_by_tma(&self) -> bool {
        matches!(self.store, Store::Staged(Staged { tma: true, .. }))
    }

    /// Whether it computes the transposed problem, bᵀ·aᵀ.
    pub fn is_transposed(&self) -> bool {
        matches!(self.store, Store::Staged(Staged { transposed: true, .. }))
    }

    pub fn name(&self) -> String {
        let ([rows, columns], [down, across]) = (self.tile(), self.cluster);
        let name = super::name("hopper", self.elements, self.layouts, [rows, columns, self.block_k]);
        let cluster = match (down * across, self.cluster_k) {
            (1, 1) => String::new(),
            (_, 1) => format!("_cluster{down}x{across}"),
            (_, deep) => format!("_cluster{down}x{across}x{deep}"),
        };
        let store = match self.store {
            Store::Staged(Staged { tma: false, .. }) => "_unaligned",
            Store::Staged(Staged { transposed: true, .. }) => "_transposed",
            Store::Direct(DirectStore { element: Float::F32, .. }) => "_f32",
            Store::Reduced(_) => "_lse",
            _ => "",
        };
        let schedule = if self.ping_pong { "_pingpong" } else { "" };
        let dual = if self.epilogue.is_dual() { "_dual" } else { "" };
        let (groups, scales, epilogue) =
            (Grouping::suffix(self.grouping), self.scaling.suffix(), self.epilogue.suffix());
        format!("{name}{cluster}{schedule}{groups}{scales}{dual}{epilogue}{store}")
    }

    pub fn build(&self) -> Kernel {
        let Self { warpgroups, stages, .. } = *self;
        build::<Arguments>(&self.name(), Target::Hopper, roles::threads(warpgroups), |parameters, shared| {
            let groups = &self.grouping.map(|_| GroupArguments::declare("_groups"));
            let scales = &self.scaling.declare(self.epilogue.is_dual());
            let sources = &self.epilogue.declare(self.stores_by_tma());
            let reduction = &matches!(self.store, Store::Reduced(_)).then(|| ReductionArguments::declare("_reduction"));
            let (rank, blocks) = (cluster::declare(self.cluster_blocks()), self.cluster_blocks());
            let buffers = shared.take("stages", stages * self.stage_bytes(), TileShape::ALIGNMENT);
            let results = shared.take("results", self.staging_bytes(), TileShape::ALIGNMENT);
            let gathering = self.gathered().map_or(0, |_| gather::WARPS);
            let producers = 1 + gathering * warp::LANES;
            let consumers = self.multicast_blocks() * self.cooperating() * WARPGROUP_WARPS;
            let arrivals = Arrivals { producers, consumers };
            let pipeline = Pipeline::new(shared, buffers, self.stage_bytes(), stages, arrivals);
            let (mut pipelines, mut maps, mut staging) = (vec![pipeline], parameters.operands.to_vec(), None);
            if let Store::Staged(staged) = self.store {
                let staging = staging.insert(Staging::new(shared, results, self, staged, parameters, sources));
                pipelines.extend(staging.pipelines());
                maps.extend(staged.tma.then_some(parameters.out));
                maps.extend(sources.all().filter_map(Source::map));
            }
            let warps = gathering.max(1) + warpgroups * (WARPGROUP_WARPS + usize::from(staging.is_some()));
            let scheduler =
                Scheduler::new(shared, parameters.counter, parameters.raster.work_tiles, (blocks, rank), warps);
            let cluster_split = (self.cluster_k > 1).then(|| ClusterSplit::new(shared, buffers, self, rank));
            pipelines.extend([scheduler.queue].into_iter().chain(cluster_split.map(|split| split.partials)));
            when(grid::thread().eq(warp::LANES), || maps.iter().for_each(|map| map.prefetch()));
            let cta = Cta {
                config: self,
                parameters,
                groups,
                scales,
                sources,
                reduction,
                rank,
                pipeline,
                staging,
                scheduler,
                cluster_split,
            };
            // The widest tiles need 232 registers for each consumer thread.
            let held = self.m_tiles * self.block_n + self.promoted_columns().unwrap_or(0);
            let producer_registers = if held > 256 { 40 } else { 56 };
            let stores = [0, 1, 2].map(|warpgroup| move || cta.store(warpgroup));
            let loads = [true, false].map(|is_producer| move || cta.load(is_producer));
            let producers: [&dyn Fn(); WARPGROUP_WARPS] = match self.gathered() {
                Some(_) => [&loads[0], &loads[1], &stores[0], &stores[1]],
                None => [&loads[0], &stores[0], &stores[1], &stores[2]],
            };
            roles::specialize(warpgroups, producer_registers, &pipelines, &[], one_each(producers), |consumer| {
                cta.compute(consumer)
            });
        })
    }
}

#[derive(Clone, Copy)]
struct Cta<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    groups: &'a Option<GroupParameters>,
    scales: &'a ScalingParameters,
    sources: &'a EpilogueParameters,
    reduction: &'a Option<ReductionParameters>,
    rank: I32,
    pipeline: Pipeline,
    staging: Option<Staging<'a>>,
    scheduler: Scheduler,
    cluster_split: Option<ClusterSplit>,
}

impl Cta<'_> {
    /// Every warp waits until all thread blocks of the cluster have initialized their barriers.
    fn join_cluster(&self) {
        if self.config.cluster_blocks() > 1 {
            cluster::arrive_relaxed();
            cluster::wait();
        }
    }

    /// Runs `body` on each of this thread block's work tiles, with its sequence number. Returns their count.
    fn for_each_work_tile(&self, is_producer: bool, body: impl FnOnce(WorkTile, I32)) -> I32 {
        let (raster, [down, across]) = (&self.parameters.raster, self.config.cluster);
        let [rows, columns] = [self.config.tile()[A], self.config.out_columns()];
        let tile = [down * rows, across * columns];
        let grouped = self.config.grouping.zip(self.groups.as_ref()).map(|(Grouping { axis, .. }, groups)| {
            hopper::griddep_wait();
            GroupedTiles::new(axis, &groups.offsets, raster, [tile[0], tile[1], self.config.block_k])
        });
        let scheduler = grouped.as_ref().map_or(self.scheduler, |tiles| self.scheduler.with_count(tiles.count));
        let decode = |index| {
            let mut work = grouped.map_or_else(|| raster.work_tile(index, tile), |tiles| tiles.work_tile(index));
            if self.cluster_split.is_some() {
                work = work.half(self.rank);
            }
            let origin = work.origin.offset(self.rank * ((down - 1) * rows), self.rank * ((across - 1) * columns));
            let Parameters { last_row, last_column, .. } = *self.parameters;
            let origin = Coord { row: origin.row.min(last_row), column: origin.column.min(last_column), ..origin };
            WorkTile { origin, ..work }
        };
        scheduler.for_each(is_producer, decode, body)
    }

    fn tiles(&self, stage: Stage) -> [SharedTile; 2] {
        [A, B].map(|operand| self.config.shape(operand).at(stage.buffer + operand * self.config.shape(A).bytes()))
    }

    /// Runs `body` on each work tile that `warpgroup` has rows of: with their origin, and with the number of such tiles
    /// before it. The others go to `skip`. Returns the count of all.
    fn for_each_own_tile(&self, warpgroup: I32, body: impl FnOnce(WorkTile, I32), skip: impl FnOnce(WorkTile)) -> I32 {
        self.for_each_work_tile(false, |work, count| match self.config.ping_pong {
            true => branch((count % 2).eq(warpgroup), || body(work, count / 2), || skip(work)),
            false => {
                let origin = work.origin.offset(warpgroup * (self.config.m_tiles * WARPGROUP_ROWS), 0);
                body(WorkTile { origin, ..work }, count)
            }
        })
    }

    fn store(&self, warpgroup: usize) {
        self.join_cluster();
        if let Some(staging) = self.staging.filter(|_| warpgroup < self.config.warpgroups) {
            let warpgroup = warpgroup.into();
            when(self.cluster_split.map_or(true.into(), |split| split.owns(warpgroup)), || {
                self.for_each_own_tile(warpgroup, |work, count| staging.store(warpgroup, count, &work), drop);
            });
        }
    }
}
