//! Integer arithmetic. It wraps.

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Neg, Rem, Shl, Shr, Sub};

use crate::value::Scalar;
use crate::{F32, I32, I64, Pred, Register, Value};

impl From<usize> for I32 {
    fn from(value: usize) -> Self {
        i32::try_from(value).expect("a constant fits 32 bits").into()
    }
}

/// Operators for which the order of the operands does not matter.
macro_rules! commutative {
    ($value:ident: $($trait:ident $method:ident $instruction:literal $identity:literal $zero:expr, $fold:expr;)*) => {$(
        impl<R: Into<Self>> $trait<R> for $value {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                let other = other.into();
                match $zero {
                    Some(zero) if [self.constant(), other.constant()].contains(&Some(zero)) => zero.into(),
                    _ => self.beside(other, $identity).unwrap_or_else(|| self.binary($instruction, other, $fold)),
                }
            }
        }
    )*};
}
commutative! { I32:
    Add add "add.s32" 0 None::<i32>, i32::wrapping_add;
    Mul mul "mul.lo.s32" 1 Some(0), i32::wrapping_mul;
    BitAnd bitand "and.b32" -1 Some(0), i32::bitand;
    BitOr bitor "or.b32" 0 Some(-1), i32::bitor;
    BitXor bitxor "xor.b32" 0 None::<i32>, i32::bitxor;
}
commutative! { I64:
    Add add "add.s64" 0 None::<i64>, i64::wrapping_add;
    Mul mul "mul.lo.s64" 1 Some(0i64), i64::wrapping_mul;
    BitAnd bitand "and.b64" -1 Some(0i64), i64::bitand;
    BitOr bitor "or.b64" 0 Some(-1i64), i64::bitor;
    BitXor bitxor "xor.b64" 0 None::<i64>, i64::bitxor;
}

/// Operators that do nothing when their right operand is zero.
macro_rules! ordered {
    ($value:ident: $($trait:ident $method:ident $instruction:literal $fold:expr;)*) => {$(
        impl<R: Into<Self>> $trait<R> for $value {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                let other = other.into();
                if other.constant() == Some(0) { self.now() } else { self.binary($instruction, other, $fold) }
            }
        }
    )*};
}
ordered! { I32:
    Sub sub "sub.s32" i32::wrapping_sub;
    Shl shl "shl.b32" i32::shl;
    Shr shr "shr.s32" i32::shr;
}
ordered! { I64: Sub sub "sub.s64" i64::wrapping_sub; }

impl Neg for I32 {
    type Output = Self;
    fn neg(self) -> Self {
        Self::from(0) - self
    }
}

/// The factor and shift for which `x / divisor` is `(x * factor) >> (32 + shift)` for all `0 <= x < 2^31`.
fn reciprocal(divisor: u32) -> (u32, u32) {
    let shift = divisor.ilog2();
    ((1u64 << (32 + shift)).div_ceil(divisor.into()) as u32, shift)
}

/// Neither operand may be negative. ptxas does not turn a division by a constant into a multiplication, so that is done
/// here.
impl<R: Into<Self>> Div<R> for I32 {
    type Output = Self;
    fn div(self, divisor: R) -> Self {
        let divisor = divisor.into();
        match divisor.constant().map(i32::cast_unsigned) {
            Some(constant) if constant.is_power_of_two() => self >> constant.ilog2().cast_signed(),
            Some(constant) => {
                let (factor, shift) = reciprocal(constant);
                self.mul_hi(factor.cast_signed()) >> shift.cast_signed()
            }
            None => self.binary("div.u32", divisor, i32::div),
        }
    }
}

/// Neither operand may be negative.
impl<R: Into<Self>> Rem<R> for I32 {
    type Output = Self;
    fn rem(self, divisor: R) -> Self {
        let divisor = divisor.into();
        match divisor.constant() {
            Some(constant) if constant.cast_unsigned().is_power_of_two() => self & (constant - 1),
            _ => self.div_rem(divisor).1,
        }
    }
}

impl I32 {
    /// Neither operand may be negative.
    pub fn div_rem(self, divisor: impl Into<Self>) -> (Self, Self) {
        let divisor = divisor.into();
        let quotient = self / divisor;
        (quotient, self - quotient * divisor)
    }

    /// Neither operand may be negative.
    pub fn div_ceil(self, divisor: impl Into<Self>) -> Self {
        let divisor = divisor.into();
        (self + (divisor - 1)) / divisor
    }

    pub fn min(self, other: impl Into<Self>) -> Self {
        self.binary("min.s32", other.into(), i32::min)
    }

    pub fn max(self, other: impl Into<Self>) -> Self {
        self.binary("max.s32", other.into(), i32::max)
    }

    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        self.max(low).min(high)
    }

    pub fn ne(self, other: impl Into<Self>) -> Pred {
        self.binary("setp.ne.s32", other.into(), |a, b| a != b)
    }

    /// Less than, with both read as unsigned: `0 <= self < other` in one test.
    pub fn below(self, other: impl Into<Self>) -> Pred {
        self.binary("setp.lt.u32", other.into(), |a, b| a.cast_unsigned() < b.cast_unsigned())
    }

    /// The upper half of the unsigned product.
    pub fn mul_hi(self, other: impl Into<Self>) -> Self {
        let fold = |a: i32, b: i32| ((u64::from(a.cast_unsigned()) * u64::from(b.cast_unsigned())) >> 32) as i32;
        self.binary("mul.hi.u32", other.into(), fold)
    }

    /// The 32 bits of `high` and `self` together that start at bit `shift % 32`.
    pub fn funnel_right(self, high: Self, shift: Self) -> Self {
        Self::compute("shf.r.wrap.b32", format_args!("{self}, {high}, {shift}"))
    }

    /// Each hexadecimal digit of `selector`, from the lowest, picks a byte of the result: 0 to 3 from `self`, and 4 to 7
    /// from `other`.
    pub fn permute_bytes(self, other: Self, selector: impl Into<Self>) -> Self {
        Self::compute("prmt.b32", format_args!("{self}, {other}, {}", selector.into()))
    }

    pub fn count_ones(self) -> Self {
        Self::compute("popc.b32", self)
    }

    /// The place of the highest bit that is set, or −1.
    pub fn highest_bit(self) -> Self {
        Self::compute("bfind.u32", self)
    }

    pub fn widen(self) -> I64 {
        self.constant().map_or_else(|| I64::compute("cvt.s64.s32", self), |value| i64::from(value).into())
    }

    pub fn to_float(self) -> F32 {
        self.constant().map_or_else(|| F32::compute("cvt.rn.f32.s32", self), |value| (value as f32).into())
    }
}

/// What is the same at both widths.
macro_rules! either_width {
    ($($value:ident $bits:literal),*) => {$(
        impl $value {
            pub fn abs(self) -> Self {
                Self::compute(concat!("abs.s", $bits), self.in_register())
            }

            /// With both read as unsigned.
            pub fn min_unsigned(self, other: Self) -> Self {
                self.with(concat!("min.u", $bits), other)
            }

            /// Unlike `<<`, it takes any `count`, as unsigned: bits that leave are lost.
            pub fn shift_left(self, count: I32) -> Self {
                self.with(concat!("shl.b", $bits), count)
            }

            /// Likewise for `>>`.
            pub fn shift_right(self, count: I32) -> Self {
                self.with(concat!("shr.s", $bits), count)
            }
        }
    )*};
}
either_width!(I32 32, I64 64);

impl<T: Scalar> Value<T> {
    fn with<U: Scalar>(self, instruction: &str, other: Value<U>) -> Self {
        Self::compute(instruction, format_args!("{}, {other}", self.in_register()))
    }
}

impl I64 {
    pub fn min(self, other: impl Into<Self>) -> Self {
        self.binary("min.s64", other.into(), i64::min)
    }

    pub fn max(self, other: impl Into<Self>) -> Self {
        self.binary("max.s64", other.into(), i64::max)
    }

    /// Less than, with both read as unsigned.
    pub fn below(self, other: impl Into<Self>) -> Pred {
        self.binary("setp.lt.u64", other.into(), |a, b| a.cast_unsigned() < b.cast_unsigned())
    }

    pub fn to_float(self) -> F32 {
        F32::compute("cvt.rn.f32.s64", self.in_register())
    }

    /// The low half and the high half.
    pub fn halves(self) -> [I32; 2] {
        let high = Self::compute("shr.u64", format_args!("{self}, 32"));
        [self.in_register(), high].map(|half| I32::compute("cvt.u32.u64", half))
    }

    /// Neither operand may be negative, and the remainder must fit 32 bits.
    pub fn div_rem(self, divisor: I32) -> (Self, I32) {
        let divisor = divisor.widen();
        let quotient = self.binary("div.u64", divisor, i64::div);
        (quotient, (self - quotient * divisor).halves()[0])
    }
}
