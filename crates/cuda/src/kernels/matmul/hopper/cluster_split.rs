//! Split-K inside a cluster of two, through distributed shared memory.
//!
//! Both thread blocks accumulate the same tile, each over its own k-blocks. Then each consumer warpgroup's rows have one
//! owner, which receives the other block's accumulators, adds them and runs the epilogue. A cluster has only one work
//! tile, so the operands' stages are free to hold them.

use undivided_ptx::hopper::{Arrivals, Pipeline, WARPGROUP_ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS};
use undivided_ptx::{Accumulator, F32, I32, Pred, SharedMemory, SharedPointer, branch, grid};

use super::Config;
use crate::kernels::helpers::VECTOR_BYTES;
use crate::kernels::hopper::roles::Warp;

const BLOCKS: usize = 2;
const VECTOR: usize = 4;

#[derive(Clone, Copy)]
pub struct ClusterSplit {
    /// A stage for each warpgroup that this thread block owns. The first one's empty barrier ends both mainloops.
    pub partials: Pipeline,
    stages: usize,
    stage_bytes: usize,
    rank: I32,
}

impl Config {
    /// Of one warpgroup's accumulators.
    fn accumulator_bytes(&self) -> usize {
        self.m_tiles * WARPGROUP_ROWS * self.block_n * size_of::<f32>()
    }

    /// The most that a thread block receives, if its cluster splits K.
    pub fn received_bytes(&self) -> usize {
        self.warpgroups.div_ceil(BLOCKS) * self.accumulator_bytes()
    }
}

impl ClusterSplit {
    pub fn new(shared: &mut SharedMemory, buffers: SharedPointer, config: &Config, rank: I32) -> Self {
        let (stages, stage_bytes) = (config.warpgroups.div_ceil(BLOCKS), config.accumulator_bytes());
        let arrivals = Arrivals { producers: WARPGROUP_WARPS, consumers: BLOCKS * config.warpgroups * WARPGROUP_WARPS };
        Self { partials: Pipeline::new(shared, buffers, stage_bytes, stages, arrivals), stages, stage_bytes, rank }
    }

    pub fn owns(&self, warpgroup: I32) -> Pred {
        (warpgroup % BLOCKS).eq(self.rank)
    }

    /// Sends `accs` to their owner, which adds its own and goes on to `finish`.
    pub fn reduce(&self, consumer: Warp, accs: &[Accumulator], finish: impl FnOnce()) {
        let (stage, mainloops) =
            (self.partials.stage(consumer.warpgroup / BLOCKS), self.partials.stage(self.stages.into()));
        mainloops.release_in_cluster(BLOCKS);
        mainloops.wait_empty();
        let own = stage.buffer + grid::thread() % WARPGROUP_THREADS * VECTOR_BYTES;
        let vectors = || {
            let places = (0..).map(|vector: usize| own + vector * WARPGROUP_THREADS * VECTOR_BYTES);
            accs.iter().flat_map(|accs| accs.registers().chunks(VECTOR)).zip(places)
        };
        let receive = || {
            stage.fill(self.stage_bytes / WARPGROUP_WARPS, |_| {});
            stage.wait_full();
            for (sums, place) in vectors() {
                sums.iter().zip(place.load_vector::<F32, VECTOR>()).for_each(|(&sum, term)| sum.set(sum + term));
            }
            finish();
        };
        let send = || {
            let peer = self.rank ^ 1;
            let done = stage.full_barrier().in_block(peer);
            for (sums, place) in vectors() {
                place.in_block(peer).send(&sums.iter().map(|sum| sum.to_bits()).collect::<Vec<_>>(), done);
            }
        };
        branch(self.owns(consumer.warpgroup), receive, send);
    }
}
