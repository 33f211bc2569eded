//! The activations of `linear` on vectors. Each is `x` times a gate, which is right to a few units of f32's last place
//! at 1.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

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
    if activation == Activation::Relu {
        return x.if_below(zero, zero, x);
    }
    let [gate, _] = gate_below_zero(simd, activation, abs(simd, x));
    x * x.if_below(zero, gate, simd.splat(1.0) - gate)
}

/// The slopes at `x` and `−x` sum to 1, as the gates do.
#[inline(always)]
pub fn slope<S: Simd>(simd: S, activation: Activation, x: S::Vector) -> S::Vector {
    let (zero, one, flat) = (simd.splat(0.0), simd.splat(1.0), simd.splat(Activation::FLAT));
    if activation == Activation::Relu {
        return x.if_below(simd.splat(f32::from_bits(1)), zero, one);
    }
    let size = flat.if_below(abs(simd, x), flat, abs(simd, x));
    let [gate, derivative] = gate_below_zero(simd, activation, size);
    let slope = gate - size * derivative;
    x.if_below(zero, slope, one - slope)
}

/// The gate at `−size`, where nothing cancels, and its derivative there.
#[inline(always)]
fn gate_below_zero<S: Simd>(simd: S, activation: Activation, size: S::Vector) -> [S::Vector; 2] {
    let (zero, one, square) = (simd.splat(0.0), simd.splat(1.0), size * size);
    if activation == Activation::Gelu {
        let t = one / size.mul_add(simd.splat((ERFC_RATE * FRAC_1_SQRT_2) as f32), one);
        let mut polynomial = zero;
        for coefficient in ERFC_POLYNOMIAL {
            polynomial = polynomial.mul_add(t, simd.splat((coefficient / 2.0) as f32));
        }
        let bell = Exp::new(simd, 0.5).of(zero - square);
        return [polynomial * t * bell, bell * simd.splat((FRAC_2_SQRT_PI * FRAC_1_SQRT_2 / 2.0) as f32)];
    }
    let (mut argument, mut inner) = (size, one);
    if activation == Activation::GeluTanh {
        let (linear, cubic) = (simd.splat(Activation::CUBIC[0] as f32), simd.splat(Activation::CUBIC[1] as f32));
        (argument, inner) = (size * square.mul_add(cubic, linear), square.mul_add(cubic * simd.splat(3.0), linear));
    }
    let power = Exp::new(simd, 1.0).of(zero - argument);
    let gate = power / (one + power);
    [gate, gate * (one - gate) * inner]
}
