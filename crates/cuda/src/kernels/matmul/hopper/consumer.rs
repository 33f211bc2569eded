//! The consumer warpgroups of the Hopper GEMM: the mainloop, and then the epilogue.
//!
//! FP8 wgmmas keep only 14 bits of a sum. So each k-block goes to fresh partial sums, which are then
//! [promoted](crate::kernels::matmul::scales) while the next warpgroup has its turn at the tensor cores. A wide tile
//! passes through the same partial sums in two parts.

use undivided_ptx::hopper::{self, OperandA, OperandB, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS};
use undivided_ptx::{Accumulator, I32, Pred, for_range, when};

use super::{Cta, Store};
use crate::kernels::hopper::roles::{PingPong, Warp};
use crate::kernels::matmul::epilogue::Access;
use crate::kernels::matmul::raster::WorkTile;
use crate::kernels::matmul::scales::{TileScales, WarpTile};
use crate::kernels::matmul::{A, B, Layout};
use crate::kernels::parts::two_level::TwoLevel;

impl Cta<'_> {
    pub(super) fn compute(&self, consumer: Warp) {
        let (config, output, iteration) = (self.config, &self.parameters.output, I32::variable(0));
        let accs: Vec<_> = (0..config.m_tiles).map(|_| Accumulator::new(config.block_n)).collect();
        let two_level = TwoLevel::new(config.flush_interval, config.block_k, accs.iter().map(|accs| (accs, None)));
        let release = |still_running: usize| {
            hopper::wgmma_wait(still_running);
            self.pipeline.stage(iteration - (1 + still_running)).release_in_cluster(config.multicast_blocks());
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
            let store = || {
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
            match self.cluster_split {
                Some(split) => split.reduce(consumer, &accs, store),
                None => store(),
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
                stage.release_in_cluster(self.config.multicast_blocks());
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
