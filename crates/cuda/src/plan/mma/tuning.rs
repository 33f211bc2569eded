//! The model from which the mma kernels' tiles are chosen. Times are cycles of one multiprocessor of an H100; on
//! cards with slower products, loads matter less and the same tiles do no harm.

use std::ops::Range;

use undivided_ptx::{Accumulator, Float};

use crate::kernels::mma::{Team, backward, forward};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::schedule::Scheme;
use crate::plan::Chip;
use crate::plan::problem::{Kind, MAX_SLICE};
use crate::plan::schedule::Work;
use crate::plan::tuning::{RESERVED_BYTES, feature_registers, shared_room};

/// Blocks for each multiprocessor, with packed sequences. Each block reads all lengths, so there must be a limit.
pub const PACKED_BLOCKS: usize = 32;

/// One instruction of the tensor cores, and one load of four matrices from shared memory.
const PRODUCT_CYCLES: f32 = 1.6;
const LOAD_CYCLES: f32 = 4.0;
/// Bytes that copies and atomic additions move in a cycle.
const COPY_RATE: f32 = 64.0;
const ADDITION_RATE: f32 = 24.0;
/// What a barrier costs each warp, and what a run of scores costs it beside its products.
const BARRIER_CYCLES: f32 = 10.0;
const RUN_CYCLES: f32 = 15.0;
/// The warps of a lone block all take their exponentials at the same time, while the tensor cores idle.
const LOCKSTEP: f32 = 1.2;
/// A copy that nothing hides.
const COPY_LATENCY: f32 = 800.0;
/// Steps' worth of loading and storing a tile's own rows.
const TILE_STEPS: f32 = 1.5;

const REGISTERS: usize = 255;
/// With that many each, a multiprocessor holds this many warps.
const WARPS: usize = 8;
/// For addresses, counters and operands on their way.
const FORWARD_REGISTERS: usize = 43;
const BACKWARD_REGISTERS: usize = 60;
/// For so many f32 products at once, with one strip; each further strip takes a quarter more.
const SPLIT_REGISTERS: [(usize, usize); 2] = [(4, 84), (2, 40)];
/// More leave a thread that pools no room for even one f32 product.
const MOST_POOLED_SUMS: usize = 160;

const WIDTHS: [usize; 4] = [128, 64, 32, 16];
/// The teams that pool their scores, with the columns of a block and of each warp's run.
const POOLS: [(Team, usize, usize); 8] = [
    (Team { warps: 8, strips: 2 }, 128, 32),
    (Team { warps: 8, strips: 2 }, 64, 32),
    (Team { warps: 8, strips: 2 }, 32, 16),
    (Team { warps: 8, strips: 1 }, 64, 32),
    (Team { warps: 8, strips: 1 }, 64, 16),
    (Team { warps: 8, strips: 1 }, 32, 16),
    (Team { warps: 4, strips: 2 }, 64, 32),
    (Team { warps: 4, strips: 1 }, 32, 16),
];

/// Tries teams that have a warp for each of a multiprocessor's four schedulers, then smaller ones.
fn with_teams<T>(choose: impl Fn(&[Team]) -> Option<T>) -> Option<T> {
    let teams =
        |sizes: &[(usize, usize)]| sizes.iter().map(|&(warps, strips)| Team { warps, strips }).collect::<Vec<_>>();
    choose(&teams(&[(4, 2), (8, 2), (8, 1), (4, 1)])).or_else(|| choose(&teams(&[(2, 1), (1, 1)])))
}

/// What the features add to a thread's registers, with `scores` of its own in a strip.
fn extra_registers(kind: &Kind, scores: usize) -> usize {
    feature_registers(kind, scores) + small_registers(kind)
}

/// Of those, what a forward kernel needs for each strip.
fn small_registers(kind: &Kind) -> usize {
    let features = kind.features;
    let small = [features.softcap, features.bias.is_some(), features.batching == Batching::Packed];
    8 * small.into_iter().filter(|&is_on| is_on).count()
}

/// The f32 products that can be under way beside `registers`, or `None` if those are too many. The smallest tiles
/// always fit, as there are none to fall back on.
fn at_once(kind: &Kind, strips: usize, registers: usize, is_smallest: bool) -> Option<usize> {
    let choices: &[(usize, usize)] = if kind.element == Float::F32 { &SPLIT_REGISTERS } else { &[(0, 0)] };
    let fits = |&&(_, more): &&(usize, usize)| registers + more * (3 + strips) / 4 <= REGISTERS;
    choices.iter().find(fits).map(|&(count, _)| count).or(is_smallest.then_some(choices[0].0.min(1)))
}

/// A warp's product. Loads and products overlap, but not wholly.
fn wgmma_cycles(element: Float, strips: usize, [depth, columns]: [usize; 2], loads_left: bool) -> f32 {
    let steps = (depth * element.bytes() / 32) as f32;
    let loads = LOAD_CYCLES * (columns / 16 + strips * usize::from(loads_left)) as f32;
    let products = PRODUCT_CYCLES * (strips * columns / 8 * if element == Float::F32 { 3 } else { 1 }) as f32;
    steps * (loads.max(products) + 0.4 * loads.min(products))
}

/// Of a launch: the whole, a multiprocessor's fair share of it, and its longest tile.
#[derive(Clone, Copy)]
pub struct Times {
    pub whole: f32,
    pub fair_share: f32,
    pub longest: f32,
}

/// `None` if a block does not fit. `step`: what one keeps a busy multiprocessor for, and what it waits if it is alone.
fn times(work: &Work, chip: &Chip, (team, tiling): (Team, Tiling), bytes: usize, step: [f32; 2]) -> Option<Times> {
    let tiles = work.tiles(tiling) as f32 / chip.multiprocessors as f32;
    let most = (shared_room(chip) / (bytes + RESERVED_BYTES)).min(WARPS / team.warps);
    // With fewer warps, a multiprocessor has nothing to do while they wait.
    let time = |blocks: usize| {
        let busy = step[0] * (0.4 + 0.6 * WARPS as f32 / (blocks * team.warps) as f32);
        if blocks == 1 { LOCKSTEP * busy + step[1] } else { busy }
    };
    let [mean, longest] = work.steps(tiling).map(|steps| steps + TILE_STEPS);
    (most > 0).then(|| {
        let (each, longest) = (mean * time(most.min(tiles.ceil() as usize).max(1)), longest * time(1));
        Times { whole: longest.max(tiles.ceil() * each), fair_share: tiles * mean * time(most), longest }
    })
}

fn fastest<C>(timed: impl Iterator<Item = (C, Times)>) -> Option<(C, Times)> {
    timed.min_by(|a, b| a.1.whole.total_cmp(&b.1.whole))
}

/// The fastest tiles for `work`, by the model.
pub fn forward(kind: &Kind, work: &Work, chip: &Chip) -> Option<(forward::Config, Times)> {
    let Kind { element, dim, value_dim, features } = *kind;
    let timed = |team: Team, keys: usize| {
        let strips = team.strips;
        let of_strip = value_dim / 2 + keys / 2 + 10 + small_registers(kind);
        let registers = strips * of_strip + feature_registers(kind, keys / 2) + FORWARD_REGISTERS;
        let at_once = at_once(kind, strips, registers, (strips, keys) == (1, 16))?;
        let config = forward::Config { element, dim, value_dim, team, keys, at_once, features };
        let of_warp = wgmma_cycles(element, strips, [dim, keys], true)
            + wgmma_cycles(element, strips, [keys, value_dim], false)
            + 2.0 * BARRIER_CYCLES
            + strips as f32 * RUN_CYCLES;
        let step = team.warps as f32 * of_warp + (keys * (dim + value_dim) * element.bytes()) as f32 / COPY_RATE;
        Some((config, times(work, chip, (team, config.tiling()), config.shared_bytes(), [step, 0.0])?))
    };
    with_teams(|teams| fastest(teams.iter().flat_map(|&team| WIDTHS.map(|keys| timed(team, keys))).flatten()))
}

/// Those of the keys' side without pooling: dk and dv go together where both fit beside the narrowest run of scores.
pub fn key_launches(kind: &Kind, bias_gradient: Option<BiasGradient>) -> &'static [Gradients] {
    let registers =
        backward_registers(kind, Gradients::KeysAndValues, bias_gradient, [1, 16], (kind.dim + kind.value_dim) / 2);
    let fits = at_once(kind, 1, registers, false).is_some() && kind.dim.max(kind.value_dim) <= MAX_SLICE;
    if fits { &[Gradients::KeysAndValues] } else { &[Gradients::Keys, Gradients::Values] }
}

/// What a backward launch is to do.
#[derive(Clone, Copy)]
pub struct Wish {
    pub gradients: Gradients,
    pub slice: [usize; 2],
    pub may_add_dq: bool,
    pub bias_gradient: Option<BiasGradient>,
}

impl Wish {
    fn can_add_dq(&self, kind: &Kind) -> bool {
        let has_dk = self.gradients.side() == Side::Keys && self.gradients.wanted()[0];
        self.may_add_dq && has_dk && kind.element != Float::F32 && kind.dim <= self.slice[1]
    }

    /// With all columns in one run, and the rows in shared memory.
    fn config(&self, kind: &Kind, team: Team, columns: usize, stages: usize, adds_dq: bool) -> backward::Config {
        let (Kind { element, dim, value_dim, features }, Self { gradients, slice, bias_gradient, .. }) = (*kind, *self);
        backward::Config {
            element,
            dim,
            value_dim,
            gradients,
            slice,
            adds_dq,
            team,
            columns,
            run: columns,
            pooled_strips: None,
            stages,
            keeps_rows: true,
            scheme: Scheme::default(),
            bias_gradient,
            at_once: 0,
            features,
        }
    }
}

/// Of a thread that holds `sums`, and the scores of `run` in each of `strips`.
fn backward_registers(
    kind: &Kind,
    gradients: Gradients,
    bias_gradient: Option<BiasGradient>,
    [strips, run]: [usize; 2],
    sums: usize,
) -> usize {
    let has_first = gradients.wanted()[0];
    let copies = 1 + usize::from(has_first) + usize::from(has_first && kind.features.softcap);
    let extra = extra_registers(kind, run / 2) + bias_gradient.map_or(0, |_| 16);
    sums + strips * (copies * run / 2 + gradients.side().pick(6, 0)) + extra + BACKWARD_REGISTERS
}

/// `config` with its products at once, if it fits the registers.
fn within_registers(kind: &Kind, config: backward::Config) -> Option<backward::Config> {
    let backward::Config { gradients, bias_gradient, team, run, .. } = config;
    let summed: usize = config.summed().into_iter().flatten().map(|summed| summed.len()).sum();
    let sums = summed * config.rows() / team.threads();
    let registers = backward_registers(kind, gradients, bias_gradient, [team.strips, run], sums);
    let is_smallest =
        (team.strips, run) == (1, 16) && (!config.pools() || (registers <= REGISTERS && sums <= MOST_POOLED_SUMS));
    Some(backward::Config { at_once: at_once(kind, team.strips, registers, is_smallest)?, ..config })
}

fn backward_step(config: &backward::Config) -> [f32; 2] {
    let backward::Config { element, dim, value_dim, team, columns, run, .. } = *config;
    let depth = dim + value_dim * usize::from(config.gradients.wanted()[0]);
    let of_run = wgmma_cycles(element, team.strips, [depth, run], true) + team.strips as f32 * RUN_CYCLES;
    // A store to shared memory takes as long as a load.
    let pooling = LOAD_CYCLES * (team.strips * run * element.bytes() / 32 * usize::from(config.pools())) as f32;
    let sum = |summed: Range<usize>| {
        let extents = [columns, summed.len() / config.summers()];
        pooling + wgmma_cycles(element, config.summed_strips(), extents, config.pools())
    };
    let sums: f32 = config.summed().into_iter().flatten().map(sum).sum();
    let barriers = 3 - config.stages + usize::from(config.pools());
    let of_warp = (columns / run / config.scorers()) as f32 * of_run + sums + barriers as f32 * BARRIER_CYCLES;
    let busy = team.warps as f32 * of_warp + (columns * (dim + value_dim) * element.bytes()) as f32 / COPY_RATE;
    if !config.adds_dq {
        return [busy, if config.stages == 1 { COPY_LATENCY } else { 0.0 }];
    }
    let [dims, queries] = config.piece();
    let pieces = (dim / dims * (columns / queries)).next_multiple_of(team.warps) as f32;
    let dq = pieces * wgmma_cycles(element, dims / Accumulator::ROWS, [config.rows(), queries], true);
    [busy + dq + (4 * dim * columns) as f32 / ADDITION_RATE, 0.0]
}

fn timed(config: backward::Config, work: &Work, chip: &Chip) -> Option<(backward::Config, Times)> {
    Some((config, times(work, chip, (config.team, config.tiling()), config.shared_bytes(), backward_step(&config))?))
}

/// The fastest tiles for `work` without pooling, by the model. They add to dq if that is allowed and fits.
pub fn backward(kind: &Kind, work: &Work, chip: &Chip, wish: Wish) -> Option<(backward::Config, Times)> {
    let choose = |teams: &[Team], adds_dq, keeps_rows| {
        let tilings = teams.iter().flat_map(|&team| WIDTHS.map(|columns| [2, 1].map(|stages| (team, columns, stages))));
        fastest(tilings.flatten().filter_map(|(team, columns, stages)| {
            let config = backward::Config { keeps_rows, ..wish.config(kind, team, columns, stages, adds_dq) };
            let mut runs = WIDTHS.into_iter().filter(|&run| run <= columns);
            timed(runs.find_map(|run| within_registers(kind, backward::Config { run, ..config }))?, work, chip)
        }))
    };
    let adding = |teams: &[Team]| wish.can_add_dq(kind).then(|| choose(teams, true, true)).flatten();
    with_teams(|teams| adding(teams).or_else(|| choose(teams, false, true)))
        .or_else(|| choose(&[Team { warps: 4, strips: 1 }], false, false))
}

/// Likewise with pooling, if the head dims can be dealt to the warps.
pub fn pooled(kind: &Kind, work: &Work, chip: &Chip, wish: Wish) -> Option<(backward::Config, Times)> {
    // Several warps would add to a row's sum, in any order.
    if wish.bias_gradient == Some(BiasGradient::RowSums) {
        return None;
    }
    let tilings = POOLS.into_iter().flat_map(|pool| [2, 1].map(|stages| (pool, stages)));
    fastest(tilings.filter_map(|((team, columns, run), stages)| {
        let config = backward::Config { run, ..wish.config(kind, team, columns, stages, wish.can_add_dq(kind)) };
        let can_deal = |config: &backward::Config| {
            config.summed().into_iter().flatten().all(|summed| summed.len().is_multiple_of(16 * config.summers()))
        };
        let config = [2, 1].map(|strips| backward::Config { pooled_strips: Some(strips), ..config });
        timed(within_registers(kind, config.into_iter().find(can_deal)?)?, work, chip)
    }))
}
