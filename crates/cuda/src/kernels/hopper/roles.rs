//! What the forward and backward kernels share: the warps' roles, and the way of tiles in and out.

use undivided_ptx::grid::{self, NamedBarrier};
use undivided_ptx::hopper::{
    self, Arrivals, Pipeline, Stage, WARPGROUP_ROWS, WARPGROUP_THREADS, WARPGROUP_WARPS, elect_one,
    tma_store_commit_and_wait,
};
use undivided_ptx::{Accumulator, F32, Fragments, I32, SharedMemory, SharedPointer, SharedTile, branch, warp, when};

use super::transfer::{self, MapParameters, Place, TmaTile};
use crate::kernels::parts::block_info::{BlockInfo, WorkTile};

/// Shared memory for barriers and the queue of items.
pub const BOOKKEEPING_BYTES: usize = 704;

/// The registers that each computing thread can have, if the moving ones keep `producer_registers`.
pub const fn consumer_registers(groups: usize, producer_registers: usize) -> usize {
    // One group has enough without trading.
    if groups == 1 { 240 } else { (launch_registers(groups) * (groups + 1) - producer_registers) / groups / 8 * 8 }
}

/// A launch gives all threads the same multiple of 8, out of 2¹⁶ in all.
pub const fn launch_registers(groups: usize) -> usize {
    (1 << 16) / threads(groups) / 8 * 8
}

pub const fn threads(groups: usize) -> usize {
    WARPGROUP_THREADS * (groups + 1)
}

/// One of the warps of a [`Role`].
#[derive(Clone, Copy)]
pub struct Warp {
    pub group: I32,
    /// Among all of the role's warps.
    pub warp: I32,
}

impl Warp {
    /// Its first row in the block's tile.
    pub fn row(self) -> I32 {
        self.warp * Accumulator::ROWS
    }

    /// Its rows of its group's tile.
    pub fn rows_of(self, tile: SharedTile) -> SharedTile {
        tile.rows(self.warp % WARPGROUP_WARPS * Accumulator::ROWS, Accumulator::ROWS)
    }

    /// Rounds `sums`, times each row's factor, into its rows of `tile`.
    pub fn store_rows(self, tile: SharedTile, sums: &Accumulator, factors: [F32; 2]) {
        let rounded = Fragments::rounded(tile.shape.element, sums, |cell, sum| sum * factors[cell.half]);
        self.rows_of(tile).store(&rounded);
    }
}

/// Warpgroups with one job.
pub struct Role<'a> {
    pub groups: usize,
    /// What each of their threads has.
    pub registers: usize,
    pub run: &'a dyn Fn(Warp),
}

/// Sets up `pipelines`, then hands out the block's warpgroups to `roles`, in order.
pub fn assign(pipelines: &[Pipeline], tensors: &[MapParameters], roles: &[Role]) {
    let warp = warp::index();
    when(warp.eq(0), || when(elect_one(), || Pipeline::initialize(pipelines)));
    when(warp.eq(1), || when(elect_one(), || tensors.iter().for_each(|tensor| tensor.map.prefetch())));
    grid::sync_block();
    let groups = roles[1..].iter().map(|role| role.groups).sum();
    take_role(warp, 0, roles, (groups > 1).then(|| launch_registers(groups)));
}

/// `roles` start at the warp `first`. Where registers are traded, each thread begins with `held`.
fn take_role(warp: I32, first: usize, roles: &[Role], held: Option<usize>) {
    let (&Role { groups, registers, run }, later) = roles.split_first().expect("a block has roles");
    let (end, own) = (first + groups * WARPGROUP_WARPS, || {
        match held {
            Some(held) if registers > held => hopper::setmaxnreg_inc(registers),
            Some(_) => hopper::setmaxnreg_dec(registers),
            None => {}
        }
        let warp = warp - first;
        run(Warp { group: if groups == 1 { 0.into() } else { warp / WARPGROUP_WARPS }, warp });
    });
    if later.is_empty() { own() } else { branch(warp.lt(end), own, || take_role(warp, end, later, held)) }
}

/// The usual two roles: one warpgroup that runs `producer`, and `groups` that have all other registers and `compute`.
pub fn specialize(
    groups: usize,
    producer_registers: usize,
    pipelines: &[Pipeline],
    tensors: &[MapParameters],
    producer: impl Fn(Warp),
    compute: impl Fn(Warp),
) {
    let producers = Role { groups: 1, registers: producer_registers, run: &producer };
    let consumers = Role { groups, registers: consumer_registers(groups, producer_registers), run: &compute };
    assign(pipelines, tensors, &[producers, consumers]);
}

/// Gives each warp of a warpgroup one of `jobs`.
pub fn one_each(jobs: [&dyn Fn(); WARPGROUP_WARPS]) -> impl Fn(Warp) {
    move |consumer| jobs.iter().zip(0..).for_each(|(job, index)| when(consumer.warp.eq(index), job))
}

/// Each warpgroup's buffer for its own rows. An item's inputs are loaded into it and its results leave from it.
#[derive(Clone, Copy)]
pub struct RowBuffers<'a> {
    inputs: Pipeline,
    /// The same buffers. Its empty barriers are used only where results leave from elsewhere.
    results: Pipeline,
    block_info: BlockInfo<'a>,
    groups: usize,
    stages: usize,
}

impl<'a> RowBuffers<'a> {
    /// `buffers` has room for `stages` buffers of `bytes` for each group.
    pub fn new(
        shared: &mut SharedMemory,
        block_info: BlockInfo<'a>,
        buffers: SharedPointer,
        bytes: usize,
        stages: usize,
    ) -> Self {
        Self::released_by(1, shared, block_info, buffers, [bytes, stages])
    }

    /// One stage, whose results leave through [`Self::store_from`]. Each computing warp releases its slot.
    pub fn for_inputs(
        shared: &mut SharedMemory,
        block_info: BlockInfo<'a>,
        buffers: SharedPointer,
        bytes: usize,
    ) -> Self {
        Self::released_by(WARPGROUP_WARPS, shared, block_info, buffers, [bytes, 1])
    }

    fn released_by(
        warps: usize,
        shared: &mut SharedMemory,
        block_info: BlockInfo<'a>,
        buffers: SharedPointer,
        [bytes, stages]: [usize; 2],
    ) -> Self {
        let groups = block_info.tiling.rows / WARPGROUP_ROWS;
        let [inputs, results] = [[1, warps], [WARPGROUP_WARPS, 1]].map(|[producers, consumers]| {
            Pipeline::new(shared, buffers, bytes, groups * stages, Arrivals { producers, consumers })
        });
        Self { inputs, results, block_info, groups, stages }
    }

    pub fn pipelines(&self) -> [Pipeline; 2] {
        [self.inputs, self.results]
    }

    pub fn stage(&self, iteration: I32, group: impl Into<I32>) -> Stage {
        self.inputs.stage(iteration * self.groups + group)
    }

    fn place(&self, work: &WorkTile, group: usize) -> Place {
        let (side, row) = (self.block_info.tiling.side, work.row + group * WARPGROUP_ROWS);
        Place::new(self.block_info.features.batching, side, &work.sequence, side.pick(work.head, work.kv_head), row)
    }

    /// One lane asks for each group's rows to be brought into L2.
    pub fn prefetch(&self, work: &WorkTile, tma_tiles: &[TmaTile]) {
        for group in 0..self.groups {
            tma_tiles.iter().for_each(|transfer| transfer.prefetch(self.place(work, group)));
        }
    }

    /// Loads each group's rows.
    pub fn load(&self, iteration: I32, work: &WorkTile, tma_tiles: &[TmaTile]) {
        if self.stages == 1 {
            // The buffer is busy until the previous item ends, so at least shorten the way from there.
            when(iteration.gt(0) & elect_one(), || self.prefetch(work, tma_tiles));
        }
        for group in 0..self.groups {
            let stage = self.stage(iteration, group);
            stage.wait_empty();
            transfer::load(&stage, tma_tiles, self.place(work, group));
        }
    }

    /// A computing warp has staged its results.
    pub fn finish(&self, iteration: I32, consumer: Warp) {
        hopper::fence_proxy_async();
        self.leave(iteration, consumer);
    }

    /// A computing warp has none to stage.
    pub fn leave(&self, iteration: I32, consumer: Warp) {
        warp::sync();
        self.results.stage(iteration * self.groups + consumer.group).commit();
    }

    /// Waits for each group to finish, and frees its buffer after `dispatch`. That runs in one lane, and is given
    /// the group and a function that stores its results.
    pub fn store(&self, iteration: I32, work: &WorkTile, tma_tiles: &[TmaTile], dispatch: impl Fn(usize, &dyn Fn())) {
        for group in 0..self.groups {
            let stage = self.stage(iteration, group);
            self.store_group(iteration, work, tma_tiles, (group, stage), &dispatch);
            stage.release();
        }
    }

    /// Like [`Self::store`], from the buffer that each group has borrowed.
    pub fn store_from(
        &self,
        borrowed: impl Fn(usize) -> Stage,
        iteration: I32,
        work: &WorkTile,
        tma_tiles: &[TmaTile],
        dispatch: impl Fn(usize, &dyn Fn()),
    ) {
        for group in 0..self.groups {
            self.store_group(iteration, work, tma_tiles, (group, borrowed(group)), &dispatch);
            self.results.stage(iteration * self.groups + group).release();
        }
    }

    /// Waits until `group` has given back what it borrowed in the turn before.
    pub fn await_returned(&self, iteration: I32, group: usize) {
        self.results.stage(iteration * self.groups + group).wait_empty();
    }

    fn store_group(
        &self,
        iteration: I32,
        work: &WorkTile,
        tma_tiles: &[TmaTile],
        (group, source): (usize, Stage),
        dispatch: impl Fn(usize, &dyn Fn()),
    ) {
        let place = self.place(work, group);
        self.results.stage(iteration * self.groups + group).wait_full();
        let store = || {
            tma_tiles.iter().for_each(|transfer| transfer.store(&source, place));
            tma_store_commit_and_wait();
        };
        when(elect_one(), || dispatch(group, &store));
    }
}

/// Makes the warpgroups start their products in turn, so that one's softmax runs under another's products.
#[derive(Clone, Copy)]
pub struct PingPong {
    /// This group's gate and the next group's.
    barriers: Option<[NamedBarrier; 2]>,
    group: I32,
}

impl PingPong {
    pub fn new(groups: usize, consumer: Warp) -> Self {
        let gate = |group: I32| NamedBarrier { number: group + 1, threads: 2 * WARPGROUP_THREADS };
        let is_last = consumer.group.eq(groups - 1);
        let barriers = (groups > 1).then(|| [gate(consumer.group), gate(is_last.select(0, consumer.group + 1))]);
        if let Some([_, next]) = barriers {
            when(is_last, || next.arrive());
        }
        Self { barriers, group: consumer.group }
    }

    pub fn in_turn(self, start: impl FnOnce()) {
        self.barriers.inspect(|[own, _]| own.sync());
        start();
        self.barriers.inspect(|[_, next]| next.arrive());
    }

    /// Takes the turn that nobody needs, so that no barrier is left half entered.
    pub fn close(self) {
        self.barriers.inspect(|[own, _]| when(self.group.eq(0), || own.sync()));
    }
}
