//! Reads a KV-cache workload from a TOML table.

use std::rc::Rc;

use undivided::{DType, Result};
use undivided_core::ensure;

use super::Decode;
use crate::fields::Fields;
use crate::operation::Operation;

/// Bounds the lists of lengths.
const MAX_SEQUENCES: usize = 1 << 20;

pub fn read(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let (heads, dim) = (fields.required_size("heads")?, fields.required_size("head_dim")?);
    let keys = match fields.sizes("kv_lengths")? {
        Some(keys) => keys,
        None => {
            let batch = fields.size("batch")?.unwrap_or(1);
            ensure!(batch <= MAX_SEQUENCES, Value, "expected batch to be at most {MAX_SEQUENCES}, got {batch}");
            vec![fields.required_size("kv_len")?; batch]
        }
    };
    let queries = match fields.sizes("lengths")? {
        Some(queries) => queries,
        None => vec![fields.size("seq_len")?.unwrap_or(1); keys.len()],
    };
    let (count, key_count) = (queries.len(), keys.len());
    ensure!(count == key_count, Value, "expected lengths to have {key_count} entries, got {count}");
    for (at, (queries, keys)) in queries.iter().zip(&keys).enumerate() {
        ensure!(queries <= keys, Value, "expected a key for each of sequence {at}'s {queries} queries, got {keys}");
    }
    let slots: usize = keys.iter().sum();
    ensure!(slots <= i32::MAX as usize, Value, "expected at most {} keys in all, got {slots}", i32::MAX);
    let (kv_heads, value_dim) = (fields.size("kv_heads")?.unwrap_or(heads), fields.size("value_dim")?.unwrap_or(dim));
    ensure!(heads % kv_heads == 0, Value, "expected heads to be a multiple of kv_heads, {kv_heads}, got {heads}");
    let latent = fields.flag("latent")?;
    ensure!(
        !latent || value_dim <= dim,
        Value,
        "expected value_dim of at most head_dim, {dim}, in MLA, got {value_dim}"
    );
    let (dtype, page_size) = (fields.dtype()?.unwrap_or(DType::Bf16), fields.size("page_size")?);
    let (invariant, fp8) = (fields.flag("batch_invariant")?, fields.flag("fp8_cache")?);
    Ok(Rc::new(Decode { dtype, fp8, queries, keys, heads, kv_heads, dim, value_dim, latent, page_size, invariant }))
}
