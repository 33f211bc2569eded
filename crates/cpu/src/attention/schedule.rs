//! Cuts a problem into tasks.
//!
//! The panels that read one key head of one sequence form a list: last queries first, since under a causal mask they
//! are the longest, and the heads of the group side by side. A task is a run of that list.

use std::ops::Range;

use undivided_core::attention::{Problem, Sequence, Sizes, Window};
use undivided_core::{Result, View};

use crate::memory::{Matrix, Memory, reserve};
use crate::simd::{MAX_LANES, Simd};
use crate::tuning::{self, Footprint, KEY_BLOCK, PANEL};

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
}

pub fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// `range` in pieces of `size`.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// The keys that any of `queries` sees through `window`.
pub fn keys_in_reach(sequence: &Sequence, queries: &Range<usize>, window: Window) -> Range<usize> {
    if queries.is_empty() {
        return 0..0;
    }
    sequence.keys_seen_by(queries.start, window).start..sequence.keys_seen_by(queries.end - 1, window).end
}

/// [`keys_in_reach`], widened to whole blocks. Blocks lie alike for every task, and so do the sums over them.
pub fn blocks_in_reach(sequence: &Sequence, queries: &Range<usize>, window: Window) -> Range<usize> {
    match keys_in_reach(sequence, queries, window) {
        keys if keys.is_empty() => 0..0,
        keys => keys.start / KEY_BLOCK * KEY_BLOCK..keys.end.next_multiple_of(KEY_BLOCK).min(sequence.keys),
    }
}

/// Calls `visit` with each batch entry's runs of `tokens` that lie in none of `covered`, which is in rising order.
pub fn for_each_gap(
    [batches, tokens]: [usize; 2],
    covered: &mut dyn Iterator<Item = (usize, Range<usize>)>,
    visit: &mut dyn FnMut(usize, Range<usize>),
) {
    let mut covered = covered.peekable();
    for batch in 0..batches {
        let mut start = 0;
        while start < tokens {
            let next = covered.next_if(|(of, _)| *of <= batch);
            let run = match next {
                Some((of, run)) if of < batch || run.is_empty() => continue,
                Some((_, run)) => run,
                None => tokens..tokens,
            };
            if start < run.start {
                visit(batch, start..run.start);
            }
            start = run.end;
        }
    }
}

/// Roughly the multiply-adds of the forward pass.
fn work(problem: &Problem, sequences: &[Sequence]) -> u64 {
    let Sizes { heads, dim, value_dim, .. } = problem.sizes;
    let pairs = |sequence: &Sequence| {
        let middle = sequence.queries / 2;
        let keys = keys_in_reach(sequence, &(middle..middle + PANEL), problem.window).len();
        // Even a panel without keys has to be loaded and stored.
        (sequence.queries.next_multiple_of(MAX_LANES) * (keys + MAX_LANES)) as f64
    };
    (sequences.iter().map(pairs).sum::<f64>() * heads as f64 * (dim + value_dim) as f64) as u64
}

pub struct Schedule<'a> {
    sequences: &'a [Sequence],
    key_heads: usize,
    group: usize,
    window: Window,
    /// For each sequence, the tasks up to its end.
    ends: Vec<usize>,
    pub threads: usize,
    pub panels_per_task: usize,
    /// Whether some key head's list is cut into several tasks.
    pub splits_key_heads: bool,
}

impl<'a> Schedule<'a> {
    pub fn new(problem: &Problem, sequences: &'a [Sequence], threads: usize, footprint: Footprint) -> Result<Self> {
        let Sizes { heads, key_heads, .. } = problem.sizes;
        let group = heads.checked_div(key_heads).unwrap_or(0);
        let lists = || sequences.iter().map(|sequence| sequence.queries.div_ceil(PANEL) * group);
        let threads = footprint.threads_within_budget(threads);
        let longest = lists().max().unwrap_or(0).max(1);
        let most = footprint.panels_per_task(lists().sum::<usize>() * key_heads, threads);
        let panels_per_task = longest.div_ceil(longest.div_ceil(most));
        let mut ends = reserve(sequences.len())?;
        ends.extend(lists().scan(0, |tasks, panels| {
            *tasks += panels.div_ceil(panels_per_task) * key_heads;
            Some(*tasks)
        }));
        let (window, splits_key_heads) = (problem.window, panels_per_task < longest);
        Ok(Self { sequences, key_heads, group, window, ends, threads, panels_per_task, splits_key_heads })
    }

    pub fn tasks(&self) -> usize {
        self.ends.last().copied().unwrap_or(0)
    }

    /// Key heads vary fastest, so that tasks which run together seldom add to the same gradients.
    pub fn task(&self, number: usize) -> Task<'a> {
        let index = self.ends.partition_point(|&end| end <= number);
        let within = number - index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let (sequence, first) = (&self.sequences[index], within / self.key_heads * self.panels_per_task);
        let places = first..(first + self.panels_per_task).min(sequence.queries.div_ceil(PANEL) * self.group);
        Task { sequence, key_head: within % self.key_heads, places, group: self.group, window: self.window }
    }
}

/// The threads worth waking for a pass that does `products` matrix products for each tile of scores.
pub fn threads_for(problem: &Problem, sequences: &[Sequence], products: u64, most: usize) -> usize {
    tuning::threads_for((work(problem, sequences) / 2).saturating_mul(products), most)
}

pub struct Task<'a> {
    pub sequence: &'a Sequence,
    pub key_head: usize,
    /// Of its panels, in the key head's list.
    pub places: Range<usize>,
    group: usize,
    window: Window,
}

impl<'a> Task<'a> {
    fn panel(&self, place: usize) -> Panel<'a> {
        let start = (self.sequence.queries.div_ceil(PANEL) - 1 - place / self.group) * PANEL;
        let head = self.key_head * self.group + place % self.group;
        Panel { sequence: self.sequence, head, queries: start..self.sequence.queries.min(start + PANEL) }
    }

    pub fn panels(&self) -> impl Iterator<Item = Panel<'a>> {
        self.places.clone().map(|place| self.panel(place))
    }

    /// The blocks of keys that some of its queries see through the window.
    pub fn blocks(&self) -> impl Iterator<Item = Range<usize>> {
        let queries = self.panel(self.places.end - 1).queries.start..self.panel(self.places.start).queries.end;
        pieces(blocks_in_reach(self.sequence, &queries, self.window), KEY_BLOCK)
    }

    /// A block's rows of k, or of a tensor like it.
    pub fn key_rows(&self, memory: Memory, view: &View, block: &Range<usize>) -> Matrix {
        memory.tokens(view, self.sequence.batch, self.key_head, shifted(block, self.sequence.key_start))
    }

    /// Starts to fetch the next block's rows, a share with each of the task's panels.
    pub fn prefetch_after<S: Simd>(
        &self,
        simd: S,
        memory: Memory,
        views: &[&View],
        block: &Range<usize>,
        panel: usize,
    ) {
        let next = block.end..self.sequence.keys.min(block.end + KEY_BLOCK);
        for view in views {
            self.key_rows(memory, view, &next).prefetch(simd, panel, self.places.len());
        }
    }

    /// The places of all panels in the list that see one of [`Self::blocks`] through the window.
    pub fn places_seeing(&self, block: &Range<usize>) -> Range<usize> {
        let first = self.sequence.queries_seeing(block.start, self.window).start / PANEL;
        let end = self.sequence.queries_seeing(block.end - 1, self.window).end.div_ceil(PANEL);
        let panels = self.sequence.queries.div_ceil(PANEL);
        (panels - end) * self.group..(panels - first) * self.group
    }
}
