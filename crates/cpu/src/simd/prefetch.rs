//! Fetches rows of tensors while GEMMs run.
//!
//! Rows that lie a stride apart defeat the CPU's own prefetching, and a burst of prefetches stalls like the loads that
//! it stands for. So a GEMM prefetches a few lines at a time, between its steps.

use std::collections::VecDeque;
use std::ops::Range;

use super::Simd;
use crate::tuning::PREFETCHED_LINES;

pub const CACHE_LINE: usize = 64;

/// Beyond this many waiting sets of rows, the oldest has been loaded already.
const MAX_WAITING: usize = 8;

#[derive(Clone, Copy)]
pub struct Rows {
    pub address: usize,
    pub count: usize,
    pub bytes: usize,
    /// Bytes to the next row.
    pub step: isize,
    /// Of the first row, in whole lines.
    pub bytes_asked: usize,
}

#[derive(Default)]
pub struct Prefetcher(VecDeque<Rows>);

impl Prefetcher {
    pub fn add(&mut self, rows: Rows) {
        if self.0.len() == MAX_WAITING {
            self.0.pop_front();
        }
        self.0.extend((rows.count > 0).then_some(rows));
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets what is waiting, since it is about to be loaded anyway.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Prefetches the next few lines.
    #[inline(always)]
    pub fn step<S: Simd>(&mut self, simd: S) {
        let Some(rows) = self.0.front_mut() else { return };
        for _ in 0..PREFETCHED_LINES {
            simd.prefetch(rows.address + rows.bytes_asked);
            rows.bytes_asked += CACHE_LINE;
            if rows.bytes_asked >= rows.address % CACHE_LINE + rows.bytes {
                rows.address = rows.address.wrapping_add_signed(rows.step);
                (rows.count, rows.bytes_asked) = (rows.count - 1, 0);
                if rows.count == 0 {
                    self.0.pop_front();
                    return;
                }
            }
        }
    }
}

/// Prefetches rows in the order of their lines, spread evenly over the steps of a loop that waits for memory.
pub struct Trickle<'a, T> {
    rows: &'a [&'a [T]],
    /// What is left of the row before those.
    addresses: Range<usize>,
    lines_a_step: usize,
}

impl<'a, T> Trickle<'a, T> {
    /// The rows are of one length.
    #[inline(always)]
    pub fn new(rows: &'a [&'a [T]], steps: usize) -> Self {
        let lines = rows.first().map_or(0, |row| whole_lines(row).len().div_ceil(CACHE_LINE));
        Self { rows, addresses: 0..0, lines_a_step: (rows.len() * lines).div_ceil(steps) }
    }

    #[inline(always)]
    pub fn step<S: Simd>(&mut self, simd: S) {
        for _ in 0..self.lines_a_step {
            if self.addresses.is_empty() {
                let Some(row) = self.rows.split_off_first() else { return };
                self.addresses = whole_lines(row);
            }
            simd.prefetch(self.addresses.start);
            self.addresses.start += CACHE_LINE;
        }
    }
}

/// A row's addresses, from the start of its first line.
#[inline(always)]
fn whole_lines<T>(row: &[T]) -> Range<usize> {
    let Range { start, end } = row.as_ptr_range();
    start.addr() / CACHE_LINE * CACHE_LINE..end.addr()
}
