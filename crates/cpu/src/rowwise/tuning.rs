//! How a pass is cut into chunks, with the reason for each number.

use undivided_core::rowwise::{Algorithm, Operation, Pass};

use crate::simd::MAX_LANES;

/// Multiply-adds that take as long as one element's copies and exponential.
pub const ELEMENT_WORK: u64 = 16;
/// Elements in a chunk of short rows: 16 KB, so that two tiles stay in L1.
const CHUNK: usize = 4096;
/// Elements in the longest chunk of whole rows: 1 MB. From L2 it is still faster than taking the exponentials twice.
const LONGEST_CHUNK: usize = 256 << 10;
/// Longer rows would push each other out of L2.
pub const LONGEST_PREFETCHED: usize = 32 << 10;
/// Rows in a chunk whose lanes run across them: whole cache lines of any type, and several of them.
const ROWS_ACROSS: usize = 64;
/// Their columns in one part of a long row: enough that merging costs little.
const COLUMNS_ACROSS: usize = 1024;
/// Elements in a task: the CPU's prefetching needs long runs, and threads should not share the result's pages.
const TASK: usize = 64 << 10;

#[derive(Clone, Copy)]
pub struct Tiling {
    /// The most rows in a chunk.
    pub rows: usize,
    pub columns: usize,
    /// Whether a tile has a lane for each row.
    pub across: bool,
    pub chunks_per_task: usize,
}

impl Tiling {
    /// For a pass that is not empty.
    pub fn new(pass: &Pass) -> Self {
        let (adjacent_rows, length) = (pass.out.shape()[2], pass.columns());
        // Rows much shorter than a vector are better gathered into lanes of their own.
        let across = pass.lies_across() || (length <= MAX_LANES / 2 && adjacent_rows >= MAX_LANES);
        let (fewest_rows, part) = if across { (ROWS_ACROSS, COLUMNS_ACROSS) } else { (1, CHUNK) };
        let whole = match pass.algorithm {
            Some(algorithm) => algorithm == Algorithm::Row,
            None if pass.operation.is_elementwise() || pass.operation == Operation::Sum => false,
            None => length * fewest_rows <= LONGEST_CHUNK,
        };
        let columns = if whole { length } else { length.min(part) };
        let rows = match across {
            true => (CHUNK / columns).max(1).next_multiple_of(ROWS_ACROSS),
            false => (CHUNK / columns.next_multiple_of(MAX_LANES)).max(1),
        };
        let rows = rows.min(adjacent_rows);
        Self { rows, columns, across, chunks_per_task: (TASK / (rows * columns)).max(1) }
    }
}
