//! Deterministic dQaccum: one warp adds the staged panels of dQ, and a query's additions come in the key tiles' order.
//!
//! Each block of queries has a semaphore for each panel, which counts the key tiles that have added to it. A tile waits
//! only for the one before it, which has an earlier work index and so has started. The semaphores need no fences: L2
//! performs the additions, and each is complete before its semaphore rises.

use undivided_ptx::hopper::{self, Pipeline, elect_one};
use undivided_ptx::{I32, Pointer, for_range, spin_until, warp, when};

use super::dq_accum::{DqRows, QUERIES};
use crate::kernels::helpers::dq_convert::{DqAccumParameters, ROW_BYTES};

/// The state of the warp that adds. It signals an addition after it has started the next, so that two are in flight.
pub struct DqOrder {
    /// Panels of dQ, from the warpgroups that compute them.
    staged: Pipeline,
    panels: usize,
    dq_accum: DqAccumParameters,
    /// (row of dQaccum, panel) of int32, zero at the launch. Only a block's first row is used.
    semaphores: Pointer,
    iteration: I32,
    /// The semaphore of the last addition, and the value that it is yet to get, or else 0.
    last: I32,
    owed: I32,
}

impl DqOrder {
    pub fn new(staged: Pipeline, panels: usize, dq_accum: DqAccumParameters, semaphores: Pointer) -> Self {
        let [iteration, last, owed] = [0; 3].map(I32::variable);
        Self { staged, panels, dq_accum, semaphores, iteration, last, owed }
    }

    /// Adds one step's panels for the sequence's `key_tile`.
    pub fn add(&self, to: DqRows, key_tile: I32) {
        for_range(0, self.panels, 1, |panel| {
            let (stage, semaphore) = (self.staged.stage(self.iteration), to.first.halves()[0] * self.panels + panel);
            let is_turn = || self.semaphores.index(semaphore, 4).load_relaxed().eq(key_tile);
            // A lone panel comes a whole step after the last, which is too long to keep the next tile waiting.
            when(!is_turn() | (self.panels == 1), || {
                self.flush();
                spin_until(is_turn);
            });
            warp::sync();
            stage.wait_full();
            when(elect_one(), || {
                let (target, bytes) = (self.dq_accum.row(panel, to.first), to.count.min(QUERIES) * ROW_BYTES);
                hopper::bulk_reduce_add(stage.buffer, target, bytes);
                self.signal(1);
                hopper::tma_store_wait(0);
            });
            warp::sync();
            stage.release();
            self.last.set(semaphore);
            self.owed.set(key_tile + 1);
            self.iteration.set(self.iteration + 1);
        });
    }

    /// Signals the last addition. That must come before any wait for another thread block, or for the next work tile.
    pub fn flush(&self) {
        when(elect_one(), || self.signal(0));
        self.owed.set(0);
    }

    fn signal(&self, newer_additions: usize) {
        when(self.owed.ne(0), || {
            hopper::tma_store_wait_written(newer_additions);
            self.semaphores.index(self.last, 4).store_relaxed(self.owed);
        });
    }
}
