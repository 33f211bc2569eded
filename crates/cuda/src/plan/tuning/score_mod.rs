//! The registers that a score program takes, counted from its steps. `tests/assemble.rs` fails if a count is too low.

use undivided_expr::{Leaf, Op, Program, Step, Type};
use undivided_ptx::Float;

use crate::kernels::parts::Features;
use crate::kernels::parts::masking::MaskLayout;
use crate::kernels::parts::score_tensor::Access;
use crate::kernels::parts::scoring::ScoreLoad;

/// ptxas interleaves neighbouring scores, so even the shortest program takes this many.
pub const MIN_TEMPORARIES: usize = 6;
/// For a value that differs by row: the value and its address or base, for each of a thread's two rows.
const PER_ROW_VALUE: usize = 4;

/// Loads from captured tensors that are in flight, with their addresses.
const GATHER_REGISTERS: usize = 8;

fn width(result: Type) -> usize {
    if result == Type::Long { 2 } else { 1 }
}

fn temporaries(program: Program) -> usize {
    let gathers = program.ops().any(|op| matches!(op, Op::Load { .. }));
    let widest = program.steps.iter().zip(&program.types).filter(|(step, _)| matches!(step, Step::Op { .. }));
    let widest = widest.map(|(_, &result)| width(result)).max().unwrap_or(1);
    (widest * program.temporaries).max(MIN_TEMPORARIES) + usize::from(gathers) * GATHER_REGISTERS
}

/// The results that are hoisted out of a block of scores whose columns are `column`, for a thread's two rows.
fn hoisted(program: Program, column: Leaf) -> usize {
    let (mut varies, mut is_held) = (Vec::new(), vec![false; program.steps.len()]);
    for step in &program.steps {
        varies.push(match *step {
            Step::Leaf(leaf) => leaf == column || matches!(leaf, Leaf::Input(_) | Leaf::PerScore(_)),
            Step::Op { operands, .. } if operands.iter().any(|&operand| varies[operand]) => {
                let is_hoisted =
                    |&operand: &usize| !varies[operand] && matches!(program.steps[operand], Step::Op { .. });
                operands.into_iter().filter(is_hoisted).for_each(|operand| is_held[operand] = true);
                true
            }
            _ => false,
        });
    }
    program.types.iter().zip(is_held).filter(|(_, is_held)| *is_held).map(|(&result, _)| 2 * width(result)).sum()
}

fn most_hoisted(program: Program) -> usize {
    hoisted(program, Leaf::Query).max(hoisted(program, Leaf::Key))
}

impl Features {
    /// For a mask function that the kernel evaluates, with the look-ups in a block mask.
    pub fn mask_registers(&self) -> usize {
        let Some(MaskLayout::Function(function)) = self.mask else { return 0 };
        4 + function.program.map_or(0, |program| temporaries(program) + most_hoisted(program))
    }

    /// The program's intermediate results.
    pub fn temporary_registers(&self) -> usize {
        self.score_mod.map_or(0, |score_mod| temporaries(score_mod.program))
    }

    /// What the program holds for the rows of one m-tile.
    pub fn row_registers(&self) -> usize {
        let leaves = self.score_mod.iter().flat_map(|score_mod| score_mod.program.leaves());
        let of_users = self.score_mod.filter(|score_mod| score_mod.is_users).map_or(0, |it| most_hoisted(it.program));
        PER_ROW_VALUE * leaves.filter(|leaf| matches!(leaf, Leaf::Query | Leaf::PerHead(_))).count() + of_users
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
