//! TMA: bulk copies between global memory and tiles in shared memory. One thread issues each.

use super::Barrier;
use crate::module::emit;
use crate::value::list;
use crate::{I32, I64, Pointer, SharedPointer, SharedTile, TileShape};

/// A [`TensorMap`](crate::launch::TensorMap) whose box is one panel of a tile, and whose axis 0 is its columns.
#[derive(Clone, Copy)]
pub struct TmaDescriptor(pub(crate) I64);

impl TmaDescriptor {
    /// Prefetches the descriptor itself.
    pub fn prefetch(self) {
        emit!("prefetch.tensormap [{}];", self.0);
    }

    /// The map, and the coordinates of a panel's box.
    fn panel(self, shape: TileShape, coordinates: &[I32], panel: usize) -> String {
        let column = coordinates[0] + panel * shape.panel_columns();
        format!("[{}, {}]", self.0, list(&[&[column], &coordinates[1..]].concat()))
    }

    /// Calls `copy` with each panel's address and box.
    fn each_panel(self, tile: SharedTile, coordinates: &[I32], copy: impl Fn(SharedPointer, String)) {
        (0..tile.shape.panels())
            .for_each(|at| copy(tile.address + at * tile.panel_bytes, self.panel(tile.shape, coordinates, at)));
    }

    /// Starts to load `tile` from `coordinates`. Its bytes complete on `done`.
    pub fn load(self, tile: SharedTile, coordinates: &[I32], done: Barrier) {
        self.each_panel(tile, coordinates, |panel, source| {
            let direction = "shared::cluster.global.mbarrier::complete_tx::bytes";
            emit!("cp.async.bulk.tensor.{}d.{direction} {panel}, {source}, {};", coordinates.len(), done.0);
        });
    }

    /// Like [`Self::load`], to the same address in each of the cluster's `blocks`, and completing on each one's `done`.
    pub fn multicast(self, tile: SharedTile, coordinates: &[I32], done: Barrier, blocks: usize) {
        self.each_panel(tile, coordinates, |panel, source| {
            let direction = "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster";
            let (rank, all) = (coordinates.len(), (1 << blocks) - 1);
            emit!("cp.async.bulk.tensor.{rank}d.{direction} {panel}, {source}, {}, {all};", done.0);
        });
    }

    /// Prefetches into L2 what [`Self::load`] would read.
    pub fn prefetch_tile(self, shape: TileShape, coordinates: &[I32]) {
        for panel in 0..shape.panels() {
            let source = self.panel(shape, coordinates, panel);
            emit!("cp.async.bulk.prefetch.tensor.{}d.L2.global {source};", coordinates.len());
        }
    }

    /// Starts to store `tile` at `coordinates`.
    pub fn store(self, tile: SharedTile, coordinates: &[I32]) {
        self.each_panel(tile, coordinates, |panel, target| {
            emit!("cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group {target}, {panel};", coordinates.len());
        });
    }
}

/// Starts to add `bytes` of f32, a multiple of 16, to global memory, and commits that as a group. Each addition is
/// atomic.
pub fn bulk_reduce_add(source: SharedPointer, target: Pointer, bytes: I32) {
    emit!("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {target}, {source}, {bytes};");
    emit!("cp.async.bulk.commit_group;");
}

/// Waits until all of this thread's stores and reductions have read shared memory.
pub fn tma_store_commit_and_wait() {
    tma_store_commit();
    tma_store_wait(0);
}

/// Commits this thread's stores since the last commit as a group.
pub fn tma_store_commit() {
    emit!("cp.async.bulk.commit_group;");
}

/// Waits until all of this thread's groups but the newest `still_reading` have read shared memory.
pub fn tma_store_wait(still_reading: usize) {
    emit!("cp.async.bulk.wait_group.read {still_reading};");
}

/// Like [`tma_store_wait`], until they have also written global memory.
pub fn tma_store_wait_written(still_writing: usize) {
    emit!("cp.async.bulk.wait_group {still_writing};");
}

/// Makes this thread's writes to shared memory visible to TMA and wgmma that start after its next barrier.
pub fn fence_proxy_async() {
    emit!("fence.proxy.async.shared::cta;");
}
