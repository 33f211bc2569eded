//! The numbers that set the decode kernel's speed, each with its reason.

use undivided_core::attention::{CachedProblem, Problem};
use undivided_ptx::{Accumulator, Float};

use super::split_kv::Balance;
use crate::kernels::cached::cp_async::{CopyWidth, Paging};
use crate::kernels::cached::{combine, decode};
use crate::kernels::lengths::cache;
use crate::kernels::mma::WarpLayout;
use crate::kernels::parts::Features;
use crate::plan::Chip;
use crate::plan::attention_estimate::forward_cycles;
use crate::plan::problem::Kind;
use crate::plan::schedule::Work;
use crate::plan::tensor::{Tensor, float};
use crate::plan::tuning::{RESERVED_BYTES, shared_room};

/// On an SM: two warps barely keep up with memory, and each block beyond three only adds splits to combine.
const MAX_BLOCKS: usize = 3;
/// With batch invariance blocks add no splits, and some find none to take. With small stages, three do not keep up.
const MAX_LIGHT_BLOCKS: usize = 4;
/// With narrow heads in FP8, a step has few bytes for its instructions. Eight blocks are a fifth faster than four.
const MAX_NARROW_FP8_BLOCKS: usize = 8;
/// With up to 255 registers each, an SM holds this many warps.
const MAX_WARPS: usize = 8;
/// More gain nothing.
const MAX_STAGES: usize = 4;
/// Where blocks are single warps. More only lengthen the memory system's queues, which serve some SMs sooner: they end
/// a fifth before the others, which costs 1%, and 10% where few blocks have any work.
const LONE_STAGES: usize = 2;
/// In FP8 a warp computes for most of the time that its next keys take, and a third stage gains 3%.
const LONE_FP8_STAGES: usize = 3;
/// A warp's accumulator for this many bytes of V's rows takes half of its registers in 16 bits, and leaves room for
/// 3×TF32 in f32.
const SLICE_BYTES: usize = 512;
/// A step has 32 keys where those take no more than this, and else 16.
const STAGE_BYTES: usize = 16 << 10;

/// The most rows for a KV head that count as few.
const MAX_FEW_ROWS: usize = 256;
/// With a mask or a bias, split-KV has only `mma.sync` and skips no hidden block, so it stops where that would no
/// longer keep up with memory: at `2 · MMA_RATE / MEMORY_RATE` rows, less a margin. This has not been timed.
const MAX_MASKED_ROWS: usize = 64;
/// Over more keys, whole tiles make up for a mask's loads by skipping its hidden blocks.
const FEW_MASKED_KEYS: f32 = 1024.0;
/// Whole tiles that leave SMs idle take this much longer than their model says: each waits for keys that no other reads.
const LONE_TILES: f32 = 1.2;

/// What an SM of an H100 gets from memory in a cycle, in bytes; and its 16-bit multiply-adds with `mma.sync`.
const MEMORY_RATE: f32 = 14.0;
const MMA_RATE: f32 = 700.0;

/// Warps and m-tiles, from the fewest rows to the most.
const WARP_LAYOUTS: [(usize, usize); 5] = [(1, 1), (2, 1), (4, 1), (4, 2), (8, 1)];

/// The fastest kernel, and how many of its blocks the chip holds. A row's bits depend on the keys in a step, so those
/// depend on nothing but the cache's layout and the chip.
pub fn choose(
    problem: &CachedProblem,
    features: Features,
    copy_width: CopyWidth,
    chip: &Chip,
) -> Option<(decode::Config, usize)> {
    let (sizes, element) = (&problem.attention.sizes, float(problem.attention.dtype));
    let mut narrow = decode::Config {
        element,
        stored: float(problem.attention.k.dtype),
        dim: sizes.dim,
        value_dim: sizes.value_dim,
        mla: false,
        copy_width,
        paging: Paging { size: None, together: 1 },
        group: sizes.group(),
        warp_layout: WarpLayout { warps: 1, m_tiles: 1 },
        slices: (sizes.value_dim * element.bytes()).div_ceil(SLICE_BYTES).next_power_of_two(),
        keys: 32,
        stages: 2,
        least_bytes: 0,
        at_once: if element == Float::F32 { 2 } else { 0 },
        is_read_once: false,
        shares_elements: features.loads_per_score() && shares_elements(&problem.attention),
        batch_invariant: problem.cache.batch_invariant,
        features,
    };
    narrow.mla = problem.is_mla() && narrow.shapes()[2].columns <= narrow.shapes()[1].columns;
    // MLA's keys are wide, and with only 16 its MMAs would wait for each other.
    let is_small =
        narrow.stage_bytes() <= STAGE_BYTES || (narrow.mla && 2 * narrow.shared_bytes() <= shared_room(chip));
    // Single elements pass through registers, and a wide accumulator leaves too few for 32 keys of a mask or a bias.
    if !is_small || copy_width == CopyWidth::Elements || (features.loads_per_score() && narrow.slice() > 128) {
        narrow.keys = 16;
    }
    narrow.paging = paging(problem, narrow.keys);
    let layouts = WARP_LAYOUTS
        .into_iter()
        .map(|(warps, m_tiles)| decode::Config { warp_layout: WarpLayout { warps, m_tiles }, ..narrow });
    let fitted = layouts.filter(fits_registers).filter_map(|config| with_stages(config, chip));
    let (config, blocks) = fitted.min_by(|one, other| time(problem, &one.0).total_cmp(&time(problem, &other.0)))?;
    let config = decode::Config { is_read_once: is_read_once(problem, &config, chip), ..config };
    Some((config, blocks * chip.multiprocessors as usize))
}

/// Whether a KV head's rows are one tile, on average. Its keys are then evicted from L2 before the partial results,
/// whose trip through memory costs 2% at batch 16, and 7% with batch invariance. Only Hopper has been measured.
fn is_read_once(problem: &CachedProblem, config: &decode::Config, chip: &Chip) -> bool {
    let sizes = &problem.attention.sizes;
    let is_one_tile = sizes.batch * sizes.queries * config.group <= sizes.sequences * config.warp_layout.rows();
    is_one_tile && config.copy_width == CopyWidth::Bytes16 && chip.capability == (9, 0)
}

/// Whether its mask and its bias are the same for all heads and queries, as a mask of padding is.
fn shares_elements(problem: &Problem) -> bool {
    let mut views = problem.mask.map(|mask| mask.values).into_iter().chain(problem.bias);
    problem.functions.is_none() && views.all(|view| Tensor::of(&view).strides[1..3] == [0; 2])
}

fn paging(problem: &CachedProblem, keys: usize) -> Paging {
    let size = super::page_size(problem);
    // Steps count from a sequence's start, which may lie anywhere in a page.
    let aligned = |size: usize| if problem.cache.starts.is_some() { 1 } else { 1 << size.trailing_zeros() };
    Paging { size, together: size.map_or(keys, aligned).min(keys) }
}

fn fits_registers(config: &decode::Config) -> bool {
    let is_light = config.element != Float::F32 && config.slice() <= 128 && config.copy_width == CopyWidth::Bytes16;
    let features = config.features;
    let is_plain = features.row_registers() + features.mask_registers() == 0 && !features.loads_per_score();
    config.warps() <= MAX_WARPS && (config.warp_layout.m_tiles == 1 || (is_light && is_plain))
}

/// `config` with as many stages as fit and pay, and its blocks on an SM: the most that have two stages each.
fn with_stages(config: decode::Config, chip: &Chip) -> Option<(decode::Config, usize)> {
    let bytes = |stages| decode::Config { stages, ..config }.shared_bytes() + RESERVED_BYTES;
    let is_small = config.warps() == 1 && 2 * config.stage_bytes() <= STAGE_BYTES;
    let (is_fp8, is_narrow) = (config.stored == Float::E4m3 && !config.mla, config.dim + config.value_dim <= 128);
    let most = match is_fp8 {
        true if is_narrow => MAX_NARROW_FP8_BLOCKS,
        _ if config.batch_invariant || is_small || is_fp8 => MAX_LIGHT_BLOCKS,
        _ => MAX_BLOCKS,
    };
    let blocks = (shared_room(chip) / bytes(2)).clamp(1, most.min(MAX_WARPS / config.warps()));
    let lone = if is_fp8 && is_small && !is_narrow { LONE_FP8_STAGES } else { LONE_STAGES };
    let enough = if config.warps() == 1 && blocks >= MAX_BLOCKS { lone } else { MAX_STAGES };
    let stages = (1..=enough).rev().find(|&stages| blocks * bytes(stages) <= shared_room(chip))?;
    // Uneven numbers of blocks cost up to a fifth. Half a share stays free, for the launches before and after.
    let share = 2 * shared_room(chip) / (2 * blocks + 1);
    let least_bytes = if blocks >= MAX_BLOCKS { share - share % RESERVED_BYTES - RESERVED_BYTES } else { 0 };
    Some((decode::Config { stages, least_bytes, ..config }, blocks))
}

/// The cycles for one step of every tile. Packed sequences are taken to be one long one, and others of one query.
fn time(problem: &CachedProblem, config: &decode::Config) -> f32 {
    let (sizes, tile_rows) = (&problem.attention.sizes, config.warp_layout.rows());
    let tiles_of = |queries: usize| (queries * config.group).div_ceil(tile_rows) as f32;
    let short = if problem.attention.is_packed() { sizes.sequences.min(sizes.queries).saturating_sub(1) } else { 0 };
    let columns = config.dim * config.slices + config.value_dim;
    let mma = (tile_rows * config.keys * columns) as f32 * mma_cost(config.element);
    // One m-tile loads twice as much from shared memory for each MMA.
    let rate = MMA_RATE * if config.warp_layout.m_tiles == 1 { 0.8 } else { 1.0 };
    let [memory, mma] = [config.stage_bytes() as f32 / MEMORY_RATE, mma / rate];
    let overlap = if config.stages == 1 { 1.0 } else { 0.2 };
    let step = memory.max(mma) + overlap * memory.min(mma);
    (short as f32 * tiles_of(1) + tiles_of(sizes.queries - short)) * step
}

/// Relative to 16 bits.
fn mma_cost(element: Float) -> f32 {
    if element == Float::F32 { 6.0 } else { 1.0 }
}

/// What a forward pass would take with split-KV, beyond the start that any launch has. `None` unless its queries are
/// few: with more, whole tiles win, and with fewer keys nothing is left to split.
fn few_queries_cycles(problem: &Problem, work: &Work, chip: &Chip) -> Option<f32> {
    let (sizes, element) = (&problem.sizes, float(problem.dtype));
    let (rows, keys) = ((sizes.queries * sizes.group()).next_multiple_of(Accumulator::ROWS), work.most_seen);
    let most_rows = if problem.mask.is_some() || problem.bias.is_some() { MAX_MASKED_ROWS } else { MAX_FEW_ROWS };
    if rows > most_rows || keys < (8 * sizes.queries).max(128) as f32 {
        return None;
    }
    let columns = (sizes.dim + sizes.value_dim) as f32;
    let memory = columns * element.bytes() as f32 / MEMORY_RATE;
    let mma = columns * rows as f32 * mma_cost(element) / MMA_RATE;
    let share = (sizes.sequences * sizes.kv_heads) as f32 / chip.multiprocessors as f32;
    // Scheduling, and the combine step.
    let fixed = if rows == Accumulator::ROWS { 5500.0 } else { 11_000.0 };
    Some(fixed + share * keys * (memory.max(mma) + 0.2 * memory.min(mma)))
}

/// Whether split-KV should be faster than whole tiles. `None` unless the queries are few, and both can take them.
pub fn beats_whole_tiles(problem: &Problem, kind: &Kind, work: &Work, chip: &Chip) -> Option<bool> {
    let cycles = few_queries_cycles(problem, work, chip)?;
    let (whole, tiling) = forward_cycles(kind, work, chip).ok()?;
    let waiting = if work.tiles(tiling) < chip.multiprocessors as usize { LONE_TILES } else { 1.0 };
    // In a decoding step whole tiles also wait for a mask's or a bias's loads, which their model leaves out.
    let waits = problem.bias.is_some() || (problem.mask.is_some() && work.most_seen <= FEW_MASKED_KEYS);
    let is_step = problem.sizes.queries * problem.sizes.group() <= Accumulator::ROWS;
    Some((waits && is_step) || cycles < waiting * whole)
}

/// The steps that a block prefetches while the previous launch ends. One saves 1 µs; more hold up its first true loads.
pub const EARLY_STEPS: i32 = 1;

/// The chip holds `blocks`. Those of all KV heads move side by side, so that together they read whole slots.
pub fn balance(problem: &CachedProblem, config: &decode::Config, blocks: usize) -> Balance {
    let sizes = &problem.attention.sizes;
    // A row of a partial result takes as many bytes as one key, and is both written and read: so a split has twice as
    // many keys as rows. With batch invariance, many long sequences make many splits, which must be worth more.
    let least_keys =
        if config.batch_invariant { 256 } else { 2 * config.warp_layout.rows().min(sizes.queries * config.group) };
    Balance {
        run_blocks: sizes.kv_heads,
        runs: (blocks / sizes.kv_heads).max(1),
        step_costs: [1; 2],
        // A split waits once for memory with nothing else in flight, and writes its rows.
        overhead: config.warp_layout.rows().max(32).div_ceil(config.keys),
        margin: 0,
        min_cost: least_keys.div_ceil(config.keys),
    }
}

/// With batch invariance, the most splits of one query: enough for one sequence to keep memory busy, and at most 1024
/// rows of scratch for each sequence.
pub fn invariant_splits(heads: usize) -> usize {
    (1024 / heads).clamp(2, 64)
}

/// Few tasks have many splits each, and wait for memory; many have few, and need many warps at once. With batch
/// invariance, the order of the sums is fixed.
pub fn combine(problem: &CachedProblem, tasks: usize, check: Option<cache::Config>, chip: &Chip) -> combine::Config {
    let (by_block, depth) = match tasks.div_ceil(chip.multiprocessors as usize) {
        _ if problem.cache.batch_invariant => (false, 8),
        0..=2 => (true, 9),
        3..=16 => (false, 16),
        _ => (false, 4),
    };
    let (element, packed) = (float(problem.attention.dtype), problem.attention.is_packed());
    combine::Config { element, packed, tasks: combine::Tasks::Rows { by_block, check }, depth }
}
