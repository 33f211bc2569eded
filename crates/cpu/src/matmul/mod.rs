//! `matmul` and `linear`.
//!
//! A task is one block of the output, accumulated over all of K or over a split of it, in an order
//! that no count of threads changes.

mod blocked;
mod few_rows;
mod microkernel;
mod split_k;
mod tuning;

use undivided_core::matmul::{Activation, Gemm};
use undivided_core::{DType, Result, bf16, f16};

use self::split_k::PartialSums;
use self::tuning::{Method, Tiling};
use crate::memory::{Matrix, Memory};
use crate::simd::convert::Stored;
use crate::simd::expr::Evaluator;
use crate::simd::{Simd, vectorized};
use crate::threads::{TaskQueue, Team};
use crate::tile::Tile;

/// `out = a · b + bias`. The bias has the output's size, and steps of zero.
#[derive(Clone, Copy)]
struct Operands {
    a: Matrix,
    b: Matrix,
    bias: Option<Matrix>,
    out: Matrix,
}

impl Operands {
    fn new(memory: Memory, gemm: &Gemm, matrix: usize) -> Self {
        let (sizes, bias) = (gemm.sizes, gemm.bias.map(|bias| bias.rearranged([None, None, None, Some(0)])));
        let of = |view, rows, columns| {
            memory.pairs(view, matrix / sizes.batch[1], matrix % sizes.batch[1], 0..rows, 0..columns)
        };
        Self {
            a: of(&gemm.a, sizes.rows, sizes.depth),
            b: of(&gemm.b, sizes.depth, sizes.columns),
            bias: bias.as_ref().map(|bias| of(bias, sizes.rows, sizes.columns)),
            out: of(&gemm.out, sizes.rows, sizes.columns),
        }
    }

    /// The same GEMM, with rows and columns swapped if `swaps`.
    fn swapped_if(self, swaps: bool) -> Self {
        let Self { a, b, bias, out } = self;
        let swapped =
            Self { a: b.transposed(), b: a.transposed(), bias: bias.map(Matrix::transposed), out: out.transposed() };
        if swaps { swapped } else { self }
    }

    /// What a block of the output of at most `size` needs.
    fn block(self, corner: [usize; 2], size: [usize; 2]) -> Self {
        Self {
            a: self.a.part([corner[0], 0], [size[0], usize::MAX]),
            b: self.b.part([0, corner[1]], [usize::MAX, size[1]]),
            bias: self.bias.map(|bias| bias.part(corner, size)),
            out: self.out.part(corner, size),
        }
    }
}

pub fn run<S: Simd>(simd: S, memory: Memory, team: &Team, gemm: &Gemm) -> Result<()> {
    if gemm.is_empty() {
        return Ok(());
    }
    let first = Operands::new(memory, gemm, 0);
    let swaps = tuning::swaps(first.out);
    let tiling = Tiling::new(simd, &first.swapped_if(swaps), gemm, team);
    let operands = |matrix| Operands::new(memory, gemm, matrix).swapped_if(swaps);
    if tiling.splits == 1 {
        return multiply(simd, team, &tiling, (gemm.dtype, gemm.activation), gemm.sizes.matrices(), &operands);
    }
    let sums = PartialSums::new(memory, gemm.sizes.matrices(), &tiling, operands(0).out.size())?;
    let split = |number| sums.split(&operands(number / tiling.splits), number / tiling.splits, number % tiling.splits);
    multiply(simd, team, &tiling, (gemm.dtype, None), gemm.sizes.matrices() * tiling.splits, &split)?;
    sums.combine(simd, team, gemm.activation, &operands)
}

/// Shares the blocks of `matrices` GEMMs between the threads.
fn multiply<S: Simd>(
    simd: S,
    team: &Team,
    tiling: &Tiling,
    (dtype, activation): (DType, Option<Activation>),
    matrices: usize,
    operands: &(dyn Fn(usize) -> Operands + Sync),
) -> Result<()> {
    let [down, across] = tiling.blocks;
    let task = |number: usize| {
        let (matrix, block) = (number / (down * across), number % (down * across));
        operands(matrix).block([block / across * tiling.size[0], block % across * tiling.size[1]], tiling.size)
    };
    team.share(matrices * down * across, tiling.threads, &|queue: TaskQueue| {
        let (tasks, epilogue) = (Tasks { queue, task: &task }, &mut Epilogue::new(simd, activation, tiling.size[1])?);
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
        self.queue.next().map(self.task)
    }
}

fn work<S: Simd, T: Stored>(simd: S, tiling: &Tiling, tasks: Tasks, epilogue: &mut Epilogue<S>) -> Result<()> {
    match tiling.method {
        Method::Blocked => blocked::work::<S, T>(simd, tiling, tasks, epilogue),
        Method::Dots => few_rows::dots::<S, T>(simd, tiling, tasks, epilogue),
        Method::ScaledRows => few_rows::scaled_rows::<S, T>(simd, tiling, tasks, epilogue),
    }
}

/// Bias, activation and rounding.
struct Epilogue<S: Simd> {
    activation: Option<Evaluator<S>>,
    bias: Tile<S>,
}

impl<S: Simd> Epilogue<S> {
    fn new(simd: S, activation: Option<Activation>, columns: usize) -> Result<Self> {
        let activation = activation.map(|activation| Evaluator::new(simd, activation.program()));
        Ok(Self { activation, bias: Tile::new(simd, 1, columns)? })
    }

    /// Writes all of a block, whose accumulators are the first rows and columns of `accs`.
    fn finish(&mut self, accs: &mut Tile<S>, block: &Operands) {
        let (simd, rows, width) = (accs.simd, block.out.size()[0], accs.width());
        if let Some(bias) = block.bias {
            for (row, accs) in accs.rows_mut().take(rows).enumerate() {
                if row == 0 || bias.steps()[0] != 0 {
                    bias.part([row, 0], [1, usize::MAX]).load(&mut self.bias);
                }
                let bias = self.bias.vectors();
                vectorized!(simd, {
                    for (sum, &bias) in accs.iter_mut().zip(bias) {
                        *sum = *sum + bias;
                    }
                });
            }
        }
        if let Some(activation) = &mut self.activation {
            activation.map(&mut accs.vectors_mut()[..rows * width], &[]);
        }
        block.out.store(accs);
    }
}
