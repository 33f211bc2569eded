//! Work tiles as the entries of a [`Queue`].

use std::ops::Deref;

use undivided_ptx::{I32, SharedMemory, repeat_while, warp};

use super::queue::Queue;
use crate::kernels::parts::block_info::{BlockInfo, WorkTile};
use crate::kernels::parts::geometry::{Batching, Sequence, Side, Span};

pub const WORDS: usize = 20;

#[derive(Clone, Copy)]
pub struct WorkQueue<'a> {
    pub queue: Queue,
    pub block_info: BlockInfo<'a>,
}

impl Deref for WorkQueue<'_> {
    type Target = Queue;

    fn deref(&self) -> &Self::Target {
        &self.queue
    }
}

impl<'a> WorkQueue<'a> {
    pub fn new(shared: &mut SharedMemory, block_info: BlockInfo<'a>, reading_warps: usize) -> Self {
        Self { queue: Queue::new(shared, WORDS, reading_warps), block_info }
    }

    pub fn send(&self, iteration: I32, work: &WorkTile) {
        let Sequence { index, batch, queries, keys, diagonal } = work.sequence;
        let words = [
            [work.steps, work.max_block, work.row, work.resumes],
            [work.head, work.kv_head, batch, work.min_block],
            [queries.start, queries.length, keys.start, keys.length],
            [diagonal, work.hands_over, index, work.part],
            [work.heads, work.resumed, work.heads, work.heads],
        ];
        self.queue.send(iteration, words.as_flattened());
    }

    pub fn read(&self, iteration: I32) -> WorkTile {
        self.decode(self.queue.read(iteration))
    }

    /// The same in uniform registers, from which TMA takes its coordinates.
    pub fn read_uniform(&self, iteration: I32) -> WorkTile {
        self.decode(self.queue.read(iteration).map(warp::uniform))
    }

    fn decode(&self, words: [I32; WORDS]) -> WorkTile {
        let [steps, max_block, row, resumes, head, kv_head, batch, min_block, ..] = words;
        let [.., diagonal, hands_over, index, part, heads, resumed, _, _] = words;
        let (batching, geometry) = (self.block_info.features.batching, &self.block_info.problem.geometry);
        let tokens = [geometry.queries, geometry.keys];
        let span = |side: Side, word: usize| match batching.is_ragged(side) {
            true => Span { start: words[word], length: words[word + 1] },
            false => Span { start: 0.into(), length: side.pick(tokens[0], tokens[1]) },
        };
        let batch = if batching == Batching::Packed { 0.into() } else { batch };
        let sequence = Sequence { index, batch, queries: span(Side::Queries, 8), keys: span(Side::Keys, 10), diagonal };
        WorkTile {
            sequence,
            head,
            heads,
            kv_head,
            row,
            min_block,
            max_block,
            steps,
            part,
            resumes,
            resumed,
            hands_over,
        }
    }

    /// Runs `body` on each work tile, with the number of those before it.
    pub fn each(&self, body: impl FnOnce(I32, &WorkTile)) {
        let iteration = I32::variable(0);
        repeat_while(
            || self.receive(iteration),
            || {
                body(iteration, &self.read_uniform(iteration));
                self.release(iteration);
                iteration.set(iteration + 1);
            },
        );
    }
}
