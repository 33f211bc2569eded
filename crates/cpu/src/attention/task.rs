//! A task: some panels of queries that share a KV head, and the blocks of keys that pass by them.

use std::ops::Range;

use undivided_core::View;
use undivided_core::attention::{Sequence, Window};

use super::ranges::{blocks_in_reach, shifted};
use crate::memory::{Matrix, Memory};
use crate::simd::prefetch::Prefetcher;
use crate::tuning::{KEY_BLOCK, PANEL, PREFETCH_LEAD};

/// Up to [`PANEL`] queries of one head.
#[derive(Clone)]
pub struct Panel<'a> {
    pub sequence: &'a Sequence,
    pub head: usize,
    /// Counted from the sequence's start.
    pub queries: Range<usize>,
}

impl Panel<'_> {
    pub fn tokens(&self) -> Range<usize> {
        shifted(&self.queries, self.sequence.query_start)
    }

    /// Its rows of q, or of a tensor like it.
    pub fn rows(&self, memory: Memory, view: &View) -> Matrix {
        memory.tokens(view, self.sequence.batch, self.head, self.tokens())
    }
}

/// The tensors that a pass moves, by when it needs them.
pub struct Traffic<'a> {
    pub memory: Memory,
    /// Read for each panel in the first step.
    pub panel_inputs: &'a [&'a View],
    /// Read in each step.
    pub block_inputs: &'a [&'a View],
    /// Written for each panel in the last step.
    pub panel_output: &'a View,
}

/// One block of keys against all panels of a task. Each panel is loaded in the first step and stored in the last, so
/// that its rows arrive while its neighbour's GEMMs run.
pub struct Step {
    pub block: Range<usize>,
    next_block: Range<usize>,
    pub is_first: bool,
    pub is_last: bool,
}

pub struct Task<'a> {
    pub sequence: &'a Sequence,
    pub kv_head: usize,
    /// Of its panels, in the KV head's list.
    pub places: Range<usize>,
    /// Query heads for each KV head.
    pub group: usize,
    pub window: Window,
}

impl<'a> Task<'a> {
    fn panel(&self, place: usize) -> Panel<'a> {
        let start = (self.sequence.queries.div_ceil(PANEL) - 1 - place / self.group) * PANEL;
        let head = self.kv_head * self.group + place % self.group;
        Panel { sequence: self.sequence, head, queries: start..self.sequence.queries.min(start + PANEL) }
    }

    pub fn panels(&self) -> impl Iterator<Item = Panel<'a>> {
        self.places.clone().map(|place| self.panel(place))
    }

    /// A step for each block of keys that some of its queries see through the window, or one with an empty block.
    pub fn steps(&self) -> impl Iterator<Item = Step> {
        let queries = self.panel(self.places.end - 1).queries.start..self.panel(self.places.start).queries.end;
        let keys = blocks_in_reach(self.sequence, &queries, self.window);
        let count = keys.len().div_ceil(KEY_BLOCK).max(1);
        let start = move |number: usize| keys.end.min(keys.start + number * KEY_BLOCK);
        (0..count).map(move |number| Step {
            block: start(number)..start(number + 1),
            next_block: start(number + 1)..start(number + 2),
            is_first: number == 0,
            is_last: number + 1 == count,
        })
    }

    /// A block's rows of k, or of a tensor like it.
    pub fn key_rows(&self, memory: Memory, view: &View, block: &Range<usize>) -> Matrix {
        memory.tokens(view, self.sequence.batch, self.kv_head, shifted(block, self.sequence.key_start))
    }

    /// Prefetches what will be needed after this step's work on the task's panel `number`.
    pub fn prefetch(&self, step: &Step, number: usize, traffic: &Traffic, ahead: &mut Prefetcher) {
        let (memory, place) = (traffic.memory, self.places.start + number);
        if number == 0 {
            ahead.clear();
        }
        if step.is_first && place + 1 < self.places.end {
            traffic.panel_inputs.iter().for_each(|view| self.panel(place + 1).rows(memory, view).prefetch(ahead));
        }
        let lead = if step.is_first { 1 } else { PREFETCH_LEAD };
        if step.is_last {
            self.panel(place).rows(memory, traffic.panel_output).prefetch(ahead);
        } else if number == self.places.len().saturating_sub(lead) {
            traffic.block_inputs.iter().for_each(|view| self.key_rows(memory, view, &step.next_block).prefetch(ahead));
        }
    }

    /// The places of all panels in the list that see one of this task's blocks through the window.
    pub fn places_seeing(&self, block: &Range<usize>) -> Range<usize> {
        let first = self.sequence.queries_seeing(block.start, self.window).start / PANEL;
        let end = self.sequence.queries_seeing(block.end - 1, self.window).end.div_ceil(PANEL);
        let panels = self.sequence.queries.div_ceil(PANEL);
        (panels - end) * self.group..(panels - first) * self.group
    }
}
