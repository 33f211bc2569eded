//! The functions that `linear` can apply to its sums.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};
use std::fmt;
use std::str::FromStr;

use crate::{Error, ErrorKind, Result};

/// A function of each element. It parses from, and prints as, `relu`, `gelu`, `gelu_tanh` and `silu`. NaN stays NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Activation {
    /// `max(x, 0)`.
    Relu,
    /// `x·Φ(x)`, where Φ is the normal distribution function.
    Gelu,
    /// GELU with Φ approximated by a tanh, as in GPT-2.
    GeluTanh,
    /// `x·sigmoid(x)`.
    Silu,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl Activation {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu];
    /// `GeluTanh` is `x·sigmoid(c[0]·x + c[1]·x³)`.
    #[doc(hidden)]
    pub const CUBIC: [f64; 2] = {
        let linear = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
        [linear, linear * 0.044715]
    };

    /// Beyond this, in either direction, every slope is 0 or 1 in f32.
    #[doc(hidden)]
    pub const FLAT: f32 = 100.0;

    /// The name that Python's `linear` takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Relu => "relu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Silu => "silu",
        }
    }

    /// Its value at `x`.
    pub fn apply(self, x: f64) -> f64 {
        if self == Self::Relu && x <= 0.0 { 0.0 } else { x * self.gate(x).0 }
    }

    /// Its derivative at `x`.
    pub fn slope(self, x: f64) -> f64 {
        let (gate, slope) = self.gate(x);
        if slope == 0.0 { gate } else { gate + x * slope }
    }

    /// Each is `x` times a gate that rises from 0 to 1. This is the gate, and its derivative.
    fn gate(self, x: f64) -> (f64, f64) {
        let logistic = |of: f64, inner: f64| (sigmoid(of), sigmoid(of) * sigmoid(-of) * inner);
        let [linear, cubic] = Self::CUBIC;
        match self {
            Self::Relu => (if x <= 0.0 { 0.0 } else { 1.0 }, 0.0),
            Self::Gelu => (libm::erfc(-x * FRAC_1_SQRT_2) / 2.0, (-x * x / 2.0).exp() * linear / 4.0),
            Self::GeluTanh => logistic(x * (linear + cubic * x * x), linear + 3.0 * cubic * x * x),
            Self::Silu => logistic(x, 1.0),
        }
    }
}

impl fmt::Display for Activation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl FromStr for Activation {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|known| known.name() == text).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Error::new(ErrorKind::Value, format!("activation is {text:?}; one of {names} would fit"))
        })
    }
}
