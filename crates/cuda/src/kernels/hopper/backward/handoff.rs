//! Hands P from the warpgroup that computes dV to the one that computes dK for the same keys.
//!
//! Each thread's values go through shared memory, in f32, to the same thread of the other warpgroup.

use undivided_ptx::grid::NamedBarrier;
use undivided_ptx::hopper::{Arrivals, Pipeline, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::{F32, I32, SharedMemory, SharedPointer, grid, warp};

#[derive(Clone, Copy)]
pub struct Handoff {
    pub pipeline: Pipeline,
    /// For each thread.
    values: usize,
}

impl Handoff {
    pub fn bytes(values: usize) -> usize {
        4 * values * WARPGROUP_THREADS
    }

    pub fn new(shared: &mut SharedMemory, values: usize) -> Self {
        let buffer = shared.take("handoff", Self::bytes(values), 16);
        let arrivals = Arrivals { producers: WARPGROUP_WARPS, consumers: WARPGROUP_WARPS };
        Self { pipeline: Pipeline::new(shared, buffer, Self::bytes(values), 1, arrivals), values }
    }

    /// The addresses of this thread's values, four at a time.
    fn addresses(&self, buffer: SharedPointer) -> impl Iterator<Item = SharedPointer> {
        let own = buffer + grid::thread() % WARPGROUP_THREADS * 16;
        (0..self.values).step_by(4).map(move |first| own + Self::bytes(first))
    }

    pub fn send(&self, iteration: I32, values: &[F32]) {
        let stage = self.pipeline.stage(iteration);
        stage.wait_empty();
        self.addresses(stage.buffer).zip(values.chunks(4)).for_each(|(address, four)| address.store_vector(four));
        warp::sync();
        stage.commit();
    }

    pub fn receive(&self, iteration: I32) -> Vec<F32> {
        let stage = self.pipeline.stage(iteration);
        stage.wait_full();
        self.addresses(stage.buffer).flat_map(SharedPointer::load_vector::<F32, 4>).collect()
    }

    pub fn release(&self, iteration: I32) {
        warp::sync();
        self.pipeline.stage(iteration).release();
    }

    /// A barrier between the two warpgroups.
    pub fn sync(&self) {
        NamedBarrier { number: 1.into(), threads: 2 * WARPGROUP_THREADS }.sync_unaligned();
    }
}
