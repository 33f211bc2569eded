//! Tuning of the search for the blocks that a float mask hides. It may find none, so it must cost little.

use undivided_core::attention::Sizes;
use undivided_core::attention::mask_blocks::BLOCK;

use crate::plan::Chip;

/// The search reads the bias once, where attention reads it for each head.
const LEAST_HEADS: usize = 8;
/// About 200 µs of work, beside three small launches.
const LEAST_SCORES_PER_SM: usize = 1 << 20;
/// Each takes nine bytes of scratch.
const MOST_BLOCKS: usize = 1 << 20;

/// For a bias that all heads share.
pub fn pays(sizes: &Sizes, chip: &Chip) -> bool {
    let product = |factors: [usize; 3]| factors.into_iter().fold(1, usize::saturating_mul);
    sizes.heads >= LEAST_HEADS
        && product([sizes.batch * sizes.heads, sizes.queries, sizes.keys]) / chip.multiprocessors as usize
            >= LEAST_SCORES_PER_SM
        && product([sizes.batch, sizes.queries.div_ceil(BLOCK), sizes.keys.div_ceil(BLOCK)]) <= MOST_BLOCKS
}

/// Thread blocks that read the inputs: enough loads in flight for the memory's rate.
pub fn input_blocks(chip: &Chip) -> usize {
    4 * chip.multiprocessors as usize
}
