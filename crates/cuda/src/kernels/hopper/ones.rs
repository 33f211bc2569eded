//! Columns of ones beside a block's values, with which the tensor cores add up the rounded weights.

use undivided_ptx::hopper::{self, wgmma_accumulate};
use undivided_ptx::{Accumulator, Cell, F32, Float, Fragments, Half, I32, SharedTile, TileShape, grid, when};

/// They lie in one more panel of each buffer, which no copy touches.
#[derive(Clone, Copy)]
pub struct Ones {
    pub half: Half,
    keys: usize,
}

impl Ones {
    /// The fewest that a product takes.
    pub const COLUMNS: usize = 8;

    pub fn new(element: Float, keys: usize) -> Self {
        let Float::Half(half) = element else { panic!("a warpgroup's product has 16-bit elements") };
        Self { half, keys }
    }

    pub const fn bytes(keys: usize) -> usize {
        keys * TileShape::ROW_BYTES
    }

    fn beside(values: SharedTile) -> SharedTile {
        values.panels(values.shape.panels(), Self::COLUMNS)
    }

    /// The block writes them beside the `values` of each stage. It must sync before it uses them.
    pub fn fill(self, stages: usize, values: impl Fn(I32) -> SharedTile) {
        let (row, pair) = (grid::thread(), self.half.pack([1.0.into(); 2]));
        when(row.lt(self.keys), || {
            for stage in 0..stages {
                Self::beside(values(stage.into())).places(row, 0.into())(0, 0).store_vector(&[pair; 4]);
            }
            hopper::fence_proxy_async();
        });
    }

    /// `sums += weights × [values, ones]`. Where the values fill their last panel that is one product, and 4% faster.
    pub fn wgmma_accumulate(sums: &Accumulator, weights: &Fragments, values: SharedTile) {
        let columns = values.shape.columns;
        if columns.is_multiple_of(TileShape::PANEL_COLUMNS) {
            return wgmma_accumulate(sums, weights, values.panels(0, sums.columns()));
        }
        wgmma_accumulate(&sums.part(columns, Self::COLUMNS), weights, Self::beside(values));
        wgmma_accumulate(&sums.part(0, columns), weights, values);
    }

    /// The sum of weights of each of a thread's rows.
    pub fn totals(sums: &Accumulator) -> [F32; 2] {
        [0, 1].map(|half| sums.at(Cell { half, column: sums.columns() - Self::COLUMNS }))
    }
}
