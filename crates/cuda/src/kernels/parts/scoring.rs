//! From q·k to scores: loads what the problem's [score program](undivided_core::attention::score_mod) reads, and
//! evaluates it on an accumulator fragment.

use std::array::from_fn;

use undivided_core::attention::score_mod::{HEAD_TENSORS, MAX_SCALARS, SCORE_TENSORS};
use undivided_expr::ptx::{Emitter, Value};
use undivided_expr::{Leaf, Program};
use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, F32, Float, I32, Register, parameters};

use super::geometry::{ScoreCoords, Side};
use super::score_tensor::{Access, ScoreTensorArguments};
use super::{Features, ProblemParameters};

/// A score program, and how a kernel reads its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScoreMod {
    pub program: Program,
    /// Results are f32, for which `tanh.approx` is too coarse.
    pub precise_tanh: bool,
    pub per_head: [Option<Float>; HEAD_TENSORS],
    pub per_score: [Option<ScoreLoad>; SCORE_TENSORS],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScoreLoad {
    pub element: Float,
    pub access: Access,
}

parameters! {
    pub struct HeadTensorArguments => HeadTensorParameters {
        address: Address,
        /// Bytes along (sequence, head).
        strides: [i64; 2],
    }
}

parameters! {
    pub struct ScoringArguments => ScoringParameters {
        scale: f32,
        /// The true score over the score in the registers: the scale if that is folded into exp2, and otherwise 1.
        unit: f32,
        /// `unit · log2(e)`.
        unit_log2: f32,
        /// `1 / unit_log2`: the difference of scores that doubles a probability.
        octave: f32,
        scalars: [f32; MAX_SCALARS],
        per_score: [ScoreTensorArguments; SCORE_TENSORS],
        per_head: [HeadTensorArguments; HEAD_TENSORS],
        sinks: Address,
        sink_stride: i64,
    }
}

/// One head's elements of the program's per-head tensors, such as its ALiBi slope.
#[derive(Clone, Copy)]
pub struct HeadValues([Option<F32>; HEAD_TENSORS]);

impl HeadValues {
    /// Variables, for a kernel that keeps the values across its mainloop.
    pub fn unset(features: Features) -> Self {
        Self(from_fn(|tensor| features.score_mod?.per_head[tensor].map(|_| F32::unset())))
    }

    pub fn set(&self, values: Self) {
        self.0.iter().flatten().zip(values.0.iter().flatten()).for_each(|(variable, value)| variable.set(*value));
    }
}

impl ScoringParameters {
    pub fn head_values(&self, features: Features, sequence: I32, head: I32) -> HeadValues {
        HeadValues(from_fn(|tensor| {
            let HeadTensorParameters { address, strides } = self.per_head[tensor];
            features.score_mod?.per_head[tensor]
                .map(|float| address.strided(&[sequence, head], &strides).load_float(float))
        }))
    }

    /// A head's sink logit, as a true score.
    pub fn sink(&self, features: Features, head: I32) -> Option<F32> {
        features.sinks.map(|float| self.sinks.strided(&[head], &[self.sink_stride]).load_float(float))
    }
}

/// Where a thread's fragment lies in its sequence.
pub struct Fragment {
    /// What its rows are.
    pub side: Side,
    pub rows: [I32; 2],
    /// The thread's first.
    pub column: I32,
    pub diagonal: I32,
    /// For each row. With GQA-packed rows the two differ.
    pub heads: [HeadValues; 2],
}

/// The score program for one block. Making it issues its loads, so make it while the MMA for q·k is in flight.
pub struct Scoring {
    emitter: Option<Emitter>,
    fragment: Fragment,
    /// For each per-score tensor: its type, and the bits of each of the thread's elements.
    loaded: [Option<(Float, Vec<I32>)>; SCORE_TENSORS],
}

impl Scoring {
    /// For a tile of one query head.
    pub fn new(problem: &ProblemParameters, features: Features, coords: &ScoreCoords, scores: &Accumulator) -> Self {
        let (parameters, &ScoreCoords { side, sequence, column, .. }) = (&problem.scoring, coords);
        let loaded = from_fn(|index| {
            let (ScoreLoad { element, access }, tensor) =
                (features.score_mod?.per_score[index]?, &parameters.per_score[index]);
            if access == Access::Pairs {
                tensor.prefetch_next(coords, element.bytes(), scores.columns());
            }
            Some((element, tensor.load(coords, access, element.bytes(), scores)))
        });
        // A gap between packed sequences has no values of its own, and any will do.
        let index = sequence.index.min(problem.geometry.sequences - 1).max(0);
        let heads = [parameters.head_values(features, index, coords.head); 2];
        let fragment = Fragment { side, rows: coords.rows(), column, diagonal: sequence.diagonal, heads };
        Self { loaded, ..Self::of_rows(parameters, features, fragment) }
    }

    /// For rows that may be of different heads. The program must read no per-score tensor.
    pub fn of_rows(parameters: &ScoringParameters, features: Features, fragment: Fragment) -> Self {
        let emitter = features.score_mod.map(|ScoreMod { program, precise_tanh, .. }| {
            let mut emitter = Emitter::new(program, &parameters.scalars, precise_tanh);
            // A dry run on each row emits the row invariants now, off the critical path. The rest of it is dead code.
            for half in 0..2 {
                emitter.emit(|leaf| fragment.leaf(leaf, Cell { half, column: 0 }).unwrap_or(F32::unset().into()));
            }
            emitter
        });
        Self { emitter, fragment, loaded: from_fn(|_| None) }
    }

    /// Turns q·k into scores, in place. Returns each one's derivative with respect to `scale·q·k`.
    pub fn apply(&self, scores: &Accumulator) -> Vec<F32> {
        let Some(mut emitter) = self.emitter.clone() else { return vec![1.0.into(); scores.registers().len()] };
        let evaluate = |(cell, score): (Cell, F32)| {
            let outputs = emitter.emit(|leaf| match leaf {
                Leaf::PerScore(tensor) => {
                    let (element, bits) = self.loaded[tensor].as_ref().expect("the tensor was loaded");
                    element.decode(bits[cell.index()]).into()
                }
                _ => self.fragment.leaf(leaf, cell).unwrap_or(score.into()),
            });
            score.set(outputs.value);
            outputs.derivative
        };
        scores.cells().map(evaluate).collect()
    }
}

impl Fragment {
    /// `None` for the leaves that have a register for each score.
    fn leaf(&self, leaf: Leaf, cell: Cell) -> Option<Value> {
        let column = Value::Int { base: self.column, offset: cell.column as i32 };
        let [query, key] = self.side.orient([self.rows[cell.half].into(), column]);
        match leaf {
            Leaf::Query => Some(query),
            Leaf::Key => Some(key),
            Leaf::Diagonal => Some(self.diagonal.into()),
            Leaf::PerHead(tensor) => Some(self.heads[cell.half].0[tensor].expect("the tensor was loaded").into()),
            Leaf::Input(_) | Leaf::PerScore(_) => None,
        }
    }
}
