//! The model of Hopper from which tiles and schedules are chosen. Times are cycles of one SM.

pub mod backward;
pub mod bias_blocks;
pub mod eight_bit;
pub mod forward;
pub mod functions;
mod score_mod;

use undivided_ptx::SharedMemory;
use undivided_ptx::hopper::WARPGROUP_ROWS;

use super::Chip;
use super::problem::Kind;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::masking::MaskLayout;
use crate::kernels::parts::score_tensor::Access;

/// Multiply-adds of 16-bit elements per cycle.
const WGMMA_RATE: f32 = 2048.0;
/// What barriers and wgmma's latency add to each step of a lone warpgroup.
const STEP_LATENCY: f32 = 300.0;
/// The cost of changing work tiles, with two stages for rows and with one.
const TILE_OVERHEAD: [f32; 2] = [700.0, 3500.0];
/// The steps by which a stream-K share must exceed a tile, so that no thread block waits for its neighbour's partial
/// result.
pub const STREAM_K_STEPS: usize = 2;
/// The shared memory that the driver reserves for each thread block.
pub const RESERVED_BYTES: usize = 1024;

/// How often a sum of so many `terms` must be [flushed](crate::kernels::parts::two_level), if at all. Up to 2¹⁷ terms
/// truncation takes under 0.08%. A flush after each 2¹⁴ leaves 0.01%, and takes about as long as 30 terms.
pub fn flush_interval(terms: usize) -> Option<usize> {
    (terms > 1 << 17).then_some(1 << 14)
}

/// With batch invariance, the most `terms` that a cache has room for may not change a sum's bits. So a kernel that does
/// not flush is taken only where no sum could have reached the first flush.
pub fn invariant_flush_interval(terms: usize) -> Option<usize> {
    (terms > 1 << 15).then_some(1 << 16)
}

/// The L2 swizzle: a section of heads keeps its streamed tensors within this, which leaves room for the tiles passing
/// through.
pub fn section_bytes(chip: &Chip) -> usize {
    chip.l2_bytes as usize * 5 / 8
}

/// The fewest work tiles in a section of uneven ones: with about two for each SM, the longest is no more than a fair
/// share. dK and dV have more to keep in L2, and take one.
pub fn section_tiles(chip: &Chip, side: Side) -> usize {
    chip.multiprocessors as usize * 15 / side.pick(8, 16)
}

/// Registers of a producer thread: the preferred count, and the minimum. Searching packed sequences and masks takes the
/// most.
fn producer_registers(kind: &Kind, warpgroups: usize) -> [usize; 2] {
    let features = kind.features;
    match (features.batching, features.mask) {
        _ if features.may_have_block_mask() => [40; 2],
        (Batching::Dense, Some(MaskLayout::Blocks)) => [40; 2],
        (Batching::Packed, _) | (_, Some(_)) => [56; 2],
        _ if warpgroups == 3 => [32; 2],
        (Batching::Dense, None) if feature_registers(kind, 0) == 0 => [40, 24],
        _ => [40; 2],
    }
}

/// The shared memory that one thread block may take.
pub fn shared_budget(chip: &Chip) -> usize {
    SharedMemory::MAX_BYTES.min(chip.shared_bytes as usize)
}

/// The shared memory of an SM.
pub fn shared_room(chip: &Chip) -> usize {
    shared_budget(chip) + RESERVED_BYTES
}

/// What features add to a thread's registers, with `scores` of its own in a block.
pub fn feature_registers(kind: &Kind, scores: usize) -> usize {
    let features = kind.features;
    let mask = features.mask.map_or(0, |layout| match layout {
        MaskLayout::BitsAlongRows if features.has_aligned_bits() => 0,
        MaskLayout::Blocks => 0,
        MaskLayout::Function(_) => features.mask_registers(),
        MaskLayout::Bytes(Access::Pairs) | MaskLayout::BitsAlongRows => 16,
        _ => scores.max(16),
    });
    // Aligned bits are loaded early: two rows of a word for each 32 columns.
    let early = if features.has_aligned_bits() { 2 * scores.div_ceil(16) } else { 0 };
    // q·k, and then the terms and their offsets.
    let captured = features.captured_gradients.map_or(0, |_| 2 * scores + 16);
    let temporaries = features.temporary_registers().max(features.sinks.map_or(0, |_| score_mod::MIN_TEMPORARIES));
    // A mask is loaded after the score program's tensors are dead.
    let loads = features.load_registers(scores).max(mask);
    temporaries + loads + early + captured + features.row_registers() + 16 * usize::from(features.dropout)
}

/// With a mask, blocks that line up with its table's are skipped more often. A bias may hide none, and needs the
/// widest block that its loads leave registers for.
fn suits_mask(kind: &Kind, width: usize) -> bool {
    matches!(kind.features.mask, None | Some(MaskLayout::Blocks)) || width.is_power_of_two()
}

fn wgmma_cycles(columns: usize, depth: usize) -> f32 {
    (WARPGROUP_ROWS * columns * depth) as f32 / WGMMA_RATE
}
