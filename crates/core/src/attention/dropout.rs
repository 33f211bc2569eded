//! Which probabilities dropout keeps: a pure function of the seed and the position, the same on every path and pass.
//!
//! One block of Philox4x32-7 (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3") serves queries
//! `{i, i + 8}` against keys `{j, j + 8}`. A GPU thread holds all four whether its scores are transposed or not.

pub const ROUNDS: u32 = 7;
pub const MULTIPLIERS: [u32; 2] = [0xD251_1F53, 0xCD9E_8D57];
pub const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
/// The bit of a query's or key's index that picks a word of the block.
pub const PAIR: u32 = 8;

/// One block of the generator.
#[inline]
pub fn philox(seed: u64, mut counter: [u32; 4]) -> [u32; 4] {
    let mut key = [seed as u32, (seed >> 32) as u32];
    for _ in 0..ROUNDS {
        let first = u64::from(MULTIPLIERS[0]) * u64::from(counter[0]);
        let second = u64::from(MULTIPLIERS[1]) * u64::from(counter[2]);
        let (first_high, second_high) = ((first >> 32) as u32, (second >> 32) as u32);
        counter = [second_high ^ counter[1] ^ key[0], second as u32, first_high ^ counter[3] ^ key[1], first as u32];
        key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
    }
    counter
}

/// The random word of a probability, which is kept if that is at least [`Dropout::threshold`](super::Dropout).
#[inline]
pub fn word(seed: u64, sequence: u32, head: u32, query: u32, key: u32) -> u32 {
    let block = philox(seed, [key & !PAIR, query & !PAIR, head, sequence]);
    block[2 * usize::from(query & PAIR != 0) + usize::from(key & PAIR != 0)]
}
