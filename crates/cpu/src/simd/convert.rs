//! Between vectors and the types that tensors store.

use undivided_core::{F8E4M3, bf16, f16};

use super::{MAX_LANES, Simd, floats, floats_mut};

/// A type of element for which any bits are valid. Narrowing rounds to the nearest, ties to even.
pub trait Stored: Copy + Default {
    fn to_float(self) -> f32;

    fn from_float(value: f32) -> Self;

    /// `from` is a vector's worth.
    #[inline(always)]
    fn widen<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        widen_each(simd, from)
    }

    /// `to` is a vector's worth.
    #[inline(always)]
    fn narrow<S: Simd>(_simd: S, vector: S::Vector, to: &mut [Self]) {
        narrow_each::<S, Self>(vector, to);
    }
}

/// A loop of fixed length, which the compiler vectorises where the conversion is plain arithmetic.
#[inline(always)]
pub fn widen_each<S: Simd, T: Stored>(simd: S, from: &[T]) -> S::Vector {
    let mut vector = [simd.splat(0.0)];
    for (lane, element) in floats_mut(&mut vector).iter_mut().zip(&from[..S::LANES]) {
        *lane = element.to_float();
    }
    vector[0]
}

#[inline(always)]
pub fn narrow_each<S: Simd, T: Stored>(vector: S::Vector, to: &mut [T]) {
    for (element, &lane) in to[..S::LANES].iter_mut().zip(floats(&[vector])) {
        *element = T::from_float(lane);
    }
}

/// Two vectors' worth of bf16, two to a lane.
#[inline(always)]
pub fn pairs_along<S: Simd, T: Stored>(_simd: S, from: &[T]) -> S::Vector {
    assert_eq!(size_of_val(from), size_of::<S::Vector>());
    // SAFETY: the slice is as long as the read, any bits are a valid vector, and `_simd` proves its instructions.
    unsafe { from.as_ptr().cast::<S::Vector>().read_unaligned() }
}

/// Lane `i` is the pair of bf16 `first[i], second[i]`.
#[inline(always)]
pub fn pairs_across<S: Simd, T: Stored>(simd: S, first: &[T], second: &[T]) -> S::Vector {
    let mut vector = [simd.splat(0.0)];
    for (lane, (first, second)) in
        floats_mut(&mut vector).iter_mut().zip(first[..S::LANES].iter().zip(&second[..S::LANES]))
    {
        *lane = f32::from_bits(first.to_float().to_bits() >> 16 | second.to_float().to_bits());
    }
    vector[0]
}

impl Stored for f32 {
    #[inline(always)]
    fn to_float(self) -> f32 {
        self
    }

    #[inline(always)]
    fn from_float(value: f32) -> Self {
        value
    }
}

impl Stored for u8 {
    #[inline(always)]
    fn to_float(self) -> f32 {
        self.into()
    }

    #[inline(always)]
    fn from_float(value: f32) -> Self {
        value as u8
    }
}

/// The type's own conversions branch, which keeps them from being vectorised.
impl Stored for bf16 {
    #[inline(always)]
    fn to_float(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }

    #[inline(always)]
    fn from_float(value: f32) -> Self {
        let bits = value.to_bits();
        // All ones for a NaN, which must be neither rounded nor cut down to an infinity.
        let nan = (0x7F80_0000i32.wrapping_sub((bits & 0x7FFF_FFFF) as i32) >> 31) as u32;
        let rounded = bits.wrapping_add(!nan & (0x7FFF + (bits >> 16 & 1))) | (nan & 1 << 22);
        Self::from_bits((rounded >> 16) as u16)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.widen_bf16(from)
    }
}

impl Stored for f16 {
    #[inline(always)]
    fn to_float(self) -> f32 {
        self.to_f32_const()
    }

    #[inline(always)]
    fn from_float(value: f32) -> Self {
        Self::from_f32_const(value)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        simd.widen_f16(from)
    }

    #[inline(always)]
    fn narrow<S: Simd>(simd: S, vector: S::Vector, to: &mut [Self]) {
        simd.narrow_f16(vector, to);
    }
}

/// It saturates.
impl Stored for F8E4M3 {
    #[inline(always)]
    fn to_float(self) -> f32 {
        shrunk_f16(self).to_f32_const() * F16_SHRINKAGE
    }

    #[inline(always)]
    fn from_float(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, from: &[Self]) -> S::Vector {
        let mut halves = [f16::ZERO; MAX_LANES];
        for (half, &element) in halves.iter_mut().zip(&from[..S::LANES]) {
            *half = shrunk_f16(element);
        }
        simd.widen_f16(&halves[..S::LANES]) * simd.splat(F16_SHRINKAGE)
    }
}

/// The ratio of the two types' exponent biases.
const F16_SHRINKAGE: f32 = 256.0;

/// The f16 with the same fields. Going straight to f32 would multiply subnormal numbers, which some CPUs do slowly.
#[inline(always)]
fn shrunk_f16(value: F8E4M3) -> f16 {
    let bits = i16::from(value.to_bits().cast_signed()).cast_unsigned() << 7 & 0xBF80;
    // Only NaN's fields carry into the exponent's highest bit.
    f16::from_bits(bits | (bits + 0x80) & 0x4000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_widens_like_the_type_itself() {
        for value in (0..=u8::MAX).map(F8E4M3::from_bits) {
            let (got, right) = (value.to_float(), value.to_f32());
            assert!(got.to_bits() == right.to_bits() || (got.is_nan() && right.is_nan()), "{got} for {right}");
        }
    }

    #[test]
    fn bf16_rounds_like_the_type_itself() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF] {
                let value = f32::from_bits(high << 16 | low);
                assert_eq!(bf16::from_float(value).to_bits(), bf16::from_f32(value).to_bits(), "{value:e}");
            }
        }
    }
}
