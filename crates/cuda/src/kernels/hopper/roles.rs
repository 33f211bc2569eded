//! Warp specialization: each warpgroup of a block takes a role, and `setmaxnreg` moves registers between the roles.

use undivided_ptx::grid::{self, NamedBarrier};
use undivided_ptx::hopper::{self, Pipeline, WARPGROUP_THREADS, WARPGROUP_WARPS, elect_one};
use undivided_ptx::{Accumulator, F32, Fragments, I32, SharedTile, branch, warp, when};

use super::tma::TmaParameters;

/// Shared memory for barriers and the queue of work tiles.
pub const BOOKKEEPING_BYTES: usize = 704;

/// The registers that each consumer thread can have, if each producer thread keeps `producer_registers`.
pub const fn consumer_registers(warpgroups: usize, producer_registers: usize) -> usize {
    // One warpgroup has enough without `setmaxnreg`.
    if warpgroups == 1 {
        240
    } else {
        (launch_registers(warpgroups) * (warpgroups + 1) - producer_registers) / warpgroups / 8 * 8
    }
}

/// A launch gives all threads the same multiple of 8, out of 2¹⁶ in all.
pub const fn launch_registers(warpgroups: usize) -> usize {
    (1 << 16) / threads(warpgroups) / 8 * 8
}

pub const fn threads(warpgroups: usize) -> usize {
    WARPGROUP_THREADS * (warpgroups + 1)
}

/// One of the warps of a [`Role`].
#[derive(Clone, Copy)]
pub struct Warp {
    pub warpgroup: I32,
    /// Among all of the role's warps.
    pub warp: I32,
}

impl Warp {
    /// Its first row in the block's tile.
    pub fn row(self) -> I32 {
        self.warp * Accumulator::ROWS
    }

    /// Its rows of its warpgroup's tile.
    pub fn rows_of(self, tile: SharedTile) -> SharedTile {
        tile.rows(self.warp % WARPGROUP_WARPS * Accumulator::ROWS, Accumulator::ROWS)
    }

    /// Rounds `acc`, times each row's factor, into its rows of `tile`.
    pub fn store_rows(self, tile: SharedTile, acc: &Accumulator, factors: [F32; 2]) {
        let rounded = Fragments::rounded(tile.shape.element, acc, |cell, value| value * factors[cell.half]);
        self.rows_of(tile).store(&rounded);
    }
}

/// Warpgroups with one job.
pub struct Role<'a> {
    pub warpgroups: usize,
    /// What each of their threads has.
    pub registers: usize,
    pub run: &'a dyn Fn(Warp),
}

/// Sets up `pipelines`, then hands out the block's warpgroups to `roles`, in order.
pub fn assign(pipelines: &[Pipeline], tensors: &[TmaParameters], roles: &[Role]) {
    let warp = warp::index();
    when(warp.eq(0), || when(elect_one(), || Pipeline::initialize(pipelines)));
    when(warp.eq(1), || when(elect_one(), || tensors.iter().for_each(|tensor| tensor.map.prefetch())));
    grid::sync_block();
    let warpgroups = roles[1..].iter().map(|role| role.warpgroups).sum();
    take_role(warp, 0, roles, (warpgroups > 1).then(|| launch_registers(warpgroups)));
}

/// `roles` start at the warp `first`. Where `setmaxnreg` is used, each thread begins with `held` registers.
fn take_role(warp: I32, first: usize, roles: &[Role], held: Option<usize>) {
    let (&Role { warpgroups, registers, run }, later) = roles.split_first().expect("a block has roles");
    let (end, own) = (first + warpgroups * WARPGROUP_WARPS, || {
        match held {
            Some(held) if registers > held => hopper::setmaxnreg_inc(registers),
            Some(_) => hopper::setmaxnreg_dec(registers),
            None => {}
        }
        let warp = warp - first;
        run(Warp { warpgroup: if warpgroups == 1 { 0.into() } else { warp / WARPGROUP_WARPS }, warp });
    });
    if later.is_empty() { own() } else { branch(warp.lt(end), own, || take_role(warp, end, later, held)) }
}

/// The usual two roles: one `producer` warpgroup, and consumer `warpgroups` that have all other registers and
/// `compute`.
pub fn specialize(
    warpgroups: usize,
    producer_registers: usize,
    pipelines: &[Pipeline],
    tensors: &[TmaParameters],
    producer: impl Fn(Warp),
    compute: impl Fn(Warp),
) {
    let producers = Role { warpgroups: 1, registers: producer_registers, run: &producer };
    let consumers = Role { warpgroups, registers: consumer_registers(warpgroups, producer_registers), run: &compute };
    assign(pipelines, tensors, &[producers, consumers]);
}

/// Gives each warp of a warpgroup one of `jobs`.
pub fn one_each(jobs: [&dyn Fn(); WARPGROUP_WARPS]) -> impl Fn(Warp) {
    move |consumer| jobs.iter().zip(0..).for_each(|(job, index)| when(consumer.warp.eq(index), job))
}

/// Named barriers that make the warpgroups issue their wgmmas in turn, so that one's softmax runs under another's
/// wgmmas.
#[derive(Clone, Copy)]
pub struct PingPong {
    /// This warpgroup's barrier, and the next one's.
    barriers: Option<[NamedBarrier; 2]>,
    warpgroup: I32,
}

impl PingPong {
    pub fn new(warpgroups: usize, consumer: Warp) -> Self {
        let barrier = |warpgroup: I32| NamedBarrier { number: warpgroup + 1, threads: 2 * WARPGROUP_THREADS };
        let is_last = consumer.warpgroup.eq(warpgroups - 1);
        let barriers =
            (warpgroups > 1).then(|| [barrier(consumer.warpgroup), barrier(is_last.select(0, consumer.warpgroup + 1))]);
        if let Some([_, next]) = barriers {
            when(is_last, || next.arrive());
        }
        Self { barriers, warpgroup: consumer.warpgroup }
    }

    pub fn in_turn(self, start: impl FnOnce()) {
        self.barriers.inspect(|[own, _]| own.sync());
        start();
        self.barriers.inspect(|[_, next]| next.arrive());
    }

    /// Takes the turn that nobody needs, so that no barrier is left half entered.
    pub fn close(self) {
        self.barriers.inspect(|[own, _]| when(self.warpgroup.eq(0), || own.sync()));
    }
}
