//! Makes the [table](undivided_core::attention::mask_blocks) of a mask function and a block mask, and optionally packs
//! them into bits. A mask that all heads share is then evaluated once for them.
//!
//! A warp takes a strip of the table's blocks. Each lane looks up one in the block mask, and then the warp evaluates
//! those that are partial, with two rows for each lane.

use undivided_core::attention::block_mask::{FULL, PARTIAL};
use undivided_core::attention::mask_blocks::{BLOCK, SOME_HIDDEN, SOME_SEEN};
use undivided_ptx::launch::Kernel;
use undivided_ptx::{Cell, I32, Pred, Target, branch, for_range, parameters, repeat_while, warp, when};

use super::{TensorArguments, with_task};
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::mask_mod::MaskMod;
use crate::kernels::parts::program::Fragment;

/// The columns that are unrolled.
const WIDTH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub function: MaskMod,
    /// What the rows are, here and in the tensors.
    pub side: Side,
    pub packs: bool,
}

parameters! {
    pub struct Arguments => Parameters {
        table: TensorArguments,
        /// int64 (batch, heads, rows up to whole blocks, blocks of columns).
        bits: TensorArguments,
        /// Batch, heads, rows and columns.
        extents: [i32; 4],
        /// Blocks in a strip, at most one for each lane.
        strip: i32,
        /// Nonzero if full and unlisted blocks need bits too, as they do where a step spans blocks of several kinds.
        fills: i32,
    }
}

impl Config {
    pub fn build(&self, target: Target) -> Kernel {
        super::build::<Arguments>("function_mask", target, |parameters, _| {
            let &Parameters { table, bits, extents: [batch, heads, rows, columns], strip, fills } = parameters;
            let blocks = columns.div_ceil(BLOCK);
            with_task(warp::LANES, [batch, heads, rows.div_ceil(BLOCK), blocks.div_ceil(strip)], |task| {
                let ([batch, head, band, _], first, lane) = (task, task[3] * strip, warp::lane());
                let exists = lane.lt(strip) & (first + lane).lt(blocks);
                let corner = |beyond: usize| self.side.orient([band, first + lane].map(|block| block * BLOCK + beyond));
                let entry = I32::variable(i32::from(PARTIAL));
                if let Some(kinds) = self.function.kinds() {
                    when(exists, || entry.set(kinds.union(batch, head, [corner(0), corner(BLOCK - 1)])));
                }
                let left = I32::variable(warp::ballot(exists & (entry.eq(i32::from(PARTIAL)) | fills.ne(0))));
                repeat_while(
                    || left.ne(0),
                    || {
                        let owner = left.highest_bit();
                        left.set(left ^ (I32::from(1) << owner));
                        let (listed, block) = (warp::shuffle(entry, owner), first + owner);
                        let place = |half: usize| bits.at(&[batch, head, band * BLOCK + lane + 32 * half, block]);
                        let evaluate = || {
                            let found = self.evaluate(parameters, [batch, head, band, block], |half, column, word| {
                                when(self.packs.into(), || {
                                    place(half).index(column / 8, 1).store_bits(word, WIDTH / 8)
                                });
                            });
                            entry.set(lane.eq(owner).select(found, entry));
                        };
                        branch(listed.eq(i32::from(PARTIAL)) | !self.packs, evaluate, || {
                            let word: I32 = listed.eq(i32::from(FULL)).select(-1, 0);
                            (0..2).for_each(|half| place(half).store_vector(&[word; 2]));
                        });
                    },
                );
                table.at(&[batch, head, band, first + lane]).store_bits_if(exists, entry, 1);
            });
        })
    }

    /// Returns the block's entry. `take` gets one of the lane's two rows, a column in the block, and the bits from there.
    fn evaluate(
        &self,
        parameters: &Parameters,
        [batch, head, band, block]: [I32; 4],
        take: impl Fn(usize, I32, I32),
    ) -> I32 {
        let [.., row_count, column_count] = parameters.extents;
        let rows = [0, 32].map(|below| band * BLOCK + warp::lane() + below);
        let cells: Vec<_> = (0..WIDTH).flat_map(|column| [0, 1].map(|half| Cell { half, column })).collect();
        let [some_seen, some_hidden] = [0; 2].map(I32::variable);
        for_range(0, BLOCK, WIDTH, |offset| {
            let (column, mut words) = (block * BLOCK + offset, [I32::from(0); 2]);
            let (side, diagonal, heads) = (self.side, 0.into(), [head; 2]);
            let fragment = Fragment { side, sequence: batch, diagonal, heads, rows: rows.map(Into::into), column };
            self.function.each(fragment, &cells, WIDTH, |cell, is_seen| {
                words[cell.half] = words[cell.half] | is_seen.select(1 << cell.column, 0);
            });
            let existing = (I32::from(1) << (column_count - column).clamp(0, WIDTH)) - 1;
            for (half, word) in words.into_iter().enumerate() {
                let existing = rows[half].lt(row_count).select(existing, 0);
                some_seen.set(some_seen | (word & existing));
                some_hidden.set(some_hidden | ((word ^ existing) & existing));
                take(half, offset, word);
            }
        });
        let flag = |test: Pred, kind: u8| warp::any(test).select(i32::from(kind), 0);
        flag(some_seen.ne(0), SOME_SEEN) | flag(some_hidden.ne(0), SOME_HIDDEN)
    }
}
