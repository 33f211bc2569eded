//! Whether tensors share memory. The answers are exact for slices and permutations of dense tensors; for strides that
//! interleave in other ways they err towards yes.

use crate::{Result, View, ensure};

/// The bytes that a tensor covers. Unlike a [`View`], it has any number of axes.
#[derive(Clone, Copy, Debug)]
pub struct Footprint<'a> {
    pub address: u64,
    pub element_bytes: usize,
    pub shape: &'a [usize],
    /// In elements.
    pub strides: &'a [isize],
}

impl Footprint<'_> {
    /// The bytes between neighbours and the number of steps, on each axis that has any.
    fn steps(&self) -> impl Iterator<Item = (i128, i128)> {
        let axes = self.shape.iter().zip(self.strides).filter(|(extent, _)| **extent > 1);
        axes.map(|(&extent, &stride)| (stride as i128 * self.element_bytes as i128, extent as i128 - 1))
    }

    /// The first byte and the number of bytes that the axes reach whose step `counts`.
    fn span(&self, counts: impl Fn(i128) -> bool) -> (i128, i128) {
        let reaches = self.steps().filter(|&(step, _)| counts(step)).map(|(step, steps)| step * steps);
        let element = (i128::from(self.address), self.element_bytes as i128);
        reaches.fold(element, |(first, bytes), reach| (first + reach.min(0), bytes + reach.abs()))
    }

    fn is_empty(&self) -> bool {
        self.shape.contains(&0)
    }

    /// Whether all of it is among the `bytes` from `start` on.
    pub fn lies_within(&self, start: u64, bytes: u64) -> bool {
        let (first, own_bytes) = self.span(|_| true);
        self.is_empty() || (first >= start.into() && first + own_bytes <= i128::from(start) + i128::from(bytes))
    }

    /// Whether two indices may name one element.
    pub fn may_overlap_itself(&self) -> bool {
        // Each step must pass all that the other axes with no longer a step reach together.
        let is_nested = |(step, steps): (i128, i128)| {
            let (_, bytes) = self.span(|other| other.abs() <= step.abs());
            step.abs() >= bytes - step.abs() * steps
        };
        !(self.is_empty() || self.steps().all(is_nested))
    }

    /// Whether a byte may lie in both, which are on one device.
    pub fn may_overlap(&self, other: &Self) -> bool {
        let [(first, bytes), (other_first, other_bytes)] = [self, other].map(|one| one.span(|_| true));
        let apart = first + bytes <= other_first || other_first + other_bytes <= first;
        // Columns of one matrix lie between each other, but apart within each of its rows.
        let apart_within = |period: i128| {
            let [(first, bytes), (other_first, other_bytes)] =
                [self, other].map(|one| one.span(|step| step % period != 0));
            let distance = (other_first - first).rem_euclid(period);
            bytes <= distance && distance + other_bytes <= period
        };
        let mut periods = self.steps().chain(other.steps()).map(|(step, _)| step.abs()).filter(|&step| step > 0);
        !(apart || self.is_empty() || other.is_empty() || periods.any(apart_within))
    }

    /// Checks that this, the argument `out`, may be written while the named `inputs` are read.
    pub fn ensure_writable_beside<'a>(&self, inputs: impl IntoIterator<Item = (&'a str, Footprint<'a>)>) -> Result<()> {
        let Self { shape, strides, .. } = self;
        ensure!(
            !self.may_overlap_itself(),
            Value,
            "expected out to have no internal overlap, got shape {shape:?} and strides {strides:?}"
        );
        for (name, input) in inputs {
            let overlaps = self.may_overlap(&input);
            ensure!(!overlaps, Value, "expected out to lie apart from the inputs, got one that overlaps {name}");
        }
        Ok(())
    }
}

impl View {
    pub fn footprint(&self) -> Footprint<'_> {
        let element_bytes = self.dtype.bytes();
        Footprint { address: self.address, element_bytes, shape: self.shape(), strides: self.strides() }
    }

    pub fn may_overlap_itself(&self) -> bool {
        self.footprint().may_overlap_itself()
    }

    pub fn may_overlap(&self, other: &Self) -> bool {
        self.footprint().may_overlap(&other.footprint())
    }
}
