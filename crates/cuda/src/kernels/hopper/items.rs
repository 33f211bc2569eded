//! The queue through which the scheduling warp tells a block's other warps their items.

use undivided_ptx::hopper::{Ring, elected};
use undivided_ptx::{I32, Pred, SharedMemory, repeat_while, warp, when};

use crate::kernels::parts::geometry::{Batching, Sequence, Side, Span};
use crate::kernels::parts::walk::{Item, Walk};

/// The readers of one item may still store its result while others have begun the next, and a third is on its way.
const SLOTS: usize = 4;
const WORDS: usize = 20;
/// The `steps` that end the queue.
const END: i32 = -1;

#[derive(Clone, Copy)]
pub struct Items<'a> {
    pub ring: Ring,
    walk: Walk<'a>,
}

impl<'a> Items<'a> {
    pub fn new(shared: &mut SharedMemory, walk: Walk<'a>, reading_warps: usize) -> Self {
        let buffers = shared.take("items", SLOTS * WORDS * 4, 16);
        Self { ring: Ring::new(shared, buffers, WORDS * 4, SLOTS, [1, reading_warps]), walk }
    }

    fn send_words(&self, turn: I32, words: &[I32]) {
        let slot = self.ring.slot(turn);
        slot.await_empty();
        when(elected(), || words.chunks(4).zip(0..).for_each(|(four, at)| (slot.buffer + 16 * at).store_vector(four)));
        slot.publish();
    }

    pub fn send(&self, turn: I32, item: &Item) {
        let Item { sequence, head, heads, key_head, row, low, high, steps, part, resumes, hands_over } = *item;
        let Sequence { index, batch, queries, keys, diagonal } = sequence;
        let words = [
            [steps, high, row, resumes],
            [head, key_head, batch, low],
            [queries.start, queries.length, keys.start, keys.length],
            [diagonal, hands_over, index, part],
            [heads; 4],
        ];
        self.send_words(turn, words.as_flattened());
    }

    pub fn end(&self, turn: I32) {
        self.send_words(turn, &[END.into(); 4]);
    }

    /// Waits for the queue's next entry, and returns whether it is an item.
    pub fn receive(&self, turn: I32) -> Pred {
        self.ring.slot(turn).await_full();
        warp::uniform(self.read(turn).steps).ne(END)
    }

    /// A received item. Only the fields that are used get loaded, so read it again rather than hold registers.
    pub fn read(&self, turn: I32) -> Item {
        let buffer = self.ring.slot(turn).buffer;
        self.decode(std::array::from_fn(|word| (buffer + 4 * word).load()))
    }

    /// The same in the warp's uniform registers, from which copies take their coordinates.
    pub fn read_uniform(&self, turn: I32) -> Item {
        let buffer = self.ring.slot(turn).buffer;
        self.decode(std::array::from_fn(|word| warp::uniform((buffer + 4 * word).load())))
    }

    fn decode(&self, words: [I32; WORDS]) -> Item {
        let [steps, high, row, resumes, head, key_head, batch, low, ..] = words;
        let [.., diagonal, hands_over, index, part, heads, _, _, _] = words;
        let (batching, tokens) = (self.walk.features.batching, self.walk.problem.geometry.tokens);
        let span = |side: Side, word: usize| match batching.is_ragged(side) {
            true => Span { start: words[word], length: words[word + 1] },
            false => Span { start: 0.into(), length: side.pick(tokens[0], tokens[1]) },
        };
        let batch = if batching == Batching::Packed { 0.into() } else { batch };
        let sequence = Sequence { index, batch, queries: span(Side::Queries, 8), keys: span(Side::Keys, 10), diagonal };
        Item { sequence, head, heads, key_head, row, low, high, steps, part, resumes, hands_over }
    }

    pub fn release(&self, turn: I32) {
        warp::sync();
        self.ring.slot(turn).release();
    }

    /// Runs `body` on each item and its turn.
    pub fn each(&self, body: impl FnOnce(I32, &Item)) {
        let turn = I32::variable(0);
        repeat_while(
            || self.receive(turn),
            || {
                body(turn, &self.read_uniform(turn));
                self.release(turn);
                turn.set(turn + 1);
            },
        );
    }
}
