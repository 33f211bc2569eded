//! Passing a half-finished tile to the next thread block, through scratch memory.
//!
//! The next block goes on from the very registers, so the result has the bits that one block alone would give.
//! It only ever waits for a block with a lower index, which was started before it.

use undivided_ptx::hopper::{GROUP_WARPS, Ring};
use undivided_ptx::launch::Address;
use undivided_ptx::{F32, I32, Pointer, SharedMemory, grid, parameters, spin_until, warp, when};

use super::pipeline::Worker;

parameters! {
    pub struct HandoverArguments => HandoverParameters {
        /// Room for the registers of each computing warp of each block.
        registers: Address,
        /// A word for each warpgroup of each block, zero between launches.
        flags: Address,
    }
}

#[derive(Clone, Copy)]
pub struct Handover<'a> {
    parameters: &'a HandoverParameters,
    groups: usize,
    /// A slot for each group, full once the previous block's has saved. A block resumes only once.
    pub saved: Ring,
}

impl<'a> Handover<'a> {
    /// For each group's barriers.
    pub const SHARED_BYTES: usize = 16;

    pub fn new(shared: &mut SharedMemory, parameters: &'a HandoverParameters, groups: usize) -> Self {
        let nothing = shared.take("handover", 0, 1);
        Self { parameters, groups, saved: Ring::new(shared, nothing, 0, groups, [1, 1]) }
    }

    fn each_four(&self, block: I32, worker: Worker, variables: &[F32], access: fn(Pointer, &[F32])) {
        let warp = block * (self.groups * GROUP_WARPS) + worker.warp;
        let own = self.parameters.registers.index(warp, variables.len() * 4 * warp::LANES).index(warp::lane(), 16);
        for (index, four) in variables.chunks(4).enumerate() {
            access(own.index(index, 16 * warp::LANES), four);
        }
    }

    pub fn save(&self, worker: Worker, variables: &[F32]) {
        self.each_four(grid::block(), worker, variables, Pointer::store_vector);
    }

    /// Waits for [`Self::relay`]. Save first, or each block waits for all before it.
    pub fn restore(&self, worker: Worker, variables: &[F32]) {
        self.saved.slot(worker.group).await_full();
        self.each_four(grid::block() - 1, worker, variables, Pointer::reload_into);
    }

    fn flag(&self, block: I32, group: usize) -> Pointer {
        self.parameters.flags.index(block * self.groups + group, 4)
    }

    /// One thread says that `group` has saved, after it has waited for that group.
    pub fn announce(&self, group: usize) {
        self.flag(grid::block(), group).store_release(1);
    }

    /// A warp waits until each group of the previous block has saved, and tells this block's.
    pub fn relay(&self) {
        for group in 0..self.groups {
            let flag = self.flag(grid::block() - 1, group);
            spin_until(|| flag.load_acquire().ne(0));
            warp::sync();
            self.saved.slot(group.into()).publish();
            when(warp::lane().eq(0), || flag.store(I32::from(0)));
        }
    }
}
