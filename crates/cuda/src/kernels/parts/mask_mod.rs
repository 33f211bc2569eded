//! Evaluates a user's mask function, and the kinds of a [block mask](undivided_core::attention::block_mask).

use std::collections::HashMap;

use undivided_core::attention::block_mask::{FULL, PARTIAL};
use undivided_expr::Program;
use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, I32, Pred, for_range, parameters};

use super::program::{Fragment, FragmentProgram, Group};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct MaskMod {
    pub program: Option<Program>,
    /// The queries and the keys in a block of the block mask, if there is one.
    pub block_size: Option<[usize; 2]>,
}

parameters! {
    pub struct KindsArguments => KindsParameters {
        address: Address,
        /// Bytes along (batch, head, row of blocks). A row is contiguous.
        strides: [i64; 3],
        /// The last row of blocks, and the last column.
        last: [i32; 2],
    }
}

pub struct BlockKinds {
    parameters: KindsParameters,
    size: [usize; 2],
}

impl BlockKinds {
    /// Positions beyond the edge count as in the last block.
    fn block_of(&self, position: [I32; 2]) -> [I32; 2] {
        [0, 1].map(|axis| (position[axis] / self.size[axis]).min(self.parameters.last[axis]))
    }

    fn kind(&self, batch: I32, head: I32, [row, column]: [I32; 2]) -> I32 {
        self.parameters.address.strided(&[batch, head, row], &self.parameters.strides).index(column, 1).load_bits(1)
    }

    /// The union of the kinds of the blocks that a rectangle touches, from its first (query, key) to its last.
    pub fn union(&self, batch: I32, head: I32, corners: [[I32; 2]; 2]) -> I32 {
        let ([first, last], kinds) = (corners.map(|corner| self.block_of(corner)), I32::variable(0));
        for_range(first[0], last[0] + 1, 1, |row| {
            for_range(first[1], last[1] + 1, 1, |column| kinds.set(kinds | self.kind(batch, head, [row, column])));
        });
        kinds
    }
}

impl MaskMod {
    pub fn kinds(&self) -> Option<BlockKinds> {
        self.block_size.map(|size| BlockKinds { parameters: Group::BlockKinds.parameter::<KindsArguments>(0), size })
    }

    /// Gives `visit` each of `cells`, and whether it is seen. They lie in a block of `width` columns, which starts at a
    /// multiple of that, and the fragment's own first column is one of its first eight.
    pub fn each(&self, fragment: Fragment, cells: &[Cell], width: usize, mut visit: impl FnMut(Cell, Pred)) {
        let mut program = self.program.map(|program| FragmentProgram::new(program, Group::MaskProgram, true, fragment));
        let (kinds, mut known) = (self.kinds(), HashMap::new());
        for &cell in cells {
            let no_float = |leaf| unreachable!("a mask function does not read {leaf:?}");
            let is_kept = program.as_mut().map_or(true.into(), |program| program.emit(cell, no_float).value.boolean());
            let Some(kinds) = &kinds else {
                visit(cell, is_kept);
                continue;
            };
            // Columns that are sure to lie in one block share a look-up.
            let shared = 1 << (width | fragment.side.orient(kinds.size)[1]).trailing_zeros();
            let column = if shared < 8 { cell.column } else { cell.column / shared * shared };
            let [is_full, is_partial] = *known.entry((cell.half, column)).or_insert_with(|| {
                let position = fragment.side.orient([fragment.rows[cell.half].int(), fragment.column + column]);
                let kind = kinds.kind(fragment.sequence, fragment.heads[cell.half], kinds.block_of(position));
                [FULL, PARTIAL].map(|of| kind.eq(i32::from(of)))
            });
            visit(cell, is_full | (is_partial & is_kept));
        }
    }

    /// Sets hidden scores to −∞.
    pub fn hide(&self, fragment: Fragment, scores: &Accumulator) {
        let cells: Vec<_> = scores.cells().map(|(cell, _)| cell).collect();
        self.each(fragment, &cells, scores.columns(), |cell, is_seen| {
            scores.at(cell).set(is_seen.select(scores.at(cell), f32::NEG_INFINITY));
        });
    }
}
