//! RoPE of one row, in loops that the compiler vectorises.

use undivided_core::norm::{Pairing, Rotation};

/// `cos` and `sin` are the entries for the first column and for the second.
#[inline(always)]
fn turned([first, second]: [f32; 2], cos: [f32; 2], sin: [f32; 2], transposed: bool) -> [f32; 2] {
    let sin = if transposed { [-sin[1], -sin[0]] } else { sin };
    [first * cos[0] - second * sin[0], second * cos[1] + first * sin[1]]
}

#[inline(always)]
pub fn rotate(rotation: &Rotation, row: &mut [f32], cos: &[f32], sin: &[f32]) {
    let (Pairing { head_dim, interleaved, per_column, transposed }, pairs) = (rotation.pairing, rotation.pairs());
    for head in row.chunks_exact_mut(head_dim) {
        let head = &mut head[..2 * pairs];
        if !interleaved {
            let ((firsts, seconds), other) = (head.split_at_mut(pairs), if per_column { pairs } else { 0 });
            let [cos, sin] = [cos, sin].map(|table| table[..pairs].iter().zip(&table[other..]));
            for (((first, second), cos), sin) in firsts.iter_mut().zip(seconds).zip(cos).zip(sin) {
                [*first, *second] = turned([*first, *second], [*cos.0, *cos.1], [*sin.0, *sin.1], transposed);
            }
        } else if per_column {
            for ((pair, &cos), &sin) in head.as_chunks_mut().0.iter_mut().zip(cos.as_chunks().0).zip(sin.as_chunks().0)
            {
                *pair = turned(*pair, cos, sin, transposed);
            }
        } else {
            for ((pair, &cos), &sin) in head.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
                *pair = turned(*pair, [cos; 2], [sin; 2], transposed);
            }
        }
    }
}
