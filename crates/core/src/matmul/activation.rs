//! The activations of `linear`. This is the only place that holds their formulas.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};
use std::fmt;
use std::str::FromStr;

use undivided_expr::{Expr, LazyProgram, Leaf, Program, exact};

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

/// Beyond ± this, every derivative is 0 or 1 in f32.
const SATURATED: f64 = 100.0;

impl Activation {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu];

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
        exact::Evaluator::new(self.program(), &[]).evaluate(|_| x).value
    }

    /// Its derivative at `x`.
    pub fn slope(self, x: f64) -> f64 {
        let input = |leaf| if leaf == Leaf::Input(0) { 1.0 } else { x };
        exact::Evaluator::new(self.gradient_program(), &[]).evaluate(input).value
    }

    /// The activation of input 0.
    #[doc(hidden)]
    pub fn program(self) -> Program {
        static PROGRAMS: [LazyProgram; Activation::ALL.len()] = [const { LazyProgram::new() }; Activation::ALL.len()];
        PROGRAMS[self as usize].get_or_init(|| Program::new(self.formula()))
    }

    /// Input 0, a gradient, times the derivative at input 1.
    #[doc(hidden)]
    pub fn gradient_program(self) -> Program {
        static PROGRAMS: [LazyProgram; Activation::ALL.len()] = [const { LazyProgram::new() }; Activation::ALL.len()];
        PROGRAMS[self as usize].get_or_init(|| Program::new(Expr::input(0) * self.derivative(Expr::input(1))))
    }

    pub(crate) fn formula(self) -> Expr {
        let x = Expr::input(0);
        match self {
            Self::Relu => x.at_least(0.0),
            Self::Gelu => x * x.normal_cdf(),
            Self::GeluTanh => {
                // (1 + tanh(u)) / 2 is sigmoid(2u), where u = √(2/π)·(x + 0.044715·x³).
                let linear = -LOG2_E * 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                x * (x * (x * x * (linear * 0.044715) + linear)).logistic()
            }
            Self::Silu => x * x.sigmoid(),
        }
    }

    pub(crate) fn derivative(self, x: Expr) -> Expr {
        let derivative = self.formula().derivative(1.0);
        if self == Self::Relu {
            return derivative.at(x);
        }
        // f(x) − f(−x) = x, so f′(x) = 1 − f′(−x). Nothing cancels on the negative side, and the bound avoids ∞·0.
        let negative = derivative.at(-x.abs().at_most(SATURATED));
        x.lt(0.0).select(negative, Expr::from(1.0) - negative)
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
            Error::new(ErrorKind::Value, format!("expected activation to be one of {names}, got {text:?}"))
        })
    }
}
