//! The matrix product on Hopper.
//!
//! Blocks are persistent. One warp loads steps of both operands into a ring of stages, and runs ahead into the next
//! tile. One to three warpgroups multiply, each its own rows. The two blocks of a cluster take neighbouring tiles: each
//! loads half of the operand that they share, into both.
//!
//! A tensor copy takes several times longer over a row that does not exist than over one that does. So the last tile
//! of a row or a column of tiles moves back into the matrix, and writes some of its neighbour's results again, with the
//! same bits. Where the matrix is smaller than a tile, the copy is cut short, and sums that nobody stores are garbage.

use undivided_ptx::hopper::{
    self, Arrivals, OperandA, OperandB, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, cluster,
};
use undivided_ptx::launch::{Address, Kernel, TensorMap};
use undivided_ptx::{
    Accumulator, Float, I32, SharedTile, Target, TileShape, build, for_range, grid, parameters, warp, when,
};

use super::order::{OrderArguments, Piece};
use super::output::{Direct, Finish, OutputArguments};
use super::scheduler::Scheduler;
use super::staging::{Staged, Staging};
use super::{Corner, Layout};
use crate::kernels::hopper::roles::{self, Warp, one_each};
use crate::kernels::parts::two_level::TwoLevel;

/// How results leave a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Exit {
    Staged(Staged),
    Direct(Direct),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    pub layouts: [Layout; 2],
    pub groups: usize,
    /// Of 64 rows, for each warpgroup.
    pub strips: usize,
    pub columns: usize,
    /// Of a step.
    pub depth: usize,
    pub stages: usize,
    /// Blocks down and across. At most one is 2.
    pub cluster: [usize; 2],
    /// Whether a warpgroup starts a step before it has waited for the last.
    pub overlaps: bool,
    /// For very deep sums: see [`TwoLevel`].
    pub flush_interval: Option<usize>,
    pub finish: Finish,
    pub exit: Exit,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Of a (batch, batch, rows, columns) as it lies, with the boxes of [`Config::loaded`] or shorter ones.
        operands: [TensorMap; 2],
        /// That arrive in a stage.
        step_bytes: i32,
        /// The row and the column at which the last tiles start: multiples of 8.
        last_corner: [i32; 2],
        /// Where the output is [`Staged::mapped`].
        out: TensorMap,
        order: OrderArguments,
        /// For the [`Scheduler`], or null.
        counter: Address,
        output: OutputArguments,
    }
}

impl Config {
    pub fn tile(&self) -> [usize; 2] {
        [self.groups * self.strips * WARPGROUP_ROWS, self.columns]
    }

    pub fn cluster_blocks(&self) -> usize {
        self.cluster[0] * self.cluster[1]
    }

    /// Of the left (0) or the right operand in a stage.
    fn shape(&self, side: usize) -> TileShape {
        self.layouts[side].shape(self.element, self.tile()[side], self.depth)
    }

    /// The blocks that have an operand's tile in common.
    pub fn sharers(&self, side: usize) -> usize {
        self.cluster[1 - side]
    }

    /// The part of an operand's tile that one block loads.
    pub fn loaded(&self, side: usize) -> TileShape {
        let shape = self.shape(side);
        TileShape { rows: shape.rows / self.sharers(side), ..shape }
    }

    pub fn stage_bytes(&self) -> usize {
        self.shape(0).bytes() + self.shape(1).bytes()
    }

    pub fn staging_bytes(&self) -> usize {
        if let Exit::Staged(staged) = self.exit { staged.bytes(self.groups) } else { 0 }
    }

    /// Whether its left operand is bᵀ, and its right aᵀ.
    pub fn is_transposed(&self) -> bool {
        matches!(self.exit, Exit::Staged(Staged { transposed: true, .. }))
    }

    pub fn name(&self) -> String {
        let ([rows, columns], [down, across]) = (self.tile(), self.cluster);
        let name = super::name("hopper", self.element, self.layouts, [rows, columns, self.depth]);
        let cluster = if down * across > 1 { format!("_cluster{down}x{across}") } else { String::new() };
        let exit = match self.exit {
            Exit::Staged(Staged { mapped: false, .. }) => "_unaligned",
            Exit::Staged(Staged { transposed: true, .. }) => "_transposed",
            Exit::Direct(Direct { element: Float::F32, .. }) => "_split",
            _ => "",
        };
        format!("{name}{cluster}{}{exit}", self.finish.suffix())
    }

    pub fn build(&self) -> Kernel {
        let Self { groups, stages, .. } = *self;
        build::<Arguments>(&self.name(), Target::Hopper, roles::threads(groups), |parameters, shared| {
            let (rank, blocks) = (cluster::declare(self.cluster_blocks()), self.cluster_blocks());
            let buffers = shared.take("stages", stages * self.stage_bytes(), TileShape::ALIGNMENT);
            let results = shared.take("results", self.staging_bytes(), TileShape::ALIGNMENT);
            let pipeline = Pipeline::new(
                shared,
                buffers,
                self.stage_bytes(),
                stages,
                Arrivals { producers: 1, consumers: blocks * groups * WARPGROUP_WARPS },
            );
            let (mut pipelines, mut maps, mut staging) = (vec![pipeline], parameters.operands.to_vec(), None);
            if let Exit::Staged(staged) = self.exit {
                let (extents, target) = ([groups, self.strips, self.columns], (parameters.out, &parameters.output));
                pipelines.push(staging.insert(staged.at((shared, results), self.element, extents, target)).pipeline);
                maps.extend(staged.mapped.then_some(parameters.out));
            }
            let warps = 1 + groups * (WARPGROUP_WARPS + usize::from(staging.is_some()));
            let scheduler = Scheduler::new(shared, parameters.counter, parameters.order.tickets, (blocks, rank), warps);
            pipelines.push(scheduler.queue);
            when(grid::thread().eq(warp::LANES), || maps.iter().for_each(|map| map.prefetch()));
            let block = Block { config: self, parameters, rank, pipeline, staging, scheduler };
            // The widest tiles need 232 registers to compute.
            let producer_registers = if self.strips * self.columns > 256 { 40 } else { 56 };
            let stores = [0, 1, 2].map(|group| move || block.store(group));
            let producers: [&dyn Fn(); WARPGROUP_WARPS] = [&|| block.load(), &stores[0], &stores[1], &stores[2]];
            roles::divide([groups, producer_registers], &pipelines, &[], one_each(producers), |consumer| {
                block.compute(consumer)
            });
        })
    }
}

#[derive(Clone, Copy)]
struct Block<'a> {
    config: &'a Config,
    parameters: &'a Parameters,
    rank: I32,
    pipeline: Pipeline,
    staging: Option<Staging<'a>>,
    scheduler: Scheduler,
}

impl Block<'_> {
    /// Every warp waits until the whole cluster's barriers are set up.
    fn join_cluster(&self) {
        if self.config.cluster_blocks() > 1 {
            cluster::arrive_relaxed();
            cluster::wait();
        }
    }

    /// Runs `body` on each of the block's pieces, with the count of those before.
    fn for_each_piece(&self, is_producer: bool, body: impl FnOnce(Piece, I32)) {
        let (order, [rows, columns], [down, across]) =
            (&self.parameters.order, self.config.tile(), self.config.cluster);
        let decode = |ticket| {
            let piece = order.piece(ticket, [down * rows, across * columns]);
            let corner = piece.corner.further(self.rank * ((down - 1) * rows), self.rank * ((across - 1) * columns));
            let [row, column] = self.parameters.last_corner;
            let corner = Corner { row: corner.row.min(row), column: corner.column.min(column), ..corner };
            Piece { corner, ..piece }
        };
        self.scheduler.for_each(is_producer, decode, body);
    }

    fn tiles(&self, stage: Stage) -> [SharedTile; 2] {
        [0, 1].map(|side| self.config.shape(side).at(stage.buffer + side * self.config.shape(0).bytes()))
    }

    fn load(&self) {
        let (config, iteration) = (self.config, I32::variable(0));
        self.join_cluster();
        self.for_each_piece(true, |Piece { corner, first_step, end_step, .. }, _| {
            hopper::griddep_launch_dependents();
            for_range(first_step, end_step, 1, |step| {
                let stage = self.pipeline.stage(iteration);
                stage.wait_empty();
                stage.fill(self.parameters.step_bytes, |done| {
                    for (side, tile) in self.tiles(stage).into_iter().enumerate() {
                        let (map, sharers, rows) =
                            (self.parameters.operands[side], config.sharers(side), config.loaded(side).rows);
                        let [row, column] =
                            config.layouts[side].place([corner.row, corner.column][side], step * config.depth);
                        let own = self.rank * ((sharers - 1) * rows);
                        let (part, place) =
                            (tile.rows(own, rows), [column, row + own, corner.batch[1], corner.batch[0]]);
                        if sharers == 1 {
                            map.load(part, &place, done)
                        } else {
                            map.multicast(part, &place, done, sharers)
                        }
                    }
                });
                iteration.set(iteration + 1);
            });
        });
        // The other block's warps release stages here, so this one must outlast them.
        if config.cluster_blocks() > 1 {
            for_range(iteration.now(), iteration + config.stages, 1, |iteration| {
                self.pipeline.stage(iteration).wait_empty()
            });
        }
    }

    /// The first element of a warpgroup's rows.
    fn corner_of(&self, piece: &Piece, group: I32) -> Corner {
        piece.corner.further(group * (self.config.strips * WARPGROUP_ROWS), 0)
    }

    fn store(&self, group: usize) {
        self.join_cluster();
        if let Some(staging) = self.staging.filter(|_| group < self.config.groups) {
            self.for_each_piece(false, |piece, count| {
                staging.empty(group.into(), count, self.corner_of(&piece, group.into()))
            });
        }
    }

    fn compute(&self, consumer: Warp) {
        let (config, output, iteration) = (self.config, &self.parameters.output, I32::variable(0));
        let sums: Vec<_> = (0..config.strips).map(|_| Accumulator::new(config.columns)).collect();
        let two_level = TwoLevel::new(config.flush_interval, config.depth, sums.iter().map(|sums| (sums, None)));
        let release = |still_running: usize| {
            hopper::wgmma_wait(still_running);
            self.pipeline.stage(iteration - (1 + still_running)).release_in_cluster(config.cluster_blocks());
        };
        let step = |is_first: bool| {
            let stage = self.pipeline.stage(iteration);
            stage.wait_full();
            self.wgmma_batch(consumer, stage, &sums, is_first);
            iteration.set(iteration + 1);
            if !(is_first && config.overlaps) {
                release(config.overlaps.into());
            }
        };
        self.join_cluster();
        self.for_each_piece(false, |piece, count| {
            let corner =
                self.corner_of(&piece, consumer.group).further(consumer.warp % WARPGROUP_WARPS * Accumulator::ROWS, 0);
            let corners = || (0..config.strips).map(|strip| corner.further(strip * WARPGROUP_ROWS, 0));
            let finisher = match config.is_transposed() {
                true => config.finish.prepare_transposed(output, corners().map(|corner| corner.row)),
                false => config.finish.prepare(output, corner.column, config.columns),
            };
            step(true);
            two_level.start_tile();
            for_range(piece.first_step + 1, piece.end_step, 1, |_| {
                step(false);
                two_level.step_after(|| hopper::wgmma_wait(0));
            });
            if config.overlaps {
                release(0);
            }
            two_level.finish_tile();
            self.staging.inspect(|staging| staging.fill(consumer, count, &sums, &finisher));
            if let Exit::Direct(direct) = config.exit {
                for (corner, sums) in corners().zip(&sums) {
                    direct.store(output, corner, piece.split, sums, &finisher);
                }
            }
        });
    }

    fn wgmma_batch(&self, consumer: Warp, stage: Stage, sums: &[Accumulator], is_first: bool) {
        let ([left, right], layouts) = (self.tiles(stage), self.config.layouts);
        let right: OperandB = if layouts[1] == Layout::Along { right.transposed().into() } else { right.into() };
        hopper::wgmma_batch(|| {
            for (strip, sums) in sums.iter().enumerate() {
                let strip = consumer.group * self.config.strips + strip;
                let left: OperandA = match layouts[0] {
                    Layout::Along => left.rows(strip * WARPGROUP_ROWS, WARPGROUP_ROWS).into(),
                    Layout::Across => left.panels(strip, WARPGROUP_ROWS).transposed().into(),
                };
                if is_first { hopper::wgmma(sums, left, right) } else { hopper::wgmma_accumulate(sums, left, right) }
            }
        });
    }
}
