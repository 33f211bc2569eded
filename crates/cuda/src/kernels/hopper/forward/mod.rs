//! Attention forward: its options, and what a block's [`moving`] and [`computing`] warps share.

mod computing;
mod moving;

use undivided_ptx::hopper::{Arrivals, Pipeline, WARPGROUP_ROWS, WARPGROUP_WARPS};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{Float, I32, Pred, SharedMemory, SharedPointer, Target, TileShape, parameters, warp};

use self::computing::Consumer;
use super::ones::Ones;
use super::roles::{self, BOOKKEEPING_BYTES, RowBuffers, one_each};
use super::row_sum::RowSum;
use super::stream_k::StreamK;
pub use super::stream_k::StreamKArguments;
use super::transfer::{MapArguments, TmaTile};
use super::work_queue::WorkQueue;
use crate::kernels::parts::block_info::{BlockInfo, Tiling};
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::schedule::ScheduleArguments;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::{Features, ProblemArguments};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub element: Float,
    /// The head dims, rounded up to multiples of 16. The columns beyond load as zero.
    pub dim: usize,
    pub value_dim: usize,
    /// Computing warpgroups.
    pub groups: usize,
    /// What each moving thread keeps; the computing ones get the rest.
    pub producer_registers: usize,
    /// In a block.
    pub keys: usize,
    /// Buffers for keys, and as many for values.
    pub key_stages: usize,
    pub query_stages: usize,
    pub queries_in_registers: bool,
    pub row_sum: Option<RowSum>,
    /// See [`tracker`](super::tracker). It needs a tally.
    pub speculates: bool,
    /// Whether it can write the LSE and the statistics. They take the sum of the weights before rounding.
    pub summarizes: bool,
    pub features: Features,
}

parameters! {
    pub struct Arguments => Parameters {
        q: MapArguments,
        k: MapArguments,
        v: MapArguments,
        out: MapArguments,
        problem: ProblemArguments,
        schedule: ScheduleArguments,
        stream_k: StreamKArguments,
        /// Either may be null.
        lse: Address,
        statistics: Address,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: Side::Queries, rows: self.groups * WARPGROUP_ROWS, columns: self.keys }
    }

    fn shape(&self, rows: usize, columns: usize) -> TileShape {
        TileShape { element: self.element, rows, columns }
    }

    /// With one buffer of queries, each group's output leaves through a buffer of values, so that the next queries need
    /// not wait for it.
    fn borrows_values(&self) -> bool {
        self.query_stages == 1
    }

    pub fn has_room_for_output(&self) -> bool {
        !self.borrows_values() || (self.groups <= self.key_stages && self.keys >= WARPGROUP_ROWS)
    }

    /// Of one buffer for a group's queries and output, for keys, and for values.
    fn buffer_bytes(&self) -> [usize; 3] {
        let widest = if self.borrows_values() { self.dim } else { self.dim.max(self.value_dim) };
        let [rows, keys, values] = [(WARPGROUP_ROWS, widest), (self.keys, self.dim), (self.keys, self.value_dim)]
            .map(|(rows, columns)| self.shape(rows, columns).bytes());
        [rows, keys, values + if self.has_ones() { Ones::bytes(self.keys) } else { 0 }]
    }

    pub fn has_ones(&self) -> bool {
        self.row_sum == Some(RowSum::Ones)
    }

    pub fn sum_columns(&self) -> usize {
        self.value_dim + if self.row_sum.is_some() { Ones::COLUMNS } else { 0 }
    }

    pub fn shared_bytes(&self) -> usize {
        let [rows, keys, values] = self.buffer_bytes();
        let buffers = self.groups * self.query_stages * rows + self.key_stages * (keys + values);
        buffers + BOOKKEEPING_BYTES + self.groups * StreamK::SHARED_BYTES
    }

    /// That a thread hands over with a shared tile.
    pub fn stream_k_registers(&self) -> usize {
        Softmax::STATE_WORDS + self.sum_columns() / 2
    }

    pub fn build(&self) -> Kernel {
        undivided_ptx::build::<Arguments>(
            "attention_forward",
            Target::Hopper,
            roles::threads(self.groups),
            |parameters, shared| {
                let block = Block::new(*self, parameters, shared);
                let [inputs, results] = block.rows.pipelines();
                if self.has_ones() {
                    Ones::new(self.element, self.keys)
                        .fill(self.key_stages, |stage| block.v.tile(&block.values.stage(stage)));
                }
                let producers: [&dyn Fn(); WARPGROUP_WARPS] =
                    [&|| block.load_keys(), &|| block.load_values(), &|| block.load_queries(), &|| {
                        block.store_outputs()
                    }];
                roles::divide(
                    [self.groups, self.producer_registers],
                    &[block.work_queue.pipeline, inputs, block.keys, block.values, results, block.stream_k.saved],
                    &[parameters.k, parameters.q, parameters.v, parameters.out],
                    one_each(producers),
                    |consumer| Consumer::new(&block, consumer).run(),
                );
            },
        )
    }
}

/// What all warps of a block share.
struct Block<'a> {
    config: Config,
    parameters: &'a Parameters,
    block_info: BlockInfo<'a>,
    work_queue: WorkQueue<'a>,
    rows: RowBuffers<'a>,
    keys: Pipeline,
    values: Pipeline,
    /// With a mask, a word for each buffer of keys: its first column, plus 1 if it is partly masked.
    notes: SharedPointer,
    stream_k: StreamK<'a>,
    q: TmaTile,
    k: TmaTile,
    v: TmaTile,
    out: TmaTile,
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { groups, key_stages, query_stages, dim, value_dim, keys, features, .. } = config;
        let block_info = BlockInfo { problem: &parameters.problem, features, tiling: config.tiling() };
        let [row_bytes, key_bytes, value_bytes] = config.buffer_bytes();
        let row_buffers = shared.take("queries", groups * query_stages * row_bytes, TileShape::ALIGNMENT);
        let key_buffers = shared.take("keys", key_stages * key_bytes, TileShape::ALIGNMENT);
        let value_buffers = shared.take("values", key_stages * value_bytes, TileShape::ALIGNMENT);
        let consumers = groups * WARPGROUP_WARPS;
        let transfer = |tensor, rows, columns| TmaTile { tensor, shape: config.shape(rows, columns), offset: 0 };
        Self {
            config,
            parameters,
            block_info,
            work_queue: WorkQueue::new(shared, block_info, consumers + WARPGROUP_WARPS - 1),
            rows: match config.borrows_values() {
                true => RowBuffers::for_inputs(shared, block_info, row_buffers, row_bytes),
                false => RowBuffers::new(shared, block_info, row_buffers, row_bytes, query_stages),
            },
            keys: Pipeline::new(shared, key_buffers, key_bytes, key_stages, Arrivals { producers: 1, consumers }),
            values: Pipeline::new(shared, value_buffers, value_bytes, key_stages, Arrivals { producers: 1, consumers }),
            notes: shared.take("notes", 4 * key_stages, 4),
            stream_k: StreamK::new(shared, &parameters.stream_k, groups),
            q: transfer(parameters.q, WARPGROUP_ROWS, dim),
            k: transfer(parameters.k, keys, dim),
            v: transfer(parameters.v, keys, value_dim),
            out: transfer(parameters.out, WARPGROUP_ROWS, value_dim),
        }
    }

    /// Whether one of an item's handover fields is set.
    fn shares(&self, field: I32) -> Pred {
        if self.config.features.has_equal_tiles() { warp::uniform(field).ne(0) } else { false.into() }
    }
}
