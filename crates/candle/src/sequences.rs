//! Tensors of lengths and indices, read and checked.

use std::ops::Range;

use candle_core::{DType, Result, Tensor, bail};

use crate::memory::ensure_on_cpu;

/// The elements of the argument `name`, which must have as many axes as `axes` names.
pub fn integers(name: &str, tensor: &Tensor, axes: &[&str]) -> Result<Vec<i64>> {
    ensure_on_cpu(name, tensor)?;
    if !matches!(tensor.dtype(), DType::U32 | DType::I32 | DType::I64) {
        bail!("expected {name} to be u32, i32 or i64, got {}", tensor.dtype().as_str());
    }
    if tensor.rank() != axes.len() {
        bail!("expected {name} of shape ({}), got {:?}", axes.join(", "), tensor.dims());
    }
    tensor.to_dtype(DType::I64)?.flatten_all()?.to_vec1()
}

/// Where each sequence starts, and where the last ends. They never fall.
#[derive(Clone)]
pub struct Offsets(Vec<i32>);

/// Packed sequences. Queries and keys have the same number of them.
#[derive(Clone)]
pub struct Packing {
    pub queries: Offsets,
    pub keys: Offsets,
}

impl Packing {
    pub fn new(seqlens_q: &Tensor, seqlens_k: &Tensor, max_seqlen_q: usize, max_seqlen_k: usize) -> Result<Self> {
        let (queries, keys) =
            (Offsets::new("q", seqlens_q, max_seqlen_q)?, Offsets::new("k", seqlens_k, max_seqlen_k)?);
        let (count, key_count) = (queries.0.len(), keys.0.len());
        if count != key_count || count == 0 {
            bail!("expected sequences + 1 entries in seqlens_q and in seqlens_k, got {count} and {key_count}");
        }
        Ok(Self { queries, keys })
    }
}

impl Offsets {
    fn new(side: &str, tensor: &Tensor, longest: usize) -> Result<Self> {
        let (name, mut offsets) = (format!("seqlens_{side}"), Vec::new());
        for (at, given) in integers(&name, tensor, &["sequences + 1"])?.into_iter().enumerate() {
            let previous = offsets.last().copied().unwrap_or(0);
            let Some(offset) = i32::try_from(given).ok().filter(|&offset| offset >= previous) else {
                bail!("expected {name}[{at}] between {previous} and {}, got {given}", i32::MAX);
            };
            if at > 0 && (offset - previous) as usize > longest {
                bail!(
                    "expected at most max_seqlen_{side} = {longest} tokens, got {} in sequence {}",
                    offset - previous,
                    at - 1
                );
            }
            offsets.push(offset);
        }
        Ok(Self(offsets))
    }

    pub fn as_slice(&self) -> &[i32] {
        &self.0
    }

    /// The tokens of each sequence.
    pub fn sequences(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        self.0.windows(2).map(|pair| pair[0] as usize..pair[1] as usize)
    }

    /// From the first sequence's start to the last one's end.
    pub fn span(&self) -> Range<usize> {
        self.0[0] as usize..self.0[self.0.len() - 1] as usize
    }

    pub fn shifted_to_zero(&self) -> Self {
        Self(self.0.iter().map(|offset| offset - self.0[0]).collect())
    }
}
