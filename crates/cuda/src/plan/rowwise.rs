//! Plans softmax, add and their gradients: how threads and thread blocks share the rows, with the reason for each
//! number.

use undivided_core::rowwise::{Algorithm, Operation, Pass};
use undivided_core::{Result, ensure};
use undivided_ptx::launch::Address;
use undivided_ptx::{Target, warp};

use super::tensor::{Tensor, float};
use super::{Chip, Plan, PlanBuilder};
use crate::kernels::Variant;
use crate::kernels::helpers::VECTOR_BYTES;
use crate::kernels::rowwise::{Access, Arguments, Config, MAX_THREADS, STATS_BYTES, Stage};

/// Threads in a block, unless one row needs more.
const THREADS: usize = 256;
/// The most values that a thread holds: half of the 64 registers that it has in the largest thread block.
const VALUES: usize = 32;
/// Vectors that a thread has in flight where rows are short: enough to cover memory's latency at any occupancy.
const VECTORS: usize = 4;
/// The same for scalar loads.
const SCALARS: usize = 16;
/// The fewest threads that share a short row, so that a load covers whole cache lines.
const MIN_THREADS: usize = 8;
/// Shorter misaligned rows would be mostly edges.
const SHORTEST_PEELED: usize = 64;
/// Thread blocks per SM that long rows are split into, so that the last wave is a small part of the time.
const BLOCKS_EACH: usize = 16;
/// A second launch pays once one thread block would read more bytes than this.
const WORTH_A_LAUNCH: usize = 64 << 10;
/// A cluster pays above this.
const WORTH_A_CLUSTER: usize = 16 << 10;
/// With thread blocks up to this size an SM holds several, and one loads while another waits for its cluster. That
/// gains 5% in 16 bits. In f32 a block has twice the bytes to load, and half as many blocks gain 6%.
const OVERLAPPING_THREADS: usize = 512;
/// A cluster's spans are multiples of this many columns: whole cache lines.
const SPAN_UNIT: usize = 64;
/// Indices within a span have 32 bits.
const LONGEST_SPAN: usize = 1 << 30;

pub fn rowwise(pass: &Pass, chip: &Chip) -> Result<Plan> {
    let mut builder = PlanBuilder::new(chip, false)?;
    if pass.out.elements() == 0 {
        return Ok(builder.finish());
    }
    let tensors = [&pass.inputs[0], &pass.inputs[1], &pass.out].map(Tensor::of);
    let (config, span) = choose(pass, access(pass, &tensors), chip, builder.target);
    let (shape, parts) = (pass.out.shape(), pass.columns().div_ceil(span).max(1));
    let row_blocks = pass.rows().div_ceil(config.rows);
    let fits = |count: usize| i32::try_from(count).is_ok();
    ensure!(
        fits(row_blocks.saturating_mul(parts)) && (!config.nested || shape[1..3].iter().copied().all(fits)),
        Unsupported,
        "expected a tensor that under 2^31 thread blocks cover, got shape {:?}",
        pass.inputs[0].shape()
    );
    let is_split = parts > config.cluster && !pass.operation.is_elementwise();
    let arguments = Arguments {
        tensors: tensors.map(|tensor| tensor.arguments()),
        rows: pass.rows() as i64,
        extents: [shape[1] as i32, shape[2] as i32],
        columns: pass.columns() as i64,
        parts: parts as i32,
        span: span as i32,
        stats: if is_split { builder.scratch(pass.rows() * parts * STATS_BYTES) } else { Address::NULL },
    };
    for &stage in if is_split { &[Stage::Reduce, Stage::Finish][..] } else { &[Stage::Whole] } {
        // A sum's last stage reads only the stats.
        let only_merges = stage == Stage::Finish && pass.operation == Operation::Sum;
        let config = Config { stage, loops: config.loops || only_merges, ..config };
        let blocks = if only_merges { row_blocks } else { row_blocks * parts };
        builder.launch(Variant::Rowwise(config, builder.target), blocks, &arguments);
    }
    Ok(builder.finish())
}

fn access(pass: &Pass, tensors: &[Tensor; 3]) -> Access {
    let tensors = &tensors[..if pass.operation == Operation::Sum { 2 } else { 3 }];
    let misalignment = |tensor: &Tensor| {
        let [first, second, third, _] = tensor.strides;
        [tensor.address.resolve(Default::default()) as i64, first, second, third]
            .map(|at| at.rem_euclid(VECTOR_BYTES as i64))
    };
    let is_like_first = |tensor: &Tensor| {
        tensor.strides[3] == tensor.dtype.bytes() as i64 && misalignment(tensor) == misalignment(&tensors[0])
    };
    if pass.lies_across() {
        Access::Transposed
    } else if tensors.iter().all(|tensor| tensor.has_aligned_rows(VECTOR_BYTES)) {
        Access::Aligned
    } else if pass.columns() >= SHORTEST_PEELED && tensors.iter().all(is_like_first) {
        Access::Peeled
    } else {
        Access::Scalar
    }
}

/// The kernel, and the columns in a span.
fn choose(pass: &Pass, access: Access, chip: &Chip, target: Target) -> (Config, usize) {
    let (operation, columns, multiprocessors) = (pass.operation, pass.columns().max(1), chip.multiprocessors as usize);
    let base = Config {
        operation,
        input: float(pass.inputs[0].dtype),
        output: float(pass.out.dtype),
        access,
        stage: Stage::Whole,
        rows: 1,
        threads: 1,
        cluster: 1,
        loads: 1,
        loops: false,
        nested: pass.rows() != pass.out.shape()[2],
    };
    let width = base.width();
    let most_loads = if width == 1 { SCALARS } else { VALUES / width } / operation.inputs();
    let usual_loads = most_loads.min(if width == 1 { SCALARS } else { VECTORS } / operation.inputs());
    let (fewest_threads, fewest_rows) = match access {
        Access::Transposed => (1, warp::LANES),
        Access::Peeled => (2 * width, 1),
        _ => (MIN_THREADS.min(columns.div_ceil(width).next_power_of_two()), 1),
    };
    // The smallest block that holds a span in its registers.
    let holding = |span: usize| {
        let threads_with = |loads: usize| span.div_ceil(width * loads).next_power_of_two().max(fewest_threads);
        let threads = threads_with(usual_loads).min((THREADS / fewest_rows).max(threads_with(most_loads)));
        Config { threads, rows: (THREADS / threads).max(fewest_rows), loads: span.div_ceil(width * threads), ..base }
    };
    let chunk = THREADS / fewest_rows * usual_loads * width;
    if operation.is_elementwise() {
        return (holding(columns.min(chunk)), chunk);
    }

    let is_forced = pass.algorithm == Some(Algorithm::Row);
    // The bytes that a block reads, if there are too few blocks to fill the chip.
    let block_bytes = |config: &Config, span: usize| {
        let is_sparse = !is_forced && 2 * pass.rows().div_ceil(config.rows) * config.cluster <= multiprocessors;
        if is_sparse { config.rows * span * base.input.bytes() * operation.inputs() } else { 0 }
    };
    let has_clusters = target == Target::Hopper && access != Access::Transposed && !is_forced;
    let clusters = (0..=if has_clusters { chip.cluster_blocks.ilog2() } else { 0 }).map(|doublings| {
        let span = if doublings == 0 { columns } else { columns.div_ceil(1 << doublings).next_multiple_of(SPAN_UNIT) };
        (Config { cluster: 1 << doublings, ..holding(span) }, span)
    });
    let held = clusters.filter(|(config, span)| {
        config.rows * config.threads <= MAX_THREADS && block_bytes(config, *span) <= WORTH_A_LAUNCH
    });
    // Otherwise the smallest cluster is fastest.
    let cost = |(config, span): &(Config, usize)| {
        let is_crowded = config.cluster > 1 && base.input.bytes() == 2 && config.threads > OVERLAPPING_THREADS;
        (block_bytes(config, *span).max(WORTH_A_CLUSTER), is_crowded)
    };
    if let Some(best) = held.min_by_key(cost) {
        return best;
    }
    let streamed = holding(chunk);
    // Every part merges the stats of all parts, so there should be fewer parts than it has columns.
    let filling = (BLOCKS_EACH * multiprocessors).div_ceil(pass.rows().div_ceil(streamed.rows));
    let parts = if is_forced { 1 } else { filling.min(columns.isqrt().div_ceil(2)) };
    let span = columns.div_ceil(parts).next_multiple_of(chunk).min(LONGEST_SPAN);
    (Config { loops: span > chunk, ..streamed }, span)
}
