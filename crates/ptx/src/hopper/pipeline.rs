//! Barriers in shared memory, and rings of buffers that they guard.

use super::cluster::ClusterPointer;
use super::elect_one;
use crate::module::emit;
use crate::{I32, Pred, Register, SharedMemory, SharedPointer, spin_until, warp, when};

/// An `mbarrier`. Its phase ends when all arrivals, and all bytes that it expects, have come.
#[derive(Clone, Copy)]
pub struct Barrier(pub(crate) SharedPointer);

impl Barrier {
    const BYTES: usize = 8;

    /// The same barrier in the block of that `rank`.
    pub fn in_block(self, rank: impl Into<I32>) -> ClusterPointer {
        self.0.in_block(rank)
    }

    /// The warp arrives, once.
    fn arrive(self) {
        emit!("@{} mbarrier.arrive.shared::cta.b64 _, {};", elect_one(), self.0);
    }

    fn wait(self, parity: I32) {
        spin_until(|| Pred::compute("mbarrier.try_wait.parity.shared::cta.b64", format_args!("{}, {parity}", self.0)));
    }
}

/// Buffers that some warps fill and others read, in turns 0, 1, 2, …
#[derive(Clone, Copy)]
pub struct Pipeline {
    buffers: SharedPointer,
    buffer_bytes: usize,
    barriers: SharedPointer,
    stages: usize,
    arrivals: Arrivals,
}

/// The arrivals that complete a stage's barriers: one for each warp, unless a method of [`Stage`] says otherwise.
#[derive(Clone, Copy, Debug)]
pub struct Arrivals {
    /// At the full barrier.
    pub producers: usize,
    /// At the empty barrier.
    pub consumers: usize,
}

impl Pipeline {
    /// A ring of `stages` buffers that lie end to end from `buffers`.
    pub fn new(
        shared: &mut SharedMemory,
        buffers: SharedPointer,
        buffer_bytes: usize,
        stages: usize,
        arrivals: Arrivals,
    ) -> Self {
        let barriers = shared.take("barriers", 2 * stages * Barrier::BYTES, Barrier::BYTES);
        Self { buffers, buffer_bytes, barriers, stages, arrivals }
    }

    /// One thread sets up the barriers of all rings. The block must sync before it uses them.
    pub fn initialize(pipelines: &[Self]) {
        for pipeline in pipelines {
            let Arrivals { producers, consumers } = pipeline.arrivals;
            for index in 0..2 * pipeline.stages {
                let barrier = pipeline.barriers + index * Barrier::BYTES;
                emit!("mbarrier.init.shared::cta.b64 {barrier}, {};", [producers, consumers][index % 2]);
            }
        }
        emit!("fence.mbarrier_init.release.cluster;");
    }

    pub fn stage(self, iteration: I32) -> Stage {
        let index = iteration % self.stages;
        let full = self.barriers + index * (2 * Barrier::BYTES);
        Stage {
            buffer: self.buffers + index * self.buffer_bytes,
            index,
            full: Barrier(full),
            empty: Barrier(full + Barrier::BYTES),
            parity: (iteration / self.stages) & 1,
        }
    }
}

/// One turn of a [`Pipeline`]. Each method is for a whole warp.
#[derive(Clone, Copy)]
pub struct Stage {
    pub buffer: SharedPointer,
    /// Its place in the ring.
    pub index: I32,
    full: Barrier,
    empty: Barrier,
    parity: I32,
}

impl Stage {
    /// Waits until the readers of the buffer's previous turn have released it.
    pub fn wait_empty(self) {
        self.empty.wait(self.parity ^ 1);
    }

    /// Runs `copy` in one lane, to start copies of `bytes` in all. This warp's part is full when they have landed.
    pub fn fill(self, bytes: impl Into<I32>, copy: impl FnOnce(Barrier)) {
        let bytes = bytes.into();
        when(elect_one(), || {
            emit!("mbarrier.arrive.expect_tx.shared::cta.b64 _, {}, {bytes};", self.full.0);
            copy(self.full);
        });
    }

    /// Like [`Self::fill`], but the warp has yet to arrive. It must do so with an ordinary arrival: that of
    /// [`Self::commit_cp_async`] can overtake the `expect_tx`, and end the phase before the bytes are counted.
    pub fn expect_tx(self, bytes: usize, copy: impl FnOnce(Barrier)) {
        when(elect_one(), || {
            emit!("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 {}, {bytes};", self.full.0);
            copy(self.full);
        });
    }

    /// This warp's part is full. After stores by several lanes, sync the warp first.
    pub fn commit(self) {
        self.full.arrive();
    }

    /// Like [`Self::commit`], in a ring that counts each lane as [`Self::commit_cp_async`] does.
    pub fn commit_for_all_lanes(self) {
        emit!("@{} mbarrier.arrive.shared::cta.b64 _, {}, {};", elect_one(), self.full.0, warp::LANES);
    }

    /// This thread's part is full once the [copies](crate::ampere::cp_async) that it has started have landed. The
    /// ring must count each such thread as a filling warp.
    pub fn commit_cp_async(self) {
        emit!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 {};", self.full.0);
    }

    pub fn wait_full(self) {
        self.full.wait(self.parity);
    }

    /// This warp has read the buffer. After plain loads, sync the warp first.
    pub fn release(self) {
        self.empty.arrive();
    }

    /// Like [`Self::release`], in each of the cluster's `blocks`: for a buffer that all of them fill.
    pub fn release_in_cluster(self, blocks: usize) {
        if blocks == 1 {
            return self.release();
        }
        let lane = warp::lane();
        emit!("@{} mbarrier.arrive.shared::cluster.b64 _, {};", lane.lt(blocks), self.empty.0.in_block(lane % blocks));
    }
}
