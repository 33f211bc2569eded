//! The gradients of the tensors that a score function captures.
//!
//! Any score may add to any element. Each tile sums its own terms in a fixed order, and adds those sums atomically to
//! [superaccumulators](undivided_core::superaccumulator), so the bits are the same for any number of threads.

use std::ops::Range;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use undivided_core::Result;
use undivided_core::allocation::list;
use undivided_core::attention::Backward;
use undivided_core::attention::functions::MAX_TENSORS;
use undivided_core::attention::score_mod::LoadGradient;
use undivided_core::superaccumulator::{self, LIMBS, WORDS};

use super::program::{KeyRows, TileProgram, nothing_loaded};
use super::scores::Scoring;
use super::task::Panel;
use crate::memory::Memory;
use crate::simd::{Simd, floats};
use crate::tile::Tile;
use crate::tuning::{KEY_BLOCK, PANEL};

/// Of a tile's direct-mapped cache of sums. It has one for each of the tile's diagonals.
const SLOTS: usize = 2 * (KEY_BLOCK + PANEL);

#[derive(Default)]
struct Sum([AtomicI64; WORDS]);

impl Sum {
    fn add(&self, term: f32) {
        if term.is_finite() {
            let (first, parts) = superaccumulator::split(term);
            self.0[first..].iter().zip(parts).for_each(|(limb, part)| _ = limb.fetch_add(part, Relaxed));
        } else {
            let added = |bits: i64| Some((f32::from_bits(bits as u32) + term).to_bits().into());
            _ = self.0[LIMBS].fetch_update(Relaxed, Relaxed, added);
        }
    }

    fn total(&self) -> f32 {
        let limbs = std::array::from_fn(|limb| self.0[limb].load(Relaxed));
        superaccumulator::total(limbs) + f32::from_bits(self.0[LIMBS].load(Relaxed) as u32)
    }
}

pub struct CapturedSums {
    loads: &'static [LoadGradient],
    /// By tensor and element.
    sums: [Vec<Sum>; MAX_TENSORS],
}

impl CapturedSums {
    pub fn new(pass: &Backward) -> Result<Self> {
        let mut sums: [Vec<Sum>; MAX_TENSORS] = Default::default();
        for (tensor, gradient) in pass.captured_gradients() {
            sums[tensor] = list(gradient.elements(), |_| Ok(Sum::default()))?;
        }
        Ok(Self { loads: pass.captured.loads.map_or(&[], |loads| loads.0), sums })
    }

    pub fn store(&self, memory: Memory, pass: &Backward) {
        for (tensor, gradient) in pass.captured_gradients() {
            self.sums[tensor].iter().enumerate().for_each(|(at, sum)| memory.set(&gradient, &[at], sum.total()));
        }
    }
}

/// A thread's means to add to [`CapturedSums`].
pub struct Scatter<'a, S: Simd> {
    programs: Vec<(TileProgram<S>, &'a [Sum])>,
    factors: Tile<S>,
    offsets: Tile<S>,
}

impl<'a, S: Simd> Scatter<'a, S> {
    /// `None` if there is nothing to add.
    pub fn new(simd: S, scoring: &Scoring, captured: &'a CapturedSums) -> Result<Option<Self>> {
        if captured.loads.is_empty() {
            return Ok(None);
        }
        let program = |load: &LoadGradient| {
            (TileProgram::new(simd, scoring.memory, &scoring.score_mod, load.program), &captured.sums[load.tensor][..])
        };
        let (factors, offsets) = (Tile::new(simd, KEY_BLOCK, PANEL)?, Tile::new(simd, KEY_BLOCK, PANEL)?);
        Ok(Some(Self { programs: captured.loads.iter().map(program).collect(), factors, offsets }))
    }

    /// From a tile's q·k and dS.
    pub fn add(&mut self, panel: &Panel, keys: &Range<usize>, products: &Tile<S>, gradient: &Tile<S>) {
        let (Self { programs, factors, offsets }, rows) = (self, KeyRows::new(keys));
        for (program, sums) in programs {
            factors.copy_from(products);
            program.run(&rows.against(panel), factors, Some(offsets), &nothing_loaded);
            let flush = |(offset, sum): (usize, f64)| (sum != 0.0).then(|| sums[offset].add(sum as f32));
            let mut slots = [(0, 0.0); SLOTS];
            for ((gradients, factors), offsets) in gradient.rows().zip(factors.rows()).zip(offsets.rows()) {
                let terms = floats(gradients)[..panel.queries.len()].iter().zip(floats(factors)).zip(floats(offsets));
                for ((&gradient, &factor), offset) in terms.filter(|((gradient, _), _)| **gradient != 0.0) {
                    let offset = offset.to_bits() as usize;
                    let slot = &mut slots[offset % SLOTS];
                    if slot.0 != offset {
                        flush(std::mem::replace(slot, (offset, 0.0)));
                    }
                    slot.1 += f64::from(gradient * factor);
                }
            }
            slots.into_iter().for_each(|slot| _ = flush(slot));
        }
    }
}
