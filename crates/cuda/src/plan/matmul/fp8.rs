//! What FP8 operands add to a GEMM's plan: which kernel multiplies them, in which types, and their scales.

use undivided_core::DType;
use undivided_core::quantized::{Block, Scale};
use undivided_ptx::Parameter;
use undivided_ptx::launch::Argument;

use crate::kernels::matmul::scales::{RUN, ScaleArguments, Scaling, Variation};
use crate::kernels::matmul::{A, B};
use crate::plan::tensor::Tensor;

/// Up to so many rows, mma.sync on an FP8 weight ends before a pass that widens it for wgmma has paid for itself.
const WIDENING_ROWS: usize = 128;

/// How a GEMM's operands reach the tensor cores.
pub struct Route {
    pub on_hopper: bool,
    /// In shared memory. An FP8 operand with another type here is first widened into scratch.
    pub dtypes: [DType; 2],
}

impl Route {
    /// A copy of a grouped GEMM's weights would read those of empty groups too.
    pub fn new(stored: [DType; 2], is_hopper: bool, rows: usize, is_grouped: bool) -> Self {
        let wide = match stored.into_iter().find(|dtype| dtype.is_float()) {
            None if is_hopper => return Self { on_hopper: true, dtypes: stored },
            other => other.unwrap_or(DType::F16),
        };
        let streams =
            stored[B] == DType::F8E4M3 && wide != DType::F32 && (!is_hopper || rows <= WIDENING_ROWS || is_grouped);
        let on_hopper = is_hopper && wide != DType::F32 && !streams;
        Self { on_hopper, dtypes: [wide, if streams { stored[B] } else { wide }] }
    }
}

/// Each of `scales` is (batch, batch, M or N, K).
pub fn scaling(scales: &[Option<Scale>; 2]) -> Scaling {
    Scaling([A, B].map(|which| {
        scales[which].map(|scale| match scale.blocks {
            [_, Block::Whole] => Variation::Outer,
            [Block::Of128 | Block::Whole, _] if which == B => Variation::Runs,
            _ => Variation::Both,
        })
    }))
}

pub fn arguments<'a>(scales: impl Iterator<Item = &'a Scale>) -> Vec<Argument> {
    let of =
        |it: &Scale| ScaleArguments { tensor: Tensor::of(&it.view).arguments(), shift: it.blocks[0].shift() as i32 };
    scales.flat_map(|scale| of(scale).to_arguments()).collect()
}

impl Scaling {
    /// Whether a warp can take `m_tiles` of so many `columns` of each of so many `weights`.
    pub(super) fn fits(self, m_tiles: usize, columns: usize, weights: usize) -> bool {
        match self.0[B] {
            Some(Variation::Runs) => columns.is_multiple_of(RUN) || RUN.is_multiple_of(columns),
            // A register for each of a thread's columns, beside the partial sums.
            Some(Variation::Both) => m_tiles * columns * weights <= 128,
            _ => true,
        }
    }

    /// What the first column of a tile is a multiple of.
    pub(super) fn column_alignment(self) -> usize {
        if self.0[B] == Some(Variation::Runs) { RUN } else { 8 }
    }
}
