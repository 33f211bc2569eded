//! Split-K, for a small output with a long K: each split writes f32 sums, and a second pass adds them in their order.

use undivided_core::{DType, Result, View};

use super::tuning::{COMBINED, Tiling};
use super::{Epilogue, Operands};
use crate::memory::{Matrix, Memory, Scratch};
use crate::simd::Simd;
use crate::threads::Team;
use crate::tile::Tile;
use crate::tuning::LOAD_ROWS;

pub struct PartialSums {
    memory: Memory,
    /// (matrices, splits, rows, columns).
    scratch: Scratch,
    depth: usize,
}

impl PartialSums {
    pub fn new(memory: Memory, matrices: usize, tiling: &Tiling, [rows, columns]: [usize; 2]) -> Result<Self> {
        let layout = View::contiguous("out", 0, DType::F32, &[matrices, tiling.splits, rows, columns])?;
        Ok(Self { memory, scratch: Scratch::new(layout)?, depth: tiling.depth })
    }

    fn of(&self, matrix: usize, split: usize) -> Matrix {
        let view = &self.scratch.view;
        self.memory.pairs(view, matrix, split, 0..view.shape()[2], 0..view.shape()[3])
    }

    /// One split of a matrix's `operands`, as a GEMM of its own.
    pub fn split(&self, operands: &Operands, matrix: usize, split: usize) -> Operands {
        let operands = operands.terms(split * self.depth, self.depth);
        Operands { epilogue: Default::default(), second: None, out: self.of(matrix, split), ..operands }
    }

    pub fn combine<S: Simd>(&self, simd: S, team: &Team, operands: &(dyn Fn(usize) -> Operands + Sync)) -> Result<()> {
        let (view, [rows, columns]) = (&self.scratch.view, COMBINED);
        let (shape, threads) = (view.shape(), team.threads_for((view.elements() * LOAD_ROWS) as u64));
        let [down, across] = [shape[2].div_ceil(rows), shape[3].div_ceil(columns)];
        team.share(shape[0] * down * across, threads, &|queue| {
            let (mut sums, mut part) = (Tile::new(simd, rows, columns)?, Tile::new(simd, rows, columns)?);
            let mut epilogue = Epilogue::new(simd, &operands(0));
            for number in queue {
                let (matrix, corner) =
                    (number / (down * across), [number / across % down * rows, number % across * columns]);
                self.of(matrix, 0).part(corner, COMBINED).load(&mut sums);
                for split in 1..shape[1] {
                    self.of(matrix, split).part(corner, COMBINED).load(&mut part);
                    sums.blend(&part, |_| [1.0, 1.0]);
                }
                epilogue.finish(&mut sums, &operands(matrix).block(corner, COMBINED))?;
            }
            Ok(())
        })
    }
}
