//! `matmul` and `linear`.
//!
//! A task is one block of the output, accumulated over all of K or over a split of it, in an order
//! that no count of threads changes.

mod blocked;
mod epilogue;
mod few_rows;
mod grouped;
mod microkernel;
mod split_k;
mod tuning;
mod widened;

use undivided_core::matmul::{self, Gemm};
use undivided_core::{DType, Result, bf16, f16};

use self::epilogue::Epilogue;
use self::split_k::PartialSums;
use self::tuning::{Method, Tiling};
use crate::memory::{Matrix, Memory};
use crate::simd::Simd;
use crate::simd::convert::Stored;
use crate::threads::{TaskQueue, Team};

/// `out = epilogue(a · b)`. What the epilogue captures has the output's size, and steps of zero where it broadcasts.
#[derive(Clone, Copy)]
struct Operands {
    a: Matrix,
    b: Matrix,
    epilogue: matmul::Epilogue<Matrix>,
    out: Matrix,
    second: Option<Matrix>,
}

impl Operands {
    fn new(memory: Memory, gemm: &Gemm, matrix: usize) -> Self {
        let sizes = gemm.sizes;
        let of = |view: &_, rows, columns| {
            memory.pairs(view, matrix / sizes.batch[1], matrix % sizes.batch[1], 0..rows, 0..columns)
        };
        Self {
            a: of(&gemm.a, sizes.rows, sizes.depth),
            b: of(&gemm.b, sizes.depth, sizes.columns),
            epilogue: gemm.epilogue.map(|_, view| of(view, sizes.rows, sizes.columns)),
            second: gemm.second.as_ref().map(|second| of(second, sizes.rows, sizes.columns)),
            out: of(&gemm.out, sizes.rows, sizes.columns),
        }
    }

    /// The same GEMM, with rows and columns swapped if `swaps`.
    fn swapped_if(self, swaps: bool) -> Self {
        if swaps { self.with(self.b.transposed(), self.a.transposed(), Matrix::transposed) } else { self }
    }

    /// With other operands, and with `change` of each matrix that has the output's size.
    fn with(&self, a: Matrix, b: Matrix, change: impl Fn(Matrix) -> Matrix) -> Self {
        let epilogue = self.epilogue.map(|_, &matrix| change(matrix));
        Self { a, b, epilogue, out: change(self.out), second: self.second.map(change) }
    }

    /// With only `count` terms of K, from `first`.
    fn terms(self, first: usize, count: usize) -> Self {
        let (a, b) = (self.a.part([0, first], [usize::MAX, count]), self.b.part([first, 0], [count, usize::MAX]));
        Self { a, b, ..self }
    }

    /// What a block of the output of at most `size` needs.
    fn block(self, corner: [usize; 2], size: [usize; 2]) -> Self {
        let (a, b) =
            (self.a.part([corner[0], 0], [size[0], usize::MAX]), self.b.part([0, corner[1]], [usize::MAX, size[1]]));
        self.with(a, b, |matrix| matrix.part(corner, size))
    }
}

pub fn run<S: Simd>(simd: S, memory: Memory, team: &Team, gemm: &Gemm) -> Result<()> {
    if gemm.is_empty() {
        return Ok(());
    }
    if gemm.has_scales() {
        return widened::run(simd, memory, team, gemm);
    }
    if let Some(groups) = gemm.groups {
        return grouped::run(simd, memory, team, gemm, &groups, None);
    }
    let first = Operands::new(memory, gemm, 0);
    let swaps = tuning::swaps(first.out);
    let tiling = Tiling::new(simd, &first.swapped_if(swaps), gemm.sizes.matrices(), true, team);
    let operands = |matrix| Operands::new(memory, gemm, matrix).swapped_if(swaps);
    if tiling.splits == 1 {
        return multiply(simd, team, &tiling, gemm.dtype, gemm.sizes.matrices(), &operands);
    }
    let sums = PartialSums::new(memory, gemm.sizes.matrices(), &tiling, operands(0).out.size())?;
    let split = |number| sums.split(&operands(number / tiling.splits), number / tiling.splits, number % tiling.splits);
    multiply(simd, team, &tiling, gemm.dtype, gemm.sizes.matrices() * tiling.splits, &split)?;
    sums.combine(simd, team, &operands)
}

/// Shares the blocks of `matrices` GEMMs between the threads.
fn multiply<S: Simd>(
    simd: S,
    team: &Team,
    tiling: &Tiling,
    dtype: DType,
    matrices: usize,
    operands: &(dyn Fn(usize) -> Operands + Sync),
) -> Result<()> {
    let [down, across] = tiling.blocks;
    let task = |number: usize| {
        let (matrix, block) = (number / (down * across), number % (down * across));
        operands(matrix).block([block / across * tiling.size[0], block % across * tiling.size[1]], tiling.size)
    };
    team.share(matrices * down * across, tiling.threads, &|queue: TaskQueue| {
        let (tasks, epilogue) = (Tasks { queue, task: &task }, &mut Epilogue::new(simd, &operands(0)));
        match dtype {
            dtype if S::PAIRS || dtype == DType::Bf16 => work::<S, bf16>(simd, tiling, tasks, epilogue),
            DType::F16 => work::<S, f16>(simd, tiling, tasks, epilogue),
            _ => work::<S, f32>(simd, tiling, tasks, epilogue),
        }
    })
}

/// The blocks that fall to one thread.
#[derive(Clone, Copy)]
struct Tasks<'a> {
    queue: TaskQueue<'a>,
    task: &'a dyn Fn(usize) -> Operands,
}

impl Iterator for Tasks<'_> {
    type Item = Operands;

    fn next(&mut self) -> Option<Operands> {
        // A group that is smaller than the largest lacks some blocks.
        self.queue.by_ref().map(self.task).find(|block| !block.out.size().contains(&0))
    }
}

fn work<S: Simd, T: Stored>(simd: S, tiling: &Tiling, tasks: Tasks, epilogue: &mut Epilogue<S>) -> Result<()> {
    match tiling.method {
        Method::Blocked => blocked::work::<S, T>(simd, tiling, tasks, epilogue),
        Method::Dots => few_rows::dots::<S, T>(simd, tiling, tasks, epilogue),
        Method::ScaledRows => few_rows::scaled_rows::<S, T>(simd, tiling, tasks, epilogue),
    }
}
