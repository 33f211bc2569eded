//! An epilogue that stores no element: it reduces each row of a tile of logits to what cross-entropy needs.
//!
//! A row's [`Part`] for its n-th tile takes the place of that row's n-th 16 bytes in the output.

use std::f32::consts::LOG2_E;

use undivided_ptx::{Accumulator, Cell, F32, I32, parameters, schedule_barrier, warp, when};

use super::Coord;
use super::epilogue::{OutputParameters, TileEpilogue};
use crate::kernels::helpers::cross_entropy::{Part, SoftcapArguments, TargetArguments};

/// Columns that ptxas may interleave. With more it runs out of registers.
const PIECE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RowReduction {
    pub softcap: bool,
    /// Whether [`Part::total`] is needed.
    pub smooths: bool,
}

parameters! {
    pub struct ReductionArguments => ReductionParameters {
        target: TargetArguments,
        softcap: SoftcapArguments,
    }
}

impl RowReduction {
    /// A warp reduces the `accs` of the m-tile that starts at `origin`, and overwrites them.
    pub fn store(
        self,
        (parameters, output): (&ReductionParameters, &OutputParameters),
        (m_tile, origin): (usize, Coord),
        accs: &Accumulator,
        tile_epilogue: &TileEpilogue,
    ) {
        let [own_row, own_column] = Accumulator::origin();
        let (first_column, rows) =
            (origin.column + own_column, [0, Cell::HALVES_APART].map(|it| origin.row + own_row + it));
        let columns_left = output.columns - first_column;
        let targets: [I32; 2] = rows.map(|row| parameters.target.of(row.min(output.rows - 1)).0[0] - first_column);
        // The maximum is never −∞, so that a row whose logits all are has a sum of 0.
        let parts = [(); 2].map(|()| Part::from([f32::MIN, 0.0, 0.0, 0.0].map(F32::variable)));
        let pieces = || (0..accs.columns()).step_by(PIECE).map(|first| (first, accs.part(first, PIECE)));
        for (first, piece) in pieces() {
            schedule_barrier(|| {
                let value = tile_epilogue.of_part(m_tile, first, &piece, |_| unreachable!("nothing is staged"));
                piece.update(|cell, acc| {
                    let (logit, Part { max, total, own, .. }) = (value(0, cell, acc), parts[cell.half]);
                    let logit = if self.softcap { parameters.softcap.apply(logit).0 } else { logit };
                    let exists = columns_left.gt(first + cell.column);
                    own.set(targets[cell.half].eq(first + cell.column).select(logit, own));
                    if self.smooths {
                        total.set(total + exists.select(logit, 0.0));
                    }
                    let logit = exists.select(logit, f32::NEG_INFINITY);
                    max.set(max.max(logit));
                    logit
                });
            });
        }
        parts.iter().for_each(|part| part.max.set(Accumulator::quad_reduce(part.max, F32::max)));
        for (cell, logit) in accs.cells() {
            let Part { max, sum, .. } = parts[cell.half];
            sum.set(sum + ((logit - max) * LOG2_E).exp2());
        }
        for (row, Part { max, sum, total, own }) in rows.into_iter().zip(parts) {
            let [sum, total, own] = [sum, total, own].map(|value| Accumulator::quad_reduce(value, |a, b| a + b));
            let place = Coord { row, column: 0.into(), ..origin }.within(&output.tensor);
            when((warp::lane() % 4).eq(0) & row.lt(output.rows) & columns_left.gt(0), || {
                place.index(origin.column / accs.columns(), Part::BYTES).store_vector(&[max, sum, total, own]);
            });
        }
    }
}
