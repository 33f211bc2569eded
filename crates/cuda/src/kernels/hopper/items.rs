//! Items as the entries of a [`Queue`].

use std::ops::Deref;

use undivided_ptx::{I32, SharedMemory, repeat_while, warp};

use super::queue::Queue;
use crate::kernels::parts::geometry::{Batching, Sequence, Side, Span};
use crate::kernels::parts::walk::{Item, Walk};

const WORDS: usize = 20;

#[derive(Clone, Copy)]
pub struct Items<'a> {
    queue: Queue<WORDS>,
    walk: Walk<'a>,
}

impl Deref for Items<'_> {
    type Target = Queue<WORDS>;

    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl<'a> Items<'a> {
    pub fn new(shared: &mut SharedMemory, walk: Walk<'a>, reading_warps: usize) -> Self {
        Self { queue: Queue::new(shared, reading_warps), walk }
    }

    pub fn send(&self, turn: I32, item: &Item) {
        let Item { sequence, head, heads, key_head, row, low, high, steps, part, resumes, resumed, hands_over } = *item;
        let Sequence { index, batch, queries, keys, diagonal } = sequence;
        let words = [
            [steps, high, row, resumes],
            [head, key_head, batch, low],
            [queries.start, queries.length, keys.start, keys.length],
            [diagonal, hands_over, index, part],
            [heads, resumed, heads, heads],
        ];
        self.queue.send(turn, words.as_flattened());
    }

    pub fn read(&self, turn: I32) -> Item {
        self.decode(self.queue.read(turn))
    }

    /// The same in the warp's uniform registers, from which copies take their coordinates.
    pub fn read_uniform(&self, turn: I32) -> Item {
        self.decode(self.queue.read(turn).map(warp::uniform))
    }

    fn decode(&self, words: [I32; WORDS]) -> Item {
        let [steps, high, row, resumes, head, key_head, batch, low, ..] = words;
        let [.., diagonal, hands_over, index, part, heads, resumed, _, _] = words;
        let (batching, tokens) = (self.walk.features.batching, self.walk.problem.geometry.tokens);
        let span = |side: Side, word: usize| match batching.is_ragged(side) {
            true => Span { start: words[word], length: words[word + 1] },
            false => Span { start: 0.into(), length: side.pick(tokens[0], tokens[1]) },
        };
        let batch = if batching == Batching::Packed { 0.into() } else { batch };
        let sequence = Sequence { index, batch, queries: span(Side::Queries, 8), keys: span(Side::Keys, 10), diagonal };
        Item { sequence, head, heads, key_head, row, low, high, steps, part, resumes, resumed, hands_over }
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
