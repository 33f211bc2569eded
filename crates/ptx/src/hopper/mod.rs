//! Hopper's instructions: mbarrier pipelines, TMA, wgmma, clusters, `setmaxnreg` and programmatic dependent launch.

pub mod cluster;
mod pipeline;
mod tma;
mod wgmma;

pub use pipeline::{Arrivals, Barrier, Pipeline, Stage};
pub use tma::{
    TmaDescriptor, bulk_reduce_add, fence_proxy_async, tma_store_commit, tma_store_commit_and_wait, tma_store_wait,
    tma_store_wait_written,
};
pub use wgmma::{OperandA, OperandB, wgmma, wgmma_accumulate, wgmma_batch, wgmma_s8, wgmma_wait};

use crate::module::emit;
use crate::{Pred, Register};

/// Threads in a warpgroup.
pub const WARPGROUP_THREADS: usize = 128;
pub const WARPGROUP_WARPS: usize = 4;
/// The M of a wgmma.
pub const WARPGROUP_ROWS: usize = 64;

/// True in one lane of the warp, the same one each time.
pub fn elect_one() -> Pred {
    let one = Pred::unset();
    emit!("elect.sync _|{one}, -1;");
    one
}

/// This warpgroup releases its registers beyond `count` a thread.
pub fn setmaxnreg_dec(count: usize) {
    emit!("setmaxnreg.dec.sync.aligned.u32 {count};");
}

/// This warpgroup takes registers that others released, until it has `count` a thread.
pub fn setmaxnreg_inc(count: usize) {
    emit!("setmaxnreg.inc.sync.aligned.u32 {count};");
}

/// With [programmatic dependent launch](crate::launch::Launch::pdl), waits for the stream's previous kernel and its
/// writes.
pub fn griddep_wait() {
    emit!("griddepcontrol.wait;");
}

/// Lets the stream's next kernel start, once every block has come here.
pub fn griddep_launch_dependents() {
    emit!("griddepcontrol.launch_dependents;");
}
