//! Kernels that quantize to FP8 and back, and the arithmetic of [`Quantize`](undivided_core::quantized::Quantize).

pub mod dequantize;
pub mod quantize;

use undivided_ptx::{F32, e4m3};

/// The largest finite magnitude, or NaN, which a maximum ignores, if there is none.
pub fn largest(values: impl IntoIterator<Item = F32>) -> F32 {
    // Zero times infinity is NaN.
    values.into_iter().map(|value| value.mul_add(0.0, value).abs()).reduce(F32::max).expect("there are values")
}

/// A block's scale, ready to divide by.
#[derive(Clone, Copy)]
pub struct Divisor {
    pub scale: F32,
    reciprocal: F32,
}

impl Divisor {
    /// For a block with this [`largest`].
    pub fn for_block(largest: F32) -> Self {
        let range = Self { scale: e4m3::MAX.into(), reciprocal: e4m3::MAX.recip().into() };
        let scale = largest.gt(0.0).select(range.quotient(largest).max(f32::MIN_POSITIVE), 1.0);
        Self { scale, reciprocal: scale.recip() }
    }

    /// A Newton step rounds it as a division does, which matters since ties in FP8 are common. It also turns an
    /// infinity into NaN.
    pub fn quotient(self, value: F32) -> F32 {
        let rough = value * self.reciprocal;
        rough.mul_add(-self.scale, value).mul_add(self.reciprocal, rough)
    }
}
