//! The types that a tensor's elements can have.

use std::fmt;

use float8::F8E4M3;
use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE half precision.
    F16,
    /// bfloat16.
    Bf16,
    /// IEEE single precision.
    F32,
    /// Lengths and offsets.
    I32,
    /// Seeds.
    I64,
    /// Masks: one byte, true unless it is zero.
    Bool,
    /// Tables of a mask's blocks.
    U8,
    /// FP8 with four bits of exponent and three of mantissa. It reaches ±448, and has NaN but no infinity.
    F8E4M3,
}

impl DType {
    /// Bytes in one element.
    #[inline]
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::U8 | Self::F8E4M3 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is f16, bf16 or f32. FP8 is not one of these, since it comes with scales.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32)
    }

    /// The distance from 1 to the next larger value, or 0 if this is no float type.
    pub const fn epsilon(self) -> f64 {
        match self {
            Self::F16 => f16::EPSILON.to_f64_const(),
            Self::Bf16 => bf16::EPSILON.to_f64_const(),
            Self::F32 => f32::EPSILON as f64,
            Self::F8E4M3 => 1.0 / 8.0,
            Self::I32 | Self::I64 | Self::Bool | Self::U8 => 0.0,
        }
    }

    /// The smallest positive value. For a float type it is subnormal.
    pub const fn smallest(self) -> f64 {
        match self {
            Self::F16 => f16::MIN_POSITIVE_SUBNORMAL.to_f64_const(),
            Self::Bf16 => bf16::MIN_POSITIVE_SUBNORMAL.to_f64_const(),
            Self::F32 => f32::from_bits(1) as f64,
            Self::F8E4M3 => 1.0 / 512.0,
            Self::I32 | Self::I64 | Self::Bool | Self::U8 => 1.0,
        }
    }

    /// The name that torch and NumPy use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F16 => "float16",
            Self::Bf16 => "bfloat16",
            Self::F32 => "float32",
            Self::I32 => "int32",
            Self::I64 => "int64",
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::F8E4M3 => "float8_e4m3fn",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.pad(self.name())
    }
}

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + 'static {
    /// The same type as a value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $rust {}
        impl Element for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}
elements!(f16 => F16, bf16 => Bf16, f32 => F32, i32 => I32, i64 => I64, bool => Bool, u8 => U8, F8E4M3 => F8E4M3);
