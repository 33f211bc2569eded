//! Hopper's asynchronous units: barriers in shared memory, tensor copies and warpgroup products.

pub mod cluster;
mod copy;
mod product;
mod ring;

pub use copy::{MapHandle, add_floats, await_stores_read, await_stores_read_but, commit_stores, publish_shared_writes};
pub use product::{Left, Right, await_products, multiply, multiply_add, start_products};
pub use ring::{Barrier, Ring, Slot};

use crate::module::emit;
use crate::{Pred, Register};

/// Threads in a warpgroup.
pub const GROUP_THREADS: usize = 128;
pub const GROUP_WARPS: usize = 4;
/// Rows of a warpgroup's product.
pub const GROUP_ROWS: usize = 64;

/// True in one lane of the warp, the same one each time.
pub fn elected() -> Pred {
    let one = Pred::unset();
    emit!("elect.sync _|{one}, -1;");
    one
}

/// This warpgroup gives up its registers beyond `count` a thread.
pub fn shrink_registers(count: usize) {
    emit!("setmaxnreg.dec.sync.aligned.u32 {count};");
}

/// This warpgroup takes registers that others gave up, until it has `count` a thread.
pub fn grow_registers(count: usize) {
    emit!("setmaxnreg.inc.sync.aligned.u32 {count};");
}

/// In a launch that [starts early](crate::launch::Launch), waits for the stream's previous kernel and its writes.
pub fn await_previous_launch() {
    emit!("griddepcontrol.wait;");
}

/// Lets the stream's next kernel start early, once every block has come here.
pub fn admit_next_launch() {
    emit!("griddepcontrol.launch_dependents;");
}
