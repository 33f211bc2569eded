//! AVX2 with FMA and F16C.

use std::arch::x86_64::*;

use undivided_core::{bf16, f16};

use super::{Simd, Vector, operators};

#[derive(Clone, Copy)]
pub struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(work: impl FnOnce() -> R) -> R {
    work()
}

impl Simd for Avx2 {
    type Vector = Floats;
    const TILE_WIDTH: usize = 2;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { with_avx2(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        // SAFETY: `self` proves AVX2.
        Floats(unsafe { _mm256_set1_ps(value) })
    }

    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> Floats {
        // SAFETY: `self` proves F16C, and the slice is as long as the load.
        Floats(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(from[..8].as_ptr().cast())) })
    }

    #[inline(always)]
    fn widen_bf16(self, from: &[bf16]) -> Floats {
        // SAFETY: `self` proves AVX2, and the slice is as long as the load.
        Floats(unsafe {
            _mm256_castsi256_ps(_mm256_slli_epi32::<16>(_mm256_cvtepu16_epi32(_mm_loadu_si128(
                from[..8].as_ptr().cast(),
            ))))
        })
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Floats, to: &mut [f16]) {
        // SAFETY: `self` proves F16C, and the slice is as long as the store.
        unsafe { _mm_storeu_si128(to[..8].as_mut_ptr().cast(), _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector.0)) }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(__m256);

operators!(Floats: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

// SAFETY: the register is 8 f32.
unsafe impl Vector for Floats {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: `self` proves FMA.
        Self(unsafe { _mm256_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: `self` proves AVX2.
        Self(unsafe { _mm256_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves AVX2.
        Self(unsafe { _mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, bound.0)) })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        // SAFETY: `self` proves AVX2.
        Self(unsafe { _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves AVX2.
        unsafe {
            let (low, high) = (_mm256_unpacklo_ps(self.0, other.0), _mm256_unpackhi_ps(self.0, other.0));
            [Self(_mm256_permute2f128_ps::<0x20>(low, high)), Self(_mm256_permute2f128_ps::<0x31>(low, high))]
        }
    }
}
