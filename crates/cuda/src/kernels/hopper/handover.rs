//! Passing a half-finished tile to the next thread block, through scratch memory.
//!
//! The next block goes on from the very registers, so the result has the bits that one block alone would give.
//! It only ever waits for a block with a lower index, which was started before it.

use undivided_ptx::hopper::GROUP_WARPS;
use undivided_ptx::launch::Address;
use undivided_ptx::{F32, I32, Pointer, grid, parameters, spin_until, warp, when};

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
    pub parameters: &'a HandoverParameters,
    pub groups: usize,
    /// That a thread passes on.
    pub registers: usize,
}

impl Handover<'_> {
    /// Calls `access` for each four of `variables`, which start at register `first`.
    fn each_four(&self, block: I32, worker: Worker, first: usize, variables: &[F32], access: fn(Pointer, &[F32])) {
        let warp = block * (self.groups * GROUP_WARPS) + worker.warp;
        let own = self.parameters.registers.index(warp, self.registers * 4 * warp::LANES).index(warp::lane(), 16);
        for (four, index) in variables.chunks(4).zip(first / 4..) {
            access(own.index(index, 16 * warp::LANES), four);
        }
    }

    pub fn save(&self, worker: Worker, first: usize, variables: &[F32]) {
        self.each_four(grid::block(), worker, first, variables, Pointer::store_vector);
    }

    pub fn restore(&self, worker: Worker, first: usize, variables: &[F32]) {
        self.each_four(grid::block() - 1, worker, first, variables, Pointer::reload_into);
    }

    fn flag(&self, block: I32, group: usize) -> Pointer {
        self.parameters.flags.index(block * self.groups + group, 4)
    }

    /// One thread says that `group` has saved, after it has waited for that group.
    pub fn announce(&self, group: usize) {
        self.flag(grid::block(), group).store_release(1);
    }

    /// A warp waits until the previous block's `group` has saved.
    pub fn await_saved(&self, group: usize) {
        let flag = self.flag(grid::block() - 1, group);
        spin_until(|| flag.load_acquire().ne(0));
        warp::sync();
        when(warp::lane().eq(0), || flag.store(I32::from(0)));
    }
}
