//! Classifies each block of a boolean mask as hidden, visible or partial, and optionally packs the mask into bits. A
//! warp takes one block.

use undivided_core::attention::mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{I32, Pred, Target, for_range, parameters, warp, when};

use super::{TensorArguments, with_task};

/// Loads that a thread has in flight.
const UNROLL: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    /// Rows are contiguous and aligned, so a thread loads 16 keys at once.
    pub wide: bool,
    /// Writes a prepared mask: the packed bits, and a table of words instead of bytes.
    pub packs: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        mask: TensorArguments,
        table: TensorArguments,
        bits: TensorArguments,
        /// Of the mask.
        extents: [i32; 4],
    }
}

/// A bit for each of a word's four bytes that is not zero.
fn nibble(word: I32) -> I32 {
    let tops = (((word & 0x7F7F_7F7F) + 0x7F7F_7F7F) | word) >> 7;
    ((tops & 0x0101_0101) * 0x1020_4080) >> 28 & 0xF
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("mask_blocks", target, |&Parameters { mask, table, bits, extents }, _| {
            let [batch, heads, queries, keys] = extents;
            with_task(warp::LANES, [batch, heads, queries.div_ceil(BLOCK), keys.div_ceil(BLOCK)], |task| {
                let width = if self.wide { 16 } else { 1 };
                let (some_seen, all_seen) = (I32::variable(0), I32::variable((1 << width) - 1));
                for_range(warp::lane(), BLOCK * BLOCK / width, warp::LANES * UNROLL, |first| {
                    let read = |index: usize| {
                        let (row, column) = ((first + index * warp::LANES) * width).div_rem(BLOCK);
                        let query = task[2] * BLOCK + row;
                        // Beyond the mask's edge, its last elements are read again.
                        let key = (task[3] * BLOCK + column).min(keys - width);
                        let place = mask.at(&[task[0], task[1], query.min(queries - 1), key]);
                        let words = place.load_words_if(true.into(), width, 0);
                        (query, column, words)
                    };
                    for (query, column, words) in (0..UNROLL).map(read).collect::<Vec<_>>() {
                        let words = words.into_iter().zip(0..);
                        let own = words.fold(I32::from(0), |own, (word, at)| own | nibble(word) << (4 * at));
                        some_seen.set(some_seen | own);
                        all_seen.set(all_seen & own);
                        if self.packs {
                            let place = bits.at(&[task[0], task[1], query, task[3]]).index(column / 8, 1);
                            match self.wide {
                                true => place.store_bits_if(query.lt(queries), own, 2),
                                false => place.store_bits_if(
                                    query.lt(queries) & warp::lane().eq(0),
                                    warp::ballot(own.ne(0)),
                                    4,
                                ),
                            }
                        }
                    }
                });
                let flag = |test: Pred, kind: u8| warp::any(test).select(i32::from(kind), 0);
                let kinds: I32 = flag(some_seen.ne(0), SOME_SEEN) | flag(all_seen.ne((1 << width) - 1), SOME_HIDDEN);
                when(warp::lane().eq(0), || match self.packs {
                    true => table.at(&task).store_vector(&[kinds, 0.into()]),
                    false => table.at(&task).store_bits(kinds, 1),
                });
            });
        })
    }
}
