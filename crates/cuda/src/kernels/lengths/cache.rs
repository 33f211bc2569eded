//! Checks one sequence of a cache: its length, row and start, its RoPE positions, and the pages that it uses.

use undivided_core::attention::QueryPositions;
use undivided_ptx::launch::Address;
use undivided_ptx::{I32, for_range, parameters, warp};

use super::fault::{FirstFault, Kind};
use crate::kernels::parts::geometry::{Batching, Bounds, GeometryParameters, Side};
use crate::kernels::parts::kv_cache::{CachedSequence, KvCacheArguments};

/// Page table entries that a thread loads at once, and that a warp does.
const UNROLL: usize = 8;
const ENTRIES_AT_ONCE: usize = UNROLL * warp::LANES;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub page_size: Option<usize>,
    pub rotation: Option<QueryPositions>,
}

parameters! {
    #[derive(Default)]
    pub struct CacheArguments => CacheParameters {
        slots: KvCacheArguments,
        last_position: i32,
        /// Whether the caller passed the starts and lengths as `key_range`, which the error then names.
        is_key_range: i32,
        record: Address,
    }
}

impl Config {
    /// This warp takes share `share` of `shares` of the pages. A negative length or row is padding, not a fault.
    pub fn check(
        &self,
        (parameters, geometry): (&CacheParameters, &GeometryParameters),
        batching: Batching,
        index: I32,
        share: I32,
        shares: I32,
    ) -> FirstFault {
        let (slots, fault) = (&parameters.slots, FirstFault::none());
        let (given, located) = (slots.given(geometry, batching, index), slots.locate(geometry, batching, index));
        let is_used = given.length.ge(0) & given.row.ge(0);
        let check = |kind: I32, value: I32, limit: I32| {
            fault.flag_if(is_used & (value.lt(0) | value.gt(limit)), kind, index, value, limit);
        };
        let either = |of_range: Kind, of_cache: Kind| parameters.is_key_range.ne(0).select(of_range, of_cache);
        let end = located.appended.start + located.appended.length;
        check(Kind::Row.into(), given.row, slots.row_count - 1);
        check(either(Kind::RangeEnd, Kind::Length), given.length, geometry.keys - given.new_keys);
        check(either(Kind::RangeStart, Kind::Start), given.start, end);
        if let Some(positions) = self.rotation {
            let queries = located.sequence.queries.length;
            let of_query = queries.gt(0).select(located.position(queries - 1, positions), 0);
            let of_key = located.appended.length.gt(0).select(end - 1, 0);
            check(Kind::Position.into(), of_query.max(of_key), parameters.last_position);
        }
        if let Some(size) = self.page_size {
            let [first, end] = used_slots(geometry, &located);
            let (start, end) = (first.min(end) / size, end.div_ceil(size));
            let start = start + share * ENTRIES_AT_ONCE + warp::lane();
            for_range(start, end, shares * ENTRIES_AT_ONCE, |entry| {
                let page = |turn| slots.page_of(Some(1), given.row, (entry + turn * warp::LANES).min(end - 1));
                for page in (0..UNROLL).map(page).collect::<Vec<_>>() {
                    check(Kind::Page.into(), page, slots.page_count - 1);
                }
            });
        }
        fault
    }
}

/// The range of slots that are attended to or appended. If there are none, its end is 0.
fn used_slots(geometry: &GeometryParameters, CachedSequence { sequence, appended, .. }: &CachedSequence) -> [I32; 2] {
    let band = geometry.band(Bounds::Both, Side::Queries, sequence);
    let seen = [band.start(0.into()).unwrap_or(0.into()).max(0), band.end(sequence.queries.length - 1)];
    let (sees, appends) = (sequence.queries.length.gt(0) & seen[0].lt(seen[1]), appended.length.gt(0));
    [
        sees.select(sequence.keys.start + seen[0], i32::MAX).min(appends.select(appended.start, i32::MAX)),
        sees.select(sequence.keys.start + seen[1], 0).max(appends.select(appended.start + appended.length, 0)),
    ]
}
