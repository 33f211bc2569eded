//! The matrix product's kernels, and the parts that they share.
//!
//! A block sums a tile of the result in steps along the depth. Where the depth is split between blocks, each stores its
//! sums in f32 and `helpers::split_k_reduce` adds them up.

pub mod activation;
pub mod hopper;
pub mod mma;
pub mod order;
pub mod output;
mod scheduler;
pub mod staging;

use undivided_ptx::{Float, I32, TileShape};

/// How an operand lies in memory. Its outer axis is the one that the result has too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// Its depth runs along its rows, as that of both operands of `linear`.
    Along,
    /// Its depth runs across its rows.
    Across,
}

impl Layout {
    /// The row and the column.
    pub fn place<T>(self, outer: T, depth: T) -> [T; 2] {
        if self == Self::Along { [outer, depth] } else { [depth, outer] }
    }

    pub fn shape(self, element: Float, outer: usize, depth: usize) -> TileShape {
        let [rows, columns] = self.place(outer, depth);
        TileShape { element, rows, columns }
    }
}

/// A kernel's name, such as `matmul_hopper_bf16_nt_128x256x64`. As in BLAS, `t` is an operand that lies transposed.
fn name(path: &str, element: Float, layouts: [Layout; 2], [rows, columns, depth]: [usize; 3]) -> String {
    let element = if let Float::Half(half) = element { half.name() } else { "f32" };
    let [left, right] = [Layout::Across, Layout::Along];
    let [left, right] = [layouts[0] == left, layouts[1] == right].map(|transposed| if transposed { 't' } else { 'n' });
    format!("matmul_{path}_{element}_{left}{right}_{rows}x{columns}x{depth}")
}

/// An element of the result.
#[derive(Clone, Copy)]
pub struct Corner {
    pub batch: [I32; 2],
    pub row: I32,
    pub column: I32,
}

impl Corner {
    fn further(self, rows: impl Into<I32>, columns: impl Into<I32>) -> Self {
        Self { row: self.row + rows, column: self.column + columns, ..self }
    }

    fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }
}
