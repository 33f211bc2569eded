//! The way of probabilities between a pair of warpgroups that share their keys: from the one with dv to the one with dk.
//!
//! Each thread's values go to the same thread of the other group, in f32.

use undivided_ptx::grid::NamedBarrier;
use undivided_ptx::hopper::{GROUP_THREADS, GROUP_WARPS, Ring};
use undivided_ptx::{F32, I32, SharedMemory, SharedPointer, grid, warp};

#[derive(Clone, Copy)]
pub struct Relay {
    pub ring: Ring,
    /// For each thread.
    values: usize,
}

impl Relay {
    pub fn bytes(values: usize) -> usize {
        4 * values * GROUP_THREADS
    }

    pub fn new(shared: &mut SharedMemory, values: usize) -> Self {
        let buffer = shared.take("relay", Self::bytes(values), 16);
        Self { ring: Ring::new(shared, buffer, Self::bytes(values), 1, [GROUP_WARPS; 2]), values }
    }

    /// Where this thread has each four of its values.
    fn places(&self, buffer: SharedPointer) -> impl Iterator<Item = SharedPointer> {
        let own = buffer + grid::thread() % GROUP_THREADS * 16;
        (0..self.values).step_by(4).map(move |first| own + Self::bytes(first))
    }

    pub fn send(&self, turn: I32, values: &[F32]) {
        let slot = self.ring.slot(turn);
        slot.await_empty();
        self.places(slot.buffer).zip(values.chunks(4)).for_each(|(place, four)| place.store_vector(four));
        warp::sync();
        slot.publish();
    }

    pub fn receive(&self, turn: I32) -> Vec<F32> {
        let slot = self.ring.slot(turn);
        slot.await_full();
        self.places(slot.buffer).flat_map(SharedPointer::load_vector::<F32, 4>).collect()
    }

    pub fn release(&self, turn: I32) {
        warp::sync();
        self.ring.slot(turn).release();
    }

    /// Both groups wait for each other.
    pub fn meet(&self) {
        NamedBarrier { number: 1.into(), threads: 2 * GROUP_THREADS }.sync_from_anywhere();
    }
}
