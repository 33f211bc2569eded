//! Cuts a problem into tasks.
//!
//! The panels that read one KV head of one sequence form a list: last queries first, since under a causal mask they
//! are the longest, and the heads of the group side by side. A task is a run of that list or, near the end of the
//! call, a part of one.

use undivided_core::Result;
use undivided_core::attention::{Problem, Sequence, Sequences, Sizes, Window};

use super::task::Task;
use crate::memory::{Memory, reserve};
use crate::simd::MAX_LANES;
use crate::threads::Team;
use crate::tuning::{Footprint, LAST_TASK_PARTS, PANEL};

/// Checks the lengths too. A dense batch without rows lists nothing: it takes no memory, so it may be of any size.
pub fn list_sequences(memory: Memory, problem: &Problem) -> Result<Vec<Sequence>> {
    if problem.sequences == Sequences::Dense && problem.sizes.rows() == 0 {
        return Ok(Vec::new());
    }
    problem.list_sequences(|view| memory.integers(view))
}

/// Roughly the multiply-adds of the forward pass.
fn work(problem: &Problem, sequences: &[Sequence]) -> u64 {
    let Sizes { heads, dim, value_dim, .. } = problem.sizes;
    let pairs = |sequence: &Sequence| {
        let middle = sequence.queries / 2;
        let keys = sequence.keys_in_reach(&(middle..middle + PANEL), problem.window).len();
        // Even a panel without keys has to be loaded and stored.
        (sequence.queries.next_multiple_of(MAX_LANES) * (keys + MAX_LANES)) as f64
    };
    (sequences.iter().map(pairs).sum::<f64>() * heads as f64 * (dim + value_dim) as f64) as u64
}

pub struct Schedule<'a> {
    sequences: &'a [Sequence],
    kv_heads: usize,
    group: usize,
    window: Window,
    /// For each sequence, the runs up to its end.
    ends: Vec<usize>,
    /// The runs before those that are cut into parts.
    whole_runs: usize,
    /// So many of the cut runs give their first parts, then their second ones, and so on: the smallest come last.
    runs_abreast: usize,
    pub tasks: usize,
    pub threads: usize,
    pub panels_per_task: usize,
    /// Whether some KV head's list is cut into several tasks.
    pub splits_kv_heads: bool,
}

impl<'a> Schedule<'a> {
    pub fn new(problem: &Problem, sequences: &'a [Sequence], threads: usize, footprint: Footprint) -> Result<Self> {
        let Sizes { heads, kv_heads, .. } = problem.sizes;
        let group = heads.checked_div(kv_heads).unwrap_or(0);
        let lists = || sequences.iter().map(|sequence| sequence.queries.div_ceil(PANEL) * group);
        let threads = footprint.threads_within_budget(threads);
        let longest = lists().max().unwrap_or(0).max(1);
        let most = footprint.panels_per_task(lists().sum::<usize>() * kv_heads, threads);
        let panels_per_task = longest.div_ceil(longest.div_ceil(most));
        let mut ends = reserve(sequences.len())?;
        ends.extend(lists().scan(0, |runs, panels| {
            *runs += panels.div_ceil(panels_per_task) * kv_heads;
            Some(*runs)
        }));
        let runs = ends.last().copied().unwrap_or(0);
        let whole_runs = if threads > 1 && panels_per_task > 1 { runs.saturating_sub(threads) } else { runs };
        Ok(Self {
            sequences,
            kv_heads,
            group,
            window: problem.window,
            ends,
            whole_runs,
            runs_abreast: runs - whole_runs,
            tasks: whole_runs + (runs - whole_runs) * LAST_TASK_PARTS,
            threads,
            panels_per_task,
            splits_kv_heads: panels_per_task < longest || whole_runs < runs,
        })
    }

    /// Keeps each KV head's tasks in the order of its list, so that a task may wait for the panels before its own.
    pub fn in_order(self) -> Self {
        Self { runs_abreast: self.runs_abreast.min(self.kv_heads), ..self }
    }

    /// `None` if the task is an empty part of a short run.
    pub fn task(&self, number: usize) -> Option<Task<'a>> {
        let Some(beyond) = number.checked_sub(self.whole_runs) else { return Some(self.run(number)) };
        let first = beyond / (self.runs_abreast * LAST_TASK_PARTS) * self.runs_abreast;
        let abreast = self.runs_abreast.min((self.tasks - self.whole_runs) / LAST_TASK_PARTS - first);
        let within = beyond - first * LAST_TASK_PARTS;
        let (run, part) = (self.run(self.whole_runs + first + within % abreast), within / abreast);
        let edge = |part: usize| run.places.end - if part < LAST_TASK_PARTS { run.places.len() >> part } else { 0 };
        let places = edge(part)..edge(part + 1);
        (!places.is_empty()).then_some(Task { places, ..run })
    }

    /// KV heads vary fastest, so that tasks which run together seldom add to the same gradients.
    fn run(&self, number: usize) -> Task<'a> {
        let index = self.ends.partition_point(|&end| end <= number);
        let within = number - index.checked_sub(1).map_or(0, |before| self.ends[before]);
        let (sequence, first) = (&self.sequences[index], within / self.kv_heads * self.panels_per_task);
        let places = first..(first + self.panels_per_task).min(sequence.queries.div_ceil(PANEL) * self.group);
        Task { sequence, kv_head: within % self.kv_heads, places, group: self.group, window: self.window }
    }
}

/// The threads worth waking for a pass that does `products` GEMMs for each tile of scores.
pub fn threads_for(problem: &Problem, sequences: &[Sequence], products: u64, team: &Team) -> usize {
    team.threads_for((work(problem, sequences) / 2).saturating_mul(products))
}

#[test]
fn tasks_in_order_cover_each_list_from_its_start() -> Result<()> {
    use undivided_core::{DType, View, attention::Call};
    for (batch, kv_heads, panels) in [(1, 1, 300), (1, 3, 77), (2, 2, 41), (3, 8, 9)] {
        let q = View::contiguous("q", 4096, DType::F32, &[batch, panels * PANEL, kv_heads, 8])?;
        let problem = Problem::new(&Call::new(q, q, q))?;
        let sequences = problem.list_sequences(|_| unreachable!())?;
        for threads in 1..20 {
            let schedule = Schedule::new(&problem, &sequences, threads, Footprint { fixed: 0, per_panel: 1 })?;
            let (schedule, mut ends) = (schedule.in_order(), vec![0; batch * kv_heads]);
            for task in (0..schedule.tasks).filter_map(|number| schedule.task(number)) {
                let end = &mut ends[task.sequence.index * kv_heads + task.kv_head];
                assert_eq!(std::mem::replace(end, task.places.end), task.places.start);
            }
            assert!(ends.iter().all(|&end| end == panels));
        }
    }
    Ok(())
}
