//! Dropout as a tile of factors: one value where a probability is kept, and 0 where it is dropped.

use std::ops::Range;

use undivided_core::attention::dropout::{PAIR, philox};
use undivided_core::attention::{self, Seed};

use super::task::Panel;
use crate::memory::Memory;
use crate::simd::{Simd, floats_mut, vectorized};
use crate::tile::Tile;
use crate::tuning::PANEL;

/// Neighbours that take the same word of different blocks of the generator.
const RUN: usize = PAIR as usize;

#[derive(Clone, Copy)]
pub struct Dropout {
    seed: u64,
    threshold: u32,
    pub gain: f32,
}

impl Dropout {
    pub fn new(memory: Memory, dropout: &attention::Dropout) -> Self {
        let seed = match &dropout.seed {
            Seed::Value(seed) => *seed,
            Seed::Stored(view) => memory.seed(view),
        };
        Self { seed, threshold: dropout.threshold, gain: dropout.gain as f32 }
    }

    /// Uses all four words of each block, and is laid out so that the compiler vectorises the generator.
    pub fn fill<S: Simd>(self, panel: &Panel, keys: &Range<usize>, kept: f32, factors: &mut Tile<S>) {
        factors.reshape(keys.len(), panel.queries.len());
        let (first_query, head, sequence) = (panel.queries.start, panel.head as u32, panel.sequence.index as u32);
        let width = factors.width();
        vectorized!(factors.simd, {
            for key in (keys.start / (2 * RUN) * (2 * RUN)..keys.end).filter(|key| key & RUN == 0) {
                let mut words = [[0; PANEL / 2]; 4];
                let [first, second, third, fourth] = &mut words;
                for at in 0..PANEL / 2 {
                    let query = first_query as u32 + (at / RUN * 2 * RUN + at % RUN) as u32;
                    let block = philox(self.seed, [key as u32, query, head, sequence]);
                    [first[at], second[at], third[at], fourth[at]] = block;
                }
                for (side, key) in [key, key + RUN].into_iter().enumerate().filter(|(_, key)| keys.contains(key)) {
                    let mut row = [0.0; PANEL];
                    for (run, lanes) in row.chunks_exact_mut(RUN).enumerate() {
                        for (lane, &word) in lanes.iter_mut().zip(&words[run % 2 * 2 + side][run / 2 * RUN..]) {
                            *lane = if word >= self.threshold { kept } else { 0.0 };
                        }
                    }
                    let lanes = floats_mut(&mut factors.vectors_mut()[(key - keys.start) * width..][..width]);
                    lanes.copy_from_slice(&row[..lanes.len()]);
                }
            }
        });
    }
}
