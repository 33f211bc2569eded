//! Global memory: allocations far apart, and who wrote each word last.

use std::collections::HashMap;
use std::ops::Range;

use crate::clock::{Access, Agent, Clock};
use crate::report::{Result, ensure, fail};

/// Each allocation starts in the middle of a region of its own, so a stray address never lands in another.
const REGION: u64 = 1 << 40;
const WORD: usize = 4;

struct Allocation {
    name: String,
    bytes: Vec<u8>,
    /// For each word, 1 + its last write's index in `Memory::writes`, or 0. Empty until something is written.
    writers: Vec<u32>,
}

/// The global memory of a simulated GPU.
#[derive(Default)]
pub struct Memory {
    allocations: Vec<Allocation>,
    /// Of the whole plan.
    writes: Vec<Access>,
    /// How many of them earlier launches made.
    inherited: usize,
    /// How many of them are sure to be done when this launch starts. `None`: even work before the plan may still run.
    settled: Option<usize>,
    /// For each block, what it had released, and when, as a count of the whole grid's releases.
    releases: HashMap<u32, Vec<(u32, Clock)>>,
    release_count: u32,
    reports_races: bool,
}

impl Memory {
    /// The address of a new allocation that holds `bytes`. Reports call it `name`.
    pub fn allocate(&mut self, name: &str, bytes: Vec<u8>) -> u64 {
        self.allocations.push(Allocation { name: name.into(), bytes, writers: Vec::new() });
        self.allocations.len() as u64 * REGION + REGION / 2
    }

    /// All of the allocation that [`Self::allocate`] placed at `address`.
    pub fn contents(&self, address: u64) -> &[u8] {
        &self.allocations[(address / REGION) as usize - 1].bytes
    }

    fn locate(&self, address: u64, bytes: u32) -> Result<(usize, Range<usize>)> {
        let (index, offset) =
            (((address / REGION) as usize).wrapping_sub(1), (address % REGION) as i64 - REGION as i64 / 2);
        let Some(Allocation { name, bytes: contents, .. }) = self.allocations.get(index) else {
            fail!(OutOfBounds, "{bytes} bytes at {address:#x}, far from any allocation");
        };
        let (size, end) = (contents.len(), offset + i64::from(bytes));
        ensure!(
            offset >= 0 && end <= size as i64,
            OutOfBounds,
            "{bytes} bytes at offset {offset} of {name}, which has {size}"
        );
        Ok((index, offset as usize..end as usize))
    }

    pub(crate) fn exists(&self, address: u64) -> bool {
        self.locate(address, 1).is_ok()
    }

    /// An address in words that a reader can use.
    pub(crate) fn describe(&self, address: u64) -> String {
        let named = |(index, range): (usize, Range<usize>)| {
            format!("offset {} of {}", range.start, self.allocations[index].name)
        };
        self.locate(address, 0).map_or(format!("{address:#x}"), named)
    }

    pub(crate) fn at(&mut self, address: u64, bytes: u32) -> Result<&mut [u8]> {
        let (index, range) = self.locate(address, bytes)?;
        Ok(&mut self.allocations[index].bytes[range])
    }

    /// Checks and records an access made by a warp whose clock is `clock`.
    pub(crate) fn claim(&mut self, address: u64, bytes: u32, access: &Access, clock: &Clock) -> Result<&mut [u8]> {
        let (index, range) = self.locate(address, bytes)?;
        if self.reports_races {
            if clock.time(Agent::PREVIOUS_LAUNCH) == 0 {
                self.ensure_settled(address, index, &range)?;
            }
            if let Some(write) =
                self.last_writes(index, &range).find(|write| access.reads && !self.is_visible(write, access, clock))
            {
                let lacking = if write.block == access.block { "wait or barrier" } else { "wait, release and acquire" };
                let (place, what) = (self.describe(address), write.describe());
                fail!(Race, "{place} is read, with no {lacking} since {what} in block {}", write.block);
            }
            if access.writes {
                self.record(index, &range, access);
            }
        }
        Ok(&mut self.allocations[index].bytes[range])
    }

    /// Checks a read through the cache that never notices writes.
    pub(crate) fn ensure_constant(&self, address: u64, bytes: u32) -> Result<()> {
        let (index, range) = self.locate(address, bytes)?;
        if let Some(write) = self.last_writes(index, &range).next() {
            fail!(
                Race,
                "{} is read as a constant after {} in block {}",
                self.describe(address),
                write.describe(),
                write.block
            );
        }
        Ok(())
    }

    /// Checks an access that has not waited for the previous launch.
    fn ensure_settled(&self, address: u64, index: usize, range: &Range<usize>) -> Result<()> {
        let running = match self.settled {
            None => "the work before this plan may still use it",
            Some(settled) if self.writers(index, range).any(|write| (settled..self.inherited).contains(&write)) => {
                "an earlier launch may still write it"
            }
            Some(_) => return Ok(()),
        };
        fail!(Race, "{} is touched before griddepcontrol.wait, while {running}", self.describe(address));
    }

    /// For each word that has been written, its last write's index.
    fn writers(&self, index: usize, range: &Range<usize>) -> impl Iterator<Item = usize> {
        let writers = self.allocations[index].writers.get(range.start / WORD..range.end.div_ceil(WORD));
        writers.unwrap_or_default().iter().filter_map(|&writer| (writer as usize).checked_sub(1))
    }

    /// Of this launch.
    fn last_writes(&self, index: usize, range: &Range<usize>) -> impl Iterator<Item = &Access> {
        self.writers(index, range).filter(|&write| write >= self.inherited).map(|write| &self.writes[write])
    }

    /// Only whole words are recorded: their other bytes may be another block's.
    fn record(&mut self, index: usize, range: &Range<usize>, access: &Access) {
        let identity = |access: &Access| (access.block, access.agent, access.time, access.line);
        if self.writes[self.inherited..].last().map(identity) != Some(identity(access)) {
            self.writes.push(*access);
        }
        let Allocation { bytes, writers, .. } = &mut self.allocations[index];
        writers.resize(bytes.len().div_ceil(WORD), 0);
        if let Some(words) = writers.get_mut(range.start.div_ceil(WORD)..range.end / WORD) {
            words.fill(self.writes.len() as u32);
        }
    }

    fn is_visible(&self, write: &Access, read: &Access, clock: &Clock) -> bool {
        if write.strong && read.strong {
            return true;
        }
        if write.block == read.block {
            return clock.follows(write);
        }
        let releases = self.releases.get(&write.block).into_iter().flatten();
        let acquired = releases.rev().find(|(count, _)| *count <= clock.time(Agent::ACQUIRED));
        acquired.is_some_and(|(_, released)| released.follows(write))
    }

    /// Makes all that comes before `clock` visible to other blocks that acquire later.
    pub(crate) fn release(&mut self, block: u32, clock: &Clock) {
        let releases = self.releases.entry(block).or_default();
        let mut released = releases.last().map(|(_, earlier)| earlier.clone()).unwrap_or_default();
        released.join(clock);
        self.release_count += 1;
        releases.push((self.release_count, released));
    }

    pub(crate) fn acquire(&self, clock: &mut Clock) {
        clock.raise(Agent::ACQUIRED, self.release_count);
    }

    pub(crate) fn start_plan(&mut self, reports_races: bool) {
        self.allocations.iter_mut().for_each(|allocation| allocation.writers.clear());
        *self = Self { allocations: std::mem::take(&mut self.allocations), reports_races, ..Self::default() };
    }

    /// `waited_first`: the next launch cannot start until this one has waited for those before it.
    pub(crate) fn end_launch(&mut self, waited_first: bool) {
        self.settled = if waited_first { Some(self.inherited) } else { self.settled };
        self.inherited = self.writes.len();
        self.releases.clear();
    }
}
