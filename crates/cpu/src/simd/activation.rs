//! The activations of `linear` on vectors. Each is `x` times a gate, which is right to a few units of f32's last place
//! at 1.

use undivided_core::matmul::Activation;

use super::math::{Exp, abs};
use super::{Simd, Vector};

/// Abramowitz and Stegun's formula 7.1.26: erfc(z) is exp(−z²) times this polynomial in t, highest power first, and
/// times t, where t = 1 / (1 + `ERFC_RATE` · z).
const ERFC_POLYNOMIAL: [f64; 5] = [1.061_405_429, -1.453_152_027, 1.421_413_741, -0.284_496_736, 0.254_829_592];
const ERFC_RATE: f64 = 0.327_591_1;

#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, x: S::Vector) -> S::Vector {
    let zero = simd.splat(0.0);
    match activation {
        Activation::Relu => x.if_below(zero, zero, x),
        Activation::Gelu => x * normal_distribution(simd, x),
        Activation::GeluTanh => {
            let [linear, cubic] = Activation::CUBIC;
            x * sigmoid(simd, x * (x * x).mul_add(simd.splat(cubic as f32), simd.splat(linear as f32)))
        }
        Activation::Silu => x * sigmoid(simd, x),
    }
}

#[inline(always)]
fn sigmoid<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let power = Exp::new(simd, 1.0).of(zero - abs(simd, x));
    x.if_below(zero, power, one) / (one + power)
}

#[inline(always)]
fn normal_distribution<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let t = one / abs(simd, x).mul_add(simd.splat((ERFC_RATE * std::f64::consts::FRAC_1_SQRT_2) as f32), one);
    let mut polynomial = zero;
    for coefficient in ERFC_POLYNOMIAL {
        polynomial = polynomial.mul_add(t, simd.splat((coefficient / 2.0) as f32));
    }
    let tail = polynomial * t * Exp::new(simd, 0.5).of(zero - x * x);
    x.if_below(zero, tail, one - tail)
}
