//! The axes that a pass's three views share, so that they can be reordered and merged together.

use std::cmp::Reverse;

use crate::{Result, View};

#[derive(Clone, Copy)]
struct Axis {
    extent: usize,
    /// One for each view; 0 where it is broadcast.
    strides: [isize; 3],
    /// A bit for each of the caller's axes that this one is made of.
    members: u32,
}

const UNIT: Axis = Axis { extent: 1, strides: [0; 3], members: 0 };

/// None of them has just one element.
#[derive(Clone, Default)]
pub struct Axes(Vec<Axis>);

impl Axes {
    /// Each view broadcasts to `shape`.
    pub fn of(shape: &[usize], views: [&View; 3]) -> Self {
        let stride = |view: &View, axis: usize| {
            let own = (axis + view.shape().len()).checked_sub(shape.len());
            own.filter(|&own| view.shape()[own] != 1).map_or(0, |own| view.strides()[own])
        };
        let axis =
            |at: usize| Axis { extent: shape[at], strides: views.map(|view| stride(view, at)), members: 1 << at };
        Self((0..shape.len()).filter(|&at| shape[at] != 1).map(axis).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the caller's axis is among these.
    pub fn holds(&self, axis: usize) -> bool {
        self.0.iter().any(|own| own.members >> axis & 1 == 1)
    }

    /// The others, and those that are `chosen` by the caller's number. None is merged yet.
    pub fn parted(self, chosen: impl Fn(usize) -> bool) -> [Self; 2] {
        let (yes, no) = self.0.into_iter().partition(|axis| chosen(axis.members.ilog2() as usize));
        [Self(no), Self(yes)]
    }

    /// By falling stride in the view `leader`, with neighbours merged where one just continues the other in all views.
    pub fn merged(mut self, leader: usize) -> Self {
        self.0.sort_by_key(|axis| Reverse(axis.strides[leader].unsigned_abs()));
        self.0.dedup_by(|inner, outer| {
            let continues = inner.strides.map(|stride| stride.wrapping_mul(inner.extent as isize)) == outer.strides;
            if continues {
                *outer = Axis { extent: outer.extent * inner.extent, members: outer.members | inner.members, ..*inner };
            }
            continues
        });
        self
    }

    /// The others, and the last.
    pub fn split_last(mut self) -> (Self, Self) {
        let last = Self(self.0.pop().into_iter().collect());
        (self, last)
    }

    /// The others, and the longest.
    pub fn split_longest(mut self) -> (Self, Self) {
        self.0.sort_by_key(|axis| axis.extent);
        self.split_last()
    }

    /// View `which`, whose memory is that of `source`: at most three axes of these, and then at most one of `along`.
    pub fn view(&self, along: &Self, which: usize, source: &View) -> Result<View> {
        let mut axes = [UNIT, UNIT, UNIT, along.0.first().copied().unwrap_or(UNIT)];
        axes[3 - self.0.len()..3].copy_from_slice(&self.0);
        let (shape, strides) = (axes.map(|axis| axis.extent), axes.map(|axis| axis.strides[which]));
        View::new("a tensor", source.address, source.dtype, &shape, &strides)
    }
}
