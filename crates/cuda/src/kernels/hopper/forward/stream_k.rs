//! Stream-K's fixup: a block passes its half-finished tile to the block that has the next run, through scratch memory.
//!
//! That block goes on from the very same registers, so the result has the bits that one block alone would give. It only
//! ever waits for an earlier work index, whose block has started, so it cannot deadlock.

use undivided_ptx::hopper::{Arrivals, Pipeline, WARPGROUP_WARPS};
use undivided_ptx::launch::Address;
use undivided_ptx::{F32, I32, Pointer, SharedMemory, parameters, spin_until, warp, when};

use crate::kernels::hopper::roles::Warp;
use crate::kernels::parts::block_info::WorkTile;

parameters! {
    pub struct StreamKArguments => StreamKParameters {
        /// Room for the registers of each consumer warp of each run.
        registers: Address,
        /// A word for each warpgroup of each run, zero between launches.
        flags: Address,
    }
}

#[derive(Clone, Copy)]
pub struct StreamK<'a> {
    parameters: &'a StreamKParameters,
    warpgroups: usize,
    /// A stage for each warpgroup, full once that of the previous run has saved.
    pub saved: Pipeline,
}

impl<'a> StreamK<'a> {
    /// For each warpgroup's barriers.
    pub const SHARED_BYTES: usize = 16;

    pub fn new(shared: &mut SharedMemory, parameters: &'a StreamKParameters, warpgroups: usize) -> Self {
        let nothing = shared.take("stream-K", 0, 1);
        let arrivals = Arrivals { producers: 1, consumers: WARPGROUP_WARPS };
        Self { parameters, warpgroups, saved: Pipeline::new(shared, nothing, 0, warpgroups, arrivals) }
    }

    fn each_four(&self, run: I32, consumer: Warp, variables: &[F32], access: fn(Pointer, &[F32])) {
        let warp = run * (self.warpgroups * WARPGROUP_WARPS) + consumer.warp;
        let own = self.parameters.registers.index(warp, variables.len() * 4 * warp::LANES).index(warp::lane(), 16);
        for (index, four) in variables.chunks(4).enumerate() {
            access(own.index(index, 16 * warp::LANES), four);
        }
    }

    pub fn save(&self, work: &WorkTile, consumer: Warp, variables: &[F32]) {
        self.each_four(work.hands_over - 1, consumer, variables, Pointer::store_vector);
    }

    /// Waits for [`Self::relay`]. Save first, or each block waits for all before it.
    pub fn restore(&self, work: &WorkTile, consumer: Warp, variables: &[F32]) {
        let stage = self.saved.stage(work.resumed * self.warpgroups + consumer.warpgroup);
        stage.wait_full();
        stage.release();
        self.each_four(work.resumes - 1, consumer, variables, Pointer::reload_into);
    }

    fn flag(&self, run: I32, warpgroup: usize) -> Pointer {
        self.parameters.flags.index(run * self.warpgroups + warpgroup, 4)
    }

    /// One thread signals that `warpgroup` has saved, after it has waited for that warpgroup.
    pub fn announce(&self, work: &WorkTile, warpgroup: usize) {
        self.flag(work.hands_over - 1, warpgroup).store_release(1);
    }

    /// A producer warp waits until each warpgroup of the previous run has saved, and tells this block's.
    pub fn relay(&self, work: &WorkTile) {
        for warpgroup in 0..self.warpgroups {
            let (flag, stage) =
                (self.flag(work.resumes - 1, warpgroup), self.saved.stage(work.resumed * self.warpgroups + warpgroup));
            spin_until(|| flag.load_acquire().ne(0));
            warp::sync();
            stage.wait_empty();
            stage.commit();
            when(warp::lane().eq(0), || flag.store(I32::from(0)));
        }
    }
}
