//! The shared memory of a block or a cluster, which remembers who touched it last.

use std::ops::Range;

use crate::POISON;
use crate::clock::{Access, Clock};
use crate::report::{Result, ensure};

/// Where dynamic shared memory starts: the system keeps the first kilobyte.
pub const BASE: u32 = 1024;
/// The widest access of one lane, and the unit that swizzles move.
pub const CHUNK: u32 = 16;

/// As on a GPU, the bits of an address from here up are its block's rank in the cluster.
const RANK_SHIFT: u32 = 24;

pub fn rank_of(address: u32) -> usize {
    (address >> RANK_SHIFT) as usize
}

/// The same place in the block of that `rank`.
pub fn in_block(address: u32, rank: u32) -> u32 {
    (address % (1 << RANK_SHIFT)) | (rank.min(u8::MAX.into()) << RANK_SHIFT)
}

/// From the start of its block's dynamic shared memory.
pub fn offset_of(address: u32) -> i64 {
    i64::from(in_block(address, 0)) - i64::from(BASE)
}

/// Permutes the chunks within rows of `row_bytes`. Rows of one chunk stay as they are.
pub fn swizzled(address: u32, row_bytes: u32) -> u32 {
    address ^ ((address >> 7) % (row_bytes / CHUNK) * CHUNK)
}

pub struct Shared {
    /// Of each block. They lie end to end, each in whole chunks.
    size: u32,
    blocks: usize,
    bytes: Vec<u8>,
    /// For each chunk, the accesses that a later one could race with, and a bit for each byte that they touched.
    history: Vec<Vec<(Access, u16)>>,
    reports_races: bool,
}

impl Shared {
    pub fn new(size: u32, blocks: usize, reports_races: bool) -> Self {
        let history = vec![Vec::new(); blocks * size.div_ceil(CHUNK) as usize];
        Self { size, blocks, bytes: vec![POISON; history.len() * CHUNK as usize], history, reports_races }
    }

    fn range(&self, address: u32, bytes: u32) -> Range<usize> {
        let start = rank_of(address) * self.size.next_multiple_of(CHUNK) as usize + offset_of(address) as usize;
        start..start + bytes as usize
    }

    /// The accesses to the block of that `rank` that a later one could race with.
    pub fn latest_accesses(&self, rank: usize) -> impl Iterator<Item = &Access> {
        let chunks = self.history.len() / self.blocks;
        self.history[rank * chunks..][..chunks].iter().flatten().map(|(access, _)| access)
    }

    /// Bytes that were [claimed](Self::claim) before.
    pub fn at(&mut self, address: u32, bytes: u32) -> &mut [u8] {
        let range = self.range(address, bytes);
        &mut self.bytes[range]
    }

    /// Checks and records an access of at most a chunk, made by a warp whose clock is `clock`.
    pub fn claim(&mut self, address: u32, bytes: u32, access: &Access, clock: &Clock) -> Result<&mut [u8]> {
        let (offset, size, blocks) = (offset_of(address), i64::from(self.size), self.blocks);
        ensure!(
            rank_of(address) < blocks,
            OutOfBounds,
            "{address:#x} is in the shared memory of none of {blocks} blocks"
        );
        ensure!(
            (0..=size - i64::from(bytes)).contains(&offset),
            OutOfBounds,
            "{bytes} bytes at offset {offset} of shared memory, which has {size}"
        );
        ensure!(address.is_multiple_of(bytes), Misaligned, "{bytes} bytes at offset {offset} of shared memory");
        if self.reports_races {
            let touched = (((1u32 << bytes) - 1) << (address % CHUNK)) as u16;
            let chunk = self.range(address, bytes).start / CHUNK as usize;
            record(&mut self.history[chunk], access, touched, clock, offset)?;
        }
        Ok(self.at(address, bytes))
    }
}

fn record(history: &mut Vec<(Access, u16)>, access: &Access, touched: u16, clock: &Clock, offset: i64) -> Result<()> {
    let mut latest = *access;
    for (earlier, bytes) in history.iter_mut().filter(|(_, bytes)| bytes & touched != 0) {
        let conflicts = (access.writes || earlier.writes) && !(access.strong && earlier.strong);
        ensure!(
            !conflicts || clock.follows(earlier),
            Race,
            "offset {offset} of shared memory is {}, with no wait or barrier since {}",
            if access.writes { "overwritten" } else { "read" },
            earlier.describe()
        );
        let crosses_proxies = earlier.writes && access.is_async_proxy() && !earlier.is_async_proxy();
        ensure!(
            !crosses_proxies || clock.time(earlier.fence()) >= earlier.time,
            MissingFence,
            "offset {offset} of shared memory is used asynchronously, with no fence.proxy.async since {}",
            earlier.describe()
        );
        if access.writes && conflicts {
            *bytes &= !touched;
        } else if (earlier.agent, earlier.writes) == (access.agent, access.writes) {
            *bytes &= !touched;
            // The warps of a warpgroup share an agent, and one may lag.
            latest = if earlier.time > latest.time { *earlier } else { latest };
        }
    }
    history.retain(|&(_, bytes)| bytes != 0);
    history.push((latest, touched));
    Ok(())
}
