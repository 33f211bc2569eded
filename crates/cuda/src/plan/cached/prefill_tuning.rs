//! The numbers that set the speed of the kernel for many rows, each with its reason.

use undivided_core::attention::CachedProblem;
use undivided_ptx::Float;
use undivided_ptx::hopper::WARPGROUP_WARPS;

use super::pacing::Pacing;
use crate::kernels::cached::decode;
use crate::kernels::cached::loading::Grain;
use crate::kernels::cached::prefill::{BOX_GRAIN, Config, GROUPS};
use crate::kernels::hopper::roles::consumer_registers;
use crate::kernels::mma::WarpLayout;
use crate::plan::Chip;
use crate::plan::tensor::Tensor;
use crate::plan::tuning::forward::speculates;
use crate::plan::tuning::shared_budget;

/// With fewer rows the kernel for decoding is as fast. It also starts 3 µs sooner, which counts where key heads are few.
const LEAST_ROWS: [usize; 2] = [17, 33];
/// Of one product.
const MOST_COLUMNS: usize = 256;
/// Wider values hide the whole softmax under their products.
const WIDEST_WITH_ONES: usize = 192;
/// Keys in a step. Each moving thread finds one of them.
const WIDTHS: [usize; 5] = [128, 96, 64, 48, 32];
/// Buffers of queries, keys and values. A third of keys gains less than wider steps.
const STAGES: [[usize; 3]; 5] = [[2, 4, 4], [2, 3, 3], [2, 2, 2], [1, 3, 3], [1, 2, 2]];
/// Latent keys stay for two steps, so two buffers would leave none to fill.
const MLA_STAGES: [[usize; 3]; 2] = [[1, 4, 0], [1, 3, 0]];
/// Movers hold the schedule, and the places of their rows: with up to 64 keys in a step, and with more.
const PRODUCER_REGISTERS: [usize; 2] = [72, 88];
/// Of a computing thread, for addresses, counters and the rows' state.
const OTHER_REGISTERS: usize = 34;
/// The parts that a thread joins at once. Few tiles have more.
pub const SEAM_DEPTH: usize = 3;

/// Of a step on the line. A lone warpgroup waits for memory or for its own softmax, and is only a little faster than two.
const STEP_WIDTHS: [usize; 2] = [7, 8];
/// Changing tiles.
const OVERHEAD: usize = 12;
/// A part that is no wider costs more to write and to join than it evens out.
const MARGIN: usize = 12;
/// The share of the chip, in percent, that is worth leaving idle so that equal tiles are cut alike or not at all.
const IDLE_PERCENT: usize = 12;

/// The most rows that one sequence is likely to have for a key head. Packed ones have at least a query each.
fn most_rows(problem: &CachedProblem) -> usize {
    let sizes = &problem.attention.sizes;
    let others = if problem.attention.is_packed() { sizes.sequences.min(sizes.queries).saturating_sub(1) } else { 0 };
    (sizes.queries - others) * sizes.group()
}

/// The kernel that takes the place of `narrow` on Hopper, if any does.
pub fn choose(problem: &CachedProblem, narrow: &decode::Config, chip: &Chip) -> Option<Config> {
    let can = narrow.element != Float::F32 && narrow.grain == Grain::Chunks && !narrow.batch_invariant;
    let sizes = &problem.attention.sizes;
    let are_few = 8 * sizes.sequences * sizes.kv_heads < chip.multiprocessors as usize;
    if !can || most_rows(problem) < LEAST_ROWS[usize::from(are_few)] {
        return None;
    }
    let (slices, features) = (narrow.value_dim.div_ceil(MOST_COLUMNS), narrow.features);
    let team = WarpLayout { warps: GROUPS * WARPGROUP_WARPS / slices, m_tiles: 1 };
    let has_ones = !narrow.mla && narrow.value_dim <= WIDEST_WITH_ONES;
    let of_features = 8 * usize::from(features.alibi.is_some()) + 6 * usize::from(features.scales_first);
    let fitted = |keys: usize| {
        let tiles = decode::Config { team, slices, keys, is_read_once: false, ..*narrow };
        let registers = tiles.slice() / 2 + keys / 2 + keys / 4 + of_features + OTHER_REGISTERS;
        let producer_registers = PRODUCER_REGISTERS[usize::from(keys > 64)];
        let config = |&[query_stages, stages, value_stages]: &[usize; 3]| Config {
            tiles: decode::Config { stages, ..tiles },
            box_keys: box_keys(problem, keys),
            value_stages,
            query_stages,
            has_ones,
            speculates: has_ones && speculates(tiles.dim, tiles.value_dim),
            producer_registers,
        };
        let stages: &[_] = if tiles.mla { &MLA_STAGES } else { &STAGES };
        let fits = |config: &Config| config.shared_bytes() <= shared_budget(chip);
        // A second buffer of queries lets tiles overlap, for which wide values leave no registers.
        let stages = stages.iter().filter(|stages| stages[0] == 1 || tiles.slice() <= WIDEST_WITH_ONES);
        stages.map(config).find(fits).filter(|_| registers <= consumer_registers(GROUPS, producer_registers))
    };
    WIDTHS.into_iter().find_map(fitted)
}

/// The largest tensor copy within a step of `keys`. Steps count from a sequence's start, which may lie anywhere in a page.
fn box_keys(problem: &CachedProblem, keys: usize) -> Option<usize> {
    let caches = [&problem.attention.k, &problem.attention.v].map(Tensor::of);
    let is_in_one_page = |count: usize| {
        problem.cache.pages.is_none() || (problem.cache.starts.is_none() && problem.page_size().is_multiple_of(count))
    };
    let largest = (1..=keys / BOX_GRAIN)
        .map(|grains| grains * BOX_GRAIN)
        .rfind(|&count| keys.is_multiple_of(count) && is_in_one_page(count));
    largest.filter(|_| caches.iter().all(|cache| cache.is_tma_compatible() && !cache.is_empty()))
}

pub fn pacing(problem: &CachedProblem, config: &Config, chip: &Chip) -> Pacing {
    let (sizes, blocks, is_packed) =
        (&problem.attention.sizes, chip.multiprocessors as usize, problem.attention.is_packed());
    // Those of a sequence; of a packed one, the fewest.
    let tiles = sizes.kv_heads * if is_packed { 1 } else { most_rows(problem).div_ceil(config.tiles.team.rows()) };
    // With four blocks on the same keys, products need less than half of what memory gives.
    let suits = |crew: usize| crew <= blocks && (tiles.is_multiple_of(crew) || tiles >= 8 * crew);
    let crew = [4, 3, 2].into_iter().find(|&crew| suits(crew)).unwrap_or(1);
    let (units, most) = (sizes.sequences * tiles.div_ceil(crew), blocks / crew);
    let even = if units <= most { most / units * units } else { units.div_ceil(units.div_ceil(most)) };
    let is_worth_it = !is_packed && 100 * (most - even) * units.div_ceil(most) <= IDLE_PERCENT * most;
    let [light, full] = STEP_WIDTHS;
    Pacing {
        crew,
        runs: if is_worth_it { even } else { most },
        step_widths: [if config.tiles.slices == 1 { light } else { full }, full],
        overhead: OVERHEAD,
        // Where every tile is cut anyway, even parts matter more.
        margin: if 2 * units <= most && !is_packed { 0 } else { MARGIN },
        least_width: full,
    }
}
