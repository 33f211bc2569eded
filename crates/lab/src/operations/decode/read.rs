//! A workload over a cache in a user's file.

use std::rc::Rc;

use undivided::{DType, Result};
use undivided_core::ensure;

use super::Decode;
use crate::fields::Fields;
use crate::operation::Operation;

/// It bounds the lists of lengths.
const MAX_SEQUENCES: usize = 1 << 20;

pub fn read(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let (heads, dim) = (fields.required_size("heads")?, fields.required_size("head_dim")?);
    let keys = match fields.sizes("kv_lengths")? {
        Some(keys) => keys,
        None => {
            let batch = fields.size("batch")?.unwrap_or(1);
            ensure!(batch <= MAX_SEQUENCES, Value, "batch is {batch}; at most {MAX_SEQUENCES} would fit");
            vec![fields.required_size("kv_len")?; batch]
        }
    };
    let queries = match fields.sizes("lengths")? {
        Some(queries) => queries,
        None => vec![fields.size("seq_len")?.unwrap_or(1); keys.len()],
    };
    let (count, key_count) = (queries.len(), keys.len());
    ensure!(count == key_count, Value, "lengths has {count} sequences but the batch has {key_count}");
    for (at, (queries, keys)) in queries.iter().zip(&keys).enumerate() {
        ensure!(queries <= keys, Value, "sequence {at} has {queries} queries but {keys} keys, which count their own");
    }
    let slots: usize = keys.iter().sum();
    ensure!(slots <= i32::MAX as usize, Value, "it has {slots} keys in all; at most {} would fit", i32::MAX);
    let (kv_heads, value_dim) = (fields.size("kv_heads")?.unwrap_or(heads), fields.size("value_dim")?.unwrap_or(dim));
    ensure!(heads % kv_heads == 0, Value, "heads is {heads}, which is no multiple of kv_heads, {kv_heads}");
    let latent = fields.flag("latent")?;
    ensure!(!latent || value_dim <= dim, Value, "value_dim is {value_dim}; latent values have at most head_dim, {dim}");
    let (dtype, page_size) = (fields.dtype()?.unwrap_or(DType::Bf16), fields.size("page_size")?);
    let invariant = fields.flag("batch_invariant")?;
    Ok(Rc::new(Decode { dtype, queries, keys, heads, kv_heads, dim, value_dim, latent, page_size, invariant }))
}
