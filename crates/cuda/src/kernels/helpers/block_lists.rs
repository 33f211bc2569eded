//! Two kernels that read a [block mask](undivided_core::attention::block_mask)'s lists.

use undivided_core::attention::block_mask::{FULL, PARTIAL, UNLISTED};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{I32, Target, for_range, parameters, warp, when};

use super::{TensorArguments, with_task};

parameters! {
    pub struct ListArguments => ListParameters {
        counts: TensorArguments,
        indices: TensorArguments,
        /// The entries that a list has room for; 0 if there are no such lists.
        room: i32,
    }
}

parameters! {
    pub struct KindsArguments => KindsParameters {
        /// Of the partial blocks, and of the full ones.
        lists: [ListArguments; 2],
        kinds: TensorArguments,
        /// Of the kinds.
        extents: [i32; 4],
    }
}

/// Writes each block's kind. A warp takes a row of blocks.
pub fn build_kinds(target: Target) -> Kernel {
    super::build::<KindsArguments>("block_kinds", target, |&KindsParameters { lists, kinds, extents }, _| {
        with_task(warp::LANES, [extents[0], extents[1], extents[2]], |task| {
            let (row, columns) = (kinds.at(&task), extents[3]);
            let counts = lists.map(|list| list.counts.at(&task).load_bits_if(list.room.gt(0), 4).min(list.room));
            for_range(warp::lane(), columns, warp::LANES, |column| {
                row.index(column, 1).store_bits(i32::from(UNLISTED).into(), 1);
            });
            for ((list, count), kind) in lists.into_iter().zip(counts).zip([PARTIAL, FULL]) {
                warp::sync();
                for_range(warp::lane(), count, warp::LANES, |at| {
                    let column: I32 = list.indices.at(&[task[0], task[1], task[2], at]).load();
                    row.index(column, 1).store_bits_if(column.below(columns), i32::from(kind).into(), 1);
                });
            }
        });
    })
}

parameters! {
    pub struct OrderArguments => OrderParameters {
        /// The blocks in each of the two lists of a row. The second may be null.
        counts: [TensorArguments; 2],
        order: TensorArguments,
        /// Batch, heads and tiles.
        extents: [i32; 3],
        tile_rows: i32,
        block_rows: i32,
    }
}

/// Sorts each head's work tiles by the blocks listed for their first row, most first. A warp finds one tile's rank.
pub fn build_order(target: Target) -> Kernel {
    super::build::<OrderArguments>("tile_order", target, |parameters, _| {
        with_task(warp::LANES, parameters.extents, |[batch, head, tile]| {
            let blocks_of = |tile: I32| {
                let row = tile * parameters.tile_rows / parameters.block_rows;
                let [partial, full] =
                    parameters.counts.map(|it| it.at(&[batch, head, row]).load_bits_if(!it.address.is_null(), 4));
                partial + full
            };
            let (own, earlier) = (blocks_of(tile), I32::variable(0));
            for_range(warp::lane(), parameters.extents[2], warp::LANES, |other| {
                let blocks = blocks_of(other);
                earlier.set(earlier + (blocks.gt(own) | (blocks.eq(own) & other.lt(tile))).select(1, 0));
            });
            let rank = warp::sum(earlier);
            when(warp::lane().eq(0), || parameters.order.at(&[batch, head, rank]).store(tile));
        });
    })
}
