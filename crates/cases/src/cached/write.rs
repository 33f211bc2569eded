//! The cases of `write_cache`. The caches start as 7, and tokens that are not to be written hold NaN.

use std::collections::HashMap;

use undivided_core::attention::{CacheScales, CacheWrite};
use undivided_core::{DType, ErrorKind, Result, View};
use undivided_reference::rounded;

use crate::buffers::Buffers;
use crate::{Backend, Checked, Fill, Outcome, Storage, Tier, indices};

const BEFORE: f64 = 7.0;
/// Of an FP8 cache's keys, and of each head's values. The smallest makes some saturate.
const K_SCALE: f32 = 0.37;
const V_SCALES: [f32; 3] = [0.003, 1.0, 11.0];

#[derive(Clone)]
pub struct Case {
    name: &'static str,
    /// Of the new tokens.
    dtype: DType,
    is_fp8: bool,
    /// Of the keys' cache.
    shape: [usize; 4],
    value_dim: usize,
    /// For MLA, whether there are new values too.
    latent: Option<bool>,
    slots: Vec<i64>,
    slot_type: DType,
    /// Of the new tokens and the slots, and of the caches.
    storages: [Storage; 2],
}

pub fn table() -> Vec<Case> {
    use DType::{Bf16, F16, F32, I32, I64};
    use Storage::{Dense, Mirrored, Misaligned, Reversed, Sliced, Transposed};
    let plain = Case {
        name: "write/plain",
        dtype: Bf16,
        is_fp8: false,
        shape: [5, 3, 2, 64],
        value_dim: 64,
        latent: None,
        slots: vec![14, -1, 0, 7, 8, -(1 << 31), 3],
        slot_type: I64,
        storages: [Dense; 2],
    };
    let like = |name| Case { name, ..plain.clone() };
    let scattered = (0..300).map(|token| if token % 7 == 0 { -1 } else { token * 37 % 320 }).collect();
    let fp8 = |name| Case { is_fp8: true, ..like(name) };
    vec![
        plain.clone(),
        Case { shape: [1, 15, 40, 128], ..fp8("write/fp8") },
        Case { dtype: F32, ..fp8("write/fp8_from_f32") },
        Case { dtype: DType::F8E4M3, ..fp8("write/fp8_tokens") },
        Case { dtype: F16, shape: [5, 3, 3, 47], value_dim: 70, storages: [Misaligned; 2], ..fp8("write/fp8_odd") },
        Case { shape: [5, 3, 1, 576], value_dim: 512, latent: Some(false), ..fp8("write/fp8_latent") },
        Case { slots: Vec::new(), ..fp8("write/fp8_no_tokens") },
        Case { shape: [2, 4, 1, 8], value_dim: 8, slots: vec![2, -1], ..like("write/padding") },
        Case { slot_type: I32, dtype: F32, shape: [15, 1, 3, 20], value_dim: 12, ..like("write/pages_of_one") },
        Case { shape: [1, 15, 40, 128], ..like("write/several_warps") },
        Case { shape: [20, 16, 2, 32], slots: scattered, ..like("write/several_blocks") },
        Case { dtype: F16, shape: [5, 3, 3, 47], value_dim: 70, storages: [Misaligned; 2], ..like("write/odd") },
        Case { storages: [Sliced, Transposed], slot_type: I32, ..like("write/transposed") },
        Case { storages: [Mirrored, Reversed], ..like("write/reversed") },
        Case { shape: [5, 3, 1, 576], value_dim: 512, latent: Some(false), ..like("write/latent") },
        Case { shape: [5, 3, 1, 72], latent: Some(true), ..like("write/overlaid") },
        Case { slots: Vec::new(), ..like("write/no_tokens") },
        Case { shape: [0, 0, 2, 64], slots: vec![-1], ..like("write/no_slots") },
        // Their low 32 bits name a slot.
        Case { slots: vec![4, 2 - (1 << 32)], ..like("write/wide_padding") },
        Case { slots: vec![4, 2 + (1 << 32), 5], ..like("write/wide_fault") },
        Case { slots: vec![14, 15, 5], slot_type: I32, ..like("write/fault") },
    ]
}

impl Checked for Case {
    fn name(&self) -> &str {
        self.name
    }

    fn tier(&self) -> Tier {
        Tier::Tiny
    }

    fn judge(&self, backend: &mut dyn Backend) -> Result<Outcome> {
        Ok(Outcome { failures: self.failures(&mut Buffers::new(backend))?, ..Outcome::default() })
    }
}

impl Case {
    fn slot_count(&self) -> i64 {
        (self.shape[0] * self.shape[1]) as i64
    }

    /// It has two rows more than there are slots.
    fn new_tokens(&self, buffers: &mut Buffers, name: &'static str, dim: usize, seed: u64) -> Result<View> {
        let (slots, valid) = (self.slots.clone(), 0..self.slot_count());
        let is_unused = move |[_, token, ..]: [usize; 4]| !slots.get(token).is_some_and(|slot| valid.contains(slot));
        let (shape, fill) = ([self.slots.len() + 2, self.shape[2], dim], Fill::normal(seed, 1.0));
        buffers.tensor(name, self.dtype, &shape, self.storages[0], Some(&fill.except(f64::NAN, is_unused)))
    }

    fn failures(&self, buffers: &mut Buffers) -> Result<Vec<String>> {
        let ([pages, size, heads, dim], before) = (self.shape, Fill::all(BEFORE));
        let value_shape = [pages, size, heads, self.value_dim];
        let stored = if self.is_fp8 { DType::F8E4M3 } else { self.dtype };
        let k_cache = buffers.tensor("k_cache", stored, &self.shape, self.storages[1], Some(&before))?;
        let v_cache = match self.latent {
            Some(_) => View::new("v_cache", k_cache.address, stored, &value_shape, k_cache.strides())?,
            None => buffers.tensor("v_cache", stored, &value_shape, self.storages[1], Some(&before))?,
        };
        let new_k = self.new_tokens(buffers, "new_k", dim, 1)?;
        let has_values = self.latent != Some(false);
        let new_v = has_values.then(|| self.new_tokens(buffers, "new_v", self.value_dim, 2)).transpose()?;
        let list = self.slots.clone();
        let fill = Fill::by(move |[.., token]| list[token] as f64);
        let slots = buffers.tensor("slots", self.slot_type, &[self.slots.len()], self.storages[0], Some(&fill))?;
        let mut scale = |name, shape: &[usize], fill| {
            self.is_fp8.then(|| buffers.tensor(name, DType::F32, shape, self.storages[0], Some(&fill))).transpose()
        };
        let of_heads = Fill::by(|[.., head]| V_SCALES[head % 3].into());
        let scales = CacheScales {
            k: scale("k_scale", &[], Fill::all(K_SCALE.into()))?,
            v: scale("v_scale", &[heads], of_heads)?,
        };

        [k_cache, v_cache].iter().for_each(|cache| buffers.await_again(cache));
        let pass = CacheWrite::new(&k_cache, &v_cache, &new_k, new_v.as_ref(), &slots)?.with_scales(scales)?;
        let ran = buffers.backend.write_cache(&pass);
        // A path refuses a bad slot and writes nothing, or skips just that token and records it.
        let bad = self.slots.iter().position(|&slot| slot >= self.slot_count()).map(|at| format!("slots[{at}]"));
        let is_refused = match (ran, &bad) {
            (Err(error), Some(name)) if error.kind() == ErrorKind::Value && error.to_string().contains(name) => true,
            (ran, _) => ran.map(|()| false)?,
        };
        let mut failures = buffers.collect()?;
        failures.extend(buffers.wrong_record(bad.as_deref().filter(|_| !is_refused).as_slice())?);

        let tokens: HashMap<i64, usize> = self.slots.iter().copied().zip(0..).filter(|_| !is_refused).collect();
        let memory = buffers.memory();
        let (keys, values) = (memory.reader(&new_k)?, memory.reader(&new_v.unwrap_or(new_k))?);
        let overlaid = if self.latent.is_some() { self.value_dim } else { 0 };
        for (name, cache, value_columns) in [("k_cache", k_cache, overlaid), ("v_cache", v_cache, self.value_dim)] {
            let found = memory.reader(&cache)?;
            let wrong = indices(&cache).find(|index| {
                let source = if index[3] < value_columns { &values } else { &keys };
                let token = tokens.get(&((index[0] * size + index[1]) as i64));
                let scale = if index[3] < value_columns && has_values { V_SCALES[index[2] % 3] } else { K_SCALE };
                let scale = if stored == self.dtype { 1.0 } else { f64::from(scale) };
                let right = |&token| rounded(stored, source.get(&[token, index[2], index[3]]) / scale);
                found.get(index) != token.map_or(BEFORE, right)
            });
            failures.extend(wrong.map(|index| format!("{name} is wrong at {index:?}")));
        }
        Ok(failures)
    }
}
