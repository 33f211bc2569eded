//! Finds the wholly hidden and the wholly seen blocks of a boolean mask. A warp takes one block.

use undivided_core::attention::mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{I32, Target, for_range, parameters, warp, when};

use super::{TensorArguments, with_task};

/// Loads that a thread has in flight.
const DEPTH: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Keys are adjacent, and each 16 of them are aligned and whole.
    pub wide: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        mask: TensorArguments,
        table: TensorArguments,
        /// Of the mask.
        extents: [i32; 4],
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("mask_blocks", target, |&Parameters { mask, table, extents }, _| {
            let [batch, heads, queries, keys] = extents;
            with_task(warp::LANES, [batch, heads, queries.div_ceil(BLOCK), keys.div_ceil(BLOCK)], |task| {
                let width = if self.wide { 16 } else { 1 };
                // Of all words read: their bits, and a bit for each byte that is zero.
                let (seen, hidden) = (I32::variable(0), I32::variable(0));
                for_range(warp::lane(), BLOCK * BLOCK / width, warp::LANES * DEPTH, |first| {
                    let read = |index: usize| {
                        let (row, column) = ((first + index * warp::LANES) * width).div_rem(BLOCK);
                        // Beyond the mask's edge, its last elements are read again.
                        let (query, key) =
                            ((task[2] * BLOCK + row).min(queries - 1), (task[3] * BLOCK + column).min(keys - width));
                        let place = mask.at(&[task[0], task[1], query, key]);
                        match self.wide {
                            true => place.load_vector::<I32, 4>().to_vec(),
                            false => vec![place.load_bits_if(true.into(), 1) * 0x0101_0101],
                        }
                    };
                    for word in (0..DEPTH).flat_map(read).collect::<Vec<_>>() {
                        seen.set(seen | word);
                        hidden.set(hidden | ((word - 0x0101_0101) & (word ^ -1) & 0x8080_8080u32.cast_signed()));
                    }
                });
                let flag = |bits: I32, kind: u8| warp::any(bits.ne(0)).select(i32::from(kind), 0);
                let kinds: I32 = flag(seen, SOME_SEEN) | flag(hidden, SOME_HIDDEN);
                when(warp::lane().eq(0), || table.at(&task).store_bits(kinds, 1));
            });
        })
    }
}
