//! The tiles of the Hopper backward kernel, its way to dq, and the splitting of long tiles.

use undivided_core::attention::Sizes;
use undivided_ptx::hopper::GROUP_ROWS;

use super::{
    PRODUCT_RATE, STEP_LATENCY, TILE_OVERHEAD, feature_registers, mover_registers, product_cycles, shared_budget,
    suits_mask,
};
use crate::kernels::hopper::pipeline::worker_registers;
use crate::kernels::hopper::{backward, query_sums};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::Scheme;
use crate::kernels::plain::query_sums::PANEL;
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
/// What is left of the products that adding up dq saves, after its own waits and additions: with one panel, and two.
const QUERY_SUMS_YIELD: [f32; 2] = [0.4, 0.8];
/// Scratch for each side's partial sums, beyond one f32 copy of its gradients.
const PARTIAL_SUM_BYTES: usize = 15 << 20;

/// Widths of a block. The narrowest are for kernels that are short of registers.
const BACKWARD_WIDTHS: [usize; 6] = [128, 96, 64, 48, 32, NARROWEST];
const NARROWEST: usize = 16;
/// Registers for addresses, counters and the rows' state.
const BACKWARD_REGISTERS: usize = 28;

/// If computing threads can have `registers`, what that leaves the movers.
fn grants(kind: &Kind, groups: usize, registers: usize) -> Option<usize> {
    mover_registers(kind, groups).into_iter().find(|&movers| registers <= worker_registers(groups, movers))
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
