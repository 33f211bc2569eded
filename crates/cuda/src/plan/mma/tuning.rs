//! The cost model that picks the mma kernels' tiles. Times are cycles of one H100 SM. On cards with slower tensor
//! cores, loads matter less and the same tiles do no harm.

use std::ops::Range;

use undivided_ptx::{Accumulator, Float};

use crate::kernels::mma::{Slice, WarpLayout, backward, forward};
use crate::kernels::parts::bias_gradient::BiasGradient;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::{Batching, Side};
use crate::kernels::parts::probabilities::Gradients;
use crate::kernels::parts::tile_scheduler::SchedulerMode;
use crate::plan::Chip;
use crate::plan::problem::{Kind, MAX_SLICE};
use crate::plan::schedule::Work;
use crate::plan::tuning::{RESERVED_BYTES, feature_registers, shared_room};

/// Thread blocks per SM with packed sequences. Each reads all lengths, so their number must be bounded.
pub const PACKED_BLOCKS: usize = 32;

/// One `mma.sync`, and one `ldmatrix.x4`.
const MMA_CYCLES: f32 = 1.6;
const LOAD_CYCLES: f32 = 4.0;
/// Bytes per cycle of `cp.async` and of atomics.
const COPY_RATE: f32 = 64.0;
const ATOMIC_RATE: f32 = 24.0;
/// What a barrier costs each warp, and what a chunk of scores costs it beyond its mma.
const BARRIER_CYCLES: f32 = 10.0;
const CHUNK_CYCLES: f32 = 15.0;
/// The warps of a lone thread block all chunk their softmax at once, while the tensor cores idle.
const LOCKSTEP: f32 = 1.2;
/// A load that nothing overlaps.
const COPY_LATENCY: f32 = 800.0;
/// The prologue and epilogue of a work tile, in steps.
const TILE_STEPS: f32 = 1.5;

const REGISTERS: usize = 255;
/// The warps that an SM holds at that many registers.
const WARPS: usize = 8;
/// For addresses, counters and operands in flight.
const FORWARD_REGISTERS: usize = 43;
const BACKWARD_REGISTERS: usize = 60;
/// Pairs of f32 mma tiles in flight and their registers, with one m-tile. Each further m-tile adds a quarter.
const SPLIT_REGISTERS: [(usize, usize); 2] = [(4, 84), (2, 40)];
/// Via shared memory, more accumulator registers leave no room for even one f32 mma tile.
const MAX_SMEM_ACCUMULATORS: usize = 160;

const WIDTHS: [usize; 4] = [128, 64, 32, 16];
/// Layouts for P and dS via shared memory, with the columns of a block and of a warp's chunk.
const SMEM_LAYOUTS: [(WarpLayout, usize, usize); 8] = [
    (WarpLayout { warps: 8, m_tiles: 2 }, 128, 32),
    (WarpLayout { warps: 8, m_tiles: 2 }, 64, 32),
    (WarpLayout { warps: 8, m_tiles: 2 }, 32, 16),
    (WarpLayout { warps: 8, m_tiles: 1 }, 64, 32),
    (WarpLayout { warps: 8, m_tiles: 1 }, 64, 16),
    (WarpLayout { warps: 8, m_tiles: 1 }, 32, 16),
    (WarpLayout { warps: 4, m_tiles: 2 }, 64, 32),
    (WarpLayout { warps: 4, m_tiles: 1 }, 32, 16),
];

/// Tries layouts with a warp for each of an SM's four schedulers, then smaller ones.
fn with_layouts<T>(choose: impl Fn(&[WarpLayout]) -> Option<T>) -> Option<T> {
    let layouts = |sizes: &[(usize, usize)]| {
        sizes.iter().map(|&(warps, m_tiles)| WarpLayout { warps, m_tiles }).collect::<Vec<_>>()
    };
    choose(&layouts(&[(4, 2), (8, 2), (8, 1), (4, 1)])).or_else(|| choose(&layouts(&[(2, 1), (1, 1)])))
}

/// What features add beyond [`feature_registers`]. The forward kernel needs these for each m-tile.
fn small_registers(kind: &Kind) -> usize {
    let features = kind.features;
    let small = [features.has_score_derivative(), features.batching == Batching::Packed];
    8 * (small.into_iter().filter(|&is_on| is_on).count() + features.score_loads().count())
}

/// The f32 mma tiles that can be in flight beside `registers`, or `None` if the kernel would spill. The smallest tiles
/// are always accepted, as nothing smaller exists.
fn in_flight(kind: &Kind, m_tiles: usize, registers: usize, is_smallest: bool) -> Option<usize> {
    let choices: &[(usize, usize)] = if kind.element == Float::F32 { &SPLIT_REGISTERS } else { &[(0, 0)] };
    let fits = |&&(_, more): &&(usize, usize)| registers + more * (3 + m_tiles) / 4 <= REGISTERS;
    choices.iter().find(fits).map(|&(count, _)| count).or(is_smallest.then_some(choices[0].0.min(1)))
}

/// A warp's GEMM. `ldmatrix` and `mma.sync` overlap, but not fully.
fn mma_cycles(element: Float, m_tiles: usize, [depth, columns]: [usize; 2], loads_left: bool) -> f32 {
    let steps = (depth * element.bytes() / 32) as f32;
    let loads = LOAD_CYCLES * (columns / 16 + m_tiles * usize::from(loads_left)) as f32;
    let mmas = MMA_CYCLES * (m_tiles * columns / 8 * if element == Float::F32 { 3 } else { 1 }) as f32;
    steps * (loads.max(mmas) + 0.4 * loads.min(mmas))
}

/// A launch's cycles: in all, of an SM under perfect balance, and of its longest work tile.
#[derive(Clone, Copy)]
pub struct Times {
    pub whole: f32,
    pub fair_share: f32,
    pub longest: f32,
}

/// One step of a thread block.
struct Step {
    /// How long it occupies a busy SM.
    busy: f32,
    /// What it also waits if it is alone on the SM.
    latency: f32,
}

/// `None` if the thread block does not fit.
fn times(work: &Work, chip: &Chip, warps: usize, tiling: Tiling, bytes: usize, step: Step) -> Option<Times> {
    let tiles = work.tiles(tiling) as f32 / chip.multiprocessors as f32;
    let most = (shared_room(chip) / (bytes + RESERVED_BYTES)).min(WARPS / warps);
    // With fewer warps, an SM hides less latency.
    let time = |blocks: usize| {
        let busy = step.busy * (0.4 + 0.6 * WARPS as f32 / (blocks * warps) as f32);
        if blocks == 1 { LOCKSTEP * busy + step.latency } else { busy }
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
    let timed = |layout: WarpLayout, keys: usize| {
        let m_tiles = layout.m_tiles;
        let of_m_tile = value_dim / 2 + keys / 2 + 10 + small_registers(kind);
        let registers = m_tiles * of_m_tile + feature_registers(kind, keys / 2) + FORWARD_REGISTERS;
        let in_flight = in_flight(kind, m_tiles, registers, (m_tiles, keys) == (1, 16))?;
        let config = forward::Config { element, dim, value_dim, layout, keys, in_flight, features };
        let of_warp = mma_cycles(element, m_tiles, [dim, keys], true)
            + mma_cycles(element, m_tiles, [keys, value_dim], false)
            + 2.0 * BARRIER_CYCLES
            + m_tiles as f32 * CHUNK_CYCLES;
        let busy = layout.warps as f32 * of_warp + (keys * (dim + value_dim) * element.bytes()) as f32 / COPY_RATE;
        let step = Step { busy, latency: 0.0 };
        Some((config, times(work, chip, layout.warps, config.tiling(), config.shared_bytes(), step)?))
    };
    with_layouts(|layouts| fastest(layouts.iter().flat_map(|&layout| WIDTHS.map(|keys| timed(layout, keys))).flatten()))
}

/// The launches for dK and dV with P and dS in registers: one if both fit beside the narrowest chunk, else two.
pub fn key_launches(kind: &Kind, bias_gradient: Option<BiasGradient>) -> &'static [Gradients] {
    let registers =
        backward_registers(kind, Gradients::KeysAndValues, bias_gradient, 1, 16, (kind.dim + kind.value_dim) / 2);
    let fits = in_flight(kind, 1, registers, false).is_some() && kind.dim.max(kind.value_dim) <= MAX_SLICE;
    if fits { &[Gradients::KeysAndValues] } else { &[Gradients::Keys, Gradients::Values] }
}

/// What a backward launch is to do.
#[derive(Clone, Copy)]
pub struct Request {
    pub gradients: Gradients,
    pub slice: Slice,
    pub may_add_dq: bool,
    pub bias_gradient: Option<BiasGradient>,
}

impl Request {
    fn can_add_dq(&self, kind: &Kind) -> bool {
        let has_dk = self.gradients.side() == Side::Keys && self.gradients.wanted()[0];
        self.may_add_dq && has_dk && kind.element != Float::F32 && kind.dim <= self.slice.width
    }

    /// With all columns in one chunk, and resident rows.
    fn config(
        &self,
        kind: &Kind,
        layout: WarpLayout,
        columns: usize,
        stages: usize,
        adds_dq: bool,
    ) -> backward::Config {
        let (Kind { element, dim, value_dim, features }, Self { gradients, slice, bias_gradient, .. }) = (*kind, *self);
        backward::Config {
            element,
            dim,
            value_dim,
            gradients,
            slice,
            adds_dq,
            layout,
            columns,
            chunk: columns,
            smem_m_tiles: None,
            stages,
            resident_rows: true,
            mode: SchedulerMode::default(),
            bias_gradient,
            in_flight: 0,
            features,
        }
    }
}

/// Of a thread with so many `accs`, and the scores of a `chunk` in each m-tile.
fn backward_registers(
    kind: &Kind,
    gradients: Gradients,
    bias_gradient: Option<BiasGradient>,
    m_tiles: usize,
    chunk: usize,
    accs: usize,
) -> usize {
    let has_qk = gradients.wanted()[0];
    let copies = 1 + usize::from(has_qk) + usize::from(has_qk && kind.features.has_score_derivative());
    let extra = feature_registers(kind, chunk / 2) + small_registers(kind) + bias_gradient.map_or(0, |_| 16);
    accs + m_tiles * (copies * chunk / 2 + gradients.side().pick(6, 0)) + extra + BACKWARD_REGISTERS
}

/// `config` with `in_flight` set, if it fits the registers.
fn within_registers(kind: &Kind, config: backward::Config) -> Option<backward::Config> {
    let backward::Config { gradients, bias_gradient, layout, chunk, .. } = config;
    let accumulated: usize = config.accumulated().into_iter().flatten().map(|range| range.len()).sum();
    let accs = accumulated * config.rows() / layout.threads();
    let registers = backward_registers(kind, gradients, bias_gradient, layout.m_tiles, chunk, accs);
    let is_smallest = (layout.m_tiles, chunk) == (1, 16)
        && (!config.via_smem() || (registers <= REGISTERS && accs <= MAX_SMEM_ACCUMULATORS));
    Some(backward::Config { in_flight: in_flight(kind, layout.m_tiles, registers, is_smallest)?, ..config })
}

fn backward_step(config: &backward::Config) -> Step {
    let backward::Config { element, dim, value_dim, layout, columns, chunk, .. } = *config;
    let depth = dim + value_dim * usize::from(config.gradients.wanted()[0]);
    let of_chunk = mma_cycles(element, layout.m_tiles, [depth, chunk], true) + layout.m_tiles as f32 * CHUNK_CYCLES;
    // A store to shared memory takes as long as a load.
    let smem_stores =
        LOAD_CYCLES * (layout.m_tiles * chunk * element.bytes() / 32 * usize::from(config.via_smem())) as f32;
    let sum = |accumulated: Range<usize>| {
        let extents = [columns, accumulated.len() / config.dim_warps()];
        smem_stores + mma_cycles(element, config.accumulated_m_tiles(), extents, config.via_smem())
    };
    let accs: f32 = config.accumulated().into_iter().flatten().map(sum).sum();
    let barriers = 3 - config.stages + usize::from(config.via_smem());
    let of_warp = (columns / chunk / config.score_warps()) as f32 * of_chunk + accs + barriers as f32 * BARRIER_CYCLES;
    let busy = layout.warps as f32 * of_warp + (columns * (dim + value_dim) * element.bytes()) as f32 / COPY_RATE;
    if !config.adds_dq {
        return Step { busy, latency: if config.stages == 1 { COPY_LATENCY } else { 0.0 } };
    }
    let [dims, queries] = config.dq_tile();
    let parts = (dim / dims * (columns / queries)).next_multiple_of(layout.warps) as f32;
    let dq = parts * mma_cycles(element, dims / Accumulator::ROWS, [config.rows(), queries], true);
    Step { busy: busy + dq + (4 * dim * columns) as f32 / ATOMIC_RATE, latency: 0.0 }
}

fn timed(config: backward::Config, work: &Work, chip: &Chip) -> Option<(backward::Config, Times)> {
    let step = backward_step(&config);
    Some((config, times(work, chip, config.layout.warps, config.tiling(), config.shared_bytes(), step)?))
}

/// The fastest tiles for `work` with P and dS in registers. They add to dQaccum if that is allowed and fits.
pub fn backward(kind: &Kind, work: &Work, chip: &Chip, request: Request) -> Option<(backward::Config, Times)> {
    let choose = |layouts: &[WarpLayout], adds_dq, resident_rows| {
        let tilings =
            layouts.iter().flat_map(|&layout| WIDTHS.map(|columns| [2, 1].map(|stages| (layout, columns, stages))));
        fastest(tilings.flatten().filter_map(|(layout, columns, stages)| {
            let config = backward::Config { resident_rows, ..request.config(kind, layout, columns, stages, adds_dq) };
            let mut chunks = WIDTHS.into_iter().filter(|&chunk| chunk <= columns);
            timed(chunks.find_map(|chunk| within_registers(kind, backward::Config { chunk, ..config }))?, work, chip)
        }))
    };
    let adding = |layouts: &[WarpLayout]| request.can_add_dq(kind).then(|| choose(layouts, true, true)).flatten();
    with_layouts(|layouts| adding(layouts).or_else(|| choose(layouts, false, true)))
        .or_else(|| choose(&[WarpLayout { warps: 4, m_tiles: 1 }], false, false))
}

/// The fastest with P and dS via shared memory, if the head dims divide among the warps.
pub fn backward_via_smem(kind: &Kind, work: &Work, chip: &Chip, request: Request) -> Option<(backward::Config, Times)> {
    // Several warps would add to one row's sum, in no fixed order.
    if request.bias_gradient == Some(BiasGradient::RowSums) {
        return None;
    }
    let tilings = SMEM_LAYOUTS.into_iter().flat_map(|entry| [2, 1].map(|stages| (entry, stages)));
    fastest(tilings.filter_map(|((layout, columns, chunk), stages)| {
        let config =
            backward::Config { chunk, ..request.config(kind, layout, columns, stages, request.can_add_dq(kind)) };
        let divides = |config: &backward::Config| {
            config.accumulated().into_iter().flatten().all(|range| range.len().is_multiple_of(16 * config.dim_warps()))
        };
        let config = [2, 1].map(|m_tiles| backward::Config { smem_m_tiles: Some(m_tiles), ..config });
        timed(within_registers(kind, config.into_iter().find(divides)?)?, work, chip)
    }))
}
