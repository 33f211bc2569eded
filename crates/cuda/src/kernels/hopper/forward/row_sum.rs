//! The sum of each row's probabilities after their rounding to 16 bits. Dividing O by it cancels most of that rounding.
//! It lies in further columns of O's accumulator, so that it is rescaled with O.

use undivided_ptx::hopper::{self, wgmma_accumulate};
use undivided_ptx::{Accumulator, Cell, F32, Float, Fragments, I32, SharedTile, TileShape, grid, when};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowSum {
    /// P·V computes it, from columns of ones in one more panel of each stage of V.
    Ones,
    /// Each thread adds up its own share.
    Additions,
}

impl RowSum {
    /// The fewest that a wgmma takes.
    pub const COLUMNS: usize = 8;

    pub const fn ones_bytes(keys: usize) -> usize {
        keys * TileShape::ROW_BYTES
    }

    fn ones_beside(v: SharedTile) -> SharedTile {
        v.panels(v.shape.panels(), Self::COLUMNS)
    }

    /// The block writes the ones beside the `v` of each stage, once. It must sync before it uses them.
    pub fn write_ones(stages: usize, v: impl Fn(I32) -> SharedTile) {
        let TileShape { element: Float::Half(half), rows, .. } = v(0.into()).shape else {
            panic!("expected a 16-bit V")
        };
        let (row, pair) = (grid::thread(), half.pack([1.0.into(); 2]));
        when(row.lt(rows), || {
            for stage in 0..stages {
                Self::ones_beside(v(stage.into())).places(row, 0.into())(0, 0).store_vector(&[pair; 4]);
            }
            hopper::fence_proxy_async();
        });
    }

    /// `acc += probs × [v, ones]`. Where V fills its last panel that is one wgmma, and 4% faster.
    pub fn accumulate_with_ones(acc: &Accumulator, probs: &Fragments, v: SharedTile) {
        let columns = v.shape.columns;
        if columns.is_multiple_of(TileShape::PANEL_COLUMNS) {
            return wgmma_accumulate(acc, probs, v.panels(0, acc.columns()));
        }
        wgmma_accumulate(&acc.part(columns, Self::COLUMNS), probs, Self::ones_beside(v));
        wgmma_accumulate(&acc.part(0, columns), probs, v);
    }

    /// What a thread's column starts with, for a row whose sum is `total`.
    pub fn share(self, total: F32) -> F32 {
        if self == Self::Ones { total } else { total * 0.25 }
    }

    /// Call it before each P·V.
    pub fn count(self, acc: &Accumulator, probs: &Fragments) {
        if self == Self::Additions {
            Self::own(acc).into_iter().zip(probs.row_sums()).for_each(|(total, sum)| total.set(total + sum));
        }
    }

    /// Of each of a thread's two rows.
    pub fn totals(self, acc: &Accumulator) -> [F32; 2] {
        Self::own(acc).map(|own| if self == Self::Ones { own } else { Accumulator::quad_reduce(own, |a, b| a + b) })
    }

    fn own(acc: &Accumulator) -> [F32; 2] {
        [0, 1].map(|half| acc.at(Cell { half, column: acc.columns() - Self::COLUMNS }))
    }
}
