//! The tile scheduler of the persistent GEMM.
//!
//! A cluster's first work tile is its own index. The producer draws later ones from an atomic counter, so that clusters
//! which start late, behind another kernel, leave their share to the others. It draws one tile ahead, and passes the
//! index to all warps of the cluster through a queue. Without a counter the order is round robin.

use undivided_ptx::hopper::{self, Arrivals, Pipeline, elect_one};
use undivided_ptx::{I32, Pointer, Register, SharedMemory, branch, for_range, grid, repeat_while, warp, when};

/// The producer is seldom more tiles than this ahead of the store warps.
const STAGES: usize = 4;
const INDEX_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub struct Scheduler {
    pub queue: Pipeline,
    /// Zero between launches, or null.
    counter: Pointer,
    work_tiles: I32,
    /// The cluster's size, and this thread block's rank in it.
    blocks: usize,
    rank: I32,
}

impl Scheduler {
    /// `warps` of each thread block read the queue, the producer among them.
    pub fn new(
        shared: &mut SharedMemory,
        counter: Pointer,
        work_tiles: I32,
        (blocks, rank): (usize, I32),
        warps: usize,
    ) -> Self {
        let buffers = shared.take("work tiles", STAGES * INDEX_BYTES, INDEX_BYTES);
        let queue =
            Pipeline::new(shared, buffers, INDEX_BYTES, STAGES, Arrivals { producers: 1, consumers: blocks * warps });
        Self { queue, counter, work_tiles, blocks, rank }
    }

    /// For work tiles that only the kernel can count.
    pub fn with_count(self, work_tiles: I32) -> Self {
        Self { work_tiles, ..self }
    }

    /// Runs `body` on each of the cluster's work tiles, as `decode` makes it from its index, with its sequence number.
    /// Returns how many there were.
    pub fn for_each<T>(&self, is_producer: bool, decode: impl FnOnce(I32) -> T, body: impl FnOnce(T, I32)) -> I32 {
        let (clusters, is_dynamic) = (grid::blocks() / self.blocks, !self.counter.is_null());
        let (index, count, drawn) = (I32::variable(grid::block() / self.blocks), I32::variable(0), I32::unset());
        repeat_while(
            || index.lt(self.work_tiles),
            || {
                let decoded = decode(index.now());
                // As late as possible, so that decoding overlaps the previous kernel.
                hopper::griddep_wait();
                // There is one draw for each work tile, so the last one wraps the counter back to zero.
                when(is_dynamic & self.rank.eq(0) & is_producer, || {
                    when(elect_one(), || drawn.set(self.counter.fetch_increment(self.work_tiles - 1)));
                });
                body(decoded, count.now());
                let through_queue = || {
                    when(is_producer.into(), || self.send(count, drawn + clusters));
                    index.set(self.receive(count));
                };
                branch(is_dynamic, through_queue, || index.set(index + clusters));
                count.set(count + 1);
            },
        );
        // The peer's warps arrive at this thread block's barriers, so it must not exit before them.
        when(is_dynamic & (is_producer && self.blocks > 1), || {
            for_range(count.now(), count + STAGES, 1, |iteration| self.queue.stage(iteration).wait_empty());
        });
        count
    }

    /// Only the elected lane of the cluster's first thread block has the `index`.
    fn send(&self, iteration: I32, index: I32) {
        let stage = self.queue.stage(iteration);
        stage.wait_empty();
        if self.blocks == 1 {
            when(elect_one(), || stage.buffer.store(index));
            return stage.commit();
        }
        stage.fill(INDEX_BYTES, |done| {
            when(self.rank.eq(0), || {
                (0..self.blocks).for_each(|rank| stage.buffer.in_block(rank).send(&[index], done.in_block(rank)));
            });
        });
    }

    fn receive(&self, iteration: I32) -> I32 {
        let stage = self.queue.stage(iteration);
        stage.wait_full();
        let index = warp::uniform(stage.buffer.load());
        warp::sync();
        // No index is negative, but ptxas cannot know that. So the remote arrival has to wait for the load.
        when(index.ge(0) | (self.blocks == 1), || stage.release_in_cluster(self.blocks));
        index
    }
}
