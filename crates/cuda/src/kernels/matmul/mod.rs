//! The GEMM kernels, and the parts that they share.
//!
//! A thread block accumulates one tile of the output, a k-block at a time. With split-K it stores its partial result in
//! f32, and `helpers::split_k_reduce` adds those up. On Hopper a cluster of two can add its own instead.

pub mod epilogue;
mod gather;
pub mod groups;
pub mod hopper;
pub mod mma;
pub mod raster;
pub mod row_reduction;
pub mod scales;
mod scheduler;
pub mod staging;

use undivided_ptx::{Float, I32, TileShape};

/// Indices into pairs of operands, and into pairs of (M, N): each operand has one of the two.
pub const A: usize = 0;
pub const B: usize = 1;

/// Which of an operand's axes is contiguous in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Layout {
    /// K, as for both operands of `linear`.
    KMajor,
    /// M for A, or N for B.
    MnMajor,
}

impl Layout {
    /// The row and the column in memory of the element at (`outer`, `k`), where `outer` runs along M or N.
    pub fn place<T>(self, outer: T, k: T) -> [T; 2] {
        if self == Self::KMajor { [outer, k] } else { [k, outer] }
    }

    pub fn shape(self, element: Float, outer: usize, k: usize) -> TileShape {
        let [rows, columns] = self.place(outer, k);
        TileShape { element, rows, columns }
    }
}

/// A kernel's name, such as `matmul_hopper_bf16_nt_128x256x64`. As in BLAS, `t` is a transposed operand. B's type is
/// named only if it is not A's.
fn name(path: &str, elements: [Float; 2], layouts: [Layout; 2], [m, n, k]: [usize; 3]) -> String {
    let [a, b] = elements.map(Float::name);
    let types = if a == b { a.to_owned() } else { format!("{a}_{b}") };
    let [a, b] = [layouts[A] == Layout::MnMajor, layouts[B] == Layout::KMajor]
        .map(|transposed| if transposed { 't' } else { 'n' });
    format!("matmul_{path}_{types}_{a}{b}_{m}x{n}x{k}")
}

/// The coordinates of an element of the output.
#[derive(Clone, Copy)]
pub struct Coord {
    pub batch: [I32; 2],
    pub row: I32,
    pub column: I32,
}

impl Coord {
    fn offset(self, rows: impl Into<I32>, columns: impl Into<I32>) -> Self {
        Self { row: self.row + rows, column: self.column + columns, ..self }
    }

    fn transposed(self) -> Self {
        Self { row: self.column, column: self.row, ..self }
    }
}
