//! dq as a by-product of the keys' side, which saves computing the scores a second time.
//!
//! Both warpgroups put their dSᵀ in shared memory. One step later, so that neither waits for the other, each
//! multiplies all of it by one panel of the block's keys, and adds that to the f32 sums in scratch. Blocks
//! add in any order, so the last bits of dq vary between runs.

use undivided_ptx::hopper::{
    self, GROUP_ROWS, GROUP_WARPS, Ring, await_products, elected, multiply, multiply_add, start_products,
};
use undivided_ptx::{
    Accumulator, F32, Float, Fragments, I32, I64, Pointer, SharedMemory, SharedPointer, SharedTile, TileShape, warp,
    when,
};

use super::pipeline::Worker;
use crate::kernels::plain::query_sums::{PANEL, QuerySumsParameters, ROW_BYTES};

/// The warpgroups, and the queries in a block, that this works with.
pub const GROUPS: usize = 2;
pub const QUERIES: usize = GROUP_ROWS;
const STAGES: usize = 2;
const STAGING_BYTES: usize = Accumulator::ROWS * ROW_BYTES;
pub const SHARED_BYTES: usize =
    STAGES * GROUPS * GROUP_ROWS * TileShape::ROW_BYTES + GROUPS * GROUP_WARPS * STAGING_BYTES;

#[derive(Clone, Copy)]
pub struct Exchange {
    pub ring: Ring,
    /// Of dSᵀ: the block's keys by a step's queries.
    shape: TileShape,
    staging: SharedPointer,
    sums: QuerySumsParameters,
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
    /// Takes the buffers, which must be aligned like tiles.
    pub fn buffers(shared: &mut SharedMemory) -> SharedPointer {
        shared.take("exchange", SHARED_BYTES, TileShape::ALIGNMENT)
    }

    pub fn new(
        shared: &mut SharedMemory,
        buffers: SharedPointer,
        element: Float,
        sums: QuerySumsParameters,
        panels: usize,
    ) -> Self {
        let shape = TileShape { element, rows: GROUPS * GROUP_ROWS, columns: QUERIES };
        let ring = Ring::new(shared, buffers, shape.bytes(), STAGES, [GROUPS * GROUP_WARPS; 2]);
        Self { ring, shape, staging: buffers + STAGES * shape.bytes(), sums, panels }
    }

    /// Shares this warp's rows of dSᵀ.
    pub fn put(&self, turn: I32, worker: Worker, gradients: &Fragments) {
        let slot = self.ring.slot(turn);
        slot.await_empty();
        self.shape.at(slot.buffer).rows(worker.row(), Accumulator::ROWS).store(gradients);
    }

    pub fn publish(&self, turn: I32) {
        hopper::publish_shared_writes();
        warp::sync();
        self.ring.slot(turn).publish();
    }

    /// Whether each warpgroup has a panel in every step. With only one, they take it in turns.
    fn is_shared(&self) -> bool {
        self.panels == GROUPS
    }

    /// Starts this group's part of dq for the step at `turn`. `keys` is each group's tile of k.
    fn start(&self, turn: I32, worker: Worker, keys: [SharedTile; GROUPS]) -> Accumulator {
        let (slot, sum) = (self.ring.slot(turn), Accumulator::new(PANEL));
        let gradients = |group: usize| self.shape.at(slot.buffer).rows(group * GROUP_ROWS, GROUP_ROWS).transposed();
        let keys = keys.map(|tile| tile.panels(self.panel(worker), PANEL));
        start_products(|| {
            multiply(&sum, gradients(0), keys[0]);
            multiply_add(&sum, gradients(1), keys[1]);
        });
        sum
    }

    fn panel(&self, worker: Worker) -> I32 {
        if self.is_shared() { worker.group } else { 0.into() }
    }

    /// Adds a finished product to the sums.
    fn add(&self, worker: Worker, sum: &Accumulator, to: Destination) {
        let (warp_row, [row, column]) = (worker.warp % GROUP_WARPS * Accumulator::ROWS, Accumulator::origin());
        let (first, rows) = (to.first + warp_row.widen(), (to.count - warp_row).min(Accumulator::ROWS));
        let target: Pointer = self.sums.row(self.panel(worker), first);
        let parity = (first.halves()[0] + row) & 1;
        let chunks = |half: usize| {
            let own: Vec<F32> = sum.row(half).collect();
            let place = move |group: usize| {
                (row + 8 * half) * ROW_BYTES + QuerySumsParameters::chunk(group.into(), column / 2, parity)
            };
            (0..PANEL / 16).map(move |group| (place(group), own[4 * group..][..4].to_vec()))
        };
        let staging = self.staging + worker.warp * STAGING_BYTES;
        when(elected(), hopper::await_stores_read);
        warp::sync();
        (0..2).flat_map(chunks).for_each(|(at, four)| (staging + at).store_vector(&four));
        hopper::publish_shared_writes();
        warp::sync();
        when(rows.gt(0) & elected(), || hopper::add_floats(staging, target, rows * ROW_BYTES));
    }

    /// Finds this group's part of dq for the step at `turn`, and adds it to the sums.
    pub fn settle(&self, turn: I32, worker: Worker, keys: [SharedTile; GROUPS], to: Destination) {
        // The slot's phases must be seen in order by those who skip it too.
        self.ring.slot(turn).await_full();
        when((turn % GROUPS).eq(worker.group) | self.is_shared(), || {
            let sum = self.start(turn, worker, keys);
            await_products(0);
            self.add(worker, &sum, to);
        });
        self.ring.slot(turn).release();
    }

    /// Waits until no group needs the keys for the step at `turn` any longer.
    pub fn await_settled(&self, turn: I32) {
        self.ring.slot(turn + STAGES).await_empty();
    }

    /// Before the block ends.
    pub fn close(&self) {
        when(elected(), hopper::await_stores_read);
    }
}
