//! `write_cache`: the copies of [`append`](super::append), to slots that the caller lists.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{Target, parameters, warp, when};

use super::append::{self, Transfer};
use crate::kernels::helpers::{self, TensorArguments};
use crate::kernels::lengths::fault::{FirstFault, Kind};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// It has no rotation, and its batching and page size are not used.
    pub rows: append::Config,
    pub slot_bytes: usize,
}

parameters! {
    pub struct Arguments => Parameters {
        /// Keys and values, and their caches.
        sources: [TensorArguments; 2],
        targets: [TensorArguments; 2],
        slots: TensorArguments,
        /// Tokens, and the tasks of each.
        extents: [i32; 2],
        kv_heads: i32,
        page_size: i32,
        slot_count: i32,
        /// Where a slot beyond the cache is recorded.
        record: Address,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        helpers::build::<Arguments>("write_cache", target, |parameters, _| {
            helpers::with_task(warp::LANES, parameters.extents, |[token, task]| {
                let Parameters { sources, targets, slots, kv_heads, page_size, slot_count, record, .. } = parameters;
                let slot = helpers::load_index(slots.at(&[token]), true.into(), self.slot_bytes);
                let (fault, is_leader) = (FirstFault::none(), task.eq(0) & warp::lane().eq(0));
                fault.flag_if(slot.ge(*slot_count) & is_leader, Kind::Slot, token, slot, *slot_count - 1);
                fault.report(*record);
                when(slot.below(*slot_count), || {
                    let transfer = Transfer { sources, targets, kv_heads: *kv_heads, sequence: 0.into() };
                    let place = || (slot.div_rem(*page_size).into(), true.into());
                    self.rows.copy(transfer, [0.into(), token, task], None, place);
                });
            });
        })
    }
}
