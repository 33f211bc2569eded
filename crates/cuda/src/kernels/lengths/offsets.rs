//! Follows a grouped GEMM on a user's offsets. It clears the rows beyond the last one. If an offset is bad, it records
//! the fault and fills the whole result with NaN, since no row's group is certain.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::{I32, Target, for_range, grid, parameters, warp, when};

use super::fault::{FirstFault, Kind};
use crate::kernels::helpers::{self, THREADS, TensorArguments};
use crate::kernels::matmul::groups::OffsetArguments;

parameters! {
    pub struct Arguments => Parameters {
        offsets: OffsetArguments,
        /// (matrices, rows, stores), where the last axis counts stores.
        out: TensorArguments,
        extents: [i32; 3],
        /// Whether the rows are grouped.
        has_tail: i32,
        record: Address,
    }
}

/// A store has `bytes`: 2, 4 or 16. A warp takes a row at a time.
pub fn build(bytes: usize, target: Target) -> Kernel {
    helpers::build::<Arguments>("check_offsets", target, |parameters, _| {
        let (Parameters { offsets, out, extents: [matrices, rows, stores], .. }, fault) =
            (*parameters, FirstFault::none());
        for_range(warp::lane(), offsets.groups, warp::LANES, |group| {
            let [start, end] = [group, group + 1].map(|group| offsets.start_of(group));
            let follows_valid = start.below(offsets.extent + 1);
            fault.flag_if(follows_valid & !offsets.is_valid(start, end), Kind::GroupOffset, group, end, offsets.extent);
        });
        let (is_bad, warps) = (fault.in_warp(), THREADS / warp::LANES);
        let own = grid::block() * warps + warp::index();
        when(own.eq(0), || fault.report(parameters.record));
        let tail = parameters.has_tail.ne(0).select(offsets.start_of(offsets.groups), rows);
        // All ones is NaN in every float type.
        let (first, bits): (I32, I32) = (is_bad.select(0, tail), is_bad.select(-1, 0));
        for_range(first + own, rows, grid::blocks() * warps, |row| {
            for_range(0, matrices, 1, |matrix| {
                for_range(warp::lane(), stores, warp::LANES, |store| {
                    let place = out.at(&[matrix, row, store]);
                    if bytes == 16 { place.store_vector(&[bits; 4]) } else { place.store_bits(bits, bytes) }
                });
            });
        });
    })
}
