//! What the model of the chip expects of attention's forward pass, for advice on sizes.

use undivided_core::Result;
use undivided_core::attention::Problem;

use super::problem::Kind;
use super::schedule::Work;
use super::tuning::forward as tuning;
use super::{Chip, mma};
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::Side;

/// Of an H100 whose tensor cores are busy.
const CYCLES_A_SECOND: f64 = 1.65e9;

#[derive(Clone, Copy, Debug)]
pub struct AttentionEstimate {
    /// Queries, and keys in a step.
    pub tile: [usize; 2],
    /// The head dim that the GEMMs run over.
    pub padded_dim: usize,
    pub tiles: usize,
    pub seconds: f64,
}

/// It leaves out the copies of tensors whose rows are misaligned.
pub fn attention_estimate(problem: &Problem, chip: &Chip) -> Result<AttentionEstimate> {
    let (kind, work) = (Kind::new(problem, Side::Queries)?, Work::new(problem, Side::Queries));
    let (cycles, tiling) = forward_cycles(&kind, &work, chip)?;
    Ok(AttentionEstimate {
        tile: [tiling.rows, tiling.columns],
        padded_dim: kind.dim,
        tiles: work.tiles(tiling),
        seconds: f64::from(cycles) / CYCLES_A_SECOND,
    })
}

/// Of the forward kernels, with their tiles.
pub(super) fn forward_cycles(kind: &Kind, work: &Work, chip: &Chip) -> Result<(f32, Tiling)> {
    let chosen = if kind.needs_mma(chip.target()?) {
        mma::forward_cycles(kind, work, chip)
    } else {
        let blocks = chip.multiprocessors as usize;
        let timed = |(config, _)| (tuning::forward_time(&config, work, blocks).0, config.tiling());
        tuning::choose_forward(kind, work, chip).map(timed)
    };
    chosen.ok_or_else(|| kind.does_not_fit(chip))
}
