//! Tuning of the Hopper backward kernel: its tiles, how it gets dQ, and the splitting of long work tiles.

use undivided_core::attention::Sizes;
use undivided_ptx::hopper::WARPGROUP_ROWS;

use super::{
    STEP_LATENCY, TILE_OVERHEAD, WGMMA_RATE, feature_registers, producer_registers, shared_budget, suits_mask,
    wgmma_cycles,
};
use crate::kernels::helpers::dq_convert::PANEL;
use crate::kernels::hopper::backward::Config;
use crate::kernels::hopper::backward::dq_accum::{self, DqWarps};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Batching, Bounds, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::tile_scheduler::SchedulerMode;
use crate::plan::Chip;
use crate::plan::backward::KernelSpec;
use crate::plan::problem::Kind;
use crate::plan::schedule::Work;

/// The launches that reduce a split tile's partials.
const REDUCTION_OVERHEAD: f32 = 7000.0;
/// Bytes per cycle of global memory, for the whole chip.
const MEMORY_RATE: f32 = 1700.0;
/// One more small launch.
const LAUNCH_OVERHEAD: f32 = 2000.0;
/// The softmax work on a score, as the K of a wgmma that takes as long.
const SCORE_DEPTH: usize = 200;
/// The share of dQaccum's saving that survives its waits and reductions: with dedicated warps on one panel and on two,
/// and without them.
const DEDICATED_DQ_YIELD: [f32; 2] = [0.7, 0.36];
const DQ_YIELD: f32 = 0.53;
/// The bytes that each element of dQaccum adds to the time: it is zeroed and read. The reductions hide behind the wgmmas.
const DQ_ACCUM_BYTES: usize = 9;
/// The share of a lone launch's part-filled last wave that a second launch would fill.
const LAST_WAVE_FILLED: f32 = 0.7;
/// With ordered additions: the share of that yield which their fences leave, how long after the one before a key tile can
/// start, and the most of a head that run at once.
const ORDERED_YIELD: f32 = 0.55;
const ORDERED_LAG: f32 = 3000.0;
const ORDERED_TILES: usize = 32;
/// Registers of a dedicated dQ thread: the preferred count, and the minimum.
const DQ_WARP_REGISTERS: [usize; 2] = [72, 64];
/// Scratch for each launch's partials, beyond one f32 copy of its gradients.
const PARTIAL_BYTES: usize = 15 << 20;

/// Widths of a block. The narrowest are for kernels that are short of registers.
const BACKWARD_WIDTHS: [usize; 6] = [128, 96, 64, 48, 32, NARROWEST];
const NARROWEST: usize = 16;
/// Registers for addresses, counters and the rows' state.
const BACKWARD_REGISTERS: usize = 28;

/// The registers of a consumer thread that computes `gradients`.
fn registers(config: &Config, kind: &Kind, gradients: Gradients) -> usize {
    let ([has_qk, has_vo], scores) = (gradients.wanted().map(usize::from), config.columns / 2);
    let accumulators = (kind.dim * has_qk + kind.value_dim * has_vo) / 2;
    let held = [kind.dim, kind.value_dim][..config.register_tiles].iter().sum::<usize>() / 4;
    let copies = 1 + has_qk * (1 + usize::from(kind.features.has_score_derivative()));
    // Rounded dS can mostly reuse the registers of the f32 one.
    let rounded = if config.stores_ds_first { 4 } else { scores / 2 };
    let extra = feature_registers(kind, scores) + config.bias_gradient.map_or(0, |_| 16);
    // In a pair's widest blocks, a window's second edge is what spills.
    let of_window = if config.paired && kind.features.bounds == Bounds::Both { config.columns / 16 } else { 0 };
    let block = if config.defers_dp {
        // The score program and dP take turns.
        ((copies - 1) * scores + extra).max(2 * scores + rounded)
    } else {
        copies * scores + rounded + extra
    };
    accumulators + held + block + of_window + BACKWARD_REGISTERS
}

/// `config` with the most producer registers that leave the consumers enough.
fn with_registers(config: Config, kind: &Kind) -> Option<Config> {
    let roles: &[_] = if config.paired { &[Gradients::Keys, Gradients::Values] } else { &[config.gradients()] };
    let granted =
        producer_registers(kind, config.warpgroups).map(|producer_registers| Config { producer_registers, ..config });
    // A pair's producer spills at the minimum if each of its lanes stages three columns' stats.
    let needs_preferred = config.paired && config.columns > 64;
    granted
        .into_iter()
        .take(if needs_preferred { 1 } else { 2 })
        .find(|config| roles.iter().all(|&role| registers(config, kind, role) <= config.consumer_registers()))
}

/// `config` with as many stages as fit. A second one for rows matters more than a third for columns.
fn with_stages(config: Config, chip: &Chip) -> Option<Config> {
    [(2, 4), (2, 3), (2, 2), (1, 3), (1, 2)]
        .into_iter()
        .map(|(row_stages, column_stages)| Config { row_stages, column_stages, ..config })
        .find(|config| config.shared_bytes() <= shared_budget(chip))
}

/// `config` with the widest block that fits.
fn widest(config: Config, kind: &Kind, chip: &Chip) -> Option<Config> {
    // When queries are the columns, each brings its stats, which need registers too.
    let most = config.side.pick(128, 96);
    BACKWARD_WIDTHS.into_iter().filter(|&columns| columns <= most && suits_mask(kind, columns)).find_map(|columns| {
        let config = Config { columns, ..config };
        with_stages(with_registers(config, kind).or((columns == NARROWEST).then_some(config))?, chip)
    })
}

/// The kernel whose rows are `side`. Its warpgroups are paired where that lets blocks be wide enough.
pub fn backward_config(
    kind: &Kind,
    chip: &Chip,
    side: Side,
    warpgroups: usize,
    bias_gradient: Option<BiasGradient>,
) -> Option<Config> {
    let Kind { element, dim, value_dim, features } = *kind;
    let plain = Config {
        element,
        dim,
        value_dim,
        side,
        warpgroups,
        paired: false,
        register_tiles: 0,
        producer_registers: producer_registers(kind, warpgroups)[0],
        columns: 0,
        column_stages: 0,
        row_stages: 0,
        dq_warps: None,
        stores_ds_first: false,
        defers_dp: false,
        mode: SchedulerMode::default(),
        bias_gradient,
        features,
    };
    let pair = Config { warpgroups: 2, paired: true, producer_registers: producer_registers(kind, 2)[0], ..plain };
    // A pair streams twice the bytes per key, which costs narrow heads more.
    let enough = if dim + value_dim > 256 { 48 } else { 32 };
    let is_enough = |config: &Config| side == Side::Queries || config.columns >= enough;
    widest(plain, kind, chip).filter(is_enough).or_else(|| widest(pair, kind, chip).filter(|_| side == Side::Keys))
}

/// The dK/dV kernel `keys` with dQaccum, if one fits and beats a separate launch for `queries`.
pub fn with_dq_accum(
    keys: &Config,
    kind: &Kind,
    sizes: &Sizes,
    [queries, of_keys]: &[Work; 2],
    chip: &Chip,
) -> Option<Config> {
    let (warpgroups, columns, width) = (dq_accum::GROUPS, dq_accum::QUERIES, kind.dim.next_multiple_of(PANEL));
    let config = |dq_warps, register_tiles, stores_ds_first| Config {
        warpgroups,
        columns,
        paired: false,
        register_tiles,
        dq_warps: Some(dq_warps),
        stores_ds_first,
        ..*keys
    };
    // From the fastest to the one that needs the fewest registers.
    let dedicated =
        (0..=2).rev().flat_map(|held| DQ_WARP_REGISTERS.map(|each| config(DqWarps::Dedicated(each), held, true)));
    let [fast, frugal] = [false, true].map(|stores_ds_first| config(DqWarps::Consumers, 0, stores_ds_first));
    let config = dedicated
        .chain([fast, frugal, Config { defers_dp: frugal.can_defer_dp(), ..frugal }])
        .filter(|_| width <= warpgroups * PANEL)
        .find_map(|config| with_stages(with_registers(config, kind)?, chip))?;

    // dQaccum's padding may use the scratch that partials are allowed.
    let key_copy = 4 * sizes.batch * sizes.keys * sizes.kv_heads * (sizes.dim + sizes.value_dim);
    let has_room = 4 * sizes.rows() * (width - sizes.dim) <= PARTIAL_BYTES.max(key_copy);
    let rows_each = sizes.rows() as f32 / chip.multiprocessors as f32;
    let saved =
        rows_each * queries.mean_seen * (2 * kind.dim + kind.value_dim + SCORE_DEPTH - width) as f32 / WGMMA_RATE;
    let spent = (sizes.rows() * width * DQ_ACCUM_BYTES) as f32 / MEMORY_RATE + LAUNCH_OVERHEAD;
    let spent = spent + LAST_WAVE_FILLED * last_wave_idle(&config, of_keys, chip);
    let is_dedicated = config.dq_warps != Some(DqWarps::Consumers);
    let saved = saved * if is_dedicated { DEDICATED_DQ_YIELD[config.dq_panels() - 1] } else { DQ_YIELD };
    let waiting = if kind.features.orders_dq { ordering_cycles(&config, sizes, queries)? } else { 0.0 };
    let saved = if kind.features.orders_dq { saved * ORDERED_YIELD } else { saved };
    (has_room && saved > spent + waiting).then_some(config)
}

/// The cycles that the mean SM idles in the last of several waves. Uneven tiles end together, and few are split.
fn last_wave_idle(config: &Config, work: &Work, chip: &Chip) -> f32 {
    let waves = work.tiles(config.tiling()) as f32 / chip.multiprocessors as f32;
    let idle = if config.features.has_equal_tiles() && waves > 1.0 { waves.ceil() - waves } else { 0.0 };
    idle * backward_tile_times(config, work)[0]
}

/// What it costs to add to dQaccum in order. `None` unless a query's key tiles are the first ones, without a gap.
fn ordering_cycles(config: &Config, sizes: &Sizes, queries: &Work) -> Option<f32> {
    let features = config.features;
    let has_order = features.mask.is_none() && features.bounds != Bounds::Both && features.batching != Batching::Packed;
    let tiles = queries.columns.div_ceil(config.tiling().rows).min(ORDERED_TILES);
    (has_order && sizes.rows() < 1 << 28).then_some(LAUNCH_OVERHEAD + tiles as f32 * ORDERED_LAG)
}

/// The cycles of a backward work tile: the mean, and the longest.
pub fn backward_tile_times(config: &Config, work: &Work) -> [f32; 2] {
    let [has_qk, has_vo] = config.gradients().wanted().map(usize::from);
    let depth = config.dim * (1 + has_qk) + config.value_dim * (has_qk + has_vo) + config.dq_panels() * PANEL;
    let step = (config.tiling().rows / WARPGROUP_ROWS) as f32 * wgmma_cycles(config.columns, depth) + STEP_LATENCY;
    work.steps(config.tiling()).map(|steps| steps * step + TILE_OVERHEAD[2 - config.row_stages])
}

/// Consumer warpgroups: one if even 64-row tiles leave no SM with two of them.
pub fn backward_groups(works: [&Work; 2], chip: &Chip) -> usize {
    let tiles = |work: &Work| work.sequences * work.heads * work.inner_heads * work.rows.div_ceil(WARPGROUP_ROWS);
    if tiles(works[0]) + tiles(works[1]) <= chip.multiprocessors as usize { 1 } else { 2 }
}

/// Splits work tiles that would outlast `fair_share`, an SM's share of the whole pass: first by heads, then by blocks.
/// `copy_bytes` is one part's scratch.
pub fn backward_parts(spec: &KernelSpec, work: &Work, fair_share: f32, copy_bytes: usize) -> [usize; 2] {
    let (longest, target) = (spec.longest, fair_share.max(REDUCTION_OVERHEAD));
    let parts = ((longest / target).ceil() as usize).min(1 + PARTIAL_BYTES / copy_bytes.max(1));
    // Each part is written and read again.
    let spent = REDUCTION_OVERHEAD + (2 * parts * copy_bytes) as f32 / MEMORY_RATE;
    if parts < 2 || longest < 1.25 * target + spent {
        return [1, 1];
    }
    let head_parts = work.inner_heads.div_ceil(work.inner_heads.div_ceil(parts));
    [head_parts, (parts / head_parts).clamp(1, work.columns.div_ceil(spec.tiling.columns))]
}
