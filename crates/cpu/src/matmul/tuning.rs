//! How a GEMM is cut into tasks, with the reason for each number.

use super::Operands;
use super::microkernel::Microkernel;
use crate::memory::Matrix;
use crate::pack::lies_transposed;
use crate::simd::Simd;
use crate::simd::amx::BLOCK;
use crate::simd::microkernel::{DEPTH, ROW_STRIDE, ROWS};
use crate::threads::Team;
use crate::tile::tile_bytes;
use crate::tuning::{Footprint, SCRATCH_BYTES, TASKS_PER_THREAD};

/// Up to this many rows, packing `b` takes longer than it saves.
pub const FEW_ROWS: usize = 4;
/// Terms of a slice for dot products: long streams, while their rows of `a` stay in L2.
pub const DOT_DEPTH: usize = 8192;
/// Terms of a slice for scaled rows. Only the size of a tile depends on it.
pub const SCALED_DEPTH: usize = 1024;
/// Columns of a block of few rows: some pages of each row of `b`, while a row of accumulators stays in L1.
const STREAMED_COLUMNS: usize = 4096;
/// Reading an element of `b` from memory takes as long as multiplying it with this many rows.
const ROWS_WORTH_A_READ: usize = 16;
/// Storing an element takes as long as this many of its terms, even with K = 0.
const EPILOGUE_TERMS: usize = 16;
/// The share of a task that the threads end apart, since cores differ in speed.
const IMBALANCE: f32 = 0.25;

/// Split-K: the fewest terms of a split, which make writing and reading its sums a trifle.
const SPLIT_DEPTH: usize = 2048;
/// Fewer splits gain less than the second pass costs, and more are not needed by any CPU.
const SPLITS: std::ops::RangeInclusive<usize> = 4..=32;
/// Of all splits' sums together: 4 MB. Larger outputs have blocks enough.
const SPLIT_ELEMENTS: usize = 1 << 20;
/// A thinner output counts as this wide, since its time goes to reading the other operand.
const LEAST_SIDE: usize = 128;
/// Rows and columns that the combine step takes at once: two tiles of them stay in L1.
pub const COMBINED: [usize; 2] = [16, 256];

/// The sizes that suit a microkernel's caches.
#[derive(Clone, Copy)]
pub struct Blocking {
    /// Rows that are packed together from an `a` that lies transposed: whole vectors, and whole panels.
    pub transposed_rows: usize,
    /// Lanes of K in a slice.
    pub slice_lanes: usize,
    /// Vectors across a block.
    block_vectors: usize,
    /// Rows in a block: packing `b` then takes a few percent of the time.
    block_rows: usize,
    /// Packing an element of `a`, which is prefetched, and one of `b`, in multiply-adds.
    packing_costs: [f32; 2],
}

impl Blocking {
    fn new<S: Simd>(simd: S) -> Self {
        match simd.amx() {
            // A slice of `b` takes half of L2: 512 KB with AVX-512, and less on CPUs without.
            None => Self {
                transposed_rows: 8 * ROWS,
                slice_lanes: DEPTH,
                block_vectors: 16,
                block_rows: 176 * ROWS,
                packing_costs: [6.0, ROWS_WORTH_A_READ as f32],
            },
            // On 16 cores, slices of 256 to 1024 lanes and blocks of 8 to 32 vectors differed little beyond the noise.
            // These leave most of L2 to a sibling hyperthread. Packing costs more multiply-adds, as those are faster.
            Some(_) => Self {
                transposed_rows: BLOCK,
                slice_lanes: 512,
                block_vectors: 8,
                block_rows: 512,
                packing_costs: [40.0, 100.0],
            },
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Blocked,
    Dots,
    ScaledRows,
}

pub struct Tiling {
    pub method: Method,
    pub blocking: Blocking,
    /// The most rows and columns in a block.
    pub size: [usize; 2],
    /// Down and across one matrix.
    pub blocks: [usize; 2],
    /// Of K, and the terms in each. Only the problem's sizes decide them, so threads change no bit.
    pub splits: usize,
    pub depth: usize,
    pub threads: usize,
}

/// Whether to find the output's transpose instead: to have few rows rather than few columns, or else dense stores.
pub fn swaps(out: Matrix) -> bool {
    let [rows, columns] = out.size();
    if rows.min(columns) <= FEW_ROWS { columns < rows && rows > FEW_ROWS } else { lies_transposed(out) }
}

/// The splits of K, and the terms in each.
fn split_k(matrices: usize, [rows, columns]: [usize; 2], depth: usize) -> (usize, usize) {
    let elements = matrices.saturating_mul(rows.max(LEAST_SIDE)).saturating_mul(columns.max(LEAST_SIDE));
    let splits = (depth / SPLIT_DEPTH).min(SPLIT_ELEMENTS / elements).min(*SPLITS.end());
    // Each split starts on a cache line.
    let each = if SPLITS.contains(&splits) { depth.div_ceil(splits).next_multiple_of(BLOCK) } else { depth };
    (if each == depth { 1 } else { depth.div_ceil(each) }, each)
}

impl Tiling {
    /// For so many `matrices`, none larger than `operands`.
    pub fn new<S: Simd>(simd: S, operands: &Operands, matrices: usize, may_split: bool, team: &Team) -> Self {
        let (whole @ [rows, columns], blocking, kernel) =
            (operands.out.size(), Blocking::new(simd), Microkernel { simd });
        let depth = operands.a.size()[1];
        let (splits, depth) = if may_split { split_k(matrices, whole, depth) } else { (1, depth) };
        let matrices = matrices * splits;
        let method = match rows {
            ..=FEW_ROWS if operands.b.transposed().has_dense_rows() => Method::Dots,
            ..=FEW_ROWS if operands.b.has_dense_rows() => Method::ScaledRows,
            _ => Method::Blocked,
        };
        let work =
            [matrices, rows.max(ROWS_WORTH_A_READ), columns, depth.max(EPILOGUE_TERMS)].map(|factor| factor as u64);
        let threads = team.threads_for(work.into_iter().fold(1, u64::saturating_mul));

        let units = [blocking.transposed_rows, kernel.strip_vectors() * S::LANES];
        let widest = if method == Method::Blocked { blocking.block_vectors * S::LANES } else { STREAMED_COLUMNS };
        let fewest = [rows.div_ceil(blocking.block_rows), columns.div_ceil(widest)];
        let size_of =
            |blocks: [usize; 2]| [0, 1].map(|axis| whole[axis].div_ceil(blocks[axis]).next_multiple_of(units[axis]));
        let blocks_of = |size: [usize; 2]| [0, 1].map(|axis| whole[axis].div_ceil(size[axis]));
        let (lanes, slice_lanes) = (kernel.lanes(depth), blocking.slice_lanes);
        let bytes = |[rows, columns]: [usize; 2]| match method {
            Method::Blocked => {
                let accumulators = if lanes > slice_lanes { rows } else { 0 } + kernel.panel_rows();
                tile_bytes(lanes.min(slice_lanes) + accumulators, columns)
                    + tile_bytes(blocking.transposed_rows, slice_lanes.max(ROW_STRIDE))
            }
            _ => tile_bytes(FEW_ROWS, columns + DOT_DEPTH),
        };
        // Each block packs its own operands into its core's L2, so the best cut is the one that repeats least of that.
        let time = |size: [usize; 2]| {
            let ([down, across], [a_cost, b_cost]) = (blocks_of(size), blocking.packing_costs);
            let [rows, columns] = [0, 1].map(|axis| size[axis].min(whole[axis]) as f32);
            let waves = (matrices * down * across).div_ceil(threads) as f32 + IMBALANCE;
            waves * (rows * columns + a_cost * rows + b_cost * columns)
        };
        let mut size = size_of(fewest);
        if threads > 1 {
            // Scaled rows are read fastest in long runs, so they are cut no more than the threads need.
            let most_tasks = if method == Method::ScaledRows { threads } else { threads * TASKS_PER_THREAD };
            let most_across = columns.div_ceil(units[1]).min(most_tasks.div_ceil(matrices)).max(fewest[1]);
            let cuts = (fewest[1]..=most_across).flat_map(|across| {
                [1, 2, TASKS_PER_THREAD].map(|waves| [fewest[0].max(waves * threads / (matrices * across)), across])
            });
            let timed = cuts.map(size_of).map(|size| (time(size), size));
            size = timed.min_by(|one, other| one.0.total_cmp(&other.0)).map_or(size, |(_, size)| size);
        }
        while bytes(size) * threads > SCRATCH_BYTES {
            // Rows take memory only as accumulators.
            let can_halve = |&axis: &usize| size[axis] > units[axis] && (axis == 1 || lanes > slice_lanes);
            let Some(axis) = (0..2).filter(can_halve).max_by_key(|&axis| size[axis]) else { break };
            size[axis] = size[axis].div_ceil(2).next_multiple_of(units[axis]);
        }
        Self {
            method,
            blocking,
            size: [0, 1].map(|axis| size[axis].min(whole[axis])),
            blocks: blocks_of(size),
            splits,
            depth,
            threads: Footprint { fixed: bytes(size), per_panel: 0 }.threads_within_budget(threads),
        }
    }
}
