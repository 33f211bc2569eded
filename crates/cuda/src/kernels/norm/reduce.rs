//! Adds the backward pass's partial sums to the gradients of the weight and the bias, in a fixed order.

use undivided_ptx::launch::{Address, Kernel};
use undivided_ptx::warp::{self, LANES};
use undivided_ptx::{F32, Float, Target, for_range, grid, parameters, when};

use super::row::{indices, load};
use super::sums::total;
use crate::kernels::helpers::{TensorArguments, griddep_sync};

/// A block takes a column in each lane.
pub const COLUMNS: usize = LANES;
/// Its warps share the rows of partial sums.
const WARPS: usize = 32;
/// Loads that a thread has in flight: with two blocks from each SM of an H100, all that it makes.
const LOADS: usize = 9;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Of the one or two gradients.
    pub gradients: [Option<Float>; 2],
}

parameters! {
    pub struct Arguments => Parameters {
        gradients: [TensorArguments; 2],
        /// (group, row of partials, gradient, column).
        partials: Address,
        /// Rows of partials in a group.
        terms: i32,
        /// Of the gradients' second and third axis.
        extents: [i32; 2],
        columns: i32,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        undivided_ptx::build::<Arguments>("norm_reduce", target, WARPS * LANES, |parameters, shared| {
            let (group, tile) = grid::block().div_rem(parameters.columns.div_ceil(COLUMNS));
            let (warp, lane) = grid::thread().div_rem(LANES);
            let floats: Vec<Float> = self.gradients.into_iter().flatten().collect();
            let (column, row_bytes) = (tile * COLUMNS + lane, parameters.columns.widen() * 4i64);
            let sums: Vec<_> = floats.iter().map(|_| F32::variable(0.0)).collect();
            griddep_sync(target);
            for_range(warp, parameters.terms, WARPS * LOADS, |first| {
                for (gradient, sum) in sums.iter().enumerate() {
                    let terms = (0..LOADS).map(|at| first + at * WARPS).map(|term| {
                        let row = (group * parameters.terms + term).widen() * floats.len() as i64 + gradient as i64;
                        let place = (parameters.partials + row * row_bytes).index(column, 4);
                        load(place, Float::F32, 1, term.lt(parameters.terms) & column.lt(parameters.columns), 0)[0]
                    });
                    sum.set(*sum + total(terms.collect()));
                }
            });

            // Transposed, so that a warp has one column. The extra entry avoids bank conflicts.
            let tables: Vec<_> = sums.iter().map(|_| shared.take("sums", 4 * WARPS * (LANES + 1), 4)).collect();
            tables.iter().zip(&sums).for_each(|(&table, &sum)| (table + (warp * (LANES + 1) + lane) * 4).store(sum));
            grid::sync_block();
            let ([first, second, third], column) = (indices(group, parameters.extents, 3), tile * COLUMNS + warp);
            for ((table, float), gradient) in tables.into_iter().zip(floats).zip(&parameters.gradients) {
                let sum = warp::sum((table + (lane * (LANES + 1) + warp) * 4).load::<F32>());
                when(lane.eq(0) & column.lt(parameters.columns), || {
                    gradient.at(&[first, second, third, column]).store_float(float, sum);
                });
            }
        })
    }
}
