//! Plain Rust, for any CPU. Four lanes at a time let the compiler use whatever vectors the target always has.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use super::{Simd, Vector};

#[derive(Clone, Copy)]
pub struct Scalar;

impl Simd for Scalar {
    type Vector = Floats;
    const TILE_WIDTH: usize = 2;

    #[inline(never)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        Floats([value; 4])
    }
}

#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Floats([f32; 4]);

macro_rules! lane_by_lane {
    ($($operator:ident $method:ident),*) => {$(
        impl $operator for Floats {
            type Output = Self;

            #[inline(always)]
            fn $method(self, Self([e, f, g, h]): Self) -> Self {
                let [a, b, c, d] = self.0;
                Self([a.$method(e), b.$method(f), c.$method(g), d.$method(h)])
            }
        }
    )*};
}
lane_by_lane!(Add add, Sub sub, Mul mul, Div div);

// SAFETY: it is an array of f32, without padding.
unsafe impl Vector for Floats {
    /// Not fused: without the instruction, that is a slow library call.
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_below(self, self, other)
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] < bound.0[lane] { then.0[lane] } else { otherwise.0[lane] }))
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        Self(from_fn(|lane| f32::from_bits(self.0[lane].to_bits() << 23)))
    }

    #[inline(always)]
    fn interleave(self, Self([e, f, g, h]): Self) -> [Self; 2] {
        let [a, b, c, d] = self.0;
        [Self([a, e, b, f]), Self([c, g, d, h])]
    }
}
