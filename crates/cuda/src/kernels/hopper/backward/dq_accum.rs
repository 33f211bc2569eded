//! dQ from the dK/dV kernel, as in FlashAttention-3, which saves computing S and dP a second time.
//!
//! Both consumer warpgroups store their dSᵀ in shared memory. The [`DqWarps`] compute dS·K, 64 columns at a time, and
//! add it to dQaccum with bulk reductions. Thread blocks add in any order, so dQ's last bits vary between runs, unless
//! the panels go to a warp that adds them [in order](super::dq_order).

use undivided_ptx::hopper::{
    self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one, wgmma, wgmma_accumulate, wgmma_batch,
    wgmma_wait,
};
use undivided_ptx::{
    Accumulator, F32, Fragments, I32, I64, Pointer, SharedMemory, SharedPointer, SharedTile, TileShape, warp, when,
};

use crate::kernels::helpers::dq_convert::{DqAccumParameters, PANEL, ROW_BYTES};
use crate::kernels::hopper::roles::Warp;

/// The consumer warpgroups, and the queries in a block, that this needs.
pub const GROUPS: usize = 2;
pub const QUERIES: usize = WARPGROUP_ROWS;
const STAGES: usize = 2;
const STAGING_BYTES: usize = Accumulator::ROWS * ROW_BYTES;
const PANEL_BYTES: usize = WARPGROUP_WARPS * STAGING_BYTES;

/// The warps that compute dQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DqWarps {
    /// A further warpgroup, with so many registers, takes all panels. The consumers never wait for a reduction.
    Dedicated(usize),
    /// The two consumers take a panel each, or alternate on a single one. They run a step late, so that neither waits
    /// for the other.
    Consumers,
}

impl DqWarps {
    /// The panels that have staging buffers.
    fn staged(self, panels: usize) -> usize {
        if self == Self::Consumers { GROUPS } else { panels }
    }
}

#[derive(Clone, Copy)]
pub struct DqReducer {
    pub pipeline: Pipeline,
    /// Of dSᵀ: the work tile's keys by a step's queries.
    shape: TileShape,
    staging: SharedPointer,
    /// For ordered additions: the staging buffers, a warpgroup's panel in each stage.
    pub staged: Option<Pipeline>,
    dq_accum: DqAccumParameters,
    dq_warps: DqWarps,
    panels: usize,
}

/// The queries of one step.
#[derive(Clone, Copy)]
pub struct DqRows {
    /// The first one's row in dQaccum, and the queries from there to the sequence's end.
    pub first: I64,
    pub count: I32,
}

impl DqReducer {
    pub fn bytes(dq_warps: DqWarps, panels: usize) -> usize {
        STAGES * GROUPS * WARPGROUP_ROWS * TileShape::ROW_BYTES + dq_warps.staged(panels) * PANEL_BYTES
    }

    /// `keys` is a warpgroup's tile of K. Allocate this before anything less aligned than tiles.
    pub fn new(
        shared: &mut SharedMemory,
        dq_warps: DqWarps,
        keys: TileShape,
        dq_accum: DqAccumParameters,
        is_ordered: bool,
    ) -> Self {
        let buffers = shared.take("dS", Self::bytes(dq_warps, keys.panels()), TileShape::ALIGNMENT);
        let shape = TileShape { rows: GROUPS * WARPGROUP_ROWS, columns: QUERIES, ..keys };
        let dq_groups = if dq_warps == DqWarps::Consumers { GROUPS } else { 1 };
        let arrivals = Arrivals { producers: GROUPS * WARPGROUP_WARPS, consumers: dq_groups * WARPGROUP_WARPS };
        let pipeline = Pipeline::new(shared, buffers, shape.bytes(), STAGES, arrivals);
        let (staging, panels) = (buffers + STAGES * shape.bytes(), keys.panels());
        let arrivals = Arrivals { producers: WARPGROUP_WARPS, consumers: 1 };
        let staged = is_ordered.then(|| Pipeline::new(shared, staging, PANEL_BYTES, dq_warps.staged(panels), arrivals));
        Self { pipeline, shape, staging, staged, dq_accum, dq_warps, panels }
    }

    /// Stores this warp's rows of dSᵀ.
    pub fn store_ds(&self, iteration: I32, consumer: Warp, ds: &Fragments) {
        let stage = self.pipeline.stage(iteration);
        stage.wait_empty();
        self.shape.at(stage.buffer).rows(consumer.row(), Accumulator::ROWS).store(ds);
    }

    pub fn commit(&self, iteration: I32) {
        hopper::fence_proxy_async();
        warp::sync();
        self.pipeline.stage(iteration).commit();
    }

    /// Computes this warpgroup's panels of dQ for the step at `iteration`, and adds them to dQaccum. `keys` has each
    /// consumer's K.
    pub fn reduce(&self, iteration: I32, dq_warp: Warp, keys: [SharedTile; GROUPS], to: DqRows) {
        let stage = self.pipeline.stage(iteration);
        let ds = |group: usize| self.shape.at(stage.buffer).rows(group * WARPGROUP_ROWS, WARPGROUP_ROWS).transposed();
        let gemm = |panel: I32| {
            let acc = Accumulator::new(PANEL);
            wgmma_batch(|| {
                wgmma(&acc, ds(0), keys[0].panels(panel, PANEL));
                wgmma_accumulate(&acc, ds(1), keys[1].panels(panel, PANEL));
            });
            wgmma_wait(0);
            acc
        };
        // A warp that skips this step must still wait, or it could miss a phase of the barrier.
        stage.wait_full();
        if self.dq_warps == DqWarps::Consumers && self.panels < GROUPS {
            when((iteration % GROUPS).eq(dq_warp.warpgroup), || {
                self.bulk_add(iteration, dq_warp.warp, 0.into(), &gemm(0.into()), to)
            });
            return stage.release();
        }
        let count = if self.dq_warps == DqWarps::Consumers { 1 } else { self.panels };
        for own in 0..count {
            let acc = gemm(dq_warp.warpgroup + own);
            if own + 1 == count {
                stage.release();
            }
            self.bulk_add(iteration, dq_warp.warp + own * WARPGROUP_WARPS, dq_warp.warpgroup + own, &acc, to);
        }
    }

    /// Adds a warp's 16 rows to dQaccum, through the staging buffer `stage`, which only this warp uses.
    fn bulk_add(&self, iteration: I32, stage: I32, panel: I32, acc: &Accumulator, to: DqRows) {
        let (warp_row, [row, column]) = (stage % WARPGROUP_WARPS * Accumulator::ROWS, Accumulator::origin());
        let (first, rows) = (to.first + warp_row.widen(), (to.count - warp_row).min(Accumulator::ROWS));
        let target: Pointer = self.dq_accum.row(panel, first);
        let parity = (first.halves()[0] + row) & 1;
        let chunks = |half: usize| {
            let own: Vec<F32> = acc.row(half).collect();
            let address = move |group: usize| {
                (row + 8 * half) * ROW_BYTES + DqAccumParameters::chunk(group.into(), column / 2, parity)
            };
            (0..PANEL / 16).map(move |group| (address(group), own[4 * group..][..4].to_vec()))
        };
        let staging = self.staging + stage * STAGING_BYTES;
        let staged = self.staged.map(|staged| staged.stage(iteration * self.panels + panel));
        staged.map_or_else(|| when(elect_one(), hopper::tma_store_commit_and_wait), Stage::wait_empty);
        warp::sync();
        (0..2).flat_map(chunks).for_each(|(at, four)| (staging + at).store_vector(&four));
        hopper::fence_proxy_async();
        warp::sync();
        let add = || when(rows.gt(0) & elect_one(), || hopper::bulk_reduce_add(staging, target, rows * ROW_BYTES));
        staged.map_or_else(add, Stage::commit);
    }

    /// Waits until no warpgroup still reads K for the step at `iteration`.
    pub fn wait_reduced(&self, iteration: I32) {
        self.pipeline.stage(iteration + STAGES).wait_empty();
    }

    /// Waits until the reductions have read shared memory, before the thread block exits.
    pub fn close(&self) {
        when(elect_one(), hopper::tma_store_commit_and_wait);
    }
}
