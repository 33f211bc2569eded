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
    Accumulator, Fragments, I32, I64, Pred, SharedMemory, SharedPointer, SharedTile, TileShape, branch, warp, when,
};

use crate::kernels::helpers::dq_convert::{CHUNK, DqAccumParameters, PANEL, ROW_BYTES};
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
    /// The two consumers take a panel each, or alternate on a single one.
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

/// A warp's work on one step's dQ.
pub struct DqStep<'a> {
    pub iteration: I32,
    /// Among the [`DqWarps`].
    pub warp: Warp,
    /// Each consumer's K.
    pub keys: [SharedTile; GROUPS],
    /// A long chain of arithmetic, so it is called while a wgmma runs.
    pub to: &'a dyn Fn() -> DqRows,
}

/// A warp's 16 rows of a panel.
#[derive(Clone, Copy)]
struct WarpPanel {
    index: I32,
    /// Among the step's queries.
    row: I32,
    /// Only this warp uses it.
    staging: SharedPointer,
    staged: Option<Stage>,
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

    /// Computes this warpgroup's panels of dQ for `step`, and adds them to dQaccum.
    pub fn reduce(&self, step: &DqStep) {
        let stage = self.pipeline.stage(step.iteration);
        let count = if self.dq_warps == DqWarps::Consumers { 1 } else { self.panels };
        when(self.takes(step, true.into()), || {
            stage.wait_full();
            for own in 0..count {
                let (panel, acc) = self.start_panel(step, own);
                let to = (step.to)();
                wgmma_wait(0);
                if own + 1 == count {
                    stage.release();
                }
                self.bulk_add(panel, &acc, to);
            }
        });
    }

    /// Likewise for a consumer, if `step` `is_due`. It also starts a later step's S, which runs while the panel is stored.
    pub fn reduce_under(&self, start_s: impl Fn(), step: &DqStep, is_due: Pred) {
        let stage = self.pipeline.stage(step.iteration);
        let with_dq = || {
            stage.wait_full();
            let (panel, acc) = self.start_panel(step, 0);
            start_s();
            let to = (step.to)();
            wgmma_wait(1);
            stage.release();
            self.bulk_add(panel, &acc, to);
        };
        branch(self.takes(step, is_due), with_dq, &start_s);
    }

    fn alternates(&self) -> bool {
        self.dq_warps == DqWarps::Consumers && self.panels < GROUPS
    }

    /// Whether the warpgroup has a panel in a `step` that `is_due`. If not, it has released the step's dS.
    fn takes(&self, step: &DqStep, is_due: Pred) -> Pred {
        let skips = (step.iteration % GROUPS).ne(step.warp.warpgroup) & self.alternates();
        // It must still wait, or it could miss a phase of the barrier.
        when(is_due & skips, || {
            let stage = self.pipeline.stage(step.iteration);
            stage.wait_full();
            stage.release();
        });
        is_due & !skips
    }

    /// The warp's part of its warpgroup's `own` panel.
    fn panel(&self, step: &DqStep, own: usize) -> WarpPanel {
        let index = if self.alternates() { 0.into() } else { step.warp.warpgroup + own };
        WarpPanel {
            index,
            row: step.warp.warp % WARPGROUP_WARPS * Accumulator::ROWS,
            staging: self.staging + (step.warp.warp + own * WARPGROUP_WARPS) * STAGING_BYTES,
            staged: self.staged.map(|staged| staged.stage(step.iteration * self.panels + index)),
        }
    }

    fn start_panel(&self, step: &DqStep, own: usize) -> (WarpPanel, Accumulator) {
        let (all, panel) = (self.shape.at(self.pipeline.stage(step.iteration).buffer), self.panel(step, own));
        let (ds, acc) =
            (|group: usize| all.rows(group * WARPGROUP_ROWS, WARPGROUP_ROWS).transposed(), Accumulator::new(PANEL));
        wgmma_batch(|| {
            wgmma(&acc, ds(0), step.keys[0].panels(panel.index, PANEL));
            wgmma_accumulate(&acc, ds(1), step.keys[1].panels(panel.index, PANEL));
        });
        (panel, acc)
    }

    /// Adds to dQaccum through the staging buffer. Stores wider than a pair would cost a move for each register.
    fn bulk_add(&self, panel: WarpPanel, acc: &Accumulator, to: DqRows) {
        const SWIZZLED: usize = 4;
        let [row, column] = Accumulator::origin();
        let (own, number) = (panel.staging + row * ROW_BYTES + column * 4, to.first.halves()[0] + row);
        let chunks: [_; SWIZZLED] = std::array::from_fn(|chunk| own + DqAccumParameters::chunk(chunk.into(), number));
        panel.staged.map_or_else(|| when(elect_one(), hopper::tma_store_commit_and_wait), Stage::wait_empty);
        warp::sync();
        for (chunk, halves) in acc.registers().chunks(4).enumerate() {
            let place = chunks[chunk % SWIZZLED] + (chunk - chunk % SWIZZLED) * 4 * CHUNK;
            halves.chunks(2).enumerate().for_each(|(half, pair)| (place + 8 * half * ROW_BYTES).store_vector(pair));
        }
        let target = self.dq_accum.row(panel.index, to.first + panel.row.widen());
        let rows = (to.count - panel.row).min(Accumulator::ROWS);
        hopper::fence_proxy_async();
        warp::sync();
        let add =
            || when(rows.gt(0) & elect_one(), || hopper::bulk_reduce_add(panel.staging, target, rows * ROW_BYTES));
        panel.staged.map_or_else(add, Stage::commit);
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
