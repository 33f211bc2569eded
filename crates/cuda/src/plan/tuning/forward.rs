//! The tiles of the Hopper forward kernel.

use std::cell::Cell;

use super::{feature_registers, producer_registers, shared_budget, suits_mask, wgmma_cycles};
use crate::kernels::hopper::forward::row_sum::RowSum;
use crate::kernels::hopper::forward::{self, Elements, KvLayout, Scheduler};
use crate::kernels::hopper::roles::{consumer_registers, launch_registers};
use crate::kernels::parts::Features;
use crate::kernels::parts::geometry::Batching;
use crate::plan::Chip;
use crate::plan::problem::Kind;
use crate::plan::schedule::{StreamKWaves, Work};

/// What a warpgroup's softmax takes.
struct SoftmaxCost {
    /// For each column, as its share of the exponential and arithmetic units.
    share: f32,
    /// For each column and once, from the end of its wgmmas to the start of the next: alone, and beside another
    /// warpgroup's wgmmas.
    latencies: [[f32; 2]; 2],
    /// What other warpgroups cannot hide of a step.
    overhead: f32,
}

const WITH_ONES: SoftmaxCost = SoftmaxCost { share: 5.3, latencies: [[4.0, 130.0], [7.2, 200.0]], overhead: 60.0 };
const WITHOUT_ONES: SoftmaxCost = SoftmaxCost { share: 5.8, latencies: [[6.0, 300.0], [8.5, 300.0]], overhead: 150.0 };
/// Changing tiles: once, for each column of each warpgroup's output, and if the next Q must wait for its buffer.
const TILE_CHANGE: f32 = 300.0;
const COLUMN_STORE: f32 = 6.0;
const Q_WAIT: f32 = 2000.0;
/// Saving a stream-K tile and restoring another. Without a whole wave before, all blocks also start on different keys,
/// which come from memory at once.
const STREAM_K_OVERHEADS: [f32; 2] = [6500.0, 2000.0];

/// Widths of a block. Wider ones gain nothing; the narrowest are for kernels that are short of registers.
const WIDTHS: [usize; 8] = [128, 112, 96, 80, 64, 48, 32, 16];
/// Wider values have no room for columns of ones, and their wgmmas hide the threads' own additions.
pub const WIDEST_WITH_ONES: usize = 192;
/// Registers for addresses, counters and the rows' state.
const FORWARD_REGISTERS: usize = 32;
/// A flush of two-level accumulation has some of the outer sums in registers, beside a whole step's.
pub const FLUSH_REGISTERS: usize = 14;
/// ptxas refuses a wgmma unless its accumulator and this many more fit the registers of the launch, before `setmaxnreg`.
const WGMMA_REGISTERS: usize = 30;

/// Speculation gains 4% at dim 64 and 2% at 96. From 128 on it gains nothing, and its branches cost peaked rows 4%.
pub fn speculates(dim: usize, value_dim: usize) -> bool {
    dim + value_dim <= 192
}

/// The best use of registers and shared memory for these tiles, if they fit at all.
fn forward_config(
    kind: &Kind,
    chip: &Chip,
    warpgroups: usize,
    keys: usize,
    row_sum: Option<RowSum>,
) -> Option<forward::Config> {
    let Kind { element, dim, value_dim, features } = *kind;
    let registers = value_dim / 2 + keys / 2 + keys / 4 + feature_registers(kind, keys / 2) + FORWARD_REGISTERS;
    let registers = registers + features.flush_interval.map_or(0, |_| FLUSH_REGISTERS);
    let producer_registers = producer_registers(kind, warpgroups)[0];
    let queries_in_registers = consumer_registers(warpgroups, producer_registers).checked_sub(registers)? >= dim / 4;
    // A second stage of Q matters more than a third of K and V.
    [(2, 3), (2, 2), (1, 2)]
        .into_iter()
        .map(|(query_stages, key_stages)| forward::Config {
            elements: Elements::all(element),
            scheduler: Scheduler::WholeTiles,
            kv: KvLayout::Tensors,
            dim,
            value_dim,
            warpgroups,
            producer_registers,
            keys,
            key_stages,
            query_stages,
            queries_in_registers,
            row_sum,
            speculates: row_sum.is_some() && speculates(dim, value_dim),
            writes_lse: true,
            features,
        })
        .filter(|config| config.accumulator_columns() / 2 + WGMMA_REGISTERS <= launch_registers(warpgroups))
        .find(|config| config.has_room_for_output() && config.shared_bytes() <= shared_budget(chip))
}

/// A wgmma that reads both operands from shared memory is no faster than one of 80 columns.
fn score_cycles(columns: usize, depth: usize, left_in_registers: bool) -> f32 {
    wgmma_cycles(if left_in_registers { columns } else { columns.max(40 + columns / 2) }, depth)
}

fn forward_step(config: &forward::Config) -> f32 {
    if config.is_8_bit() {
        return super::eight_bit::STEP_CYCLES;
    }
    let (warpgroups, keys, has_ones) =
        (config.warpgroups as f32, config.keys as f32, config.row_sum == Some(RowSum::Ones));
    let wgmmas = score_cycles(config.keys, config.dim, config.queries_in_registers)
        + wgmma_cycles(config.keys, config.value_dim + if has_ones { RowSum::COLUMNS } else { 0 });
    let softmax = if has_ones { WITH_ONES } else { WITHOUT_ONES };
    let [each, once] = softmax.latencies[usize::from(config.warpgroups > 1)];
    (wgmmas + keys * each + once).max(warpgroups * wgmmas.max(keys * softmax.share) + softmax.overhead)
}

fn tile_change(config: &forward::Config) -> f32 {
    TILE_CHANGE
        + COLUMN_STORE * (config.warpgroups * config.value_dim) as f32
        + if config.query_stages == 1 { Q_WAIT } else { 0.0 }
}

/// The time of a forward launch, and its stream-K waves if they pay.
pub fn forward_time(config: &forward::Config, work: &Work, blocks: usize) -> (f32, Option<StreamKWaves>) {
    let (tiles, step, change) = (work.tiles(config.tiling()), forward_step(config), tile_change(config));
    let steps = work.steps(config.tiling());
    let [mean, longest] = steps.map(|steps| steps * step + change);
    if !config.features.has_equal_tiles() && (mean < longest || config.features.batching != Batching::Dense) {
        return (longest.max((tiles as f32 / blocks as f32 + 0.25) * mean), None);
    }
    let whole = tiles.div_ceil(blocks) as f32 * mean;
    let waves = StreamKWaves::new(tiles, steps[0] as usize, blocks).filter(|_| config.features.allows_stream_k());
    let with_stream_k = waves.map_or(whole, |waves| {
        let run = (waves.run + usize::from(waves.longer_runs > 0)) as f32;
        let stream_k = STREAM_K_OVERHEADS[waves.whole_waves.min(1)];
        waves.whole_waves as f32 * mean + run * step + (run / steps[0] + 1.0).ceil() * change + stream_k
    });
    if with_stream_k < whole { (with_stream_k, waves) } else { (whole, None) }
}

/// The blocks whose first tile is fixed, which spares them a microsecond. If the last blocks must wait for another
/// kernel's SMs, their fixed tiles end the launch: harmless where tiles are equal, but uneven ones start with the
/// longest. Collectives hold at most a quarter of the chip.
pub fn assigned_blocks(features: &Features, blocks: usize) -> usize {
    if features.has_equal_tiles() { blocks } else { blocks * 3 / 4 }
}

pub type ForwardChoice = Option<(forward::Config, Option<StreamKWaves>)>;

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
    // Dropout changes P after its row sum.
    let row_sum = if kind.value_dim <= WIDEST_WITH_ONES { RowSum::Ones } else { RowSum::Additions };
    let row_sum = (!kind.features.dropout).then_some(row_sum);
    let fitting = |warpgroups| {
        let widths = WIDTHS.into_iter().filter(|&keys| suits_mask(kind, keys));
        // Each further width is one more kernel to compile, for less and less.
        widths.filter_map(move |keys| forward_config(kind, chip, warpgroups, keys, row_sum)).take(5)
    };
    let timed = |config| (config, forward_time(&config, work, chip.multiprocessors as usize));
    // Tiles of 192 rows would straddle a block mask's rows.
    let most_warpgroups = if kind.features.may_have_block_mask() { 2 } else { 3 };
    let best = (1..=most_warpgroups).flat_map(fitting).map(timed).min_by(|a, b| a.1.0.total_cmp(&b.1.0));
    best.map(|(config, (_, waves))| (config, waves))
}
