//! Deterministic dQaccum: one warp adds the staged panels of dQ, and a query's additions come in the key tiles' order.
//!
//! Each block of queries has a semaphore, which counts the key tiles that have added to it. A tile waits only for the one
//! before it, which has an earlier work index and so has started. Semaphores need release and acquire: a reduction that
//! is complete for its own SM can still be overtaken by another's.

use undivided_ptx::hopper::{self, Pipeline, elect_one};
use undivided_ptx::{I32, Pointer, for_range, spin_until, warp, when};

use super::Config;
use super::dq_accum::{DqRows, QUERIES};
use crate::kernels::helpers::dq_convert::{DqAccumParameters, ROW_BYTES};
use crate::kernels::parts::geometry::Bounds;

/// The state of the warp that adds.
pub struct DqOrder {
    /// Panels of dQ, from the warpgroups that compute them.
    staged: Pipeline,
    panels: usize,
    /// Whether a step's release runs under the next step's first addition.
    defers_release: bool,
    dq_accum: DqAccumParameters,
    /// An int32 for each row of dQaccum, zero at the launch. Only a block's first row is used.
    semaphores: Pointer,
    iteration: I32,
    /// The last step's semaphore, and the value that it is yet to get, or else 0.
    last: I32,
    owed: I32,
}

impl DqOrder {
    pub fn new(config: &Config, staged: Pipeline, dq_accum: DqAccumParameters, semaphores: Pointer) -> Self {
        let ([iteration, last, owed], panels) = ([0; 3].map(I32::variable), config.dq_panels());
        // A release takes nearly as long as a panel. But causal tiles follow each other closely, and a late one stalls them.
        let defers_release = panels == 1 || config.features.bounds == Bounds::None;
        Self { staged, panels, defers_release, dq_accum, semaphores, iteration, last, owed }
    }

    /// Adds one step's panels for the sequence's `key_tile`.
    pub fn add(&self, to: DqRows, key_tile: I32) {
        let index = to.first.halves()[0];
        let semaphore = self.semaphores.index(index, 4);
        let is_turn = || semaphore.load_acquire().eq(key_tile);
        when(!is_turn(), || {
            self.flush();
            spin_until(is_turn);
        });
        warp::sync();
        for_range(0, self.panels, 1, |panel| self.add_panel(to, panel));
        self.last.set(index);
        self.owed.set(key_tile + 1);
        if !self.defers_release {
            self.flush();
        }
    }

    fn add_panel(&self, to: DqRows, panel: I32) {
        let stage = self.staged.stage(self.iteration);
        stage.wait_full();
        when(elect_one(), || {
            let (target, bytes) = (self.dq_accum.row(panel, to.first), to.count.min(QUERIES) * ROW_BYTES);
            hopper::bulk_reduce_add(stage.buffer, target, bytes);
            when(panel.eq(0), || self.signal(1));
            hopper::tma_store_wait(0);
        });
        warp::sync();
        stage.release();
        self.iteration.set(self.iteration + 1);
    }

    /// Signals the last step. That must come before any wait for another thread block, or for the next work tile.
    pub fn flush(&self) {
        when(elect_one(), || self.signal(0));
        self.owed.set(0);
    }

    fn signal(&self, newer_additions: usize) {
        when(self.owed.ne(0), || {
            hopper::tma_store_wait_written(newer_additions);
            self.semaphores.index(self.last, 4).store_release(self.owed);
        });
    }
}
