//! The tiles of the Hopper forward kernel.

use std::cell::Cell;

use super::{
    STEP_LATENCY, TILE_OVERHEAD, feature_registers, mover_registers, product_cycles, shared_budget, suits_mask,
};
use crate::kernels::hopper::forward;
use crate::kernels::hopper::pipeline::worker_registers;
use crate::kernels::parts::geometry::Batching;
use crate::plan::Chip;
use crate::plan::problem::Kind;
use crate::plan::schedule::{SharedWaves, Work};

/// A warpgroup's softmax, for each column: as its share of the exponential and arithmetic units, and from start to
/// end when it has them alone.
const SOFTMAX_SHARE: f32 = 5.0;
const SOFTMAX_LATENCY: f32 = 10.0;
/// What other warpgroups cannot hide of a step's latency.
const STEP_OVERHEAD: f32 = 350.0;
/// Saving a shared tile and restoring another.
const HANDOVER_OVERHEAD: f32 = 2500.0;

/// Widths of a block. Wider ones gain nothing; the narrowest are for kernels that are short of registers.
const WIDTHS: [usize; 8] = [128, 112, 96, 80, 64, 48, 32, 16];
/// Registers for addresses, counters and the rows' state.
const FORWARD_REGISTERS: usize = 32;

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
