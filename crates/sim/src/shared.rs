//! A block's shared memory, which remembers who touched it last.

use std::ops::Range;

use crate::POISON;
use crate::order::{Access, Agent, Clock};
use crate::report::{Result, ensure};

/// Where dynamic shared memory starts: the system keeps the first kilobyte.
pub const BASE: u32 = 1024;
/// The widest access of one lane, and the unit that swizzles move.
pub const CHUNK: u32 = 16;

/// Permutes the chunks within rows of `row_bytes`. Rows of one chunk stay as they are.
pub fn swizzled(address: u32, row_bytes: u32) -> u32 {
    address ^ ((address >> 7) % (row_bytes / CHUNK) * CHUNK)
}

pub struct Shared {
    bytes: Vec<u8>,
    /// For each chunk, the accesses that a later one could race with, and a bit for each byte that they touched.
    history: Vec<Vec<(Access, u16)>>,
    reports_races: bool,
}

impl Shared {
    pub fn new(bytes: u32, reports_races: bool) -> Self {
        let history = vec![Vec::new(); bytes.div_ceil(CHUNK) as usize];
        Self { bytes: vec![POISON; bytes as usize], history, reports_races }
    }

    fn range(address: u32, bytes: u32) -> Range<usize> {
        (address - BASE) as usize..(address - BASE + bytes) as usize
    }

    /// Bytes that were [claimed](Self::claim) before.
    pub fn at(&mut self, address: u32, bytes: u32) -> &mut [u8] {
        &mut self.bytes[Self::range(address, bytes)]
    }

    /// Checks and records an access of at most a chunk, made by a warp whose clock is `clock`.
    pub fn claim(&mut self, address: u32, bytes: u32, access: &Access, clock: &Clock) -> Result<&mut [u8]> {
        let (offset, size) = (i64::from(address) - i64::from(BASE), self.bytes.len() as i64);
        ensure!(
            (0..=size - i64::from(bytes)).contains(&offset),
            OutOfBounds,
            "{bytes} bytes at offset {offset} of shared memory, which has {size}"
        );
        ensure!(address.is_multiple_of(bytes), Misaligned, "{bytes} bytes at offset {offset} of shared memory");
        if self.reports_races {
            let touched = (((1u32 << bytes) - 1) << (address % CHUNK)) as u16;
            record(&mut self.history[offset as usize / CHUNK as usize], access, touched, clock, offset)?;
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
        let crosses_proxies = earlier.writes && access.is_through_proxy() && !earlier.is_through_proxy();
        ensure!(
            !crosses_proxies || clock.time(Agent::fenced(earlier.warp.into())) >= earlier.time,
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
