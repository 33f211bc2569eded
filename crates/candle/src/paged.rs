//! A paged cache as packed sequences. Each step is an operation of candle's, so gradients reach the cache.

use std::ops::Range;

use candle_core::{Device, Result, Tensor, bail};
use undivided_core::attention::{Sequence, Window};

use crate::memory::{ensure_on_cpu, zeros};
use crate::operation::{Attention, Mask};
use crate::sequences::{Offsets, Packing, integers};

/// The keys and the values in use, as (tokens, heads, dim).
pub fn gathered(k: &Tensor, v: &Tensor, keys: &Offsets, table: &Tensor, page_size: usize) -> Result<(Tensor, Tensor)> {
    for (name, cache) in [("k", k), ("v", v)] {
        ensure_on_cpu(name, cache)?;
        if cache.rank() != 4 || cache.dims()[1] != page_size || page_size == 0 || cache.dims()[0] != k.dims()[0] {
            let shape = cache.dims();
            bail!("expected k and v as (pages, page_block_size = {page_size}, heads, dim), got {name} {shape:?}");
        }
    }
    let entries = integers("block_table", table, &["sequences", "most pages"])?;
    let ((rows, width), sequences, pages) = (table.dims2()?, keys.sequences().len(), k.dims()[0]);
    if rows != sequences {
        bail!("expected block_table to have a row for each of {sequences} sequences, got {rows} rows");
    }
    let mut slots = Vec::new();
    for (sequence, length) in keys.sequences().map(|tokens| tokens.len()).enumerate() {
        if length.div_ceil(page_size) > width {
            bail!(
                "expected at most {width} pages of {page_size}, as in block_table, got {length} keys in row {sequence}"
            );
        }
        for (at, &page) in entries[sequence * width..][..length.div_ceil(page_size)].iter().enumerate() {
            if !(0..pages as i64).contains(&page) {
                bail!("expected block_table[{sequence}][{at}] to be one of {pages} pages, got {page}");
            }
            let used = (length - at * page_size).min(page_size);
            slots.extend((0..used).map(|slot| page * page_size as i64 + slot as i64));
        }
    }
    let slots = Tensor::new(slots, &Device::Cpu)?;
    let gather = |cache: &Tensor| cache.flatten_to(1)?.contiguous()?.index_select(&slots, 0);
    Ok((gather(k)?, gather(v)?))
}

/// The keys that each query sees: those in its window, and those of each range that holds its own key.
fn mask(queries: usize, keys: usize, plain: &Attention, ranges: &[Range<i64>]) -> Result<Mask> {
    let diagonal = keys as i64 - queries as i64;
    let sequence = Sequence { index: 0, batch: 0, query_start: 0, queries, key_start: 0, keys, diagonal };
    let [left, right] = [plain.window_left, plain.window_right].map(|side| side.and_then(|keys| keys.try_into().ok()));
    let mut seen = zeros(queries * keys)?;
    for (query, row) in seen.chunks_mut(keys.max(1)).enumerate() {
        row[sequence.keys_seen_by(query, Window { left, right })].fill(true);
        for range in ranges.iter().filter(|range| range.contains(&(query as i64 + diagonal))) {
            let [start, end] = [range.start, range.end].map(|key| key.clamp(0, keys as i64) as usize);
            row[start..end].fill(true);
        }
    }
    Ok(Mask { seen: seen.into(), queries, keys })
}

/// Attention on packed sequences, one by one, with the ranges of `mm_prefix_ranges`.
pub fn attend_with_prefixes(
    plain: &Attention,
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    Packing { queries, keys }: &Packing,
    prefixes: &Tensor,
) -> Result<Tensor> {
    let bounds = integers("mm_prefix_ranges", prefixes, &["sequences", "ranges", "2"])?;
    let ((rows, count, two), sequences) = (prefixes.dims3()?, queries.sequences().len());
    if (rows, two) != (sequences, 2) {
        bail!("expected mm_prefix_ranges of shape ({sequences}, ranges, 2), got {:?}", prefixes.dims());
    }
    let (&[tokens, heads, _], used) = (q.dims(), queries.span()) else {
        bail!("expected q of shape (tokens, heads, dim), got {:?}", q.dims());
    };
    if used.end > tokens {
        bail!("expected seqlens_q to end within q's {tokens} tokens, got {}", used.end);
    }
    let value_dim = v.dim(2)?;
    let unused = |tokens| Tensor::zeros((tokens, heads, value_dim), q.dtype(), q.device());
    let mut parts = vec![unused(used.start)?];
    for (sequence, (queries, keys)) in queries.sequences().zip(keys.sequences()).enumerate() {
        let pairs = bounds[2 * count * sequence..][..2 * count].chunks(2);
        let ranges: Vec<_> = pairs.map(|pair| pair[0]..pair[1]).filter(|range| !range.is_empty()).collect();
        let mut attention = plain.clone();
        if !ranges.is_empty() {
            let mask = Some(mask(queries.len(), keys.len(), plain, &ranges)?);
            attention = Attention { mask, window_left: None, window_right: None, ..attention };
        }
        let part = |tensor: &Tensor, tokens: &Range<usize>| tensor.narrow(0, tokens.start, tokens.len())?.unsqueeze(0);
        parts.push(attention.apply(&part(q, &queries)?, &part(k, &keys)?, &part(v, &keys)?)?.squeeze(0)?);
    }
    parts.push(unused(tokens - used.end)?);
    Tensor::cat(&parts, 0)
}
