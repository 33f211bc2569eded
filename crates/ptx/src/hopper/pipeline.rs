//! Producer-consumer pipelines: stages in shared memory, each with a full and an empty `mbarrier`.

use super::cluster::ClusterPointer;
use super::elect_one;
use crate::module::emit;
use crate::{I32, Pred, Register, SharedMemory, SharedPointer, spin_until, warp, when};

/// An `mbarrier`. Its phase completes when all arrivals, and all bytes that it expects, have come.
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

/// A circular buffer of stages, which producer warps fill and consumer warps read, in iterations 0, 1, 2, …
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
    /// The `stages` buffers lie end to end from `buffers`.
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

    /// One thread initializes the barriers of all `pipelines`. The block must sync before it uses them.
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

/// A [`Pipeline`]'s state in one iteration: the stage and its phase. The whole warp calls each method.
#[derive(Clone, Copy)]
pub struct Stage {
    pub buffer: SharedPointer,
    /// Among the pipeline's stages.
    pub index: I32,
    full: Barrier,
    empty: Barrier,
    parity: I32,
}

impl Stage {
    /// The producer waits until the consumers have released the stage's previous contents.
    pub fn wait_empty(self) {
        self.empty.wait(self.parity ^ 1);
    }

    /// Arrives with `expect_tx` of `bytes`, and runs `copy` in one lane to start the TMA loads that bring them.
    pub fn fill(self, bytes: impl Into<I32>, copy: impl FnOnce(Barrier)) {
        let bytes = bytes.into();
        when(elect_one(), || {
            emit!("mbarrier.arrive.expect_tx.shared::cta.b64 _, {}, {bytes};", self.full.0);
            copy(self.full);
        });
    }

    /// Like [`Self::fill`], without the arrival. The warp must then make an ordinary one: that of
    /// [`Self::commit_cp_async`] can overtake the `expect_tx`, and complete the phase before the bytes are counted.
    pub fn expect_tx(self, bytes: usize, copy: impl FnOnce(Barrier)) {
        when(elect_one(), || {
            emit!("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 {}, {bytes};", self.full.0);
            copy(self.full);
        });
    }

    /// This producer warp arrives at the full barrier. After stores by several lanes, sync the warp first.
    pub fn commit(self) {
        self.full.arrive();
    }

    /// Like [`Self::commit`], in a pipeline that counts each lane as [`Self::commit_cp_async`] does.
    pub fn commit_for_all_lanes(self) {
        emit!("@{} mbarrier.arrive.shared::cta.b64 _, {}, {};", elect_one(), self.full.0, warp::LANES);
    }

    /// This thread arrives once its [`cp.async`s](crate::ampere::cp_async) so far have landed. [`Arrivals::producers`]
    /// must count each such thread.
    pub fn commit_cp_async(self) {
        emit!("cp.async.mbarrier.arrive.noinc.shared::cta.b64 {};", self.full.0);
    }

    /// For copies that another block of the cluster starts.
    pub fn full_barrier(self) -> Barrier {
        self.full
    }

    pub fn wait_full(self) {
        self.full.wait(self.parity);
    }

    /// This consumer warp arrives at the empty barrier. After plain loads, sync the warp first.
    pub fn release(self) {
        self.empty.arrive();
    }

    /// Like [`Self::release`], in each of the cluster's `blocks`: for a stage that they fill by multicast.
    ///
    /// These arrivals can overtake the warp's plain loads from the stage, which then read its next contents. After such
    /// loads, call this under a condition on the last loaded value. A shuffle of it is not enough: ptxas may drop that.
    pub fn release_in_cluster(self, blocks: usize) {
        if blocks == 1 {
            return self.release();
        }
        let lane = warp::lane();
        emit!("@{} mbarrier.arrive.shared::cluster.b64 _, {};", lane.lt(blocks), self.empty.0.in_block(lane % blocks));
    }
}
