//! Tuning of what prepares a mask function and a block mask.

use undivided_core::attention::mask_blocks::BLOCK;
use undivided_ptx::warp;

use crate::plan::Chip;

/// Testing a bit takes two instructions a score, whatever the function, and a kernel that does so serves all functions.
/// But bits are quadratic, and a forward pass promises at most 32 MB of scratch. With a mask for each head, few problems
/// would fit.
pub fn packs_bits([batch, heads, queries, keys]: [usize; 4]) -> bool {
    let [rows, columns] = [queries, keys].map(|tokens| tokens.next_multiple_of(BLOCK));
    heads == 1 && [batch, rows, columns].into_iter().fold(1, usize::saturating_mul) / 8 <= 24 << 20
}

/// The table's blocks for each warp: as few as still let all warps be resident, since partial ones take long.
pub fn strip(blocks: usize, chip: &Chip) -> usize {
    const RESIDENT_WARPS: usize = 64;
    blocks.div_ceil(chip.multiprocessors as usize * RESIDENT_WARPS).clamp(1, warp::LANES)
}

/// Of (batch, heads, tiles, 1). Ranking is quadratic in a head's tiles; with very many, no single one ends a launch late.
pub fn sorts_tiles(shape: [usize; 4]) -> bool {
    (2..=4096).contains(&shape[2]) && shape.into_iter().fold(1, usize::saturating_mul) <= 1 << 20
}
