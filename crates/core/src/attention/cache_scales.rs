//! The scales of FP8 caches, and the types that go with such caches.

use crate::check::ensure_dtype;
use crate::{DType, Result, View, ensure};

/// A key or a value is what its FP8 cache holds, times its scale. Each scale is f32, and 1 if there is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct CacheScales {
    /// Of shape (), (KV heads) or (sequences, KV heads). Once checked it has two axes, with stride 0 where it broadcasts.
    pub k: Option<View>,
    /// Values that are a view of the keys have the keys' scale, unless they are given their own.
    pub v: Option<View>,
}

impl CacheScales {
    /// `sequences` is `None` where tokens belong to no sequence.
    pub(super) fn checked(self, k_cache: &View, is_mla: bool, sequences: Option<usize>) -> Result<Self> {
        let (dtype, heads) = (k_cache.dtype, k_cache.shape()[2]);
        let check = |name: &str, scale: View| {
            ensure!(dtype == DType::F8E4M3, Type, "expected {name} only with caches of {}, got {dtype}", DType::F8E4M3);
            ensure_dtype(name, &scale, DType::F32)?;
            let (shape, is_for) = (scale.shape(), |own: usize, full: usize| own == 1 || own == full);
            let fits = match *shape {
                [] => true,
                [own] => is_for(own, heads),
                [rows, own] => sequences.is_some_and(|sequences| is_for(rows, sequences)) && is_for(own, heads),
                _ => false,
            };
            let batched = |sequences| format!(" or (batch, KV heads) = [{sequences}, {heads}]");
            ensure!(
                fits,
                Value,
                "expected {name} of shape () or (KV heads) = [{heads}]{}, got {shape:?}",
                sequences.map(batched).unwrap_or_default()
            );
            Ok(scale.broadcastable::<2>())
        };
        let k = self.k.map(|scale| check("k_scale", scale)).transpose()?;
        let v = self.v.map(|scale| check("v_scale", scale)).transpose()?;
        Ok(Self { k, v: v.or(k.filter(|_| is_mla)) })
    }

    /// What `new_k` and its values are divided by on their way into the caches. FP8 tokens are stored as they are.
    pub fn for_writing(self, new_k: &View) -> Self {
        if new_k.dtype == DType::F8E4M3 { Self::default() } else { self }
    }

    pub fn both(self) -> [Option<View>; 2] {
        [self.k, self.v]
    }
}

/// `view` must have `dtype`, which is that of the argument `model`, or be FP8.
pub(super) fn ensure_same_or_fp8(name: &str, view: &View, model: &str, dtype: DType) -> Result<()> {
    let (own, fp8) = (view.dtype, DType::F8E4M3);
    ensure!(
        own == dtype || own == fp8,
        Type,
        "expected {name} to be {dtype} like {model}, got {own}; it may also be {fp8}"
    );
    Ok(())
}
