//! The registers that a score program takes, counted from its steps. `tests/assemble.rs` fails if a count is too low.

use undivided_expr::Leaf;
use undivided_ptx::Float;

use crate::kernels::parts::Features;
use crate::kernels::parts::score_tensor::Access;
use crate::kernels::parts::scoring::ScoreLoad;

/// ptxas interleaves neighbouring scores, so even the shortest program takes this many.
pub const MIN_TEMPORARIES: usize = 6;
/// For a value that differs by row: the value and its address or base, for each of a thread's two rows.
const PER_ROW_VALUE: usize = 4;

impl Features {
    /// The program's intermediate results.
    pub fn temporary_registers(&self) -> usize {
        self.score_mod.map_or(0, |score_mod| score_mod.program.temporaries.max(MIN_TEMPORARIES))
    }

    /// What the program holds for the rows of one m-tile.
    pub fn row_registers(&self) -> usize {
        let leaves = self.score_mod.iter().flat_map(|score_mod| score_mod.program.leaves());
        PER_ROW_VALUE * leaves.filter(|leaf| matches!(leaf, Leaf::Query | Leaf::PerHead(_))).count()
    }

    pub fn score_loads(&self) -> impl Iterator<Item = ScoreLoad> + use<> {
        self.score_mod.into_iter().flat_map(|score_mod| score_mod.per_score).flatten()
    }

    /// The per-score tensors' elements and addresses, for a thread that holds `scores`.
    pub fn load_registers(&self, scores: usize) -> usize {
        let registers = |load| match load {
            ScoreLoad { element: Float::Half(_), access: Access::Pairs } => scores / 2 + 8,
            _ => scores + 16,
        };
        self.score_loads().map(registers).sum()
    }
}
