//! The state that a thread block's warps share. A cluster is one `Block` with several members, whose warps are numbered
//! consecutively.

use std::collections::HashMap;

use crate::clock::{Agent, Clock};
use crate::instructions::barrier::{Mbarrier, NamedBarrier};
use crate::instructions::cluster::ClusterBarrier;
use crate::instructions::cp_async::CpAsyncs;
use crate::instructions::tma::{BulkGroups, Transfer};
use crate::shared::Shared;

/// What each block of a cluster has to itself.
#[derive(Default)]
pub struct Member {
    pub living_warps: u32,
    pub named_barriers: [NamedBarrier; 16],
    /// Given up by `setmaxnreg` and not yet taken, summed over warps, for one lane of each.
    pub spare_registers: u32,
    /// The join of its warps' clocks when they ended.
    pub ended: Clock,
}

pub struct Block {
    /// Of its first member.
    pub index: u32,
    pub members: Vec<Member>,
    /// From a member's first warp to the next one's: whole warpgroups.
    pub member_warps: usize,
    pub cluster_barrier: ClusterBarrier,
    pub shared: Shared,
    /// By address.
    pub mbarriers: HashMap<u32, Mbarrier>,
    /// By thread.
    pub bulk_groups: HashMap<usize, BulkGroups>,
    /// Bulk copies in flight.
    pub transfers: Vec<Transfer>,
    /// By warp.
    pub cp_asyncs: Vec<CpAsyncs>,
    /// All that releasing stores and fences have ordered.
    pub released: Clock,
    /// How many wgmmas each warp has issued.
    pub wgmmas: Vec<u32>,
    /// For each warpgroup, the lines of the `wgmma` instructions that its foremost warp has executed.
    pub group_lines: Vec<Vec<u32>>,
    /// Whether a warp has waited for the previous launch.
    pub waited: bool,
    /// Whether a warp that did not know of such a wait has let the next launch start.
    pub admits_early: bool,
    copy_agents: usize,
}

impl Block {
    pub fn new(index: u32, members: usize, warps: u32, shared: Shared) -> Self {
        let member_warps = warps.next_multiple_of(4) as usize;
        Self {
            index,
            members: (0..members).map(|_| Member { living_warps: warps, ..Member::default() }).collect(),
            member_warps,
            cluster_barrier: ClusterBarrier::default(),
            shared,
            mbarriers: HashMap::new(),
            bulk_groups: HashMap::new(),
            transfers: Vec::new(),
            cp_asyncs: (0..members * member_warps).map(|_| CpAsyncs::default()).collect(),
            released: Clock::default(),
            wgmmas: vec![0; members * member_warps],
            group_lines: vec![Vec::new(); members * member_warps / 4],
            waited: false,
            admits_early: false,
            copy_agents: 0,
        }
    }

    pub fn living_warps(&self) -> u32 {
        self.members.iter().map(|member| member.living_warps).sum()
    }

    /// The block that a warp belongs to, and its index there.
    pub fn locate(&self, warp: usize) -> (usize, usize) {
        (self.index as usize + warp / self.member_warps, warp % self.member_warps)
    }

    pub fn new_agent(&mut self) -> Agent {
        self.copy_agents += 1;
        Agent::copies(self.copy_agents - 1)
    }
}
