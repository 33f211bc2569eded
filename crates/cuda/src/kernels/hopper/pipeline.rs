//! What the forward and backward kernels share: the warps' roles, and the way of tiles in and out.

use undivided_ptx::grid::{self, NamedBarrier};
use undivided_ptx::hopper::{self, GROUP_ROWS, GROUP_THREADS, GROUP_WARPS, Ring, Slot, await_stores_read, elected};
use undivided_ptx::{Accumulator, F32, Fragments, I32, SharedMemory, SharedPointer, SharedTile, branch, warp, when};

use super::transfer::{self, MapParameters, Place, Transfer};
use crate::kernels::parts::walk::{Item, Walk};

/// Shared memory for barriers and the queue of items.
pub const BOOKKEEPING_BYTES: usize = 704;

/// The registers that each computing thread can have, if the moving ones keep `mover_registers`.
pub const fn worker_registers(groups: usize, mover_registers: usize) -> usize {
    // One group has enough without trading.
    if groups == 1 { 240 } else { (launch_registers(groups) * (groups + 1) - mover_registers) / groups / 8 * 8 }
}

/// A launch gives all threads the same multiple of 8, out of 2¹⁶ in all.
pub const fn launch_registers(groups: usize) -> usize {
    (1 << 16) / threads(groups) / 8 * 8
}

pub const fn threads(groups: usize) -> usize {
    GROUP_THREADS * (groups + 1)
}

/// One of the warps of a [`Role`].
#[derive(Clone, Copy)]
pub struct Worker {
    pub group: I32,
    /// Among all of the role's warps.
    pub warp: I32,
}

impl Worker {
    /// Its first row in the block's tile.
    pub fn row(self) -> I32 {
        self.warp * Accumulator::ROWS
    }

    /// Its rows of its group's tile.
    pub fn rows_of(self, tile: SharedTile) -> SharedTile {
        tile.rows(self.warp % GROUP_WARPS * Accumulator::ROWS, Accumulator::ROWS)
    }

    /// Rounds `sums`, times each row's factor, into its rows of `tile`.
    pub fn stage(self, tile: SharedTile, sums: &Accumulator, factors: [F32; 2]) {
        let rounded = Fragments::rounded(tile.shape.element, sums, |cell, sum| sum * factors[cell.half]);
        self.rows_of(tile).store(&rounded);
    }
}

/// Warpgroups with one job.
pub struct Role<'a> {
    pub groups: usize,
    /// What each of their threads has.
    pub registers: usize,
    pub run: &'a dyn Fn(Worker),
}

/// Sets up `rings`, then hands out the block's warpgroups to `roles`, in order.
pub fn assign(rings: &[Ring], tensors: &[MapParameters], roles: &[Role]) {
    let warp = warp::index();
    when(warp.eq(0), || when(elected(), || Ring::initialize(rings)));
    when(warp.eq(1), || when(elected(), || tensors.iter().for_each(|tensor| tensor.map.prefetch())));
    grid::sync_block();
    let groups = roles[1..].iter().map(|role| role.groups).sum();
    take_role(warp, 0, roles, (groups > 1).then(|| launch_registers(groups)));
}

/// `roles` start at the warp `first`. Where registers are traded, each thread begins with `held`.
fn take_role(warp: I32, first: usize, roles: &[Role], held: Option<usize>) {
    let (&Role { groups, registers, run }, later) = roles.split_first().expect("a block has roles");
    let (end, own) = (first + groups * GROUP_WARPS, || {
        match held {
            Some(held) if registers > held => hopper::grow_registers(registers),
            Some(_) => hopper::shrink_registers(registers),
            None => {}
        }
        let warp = warp - first;
        run(Worker { group: if groups == 1 { 0.into() } else { warp / GROUP_WARPS }, warp });
    });
    if later.is_empty() { own() } else { branch(warp.lt(end), own, || take_role(warp, end, later, held)) }
}

/// The usual two roles: one warpgroup that runs `mover`, and `groups` that have all other registers and `compute`.
pub fn divide(
    [groups, mover_registers]: [usize; 2],
    rings: &[Ring],
    tensors: &[MapParameters],
    mover: impl Fn(Worker),
    compute: impl Fn(Worker),
) {
    let movers = Role { groups: 1, registers: mover_registers, run: &mover };
    let workers = Role { groups, registers: worker_registers(groups, mover_registers), run: &compute };
    assign(rings, tensors, &[movers, workers]);
}

/// Gives each warp of a warpgroup one of `jobs`.
pub fn one_each(jobs: [&dyn Fn(); GROUP_WARPS]) -> impl Fn(Worker) {
    move |worker| jobs.iter().zip(0..).for_each(|(job, index)| when(worker.warp.eq(index), job))
}

/// Each warpgroup's buffer for its own rows. An item's inputs are loaded into it and its results leave from it.
#[derive(Clone, Copy)]
pub struct RowBuffers<'a> {
    inputs: Ring,
    /// The same buffers. Its empty barriers are used only where results leave from elsewhere.
    results: Ring,
    walk: Walk<'a>,
    groups: usize,
    stages: usize,
}

impl<'a> RowBuffers<'a> {
    /// `buffers` has room for `stages` buffers of `bytes` for each group.
    pub fn new(shared: &mut SharedMemory, walk: Walk<'a>, buffers: SharedPointer, bytes: usize, stages: usize) -> Self {
        Self::released_by(1, shared, walk, buffers, [bytes, stages])
    }

    /// One stage, whose results leave through [`Self::store_from`]. Each computing warp releases its slot.
    pub fn for_inputs(shared: &mut SharedMemory, walk: Walk<'a>, buffers: SharedPointer, bytes: usize) -> Self {
        Self::released_by(GROUP_WARPS, shared, walk, buffers, [bytes, 1])
    }

    fn released_by(
        warps: usize,
        shared: &mut SharedMemory,
        walk: Walk<'a>,
        buffers: SharedPointer,
        [bytes, stages]: [usize; 2],
    ) -> Self {
        let groups = walk.tiling.rows / GROUP_ROWS;
        let [inputs, results] =
            [[1, warps], [GROUP_WARPS, 1]].map(|warps| Ring::new(shared, buffers, bytes, groups * stages, warps));
        Self { inputs, results, walk, groups, stages }
    }

    pub fn rings(&self) -> [Ring; 2] {
        [self.inputs, self.results]
    }

    pub fn slot(&self, turn: I32, group: impl Into<I32>) -> Slot {
        self.inputs.slot(turn * self.groups + group)
    }

    fn place(&self, item: &Item, group: usize) -> Place {
        let (side, row) = (self.walk.tiling.side, item.row + group * GROUP_ROWS);
        Place::new(self.walk.features.batching, side, &item.sequence, side.pick(item.head, item.key_head), row)
    }

    /// One lane asks for each group's rows to be brought into L2.
    pub fn prefetch(&self, item: &Item, transfers: &[Transfer]) {
        for group in 0..self.groups {
            transfers.iter().for_each(|transfer| transfer.prefetch(self.place(item, group)));
        }
    }

    /// Loads each group's rows.
    pub fn load(&self, turn: I32, item: &Item, transfers: &[Transfer]) {
        if self.stages == 1 {
            // The buffer is busy until the previous item ends, so at least shorten the way from there.
            when(turn.gt(0) & elected(), || self.prefetch(item, transfers));
        }
        for group in 0..self.groups {
            let slot = self.slot(turn, group);
            slot.await_empty();
            transfer::load(&slot, transfers, self.place(item, group));
        }
    }

    /// A computing warp has staged its results.
    pub fn finish(&self, turn: I32, worker: Worker) {
        hopper::publish_shared_writes();
        self.leave(turn, worker);
    }

    /// A computing warp has none to stage.
    pub fn leave(&self, turn: I32, worker: Worker) {
        warp::sync();
        self.results.slot(turn * self.groups + worker.group).publish();
    }

    /// Waits for each group to finish, and frees its buffer after `dispatch`. That runs in one lane, and is given
    /// the group and a function that stores its results.
    pub fn store(&self, turn: I32, item: &Item, transfers: &[Transfer], dispatch: impl Fn(usize, &dyn Fn())) {
        for group in 0..self.groups {
            let slot = self.slot(turn, group);
            self.store_group(turn, item, transfers, (group, slot), &dispatch);
            slot.release();
        }
    }

    /// Like [`Self::store`], from the buffer that each group has borrowed.
    pub fn store_from(
        &self,
        borrowed: impl Fn(usize) -> Slot,
        turn: I32,
        item: &Item,
        transfers: &[Transfer],
        dispatch: impl Fn(usize, &dyn Fn()),
    ) {
        for group in 0..self.groups {
            self.store_group(turn, item, transfers, (group, borrowed(group)), &dispatch);
            self.results.slot(turn * self.groups + group).release();
        }
    }

    /// Waits until `group` has given back what it borrowed in the turn before.
    pub fn await_returned(&self, turn: I32, group: usize) {
        self.results.slot(turn * self.groups + group).await_empty();
    }

    fn store_group(
        &self,
        turn: I32,
        item: &Item,
        transfers: &[Transfer],
        (group, source): (usize, Slot),
        dispatch: impl Fn(usize, &dyn Fn()),
    ) {
        let place = self.place(item, group);
        self.results.slot(turn * self.groups + group).await_full();
        let store = || {
            transfers.iter().for_each(|transfer| transfer.store(&source, place));
            await_stores_read();
        };
        when(elected(), || dispatch(group, &store));
    }
}

/// Makes the warpgroups start their products in turn, so that one's softmax runs under another's products.
#[derive(Clone, Copy)]
pub struct Gates {
    /// This group's gate and the next group's.
    barriers: Option<[NamedBarrier; 2]>,
    group: I32,
}

impl Gates {
    pub fn new(groups: usize, worker: Worker) -> Self {
        let gate = |group: I32| NamedBarrier { number: group + 1, threads: 2 * GROUP_THREADS };
        let is_last = worker.group.eq(groups - 1);
        let barriers = (groups > 1).then(|| [gate(worker.group), gate(is_last.select(0, worker.group + 1))]);
        if let Some([_, next]) = barriers {
            when(is_last, || next.arrive());
        }
        Self { barriers, group: worker.group }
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
