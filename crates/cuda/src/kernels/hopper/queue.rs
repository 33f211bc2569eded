//! The queue through which a scheduling warp tells a block's other warps their work, as entries of a few words.

use undivided_ptx::hopper::{Arrivals, Pipeline, elect_one};
use undivided_ptx::{I32, Pred, SharedMemory, warp, when};

/// The readers of one entry may still store its result while others have begun the next, and a third is on its way.
const STAGES: usize = 4;
/// The first word that ends the queue.
const END: i32 = -1;

#[derive(Clone, Copy)]
pub struct Queue {
    pub pipeline: Pipeline,
}

impl Queue {
    /// An entry's `words` are a multiple of 4.
    pub fn new(shared: &mut SharedMemory, words: usize, reading_warps: usize) -> Self {
        let buffers = shared.take("queue", STAGES * words * 4, 16);
        let arrivals = Arrivals { producers: 1, consumers: reading_warps };
        Self { pipeline: Pipeline::new(shared, buffers, words * 4, STAGES, arrivals) }
    }

    /// The first word must not be negative.
    pub fn send(&self, iteration: I32, words: &[I32]) {
        let stage = self.pipeline.stage(iteration);
        stage.wait_empty();
        when(elect_one(), || {
            words.chunks(4).zip(0..).for_each(|(four, at)| (stage.buffer + 16 * at).store_vector(four))
        });
        stage.commit();
    }

    pub fn end(&self, iteration: I32) {
        self.send(iteration, &[END.into(); 4]);
    }

    /// Waits for an entry, and returns whether it is work.
    pub fn receive(&self, iteration: I32) -> Pred {
        self.pipeline.stage(iteration).wait_full();
        warp::uniform(self.read::<1>(iteration)[0]).ne(END)
    }

    /// A received entry. Only the words that are used get loaded, so read it again rather than hold registers.
    pub fn read<const WORDS: usize>(&self, iteration: I32) -> [I32; WORDS] {
        let buffer = self.pipeline.stage(iteration).buffer;
        std::array::from_fn(|word| (buffer + 4 * word).load())
    }

    pub fn release(&self, iteration: I32) {
        warp::sync();
        self.pipeline.stage(iteration).release();
    }
}
