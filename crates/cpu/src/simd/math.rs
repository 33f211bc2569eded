//! Transcendental functions on vectors.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2};
use std::f64::consts::LOG2_E;

use undivided_expr::NORMAL_TAIL;

use super::{Simd, Vector, floats_mut};

/// Adding this rounds to an integer `n`, and leaves `n + 127`, the exponent of 2ⁿ, in the lowest bits.
const ROUNDER: f32 = 12_582_912.0 + 127.0;

/// (2ᶠ − 1) / f for |f| ≤ ½, highest power first.
const POLYNOMIAL: [f32; 6] = [1.535_336_2e-4, 1.339_887_4e-3, 9.618_437e-3, 5.550_332_5e-2, 0.240_226_48, LN_2];

/// The function x ↦ exp(rate · x), for a positive rate and rate · x below 88.
///
/// It is exactly 1 at 0, exactly 0 at −∞ and wherever rate · x is below −88, and keeps NaN.
#[derive(Clone, Copy)]
pub struct Exp<S: Simd> {
    simd: S,
    binary_rate: S::Vector,
    /// Where the result is 2⁻¹²⁷, whose exponent bits are those of zero.
    lowest: S::Vector,
}

impl<S: Simd> Exp<S> {
    #[inline(always)]
    pub fn new(simd: S, rate: f64) -> Self {
        let binary_rate = (rate * LOG2_E) as f32;
        Self { simd, binary_rate: simd.splat(binary_rate), lowest: simd.splat(-127.0 / binary_rate) }
    }

    /// 2ⁿ, f and (2ᶠ − 1) / f of each, where the result is 2ⁿ⁺ᶠ.
    #[inline(always)]
    fn parts<const COUNT: usize>(self, each: [S::Vector; COUNT]) -> [[S::Vector; COUNT]; 3] {
        let (mut powers, mut fractions, mut slopes) = (each, each, [self.simd.splat(POLYNOMIAL[0]); COUNT]);
        for at in 0..COUNT {
            let (x, rounder) = (self.lowest.max(each[at]), self.simd.splat(ROUNDER));
            let rounded = x.mul_add(self.binary_rate, rounder);
            (powers[at], fractions[at]) =
                (rounded.shift_into_exponent(), x.mul_add(self.binary_rate, rounder - rounded));
        }
        for &coefficient in &POLYNOMIAL[1..] {
            for (slope, &fraction) in slopes.iter_mut().zip(&fractions) {
                *slope = slope.mul_add(fraction, self.simd.splat(coefficient));
            }
        }
        [powers, fractions, slopes]
    }

    #[inline(always)]
    pub fn of(self, x: S::Vector) -> S::Vector {
        self.of_each([x])[0]
    }

    /// Several in step, which is faster than one after the other: each instruction waits for the one before it.
    #[inline(always)]
    pub fn of_each<const COUNT: usize>(self, mut each: [S::Vector; COUNT]) -> [S::Vector; COUNT] {
        let [powers, fractions, slopes] = self.parts(each);
        for at in 0..COUNT {
            each[at] = slopes[at].mul_add(fractions[at], self.simd.splat(1.0)) * powers[at];
        }
        each
    }

    /// The function less one, without cancellation near 0.
    #[inline(always)]
    fn less_one(self, x: S::Vector) -> S::Vector {
        let [[power], [fraction], [slope]] = self.parts([x]);
        (slope * fraction).mul_add(power, power - self.simd.splat(1.0))
    }
}

/// For any `x`. It overflows from 127.5 on.
#[inline(always)]
pub fn exp2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    Exp::new(simd, std::f64::consts::LN_2).of(simd.splat(128.0).if_below(x, simd.splat(128.0), x))
}

/// For any `x`. Positive subnormals count as 0, and powers of two are exact.
#[inline(always)]
pub fn log2<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let [exponent, rest] = logarithm(simd, x);
    let ordinary = x.if_below(simd.splat(f32::INFINITY), rest.mul_add(simd.splat(LOG2_E as f32), exponent), x);
    let tiny = x.if_below(simd.splat(0.0), simd.splat(f32::NAN), simd.splat(f32::NEG_INFINITY));
    x.if_below(simd.splat(f32::MIN_POSITIVE), tiny, ordinary)
}

#[inline(always)]
pub fn normal_cdf<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let t = one / abs(simd, x).mul_add(simd.splat(NORMAL_TAIL.rate), one);
    let mut polynomial = simd.splat(NORMAL_TAIL.polynomial[0]);
    for &coefficient in &NORMAL_TAIL.polynomial[1..] {
        polynomial = polynomial.mul_add(t, simd.splat(coefficient));
    }
    let tail = polynomial * t * Exp::new(simd, 0.5).of(zero - x * x);
    x.if_below(zero, tail, one - tail)
}

#[inline(always)]
fn abs<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    x.max(simd.splat(0.0) - x)
}

/// For positive normal numbers. Zero and NaN give NaN.
#[inline(always)]
pub fn ln<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let [exponent, rest] = logarithm(simd, x);
    simd.splat(0.0).if_below(x, exponent.mul_add(simd.splat(LN_2), rest), simd.splat(f32::NAN))
}

/// n and ln m, where x is 2ⁿ·m with m between √½ and √2.
#[inline(always)]
fn logarithm<S: Simd>(simd: S, x: S::Vector) -> [S::Vector; 2] {
    // ln m is 2·artanh(s) with s = (m − 1) / (m + 1).
    let (mut n, mut m, one) = ([x], [x], simd.splat(1.0));
    for (n, m) in floats_mut(&mut n).iter_mut().zip(floats_mut(&mut m)) {
        let exponent = m.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()).cast_signed() >> 23;
        (*n, *m) = (exponent as f32, f32::from_bits(m.to_bits().wrapping_sub((exponent << 23).cast_unsigned())));
    }
    let (s, mut series) = ((m[0] - one) / (m[0] + one), simd.splat(2.0 / 9.0));
    for odd in [7.0, 5.0, 3.0, 1.0] {
        series = series.mul_add(s * s, simd.splat(2.0 / odd));
    }
    [n[0], series * s]
}

/// Its error is relative also near 0, since a softcap multiplies it by a large number.
#[inline(always)]
pub fn tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let zero = simd.splat(0.0);
    let less_one = Exp::new(simd, 2.0).less_one(zero - abs(simd, x));
    let negative = less_one / (less_one + simd.splat(2.0));
    x.if_below(zero, negative, zero - negative)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::path::dispatch;
    use crate::simd::{self, floats, vectorized};
    use crate::{Path, Runner};

    /// exp at the rate ln 2, and tanh. That rate is exact in the exponent, so only the function's own error shows.
    fn evaluate(path: Path, x: f32) -> [f32; 2] {
        fn on<S: Simd>(simd: S, x: f32) -> [f32; 2] {
            vectorized!(simd, {
                let results = [Exp::new(simd, std::f64::consts::LN_2).of(simd.splat(x)), tanh(simd, simd.splat(x))];
                [floats(&results)[0], floats(&results)[S::LANES]]
            })
        }
        dispatch!(Runner::new(path), undivided_core::DType::F32, |simd| Ok(on(simd, x))).unwrap()
    }

    fn ulps(found: f32, right: f64) -> f64 {
        let rounded = (right as f32).abs();
        (f64::from(found) - right).abs() / f64::from(rounded.next_up() - rounded)
    }

    #[test]
    fn exp_is_within_2_ulps_and_tanh_within_4() {
        for path in Path::available() {
            let mut worst = [0.0f64; 2];
            for magnitude in (1e-30f32.to_bits()..125f32.to_bits()).step_by(499).map(f32::from_bits) {
                for x in [-magnitude, magnitude] {
                    let [exp, tanh] = evaluate(path, x);
                    let errors = [ulps(exp, f64::from(x).exp2()), ulps(tanh, f64::from(x).tanh())];
                    assert!(errors[0] <= 2.0 && errors[1] <= 4.0, "{path:?} at {x:e}: {errors:?} ULPs");
                    worst = [worst[0].max(errors[0]), worst[1].max(errors[1])];
                }
            }
            println!("{path:?}: exp {:.2} ULPs, tanh {:.2}", worst[0], worst[1]);
        }
    }

    #[test]
    fn special_values_are_exact() {
        for path in Path::available() {
            assert_eq!(evaluate(path, 0.0), [1.0, 0.0]);
            for x in [-127.0, -1e30, f32::MIN, f32::NEG_INFINITY] {
                assert_eq!(evaluate(path, x), [0.0, -1.0]);
            }
            assert_eq!(evaluate(path, f32::INFINITY)[1], 1.0);
            assert!(evaluate(path, f32::NAN).iter().all(|value| value.is_nan()));
        }
    }
}
