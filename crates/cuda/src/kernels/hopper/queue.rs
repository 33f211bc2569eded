//! The queue through which a scheduling warp tells a block's other warps their work, as entries of a few words.

use undivided_ptx::hopper::{Ring, elected};
use undivided_ptx::{I32, Pred, SharedMemory, warp, when};

/// The readers of one entry may still store its result while others have begun the next, and a third is on its way.
const SLOTS: usize = 4;
/// The first word that ends the queue.
const END: i32 = -1;

/// `WORDS` is a multiple of 4.
#[derive(Clone, Copy)]
pub struct Queue<const WORDS: usize> {
    pub ring: Ring,
}

impl<const WORDS: usize> Queue<WORDS> {
    pub fn new(shared: &mut SharedMemory, reading_warps: usize) -> Self {
        let buffers = shared.take("queue", SLOTS * WORDS * 4, 16);
        Self { ring: Ring::new(shared, buffers, WORDS * 4, SLOTS, [1, reading_warps]) }
    }

    /// The first word must not be negative.
    pub fn send(&self, turn: I32, words: &[I32]) {
        let slot = self.ring.slot(turn);
        slot.await_empty();
        when(elected(), || words.chunks(4).zip(0..).for_each(|(four, at)| (slot.buffer + 16 * at).store_vector(four)));
        slot.publish();
    }

    pub fn end(&self, turn: I32) {
        self.send(turn, &[END.into(); 4]);
    }

    /// Waits for an entry, and returns whether it is work.
    pub fn receive(&self, turn: I32) -> Pred {
        self.ring.slot(turn).await_full();
        warp::uniform(self.read(turn)[0]).ne(END)
    }

    /// A received entry. Only the words that are used get loaded, so read it again rather than hold registers.
    pub fn read(&self, turn: I32) -> [I32; WORDS] {
        let buffer = self.ring.slot(turn).buffer;
        std::array::from_fn(|word| (buffer + 4 * word).load())
    }

    pub fn release(&self, turn: I32) {
        warp::sync();
        self.ring.slot(turn).release();
    }
}
