//! How long a product takes: a step is bound by the tensor cores, shared memory or L2, a launch by its waves of tiles or
//! by device memory.

use undivided_ptx::Float;

use super::candidates::{Choice, Kernel, Shape};
use crate::kernels::matmul::hopper::{self, Exit};
use crate::kernels::matmul::mma;
use crate::plan::Chip;

/// From one launch's end to the next one's first product.
const LAUNCH_SECONDS: f64 = 2.0e-6;
/// That a multiprocessor reads from its shared memory in a cycle.
const SHARED_BYTES: f64 = 128.0;
/// That a multiprocessor takes from L2 in a cycle: alone, and when all do.
const L2_BYTES: [f64; 2] = [60.0, 40.0];
/// The share of a lesser bound that shows in the time all the same.
const LEAK: f64 = 0.1;

/// What a chip does.
struct Rates {
    cycles: f64,
    /// Multiply-adds of 16-bit `mma.sync` in a multiprocessor's cycle.
    mma_products: f64,
    memory_bytes: f64,
}

/// Hopper's are measured on an H100 SXM. The others are those of the data sheets of the A100 and the RTX 4090.
fn rates(chip: &Chip) -> Rates {
    match chip.capability {
        (9 | 10, _) => Rates { cycles: 1.65e9, mma_products: 1300.0, memory_bytes: 3.0e12 },
        (8, 0) => Rates { cycles: 1.4e9, mma_products: 1024.0, memory_bytes: 1.7e12 },
        _ => Rates { cycles: 2.5e9, mma_products: 256.0, memory_bytes: 0.9e12 },
    }
}

/// The time of things that run together.
fn together<const COUNT: usize>(times: [f64; COUNT]) -> f64 {
    let longest = times.into_iter().fold(0.0, f64::max);
    longest + LEAK * (times.into_iter().sum::<f64>() - longest)
}

/// A block's costs, in cycles unless named.
struct Costs {
    /// Of each step.
    products: f64,
    shared_bytes: f64,
    l2_bytes: f64,
    /// Of each tile.
    ending: f64,
}

fn hopper_costs(config: &hopper::Config) -> Costs {
    let ([rows, columns], depth) = (config.tile().map(|extent| extent as f64), config.depth as f64);
    let per_result = match config.exit {
        Exit::Staged(staged) if staged.mapped => 0.04,
        Exit::Staged(_) => 0.06,
        Exit::Direct(direct) if direct.paired => 0.15,
        Exit::Direct(_) => 0.3,
    };
    let stored_rows = if matches!(config.exit, Exit::Direct(_)) { config.loaded_rows as f64 } else { rows };
    Costs {
        products: rows * columns * depth / 2048.0,
        shared_bytes: rows / 64.0 * (64.0 + columns) * depth * 2.0,
        l2_bytes: (config.loaded(0).bytes() + config.loaded(1).bytes()) as f64,
        ending: 300.0 + per_result * stored_rows * columns,
    }
}

fn mma_costs(config: &mma::Config, rates: &Rates) -> Costs {
    let results = (config.tile()[0] * config.tile()[1]) as f64;
    // Three products at half the rate, and the arithmetic that splits the operands.
    let slowness = if config.element == Float::Single { 7.0 } else { 1.0 };
    let (warps, fragments) = (config.warps[0] * config.warps[1], config.warp_tile[0] + config.warp_tile[1]);
    Costs {
        products: slowness * results * config.depth() as f64 / rates.mma_products,
        shared_bytes: (warps * fragments * 128 + config.stage_bytes()) as f64,
        l2_bytes: config.stage_bytes() as f64,
        ending: 1000.0 + 0.15 * results,
    }
}

pub fn seconds(shape: &Shape, choice: &Choice, chip: &Chip) -> f64 {
    let (sizes, rates) = (&shape.sizes, rates(chip));
    let (costs, multiprocessors) = match &choice.kernel {
        Kernel::Hopper(config) => (hopper_costs(config), choice.kernel.blocks_at_once(chip)),
        Kernel::Mma(config) => (mma_costs(config, &rates), chip.multiprocessors as usize),
    };
    let pieces = choice.pieces(sizes);
    let busy = (pieces as f64 / multiprocessors as f64).min(1.0);
    let l2_rate = L2_BYTES[0].min(L2_BYTES[1] / busy);
    let step = together([costs.products, costs.shared_bytes / SHARED_BYTES, costs.l2_bytes / l2_rate]);
    let cycles = pieces.div_ceil(multiprocessors) as f64 * (choice.steps_each(sizes) as f64 * step + costs.ending);

    let results = sizes.matrices() as f64 * sizes.rows as f64 * sizes.columns as f64;
    let memory_bytes = shape.operand_bytes as f64 + results * shape.element.bytes() as f64;
    let summing = if choice.splits > 1 { copy_seconds(2.0 * results * choice.splits as f64, chip) } else { 0.0 };
    LAUNCH_SECONDS + together([cycles / rates.cycles, memory_bytes / rates.memory_bytes]) + summing
}

/// Of a launch that reads and writes `bytes`.
pub fn copy_seconds(bytes: f64, chip: &Chip) -> f64 {
    LAUNCH_SECONDS + 2.0 * bytes / (0.9 * rates(chip).memory_bytes)
}
