//! The work tiles of a grouped GEMM, from offsets that the host never reads. Nothing is padded.
//!
//! - Groups of rows: each group starts a new row of tiles, and is rasterized as a matrix of its own. A warp finds a
//!   tile's group by a prefix sum of the groups' tile counts. A tile also loads rows of later groups, and stores none.
//! - Groups along K: each has an output matrix, and its own k-blocks. Terms beyond its end load as zero.
//!
//! Bad offsets touch no stray memory here. [`check_offsets`](crate::kernels::lengths::offsets) reports them.

use undivided_core::matmul::GroupedAxis;
use undivided_ptx::launch::Address;
use undivided_ptx::{I32, Pred, for_range, parameters, repeat, warp, when};

use super::Coord;
use super::mma::MatrixArguments;
use super::raster::{RasterParameters, WorkTile};
use crate::kernels::hopper::tma::RAGGED_TOKENS;

/// Groups of each lane in one prefix sum. Each further sum would wait for loads of its own.
const LANE_GROUPS: usize = 4;
const WINDOW: usize = LANE_GROUPS * warp::LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Grouping {
    pub axis: GroupedAxis,
    /// The operand whose rows in memory go through an index.
    pub gathered: Option<usize>,
}

impl Grouping {
    /// A part of a kernel's name.
    pub fn suffix(grouping: Option<Self>) -> String {
        let Some(Self { axis, gathered }) = grouping else { return String::new() };
        let axis = if axis == GroupedAxis::Rows { "m" } else { "k" };
        format!("_grouped_{axis}{}", gathered.map_or("", |operand| ["_gather_a", "_gather_b"][operand]))
    }
}

parameters! {
    pub struct OffsetArguments => OffsetParameters {
        /// Of int32: where each group ends.
        address: Address,
        /// In bytes.
        stride: i64,
        groups: i32,
        /// Of the grouped axis.
        extent: i32,
    }
}

parameters! {
    pub struct GroupArguments => GroupParameters {
        offsets: OffsetArguments,
        /// For a gathered operand: dense int32, and what they index.
        indices: Address,
        source: MatrixArguments,
    }
}

/// A part of the grouped axis.
#[derive(Clone, Copy)]
pub struct Group {
    pub axis: GroupedAxis,
    pub start: I32,
    pub end: I32,
}

impl OffsetParameters {
    /// Where the group starts. Those after the last are empty.
    pub fn start_of(&self, group: I32) -> I32 {
        let before = group.min(self.groups) - 1;
        self.address.strided(&[before], &[self.stride]).load_bits_if(before.ge(0), 4)
    }

    /// Whether a group may end at `end`, if it starts at a valid `start`.
    pub fn is_valid(&self, start: I32, end: I32) -> Pred {
        start.le(end) & end.le(self.extent)
    }

    /// The bounds of this lane's groups in the window from `first`.
    fn own_bounds(&self, first: I32) -> [I32; LANE_GROUPS + 1] {
        let own = first + warp::lane() * LANE_GROUPS;
        std::array::from_fn(|further| self.start_of(own + further))
    }
}

impl GroupParameters {
    /// The source's row for a place along the grouped axis, or −1 from the group's `end` on.
    pub fn index(&self, place: I32, end: I32) -> I32 {
        self.indices.index(place, 4).load_words_if(place.lt(end), 4, -1)[0]
    }
}

/// The coordinates of a box for a [ragged](crate::kernels::hopper::tma) map if the rows have an `end`, or for a plain one.
pub fn box_at([column, row]: [I32; 2], batch: [I32; 2], end: Option<I32>) -> Vec<I32> {
    match end {
        Some(end) => vec![column, row - end + RAGGED_TOKENS, batch[1], end, RAGGED_TOKENS.into()],
        None => vec![column, row, batch[1], batch[0]],
    }
}

/// One warp's view of the work tiles. All its lanes must take part.
pub struct GroupedTiles<'a> {
    axis: GroupedAxis,
    offsets: &'a OffsetParameters,
    raster: &'a RasterParameters,
    /// The M, N and K of a tile.
    tile: [usize; 3],
    pub count: I32,
    /// The first group of the last prefix sum, and the rows of tiles before it.
    window: I32,
    before: I32,
}

impl<'a> GroupedTiles<'a> {
    pub fn new(
        axis: GroupedAxis,
        offsets: &'a OffsetParameters,
        raster: &'a RasterParameters,
        tile: [usize; 3],
    ) -> Self {
        let [window, before] = [0, 0].map(I32::variable);
        let tiles = Self { axis, offsets, raster, tile, count: raster.work_tiles, window, before };
        if axis == GroupedAxis::Rows { Self { count: tiles.rows_of_tiles() * raster.tiles_n, ..tiles } } else { tiles }
    }

    fn tiles_m(&self, start: I32, end: I32) -> I32 {
        (end - start).div_ceil(self.tile[0])
    }

    /// Of all groups, or 0 if an offset is bad.
    fn rows_of_tiles(&self) -> I32 {
        let [sum, faults] = [0, 0].map(I32::variable);
        for_range(0, self.offsets.groups, WINDOW, |first| {
            for bounds in self.offsets.own_bounds(first).windows(2) {
                sum.set(sum + self.tiles_m(bounds[0], bounds[1]));
                faults.set(self.offsets.is_valid(bounds[0], bounds[1]).select(faults, 1));
            }
        });
        warp::uniform(warp::any(faults.ne(0)).select(0, warp::sum(sum)))
    }

    /// Each call's `index` is at least the last one's, and below the count.
    pub fn work_tile(&self, index: I32) -> WorkTile {
        let (axis, [rows, columns, block_k]) = (self.axis, self.tile);
        let one_matrix = RasterParameters { splits: 1.into(), ..*self.raster };
        if axis == GroupedAxis::Depth {
            let work = one_matrix.work_tile(index, [rows, columns]);
            let [start, end] =
                [0, 1].map(|further| warp::uniform(self.offsets.start_of(work.origin.batch[1] + further)));
            let start = start.clamp(0, self.offsets.extent);
            let end = end.clamp(start, self.offsets.extent);
            // An empty group multiplies one k-block of zeros.
            let end_k_block = (end - start).div_ceil(block_k).max(1);
            return WorkTile { first_k_block: 0.into(), end_k_block, group: Some(Group { axis, start, end }), ..work };
        }
        let [group, start, end, before] = self.find(index / self.raster.tiles_n);
        let raster = RasterParameters { tiles_m: self.tiles_m(start, end), inner_batch: 1.into(), ..one_matrix };
        let work = raster.work_tile(index - before * raster.tiles_n, [rows, columns]);
        let origin = Coord { batch: [0.into(), group], ..work.origin.offset(start, 0) };
        WorkTile { origin, group: Some(Group { axis, start, end }), ..work }
    }

    /// The group that has this row of tiles: its number, its start, its end, and the rows of tiles before it.
    fn find(&self, tile_m: I32) -> [I32; 4] {
        let found = [0; 4].map(I32::variable);
        repeat(|| {
            let (lane, bounds) = (warp::lane(), self.offsets.own_bounds(self.window));
            let counts: Vec<_> = bounds.windows(2).map(|bounds| self.tiles_m(bounds[0], bounds[1])).collect();
            let own = counts[1..].iter().fold(counts[0], |sum, &count| sum + count);
            let through_own = self.before + warp::inclusive_sum(own);
            // The last of the lane's groups that starts at or before the row, and the first lane that reaches beyond it.
            let mut before = through_own - own;
            let mut best = [self.window + lane * LANE_GROUPS, bounds[0], bounds[1], before];
            for further in 1..LANE_GROUPS {
                before = before + counts[further - 1];
                let next = [self.window + lane * LANE_GROUPS + further, bounds[further], bounds[further + 1], before];
                let has_begun = before.le(tile_m);
                best = [0, 1, 2, 3].map(|at| has_begun.select(next[at], best[at]));
            }
            let passed = warp::ballot(through_own.le(tile_m)).count_ones();
            found.iter().zip(best).for_each(|(found, best)| found.set(warp::shuffle(best, passed % warp::LANES)));
            let (is_later, total) = (passed.eq(warp::LANES), warp::shuffle(through_own, warp::LANES - 1));
            when(is_later, || {
                self.window.set(self.window + WINDOW);
                self.before.set(total);
            });
            is_later
        });
        found.map(warp::uniform)
    }
}
