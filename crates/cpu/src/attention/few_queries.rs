//! A forward pass with few queries, as attention over a KV cache that is full.
//!
//! The forward kernel has a lane for each query, so most would idle. The decode kernel has one for each key, reads
//! each KV head once for its whole group, and splits long sequences between threads.

use undivided_core::attention::{Cache, Cached, CachedProblem, Forward, Problem, Sequences};
use undivided_core::{DType, Result, View};

use super::schedule::list_sequences;
use crate::memory::Memory;
use crate::tile::tile_bytes;
use crate::tuning::{
    DECODE_KEYS_PER_QUERY, DECODE_QUERIES, MAX_SPLITS, PANEL, SCRATCH_BYTES, SPLIT_KEYS, SPLIT_PANELS,
};

/// The same pass for the decode kernel, if that can do it and is faster. A dense batch's lengths are read from `keys`.
pub fn as_decode(memory: Memory, pass: &Forward, keys: &i32) -> Result<Option<Cached>> {
    let Forward { problem, out, lse, statistics } = pass;
    // A backward pass must recompute the very scores that its statistics came from.
    let is_plain =
        statistics.is_none() && problem.mask.is_none() && problem.bias.is_none() && problem.dropout.is_none();
    if !(is_plain && is_decode_step(problem)) {
        return Ok(None);
    }
    let cache = match problem.sequences {
        Sequences::Dense => {
            let address = std::ptr::from_ref(keys).expose_provenance() as u64;
            Cache::new(View::new("lengths", address, DType::I32, &[problem.sizes.sequences], &[0])?)
        }
        Sequences::Padded { start, end } => {
            // For the errors, which must name `key_range`.
            list_sequences(memory, problem)?;
            Cache { starts: Some(start), ..Cache::new(end) }
        }
        Sequences::Packed { .. } => return Ok(None),
    };
    Ok(Some(Cached { problem: CachedProblem { attention: *problem, cache }, out: *out, lse: *lse }))
}

fn is_decode_step(Problem { sizes, .. }: &Problem) -> bool {
    // Each split of the keys keeps its queries and outputs until they are combined.
    let splits = Some((sizes.keys / SPLIT_KEYS).min(MAX_SPLITS)).filter(|&splits| splits > 1).unwrap_or(0);
    let row_bytes = tile_bytes(1, sizes.dim) + tile_bytes(1, sizes.value_dim);
    let is_step = sizes.queries <= DECODE_QUERIES && sizes.keys >= DECODE_KEYS_PER_QUERY * sizes.queries;
    // Only a single panel's keys are split.
    let is_narrow = sizes.queries.saturating_mul(sizes.group()) <= PANEL
        && sizes.sequences.saturating_mul(sizes.kv_heads) <= SPLIT_PANELS
        && splits >= SPLIT_PANELS;
    sizes.rows() > 0 && (is_step || is_narrow) && sizes.rows().saturating_mul(splits * row_bytes) <= SCRATCH_BYTES
}
