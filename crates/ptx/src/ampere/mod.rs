//! What every GPU since Ampere has: copies that each thread starts, and products that each warp computes.

mod mma;

pub use mma::{Operand, OperandA, mma_accumulate};

use crate::module::emit;
use crate::{Accumulator, Cell, Fragments, I64, Pointer, Pred, Register, SharedPointer, SharedTile, grid};

/// Starts to copy 4 or 16 aligned `bytes`. Where `exists` is false, nothing is read and zeros are written.
pub fn cp_async(target: SharedPointer, source: Pointer, bytes: usize, exists: Pred) {
    // Only whole chunks can bypass the multiprocessor's own cache.
    let cache = if bytes == 16 { "cg" } else { "ca" };
    emit!("cp.async.{cache}.shared.global.L2::128B {target}, {source}, {bytes}, {};", (!exists).in_register());
}

/// Copies of memory that is read only once. L2 drops its lines first, and so keeps what is written or read again.
#[derive(Clone, Copy)]
pub struct EvictFirst {
    policy: I64,
}

impl EvictFirst {
    /// With `tile` as the copies must name it. ptxas 13.0 makes an illegal instruction if it can keep a part of their
    /// target in a uniform register, so the address is mixed with a zero that it takes to vary between threads.
    pub fn to(tile: SharedTile) -> (Self, SharedTile) {
        let policy = I64::compute("createpolicy.fractional.L2::evict_first.b64", "0f3F800000");
        let zero = grid::thread() & grid::blocks() >> 30;
        (Self { policy }, SharedTile { address: SharedPointer(tile.address.0 ^ zero), ..tile })
    }

    /// Like [`cp_async`], of 16 bytes.
    pub fn cp_async(self, target: SharedPointer, source: Pointer, exists: Pred) {
        let (skips, policy) = ((!exists).in_register(), self.policy);
        emit!("cp.async.cg.shared.global.L2::cache_hint.L2::128B {target}, {source}, 16, {skips}, {policy};");
    }
}

/// Waits for this thread's copies. Other threads may read them after the next barrier.
pub fn cp_async_wait_all() {
    emit!("cp.async.wait_all;");
}

/// Makes a group of the copies that this thread has started since the last.
pub fn cp_async_commit() {
    emit!("cp.async.commit_group;");
}

/// Like [`cp_async_wait_all`], for all groups but the newest `still_running`.
pub fn cp_async_wait(still_running: usize) {
    emit!("cp.async.wait_group {still_running};");
}

/// The warp stores 16 rows into `target`. In f32 their columns keep the order of fragments.
pub fn store(target: Operand, fragments: &Fragments) {
    assert!(!target.transposed, "fragments are stored as they lie");
    let [row, column] = Accumulator::origin();
    let places = [0, 1].map(|chunk| target.places(row, chunk.into(), column * 2));
    for (step, registers) in fragments.steps.iter().enumerate() {
        for (index, &register) in registers.iter().enumerate() {
            places[index / 2](index % 2 * Cell::HALVES_APART, step).store(register);
        }
    }
}
