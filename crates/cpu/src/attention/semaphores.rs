//! Semaphores that fix the order in which tasks add to a block of dk and dv.
//!
//! Panels always add in the order of their list, however it is cut into tasks, so the sums have the same bits for any
//! number of threads. Tasks of one KV head run side by side, each a block behind the one before it.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use undivided_core::Result;
use undivided_core::attention::Sequence;

use super::task::Task;
use crate::memory::reserve;
use crate::threads::TaskQueue;
use crate::tuning::{KEY_BLOCK, SPINS_BEFORE_YIELDING};

pub struct Semaphores {
    /// For each block and KV head, how many panels have added to it.
    counts: Vec<AtomicUsize>,
    /// For each sequence, the blocks before it.
    starts: Vec<usize>,
    kv_heads: usize,
}

/// One task's sole hold on one block, until it is dropped.
pub struct Permit<'a> {
    count: &'a AtomicUsize,
    count_after: usize,
    pub is_first: bool,
    pub is_last: bool,
}

impl Semaphores {
    pub fn new(sequences: &[Sequence], kv_heads: usize) -> Result<Self> {
        let (mut starts, mut blocks) = (reserve(sequences.len())?, 0);
        for sequence in sequences {
            starts.push(blocks);
            blocks += sequence.keys.div_ceil(KEY_BLOCK);
        }
        let mut counts = reserve(blocks * kv_heads)?;
        counts.resize_with(blocks * kv_heads, AtomicUsize::default);
        Ok(Self { counts, starts, kv_heads })
    }

    /// Waits until all earlier panels have added to one of the task's blocks. `None` if the call ends first.
    pub fn acquire(&self, task: &Task, block: &Range<usize>, queue: TaskQueue) -> Option<Permit<'_>> {
        let number = self.starts[task.sequence.index] + block.start / KEY_BLOCK;
        let (count, all) = (&self.counts[number * self.kv_heads + task.kv_head], task.places_seeing(block));
        let count_before = task.places.start.saturating_sub(all.start);
        let mut spins = 0;
        while count.load(Ordering::Acquire) != count_before {
            if spins < SPINS_BEFORE_YIELDING {
                std::hint::spin_loop()
            } else if queue.is_running() {
                std::thread::yield_now()
            } else {
                return None;
            }
            spins += 1;
        }
        let count_after = task.places.end - all.start;
        Some(Permit { count, count_after, is_first: count_before == 0, is_last: count_after >= all.len() })
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        self.count.store(self.count_after, Ordering::Release);
    }
}
