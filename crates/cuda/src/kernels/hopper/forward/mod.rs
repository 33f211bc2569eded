//! Attention forward: its options, and what a block's [`moving`] and [`computing`] warps share.

mod computing;
mod moving;

use undivided_ptx::hopper::{GROUP_ROWS, GROUP_WARPS, Ring};
use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{Float, I32, Pred, SharedMemory, SharedPointer, Target, TileShape, parameters, warp};

use self::computing::Computation;
use super::handover::Handover;
pub use super::handover::HandoverArguments;
use super::items::Items;
use super::ones::Ones;
use super::pipeline::{self, BOOKKEEPING_BYTES, RowBuffers, one_each};
use super::tally::Tally;
use super::transfer::{MapArguments, Transfer};
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::schedule::ScheduleArguments;
use crate::kernels::parts::softmax::Softmax;
use crate::kernels::parts::walk::{Tiling, Walk};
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
    pub mover_registers: usize,
    /// In a block.
    pub keys: usize,
    /// Buffers for keys, and as many for values.
    pub key_stages: usize,
    pub query_stages: usize,
    pub queries_in_registers: bool,
    pub tally: Option<Tally>,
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
        handover: HandoverArguments,
        /// Either may be null.
        lse: Address,
        statistics: Address,
    }
}

impl Config {
    pub fn tiling(&self) -> Tiling {
        Tiling { side: Side::Queries, rows: self.groups * GROUP_ROWS, columns: self.keys }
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
        !self.borrows_values() || (self.groups <= self.key_stages && self.keys >= GROUP_ROWS)
    }

    /// Of one buffer for a group's queries and output, for keys, and for values.
    fn buffer_bytes(&self) -> [usize; 3] {
        let widest = if self.borrows_values() { self.dim } else { self.dim.max(self.value_dim) };
        let [rows, keys, values] = [(GROUP_ROWS, widest), (self.keys, self.dim), (self.keys, self.value_dim)]
            .map(|(rows, columns)| self.shape(rows, columns).bytes());
        [rows, keys, values + if self.has_ones() { Ones::bytes(self.keys) } else { 0 }]
    }

    pub fn has_ones(&self) -> bool {
        self.tally == Some(Tally::Ones)
    }

    pub fn sum_columns(&self) -> usize {
        self.value_dim + if self.tally.is_some() { Ones::COLUMNS } else { 0 }
    }

    pub fn shared_bytes(&self) -> usize {
        let [rows, keys, values] = self.buffer_bytes();
        let buffers = self.groups * self.query_stages * rows + self.key_stages * (keys + values);
        buffers + BOOKKEEPING_BYTES + self.groups * Handover::SHARED_BYTES
    }

    /// That a thread hands over with a shared tile.
    pub fn handover_registers(&self) -> usize {
        Softmax::STATE_WORDS + self.sum_columns() / 2
    }

    pub fn build(&self) -> Kernel {
        undivided_ptx::build::<Arguments>(
            "attention_forward",
            Target::Hopper,
            pipeline::threads(self.groups),
            |parameters, shared| {
                let block = Block::new(*self, parameters, shared);
                let [inputs, results] = block.rows.rings();
                if self.has_ones() {
                    Ones::new(self.element, self.keys)
                        .fill(self.key_stages, |stage| block.v.tile(&block.values.slot(stage)));
                }
                let movers: [&dyn Fn(); GROUP_WARPS] =
                    [&|| block.load_keys(), &|| block.load_values(), &|| block.load_queries(), &|| {
                        block.store_outputs()
                    }];
                pipeline::divide(
                    [self.groups, self.mover_registers],
                    &[block.items.ring, inputs, block.keys, block.values, results, block.handover.saved],
                    &[parameters.k, parameters.q, parameters.v, parameters.out],
                    one_each(movers),
                    |worker| Computation::new(&block, worker).run(),
                );
            },
        )
    }
}

/// What all warps of a block share.
struct Block<'a> {
    config: Config,
    parameters: &'a Parameters,
    walk: Walk<'a>,
    items: Items<'a>,
    rows: RowBuffers<'a>,
    keys: Ring,
    values: Ring,
    /// With a mask, a word for each buffer of keys: its first column, plus 1 if it is partly masked.
    notes: SharedPointer,
    handover: Handover<'a>,
    q: Transfer,
    k: Transfer,
    v: Transfer,
    out: Transfer,
}

impl<'a> Block<'a> {
    fn new(config: Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let Config { groups, key_stages, query_stages, dim, value_dim, keys, features, .. } = config;
        let walk = Walk { problem: &parameters.problem, features, tiling: config.tiling() };
        let [row_bytes, key_bytes, value_bytes] = config.buffer_bytes();
        let row_buffers = shared.take("queries", groups * query_stages * row_bytes, TileShape::ALIGNMENT);
        let key_buffers = shared.take("keys", key_stages * key_bytes, TileShape::ALIGNMENT);
        let value_buffers = shared.take("values", key_stages * value_bytes, TileShape::ALIGNMENT);
        let workers = groups * GROUP_WARPS;
        let transfer = |tensor, rows, columns| Transfer { tensor, shape: config.shape(rows, columns), offset: 0 };
        Self {
            config,
            parameters,
            walk,
            items: Items::new(shared, walk, workers + GROUP_WARPS - 1),
            rows: match config.borrows_values() {
                true => RowBuffers::for_inputs(shared, walk, row_buffers, row_bytes),
                false => RowBuffers::new(shared, walk, row_buffers, row_bytes, query_stages),
            },
            keys: Ring::new(shared, key_buffers, key_bytes, key_stages, [1, workers]),
            values: Ring::new(shared, value_buffers, value_bytes, key_stages, [1, workers]),
            notes: shared.take("notes", 4 * key_stages, 4),
            handover: Handover::new(shared, &parameters.handover, groups),
            q: transfer(parameters.q, GROUP_ROWS, dim),
            k: transfer(parameters.k, keys, dim),
            v: transfer(parameters.v, keys, value_dim),
            out: transfer(parameters.out, GROUP_ROWS, value_dim),
        }
    }

    /// Whether one of an item's handover fields is set.
    fn shares(&self, field: I32) -> Pred {
        if self.config.features.has_equal_tiles() { warp::uniform(field).ne(0) } else { false.into() }
    }
}
