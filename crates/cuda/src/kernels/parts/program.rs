//! A scalar program in a kernel: its run-time arguments, and the indices that it reads.
//!
//! The arguments are optional parameters, so a kernel has only those of its own programs.

use undivided_expr::ptx::{Emitter, Value};
use undivided_expr::{Leaf, Outputs, Program, Type};
use undivided_ptx::{Cell, F32, I32, Parameter, optional_parameter};

use super::geometry::{ScoreCoords, Side};

/// The groups of an attention kernel's optional parameters, in the order in which a launch gives them.
#[derive(Clone, Copy)]
pub enum Group {
    ScoreProgram,
    MaskProgram,
    BlockKinds,
    /// A boolean mask in the decode kernel. No problem has both this and a block mask.
    MaskBytes,
    /// Of an FP8 cache, or of 8-bit queries. Neither has gradients.
    Scales,
    /// For each load that has a gradient: where that goes, and then its program.
    GradientTarget(usize),
    GradientProgram(usize),
}

impl Group {
    pub fn parameter<P: Parameter>(self, index: usize) -> P::InKernel {
        let group = match self {
            Self::ScoreProgram => 0,
            Self::MaskProgram => 1,
            Self::BlockKinds | Self::MaskBytes => 2,
            Self::Scales => 3,
            Self::GradientTarget(load) => 3 + 2 * load,
            Self::GradientProgram(load) => 4 + 2 * load,
        };
        optional_parameter::<P>([group, index])
    }
}

/// Where a thread's two rows of scores lie in their sequence.
#[derive(Clone, Copy)]
pub struct Fragment {
    /// What its rows are.
    pub side: Side,
    pub sequence: I32,
    pub diagonal: I32,
    /// For each row. With GQA-packed rows the two differ.
    pub heads: [I32; 2],
    pub rows: [Value; 2],
    /// The thread's first.
    pub column: I32,
}

impl Fragment {
    pub fn of(&ScoreCoords { side, sequence, head, row, column, .. }: &ScoreCoords) -> Self {
        // With one base for both rows, the cells of a diagonal share whatever depends on `query − key`.
        let rows = [0, Cell::HALVES_APART as i32].map(|offset| Value::Int { base: row, offset });
        Self { side, sequence: sequence.index, diagonal: sequence.diagonal, heads: [head; 2], rows, column }
    }
}

/// Use one within straight-line code.
#[derive(Clone)]
pub struct FragmentProgram {
    emitter: Emitter,
    words: Vec<(Leaf, Value)>,
    fragment: Fragment,
}

impl FragmentProgram {
    /// The program's scalars come first in its `group`, and then its words.
    pub fn new(program: Program, group: Group, precise_tanh: bool, fragment: Fragment) -> Self {
        let scalars: Vec<F32> = (0..program.scalars(&[]).len()).map(|index| group.parameter::<f32>(index)).collect();
        let word = |(leaf, index): (Leaf, usize)| match leaf.result() {
            Type::Long => (leaf, group.parameter::<i64>(index).into()),
            _ => (leaf, group.parameter::<i32>(index).into()),
        };
        let words = program.leaves().filter(|leaf| matches!(leaf, Leaf::Word(..))).zip(scalars.len()..).map(word);
        Self { words: words.collect(), emitter: Emitter::new(program, &scalars, precise_tanh), fragment }
    }

    /// `float` gives the leaves that are floats.
    pub fn emit(&mut self, cell: Cell, float: impl Fn(Leaf) -> F32) -> Outputs<Value> {
        let Self { emitter, words, fragment } = self;
        let column = Value::Int { base: fragment.column, offset: cell.column as i32 };
        let [query, key] = fragment.side.orient([fragment.rows[cell.half], column]);
        emitter.emit_any(|leaf| match leaf {
            Leaf::Query => query,
            Leaf::Key => key,
            Leaf::Diagonal => fragment.diagonal.into(),
            Leaf::Sequence => fragment.sequence.into(),
            Leaf::Head => fragment.heads[cell.half].into(),
            Leaf::Word(..) => words.iter().find(|(own, _)| *own == leaf).expect("the program lists its words").1,
            Leaf::Input(_) | Leaf::PerHead(_) | Leaf::PerScore(_) => float(leaf).into(),
        })
    }
}
