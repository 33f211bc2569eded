//! The kernels of a mixture of experts that are not GEMMs.

pub mod combine;
pub mod gate;
pub mod gemv;
pub mod sort;

use undivided_ptx::{F32, Float, Pointer, Pred};

use super::helpers::VECTOR_BYTES;

/// Columns of a thread, where rows consist of aligned runs of so many.
pub const RUN: usize = 8;

/// Adjacent elements, which are aligned unless there are fewer than a [`RUN`]. Where `exists` is false they are 0.
fn load_run(start: Pointer, element: Float, count: usize, exists: Pred) -> Vec<F32> {
    let bytes = element.bytes();
    if count < RUN {
        return (0..count).map(|at| element.decode(start.index(at, bytes).load_bits_if(exists, bytes))).collect();
    }
    let vectors = (0..count * bytes / VECTOR_BYTES).map(|at| start.index(at, VECTOR_BYTES));
    let words = vectors.flat_map(|place| place.load_words_if(exists, VECTOR_BYTES, 0));
    words.flat_map(|word| element.unpack(word)).collect()
}

fn store_run(start: Pointer, element: Float, values: &[F32]) {
    let bytes = element.bytes();
    if values.len() < RUN {
        return values.iter().enumerate().for_each(|(at, &value)| start.index(at, bytes).store_float(element, value));
    }
    for (at, vector) in values.chunks(VECTOR_BYTES / bytes).enumerate() {
        start.index(at, VECTOR_BYTES).store_floats(element, vector);
    }
}
