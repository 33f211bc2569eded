//! Which rows of a problem are worked out.

use std::collections::BTreeSet;

use crate::inputs::Query;
use undivided_core::attention::{Problem, Sequence, dropout};

/// Rows in a block: enough for fast GEMMs, few enough that memory is linear in length.
pub const BLOCK_ROWS: usize = 64;
/// Every kernel's tiles start on a multiple of this.
const TILE: usize = 64;
/// The bounds on how many pairs of a sequence and a KV head are sampled.
const MIN_HEADS: usize = 8;
const MAX_HEADS: usize = 256;
/// The keys whose gradients are worked out in a sampled head.
const KEYS: usize = 192;

/// How much of a problem to check.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    All,
    /// All, if that takes at most `budget` multiply-adds. Otherwise seeded rows, with the first, the last and the
    /// edges of tiles among them; the others need only not be NaN. A key's gradient depends on every query, so keys
    /// come from as many heads as the budget buys, and at least one unless it is 0.
    Sampled {
        seed: u64,
        budget: u64,
    },
}

impl Coverage {
    /// A few tenths of a second on the threads there are.
    pub fn quick(seed: u64) -> Self {
        Self::Sampled { seed, budget: rayon::current_num_threads() as u64 * 500_000_000 }
    }
}

/// What a job's rows are for.
pub enum Purpose {
    Everything,
    /// The results that belong to the rows themselves.
    Queries,
    /// The gradients of these keys.
    Keys(Vec<usize>),
}

/// Rows that share a sequence and a KV head.
pub struct Job<'a> {
    pub sequence: &'a Sequence,
    pub kv_head: usize,
    pub rows: Vec<Query>,
    pub purpose: Purpose,
}

pub struct Random {
    seed: u64,
    drawn: u32,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, drawn: 0 }
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.drawn += 1;
        dropout::philox(self.seed, [self.drawn, 0, 0, 0])[0] as usize % end
    }

    /// `count` indices below `end`, or all there are: both ends, the two sides of tiles' edges, and any.
    pub fn indices(&mut self, count: usize, end: usize) -> Vec<usize> {
        if end <= count {
            return (0..end).collect();
        }
        let mut chosen: BTreeSet<_> = [end - 1, 0].into_iter().take(count).collect();
        for turn in 0..count / 4 {
            let edge = if turn == 0 { (end - 1) / TILE } else { self.below(end.div_ceil(TILE)) } * TILE;
            chosen.extend([edge.saturating_sub(1), edge]);
        }
        while chosen.len() < count {
            chosen.insert(self.below(end));
        }
        chosen.into_iter().collect()
    }
}

/// The jobs, and whether they are only a sample.
pub fn jobs<'a>(
    problem: &Problem,
    sequences: &'a [Sequence],
    coverage: Coverage,
    backward: bool,
) -> (Vec<Job<'a>>, bool) {
    let (sizes, group) = (&problem.sizes, problem.sizes.group());
    let in_use = sequences.iter().filter(|sequence| sequence.queries > 0 && sizes.heads > 0);
    let heads: Vec<_> = in_use.flat_map(|sequence| (0..sizes.kv_heads).map(move |head| (sequence, head))).collect();
    let whole = |(sequence, kv_head): (&'a Sequence, usize), purpose| {
        let row = |at: usize| Query { query: at / group, head: kv_head * group + at % group };
        Job { sequence, kv_head, rows: (0..sequence.queries * group).map(row).collect(), purpose }
    };
    // An exponential and its roundings take as long as about 128 multiply-adds.
    let pair = (sizes.dim + sizes.value_dim + 128) as u64 * if backward { 2 } else { 1 };
    let pairs = |sequence: &Sequence| sequence.visible_pairs(problem.window) + (sequence.queries * BLOCK_ROWS) as u64;
    let total = sequences.iter().map(pairs).sum::<u64>().saturating_mul(pair * sizes.heads as u64);
    let (seed, budget) = match coverage {
        Coverage::Sampled { seed, budget } if total > budget => (seed, budget),
        _ => return (heads.into_iter().map(|head| whole(head, Purpose::Everything)).collect(), false),
    };

    let mut random = Random::new(seed);
    let keys = heads.iter().map(|(sequence, _)| sequence.keys).sum::<usize>() / heads.len();
    // Loading a head's keys takes about as long as a block of rows.
    let affordable = budget / (2 * pair * (BLOCK_ROWS * (keys + BLOCK_ROWS)) as u64);
    let mut jobs = Vec::new();
    if backward && budget > 0 {
        for at in random.indices((budget / (total / heads.len() as u64)).max(1) as usize, heads.len()) {
            jobs.push(whole(heads[at], Purpose::Keys(random.indices(KEYS, heads[at].0.keys))));
        }
    }
    for at in random.indices((affordable as usize).clamp(MIN_HEADS, MAX_HEADS), heads.len()) {
        let (sequence, kv_head) = heads[at];
        let queries = random.indices(BLOCK_ROWS * MIN_HEADS.div_ceil(heads.len()), sequence.queries);
        let rows = queries.into_iter().map(|query| Query { query, head: kv_head * group + random.below(group) });
        jobs.push(Job { sequence, kv_head, rows: rows.collect(), purpose: Purpose::Queries });
    }
    (jobs, true)
}
