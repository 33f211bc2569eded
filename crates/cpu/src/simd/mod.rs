//! What the kernels need of an instruction set. Each set is one file that implements [`Simd`] and [`Vector`].

pub mod amx;
#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod convert;
pub mod expr;
pub mod gemm;
pub mod math;
pub mod microkernel;
#[cfg(target_arch = "aarch64")]
mod neon;
pub mod prefetch;
mod scalar;

use std::ops::{Add, Div, Mul, Sub};

#[cfg(target_arch = "aarch64")]
pub use neon::Neon;
pub use scalar::Scalar;
use undivided_core::{bf16, f16};
#[cfg(target_arch = "x86_64")]
pub use {avx2::Avx2, avx512::Avx512};

use self::convert::Stored;

/// The most lanes that a vector has.
pub const MAX_LANES: usize = 16;

/// Lanes of f32. Only a [`Simd`] value makes one, so it too proves that the CPU has the instructions.
///
/// # Safety
/// The type is laid out as an array of f32, and any bits are valid.
pub unsafe trait Vector:
    Copy + Send + Sync + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self * factor + addend`, fused where the CPU can.
    fn mul_add(self, factor: Self, addend: Self) -> Self;

    /// The greater of the two; `other` if either is NaN.
    fn max(self, other: Self) -> Self;

    /// `then` where `self < bound`, and `otherwise` elsewhere, also at NaN.
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self;

    /// Each lane's bits shifted left by 23, which makes the lowest ones its exponent.
    fn shift_into_exponent(self) -> Self;

    /// `self[0], other[0], self[1], other[1], …`
    fn interleave(self, other: Self) -> [Self; 2];
}

/// An instruction set. A value exists only if this CPU has it.
pub trait Simd: Copy + Send + Sync {
    type Vector: Vector;
    const LANES: usize = size_of::<Self::Vector>() / size_of::<f32>();
    /// Vectors across the GEMM's register tile: 4 with 32 registers, 2 with 16.
    const TILE_WIDTH: usize;
    /// Whether each lane of a GEMM's operands holds two bf16, neighbours along K, instead of one f32.
    const PAIRS: bool = false;

    /// Calls `work` from a function that is compiled for this set. Use it through [`vectorized`].
    fn enable<R>(self, work: impl FnOnce() -> R) -> R;

    fn splat(self, value: f32) -> Self::Vector;

    /// `from` is a vector's worth.
    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> Self::Vector {
        convert::widen_each(self, from)
    }

    /// `from` is a vector's worth. The compiler does not always vectorise the plain loop.
    #[inline(always)]
    fn widen_bf16(self, from: &[bf16]) -> Self::Vector {
        convert::widen_each(self, from)
    }

    /// `to` is a vector's worth.
    #[inline(always)]
    fn narrow_f16(self, vector: Self::Vector, to: &mut [f16]) {
        convert::narrow_each::<Self, f16>(vector, to);
    }

    /// `from`, which is at most a vector's worth, and then zeros.
    #[inline(always)]
    fn padded<T: Stored>(self, from: &[T]) -> [T; MAX_LANES] {
        std::array::from_fn(|at| from.get(at).copied().unwrap_or_default())
    }

    /// Fills `to`, which is at most a vector's worth, from the start of `from`.
    #[inline(always)]
    fn copy_start<T: Stored>(self, from: &[T; MAX_LANES], to: &mut [T]) {
        to.copy_from_slice(&from[..to.len()]);
    }

    /// Starts to bring a cache line into L2. It is a hint, so any address will do.
    #[inline(always)]
    fn prefetch(self, _address: usize) {}

    /// The matrix unit that takes the GEMMs, if there is one. Only for sets with [`Self::PAIRS`].
    #[inline(always)]
    fn amx(self) -> Option<amx::Amx> {
        None
    }

    /// `sum` plus the product of two operands' lanes.
    #[inline(always)]
    fn accumulate(self, sum: Self::Vector, left: Self::Vector, right: Self::Vector) -> Self::Vector {
        left.mul_add(right, sum)
    }

    /// Lane `i` is the pair `first[i], second[i]`. Only for sets with [`Self::PAIRS`].
    fn pair_across(self, _first: Self::Vector, _second: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set multiplies f32")
    }

    /// The lanes of `first` and then of `second`, two to a lane. Only for sets with [`Self::PAIRS`].
    fn pair_along(self, _first: Self::Vector, _second: Self::Vector) -> Self::Vector {
        unreachable!("this instruction set multiplies f32")
    }
}

/// Compiles a block for an instruction set. Whatever it calls on vectors must be `#[inline(always)]`: a function or
/// closure that stays apart is compiled without the set, and calls every instruction as a function.
macro_rules! vectorized {
    ($simd:expr, $body:block) => {
        $simd.enable(
            #[inline(always)]
            move || $body,
        )
    };
}
pub(crate) use vectorized;

/// Implements `+`, `-`, `*` and `/` for a wrapper of a register, by intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! operators {
    ($vector:ty: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl std::ops::$operator for $vector {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: a vector proves that the CPU has its instructions.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use operators;

#[inline(always)]
pub fn floats<V: Vector>(vectors: &[V]) -> &[f32] {
    // SAFETY: a vector is an array of f32.
    unsafe { std::slice::from_raw_parts(vectors.as_ptr().cast(), size_of_val(vectors) / size_of::<f32>()) }
}

#[inline(always)]
pub fn floats_mut<V: Vector>(vectors: &mut [V]) -> &mut [f32] {
    // SAFETY: a vector is an array of f32, and any bits are valid.
    unsafe { std::slice::from_raw_parts_mut(vectors.as_mut_ptr().cast(), size_of_val(vectors) / size_of::<f32>()) }
}

/// `0, 1, 2, …`
#[inline(always)]
pub fn lane_numbers<S: Simd>(simd: S) -> S::Vector {
    let mut numbers = [simd.splat(0.0)];
    for (lane, number) in floats_mut(&mut numbers).iter_mut().enumerate() {
        *number = lane as f32;
    }
    numbers[0]
}

/// The greatest of the lanes, or else their sum, in every lane.
#[inline(always)]
pub fn over_lanes<S: Simd, const GREATEST: bool>(mut vector: S::Vector) -> S::Vector {
    for _ in 0..S::LANES.ilog2() {
        let [low, high] = vector.interleave(vector);
        vector = if GREATEST { low.max(high) } else { low + high };
    }
    vector
}

/// Transposes the first `S::LANES` vectors.
#[inline(always)]
pub fn transpose<S: Simd>(square: &mut [S::Vector; MAX_LANES]) {
    // Each perfect shuffle moves one bit of the row's number into the lane's.
    for _ in 0..S::LANES.ilog2() {
        let before = *square;
        for row in 0..S::LANES / 2 {
            [square[2 * row], square[2 * row + 1]] = before[row].interleave(before[row + S::LANES / 2]);
        }
    }
}
