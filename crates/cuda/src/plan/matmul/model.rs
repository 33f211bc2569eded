//! The GEMM's cost model. A k-block is bound by the tensor cores, by shared memory or by its loads, and a launch by its
//! waves or by DRAM. The numbers are fitted to times on an H100 and an H200.

use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::{Float, TileShape};

use super::candidates::{self, Choice, Kernel, MIN_STAGES, Shape};
use crate::kernels::matmul::epilogue::{Access, Epilogue};
use crate::kernels::matmul::hopper::{self, Store};
use crate::kernels::matmul::staging::PANEL;
use crate::kernels::matmul::{A, B, Layout, mma};
use crate::plan::Chip;

/// From one launch's end to the next one's first mma.
const LAUNCH_SECONDS: f64 = 2.1e-6;
/// What a cluster adds to that.
const CLUSTER_SECONDS: f64 = 0.2e-6;
/// The least time of the split-K reduction, and the speed at which partials go to L2 and come back, over DRAM's.
const REDUCE_SECONDS: f64 = 1.2e-6;
const REDUCE_SPEED: f64 = 1.05;
/// Where a cluster splits K: the wait for the slower thread block, and the bytes per cycle that one receives.
const EXCHANGE_CYCLES: f64 = 2200.0;
const EXCHANGE_BYTES: f64 = 25.0;
/// Bytes per cycle that an SM reads from shared memory.
const SHARED_BYTES: f64 = 128.0;
/// Bytes per cycle that TMA writes there and wgmma reads, together.
const OPERAND_BYTES: f64 = 184.0;
/// Cycles of TMA for a row of a panel: if it is one cache line, if it straddles two, and if it ends out of bounds.
const ROW_CYCLES: f64 = 1.33;
const STRADDLING_ROW_CYCLES: f64 = 3.6;
const OUT_OF_BOUNDS_ROW_CYCLES: f64 = 10.0;
/// What a k-block takes longer if `block_n` ends inside a panel. An MN-major B's loads then straddle cache lines, which
/// only tiles of more than `LARGE_TILE` results hide.
const ODD_K_MAJOR: f64 = 1.005;
const ODD_MN_MAJOR: f64 = 1.2;
const ODD_MN_MAJOR_LARGE: f64 = 1.04;
const LARGE_TILE: f64 = 128.0 * 192.0;
/// Bytes per cycle from L2 to all SMs. Clusters get less, as they are placed far from their neighbours.
const L2_BYTES: f64 = 6430.0;
const CLUSTER_L2_BYTES: f64 = 5640.0;
/// What an operand adds to its DRAM time if several thread blocks load it separately.
const REREADING: f64 = 0.06;
/// The two SMs of a TPC share a path to memory. This is the share of the busiest TPC's excess that shows.
const CROWDING: f64 = 0.26;
/// The clock under wgmma, if no bytes moved.
const HOPPER_CYCLES: f64 = 1.785e9;
/// The clock is power-limited, so each byte costs cycles: as it leaves L2, and as it enters a stage.
const L2_BYTE_CYCLES: f64 = 0.00034;
const STAGE_BYTE_CYCLES: f64 = 0.003;
/// For the same reason, SMs that idle in the last wave return this share of their time to the others.
const IDLE_RETURN: f64 = 0.3;
/// The share of the shorter of compute and DRAM time that does not overlap the longer.
const LEAK: f64 = 0.2;
/// From the end of a part's wgmmas to the start of the next one's, beside a cycle for each column.
const PROMOTION_CYCLES: f64 = 120.0;
/// What scales that vary along K add to that.
const SCALING_CYCLES: f64 = 30.0;
/// The latency of `cp.async` while memory is busy.
const COPY_CYCLES: f64 = 1800.0;

/// Cycles of an SM for each result: an activation, a captured matrix that comes by TMA, and one that threads load.
const ACTIVATION_CYCLES: f64 = 0.2;
const TMA_CAPTURE_CYCLES: f64 = 0.07;
const LOADED_CAPTURE_CYCLES: f64 = 0.3;
/// One warpgroup alone takes this much longer over an epilogue than two do together.
const LONE_EPILOGUE: f64 = 1.5;
/// With fewer waves than this, ping-pong has too few turns to gain back the cycles that its start and end lose.
const RAMP_WAVES: f64 = 4.0;
const RAMP_CYCLES: f64 = 1000.0;
/// Under sustained load: what a k-block of 128 × 128 takes beyond its share if warpgroups take turns, and one of a
/// shallow GEMM with three stages, which are too few for the cold operands at each tile's start.
const NARROW_TURNS: f64 = 1.06;
const SHALLOW_THREE_STAGES: f64 = 1.03;
const SHALLOW_DEPTH: usize = 3072;
/// Likewise for one warpgroup in a deep GEMM of many rows, if its tile is narrow or in a cluster. Larger tiles with
/// split-K move fewer bytes.
const DEEP_SMALL_TILES: f64 = 1.09;
/// Likewise for 128 × 128 with split-K if both operands are MN-major, as in a weight gradient.
const SPLIT_SQUARES: f64 = 1.1;
/// What clusters take longer over a deep GEMM of one wave, which ends with its slowest pair.
const DEEP_CLUSTERS: f64 = 1.035;

/// What a chip does in a second under load.
struct Rates {
    cycles: f64,
    memory_bytes: f64,
    /// Multiply-adds of 16-bit `mma.sync`, per cycle and SM.
    mma_rate: f64,
}

/// Those of an H100 SXM, and from their data sheets those of the A100 and the RTX 4090.
fn rates(chip: &Chip) -> Rates {
    match chip.capability {
        (9 | 10, _) => Rates { cycles: 1.6e9, memory_bytes: 3.2e12, mma_rate: 1000.0 },
        (8, 0) => Rates { cycles: 1.4e9, memory_bytes: 1.7e12, mma_rate: 900.0 },
        _ => Rates { cycles: 2.5e9, memory_bytes: 0.9e12, mma_rate: 256.0 },
    }
}

/// What a work tile costs.
struct Cycles {
    k_block: f64,
    epilogue: f64,
}

/// What the formula adds to the store of one result.
fn formula_cycles(epilogue: Epilogue) -> f64 {
    let count = |accesses: &[Access]| epilogue.with_access(accesses).len() as f64;
    ACTIVATION_CYCLES * f64::from(epilogue.formula.activation.is_some())
        + TMA_CAPTURE_CYCLES * count(&[Access::Tma])
        + LOADED_CAPTURE_CYCLES * count(&[Access::Elements, Access::Aligned])
}

/// While so many `blocks` run, in raster groups of `group_m` rows of tiles.
fn hopper_cycles(shape: &Shape, config: &hopper::Config, blocks: usize, group_m: usize) -> Cycles {
    let ([rows, columns], depth) = (config.tile().map(|extent| extent as f64), config.block_k as f64);
    let fetched = [A, B].map(|which| candidates::loaded(config, which, &shape.sizes).bytes());
    let arriving = (fetched[A] * config.multicast(A) + fetched[B] * config.multicast(B)) as f64;
    // No wgmma is faster than one with N = 64.
    let [a_bytes, b_bytes] = config.elements.map(|element| element.bytes() as f64);
    let mma = rows * columns.max(64.0) * depth * a_bytes / 4096.0;
    // A warpgroup's own wgmmas and promotions come one after the other.
    let scaling = SCALING_CYCLES * f64::from(config.scaling.varies_along_k());
    let promoting = config.promoted_columns().map_or(0.0, |width| {
        let parts = (config.m_tiles * config.block_n / width) as f64;
        mma / config.warpgroups as f64 + parts * (PROMOTION_CYCLES + scaling + width as f64)
    });
    let mma = mma.max(promoting);
    // Each m-tile reads all of B again.
    let reading = depth * (a_bytes * rows + b_bytes * rows / 64.0 * columns);
    let mma = mma.max((config.stage_bytes() as f64 + reading) / OPERAND_BYTES);
    let moving = L2_BYTE_CYCLES * (fetched[A] + fetched[B]) as f64 + STAGE_BYTE_CYCLES * arriving;
    // A cluster's thread blocks wait for each other, which takes a spare stage or idle consumers to hide.
    let is_tight = config.stages == MIN_STAGES || config.scaling.varies_along_k();
    let coupling = if config.multicast_blocks() > 1 && is_tight { 1.01 } else { 1.0 };
    let copying = |which: usize| {
        let (is_mn_major, extent) =
            (config.layouts[which] == Layout::MnMajor, [shape.sizes.rows, shape.sizes.columns][which]);
        let straddles = !shape.on_lines[which] || (is_mn_major && !config.tile()[which].is_multiple_of(PANEL));
        let beyond = (config.loaded(which).panels().saturating_sub(extent / PANEL) * config.loaded(which).rows)
            * usize::from(is_mn_major);
        let within = fetched[which] / TileShape::ROW_BYTES - beyond;
        within as f64 * (if straddles { STRADDLING_ROW_CYCLES } else { ROW_CYCLES })
            + beyond as f64 * OUT_OF_BOUNDS_ROW_CYCLES
    };
    let is_odd = config.block_n > PANEL && !config.block_n.is_multiple_of(PANEL);
    let oddness = match config.layouts[B] {
        Layout::KMajor if is_odd => ODD_K_MAJOR,
        Layout::MnMajor if is_odd && rows * columns > LARGE_TILE => ODD_MN_MAJOR_LARGE,
        Layout::MnMajor if is_odd => ODD_MN_MAJOR,
        _ => 1.0,
    };
    // Neighbours in a raster group load the same tile of B, and L2 merges their requests.
    let requested = fetched[A] + fetched[B] / if config.multicast(B) == 1 { group_m.min(2) } else { 1 };
    let fetching = (blocks * requested) as f64 / if config.cluster_blocks() > 1 { CLUSTER_L2_BYTES } else { L2_BYTES };
    let is_small = config.warpgroups == 1 && (config.block_n <= 128 || config.cluster_blocks() > 1);
    let sustained = match config.ping_pong {
        true if config.m_tiles * config.block_n <= 256 => NARROW_TURNS,
        false if config.promoted_columns().is_some() && config.tile() == [128; 2] => NARROW_TURNS,
        false if config.stages == MIN_STAGES && shape.sizes.depth <= SHALLOW_DEPTH => SHALLOW_THREE_STAGES,
        false if is_small && shape.sizes.rows > config.tile()[A] && shape.sizes.depth > SHALLOW_DEPTH => {
            DEEP_SMALL_TILES
        }
        _ => 1.0,
    };
    let k_block = sustained * coupling * oddness * (mma.max(copying(A) + copying(B)) + moving).max(fetching);
    let per_result = match config.store {
        Store::Staged(staged) if staged.tma && is_odd => 0.04,
        Store::Staged(staged) if staged.tma => 0.01,
        // Misaligned rows cost by the row, and twice as much if a warpgroup has to wait for a buffer.
        Store::Staged(staged) if staged.buffers * PANEL >= config.m_tiles * config.block_n => 20.0 / columns,
        Store::Staged(_) => 40.0 / columns,
        Store::Direct(direct) if direct.paired => 0.25,
        Store::Direct(_) => 0.5,
        Store::Reduced(reduction) => ACTIVATION_CYCLES * if reduction.softcap { 2.0 } else { 0.7 },
    };
    let per_result = per_result * config.epilogue.results() as f64 + formula_cycles(config.epilogue);
    let results = rows.min(shape.sizes.rows as f64) * config.out_columns() as f64 / config.cluster_k as f64;
    let exchange =
        if config.cluster_k > 1 { EXCHANGE_CYCLES + config.received_bytes() as f64 / EXCHANGE_BYTES } else { 0.0 };
    Cycles { k_block, epilogue: 300.0 + exchange + per_result * results }
}

/// Where `together` thread blocks share an SM.
fn mma_cycles(config: &mma::Config, together: usize, rates: &Rates) -> Cycles {
    let results = (config.tile()[0] * config.tile()[1]) as f64;
    // 3xTF32 is three mma at half the rate. On top come `ldmatrix`, and in f32 the arithmetic that splits the operands.
    let (slowness, loading) = if config.elements[A] == Float::F32 { (4.8, 1.0) } else { (1.0, 0.2) };
    let mma = slowness * results * config.block_k() as f64 / rates.mma_rate;
    let fragments = (config.warps[0] * config.warps[1] * (config.warp_tile[0] + config.warp_tile[1])) as f64;
    let shared = fragments + config.stage_bytes() as f64 / SHARED_BYTES;
    let waiting = COPY_CYCLES / ((config.stages - 1) * together) as f64;
    // With one warp for each of an SM's four schedulers, nothing hides its stalls.
    let stalling = if together * config.threads() <= 128 { 1.15 } else { 1.0 };
    let k_block = (stalling * (mma + loading * fragments)).max(shared).max(waiting);
    Cycles { k_block, epilogue: 1000.0 + 0.1 * results }
}

pub fn seconds(shape: &Shape, choice: &Choice, chip: &Chip) -> f64 {
    let shape = &shape.seen_by(&choice.kernel).without_groups(&choice.kernel);
    let (sizes, rates, work_tiles) = (&shape.sizes, rates(chip), choice.work_tiles(&shape.sizes));
    let (wave, multiprocessors) = (choice.kernel.blocks_at_once(chip), chip.multiprocessors as usize);
    let Cycles { k_block, epilogue } = match &choice.kernel {
        Kernel::Hopper(config) => {
            hopper_cycles(shape, config, work_tiles.min(wave), choice.kernel.group_m(sizes, chip))
        }
        Kernel::Mma(config) => mma_cycles(config, work_tiles.min(wave).div_ceil(multiprocessors), &rates),
    };
    let waves = work_tiles as f64 / wave.min(multiprocessors) as f64;
    let waves = waves.ceil() - IDLE_RETURN * (waves.ceil() - waves);
    let clock = if shape.on_hopper { HOPPER_CYCLES } else { rates.cycles };
    let is_square = shape.on_hopper && choice.kernel.tile()[..2] == [128; 2] && shape.layouts == [Layout::MnMajor; 2];
    let splitting = if is_square && choice.all_splits() > 1 { SPLIT_SQUARES } else { 1.0 };
    let mainloop = choice.k_blocks_per_block(sizes) as f64 * k_block * splitting;
    let computing = match &choice.kernel {
        // Only the last epilogue shows, unless they are longer than the mainloops.
        Kernel::Hopper(config) if config.ping_pong => {
            let epilogue = LONE_EPILOGUE * epilogue;
            let ramp = if waves < RAMP_WAVES { RAMP_CYCLES } else { 0.0 };
            waves * mainloop.max((mainloop + epilogue) / 2.0) + epilogue + ramp
        }
        _ => waves * (mainloop + epilogue),
    } / clock;

    let results = sizes.matrices() as f64 * sizes.rows as f64 * sizes.columns as f64;
    let readers = choice.kernel.tiles(sizes);
    let read =
        |which: usize| shape.operand_bytes[which] as f64 * if readers[1 - which] > 1 { 1.0 + REREADING } else { 1.0 };
    let matrices =
        shape.tensors.captured.iter().map(|(_, it)| it).filter(|it| it.is_matrix()).chain(shape.tensors.results());
    let result_bytes: usize = matrices.map(|it| it.element.bytes()).sum();
    // A dual GEMM has half as many results, and moves the gate only to keep it.
    let unmoved = if shape.tensors.second.is_none() { shape.tensors.out.element.bytes() } else { 0 };
    let result_bytes = if shape.is_dual { result_bytes.saturating_sub(unmoved) / 2 } else { result_bytes };
    let streaming = (read(A) + read(B) + results * result_bytes as f64) / rates.memory_bytes;
    // With more thread blocks than TPCs, some TPCs have two.
    let is_crowded = shape.on_hopper && 2 * work_tiles > multiprocessors;
    let excess = (work_tiles as f64 / multiprocessors as f64).ceil() * multiprocessors as f64 / work_tiles as f64 - 1.0;
    let streaming = streaming * if is_crowded { 1.0 + CROWDING * excess } else { 1.0 };
    let starting = LAUNCH_SECONDS + if choice.kernel.cluster_blocks() == 1 { 0.0 } else { CLUSTER_SECONDS };
    let parts = 4.0 * results * choice.splits as f64 / (REDUCE_SPEED * rates.memory_bytes);
    let reducing = if choice.splits > 1 { REDUCE_SECONDS + parts } else { 0.0 };
    let is_deep_wave = sizes.depth > SHALLOW_DEPTH && sizes.rows > WARPGROUP_ROWS && work_tiles <= wave;
    let pairing = if is_deep_wave && choice.kernel.cluster_blocks() > 1 { DEEP_CLUSTERS } else { 1.0 };
    starting + pairing * (computing.max(streaming) + LEAK * computing.min(streaming)) + reducing
}

/// A helper kernel that reads and writes `bytes`. Its launch overlaps the previous kernel.
pub fn copy_seconds(bytes: f64, chip: &Chip) -> f64 {
    LAUNCH_SECONDS / 2.0 + 2.0 * bytes / (0.9 * rates(chip).memory_bytes)
}
