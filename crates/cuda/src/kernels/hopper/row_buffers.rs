//! The shared memory for a work tile's own rows: TMA loads its inputs there, and later stores its results from there.

use undivided_ptx::hopper::{
    self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_WARPS, elect_one, tma_store_commit_and_wait,
};
use undivided_ptx::{I32, SharedMemory, SharedPointer, warp, when};

use super::roles::Warp;
use super::tma::{self, TmaCoords, TmaTile};
use crate::kernels::parts::block_info::{BlockInfo, WorkTile};

/// Each stage has a buffer for each consumer warpgroup.
#[derive(Clone, Copy)]
pub struct RowBuffers<'a> {
    inputs: Pipeline,
    /// The same buffers. Its empty barriers are used only where results leave from elsewhere.
    results: Pipeline,
    block_info: BlockInfo<'a>,
    warpgroups: usize,
    stages: usize,
}

impl<'a> RowBuffers<'a> {
    /// `buffers` has room for `stages` buffers of `bytes` for each warpgroup.
    pub fn new(
        shared: &mut SharedMemory,
        block_info: BlockInfo<'a>,
        buffers: SharedPointer,
        bytes: usize,
        stages: usize,
    ) -> Self {
        Self::released_by(1, shared, block_info, buffers, [bytes, stages])
    }

    /// One stage, whose results leave through [`Self::store_from`]. Each consumer warp releases its buffer.
    pub fn for_inputs(
        shared: &mut SharedMemory,
        block_info: BlockInfo<'a>,
        buffers: SharedPointer,
        bytes: usize,
    ) -> Self {
        Self::released_by(WARPGROUP_WARPS, shared, block_info, buffers, [bytes, 1])
    }

    fn released_by(
        warps: usize,
        shared: &mut SharedMemory,
        block_info: BlockInfo<'a>,
        buffers: SharedPointer,
        [bytes, stages]: [usize; 2],
    ) -> Self {
        let warpgroups = block_info.tiling.rows / WARPGROUP_ROWS;
        let [inputs, results] = [[1, warps], [WARPGROUP_WARPS, 1]].map(|[producers, consumers]| {
            Pipeline::new(shared, buffers, bytes, warpgroups * stages, Arrivals { producers, consumers })
        });
        Self { inputs, results, block_info, warpgroups, stages }
    }

    pub fn pipelines(&self) -> [Pipeline; 2] {
        [self.inputs, self.results]
    }

    pub fn stage(&self, iteration: I32, warpgroup: impl Into<I32>) -> Stage {
        self.inputs.stage(iteration * self.warpgroups + warpgroup)
    }

    fn place(&self, work: &WorkTile, warpgroup: usize) -> TmaCoords {
        let (side, row) = (self.block_info.tiling.side, work.row + warpgroup * WARPGROUP_ROWS);
        TmaCoords::new(self.block_info.features.batching, side, &work.sequence, side.pick(work.head, work.kv_head), row)
    }

    /// One lane prefetches each warpgroup's rows into L2.
    pub fn prefetch(&self, work: &WorkTile, tma_tiles: &[TmaTile]) {
        for warpgroup in 0..self.warpgroups {
            tma_tiles.iter().for_each(|tile| tile.prefetch(self.place(work, warpgroup)));
        }
    }

    /// Loads each warpgroup's rows.
    pub fn load(&self, iteration: I32, work: &WorkTile, tma_tiles: &[TmaTile]) {
        if self.stages == 1 {
            // The buffer is busy until the previous work tile ends, so at least have the rows in L2 by then.
            when(iteration.gt(0) & elect_one(), || self.prefetch(work, tma_tiles));
        }
        for warpgroup in 0..self.warpgroups {
            let stage = self.stage(iteration, warpgroup);
            stage.wait_empty();
            tma::load(&stage, tma_tiles, self.place(work, warpgroup));
        }
    }

    /// A consumer warp has written its results to the buffer.
    pub fn finish(&self, iteration: I32, consumer: Warp) {
        hopper::fence_proxy_async();
        self.leave(iteration, consumer);
    }

    /// A consumer warp has none to write.
    pub fn leave(&self, iteration: I32, consumer: Warp) {
        warp::sync();
        self.results.stage(iteration * self.warpgroups + consumer.warpgroup).commit();
    }

    /// Waits for each warpgroup to finish, and frees its buffer after `dispatch`. That runs in one lane, and is given
    /// the warpgroup and a function that stores its results.
    pub fn store(&self, iteration: I32, work: &WorkTile, tma_tiles: &[TmaTile], dispatch: impl Fn(usize, &dyn Fn())) {
        for warpgroup in 0..self.warpgroups {
            let stage = self.stage(iteration, warpgroup);
            self.store_one(iteration, work, tma_tiles, (warpgroup, stage), &dispatch);
            stage.release();
        }
    }

    /// Like [`Self::store`], from the buffer that each warpgroup has borrowed.
    pub fn store_from(
        &self,
        borrowed: impl Fn(usize) -> Stage,
        iteration: I32,
        work: &WorkTile,
        tma_tiles: &[TmaTile],
        dispatch: impl Fn(usize, &dyn Fn()),
    ) {
        for warpgroup in 0..self.warpgroups {
            self.store_one(iteration, work, tma_tiles, (warpgroup, borrowed(warpgroup)), &dispatch);
            self.results.stage(iteration * self.warpgroups + warpgroup).release();
        }
    }

    /// Waits until `warpgroup` has given back what it borrowed for the work tile before.
    pub fn wait_until_returned(&self, iteration: I32, warpgroup: usize) {
        self.results.stage(iteration * self.warpgroups + warpgroup).wait_empty();
    }

    fn store_one(
        &self,
        iteration: I32,
        work: &WorkTile,
        tma_tiles: &[TmaTile],
        (warpgroup, source): (usize, Stage),
        dispatch: impl Fn(usize, &dyn Fn()),
    ) {
        let place = self.place(work, warpgroup);
        self.results.stage(iteration * self.warpgroups + warpgroup).wait_full();
        let store = || {
            tma_tiles.iter().for_each(|tile| tile.store(&source, place));
            tma_store_commit_and_wait();
        };
        when(elect_one(), || dispatch(warpgroup, &store));
    }
}
