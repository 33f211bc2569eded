//! Ranges of queries and keys.

use std::ops::Range;

use undivided_core::attention::{Sequence, Window};

use crate::tuning::KEY_BLOCK;

pub fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// `range` in chunks of `size`.
pub fn chunks(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// [`Sequence::keys_in_reach`], widened to whole blocks. Blocks lie alike for every task, and so do the sums over them.
pub fn blocks_in_reach(sequence: &Sequence, queries: &Range<usize>, window: Window) -> Range<usize> {
    match sequence.keys_in_reach(queries, window) {
        keys if keys.is_empty() => 0..0,
        keys => keys.start / KEY_BLOCK * KEY_BLOCK..keys.end.next_multiple_of(KEY_BLOCK).min(sequence.keys),
    }
}

/// Calls `visit` with each batch entry's runs of `tokens` that lie in none of `covered`, which is in rising order.
pub fn for_each_gap(
    [batches, tokens]: [usize; 2],
    covered: &mut dyn Iterator<Item = (usize, Range<usize>)>,
    visit: &mut dyn FnMut(usize, Range<usize>),
) {
    let mut covered = covered.peekable();
    for batch in 0..batches {
        let mut start = 0;
        while start < tokens {
            let next = covered.next_if(|(of, _)| *of <= batch);
            let run = match next {
                Some((of, run)) if of < batch || run.is_empty() => continue,
                Some((_, run)) => run,
                None => tokens..tokens,
            };
            if start < run.start {
                visit(batch, start..run.start);
            }
            start = run.end;
        }
    }
}
