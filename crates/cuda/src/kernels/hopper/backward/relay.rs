//! The way of probabilities between a pair of warpgroups that share their keys: from the one with dv to the one with dk.
//!
//! Each thread's values go to the same thread of the other group, in f32.

use undivided_ptx::grid::NamedBarrier;
use undivided_ptx::hopper::{Arrivals, Pipeline, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::{F32, I32, SharedMemory, SharedPointer, grid, warp};

#[derive(Clone, Copy)]
pub struct Relay {
    pub pipeline: Pipeline,
    /// For each thread.
    values: usize,
}

impl Relay {
    pub fn bytes(values: usize) -> usize {
        4 * values * WARPGROUP_THREADS
    }

    pub fn new(shared: &mut SharedMemory, values: usize) -> Self {
        let buffer = shared.take("relay", Self::bytes(values), 16);
        Self {
            pipeline: Pipeline::new(
                shared,
                buffer,
                Self::bytes(values),
                1,
                Arrivals { producers: WARPGROUP_WARPS, consumers: WARPGROUP_WARPS },
            ),
            values,
        }
    }

    /// Where this thread has each four of its values.
    fn places(&self, buffer: SharedPointer) -> impl Iterator<Item = SharedPointer> {
        let own = buffer + grid::thread() % WARPGROUP_THREADS * 16;
        (0..self.values).step_by(4).map(move |first| own + Self::bytes(first))
    }

    pub fn send(&self, iteration: I32, values: &[F32]) {
        let stage = self.pipeline.stage(iteration);
        stage.wait_empty();
        self.places(stage.buffer).zip(values.chunks(4)).for_each(|(place, four)| place.store_vector(four));
        warp::sync();
        stage.commit();
    }

    pub fn receive(&self, iteration: I32) -> Vec<F32> {
        let stage = self.pipeline.stage(iteration);
        stage.wait_full();
        self.places(stage.buffer).flat_map(SharedPointer::load_vector::<F32, 4>).collect()
    }

    pub fn release(&self, iteration: I32) {
        warp::sync();
        self.pipeline.stage(iteration).release();
    }

    /// Both groups wait for each other.
    pub fn meet(&self) {
        NamedBarrier { number: 1.into(), threads: 2 * WARPGROUP_THREADS }.sync_unaligned();
    }
}
