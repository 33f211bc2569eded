//! Plans the norms and RoPE: how threads and thread blocks share the rows, with the reason for each number.

use undivided_core::norm::Pass;
use undivided_core::{Result, View, ensure};
use undivided_ptx::launch::Address;
use undivided_ptx::warp;

use super::tensor::{Tensor, float};
use super::{Chip, Plan, PlanBuilder};
use crate::kernels::Variant;
use crate::kernels::helpers::VECTOR_BYTES;
use crate::kernels::norm::{Arguments, Backward, Config, RotationArguments, RotationConfig, reduce};

/// Threads in a block, unless one row needs more.
const THREADS: usize = 256;
/// The most threads that share a row. One such block leaves each 128 registers.
const MOST_THREADS: usize = 512;
/// Vectors that a thread has in flight: enough to cover memory's latency.
const VECTORS: usize = 4;
/// The most values that a thread holds backward, where each takes up to five registers.
const BACKWARD_VALUES: usize = 16;
/// The fewest threads that share a short row, so that a load covers whole cache lines.
const FEWEST_THREADS: usize = 8;
/// Rows and columns are numbered in 32 bits, with room for a step beyond the last.
const LARGEST: usize = 1 << 30;

pub fn norm(pass: &Pass, chip: &Chip) -> Result<Plan> {
    let (mut builder, call) = (PlanBuilder::new(chip, false)?, &pass.call);
    let (columns, shape) = (call.columns(), pass.out.shape());
    ensure!(
        pass.rows().max(columns) <= LARGEST,
        Unsupported,
        "expected at most 2^30 rows and 2^30 columns, got {} and {columns}",
        pass.rows()
    );
    if pass.out.elements() == 0 {
        pass.gradients().try_for_each(|gradient| builder.clear(&Tensor::of(&gradient)))?;
        return Ok(builder.finish());
    }
    let (config, groups) = (choose(pass, chip), pass.groups());
    let rows = pass.rows() / groups;
    let mut parts = rows.div_ceil(config.rows);
    if config.gradients() > 0 {
        // One wave of persistent blocks, which all take as many steps.
        let most = (config.resident * chip.multiprocessors as usize / groups).max(1);
        parts = parts.div_ceil(parts.div_ceil(most));
    }
    let terms = parts * config.partial_rows();
    let partials = builder.scratch(groups * terms * config.gradients() * columns * size_of::<f32>());
    let tensor = |view: Option<View>| Tensor::optional(view).arguments();
    let arguments = Arguments {
        x: tensor(Some(call.x)),
        residual: tensor(addend(pass)),
        weight: tensor(call.weight),
        bias: tensor(call.bias),
        grad: tensor(pass.backward.map(|backward| backward.grad)),
        out: tensor(Some(pass.out)),
        sum: tensor(pass.sum),
        scale: tensor(pass.scale),
        rotation: RotationArguments {
            cos: tensor(call.rotation.map(|rotation| rotation.cos)),
            sin: tensor(call.rotation.map(|rotation| rotation.sin)),
            positions: tensor(call.rotation.and_then(|rotation| rotation.positions)),
            covered: call.rotation.map_or(0, |rotation| rotation.covered() as i32),
            record: Address::Absolute(chip.fault_record),
        },
        extents: [shape[1] as i32, shape[2] as i32],
        columns: columns as i32,
        inverse_columns: (columns as f64).recip() as f32,
        eps: call.eps as f32,
        rows: rows as i32,
        parts: parts as i32,
        partials: if config.gradients() > 0 { partials } else { Address::NULL },
    };
    builder.launch(Variant::Norm(config, builder.target), groups * parts, &arguments);

    let mut wanted = pass.gradients();
    if let gradients @ [Some(first), _] = [wanted.next(), wanted.next()] {
        let blocks = groups * columns.div_ceil(reduce::COLUMNS);
        let fits = blocks.max(groups * terms) <= LARGEST;
        ensure!(fits, Unsupported, "expected a weight of under 2^30 elements, got shape {:?}", first.shape());
        let arguments = reduce::Arguments {
            gradients: gradients.map(tensor),
            partials,
            terms: terms as i32,
            extents: [1, 2].map(|axis| first.shape()[axis] as i32),
            columns: columns as i32,
        };
        let config = reduce::Config { gradients: gradients.map(|view| view.map(|view| float(view.dtype))) };
        builder.launch(Variant::NormReduce(config, builder.target), blocks, &arguments);
    }
    Ok(builder.finish())
}

/// The residual, or backward the sum's gradient.
fn addend(pass: &Pass) -> Option<View> {
    pass.call.residual.or(pass.backward.and_then(|backward| backward.grad_sum))
}

/// Elements in a load: 16 bytes of `x` if all tensors allow that, and otherwise one.
fn width(pass: &Pass) -> usize {
    let (call, width) = (&pass.call, VECTOR_BYTES / pass.call.x.dtype.bytes());
    let takes =
        |view: &View, count: usize| Tensor::of(view).has_aligned_rows((count * view.dtype.bytes()).min(VECTOR_BYTES));
    let grad = pass.backward.map(|backward| backward.grad);
    let views = [Some(call.x), addend(pass), call.weight, call.bias, grad, Some(pass.out), pass.sum];
    let rotates_vectors = call.rotation.is_none_or(|rotation| {
        let (pairing, pairs) = (rotation.pairing, rotation.pairs());
        let entries = if pairing.interleaved && !pairing.per_column { width / 2 } else { width };
        [pairing.head_dim, if pairing.interleaved { 2 * pairs } else { pairs }].iter().all(|run| run % width == 0)
            && takes(&rotation.cos, entries)
            && takes(&rotation.sin, entries)
    });
    if rotates_vectors && views.iter().flatten().all(|view| takes(view, width)) { width } else { 1 }
}

fn choose(pass: &Pass, chip: &Chip) -> Config {
    let (call, width) = (&pass.call, width(pass));
    let vectors = call.columns() / width;
    let mut most_loads = if pass.backward.is_some() { VECTORS.min(BACKWARD_VALUES / width) } else { VECTORS };
    let threads_with = |loads: usize| match vectors.div_ceil(loads).max(vectors.min(FEWEST_THREADS)) {
        threads @ ..=warp::LANES => threads.next_power_of_two(),
        threads => threads.next_multiple_of(warp::LANES),
    };
    // Strided or misaligned rows loop at any length, so that they need few variants of the kernel.
    let loops = width == 1 || threads_with(most_loads) > MOST_THREADS;
    // A few rows, as in decoding, finish soonest with a load for each thread.
    if !loops && pass.rows() * vectors <= chip.multiprocessors as usize * THREADS {
        most_loads = 1;
    }
    let threads = threads_with(most_loads).min(MOST_THREADS);
    let threads = if loops { threads.next_power_of_two() } else { threads };
    let rows = (THREADS / threads).max(1);
    Config {
        kind: call.kind,
        x: float(call.x.dtype),
        out: float(pass.out.dtype),
        residual: addend(pass).is_some(),
        weight: call.weight.map(|view| float(view.dtype)),
        plus_one: call.plus_one,
        bias: call.bias.map(|view| float(view.dtype)),
        rotation: call.rotation.map(|rotation| RotationConfig {
            pairing: rotation.pairing,
            pairs: rotation.pairs(),
            float: float(rotation.cos.dtype),
            position_bytes: rotation.positions.map(|view| view.dtype.bytes()),
        }),
        backward: pass.backward.map(|backward| Backward {
            grad: float(backward.grad.dtype),
            dweight: backward.dweight.is_some(),
            dbias: backward.dbias.is_some(),
        }),
        axes: pass.out.shape()[..3].iter().filter(|&&extent| extent > 1).count(),
        width,
        loads: if loops { most_loads } else { vectors.div_ceil(threads) },
        loops,
        threads,
        rows,
        resident: (MOST_THREADS / (rows * threads)).max(1),
    }
}
