//! Writing tokens into a KV cache by their flat slots, as a server does before attention.

use super::cached::{ensure_writable, is_mla};
use super::problem::ensure_axes;
use super::{CacheScales, Place};
use crate::check::{ensure_float, ensure_same_dtype, ensure_shape};
use crate::{DType, Result, View, ensure};

/// The checked pass. It changes only the slots that it names.
#[derive(Clone, Copy, Debug)]
pub struct CacheWrite {
    /// (pages, page size, heads, dim), like `v_cache`.
    pub k_cache: View,
    pub v_cache: View,
    /// (1, tokens, heads, dim), like `new_v`. Tokens beyond those of `slots` are not read.
    pub new_k: View,
    pub new_v: Option<View>,
    /// (tokens), int32 or int64. A negative slot is padding.
    pub slots: View,
    pub scales: CacheScales,
}

impl CacheWrite {
    /// `new_k` and `new_v` are (tokens, heads, dim). `new_v` may be left out where the values are a view of the keys.
    pub fn new(k_cache: &View, v_cache: &View, new_k: &View, new_v: Option<&View>, slots: &View) -> Result<Self> {
        // Any float is rounded into an FP8 cache.
        let is_rounded = k_cache.dtype == DType::F8E4M3 && new_k.dtype != DType::F8E4M3;
        if is_rounded {
            ensure_float("new_k", new_k)?;
        } else if k_cache.dtype != DType::F8E4M3 {
            ensure_float("k_cache", k_cache)?;
        }
        let (model, dtype) = if is_rounded { ("new_k", new_k.dtype) } else { ("k_cache", k_cache.dtype) };
        for (name, cache) in [("k_cache", k_cache), ("v_cache", v_cache)] {
            ensure_same_dtype(name, cache, "k_cache", k_cache.dtype)?;
            ensure_axes(name, cache, 4, "(pages, page size, heads, dim)")?;
        }
        let shape = k_cache.shape();
        ensure!(
            shape[..3] == v_cache.shape()[..3],
            Value,
            "expected v_cache of k_cache's shape {shape:?} in all but the last axis, got {:?}",
            v_cache.shape()
        );
        let slot_count = shape[0].saturating_mul(shape[1]);
        ensure!(
            i32::try_from(slot_count).is_ok(),
            Unsupported,
            "expected a cache of under 2^31 slots, got {slot_count}"
        );
        let is_integer = matches!(slots.dtype, DType::I32 | DType::I64);
        ensure!(is_integer, Type, "expected slots to be int32 or int64, got {}", slots.dtype);
        ensure_axes("slots", slots, 1, "(tokens)")?;
        ensure_writable(k_cache, v_cache, new_v.is_some(), true)?;
        let checked = |name: &str, new: &View, cache: &View| {
            ensure_same_dtype(name, new, model, dtype)?;
            ensure_axes(name, new, 3, "(tokens, heads, dim)")?;
            let (rows, tokens) = (new.shape()[0], slots.elements());
            ensure!(rows >= tokens, Value, "expected {name} to have a row for each of {tokens} slots, got {rows} rows");
            ensure_shape(name, new, &[rows, shape[2], cache.shape()[3]])?;
            Ok(new.rearranged([None, Some(0), Some(1), Some(2)]))
        };
        let new_k = checked("new_k", new_k, k_cache)?;
        let new_v = new_v.map(|new_v| checked("new_v", new_v, v_cache)).transpose()?;
        Ok(Self { k_cache: *k_cache, v_cache: *v_cache, new_k, new_v, slots: *slots, scales: CacheScales::default() })
    }

    pub fn with_scales(self, scales: CacheScales) -> Result<Self> {
        Ok(Self { scales: scales.checked(&self.k_cache, self.is_mla(), None)?, ..self })
    }

    pub fn tokens(&self) -> usize {
        self.slots.elements()
    }

    pub fn page_size(&self) -> usize {
        self.k_cache.shape()[1]
    }

    pub fn slot_count(&self) -> usize {
        self.k_cache.shape()[0] * self.page_size()
    }

    /// Whether the values are the first columns of the keys, as in MLA.
    pub fn is_mla(&self) -> bool {
        is_mla(&self.k_cache, &self.v_cache)
    }

    /// Where a token whose entry of `slots` is `slot` goes. `None` is padding.
    pub fn place(&self, token: usize, slot: i64) -> Result<Option<Place>> {
        let (count, size) = (self.slot_count(), self.page_size());
        ensure!(
            slot < count as i64,
            Value,
            "expected slots[{token}] to be below the cache's {count} slots, got {slot}"
        );
        Ok(usize::try_from(slot).ok().map(|slot| Place { page: slot / size, offset: slot % size }))
    }
}
