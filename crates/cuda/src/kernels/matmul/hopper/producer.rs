//! The producer warps of the Hopper GEMM: they load each k-block of A and B into the pipeline.

use undivided_core::matmul::Captured;
use undivided_ptx::hopper::{self, Barrier, Stage};
use undivided_ptx::{I32, SharedTile, ampere, for_range, when};

use super::Cta;
use crate::kernels::matmul::gather::Gather;
use crate::kernels::matmul::groups::box_at;
use crate::kernels::matmul::raster::WorkTile;
use crate::kernels::matmul::{B, Coord};

impl Cta<'_> {
    /// A second warp that gathers does only that part of the job.
    pub(super) fn load(&self, is_producer: bool) {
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
        if config.multicast_blocks() > 1 && is_producer {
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
}
