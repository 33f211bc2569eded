//! NEON, on 64-bit Arm. Rust 1.89 has no intrinsics for its f16 conversions or its prefetch, so those are assembly.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

use undivided_core::{bf16, f16};

use super::{Simd, Vector, operators};

#[derive(Clone, Copy)]
pub struct Neon(());

impl Neon {
    pub fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("neon").then_some(Self(()))
    }
}

#[target_feature(enable = "neon")]
#[inline(never)]
fn with_neon<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Simd for Neon {
    type Vector = Floats;
    const TILE_WIDTH: usize = 4;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves NEON.
        unsafe { with_neon(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        // SAFETY: `self` proves NEON.
        Floats(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> Floats {
        let wide;
        // SAFETY: `self` proves NEON, and the slice is as long as the load.
        unsafe {
            let narrow = vld1_u16(from[..4].as_ptr().cast());
            asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) wide, in(vreg) narrow, options(pure, nomem, nostack));
        }
        Floats(wide)
    }

    #[inline(always)]
    fn widen_bf16(self, from: &[bf16]) -> Floats {
        // SAFETY: `self` proves NEON, and the slice is as long as the load.
        Floats(unsafe { vreinterpretq_f32_u32(vshll_n_u16::<16>(vld1_u16(from[..4].as_ptr().cast()))) })
    }

    #[inline(always)]
    fn narrow_f16(self, Floats(wide): Floats, to: &mut [f16]) {
        let narrow;
        // SAFETY: `self` proves NEON, and the slice is as long as the store.
        unsafe {
            asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) narrow, in(vreg) wide, options(pure, nomem, nostack));
            vst1_u16(to[..4].as_mut_ptr().cast(), narrow);
        }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(float32x4_t);

operators!(Floats: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

// SAFETY: the register is 4 f32.
unsafe impl Vector for Floats {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: `self` proves NEON.
        Self(unsafe { vfmaq_f32(addend.0, self.0, factor.0) })
    }

    /// NEON's own maxima treat both operands alike at NaN.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        other.if_below(self, self, other)
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves NEON.
        Self(unsafe { vbslq_f32(vcltq_f32(self.0, bound.0), then.0, otherwise.0) })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        // SAFETY: `self` proves NEON.
        Self(unsafe { vreinterpretq_f32_u32(vshlq_n_u32::<23>(vreinterpretq_u32_f32(self.0))) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves NEON.
        unsafe { [Self(vzip1q_f32(self.0, other.0)), Self(vzip2q_f32(self.0, other.0))] }
    }
}
