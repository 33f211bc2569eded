//! The MMAs' operands over an FP8 cache.
//!
//! One instruction widens two FP8 values to f16, and it takes four to reach bf16. So the MMAs run in f16 for either
//! type. A power of 2 brings each row of bf16 queries into f16's range, and is divided out again in f32.

use undivided_ptx::ampere::reorder_for_fp8;
use undivided_ptx::{Accumulator, F32, Float, Fragments, Half, SharedTile, schedule_barrier};

use crate::kernels::parts::softmax::{self, LARGEST_EXPONENT};

/// Of the largest power of 2 that f16 holds.
const F16_EXPONENT: i32 = 15;

/// Of Q. ptxas would load all of a wide head, beside its accumulator.
const COLUMNS_AT_ONCE: usize = 64;

/// What the decode kernel multiplies P by. It then has at least bf16's precision down to 2⁻²² of its row's maximum.
pub const PROB_GAIN: f32 = (1 << (F16_EXPONENT - LARGEST_EXPONENT as i32)) as f32;

/// For each of a thread's two rows of `q`, the power of 2 that takes its largest element below 2¹⁵. That is exact for
/// all elements within 2³¹ of the largest.
pub fn query_gains(q: SharedTile) -> [F32; 2] {
    let largest = [0.0; 2].map(F32::variable);
    each_part(q, |_, values| {
        for (half, largest) in largest.iter().enumerate() {
            largest.set(largest.max(softmax::fold(values.row(half).map(F32::abs), F32::max)));
        }
    });
    largest.map(|largest| {
        let exponent = (Accumulator::quad_reduce(largest, F32::max).to_bits() >> 23).max(F16_EXPONENT);
        F32::from_bits((-exponent + (2 * 127 + F16_EXPONENT - 1)) << 23)
    })
}

/// Rewrites a warp's 16 rows of `q` as `mma.sync` reads them beside FP8 keys. With `gains`, they go from bf16 to f16.
pub fn reorder_queries(q: SharedTile, gains: Option<[F32; 2]>) {
    reorder_for_fp8(q, |half, pair| match gains {
        Some(gains) => Half::F16.pack(Half::Bf16.unpack(pair).map(|value| value * gains[half])),
        None => pair,
    });
}

/// Rewrites a warp's 16 rows of `q` from bf16 to f16, in their order. Hopper only.
pub fn convert_queries(q: SharedTile, gains: [F32; 2]) {
    let mut target = q;
    target.shape.element = Float::Half(Half::F16);
    each_part(q, |first, values| {
        let converted = Fragments::rounded(target.shape.element, values, |cell, value| value * gains[cell.half]);
        target.store_columns(first, &converted);
    });
}

/// Calls `visit` with a warp's 16 rows of `q`, some columns at a time, and with the first of those.
fn each_part(q: SharedTile, visit: impl Fn(usize, &Accumulator)) {
    for first in (0..q.shape.columns).step_by(COLUMNS_AT_ONCE) {
        let columns = COLUMNS_AT_ONCE.min(q.shape.columns - first);
        schedule_barrier(|| {
            let (fragments, part) = (Fragments::new(q.shape.element, columns), Accumulator::new(columns));
            q.load_columns_into(first, &fragments);
            let values = fragments.values();
            part.update(|cell, _| values[cell.index()]);
            visit(first, &part);
        });
    }
}
