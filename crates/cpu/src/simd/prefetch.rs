//! Fetches rows of tensors while products run.
//!
//! Rows that lie a stride apart defeat the CPU's own prefetching, and a burst of prefetches stalls like the loads that
//! it stands for. So the product asks for a few lines before each register tile.

use std::collections::VecDeque;

use super::Simd;
use crate::tuning::PREFETCHED_LINES;

pub const CACHE_LINE: usize = 64;

/// Beyond this many waiting sets of rows, the oldest has been loaded already.
const MOST_WAITING: usize = 8;

#[derive(Clone, Copy)]
pub struct Rows {
    pub address: usize,
    pub count: usize,
    pub bytes: usize,
    /// Bytes to the next row.
    pub step: isize,
}

#[derive(Default)]
pub struct Prefetcher(VecDeque<Rows>);

impl Prefetcher {
    pub fn add(&mut self, rows: Rows) {
        if self.0.len() == MOST_WAITING {
            self.0.pop_front();
        }
        self.0.extend((rows.count > 0).then_some(rows));
    }

    /// Forgets what is waiting, since it is about to be loaded anyway.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    #[inline(always)]
    pub fn step<S: Simd>(&mut self, simd: S) {
        let Some(rows) = self.0.front_mut() else { return };
        let mut lines = 0;
        while lines < PREFETCHED_LINES && rows.count > 0 {
            for line in rows.address / CACHE_LINE..(rows.address + rows.bytes).div_ceil(CACHE_LINE) {
                simd.prefetch(line * CACHE_LINE);
                lines += 1;
            }
            (rows.address, rows.count) = (rows.address.wrapping_add_signed(rows.step), rows.count - 1);
        }
        if rows.count == 0 {
            self.0.pop_front();
        }
    }
}
