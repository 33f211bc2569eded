//! What every GPU since Ampere has: `cp.async` and `mma.sync`.

mod mma;
mod widening;

pub use mma::{Operand, OperandA, mma_accumulate};
pub use widening::reorder_for_fp8;

use crate::module::emit;
use crate::{Accumulator, Cell, Fragments, I64, Pointer, Pred, Register, SharedPointer, SharedTile, grid};

/// Starts to copy 4 or 16 aligned `bytes`. Where `exists` is false, it reads nothing and fills with zeros.
pub fn cp_async(target: SharedPointer, source: Pointer, bytes: usize, exists: Pred) {
    // Only 16-byte copies can bypass L1.
    let cache = if bytes == 16 { "cg" } else { "ca" };
    emit!("cp.async.{cache}.shared.global.L2::128B {target}, {source}, {bytes}, {};", (!exists).in_register());
}

/// `cp.async` with L2's evict-first policy, for data that is read once: L2 then keeps what is written or read again.
#[derive(Clone, Copy)]
pub struct EvictFirst {
    policy: I64,
}

impl EvictFirst {
    /// Returns the policy, and the `tile` that its copies must target. ptxas 13.0 emits an illegal instruction if it
    /// can keep a part of their address in a uniform register, so the address is mixed with a zero that it takes to
    /// vary between threads.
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

/// Commits this thread's copies since the last commit as a group.
pub fn cp_async_commit() {
    emit!("cp.async.commit_group;");
}

/// Like [`cp_async_wait_all`], for all groups but the newest `still_running`.
pub fn cp_async_wait(still_running: usize) {
    emit!("cp.async.wait_group {still_running};");
}

/// The warp stores 16 rows into `target`. In f32 their columns stay in fragment order.
pub fn store(target: Operand, fragments: &Fragments) {
    assert!(!target.transposed, "expected a target that is not transposed");
    let [row, column] = Accumulator::origin();
    let places = [0, 1].map(|chunk| target.places(row, chunk.into(), column * 2));
    for (step, registers) in fragments.steps.iter().enumerate() {
        for (index, &register) in registers.iter().enumerate() {
            places[index / 2](index % 2 * Cell::HALVES_APART, step).store(register);
        }
    }
}
