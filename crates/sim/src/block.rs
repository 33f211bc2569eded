//! What the warps of a block share.

use std::collections::HashMap;

use crate::instructions::barrier::{Mbarrier, NamedBarrier};
use crate::instructions::copy::{BulkGroups, Transfer};
use crate::instructions::thread_copy::ThreadCopies;
use crate::order::{Agent, Clock, WARPS};
use crate::shared::Shared;

pub struct Block {
    pub index: u32,
    pub living_warps: u32,
    pub shared: Shared,
    pub named_barriers: [NamedBarrier; 16],
    /// By address.
    pub mbarriers: HashMap<u32, Mbarrier>,
    /// By thread.
    pub bulk_groups: HashMap<usize, BulkGroups>,
    /// Copies that have not ended.
    pub transfers: Vec<Transfer>,
    /// By warp.
    pub thread_copies: [ThreadCopies; WARPS],
    /// All that releasing stores and fences have ordered.
    pub released: Clock,
    /// How many products each warp has started.
    pub products: [u32; WARPS],
    /// Given up by `setmaxnreg` and not yet taken, summed over warps, for one lane of each.
    pub spare_registers: u32,
    /// Whether a warp has waited for the previous launch.
    pub waited: bool,
    /// Whether a warp that did not know of such a wait has let the next launch start.
    pub admits_early: bool,
    copy_agents: usize,
}

impl Block {
    pub fn new(index: u32, warps: u32, shared: Shared) -> Self {
        Self {
            index,
            living_warps: warps,
            shared,
            named_barriers: Default::default(),
            mbarriers: HashMap::new(),
            bulk_groups: HashMap::new(),
            transfers: Vec::new(),
            thread_copies: Default::default(),
            released: Clock::default(),
            products: [0; WARPS],
            spare_registers: 0,
            waited: false,
            admits_early: false,
            copy_agents: 0,
        }
    }

    pub fn new_agent(&mut self) -> Agent {
        self.copy_agents += 1;
        Agent::copies(self.copy_agents - 1)
    }
}
