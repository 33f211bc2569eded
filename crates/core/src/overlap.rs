//! Whether views share memory. The answers are exact for slices and permutations of dense tensors; for strides that
//! interleave in other ways they err towards yes.

use crate::{MAX_RANK, View};

impl View {
    /// The bytes between neighbours and the number of steps, on each axis that has any.
    fn steps(&self) -> impl Iterator<Item = (i64, i64)> {
        let bytes = self.dtype.bytes() as i64;
        let axes = self.shape().iter().zip(self.strides()).filter(|(extent, _)| **extent > 1);
        axes.map(move |(&extent, &stride)| (stride as i64 * bytes, extent as i64 - 1))
    }

    /// The first byte and the number of bytes that the axes reach whose step `counts`.
    fn span(&self, counts: impl Fn(i64) -> bool) -> (i128, i128) {
        let reaches = self.steps().filter(|&(step, _)| counts(step)).map(|(step, steps)| i128::from(step * steps));
        let element = (i128::from(self.address), self.dtype.bytes() as i128);
        reaches.fold(element, |(first, bytes), reach| (first + reach.min(0), bytes + reach.abs()))
    }

    /// Whether two indices may name one element.
    pub fn may_overlap_itself(&self) -> bool {
        let mut axes = [(i64::MAX, 0); MAX_RANK];
        axes.iter_mut().zip(self.steps()).for_each(|(axis, (step, steps))| *axis = (step.abs(), steps));
        axes.sort_unstable();
        let nested = axes.iter().try_fold(0, |reach, &(step, steps)| (step > reach).then(|| reach + step * steps));
        self.elements() > 0 && nested.is_none()
    }

    /// Whether a byte may lie in both views, which are on one device.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let [(first, bytes), (other_first, other_bytes)] = [self, other].map(|view| view.span(|_| true));
        let apart = first + bytes <= other_first || other_first + other_bytes <= first;
        // Columns of one matrix lie between each other, but apart within each of its rows.
        let apart_within = |period: i64| {
            let [(first, bytes), (other_first, other_bytes)] =
                [self, other].map(|view| view.span(|step| step % period != 0));
            let distance = (other_first - first).rem_euclid(period.into());
            bytes <= distance && distance + other_bytes <= period.into()
        };
        let mut periods = self.steps().chain(other.steps()).map(|(step, _)| step.abs()).filter(|&step| step > 0);
        !(apart || self.elements() == 0 || other.elements() == 0 || periods.any(apart_within))
    }
}
