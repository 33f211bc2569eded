//! The decode kernel's operands over an FP8 cache.
//!
//! One instruction widens two FP8 values to f16, and it takes four to reach bf16. So the MMAs run in f16 for either
//! type. Powers of 2 bring bf16's queries and probabilities into f16's range, and leave again in f32.

use undivided_ptx::ampere::reorder_for_fp8;
use undivided_ptx::{Accumulator, F32, Float, Fragments, Half, SharedTile};

use crate::kernels::parts::softmax::{self, LARGEST_EXPONENT};

/// Of the largest power of 2 that f16 holds.
const F16_EXPONENT: i32 = 15;

/// What P is multiplied by. It then has at least bf16's precision down to 2⁻²² of its row's maximum.
pub const PROB_GAIN: f32 = (1 << (F16_EXPONENT - LARGEST_EXPONENT as i32)) as f32;

/// For each of a thread's two rows of `q`, the power of 2 that takes its largest element below 2¹⁵. That is exact for
/// all elements within 2³¹ of the largest.
pub fn query_gains(q: SharedTile) -> [F32; 2] {
    let mut largest = [F32::from(0.0); 2];
    for first in (0..q.shape.columns).step_by(16) {
        let fragments = Fragments::new(q.shape.element, 16);
        q.load_columns_into(first, &fragments);
        let values = fragments.values();
        for (half, largest) in largest.iter_mut().enumerate() {
            let own = [0, 1, 4, 5].map(|at| values[2 * half + at].abs());
            *largest = largest.max(softmax::fold(own.into_iter(), F32::max));
        }
    }
    largest.map(|largest| {
        let exponent = (Accumulator::quad_reduce(largest, F32::max).to_bits() >> 23).max(F16_EXPONENT);
        F32::from_bits((-exponent + (2 * 127 + F16_EXPONENT - 1)) << 23)
    })
}

/// Rewrites a warp's 16 rows of `q` as the MMAs read them. With `gains`, they go from bf16 to f16.
pub fn rewrite_queries(q: SharedTile, gains: Option<[F32; 2]>) {
    debug_assert!(gains.is_none() || q.shape.element == Float::Half(Half::Bf16));
    reorder_for_fp8(q, |half, pair| match gains {
        Some(gains) => Half::F16.pack(Half::Bf16.unpack(pair).map(|value| value * gains[half])),
        None => pair,
    });
}
