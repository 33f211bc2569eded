//! How long a product takes. A step is bound by the tensor cores, by shared memory or by its loads, and a launch by its
//! waves of tiles or by device memory. The numbers are fitted to times on an H100 and an H200.

use undivided_ptx::{Float, TileShape};

use super::candidates::{self, Choice, FEWEST_STAGES, Kernel, Shape};
use crate::kernels::matmul::hopper::{self, Exit};
use crate::kernels::matmul::staging::PANEL;
use crate::kernels::matmul::{Layout, mma};
use crate::plan::Chip;

/// From one launch's end to the next one's first product.
const LAUNCH_SECONDS: f64 = 2.1e-6;
/// What a cluster adds to that.
const CLUSTER_SECONDS: f64 = 0.2e-6;
/// What adding up splits takes at least, and the share of memory's speed at which their sums go out and come back.
const SUMMING_SECONDS: f64 = 1.2e-6;
const SUMMING_SPEED: f64 = 0.75;
/// That a multiprocessor reads from its shared memory in a cycle.
const SHARED_BYTES: f64 = 128.0;
/// That tensor copies write there and warpgroups' products read, together.
const OPERAND_BYTES: f64 = 184.0;
/// That a tensor copy takes for a panel's row: one that is a line of the cache, one that straddles two, and one that
/// ends beyond the matrix.
const ROW_CYCLES: [f64; 3] = [1.33, 4.4, 10.0];
/// That L2 gives all blocks in a cycle: without clusters, and with them, as those are placed far from their neighbours.
const CACHE_BYTES: [f64; 2] = [6430.0, 5640.0];
/// What an operand adds to its time in memory if several blocks ask for it, each by itself.
const REREADING: f64 = 0.06;
/// Multiprocessors come in pairs that share a path to memory. The share of the busiest pair's excess that shows.
const CROWDING: f64 = 0.26;
/// The clock of a warpgroup's products, if no bytes moved.
const HOPPER_CYCLES: f64 = 1.785e9;
/// The clock is bound by power, so each byte that moves costs cycles: as it leaves L2, and as it enters a stage.
const BYTE_CYCLES: [f64; 2] = [0.00034, 0.003];
/// For the same reason, the multiprocessors that idle in the last wave give this share of their time to the others.
const IDLE_RETURN: f64 = 0.3;
/// The share of the lesser of computing and streaming that shows in the time all the same.
const LEAK: f64 = 0.2;
/// From the start of a thread's copy to its end, while memory is busy.
const COPY_CYCLES: f64 = 1800.0;

/// What a chip does in a second under load.
struct Rates {
    cycles: f64,
    memory_bytes: f64,
    /// Multiply-adds of 16-bit `mma.sync`, in one cycle of one multiprocessor.
    mma_products: f64,
}

/// Those of an H100 SXM, and from their data sheets those of the A100 and the RTX 4090.
fn rates(chip: &Chip) -> Rates {
    match chip.capability {
        (9 | 10, _) => Rates { cycles: 1.6e9, memory_bytes: 3.2e12, mma_products: 1000.0 },
        (8, 0) => Rates { cycles: 1.4e9, memory_bytes: 1.7e12, mma_products: 900.0 },
        _ => Rates { cycles: 2.5e9, memory_bytes: 0.9e12, mma_products: 256.0 },
    }
}

/// The cycles of a step, and of a tile's end, while so many `blocks` work in bands of `band` rows of tiles.
fn hopper_cycles(shape: &Shape, config: &hopper::Config, blocks: usize, band: usize) -> [f64; 2] {
    let ([rows, columns], depth) = (config.tile().map(|extent| extent as f64), config.depth as f64);
    let fetched = [0, 1].map(|side| candidates::loaded(config, side, &shape.sizes).bytes());
    let arriving = (fetched[0] * config.sharers(0) + fetched[1] * config.sharers(1)) as f64;
    // No product is faster than one of 64 columns.
    let products = rows * columns.max(64.0) * depth / 2048.0;
    // Each 64 rows read all of the right operand again.
    let reading = 2.0 * depth * (rows + rows / 64.0 * columns);
    let products = products.max((config.stage_bytes() as f64 + reading) / OPERAND_BYTES);
    let moving = BYTE_CYCLES[0] * (fetched[0] + fetched[1]) as f64 + BYTE_CYCLES[1] * arriving;
    // A cluster's blocks wait for each other, which takes a spare stage to hide.
    let coupling = if config.cluster_blocks() > 1 && config.stages == FEWEST_STAGES { 1.01 } else { 1.0 };
    let copying = |side: usize| {
        let (is_across, extent) =
            (config.layouts[side] == Layout::Across, [shape.sizes.rows, shape.sizes.columns][side]);
        let straddles = !shape.on_lines[side] || (is_across && !config.tile()[side].is_multiple_of(PANEL));
        let beyond = (config.loaded(side).panels().saturating_sub(extent / PANEL) * config.loaded(side).rows)
            * usize::from(is_across);
        let within = fetched[side] / TileShape::ROW_BYTES - beyond;
        within as f64 * ROW_CYCLES[usize::from(straddles)] + beyond as f64 * ROW_CYCLES[2]
    };
    // A width that ends inside a panel loses a little, and more where it makes the loads straddle lines.
    let is_odd = config.columns > PANEL && !config.columns.is_multiple_of(PANEL);
    let oddness = match config.layouts[1] {
        Layout::Along if is_odd => 1.005,
        Layout::Across if is_odd => 1.2,
        _ => 1.0,
    };
    // Neighbouring blocks in a band ask for the same right operand, and their requests are merged.
    let requested = fetched[0] + fetched[1] / if config.sharers(1) == 1 { band.min(2) } else { 1 };
    let fetching = (blocks * requested) as f64 / CACHE_BYTES[usize::from(config.cluster_blocks() > 1)];
    let step = coupling * oddness * (products.max(copying(0) + copying(1)) + moving).max(fetching);
    let per_result = match config.exit {
        Exit::Staged(staged) if staged.mapped && is_odd => 0.04,
        Exit::Staged(staged) if staged.mapped => 0.01,
        // Misaligned rows cost by the row, and twice as much if a warpgroup has to wait for a buffer.
        Exit::Staged(staged) if staged.buffers * PANEL >= config.strips * config.columns => 20.0 / columns,
        Exit::Staged(_) => 40.0 / columns,
        Exit::Direct(direct) if direct.paired => 0.25,
        Exit::Direct(_) => 0.5,
    };
    [step, 300.0 + per_result * rows.min(shape.sizes.rows as f64) * columns]
}

/// Likewise, where `together` blocks share a multiprocessor.
fn mma_cycles(config: &mma::Config, together: usize, rates: &Rates) -> [f64; 2] {
    let results = (config.tile()[0] * config.tile()[1]) as f64;
    // Three products at half the rate. On top come a warp's loads, and in f32 the arithmetic that splits them.
    let (slowness, loading) = if config.element == Float::F32 { (4.8, 1.0) } else { (1.0, 0.2) };
    let products = slowness * results * config.depth() as f64 / rates.mma_products;
    let fragments = (config.warps[0] * config.warps[1] * (config.warp_tile[0] + config.warp_tile[1])) as f64;
    let shared = fragments + config.stage_bytes() as f64 / SHARED_BYTES;
    let waiting = COPY_CYCLES / ((config.stages - 1) * together) as f64;
    // With one warp for each of a multiprocessor's four schedulers, nothing runs while that waits.
    let stalling = if together * config.threads() <= 128 { 1.15 } else { 1.0 };
    [(stalling * (products + loading * fragments)).max(shared).max(waiting), 1000.0 + 0.1 * results]
}

pub fn seconds(shape: &Shape, choice: &Choice, chip: &Chip) -> f64 {
    let shape = &shape.seen_by(&choice.kernel);
    let (sizes, rates, pieces) = (&shape.sizes, rates(chip), choice.pieces(&shape.sizes));
    let (at_once, multiprocessors) = (choice.kernel.blocks_at_once(chip), chip.multiprocessors as usize);
    let [step, ending] = match &choice.kernel {
        Kernel::Hopper(config) => hopper_cycles(shape, config, pieces.min(at_once), choice.kernel.band(sizes, chip)),
        Kernel::Mma(config) => mma_cycles(config, pieces.min(at_once).div_ceil(multiprocessors), &rates),
    };
    let waves = pieces as f64 / at_once.min(multiprocessors) as f64;
    let waves = waves.ceil() - IDLE_RETURN * (waves.ceil() - waves);
    let clock = if shape.on_hopper { HOPPER_CYCLES } else { rates.cycles };
    let computing = waves * (choice.steps_each(sizes) as f64 * step + ending) / clock;

    let results = sizes.matrices() as f64 * sizes.rows as f64 * sizes.columns as f64;
    let readers = choice.kernel.tiles(sizes);
    let read =
        |side: usize| shape.operand_bytes[side] as f64 * if readers[1 - side] > 1 { 1.0 + REREADING } else { 1.0 };
    let streaming = (read(0) + read(1) + results * shape.element.bytes() as f64) / rates.memory_bytes;
    // With more blocks than pairs, some pairs have two.
    let is_crowded = shape.on_hopper && 2 * pieces > multiprocessors;
    let excess = (pieces as f64 / multiprocessors as f64).ceil() * multiprocessors as f64 / pieces as f64 - 1.0;
    let streaming = streaming * if is_crowded { 1.0 + CROWDING * excess } else { 1.0 };
    let starting = LAUNCH_SECONDS + if choice.kernel.cluster() == [1, 1] { 0.0 } else { CLUSTER_SECONDS };
    let parts = 4.0 * results * choice.splits as f64 / (SUMMING_SPEED * rates.memory_bytes);
    let summing = if choice.splits > 1 { SUMMING_SECONDS + parts } else { 0.0 };
    starting + computing.max(streaming) + LEAK * computing.min(streaming) + summing
}

/// Of a small kernel that reads and writes `bytes`. It starts while the launch before it ends.
pub fn copy_seconds(bytes: f64, chip: &Chip) -> f64 {
    LAUNCH_SECONDS / 2.0 + 2.0 * bytes / (0.9 * rates(chip).memory_bytes)
}
