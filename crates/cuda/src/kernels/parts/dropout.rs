//! Dropout: Philox, with the counters that `undivided_core::attention::dropout` defines.

use undivided_core::attention::dropout::{KEY_STEPS, MULTIPLIERS, PAIR, ROUNDS};
use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, F32, I32, I64, parameters, when};

use super::geometry::ScoreCoords;

parameters! {
    pub struct DropoutArguments => DropoutParameters {
        /// Used if `stored_seed` is null.
        seed: i64,
        stored_seed: Address,
        threshold: i32,
        /// 1 / (1 − p), or 1 without dropout.
        gain: f32,
    }
}

fn philox(key: [I32; 2], mut counter: [I32; 4]) -> [I32; 4] {
    let multipliers = MULTIPLIERS.map(u32::cast_signed);
    for round in 0..ROUNDS {
        let key = [0, 1].map(|half| key[half] + KEY_STEPS[half].wrapping_mul(round).cast_signed());
        counter = [
            counter[2].mul_hi(multipliers[1]) ^ counter[1] ^ key[0],
            counter[2] * multipliers[1],
            counter[0].mul_hi(multipliers[0]) ^ counter[3] ^ key[1],
            counter[0] * multipliers[0],
        ];
    }
    counter
}

impl DropoutParameters {
    /// Applies `change` to those of `scores` that are dropped.
    pub fn change_dropped(&self, coords: &ScoreCoords, scores: &Accumulator, change: impl Fn(F32) -> F32) {
        let seed = I64::variable(self.seed);
        when(!self.stored_seed.is_null(), || seed.set(self.stored_seed.load::<I64>()));
        let key = seed.halves();
        let pair = PAIR as usize;
        for (cell, _) in scores.cells().filter(|(cell, _)| cell.half == 0 && cell.column & pair == 0) {
            let [query, own_key] = coords.side.orient([coords.row, coords.column + cell.column]);
            let words = philox(key, [own_key, query, coords.head, coords.sequence.index]);
            for (index, word) in words.into_iter().enumerate() {
                let [half, later] = coords.side.orient([index / 2, index % 2]);
                let score = scores.at(Cell { half, column: cell.column + pair * later });
                score.set(word.below(self.threshold).select(change(score), score));
            }
        }
    }
}
