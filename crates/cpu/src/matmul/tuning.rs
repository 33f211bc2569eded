//! How a GEMM is cut into tasks, with the reason for each number.

use undivided_core::matmul::Gemm;

use super::Operands;
use super::pack::lies_transposed;
use crate::memory::Matrix;
use crate::simd::Simd;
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
/// Rows that are packed together from an `a` that lies transposed: whole vectors, and whole panels.
pub const TRANSPOSED_ROWS: usize = 8 * ROWS;
/// Rows of `b` between the one that is packed and the one that is prefetched: about memory's latency.
pub const PACKED_AHEAD: usize = 8;
/// Rows in a block: packing `b` then takes about 1% of the time.
const BLOCK_ROWS: usize = 22 * TRANSPOSED_ROWS;
/// Vectors across a block. Its slice of `b` takes half of L2: 512 KB with AVX-512, and less on CPUs without.
const BLOCK_VECTORS: usize = 16;
/// Reading an element of `b` from memory takes as long as multiplying it with this many rows.
const ROWS_WORTH_A_READ: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Blocked,
    Dots,
    ScaledRows,
}

pub struct Tiling {
    pub method: Method,
    /// The most rows and columns in a block.
    pub size: [usize; 2],
    /// Down and across one matrix.
    pub blocks: [usize; 2],
    pub depth: usize,
    pub threads: usize,
}

/// Whether to find the output's transpose instead: to have few rows rather than few columns, or else dense stores.
pub fn swaps(out: Matrix) -> bool {
    let [rows, columns] = out.size();
    if rows.min(columns) <= FEW_ROWS { columns < rows && rows > FEW_ROWS } else { lies_transposed(out) }
}

impl Tiling {
    pub fn new<S: Simd>(operands: &Operands, gemm: &Gemm, team: &Team) -> Self {
        let (whole @ [rows, columns], depth, matrices) = (operands.out.size(), gemm.sizes.depth, gemm.sizes.matrices());
        let method = match rows {
            ..=FEW_ROWS if operands.b.transposed().has_dense_rows() => Method::Dots,
            ..=FEW_ROWS if operands.b.has_dense_rows() => Method::ScaledRows,
            _ => Method::Blocked,
        };
        let work = [matrices, rows.max(ROWS_WORTH_A_READ), columns, depth.max(1)].map(|factor| factor as u64);
        let threads = team.threads_for(work.into_iter().fold(1, u64::saturating_mul));

        let units = [TRANSPOSED_ROWS, S::TILE_WIDTH * S::LANES];
        let most = [BLOCK_ROWS, if method == Method::Blocked { BLOCK_VECTORS * S::LANES } else { STREAMED_COLUMNS }];
        let mut blocks = [0, 1].map(|axis| whole[axis].div_ceil(most[axis]));
        let size_of =
            |blocks: [usize; 2]| [0, 1].map(|axis| whole[axis].div_ceil(blocks[axis]).next_multiple_of(units[axis]));
        let bytes = |[rows, columns]: [usize; 2]| match method {
            Method::Blocked => tile_bytes(DEPTH + rows + ROWS, columns) + tile_bytes(TRANSPOSED_ROWS, ROW_STRIDE),
            _ => tile_bytes(FEW_ROWS, columns + DOT_DEPTH),
        };
        // Scaled rows are read fastest in long runs, so they are cut no more than the threads need.
        let wanted = if threads == 1 || method == Method::ScaledRows { threads } else { threads * TASKS_PER_THREAD };
        while matrices * blocks[0] * blocks[1] < wanted || bytes(size_of(blocks)) * threads > SCRATCH_BYTES {
            let size = size_of(blocks);
            let Some(axis) = (0..2).filter(|&axis| size[axis] > units[axis]).max_by_key(|&axis| size[axis]) else {
                break;
            };
            blocks[axis] *= 2;
        }
        let size = size_of(blocks);
        Self {
            method,
            size: [0, 1].map(|axis| size[axis].min(whole[axis])),
            blocks: [0, 1].map(|axis| whole[axis].div_ceil(size[axis])),
            depth,
            threads: Footprint { fixed: bytes(size), per_panel: 0 }.threads_within_budget(threads),
        }
    }
}
