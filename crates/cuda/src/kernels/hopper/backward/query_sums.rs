//! dq as a by-product of the keys' side, which saves computing the scores a second time.
//!
//! Both warpgroups put their dSᵀ in shared memory. The [`Adders`] multiply all of it by the block's keys, a panel at a
//! time, and add that to the f32 sums in scratch. Blocks add in any order, so the last bits of dq vary between runs.

use undivided_ptx::hopper::{
    self, Arrivals, Pipeline, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one, wgmma, wgmma_accumulate, wgmma_batch,
    wgmma_wait,
};
use undivided_ptx::{
    Accumulator, F32, Fragments, I32, I64, Pointer, SharedMemory, SharedPointer, SharedTile, TileShape, warp, when,
};

use crate::kernels::helpers::dq_convert::{DqAccumParameters, PANEL, ROW_BYTES};
use crate::kernels::hopper::roles::Warp;

/// The warpgroups, and the queries in a block, that this works with.
pub const GROUPS: usize = 2;
pub const QUERIES: usize = WARPGROUP_ROWS;
const STAGES: usize = 2;
const STAGING_BYTES: usize = Accumulator::ROWS * ROW_BYTES;

/// The warps that find dq and add it up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Adders {
    /// A further warpgroup, with so many registers, takes all panels. The others never wait for their additions.
    Apart(usize),
    /// The two take a panel each, or a single one in turns: a step late, so that neither waits for the other.
    Workers,
}

#[derive(Clone, Copy)]
pub struct Exchange {
    pub pipeline: Pipeline,
    /// Of dSᵀ: the block's keys by a step's queries.
    shape: TileShape,
    staging: SharedPointer,
    sums: DqAccumParameters,
    adders: Adders,
    panels: usize,
}

/// The queries of one step.
#[derive(Clone, Copy)]
pub struct Destination {
    /// The first one's row number, and how many exist from there on.
    pub first: I64,
    pub count: I32,
}

impl Exchange {
    pub fn bytes(adders: Adders, panels: usize) -> usize {
        let staged = if adders == Adders::Workers { GROUPS } else { panels };
        STAGES * GROUPS * WARPGROUP_ROWS * TileShape::ROW_BYTES + staged * WARPGROUP_WARPS * STAGING_BYTES
    }

    /// `keys` is a warpgroup's tile of k. Take this first of what is less aligned than tiles.
    pub fn new(shared: &mut SharedMemory, adders: Adders, keys: TileShape, sums: DqAccumParameters) -> Self {
        let buffers = shared.take("exchange", Self::bytes(adders, keys.panels()), TileShape::ALIGNMENT);
        let shape = TileShape { rows: GROUPS * WARPGROUP_ROWS, columns: QUERIES, ..keys };
        let adding = if adders == Adders::Workers { GROUPS } else { 1 };
        let pipeline = Pipeline::new(
            shared,
            buffers,
            shape.bytes(),
            STAGES,
            Arrivals { producers: GROUPS * WARPGROUP_WARPS, consumers: adding * WARPGROUP_WARPS },
        );
        Self { pipeline, shape, staging: buffers + STAGES * shape.bytes(), sums, adders, panels: keys.panels() }
    }

    /// Shares this warp's rows of dSᵀ.
    pub fn put(&self, iteration: I32, consumer: Warp, gradients: &Fragments) {
        let stage = self.pipeline.stage(iteration);
        stage.wait_empty();
        self.shape.at(stage.buffer).rows(consumer.row(), Accumulator::ROWS).store(gradients);
    }

    pub fn commit(&self, iteration: I32) {
        hopper::fence_proxy_async();
        warp::sync();
        self.pipeline.stage(iteration).commit();
    }

    /// Finds this group's panels of dq for the step at `iteration`, and adds them to the sums. `keys` is each group's k.
    pub fn settle(&self, iteration: I32, adder: Warp, keys: [SharedTile; GROUPS], to: Destination) {
        let stage = self.pipeline.stage(iteration);
        let gradients =
            |group: usize| self.shape.at(stage.buffer).rows(group * WARPGROUP_ROWS, WARPGROUP_ROWS).transposed();
        let product = |panel: I32| {
            let sum = Accumulator::new(PANEL);
            wgmma_batch(|| {
                wgmma(&sum, gradients(0), keys[0].panels(panel, PANEL));
                wgmma_accumulate(&sum, gradients(1), keys[1].panels(panel, PANEL));
            });
            wgmma_wait(0);
            sum
        };
        // The slot's phases must be seen in order by those who skip it too.
        stage.wait_full();
        if self.adders == Adders::Workers && self.panels < GROUPS {
            when((iteration % GROUPS).eq(adder.group), || self.add(adder.warp, 0.into(), &product(0.into()), to));
            return stage.release();
        }
        let count = if self.adders == Adders::Workers { 1 } else { self.panels };
        for own in 0..count {
            let sum = product(adder.group + own);
            if own + 1 == count {
                stage.release();
            }
            self.add(adder.warp + own * WARPGROUP_WARPS, adder.group + own, &sum, to);
        }
    }

    /// Adds a warp's rows of a finished product to the sums, through the buffer at `stage`, which only this warp uses.
    fn add(&self, stage: I32, panel: I32, sum: &Accumulator, to: Destination) {
        let (warp_row, [row, column]) = (stage % WARPGROUP_WARPS * Accumulator::ROWS, Accumulator::origin());
        let (first, rows) = (to.first + warp_row.widen(), (to.count - warp_row).min(Accumulator::ROWS));
        let target: Pointer = self.sums.row(panel, first);
        let parity = (first.halves()[0] + row) & 1;
        let chunks = |half: usize| {
            let own: Vec<F32> = sum.row(half).collect();
            let place = move |group: usize| {
                (row + 8 * half) * ROW_BYTES + DqAccumParameters::chunk(group.into(), column / 2, parity)
            };
            (0..PANEL / 16).map(move |group| (place(group), own[4 * group..][..4].to_vec()))
        };
        let staging = self.staging + stage * STAGING_BYTES;
        when(elect_one(), hopper::tma_store_commit_and_wait);
        warp::sync();
        (0..2).flat_map(chunks).for_each(|(at, four)| (staging + at).store_vector(&four));
        hopper::fence_proxy_async();
        warp::sync();
        when(rows.gt(0) & elect_one(), || hopper::bulk_reduce_add(staging, target, rows * ROW_BYTES));
    }

    /// Waits until no group needs the keys for the step at `iteration` any longer.
    pub fn await_settled(&self, iteration: I32) {
        self.pipeline.stage(iteration + STAGES).wait_empty();
    }

    /// Before the block ends.
    pub fn close(&self) {
        when(elect_one(), hopper::tma_store_commit_and_wait);
    }
}
