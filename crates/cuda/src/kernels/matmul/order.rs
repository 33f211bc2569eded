//! Which tile a ticket stands for.
//!
//! Tickets go down a band of a few rows of tiles, then to the band's next column, and each band runs back the way that
//! the last one came. The tiles that are at work together thus form a near square, and share their operands in L2.

use undivided_ptx::{I32, parameters};

use super::Corner;

parameters! {
    pub struct OrderArguments => OrderParameters {
        /// Rows and columns of tiles in a matrix. A cluster's tiles count as one.
        tiles: [i32; 2],
        /// Rows of tiles in a band.
        band: i32,
        /// The extent of the batch's second axis.
        inner_batch: i32,
        splits: i32,
        /// Steps of the whole depth, and of each split but the last. None is empty.
        steps: [i32; 2],
        tickets: i32,
    }
}

/// One split of one tile.
#[derive(Clone, Copy)]
pub struct Piece {
    pub corner: Corner,
    pub split: I32,
    pub first_step: I32,
    pub end_step: I32,
}

impl OrderParameters {
    /// `tile` is the rows and the columns of each.
    pub fn piece(&self, ticket: I32, tile: [usize; 2]) -> Piece {
        let ([rows, columns], [steps, steps_each]) = (self.tiles, self.steps);
        let (layer, in_matrix) = ticket.div_rem(rows * columns);
        let (matrix, split) = layer.div_rem(self.splits);
        let (band, in_band) = in_matrix.div_rem(self.band * columns);
        let (column, row) = in_band.div_rem(self.band.min(rows - band * self.band));
        let column = (band & 1).eq(0).select(column, columns - 1 - column);
        let batch = matrix.div_rem(self.inner_batch).into();
        let corner = Corner { batch, row: (band * self.band + row) * tile[0], column: column * tile[1] };
        Piece { corner, split, first_step: split * steps_each, end_step: steps.min((split + 1) * steps_each) }
    }
}
