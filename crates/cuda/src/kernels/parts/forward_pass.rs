//! What every forward kernel does around its [`Softmax`]: sinks, dropout, normalizing, and the LSE.

use undivided_ptx::{Accumulator, F32, Pointer, when};

use super::block_info::WorkTile;
use super::geometry::ScoreCoords;
use super::softmax::{RowSummary, Softmax};
use super::{Features, ProblemParameters};

/// Starts a work tile's rows. Those in a gap between packed sequences have no sink.
pub fn reset_rows(problem: &ProblemParameters, features: Features, softmax: &Softmax, work: &WorkTile) {
    let is_gap = work.sequence.index.ge(problem.geometry.sequences);
    softmax.reset(problem.scoring.sink(features, work.head).map(|sink| is_gap.select(f32::NEG_INFINITY, sink)));
}

/// Zeroes the probabilities that dropout drops. Their row's sum must have been taken.
pub fn drop_out(
    problem: &ProblemParameters,
    features: Features,
    probs: &Accumulator,
    coords: impl Fn() -> ScoreCoords,
) {
    if features.dropout {
        problem.dropout.change_dropped(&coords(), probs, |_| 0.0.into());
    }
}

/// Writes the LSE and the statistics of a thread's rows. Either may be null.
pub fn store_lse(
    problem: &ProblemParameters,
    [lse, statistics]: [Pointer; 2],
    summaries: &[RowSummary; 2],
    coords: impl FnOnce() -> ScoreCoords,
) {
    when(!lse.is_null() | !statistics.is_null(), || {
        let coords = coords();
        for (row, summary) in coords.rows().into_iter().zip(summaries) {
            let writes = Accumulator::origin()[1].eq(0) & row.lt(coords.sequence.queries.length);
            let number = problem.geometry.row_number(&coords.sequence, coords.head, row);
            when(writes & !lse.is_null(), || (lse + number * 4).store(summary.lse));
            when(writes & !statistics.is_null(), || {
                (statistics + number * 8).store(summary.offset);
                (statistics + number * 8 + 4).store(summary.log_sum);
            });
        }
    });
}

/// What each row of the accumulator is multiplied by, to be the output.
pub fn output_scales(problem: &ProblemParameters, features: Features, summaries: &[RowSummary; 2]) -> [F32; 2] {
    let gain = if features.dropout { problem.dropout.gain } else { 1.0.into() };
    summaries.map(|summary| summary.inverse * gain)
}
