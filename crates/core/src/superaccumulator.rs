//! Kulisch's exact sum of f32 terms, in fixed point. Integer additions commute, so atomic ones give the same bits in
//! any order.
//!
//! A sum is [`WORDS`] int64s that start at zero. Limb `i` counts units of 2^(32·i − 149). A term adds under 2³² to each
//! of two limbs, so 2³¹ terms fit without a carry. The last word starts with an f32, which sums the terms that are not
//! finite. GPU kernels follow the same steps.

pub const LIMBS: usize = 9;
pub const WORDS: usize = LIMBS + 1;

/// A finite term's first limb, and what it adds to that and the next.
pub fn split(term: f32) -> (usize, [i64; 2]) {
    let (exponent, fraction) = (term.to_bits() >> 23 & 0xFF, term.to_bits() & 0x7F_FFFF);
    let (position, mantissa) = (exponent.max(1) - 1, fraction | exponent.min(1) << 23);
    let shifted = i64::from(mantissa) << (position % 32);
    let signed = if term.is_sign_negative() { -shifted } else { shifted };
    let low = i64::from(signed as i32);
    (position as usize / 32, [low, (signed - low) >> 32])
}

/// Of a limb.
pub fn unit(limb: usize) -> f32 {
    2f64.powi(32 * limb as i32 - 149) as f32
}

/// The finite terms' sum, within a few roundings.
pub fn total(limbs: [i64; LIMBS]) -> f32 {
    // Digits between ±2³¹ do not cancel, as those of a small negative number in two's complement would.
    let add = |(sum, carry): (f32, i64), (index, limb): (usize, i64)| {
        let digit = if index + 1 < LIMBS { ((limb + carry) as i32).into() } else { limb + carry };
        ((digit as f32).mul_add(unit(index), sum), (limb + carry - digit) >> 32)
    };
    limbs.into_iter().enumerate().fold((0.0, 0), add).0
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sum(terms: &[f32]) -> f32 {
        let mut limbs = [0; LIMBS];
        for (first, [low, high]) in terms.iter().map(|&term| split(term)) {
            limbs[first] += low;
            limbs[first + 1] += high;
        }
        total(limbs)
    }

    #[test]
    fn each_term_comes_back_after_larger_ones_cancel() {
        for term in (0..f32::INFINITY.to_bits()).step_by(100_003).map(f32::from_bits).flat_map(|it| [it, -it]) {
            assert_eq!(sum(&[3e38, -1.5e-7, term, 1.5e-7, -3e38]), term);
        }
    }
}
