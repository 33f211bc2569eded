//! The main kernel for many rows on Hopper, with warpgroup products. Four warps are [`moving`] rows from wherever
//! their pages lie, and two warpgroups are [`computing`].

mod computing;
mod moving;

use undivided_ptx::hopper::{Arrivals, Pipeline, TmaDescriptor, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{I32, SharedMemory, Target, TileShape, parameters};

use self::computing::Consumer;
use super::decode;
use super::schedule::{Piece, Schedule};
use crate::kernels::hopper::ones::Ones;
use crate::kernels::hopper::queue::Queue;
use crate::kernels::hopper::roles::{self, BOOKKEEPING_BYTES};
use crate::kernels::hopper::transfer::MapArguments;

pub const GROUPS: usize = 2;
/// The rows that the moving threads copy side by side.
pub const BOX_GRAIN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Its teams are whole warpgroups with one strip, and its stages are those of keys.
    pub tiles: decode::Config,
    /// The keys in a tensor copy, a multiple of [`BOX_GRAIN`] in one page; `None` if the caches allow no such copy.
    pub box_keys: Option<usize>,
    pub value_stages: usize,
    pub query_stages: usize,
    /// Whether the values have [`Ones`] beside them.
    pub has_ones: bool,
    /// See [`tracker`](crate::kernels::hopper::tracker). It needs the ones.
    pub speculates: bool,
    /// What each moving thread keeps; the computing ones get the rest.
    pub producer_registers: usize,
}

parameters! {
    pub struct Arguments => Parameters {
        main: decode::Arguments,
        /// Of keys and values, if there are tensor copies.
        maps: [MapArguments; 2],
    }
}

impl Config {
    /// Of queries, keys and values.
    fn stages(&self) -> [usize; 3] {
        [self.query_stages, self.tiles.stages, if self.tiles.mla { 0 } else { self.value_stages }]
    }

    /// Of one buffer of each.
    fn buffer_bytes(&self) -> [usize; 3] {
        let [queries, keys, values] = self.tiles.shapes().map(TileShape::bytes);
        [queries, keys, values + if self.has_ones { Ones::bytes(self.tiles.keys) } else { 0 }]
    }

    pub fn shared_bytes(&self) -> usize {
        let buffers = self.buffer_bytes().into_iter().zip(self.stages()).map(|(bytes, stages)| stages * bytes);
        buffers.sum::<usize>() + BOOKKEEPING_BYTES
    }

    /// Of a warpgroup.
    fn sum_columns(&self) -> usize {
        self.tiles.slice() + if self.has_ones { Ones::COLUMNS } else { 0 }
    }

    fn ones(&self) -> Option<Ones> {
        self.has_ones.then(|| Ones::new(self.tiles.element, self.tiles.keys))
    }

    pub fn build(&self) -> Kernel {
        let threads = roles::threads(GROUPS);
        undivided_ptx::build::<Arguments>("attention_cached_prefill", Target::Hopper, threads, |parameters, shared| {
            let block = Block::new(self, parameters, shared);
            if let Some(ones) = self.ones() {
                ones.fill(self.value_stages, |stage| self.tiles.shapes()[2].at(block.values.stage(stage).buffer));
            }
            roles::divide(
                [GROUPS, self.producer_registers],
                &[block.pieces.pipeline, block.queries, block.keys, block.values],
                &parameters.maps,
                |producer| block.load(producer.warp),
                |consumer| Consumer::new(&block, consumer).run(),
            );
        })
    }
}

/// What all warps of a block share.
struct Block<'a> {
    config: &'a Config,
    parameters: &'a decode::Parameters,
    maps: [TmaDescriptor; 2],
    schedule: Schedule<'a>,
    pieces: Queue<{ Piece::WORDS }>,
    queries: Pipeline,
    keys: Pipeline,
    values: Pipeline,
}

/// A warp's turn in the queue and in the rings. Only a piece with steps has queries.
struct Turns {
    piece: I32,
    queries: I32,
    keys: I32,
}

impl Turns {
    fn new(first: i32) -> Self {
        Self { piece: I32::variable(first), queries: I32::variable(first), keys: I32::variable(first) }
    }
}

impl<'a> Block<'a> {
    fn new(config: &'a Config, parameters: &'a Parameters, shared: &mut SharedMemory) -> Self {
        let (parameters, maps) = (&parameters.main, parameters.maps.map(|it| it.map));
        let (bytes, stages) = (config.buffer_bytes(), config.stages());
        let buffers = [0, 1, 2].map(|at| shared.take("tiles", stages[at] * bytes[at], TileShape::ALIGNMENT));
        let consumers = GROUPS * WARPGROUP_WARPS;
        let [queries, keys, values] = [0, 1, 2].map(|at| {
            Pipeline::new(
                shared,
                buffers[at],
                bytes[at],
                stages[at],
                Arrivals { producers: WARPGROUP_THREADS, consumers },
            )
        });
        let (schedule, pieces) = (config.tiles.schedule(parameters, true), Queue::new(shared, consumers));
        Self { config, parameters, maps, schedule, pieces, queries, keys, values }
    }
}
