//! AVX-512, with and without its bf16 dot products and AMX.

use std::arch::x86_64::*;
use std::mem::{transmute, transmute_copy};

use undivided_core::{bf16, f16};

use super::amx::Amx;
use super::convert::Stored;
use super::{MAX_LANES, Simd, Vector, operators};

#[derive(Clone, Copy)]
pub struct Avx512<const BF16: bool>(Option<Amx>);

impl<const BF16: bool> Avx512<BF16> {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!BF16 || is_x86_feature_detected!("avx512bf16"));
        present.then_some(Self(None))
    }
}

impl Avx512<true> {
    pub fn with_amx() -> Option<Self> {
        Self::detect().and_then(|_| Amx::detect()).map(|amx| Self(Some(amx)))
    }
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
fn with_avx512<R>(work: impl FnOnce() -> R) -> R {
    work()
}

#[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn with_bf16<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Word `2i` is word `i`, and word `2i + 1` is word `16 + i`.
const INTERLEAVED_WORDS: [u16; 32] = {
    let (mut words, mut word) = ([0; 32], 0);
    while word < 32 {
        words[word] = (word / 2 + word % 2 * 16) as u16;
        word += 1;
    }
    words
};

/// A bit for each byte of at most a vector's worth of elements.
#[inline(always)]
fn byte_mask<T>(elements: &[T]) -> u64 {
    assert!(size_of::<T>() <= size_of::<f32>() && elements.len() <= MAX_LANES);
    !u64::MAX.unbounded_shl(size_of_val(elements) as u32)
}

impl<const BF16: bool> Simd for Avx512<BF16> {
    type Vector = Floats;
    const TILE_WIDTH: usize = 4;
    const PAIRS: bool = BF16;

    #[inline(always)]
    fn enable<R>(self, work: impl FnOnce() -> R) -> R {
        // SAFETY: `self` proves that the CPU has these features.
        unsafe { if BF16 { with_bf16(work) } else { with_avx512(work) } }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        // SAFETY: `self` proves AVX-512.
        Floats(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn widen_f16(self, from: &[f16]) -> Floats {
        // SAFETY: `self` proves AVX-512, and the slice is as long as the load.
        Floats(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(from[..16].as_ptr().cast())) })
    }

    #[inline(always)]
    fn widen_bf16(self, from: &[bf16]) -> Floats {
        // SAFETY: `self` proves AVX-512, and the slice is as long as the load.
        Floats(unsafe {
            _mm512_castsi512_ps(_mm512_slli_epi32::<16>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(
                from[..16].as_ptr().cast(),
            ))))
        })
    }

    #[inline(always)]
    fn narrow_f16(self, vector: Floats, to: &mut [f16]) {
        // SAFETY: `self` proves AVX-512, and the slice is as long as the store.
        unsafe {
            _mm256_storeu_si256(to[..16].as_mut_ptr().cast(), _mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector.0))
        }
    }

    #[inline(always)]
    fn padded<T: Stored>(self, from: &[T]) -> [T; MAX_LANES] {
        // SAFETY: `self` proves AVX-512 BW, only the slice's bytes are read, and any bits are valid elements.
        unsafe { transmute_copy(&_mm512_maskz_loadu_epi8(byte_mask(from), from.as_ptr().cast())) }
    }

    #[inline(always)]
    fn copy_start<T: Stored>(self, from: &[T; MAX_LANES], to: &mut [T]) {
        let mut bytes = [self.splat(0.0).0];
        // SAFETY: `self` proves AVX-512 BW, `byte_mask` sees that the elements fit, and only the slice is written.
        unsafe {
            let mask = byte_mask(to);
            bytes.as_mut_ptr().cast::<[T; MAX_LANES]>().write(*from);
            _mm512_mask_storeu_epi8(to.as_mut_ptr().cast(), mask, _mm512_castps_si512(bytes[0]));
        }
    }

    #[inline(always)]
    fn prefetch(self, address: usize) {
        // SAFETY: a prefetch never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(address)) }
    }

    #[inline(always)]
    fn amx(self) -> Option<Amx> {
        if BF16 { self.0 } else { None }
    }

    #[inline(always)]
    fn accumulate(self, sum: Floats, left: Floats, right: Floats) -> Floats {
        if !BF16 {
            return left.mul_add(right, sum);
        }
        // SAFETY: `self` proves the bf16 instructions, and any bits are valid pairs.
        unsafe {
            let (left, right) = (transmute::<__m512, __m512bh>(left.0), transmute::<__m512, __m512bh>(right.0));
            Floats(_mm512_dpbf16_ps(sum.0, left, right))
        }
    }

    #[inline(always)]
    fn pair_across(self, first: Floats, second: Floats) -> Floats {
        // SAFETY: `self` proves AVX-512 BW, and the indices are 64 bytes.
        unsafe {
            let words = _mm512_castps_si512(self.pair_along(first, second).0);
            let order = transmute::<[u16; 32], __m512i>(INTERLEAVED_WORDS);
            Floats(_mm512_castsi512_ps(_mm512_permutexvar_epi16(order, words)))
        }
    }

    #[inline(always)]
    fn pair_along(self, first: Floats, second: Floats) -> Floats {
        assert!(BF16);
        // SAFETY: `self` proves the bf16 instructions, and any bits are valid floats.
        Floats(unsafe { transmute::<__m512bh, __m512>(_mm512_cvtne2ps_pbh(second.0, first.0)) })
    }
}

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Floats(__m512);

operators!(Floats: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

// SAFETY: the register is 16 f32.
unsafe impl Vector for Floats {
    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        // SAFETY: `self` proves AVX-512.
        Self(unsafe { _mm512_fmadd_ps(self.0, factor.0, addend.0) })
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        // SAFETY: `self` proves AVX-512.
        Self(unsafe { _mm512_max_ps(self.0, other.0) })
    }

    #[inline(always)]
    fn if_below(self, bound: Self, then: Self, otherwise: Self) -> Self {
        // SAFETY: `self` proves AVX-512.
        Self(unsafe { _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, bound.0), otherwise.0, then.0) })
    }

    #[inline(always)]
    fn shift_into_exponent(self) -> Self {
        // SAFETY: `self` proves AVX-512.
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn interleave(self, other: Self) -> [Self; 2] {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
            let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
            [Self(_mm512_permutex2var_ps(self.0, low, other.0)), Self(_mm512_permutex2var_ps(self.0, high, other.0))]
        }
    }
}
