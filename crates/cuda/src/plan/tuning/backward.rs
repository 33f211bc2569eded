//! The tiles of the Hopper backward kernel, its way to dq, and the splitting of long tiles.

use undivided_core::attention::Sizes;
use undivided_ptx::hopper::WARPGROUP_ROWS;

use super::{
    STEP_LATENCY, TILE_OVERHEAD, WGMMA_RATE, feature_registers, producer_registers, shared_budget, suits_mask,
    wgmma_cycles,
};
use crate::kernels::helpers::dq_convert::PANEL;
use crate::kernels::hopper::backward::Config;
use crate::kernels::hopper::backward::query_sums::{self, Adders};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::{Bounds, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::Scheme;
use crate::plan::Chip;
use crate::plan::backward::Outline;
use crate::plan::problem::Kind;
use crate::plan::schedule::Work;

/// The launches that sum a split tile's parts.
const SUM_OVERHEAD: f32 = 7000.0;
/// Bytes of global memory in a cycle, for the whole chip.
const MEMORY_RATE: f32 = 1700.0;
/// One more small launch.
const LAUNCH_OVERHEAD: f32 = 2000.0;
/// What a score's exponential and the like cost, as the depth of a product that takes as long.
const SCORE_DEPTH: usize = 200;
/// What is left of the work that adding up dq saves, after its own waits and additions: where adders apart
/// take a single panel, and otherwise.
const QUERY_SUMS_YIELD: [f32; 2] = [0.7, 0.45];
/// What adders would like, and the fewest that do.
const ADDER_REGISTERS: [usize; 2] = [72, 64];
/// Scratch for each side's partial sums, beyond one f32 copy of its gradients.
const PARTIAL_SUM_BYTES: usize = 15 << 20;

/// Widths of a block. The narrowest are for kernels that are short of registers.
const BACKWARD_WIDTHS: [usize; 6] = [128, 96, 64, 48, 32, NARROWEST];
const NARROWEST: usize = 16;
/// Registers for addresses, counters and the rows' state.
const BACKWARD_REGISTERS: usize = 28;

/// What a thread needs in a group that finds `gradients`.
fn registers(config: &Config, kind: &Kind, gradients: Gradients) -> usize {
    let ([has_first, has_second], scores) = (gradients.wanted().map(usize::from), config.columns / 2);
    let sums = (kind.dim * has_first + kind.value_dim * has_second) / 2;
    let held = [kind.dim, kind.value_dim][..config.held_tiles].iter().sum::<usize>() / 4;
    let copies = 1 + has_first * (1 + usize::from(kind.features.softcap));
    // The rounded scores can mostly take the place of the others.
    let rounded = if config.shares_first { 4 } else { scores / 2 };
    let extra = feature_registers(kind, scores) + config.bias_gradient.map_or(0, |_| 16);
    // In a pair's widest blocks, a window's second edge is what spills.
    let of_window = if config.paired && kind.features.bounds == Bounds::Both { config.columns / 16 } else { 0 };
    sums + held + copies * scores + rounded + extra + of_window + BACKWARD_REGISTERS
}

/// `config` with what is left for the movers, if its computing threads have the registers that they need.
fn with_registers(config: Config, kind: &Kind) -> Option<Config> {
    let roles: &[_] = if config.paired { &[Gradients::Keys, Gradients::Values] } else { &[config.gradients()] };
    let granted =
        producer_registers(kind, config.groups).map(|producer_registers| Config { producer_registers, ..config });
    granted
        .into_iter()
        .find(|config| roles.iter().all(|&role| registers(config, kind, role) <= config.consumer_registers()))
}

/// `config` with as many buffers as fit. A second one for rows matters more than a third for columns.
fn with_stages(config: Config, chip: &Chip) -> Option<Config> {
    [(2, 4), (2, 3), (2, 2), (1, 3), (1, 2)]
        .into_iter()
        .map(|(row_stages, column_stages)| Config { row_stages, column_stages, ..config })
        .find(|config| config.shared_bytes() <= shared_budget(chip))
}

/// `config` with the widest block that fits.
fn widest(config: Config, kind: &Kind, chip: &Chip) -> Option<Config> {
    // On the keys' side each column brings its terms, which need registers too.
    let most = config.side.pick(128, 96);
    BACKWARD_WIDTHS.into_iter().filter(|&columns| columns <= most && suits_mask(kind, columns)).find_map(|columns| {
        let config = Config { columns, ..config };
        with_stages(with_registers(config, kind).or((columns == NARROWEST).then_some(config))?, chip)
    })
}

/// The kernel for one side. Its groups are paired where that lets blocks be wide enough.
pub fn backward_config(
    kind: &Kind,
    chip: &Chip,
    side: Side,
    groups: usize,
    bias_gradient: Option<BiasGradient>,
) -> Option<Config> {
    let Kind { element, dim, value_dim, features } = *kind;
    let plain = Config {
        element,
        dim,
        value_dim,
        side,
        groups,
        paired: false,
        held_tiles: 0,
        producer_registers: producer_registers(kind, groups)[0],
        columns: 0,
        column_stages: 0,
        row_stages: 0,
        adders: None,
        shares_first: false,
        scheme: Scheme::default(),
        bias_gradient,
        features,
    };
    let pair = Config { groups: 2, paired: true, producer_registers: producer_registers(kind, 2)[0], ..plain };
    // A pair streams twice as much, which narrow heads feel more.
    let enough = if dim + value_dim > 256 { 48 } else { 32 };
    let is_enough = |config: &Config| side == Side::Queries || config.columns >= enough;
    widest(plain, kind, chip).filter(is_enough).or_else(|| widest(pair, kind, chip).filter(|_| side == Side::Keys))
}

/// The kernel that also adds up dq, in place of `keys`: if one fits, and beats a launch for `queries`.
pub fn take_over_queries(keys: &Config, kind: &Kind, sizes: &Sizes, queries: &Work, chip: &Chip) -> Option<Config> {
    let (groups, columns, width) = (query_sums::GROUPS, query_sums::QUERIES, kind.dim.next_multiple_of(PANEL));
    let config = |adders, held_tiles, shares_first| Config {
        groups,
        columns,
        paired: false,
        held_tiles,
        adders: Some(adders),
        shares_first,
        ..*keys
    };
    // From the fastest to what needs the fewest registers.
    let apart = (0..=2).rev().flat_map(|held| ADDER_REGISTERS.map(|each| config(Adders::Apart(each), held, true)));
    let candidates = apart.chain([false, true].map(|shares_first| config(Adders::Workers, 0, shares_first)));
    let config = candidates
        .filter(|_| width <= groups * PANEL)
        .find_map(|config| with_stages(with_registers(config, kind)?, chip))?;

    // The padding of the sums may take the scratch that partial sums leave.
    let key_copy = 4 * sizes.batch * sizes.keys * sizes.kv_heads * (sizes.dim + sizes.value_dim);
    let has_room = 4 * sizes.rows() * (width - sizes.dim) <= PARTIAL_SUM_BYTES.max(key_copy);
    let rows_each = sizes.rows() as f32 / chip.multiprocessors as f32;
    let saved =
        rows_each * queries.mean_seen * (2 * kind.dim + kind.value_dim + SCORE_DEPTH - width) as f32 / WGMMA_RATE;
    // The sums are cleared, read and written by the additions, and read again.
    let spent = (sizes.rows() * width * 16) as f32 / MEMORY_RATE + LAUNCH_OVERHEAD;
    let is_swift = width == PANEL && config.adders != Some(Adders::Workers);
    let pays = saved * QUERY_SUMS_YIELD[usize::from(!is_swift)] > spent;
    (has_room && pays).then_some(config)
}

/// The time of one of a backward launch's tiles: on average, and at most.
pub fn backward_tile_times(config: &Config, work: &Work) -> [f32; 2] {
    let [has_first, has_second] = config.gradients().wanted().map(usize::from);
    let depth =
        config.dim * (1 + has_first) + config.value_dim * (has_first + has_second) + config.sum_panels() * PANEL;
    let step = (config.tiling().rows / WARPGROUP_ROWS) as f32 * wgmma_cycles(config.columns, depth) + STEP_LATENCY;
    work.steps(config.tiling()).map(|steps| steps * step + TILE_OVERHEAD[2 - config.row_stages])
}

/// Warpgroups for the backward pass: one, if even such small tiles leave no multiprocessor with two.
pub fn backward_groups(works: [&Work; 2], chip: &Chip) -> usize {
    let tiles = |work: &Work| work.sequences * work.heads * work.walks * work.rows.div_ceil(WARPGROUP_ROWS);
    if tiles(works[0]) + tiles(works[1]) <= chip.multiprocessors as usize { 1 } else { 2 }
}

/// Splits tiles that would outlast `fair_share`, a multiprocessor's share of the whole pass: first by heads, then by
/// blocks. `copy_bytes` is one part's scratch.
pub fn backward_parts(outline: &Outline, work: &Work, fair_share: f32, copy_bytes: usize) -> [usize; 2] {
    let (longest, target) = (outline.longest, fair_share.max(SUM_OVERHEAD));
    let parts = ((longest / target).ceil() as usize).min(1 + PARTIAL_SUM_BYTES / copy_bytes.max(1));
    // Each part is written and read again.
    let spent = SUM_OVERHEAD + (2 * parts * copy_bytes) as f32 / MEMORY_RATE;
    if parts < 2 || longest < 1.25 * target + spent {
        return [1, 1];
    }
    let head_parts = work.walks.div_ceil(work.walks.div_ceil(parts));
    [head_parts, (parts / head_parts).clamp(1, work.columns.div_ceil(outline.tiling.columns))]
}
