//! The numbers that set the Hopper forward kernel's speed over a cache, each with its reason.

use undivided_core::attention::{CachedProblem, Sizes};
use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::{Float, Half};

use super::split_kv::Balance;
use crate::kernels::cached::cp_async::CopyWidth;
use crate::kernels::cached::decode;
use crate::kernels::cached::pack_gqa::PackedTile;
use crate::kernels::hopper::forward::row_sum::RowSum;
use crate::kernels::hopper::forward::{Config, Elements, KvLayout, MIN_BOX_KEYS, Scheduler, SplitKv};
use crate::kernels::hopper::roles::consumer_registers;
use crate::plan::Chip;
use crate::plan::tensor::Tensor;
use crate::plan::tuning::forward::{FLUSH_REGISTERS, WIDEST_WITH_ONES, speculates};
use crate::plan::tuning::shared_budget;

/// Split-KV runs at about this share of the speed of whole tiles, so those win if they keep more of the chip busy.
const SPLIT_KV_EFFICIENCY: f32 = 0.9;
/// With fewer rows for a KV head, the decode kernel is as fast.
const LEAST_ROWS: usize = 17;
/// It also starts 3 µs sooner, which counts where KV heads are few.
const LEAST_ROWS_OF_FEW_HEADS: usize = 33;
const WARPGROUPS: usize = 2;
/// Of one wgmma.
const MAX_COLUMNS: usize = 256;
/// Keys in a step. Each producer thread finds one of them.
const WIDTHS: [usize; 5] = [128, 96, 64, 48, 32];
/// Stages of Q, and of K and V. A third of K gains less than wider steps.
const STAGES: [(usize, usize); 5] = [(2, 4), (2, 3), (2, 2), (1, 3), (1, 2)];
/// MLA's keys stay for two steps, so two stages would leave none to fill.
const MLA_STAGES: [(usize, usize); 2] = [(1, 4), (1, 3)];
/// Of a consumer thread, for addresses, counters and the rows' state.
const OTHER_REGISTERS: usize = 34;
/// The splits that a thread of the combine step loads at once. Few tiles have more.
pub const COMBINE_DEPTH: usize = 3;

/// The cost of a step. A lone warpgroup waits for memory or for its own softmax, and is only a little faster than two.
const HALF_TILE_STEP: usize = 7;
const FULL_TILE_STEP: usize = 8;
/// That of changing tiles.
const OVERHEAD: usize = 12;
/// A split that costs no more takes longer to write and to combine than it evens out.
const MARGIN: usize = 12;
/// With batch invariance, the fewest keys of a split: writing and reading its 128 rows takes as long as reading 256.
const LEAST_INVARIANT_KEYS: usize = 512;
/// The share of the chip, in percent, that is worth leaving idle so that equal tiles are split alike or not at all.
const IDLE_PERCENT: usize = 12;

/// A first test for [`fills_the_chip`], which spares decoding steps the search for a tile.
pub fn may_be_prompt(sizes: &Sizes) -> bool {
    sizes.queries >= 2 * WARPGROUP_ROWS
}

/// Whether whole tiles beat split-KV. Any one sequence may have nearly all the keys, so its tiles alone must do. A
/// lone warpgroup does not fill its SM.
pub fn fills_the_chip(sizes: &Sizes, config: &Config, chip: &Chip) -> bool {
    let rows = config.tiling().rows;
    let slots = (sizes.heads * sizes.queries.div_ceil(rows)).next_multiple_of(chip.multiprocessors as usize);
    config.warpgroups > 1 && (sizes.heads * sizes.queries) as f32 >= SPLIT_KV_EFFICIENCY * (slots * rows) as f32
}

/// The most rows that one sequence is likely to have for a KV head. Packed ones have a query each, unless batch
/// invariance needs to be sure.
pub fn most_rows(problem: &CachedProblem) -> usize {
    let (sizes, is_packed) = (&problem.attention.sizes, problem.attention.is_packed());
    let others =
        if is_packed && !problem.cache.batch_invariant { sizes.sequences.clamp(1, sizes.queries) - 1 } else { 0 };
    if sizes.sequences == 0 { 0 } else { (sizes.queries - others) * sizes.group() }
}

/// The rows from which the forward kernel takes the decode kernel's place. With batch invariance, the batch has no say.
pub fn least_rows(problem: &CachedProblem, chip: &Chip) -> usize {
    let sizes = &problem.attention.sizes;
    let are_few = 8 * sizes.sequences * sizes.kv_heads < chip.multiprocessors as usize;
    if are_few || problem.cache.batch_invariant { LEAST_ROWS_OF_FEW_HEADS } else { LEAST_ROWS }
}

/// The split-KV forward kernel for what `narrow` decodes, if there is one. It does not depend on the batch.
pub fn choose(problem: &CachedProblem, narrow: &decode::Config, chip: &Chip) -> Option<(Config, PackedTile)> {
    let decode::Config { element, stored, dim, value_dim, mla, group, batch_invariant, features, .. } = *narrow;
    if element == Float::F32 || narrow.copy_width != CopyWidth::Bytes16 {
        return None;
    }
    let slices = value_dim.div_ceil(MAX_COLUMNS);
    let split = SplitKv { dim, value_dim, group, stored, mla, slices, batch_invariant };
    let columns = PackedTile { slices, ..narrow.tile() }.slice();
    let has_ones = !mla && value_dim <= WIDEST_WITH_ONES;
    // Flushes depend on the capacity, which may not choose a batch-invariant tile.
    let may_flush = features.flush_interval.is_some() || batch_invariant;
    let of_features = features.row_registers()
        + features.temporary_registers()
        + features.mask_registers()
        + usize::from(may_flush) * FLUSH_REGISTERS
        + usize::from(problem.is_fp8());
    // FP8 widens to f16 four times as fast as to bf16.
    let operand = if problem.is_fp8() { Float::Half(Half::F16) } else { element };
    let elements = Elements { out: element, ..Elements::all(operand) };
    let fitted = |keys: usize| {
        // Producers hold the schedule, and the addresses of their rows; and what they widen.
        let producer_registers = if keys > 64 { 88 } else { 72 } + 16 * usize::from(problem.is_fp8());
        let config = |&(query_stages, key_stages): &(usize, usize)| Config {
            elements,
            dim: dim.next_multiple_of(16),
            value_dim: slices * columns,
            scheduler: Scheduler::SplitKv(split),
            kv: KvLayout::Cache { page_size: super::page_size(problem), box_keys: box_keys(problem, keys) },
            warpgroups: WARPGROUPS,
            producer_registers,
            keys,
            key_stages,
            query_stages,
            queries_in_registers: false,
            row_sum: has_ones.then_some(RowSum::Ones),
            speculates: has_ones && speculates(dim, value_dim),
            writes_lse: true,
            features,
        };
        // ptxas has a tree mask's loads for all of a thread's scores in flight at once.
        let of_tree = if problem.cache.tree_mask.is_some() { keys / 2 } else { 0 };
        let registers = columns / 2 + keys / 2 + keys / 4 + of_features + of_tree + OTHER_REGISTERS;
        let stages: &[_] = if mla { &MLA_STAGES } else { &STAGES };
        // A second stage of Q lets tiles overlap, for which wide values leave no registers.
        let stages = stages.iter().filter(|(query_stages, _)| *query_stages == 1 || columns <= WIDEST_WITH_ONES);
        let config = stages.map(config).find(|config| config.shared_bytes() <= shared_budget(chip));
        config.filter(|_| registers <= consumer_registers(WARPGROUPS, producer_registers))
    };
    WIDTHS.into_iter().find_map(fitted).map(|config| (config, config.packed_tile(split)))
}

/// The largest TMA box within a step of `keys`. Steps count from a sequence's start, which may lie anywhere in a page.
pub fn box_keys(problem: &CachedProblem, keys: usize) -> Option<usize> {
    let caches = [&problem.attention.k, &problem.attention.v].map(Tensor::of);
    let is_in_one_page = |count: usize| {
        problem.cache.pages.is_none() || (problem.cache.starts.is_none() && problem.page_size().is_multiple_of(count))
    };
    let largest = (1..=keys / MIN_BOX_KEYS)
        .map(|grains| grains * MIN_BOX_KEYS)
        .rfind(|&count| keys.is_multiple_of(count) && is_in_one_page(count));
    largest.filter(|_| !problem.is_fp8() && caches.iter().all(|cache| cache.is_tma_compatible() && !cache.is_empty()))
}

pub fn balance(problem: &CachedProblem, tile: &PackedTile, chip: &Chip) -> Balance {
    let (sizes, blocks, is_packed) =
        (&problem.attention.sizes, chip.multiprocessors as usize, problem.attention.is_packed());
    // Those of a sequence; of a packed one, the fewest.
    let tiles = sizes.kv_heads * if is_packed { 1 } else { most_rows(problem).div_ceil(tile.warp_layout.rows()) };
    // With four blocks on the same keys, the wgmmas need less than half of what memory gives.
    let suits =
        |run_blocks: usize| run_blocks <= blocks && (tiles.is_multiple_of(run_blocks) || tiles >= 8 * run_blocks);
    let run_blocks = [4, 3, 2].into_iter().find(|&run_blocks| suits(run_blocks)).unwrap_or(1);
    let (units, most) = (sizes.sequences * tiles.div_ceil(run_blocks), blocks / run_blocks);
    let even = if units <= most { most / units * units } else { units.div_ceil(units.div_ceil(most)) };
    let is_worth_it =
        !is_packed && !tile.batch_invariant && 100 * (most - even) * units.div_ceil(most) <= IDLE_PERCENT * most;
    Balance {
        run_blocks,
        runs: if is_worth_it { even } else { most },
        step_costs: [if tile.slices == 1 { HALF_TILE_STEP } else { FULL_TILE_STEP }, FULL_TILE_STEP],
        overhead: OVERHEAD,
        // Where every tile is split anyway, even splits matter more.
        margin: if 2 * units <= most && !is_packed { 0 } else { MARGIN },
        min_cost: if tile.batch_invariant { LEAST_INVARIANT_KEYS.div_ceil(tile.keys) } else { FULL_TILE_STEP },
    }
}
