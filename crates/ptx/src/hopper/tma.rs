//! Tensor copies between global memory and tiles. One thread starts each.

use super::Barrier;
use crate::module::emit;
use crate::value::list;
use crate::{I32, I64, Pointer, SharedPointer, SharedTile, TileShape};

/// A [`TensorMap`](crate::launch::TensorMap) whose box is one panel of a tile, and whose axis 0 is its columns.
#[derive(Clone, Copy)]
pub struct TmaDescriptor(pub(crate) I64);

impl TmaDescriptor {
    /// Fetches the map itself, ahead of its first use.
    pub fn prefetch(self) {
        emit!("prefetch.tensormap [{}];", self.0);
    }

    /// The map, and the coordinates of a panel's box.
    fn panel(self, place: &[I32], panel: usize) -> String {
        format!("[{}, {}]", self.0, list(&[&[place[0] + panel * TileShape::PANEL_COLUMNS], &place[1..]].concat()))
    }

    /// Calls `copy` with each panel's address and box.
    fn each_panel(self, tile: SharedTile, place: &[I32], copy: impl Fn(SharedPointer, String)) {
        (0..tile.shape.panels()).for_each(|at| copy(tile.address + at * tile.panel_bytes, self.panel(place, at)));
    }

    /// Starts to fill `tile` from the coordinates `place`.
    pub fn load(self, tile: SharedTile, place: &[I32], done: Barrier) {
        self.each_panel(tile, place, |panel, source| {
            let direction = "shared::cluster.global.mbarrier::complete_tx::bytes";
            emit!("cp.async.bulk.tensor.{}d.{direction} {panel}, {source}, {};", place.len(), done.0);
        });
    }

    /// Like [`Self::load`], into the same place in each of the cluster's `blocks`. Each one's own `done` counts it.
    pub fn multicast(self, tile: SharedTile, place: &[I32], done: Barrier, blocks: usize) {
        self.each_panel(tile, place, |panel, source| {
            let direction = "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster";
            let (rank, all) = (place.len(), (1 << blocks) - 1);
            emit!("cp.async.bulk.tensor.{rank}d.{direction} {panel}, {source}, {}, {all};", done.0);
        });
    }

    /// Starts to bring what [`Self::load`] would read into L2.
    pub fn prefetch_tile(self, shape: TileShape, place: &[I32]) {
        for panel in 0..shape.panels() {
            emit!("cp.async.bulk.prefetch.tensor.{}d.L2.global {};", place.len(), self.panel(place, panel));
        }
    }

    /// Starts to write `tile` to the coordinates `place`.
    pub fn store(self, tile: SharedTile, place: &[I32]) {
        self.each_panel(tile, place, |panel, target| {
            emit!("cp.async.bulk.tensor.{}d.global.shared::cta.bulk_group {target}, {panel};", place.len());
        });
    }
}

/// Starts to add `bytes` of f32, a multiple of 16, to global memory. Each addition is atomic.
pub fn bulk_reduce_add(source: SharedPointer, target: Pointer, bytes: I32) {
    emit!("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 {target}, {source}, {bytes};");
    emit!("cp.async.bulk.commit_group;");
}

/// Waits until this thread's stores and additions have read their sources.
pub fn tma_store_commit_and_wait() {
    tma_store_commit();
    tma_store_wait(0);
}

/// Makes a group of the stores that this thread has started since the last.
pub fn tma_store_commit() {
    emit!("cp.async.bulk.commit_group;");
}

/// Waits until all of this thread's groups but the newest `still_reading` have read their sources.
pub fn tma_store_wait(still_reading: usize) {
    emit!("cp.async.bulk.wait_group.read {still_reading};");
}

/// Makes this thread's writes to shared memory visible to copies and products that start after its next barrier.
pub fn fence_proxy_async() {
    emit!("fence.proxy.async.shared::cta;");
}
