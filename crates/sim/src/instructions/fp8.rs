//! The arithmetic of a `wgmma` on FP8, whose sums keep 14 bits.

use std::array::from_fn;

use float8::F8E4M3;

/// The K of one instruction.
pub const K: usize = 32;
/// After the leading bit.
const KEPT_BITS: i32 = 13;
/// What a zero has, so that it is never the largest.
const NO_EXPONENT: i32 = -1000;

/// A row of A or a column of B.
pub struct Line {
    values: [f32; K],
    exponents: [i32; K],
}

impl Line {
    pub fn new(byte: impl Fn(usize) -> u8) -> Self {
        let bytes: [u8; K] = from_fn(byte);
        let exponent = |byte: u8| if byte << 1 == 0 { NO_EXPONENT } else { i32::from(byte >> 3 & 15).max(1) - 7 };
        Self { values: bytes.map(|byte| F8E4M3::from_bits(byte).to_f32()), exponents: bytes.map(exponent) }
    }

    /// The products and `old` are aligned to the largest exponent among them and truncated, and so is their sum.
    pub fn dot(&self, other: &Self, old: f32) -> f32 {
        let own = if old == 0.0 { NO_EXPONENT } else { (old.to_bits() >> 23 & 255) as i32 - 127 };
        let largest = (0..K).map(|k| self.exponents[k] + other.exponents[k]).fold(own, i32::max).max(-100);
        let [unit, per_unit] = [1, -1].map(|sign| f32::from_bits(((127 + sign * (largest - KEPT_BITS)) << 23) as u32));
        let products = (0..K).map(|k| self.values[k] * other.values[k]);
        let sum = products.chain([old]).map(|term| (term * per_unit).trunc()).fold(0.0, |sum, term| sum + term) * unit;
        if sum.is_nan() { sum } else { f32::from_bits(sum.to_bits() & !0 << (23 - KEPT_BITS)) }
    }
}
