//! Activations and their derivatives, to f32's accuracy. Each is its argument times a gate that rises from 0 to 1.

use std::f32::consts::LOG2_E;

use undivided_core::matmul::Activation;
use undivided_ptx::F32;

pub fn apply(activation: Activation, x: F32) -> F32 {
    if activation == Activation::Relu { x.le(0.0).select(0.0, x) } else { x * gate(activation, x).0 }
}

/// The slopes at `x` and `−x` sum to 1. The negative side is worked out, since nothing cancels there.
pub fn slope(activation: Activation, x: F32) -> F32 {
    if activation == Activation::Relu {
        return gate(activation, x).0;
    }
    let negative = -x.abs().gt(Activation::FLAT).select(Activation::FLAT, x.abs());
    let (gate, derivative) = gate(activation, negative);
    let slope = derivative.mul_add(negative, gate);
    x.lt(0.0).select(slope, -slope + 1.0)
}

/// The gate, and its derivative.
fn gate(activation: Activation, x: F32) -> (F32, F32) {
    let [linear, cubic] = Activation::CUBIC.map(|factor| factor as f32);
    match activation {
        Activation::Relu => (x.le(0.0).select(0.0, 1.0), 0.0.into()),
        Activation::Gelu => normal(x),
        Activation::GeluTanh => {
            let (gate, slope) = logistic(x * (x * x).mul_add(-LOG2_E * cubic, -LOG2_E * linear));
            (gate, slope * (x * x).mul_add(3.0 * cubic, linear))
        }
        Activation::Silu => logistic(x * -LOG2_E),
    }
}

/// The sigmoid of `−exponent·ln 2`, and its derivative.
fn logistic(exponent: F32) -> (F32, F32) {
    let gate = (exponent.exp2() + 1.0).recip();
    (gate, (-gate).mul_add(gate, gate))
}

/// The normal distribution function, within 10⁻⁷ (Abramowitz and Stegun, 26.2.17), and the density.
fn normal(x: F32) -> (F32, F32) {
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    const TERMS: [f32; 5] = [1.330_274_5, -1.821_255_9, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    let (falling, bell) = (x.abs().mul_add(0.231_641_9, 1.0).recip(), (x * x * (-LOG2_E / 2.0)).exp2());
    let [first, rest @ ..] = TERMS.map(|term| term * DENSITY_AT_ZERO);
    let tail = rest.into_iter().fold(F32::from(first), |sum, term| sum.mul_add(falling, term)) * falling * bell;
    (x.lt(0.0).select(tail, -tail + 1.0), bell * DENSITY_AT_ZERO)
}
