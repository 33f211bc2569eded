//! Writes dS as the gradient of a bias. The target is zeroed beforehand, since masked blocks are never visited.

use undivided_ptx::{Accumulator, Cell, F32, Float, warp, when};

use super::geometry::ScoreCoords;
use super::score_tensor::{Access, ScoreTensorParameters};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BiasGradient {
    /// Each score has its own element, of this type.
    Stored(Float),
    /// Several sequences or heads add to one f32 element.
    Added,
    /// The bias is the same along a tile's columns: each row's sum is added to one f32 element.
    RowSums,
}

impl BiasGradient {
    /// `gradients` are dS, which is zero where masked.
    pub fn write(self, target: &ScoreTensorParameters, coords: &ScoreCoords, gradients: &Accumulator) {
        let addresses = target.addresses(coords, Access::Strided, 0);
        // The atomic adds to one element come from one warp, so this makes their order deterministic.
        warp::sync();
        for (half, row) in coords.rows().into_iter().enumerate() {
            let has_row = row.lt(coords.row_span().length);
            if self == Self::RowSums {
                let own = gradients.row(half).fold(F32::from(0.0), |sum, gradient| sum + gradient);
                let sum = Accumulator::quad_reduce(own, |a, b| a + b);
                when(has_row & Accumulator::origin()[1].eq(0), || {
                    addresses.of(Cell { half, column: 0 }).add_float(sum)
                });
                continue;
            }
            for (cell, gradient) in gradients.cells().filter(|(cell, _)| cell.half == half) {
                when(has_row & addresses.has_column(cell), || match self {
                    Self::Stored(float) => addresses.of(cell).store_float(float, gradient),
                    _ => addresses.of(cell).add_float(gradient),
                });
            }
        }
    }
}
