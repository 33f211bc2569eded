//! The model of the chip from which tiles and schedules are chosen. Times are cycles of one multiprocessor.

use std::cell::Cell;

use undivided_core::attention::Sizes;
use undivided_ptx::hopper::GROUP_ROWS;
use undivided_ptx::{Float, SharedMemory};

use super::Chip;
use super::backward::Outline;
use super::problem::Kind;
use super::schedule::{SharedWaves, Work};
use crate::kernels::hopper::pipeline::worker_registers;
use crate::kernels::hopper::{backward, forward, query_sums};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::geometry::Batching;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::Scheme;
use crate::kernels::parts::score_tensor::Access;
use crate::kernels::plain::query_sums::PANEL;

/// Multiply-adds of 16-bit elements in a cycle.
const PRODUCT_RATE: f32 = 2048.0;
/// A warpgroup's softmax, for each column: as its share of the exponential and arithmetic units, and from start to
/// end when it has them alone.
const SOFTMAX_SHARE: f32 = 5.0;
const SOFTMAX_LATENCY: f32 = 10.0;
/// Barriers and the tensor cores' pipeline: what a step costs a lone warpgroup, and what others cannot hide.
const STEP_LATENCY: f32 = 300.0;
const STEP_OVERHEAD: f32 = 350.0;
/// Changing tiles, with a second buffer for rows and without.
const TILE_OVERHEAD: [f32; 2] = [700.0, 3500.0];
/// Saving a shared tile and restoring another.
const HANDOVER_OVERHEAD: f32 = 2500.0;
/// The steps by which a run must exceed a tile, so that no block waits for its neighbour's handover.
pub const HANDOVER_STEPS: usize = 2;
/// The launches that sum a split tile's parts.
const SUM_OVERHEAD: f32 = 7000.0;
/// Bytes of global memory in a cycle, for the whole chip.
const MEMORY_RATE: f32 = 1700.0;
/// One more small launch.
const LAUNCH_OVERHEAD: f32 = 2000.0;
/// What is left of the products that adding up dq saves, after its own waits and additions: with one panel, and two.
const QUERY_SUMS_YIELD: [f32; 2] = [0.4, 0.8];
/// Scratch for each side's partial sums, beyond one f32 copy of its gradients.
const PARTIAL_SUM_BYTES: usize = 15 << 20;

/// Widths of a block. Wider ones gain nothing; the narrowest are for kernels that are short of registers.
const WIDTHS: [usize; 8] = [128, 112, 96, 80, 64, 48, 32, 16];
const BACKWARD_WIDTHS: [usize; 6] = [128, 96, 64, 48, 32, NARROWEST];
const NARROWEST: usize = 16;
/// Registers for addresses, counters and the rows' state.
const FORWARD_REGISTERS: usize = 32;
const BACKWARD_REGISTERS: usize = 28;

/// The streamed tokens of a section stay within this, which leaves L2 room for the tiles passing through.
pub fn section_bytes(chip: &Chip) -> usize {
    chip.l2_bytes as usize * 5 / 8
}

/// The fewest tiles in a section of uneven ones: about one for each multiprocessor.
pub fn section_tiles(chip: &Chip) -> usize {
    chip.multiprocessors as usize * 15 / 16
}

/// The registers that movers would like, and the fewest that do. Searching sequences and masks takes the most.
fn mover_registers(kind: &Kind, groups: usize) -> [usize; 2] {
    let features = kind.features;
    match (features.batching, features.mask) {
        (Batching::Packed, _) | (_, Some(_)) => [56; 2],
        _ if groups == 3 => [32; 2],
        (Batching::Dense, None) if feature_registers(kind, 0) == 0 => [40, 24],
        _ => [40; 2],
    }
}

/// If computing threads can have `registers`, what that leaves the movers.
fn grants(kind: &Kind, groups: usize, registers: usize) -> Option<usize> {
    mover_registers(kind, groups).into_iter().find(|&movers| registers <= worker_registers(groups, movers))
}

fn shared_budget(chip: &Chip) -> usize {
    SharedMemory::MOST_BYTES.min(chip.shared_bytes as usize)
}

/// What features add to a thread's registers, with `scores` of its own in a block.
pub fn feature_registers(kind: &Kind, scores: usize) -> usize {
    let features = kind.features;
    let bias = features
        .bias
        .map_or(0, |bias| if matches!(bias, (Float::Half(_), Access::Pairs)) { scores / 2 + 8 } else { scores + 16 });
    let mask = features.mask.map_or(0, |access| if access == Access::Pairs { 16 } else { scores.max(16) });
    let of_scores = 6 * usize::from(features.scales_first || features.sinks.is_some());
    of_scores + bias.max(mask) + 16 * usize::from(features.dropout) + 8 * usize::from(features.alibi.is_some())
}

/// With a mask, blocks that match its table's are skipped more often.
fn suits_mask(kind: &Kind, width: usize) -> bool {
    kind.features.mask.is_none() || width.is_power_of_two()
}

/// The best use of registers and shared memory for these tiles, if they fit at all.
pub fn forward_config(kind: &Kind, chip: &Chip, groups: usize, keys: usize) -> Option<forward::Config> {
    let Kind { element, dim, value_dim, features } = *kind;
    let registers = value_dim / 2 + keys / 2 + keys / 4 + feature_registers(kind, keys / 2) + FORWARD_REGISTERS;
    let mover_registers = mover_registers(kind, groups)[0];
    let queries_in_registers = worker_registers(groups, mover_registers).checked_sub(registers)? >= dim / 4;
    // A second buffer of queries matters more than a third of keys.
    [(2, 3), (2, 2), (1, 2)]
        .into_iter()
        .map(|(query_stages, key_stages)| forward::Config {
            element,
            dim,
            value_dim,
            groups,
            mover_registers,
            keys,
            key_stages,
            query_stages,
            queries_in_registers,
            features,
        })
        .find(|config| config.shared_bytes() <= shared_budget(chip))
}

fn product_cycles(columns: usize, depth: usize) -> f32 {
    (GROUP_ROWS * columns * depth) as f32 / PRODUCT_RATE
}

/// A product that reads both operands from shared memory is no faster than one of 80 columns.
fn score_cycles(columns: usize, depth: usize, left_in_registers: bool) -> f32 {
    product_cycles(if left_in_registers { columns } else { columns.max(40 + columns / 2) }, depth)
}

fn forward_step(config: &forward::Config) -> f32 {
    let (groups, keys) = (config.groups as f32, config.keys as f32);
    let scores = score_cycles(config.keys, config.dim, config.queries_in_registers);
    let values = product_cycles(config.keys, config.value_dim);
    let alone = scores + values.max(keys * SOFTMAX_LATENCY) + STEP_LATENCY;
    alone.max(groups * (scores + values).max(keys * SOFTMAX_SHARE) + STEP_OVERHEAD)
}

/// The time of a forward launch, and its shared waves if they pay.
pub fn forward_time(config: &forward::Config, work: &Work, blocks: usize) -> (f32, Option<SharedWaves>) {
    let (tiles, step, change) =
        (work.tiles(config.tiling()), forward_step(config), TILE_OVERHEAD[2 - config.query_stages]);
    let steps = work.steps(config.tiling());
    let [mean, longest] = steps.map(|steps| steps * step + change);
    if !config.features.has_equal_tiles() && (mean < longest || config.features.batching != Batching::Dense) {
        return (longest.max((tiles as f32 / blocks as f32 + 0.25) * mean), None);
    }
    let whole = tiles.div_ceil(blocks) as f32 * mean;
    let waves = SharedWaves::new(tiles, steps[0] as usize, blocks).filter(|_| config.features.has_equal_tiles());
    let shared = waves.map_or(whole, |waves| {
        let run = (waves.run + usize::from(waves.longer_runs > 0)) as f32;
        waves.whole_waves as f32 * mean + run * step + (run / steps[0] + 1.0).ceil() * change + HANDOVER_OVERHEAD
    });
    if shared < whole { (shared, waves) } else { (whole, None) }
}

pub type ForwardChoice = Option<(forward::Config, Option<SharedWaves>)>;

/// The fastest tiles for `work`, by the model.
pub fn choose_forward(kind: &Kind, work: &Work, chip: &Chip) -> ForwardChoice {
    // The search takes half as long as a launch, and a model's layers ask the same.
    type Question = (Kind, Work, Chip);
    thread_local!(static LAST: Cell<Option<(Question, ForwardChoice)>> = const { Cell::new(None) });
    let question = (*kind, *work, *chip);
    let known = LAST.get().filter(|(last, _)| *last == question);
    let choice = known.map_or_else(|| search_forward(kind, work, chip), |(_, choice)| choice);
    LAST.set(Some((question, choice)));
    choice
}

fn search_forward(kind: &Kind, work: &Work, chip: &Chip) -> ForwardChoice {
    let fitting = |groups| {
        let widths = WIDTHS.into_iter().filter(|&keys| suits_mask(kind, keys));
        // Each further width is one more kernel to compile, for less and less.
        widths.filter_map(move |keys| forward_config(kind, chip, groups, keys)).take(5)
    };
    let timed = |config| (config, forward_time(&config, work, chip.multiprocessors as usize));
    let best = (1..=3).flat_map(fitting).map(timed).min_by(|a, b| a.1.0.total_cmp(&b.1.0));
    best.map(|(config, (_, waves))| (config, waves))
}

/// The launches on the keys' side: dk and dv go together where both fit beside a useful block.
pub fn key_launches(kind: &Kind, chip: &Chip, bias_gradient: Option<BiasGradient>) -> &'static [Gradients] {
    match backward_config(kind, chip, Gradients::KeysAndValues, 2, bias_gradient) {
        Some(config) if config.columns >= 32 => &[Gradients::KeysAndValues],
        _ => &[Gradients::Keys, Gradients::Values],
    }
}

fn backward_registers(kind: &Kind, gradients: Gradients, columns: usize, bias_gradient: Option<BiasGradient>) -> usize {
    let ([has_first, has_second], scores) = (gradients.wanted().map(usize::from), columns / 2);
    let sums = (kind.dim * has_first + kind.value_dim * has_second) / 2;
    let copies = 1 + has_first * (1 + usize::from(kind.features.softcap));
    let extra = feature_registers(kind, scores) + bias_gradient.map_or(0, |_| 16);
    sums + copies * scores + scores / 2 + extra + BACKWARD_REGISTERS
}

/// `config` with as many buffers as fit. A second one for rows matters more than a third for columns.
fn with_stages(config: backward::Config, chip: &Chip) -> Option<backward::Config> {
    [(2, 4), (2, 3), (2, 2), (1, 3), (1, 2)]
        .into_iter()
        .map(|(row_stages, column_stages)| backward::Config { row_stages, column_stages, ..config })
        .find(|config| config.shared_bytes() <= shared_budget(chip))
}

/// The widest block that fits.
pub fn backward_config(
    kind: &Kind,
    chip: &Chip,
    gradients: Gradients,
    groups: usize,
    bias_gradient: Option<BiasGradient>,
) -> Option<backward::Config> {
    let Kind { element, dim, value_dim, features } = *kind;
    let config = |columns: usize| {
        let granted = grants(kind, groups, backward_registers(kind, gradients, columns, bias_gradient));
        let config = backward::Config {
            element,
            dim,
            value_dim,
            gradients,
            groups,
            mover_registers: granted.or((columns == NARROWEST).then_some(mover_registers(kind, groups)[0]))?,
            columns,
            column_stages: 0,
            row_stages: 0,
            sums_queries: false,
            scheme: Scheme { staggered: true, ..Scheme::default() },
            bias_gradient,
            features,
        };
        with_stages(config, chip)
    };
    // On the keys' side each column brings its terms, which need registers too.
    let widest = gradients.side().pick(128, 96);
    BACKWARD_WIDTHS.into_iter().filter(|&columns| columns <= widest && suits_mask(kind, columns)).find_map(config)
}

/// Makes `config`, of the keys' side, add up dq as well, if it can and that beats a launch for `queries`.
pub fn take_over_queries(
    config: &mut backward::Config,
    kind: &Kind,
    sizes: &Sizes,
    queries: &Work,
    chip: &Chip,
) -> bool {
    let (columns, width) = (query_sums::QUERIES, kind.dim.next_multiple_of(PANEL));
    let can = config.gradients == Gradients::KeysAndValues && config.groups == query_sums::GROUPS && width <= 2 * PANEL;
    // The padding of the sums may take the scratch that partial sums leave.
    let key_copy = 4 * sizes.batch * sizes.keys * sizes.key_heads * (sizes.dim + sizes.value_dim);
    let has_room = 4 * sizes.rows() * (width - sizes.dim) <= PARTIAL_SUM_BYTES.max(key_copy);
    let rows_each = sizes.rows() as f32 / chip.multiprocessors as f32;
    let saved = rows_each * queries.mean_seen * ((2 * kind.dim + kind.value_dim) as f32 - width as f32) / PRODUCT_RATE;
    // The sums are cleared, read and written by the additions, and read again.
    let spent = (sizes.rows() * width * 16) as f32 / MEMORY_RATE + LAUNCH_OVERHEAD;
    let registers = backward_registers(kind, config.gradients, columns, config.bias_gradient);
    let granted = grants(kind, config.groups, registers)
        .filter(|_| can && has_room && saved * QUERY_SUMS_YIELD[width / PANEL - 1] > spent);
    let adding = granted.and_then(|mover_registers| {
        with_stages(backward::Config { columns, mover_registers, sums_queries: true, ..*config }, chip)
    });
    *config = adding.unwrap_or(*config);
    adding.is_some()
}

/// The time of one of a backward launch's tiles: on average, and at most.
pub fn backward_tile_times(config: &backward::Config, work: &Work) -> [f32; 2] {
    let [has_first, has_second] = config.gradients.wanted().map(usize::from);
    let depth =
        config.dim * (1 + has_first) + config.value_dim * (has_first + has_second) + config.sum_panels() * PANEL;
    let step = config.groups as f32 * product_cycles(config.columns, depth) + STEP_LATENCY;
    work.steps(config.tiling()).map(|steps| steps * step + TILE_OVERHEAD[2 - config.row_stages])
}

/// Warpgroups for the backward pass: one, if even such small tiles leave no multiprocessor with two.
pub fn backward_groups(works: [&Work; 2], chip: &Chip) -> usize {
    let tiles = |work: &Work| work.sequences * work.heads * work.walks * work.rows.div_ceil(GROUP_ROWS);
    if tiles(works[0]) + tiles(works[1]) <= chip.multiprocessors as usize { 1 } else { 2 }
}

/// Splits tiles that would outlast `fair_share`, a multiprocessor's share of the whole pass: first by heads, then by
/// blocks. `copy_bytes` is one part's scratch.
pub fn backward_parts(outline: &Outline, work: &Work, fair_share: f32, copy_bytes: usize) -> [usize; 2] {
    let (longest, target) = (outline.longest, fair_share.max(SUM_OVERHEAD));
    let parts = ((longest / target).ceil() as usize).min(1 + PARTIAL_SUM_BYTES / copy_bytes.max(1));
    if parts < 2 || longest < 1.25 * target + SUM_OVERHEAD {
        return [1, 1];
    }
    let head_parts = work.walks.div_ceil(work.walks.div_ceil(parts));
    [head_parts, (parts / head_parts).clamp(1, work.columns.div_ceil(outline.tiling.columns))]
}
