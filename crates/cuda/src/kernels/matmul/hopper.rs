//! The GEMM on Hopper: persistent and warp-specialized, with TMA and wgmma.
//!
//! 1. The producer warp runs the tile scheduler and loads k-blocks of A and B into a pipeline, running ahead into the
//!    next work tile. In a cluster of two, each thread block loads half of the tile that both need, and multicasts it.
//! 2. One to three consumer warpgroups run the mainloop, each on its own rows. In the ping-pong schedule two of them
//!    take whole tiles in turn, so that each one's epilogue runs under the other's wgmmas.
//! 3. They apply the epilogue, and store from registers or stage the result in shared memory.
//! 4. A store warp for each consumer writes the staged panels out, during the next mainloop.
//!
//! In a dual GEMM, the halves of B's tile are the same rows of two weights. A thread then holds both factors of a gated
//! layer's element, and the output's tile is half as wide.
//!
//! FP8 wgmmas keep only 14 bits of a sum. So each k-block goes to fresh partial sums, which are then
//! [promoted](super::scales) while the next warpgroup has its turn at the tensor cores. A wide tile passes through the
//! same partial sums in two parts.
//!
//! With [groups](super::groups) the work tiles come from their offsets, and an operand may be [gathered](super::gather).
//!
//! TMA is several times slower on an out-of-bounds row. So the last tile along M or N is shifted back into the matrix,
//! and rewrites some of its neighbour's results with the same bits, unless the result replaces the residual. If the
//! matrix is smaller than a tile, the box is cut short, and the accumulators that nobody stores hold garbage.

use undivided_core::matmul::Captured;
use undivided_ptx::hopper::{
    self, Arrivals, Barrier, OperandA, OperandB, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, cluster,
};
use undivided_ptx::launch::{Address, Kernel, TensorMap};
use undivided_ptx::{
    Accumulator, Float, I32, Parameter, Pred, SharedTile, Target, TileShape, ampere, branch, build, for_range, grid,
    parameters, warp, when,
};

use super::epilogue::{Access, DirectStore, Epilogue, EpilogueParameters, OutputArguments, Source};
use super::gather::{self, Gather};
use super::groups::{GroupArguments, GroupParameters, GroupedTiles, Grouping, box_at};
use super::raster::{RasterArguments, WorkTile};
use super::row_reduction::{ReductionArguments, ReductionParameters, RowReduction};
use super::scales::{Scaling, ScalingParameters, TileScales, WarpTile};
use super::scheduler::Scheduler;
use super::staging::{Staged, Staging};
use super::{A, B, Coord, Layout};
use crate::kernels::hopper::roles::{self, PingPong, Warp, one_each};
use crate::kernels::parts::two_level::TwoLevel;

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
    /// Whether a warpgroup issues the next k-block's wgmmas before it waits for the previous ones.
    pub overlaps: bool,
    /// For very large K: see [`TwoLevel`].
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
        let promotes = self.elements[A] == Float::E4m3 || self.scaling.varies_along_k();
        promotes.then_some(if self.block_n > 192 { self.block_n / 2 } else { self.block_n })
    }

    pub fn cluster_blocks(&self) -> usize {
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
        let cluster = if down * across > 1 { format!("_cluster{down}x{across}") } else { String::new() };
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
            let arrivals = Arrivals { producers, consumers: blocks * self.cooperating() * WARPGROUP_WARPS };
            let pipeline = Pipeline::new(shared, buffers, self.stage_bytes(), stages, arrivals);
            let (mut pipelines, mut maps, mut staging) = (vec![pipeline], parameters.operands.to_vec(), None);
            if let Store::Staged(staged) = self.store {
                pipelines.extend(
                    staging.insert(Staging::new(shared, results, self, staged, parameters, sources)).pipelines(),
                );
                maps.extend(
                    staged.tma.then_some(parameters.out).into_iter().chain(sources.all().filter_map(Source::map)),
                );
            }
            let warps = gathering.max(1) + warpgroups * (WARPGROUP_WARPS + usize::from(staging.is_some()));
            let scheduler =
                Scheduler::new(shared, parameters.counter, parameters.raster.work_tiles, (blocks, rank), warps);
            pipelines.push(scheduler.queue);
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
            let work = grouped.map_or_else(|| raster.work_tile(index, tile), |tiles| tiles.work_tile(index));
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

    /// The producer warp's job. A second warp that gathers does only that part of it.
    fn load(&self, is_producer: bool) {
        let (config, iteration) = (self.config, I32::variable(0));
        self.join_cluster();
        self.for_each_work_tile(is_producer, |work, _| {
            hopper::griddep_launch_dependents();
            let gathered = config.gathered().zip(self.groups.as_ref());
            let gather = gathered.map(|(operand, groups)| (operand, Gather::new(config, groups, operand, work)));
            for_range(work.first_k_block, work.end_k_block, 1, |k_block| {
                let stage = self.pipeline.stage(iteration);
                stage.wait_empty();
                if is_producer {
                    stage.fill(self.parameters.tx_bytes, |done| self.load_by_tma(stage, &work, k_block, done));
                }
                gather.as_ref().inspect(|(operand, gather)| gather.load(stage, self.tiles(stage)[*operand], k_block));
                iteration.set(iteration + 1);
            });
        });
        config.gathered().inspect(|_| ampere::cp_async_wait_all());
        // The peer's consumers arrive at this thread block's barriers, so it must not exit before them.
        if config.cluster_blocks() > 1 && is_producer {
            for_range(iteration.now(), iteration + config.stages, 1, |iteration| {
                self.pipeline.stage(iteration).wait_empty()
            });
        }
    }

    fn load_by_tma(&self, stage: Stage, work: &WorkTile, k_block: I32, done: Barrier) {
        let (config, origin) = (self.config, work.origin);
        for (operand, tile) in self.tiles(stage).into_iter().enumerate() {
            if operand == B && config.epilogue.is_dual() {
                self.load_both_weights(tile, origin, k_block, done);
            } else if config.gathered() != Some(operand) {
                let (map, peers, rows) =
                    (self.parameters.operands[operand], config.multicast(operand), config.loaded(operand).rows);
                let [row, column] = config.layouts[operand]
                    .place([origin.row, origin.column][operand], work.k(k_block, config.block_k));
                let own = self.rank * ((peers - 1) * rows);
                let (part, place) = (tile.rows(own, rows), box_at([column, row + own], origin.batch, work.k_end()));
                if peers == 1 { map.load(part, &place, done) } else { map.multicast(part, &place, done, peers) }
            }
        }
    }

    /// The weights are K-major. Where B is multicast, each thread block loads one.
    fn load_both_weights(&self, tile: SharedTile, origin: Coord, k_block: I32, done: Barrier) {
        let (config, rows) = (self.config, self.config.out_columns());
        let place = [k_block * config.block_k, origin.column, origin.batch[1], origin.batch[0]];
        for (half, map) in
            [self.parameters.operands[B]].into_iter().chain(self.sources.of(Captured::Gate).map()).enumerate()
        {
            match (config.multicast(B), tile.rows(half * rows, rows)) {
                (1, part) => map.load(part, &place, done),
                (peers, part) => when(self.rank.eq(half), || map.multicast(part, &place, done, peers)),
            }
        }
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
            self.for_each_own_tile(warpgroup, |work, count| staging.store(warpgroup, count, &work), drop);
        }
    }

    fn compute(&self, consumer: Warp) {
        let (config, output, iteration) = (self.config, &self.parameters.output, I32::variable(0));
        let accs: Vec<_> = (0..config.m_tiles).map(|_| Accumulator::new(config.block_n)).collect();
        let two_level = TwoLevel::new(config.flush_interval, config.block_k, accs.iter().map(|accs| (accs, None)));
        let release = |still_running: usize| {
            hopper::wgmma_wait(still_running);
            self.pipeline.stage(iteration - (1 + still_running)).release_in_cluster(config.cluster_blocks());
        };
        let k_block = |is_first: bool| {
            let stage = self.full_stage(iteration);
            hopper::wgmma_batch(|| {
                for (m_tile, accs) in accs.iter().enumerate() {
                    let (left, right) = self.operands(consumer, stage, m_tile, 0, config.block_n);
                    if is_first {
                        hopper::wgmma(accs, left, right)
                    } else {
                        hopper::wgmma_accumulate(accs, left, right)
                    }
                }
            });
            iteration.set(iteration + 1);
            if !(is_first && config.overlaps) {
                release(config.overlaps.into());
            }
        };
        self.join_cluster();
        let takes_turns = config.ping_pong || config.promoted_columns().is_some();
        let turns = PingPong::new(if takes_turns { config.warpgroups } else { 1 }, consumer);
        let columns = config.out_columns();
        let (sums, gates): (Vec<_>, _) =
            accs.iter().map(|accs| (accs.part(0, columns), accs.part(columns, config.block_n - columns))).unzip();
        let multiply = |work: WorkTile, count| {
            let origin = work.origin.offset(consumer.warp % WARPGROUP_WARPS * Accumulator::ROWS, 0);
            let origins: Vec<_> = (0..config.m_tiles).map(|m_tile| origin.offset(m_tile * WARPGROUP_ROWS, 0)).collect();
            let rows = work.row_end().unwrap_or(output.rows);
            let extents = if config.is_transposed() { [output.columns, rows] } else { [rows, output.columns] };
            let prepare = || config.epilogue.prepare(self.sources, extents, origins.clone(), columns);
            // Beside partial sums, registers hold only one of the epilogue's vectors through the mainloop.
            let vectors = config.epilogue.with_access(&[Access::ByRow, Access::ByColumn]).len();
            let prepared = (config.promoted_columns().is_none() || vectors < 2).then(prepare);
            let gather = self.groups.as_ref().filter(|_| config.gathered() == Some(A));
            let tile = WarpTile { work, block_k: config.block_k, origins: &origins, columns, extents, gather };
            let scales = TileScales::new(config.scaling, self.scales, &tile);
            if let Some(width) = config.promoted_columns() {
                let partial = Accumulator::new(width);
                accs.iter().for_each(Accumulator::clear);
                self.full_stage(iteration);
                for_range(work.first_k_block, work.end_k_block, 1, |k_block| {
                    let is_last = k_block.ge(work.end_k_block - 1);
                    self.promote(consumer, (k_block, iteration, is_last), turns, (&accs, &partial), &scales);
                    iteration.set(iteration + 1);
                });
            } else {
                turns.in_turn(|| {
                    k_block(true);
                    two_level.start_tile();
                    for_range(work.first_k_block + 1, work.end_k_block, 1, |_| {
                        k_block(false);
                        two_level.step_after(|| hopper::wgmma_wait(0));
                    });
                });
                if config.overlaps {
                    release(0);
                }
                two_level.finish_tile();
            }
            let tile_epilogue = prepared.unwrap_or_else(prepare).with_gates(gates);
            scales.finish(&accs);
            self.staging.inspect(|staging| staging.write(consumer, count, &sums, &tile_epilogue));
            if let Store::Direct(direct) = config.store {
                direct.store(output, work.split, &sums, &tile_epilogue);
            }
            if let (Store::Reduced(reduction), Some(parameters)) = (config.store, self.reduction) {
                for (m_tile, accs) in origins.into_iter().enumerate().zip(&accs) {
                    reduction.store((parameters, output), m_tile, accs, &tile_epilogue);
                }
            }
        };
        let skip = |work: WorkTile| iteration.set(iteration + (work.end_k_block - work.first_k_block));
        let tiles = self.for_each_own_tile(consumer.warpgroup, multiply, skip);
        if config.ping_pong {
            // Both must have had as many turns.
            when((tiles & consumer.warpgroup).eq(1), || turns.in_turn(|| {}));
        }
        turns.close();
    }

    fn full_stage(&self, iteration: I32) -> Stage {
        let stage = self.pipeline.stage(iteration);
        stage.wait_full();
        // cp.async writes through the generic proxy.
        self.config.gathered().inspect(|_| hopper::fence_proxy_async());
        stage
    }

    /// One k-block through the `partial` sums, a part of the tile at a time. Its stage is full, and so is the next one's
    /// on return. A warpgroup's time between wgmmas bounds the kernel, so all but the promotion runs under them.
    fn promote(
        &self,
        consumer: Warp,
        (k_block, iteration, is_last): (I32, I32, Pred),
        turns: PingPong,
        (accs, partial): (&[Accumulator], &Accumulator),
        scales: &TileScales,
    ) {
        let (width, block_n, stage) = (partial.columns(), self.config.block_n, self.pipeline.stage(iteration));
        for (m_tile, first) in
            (0..accs.len()).flat_map(|m_tile| (0..block_n).step_by(width).map(move |it| (m_tile, it)))
        {
            let (left, right) = self.operands(consumer, stage, m_tile, first, width);
            turns.in_turn(|| hopper::wgmma_batch(|| hopper::wgmma(partial, left, right)));
            if (m_tile, first) == (0, 0) {
                scales.advance(k_block);
            }
            let promote = scales.promotion(m_tile, first, width);
            let ends_stage = (m_tile + 1, first + width) == (accs.len(), block_n);
            if ends_stage {
                // This loop also keeps ptxas from moving the scales' shuffles behind the wait.
                self.full_stage(is_last.select(iteration, iteration + 1));
            }
            hopper::wgmma_wait(0);
            if ends_stage {
                stage.release_in_cluster(self.config.cluster_blocks());
            }
            promote(&accs[m_tile].part(first, width), partial);
        }
    }

    /// For `count` of an m-tile's columns from `first`. Only a K-major B can be cut.
    fn operands(
        &self,
        consumer: Warp,
        stage: Stage,
        m_tile: usize,
        first: usize,
        count: usize,
    ) -> (OperandA<'static>, OperandB) {
        let ([left, right], layouts) = (self.tiles(stage), self.config.layouts);
        let m_tile = consumer.warpgroup * (if self.config.ping_pong { 0 } else { self.config.m_tiles }) + m_tile;
        let left = match layouts[A] {
            Layout::KMajor => left.rows(m_tile * WARPGROUP_ROWS, WARPGROUP_ROWS).into(),
            Layout::MnMajor => left.panels(m_tile, WARPGROUP_ROWS).transposed().into(),
        };
        (left, if layouts[B] == Layout::KMajor { right.rows(first, count).transposed().into() } else { right.into() })
    }
}
