//! The tile scheduler of the persistent GEMM.
//!
//! A cluster's first ticket is its own index. The producer draws the later ones from a counter, so that clusters which
//! start late, behind another kernel, leave their share to the others. It draws each a tile ahead, and passes it to all
//! warps of the cluster through a queue. Without a counter, tickets go round robin.

use undivided_ptx::hopper::{self, Arrivals, Pipeline, elect_one};
use undivided_ptx::{I32, Pointer, Register, SharedMemory, branch, for_range, grid, repeat_while, warp, when};

/// The producer is seldom further ahead of the warps that store.
const STAGES: usize = 4;
const TICKET_BYTES: usize = 4;

#[derive(Clone, Copy)]
pub struct Scheduler {
    pub queue: Pipeline,
    /// Zero between launches, or null.
    counter: Pointer,
    tickets: I32,
    /// In a cluster, and this block's rank among them.
    blocks: usize,
    rank: I32,
}

impl Scheduler {
    /// `warps` of each block follow the schedule, the producer among them.
    pub fn new(
        shared: &mut SharedMemory,
        counter: Pointer,
        tickets: I32,
        (blocks, rank): (usize, I32),
        warps: usize,
    ) -> Self {
        let buffers = shared.take("tickets", STAGES * TICKET_BYTES, TICKET_BYTES);
        let queue =
            Pipeline::new(shared, buffers, TICKET_BYTES, STAGES, Arrivals { producers: 1, consumers: blocks * warps });
        Self { queue, counter, tickets, blocks, rank }
    }

    /// Runs `body` on what `decode` makes of each of the cluster's tickets, with the count of those before.
    pub fn for_each<T>(&self, is_producer: bool, decode: impl FnOnce(I32) -> T, body: impl FnOnce(T, I32)) {
        let (clusters, is_counted) = (grid::blocks() / self.blocks, !self.counter.is_null());
        let (ticket, count, drawn) = (I32::variable(grid::block() / self.blocks), I32::variable(0), I32::unset());
        repeat_while(
            || ticket.lt(self.tickets),
            || {
                let decoded = decode(ticket.now());
                // As late as can be: decoding runs while the previous launch ends.
                hopper::griddep_wait();
                // There is one draw for each ticket, so the last leaves the counter at zero.
                when(is_counted & self.rank.eq(0) & is_producer, || {
                    when(elect_one(), || drawn.set(self.counter.fetch_increment(self.tickets - 1)));
                });
                body(decoded, count.now());
                let through_queue = || {
                    when(is_producer.into(), || self.send(count, drawn + clusters));
                    ticket.set(self.receive(count));
                };
                branch(is_counted, through_queue, || ticket.set(ticket + clusters));
                count.set(count + 1);
            },
        );
        // The other block's warps release slots here, so this one must outlast them.
        when(is_counted & (is_producer && self.blocks > 1), || {
            for_range(count.now(), count + STAGES, 1, |iteration| self.queue.stage(iteration).wait_empty());
        });
    }

    /// Only the elected lane of the first block has the `ticket`.
    fn send(&self, iteration: I32, ticket: I32) {
        let stage = self.queue.stage(iteration);
        stage.wait_empty();
        if self.blocks == 1 {
            when(elect_one(), || stage.buffer.store(ticket));
            return stage.commit();
        }
        stage.fill(TICKET_BYTES, |done| {
            when(self.rank.eq(0), || {
                (0..self.blocks).for_each(|rank| stage.buffer.in_block(rank).send(ticket, done.in_block(rank)));
            });
        });
    }

    fn receive(&self, iteration: I32) -> I32 {
        let stage = self.queue.stage(iteration);
        stage.wait_full();
        let ticket = warp::uniform(stage.buffer.load());
        warp::sync();
        stage.release_in_cluster(self.blocks);
        ticket
    }
}
