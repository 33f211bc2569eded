//! The Hopper attention forward kernel, for plain tensors and for KV caches.
//!
//! A block is persistent and warp-specialized. In running order:
//!
//! 1. The producer warpgroup's tile scheduler picks a work tile, and sends it to the other warps through a queue.
//! 2. The producer loads its Q, and then streams blocks of K and V through two mbarrier pipelines.
//! 3. One to three [`consumer`] warpgroups take 64 rows each. For each block they run S = Q·Kᵀ, the online softmax and
//!    O += P·V, in ping-pong, so that one's softmax runs under another's wgmmas.
//! 4. The epilogue normalizes O and stores it.
//!
//! Step 3 is the same for every problem, except that 8-bit inputs take a [`block_softmax`]. The [`Scheduler`] and
//! the [`KvLayout`] choose the rest:
//!
//! | Scheduler | A tile's rows | Q and O | K and V | For |
//! |---|---|---|---|---|
//! | [`whole_tiles`] | Queries of one head | TMA | [`kv_loader`]: TMA from dense, ragged or paged memory | Training, prompts |
//! | [`split_kv`] | GQA heads packed with their queries | cp.async, direct stores | [`gather`]: TMA or cp.async from any page, of FP8 too | Few queries on a long cache |

mod block_softmax;
mod config;
mod consumer;
mod gather;
mod kv_loader;
mod lazy_max;
pub mod row_sum;
mod split_kv;
mod stream_k;
mod whole_tiles;
mod widen;

use undivided_ptx::hopper::{Arrivals, Pipeline, Stage, WARPGROUP_WARPS};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{Parameter, SharedMemory, SharedPointer, SharedTile, Target, TileShape};

pub use self::config::{Config, Elements, KvLayout, Scheduler, SplitKv};
use self::consumer::{Consumer, Rows};
pub use self::gather::MIN_BOX_KEYS;
use self::row_sum::RowSum;
pub use self::split_kv::SplitArguments;
use self::split_kv::SplitTiles;
pub use self::stream_k::StreamKArguments;
use self::whole_tiles::WholeTiles;
pub use self::whole_tiles::{Arguments, CachedArguments};
use super::queue::Queue;
use super::roles::{self, Warp};
use super::tma::TmaParameters;

impl Config {
    pub fn build(&self) -> Kernel {
        match (self.scheduler, self.kv) {
            (Scheduler::WholeTiles, KvLayout::Tensors) => self.kernel::<Arguments>(|parameters, shared| {
                WholeTiles::new(self, parameters, None, shared).run();
            }),
            (Scheduler::WholeTiles, KvLayout::Cache { .. }) => self.kernel::<CachedArguments>(|parameters, shared| {
                WholeTiles::new(self, &parameters.main, Some(&parameters.cache), shared).run();
            }),
            (Scheduler::SplitKv(split), _) => self.kernel::<SplitArguments>(|parameters, shared| {
                SplitTiles::new(self, split, parameters, shared).run();
            }),
        }
    }

    fn kernel<A: Parameter>(&self, body: impl FnOnce(&A::InKernel, &mut SharedMemory)) -> Kernel {
        undivided_ptx::build::<A>("attention_forward", Target::Hopper, roles::threads(self.warpgroups), body)
    }
}

/// The shared memory between the producer and the consumers, whichever the scheduler.
struct Block<'a> {
    config: &'a Config,
    /// All stages of Q. The scheduler's side makes their barriers.
    q_buffers: SharedPointer,
    queue: Queue,
    k: Pipeline,
    /// It has no stages with MLA, where V is the first columns of K.
    v: Pipeline,
}

/// How a producer takes part in the barriers of a [`Block`].
struct ProducerArrivals {
    /// Its warps that read the queue.
    queue_readers: usize,
    /// At the full barrier of a stage of K or V.
    kv: usize,
}

impl<'a> Block<'a> {
    fn new(config: &'a Config, shared: &mut SharedMemory, queue_words: usize, producer: ProducerArrivals) -> Self {
        let q_buffers = shared.take("Q", config.query_stages * config.q_stage_bytes(), TileShape::ALIGNMENT);
        let k_buffers = shared.take("K", config.key_stages * config.k_shape().bytes(), TileShape::ALIGNMENT);
        let v_buffers = shared.take("V", config.value_stages() * config.v_stage_bytes(), TileShape::ALIGNMENT);
        let arrivals = Arrivals { producers: producer.kv, consumers: config.warpgroups * WARPGROUP_WARPS };
        Self {
            config,
            q_buffers,
            queue: Queue::new(shared, queue_words, arrivals.consumers + producer.queue_readers),
            k: Pipeline::new(shared, k_buffers, config.k_shape().bytes(), config.key_stages, arrivals),
            v: Pipeline::new(shared, v_buffers, config.v_stage_bytes(), config.value_stages(), arrivals),
        }
    }

    fn k_tile(&self, stage: &Stage) -> SharedTile {
        self.config.k_shape().at(stage.buffer)
    }

    fn v_tile(&self, stage: &Stage) -> SharedTile {
        self.config.v_shape().at(stage.buffer)
    }

    /// Sets up all barriers, with the scheduler's own `pipelines`, and gives each warp its role.
    fn run<R: Rows>(
        &self,
        pipelines: &[Pipeline],
        maps: &[TmaParameters],
        producer: impl Fn(Warp),
        rows: impl Fn(Warp) -> R,
    ) {
        let config = self.config;
        if config.row_sum == Some(RowSum::Ones) {
            RowSum::write_ones(config.key_stages, |stage| self.v_tile(&self.v.stage(stage)));
        }
        let pipelines = [&[self.queue.pipeline, self.k, self.v], pipelines].concat();
        roles::specialize(config.warpgroups, config.producer_registers, &pipelines, maps, producer, |warp| {
            Consumer::new(self, warp, || rows(warp)).run();
        });
    }
}
