//! A forward pass with few queries, as attention over a cache that is full.
//!
//! Whole tiles give all keys of a head to one block, and read them again for each head of a GQA group. Split-KV spreads
//! them over the chip, and reads them once.

use undivided_core::attention::{Cache, Cached, CachedProblem, Forward, Sequences};
use undivided_core::{DType, View};

use super::{cached, decode_tuning};
use crate::plan::problem::Kind;
use crate::plan::schedule::Work;
use crate::plan::{Chip, Plan};

/// What a forward pass promises.
const MAX_SCRATCH_BYTES: usize = 32_000_000;

/// The plan, if the cache's kernels can do the pass and should be faster.
pub fn few_queries(pass: &Forward, kind: &Kind, work: &Work, chip: &Chip) -> Option<Plan> {
    let Forward { problem, out, lse, statistics } = pass;
    // A backward pass must find the very scores that its statistics came from.
    if statistics.is_some() || problem.dropout.is_some() {
        return None;
    }
    // The decode kernel reads a mask's bytes, which a prepared one no longer has.
    if problem.mask.is_some_and(|mask| mask.prepared.is_some()) {
        return None;
    }
    if !decode_tuning::beats_whole_tiles(problem, kind, work, chip)? {
        return None;
    }
    let cache = match problem.sequences {
        // Null lengths say that all slots are in use.
        Sequences::Dense => Cache::new(View::new("lengths", 0, DType::I32, &[problem.sizes.sequences], &[0]).ok()?),
        Sequences::Padded { start, end } => Cache { starts: Some(start), ..Cache::new(end) },
        Sequences::Packed { .. } => return None,
    };
    let pass = Cached { problem: CachedProblem { attention: *problem, cache }, out: *out, lse: *lse };
    cached(&pass, chip, false).ok().filter(|plan| plan.scratch_bytes <= MAX_SCRATCH_BYTES)
}
