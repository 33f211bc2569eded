//! Arithmetic in f32, and conversions from and to 16 bits.
//!
//! Every operation has an explicit rounding mode, so ptxas contracts none into an FMA, and equal code gives equal bits
//! wherever it stands.

use std::f32::consts::LOG2_E;
use std::ops::{Add, Div, Mul, Neg, Sub};

use crate::{F32, I32, I64, Pred, Register, e4m3};

macro_rules! operators {
    ($($trait:ident $method:ident $instruction:literal;)*) => {$(
        impl<R: Into<Self>> $trait<R> for F32 {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                self.binary($instruction, other.into(), f32::$method)
            }
        }
    )*};
}
operators! {
    Add add "add.rn.f32";
    Sub sub "sub.rn.f32";
    Div div "div.full.f32";
}

impl<R: Into<Self>> Mul<R> for F32 {
    type Output = Self;
    fn mul(self, other: R) -> Self {
        let other = other.into();
        self.beside(other, 1.0).unwrap_or_else(|| self.binary("mul.rn.f32", other, f32::mul))
    }
}

impl Neg for F32 {
    type Output = Self;
    fn neg(self) -> Self {
        self.unary("neg.f32", f32::neg)
    }
}

impl F32 {
    fn unary(self, instruction: &str, fold: fn(f32) -> f32) -> Self {
        self.constant().map_or_else(|| Self::compute(instruction, self), |value| fold(value).into())
    }

    /// `self * factor + term`, rounded once.
    pub fn mul_add(self, factor: impl Into<Self>, term: impl Into<Self>) -> Self {
        Self::compute("fma.rn.f32", format_args!("{self}, {}, {}", factor.into(), term.into()))
    }

    /// Rounded to nearest, where `/` is within 2 ulp.
    pub fn precise_div(self, divisor: impl Into<Self>) -> Self {
        self.binary("div.rn.f32", divisor.into(), f32::div)
    }

    /// Ignores a NaN on one side.
    pub fn max(self, other: impl Into<Self>) -> Self {
        self.binary("max.f32", other.into(), f32::max)
    }

    /// Ignores a NaN on one side.
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.binary("min.f32", other.into(), f32::min)
    }

    /// True for NaN, as in Rust.
    pub fn ne(self, other: impl Into<Self>) -> Pred {
        self.binary("setp.neu.f32", other.into(), |a, b| a != b)
    }

    pub fn abs(self) -> Self {
        self.unary("abs.f32", f32::abs)
    }

    /// Within 2 ulp. Results below 2⁻¹²⁶ are flushed to zero.
    pub fn exp2(self) -> Self {
        self.unary("ex2.approx.ftz.f32", f32::exp2)
    }

    /// Within 2⁻²², absolutely near 1 and relatively elsewhere.
    pub fn log2(self) -> Self {
        self.unary("lg2.approx.ftz.f32", f32::log2)
    }

    /// Of a number that is not negative: up to 0.09 too low, and −127 for zero. It reads the exponent and the mantissa
    /// as one fixed-point number, which spares the SFU.
    pub fn rough_log2(self) -> Self {
        Self::from_bits(self.to_bits() >> 8 | 0x4B00_0000).mul_add(1.0 / 32768.0, -(256.0 + 127.0))
    }

    /// Within 1 ulp.
    pub fn recip(self) -> Self {
        self.unary("rcp.approx.ftz.f32", f32::recip)
    }

    /// Within 2 ulp, of subnormal numbers too.
    pub fn rsqrt(self) -> Self {
        self.unary("rsqrt.approx.f32", |value| value.sqrt().recip())
    }

    /// Within 1 ulp.
    pub fn sqrt(self) -> Self {
        self.unary("sqrt.approx.ftz.f32", f32::sqrt)
    }

    pub fn floor(self) -> Self {
        self.unary("cvt.rmi.f32.f32", f32::floor)
    }

    /// To the nearest whole number; a tie to the even one.
    pub fn round(self) -> Self {
        self.unary("cvt.rni.f32.f32", f32::round_ties_even)
    }

    /// Towards zero. It saturates.
    pub fn to_integer(self) -> I64 {
        I64::compute("cvt.rzi.s64.f32", self.in_register())
    }

    /// Within 2⁻¹¹, relatively.
    pub fn tanh(self) -> Self {
        self.unary("tanh.approx.f32", f32::tanh)
    }

    /// Within 3 ulp.
    pub fn precise_tanh(self) -> Self {
        // Near 0, where the exponential's form would cancel, five terms of Lambert's continued fraction are enough.
        let square = self * self;
        let ratio = square.mul_add(-14.0, -315.0) * square.mul_add(15.0, 420.0).mul_add(square, 945.0).recip();
        let near = (ratio * square).mul_add(self, self);
        let far = ((self.abs() * (2.0 * LOG2_E)).exp2() + 1.0).recip().mul_add(-2.0, 1.0);
        self.abs().lt(0.8).select(near, self.lt(0.0).select(-far, far))
    }

    pub fn to_bits(self) -> I32 {
        I32::compute("mov.b32", self.in_register())
    }

    pub fn from_bits(bits: I32) -> Self {
        Self::compute("mov.b32", bits.in_register())
    }
}

/// A 16-bit float type. A register holds two, the first in its low half.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Half {
    F16,
    Bf16,
}

impl Half {
    pub fn name(self) -> &'static str {
        match self {
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    /// Rounds to nearest.
    pub fn pack(self, [first, second]: [F32; 2]) -> I32 {
        let (first, second) = (first.in_register(), second.in_register());
        I32::compute(format_args!("cvt.rn.{}x2.f32", self.name()), format_args!("{second}, {first}"))
    }

    pub fn unpack(self, pair: I32) -> [F32; 2] {
        match self {
            // The conversion reads the low half of a wider register.
            Self::F16 => [pair, pair >> 16].map(|half| F32::compute("cvt.f32.f16", half)),
            Self::Bf16 => [pair << 16, pair & -0x1_0000].map(F32::from_bits),
        }
    }
}

/// A float type in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    Half(Half),
    F32,
    /// See [`e4m3`].
    E4m3,
}

impl Float {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Half(_) => 2,
            Self::F32 => 4,
            Self::E4m3 => 1,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Half(half) => half.name(),
            Self::F32 => "f32",
            Self::E4m3 => "e4m3",
        }
    }

    /// Its name in `mma` and `wgmma`.
    pub(crate) fn operand_name(self) -> &'static str {
        if self == Self::F32 { "tf32" } else { self.name() }
    }

    /// The one, two or four values in 32 bits.
    pub fn unpack(self, word: I32) -> Vec<F32> {
        match self {
            Self::Half(half) => half.unpack(word).to_vec(),
            Self::F32 => vec![F32::from_bits(word)],
            Self::E4m3 => e4m3::unpack(word).to_vec(),
        }
    }

    /// The inverse of [`Self::unpack`], for any whole number of words.
    pub fn pack(self, values: &[F32]) -> Vec<I32> {
        match self {
            Self::Half(half) => values.as_chunks().0.iter().map(|&pair| half.pack(pair)).collect(),
            Self::F32 => values.iter().map(|value| value.to_bits()).collect(),
            Self::E4m3 => values.as_chunks().0.iter().map(|&four| e4m3::pack(four)).collect(),
        }
    }

    /// The value whose bits are the low ones of `bits`.
    pub fn decode(self, bits: I32) -> F32 {
        match self {
            Self::Half(half) => half.unpack(bits)[0],
            Self::F32 => F32::from_bits(bits),
            Self::E4m3 => e4m3::unpack(bits)[0],
        }
    }

    pub fn encode(self, value: F32) -> I32 {
        match self {
            Self::Half(half) => half.pack([value, value]),
            Self::F32 => value.to_bits(),
            Self::E4m3 => e4m3::encode(value),
        }
    }
}
