//! From q·k to scores: loads what the problem's [score program](undivided_core::attention::score_mod) reads, and
//! evaluates it on an accumulator fragment.

use std::array::from_fn;

use undivided_core::attention::score_mod::{HEAD_TENSORS, SCORE_TENSORS};
use undivided_expr::{Leaf, Program};
use undivided_ptx::launch::Address;
use undivided_ptx::{Accumulator, Cell, F32, Float, I32, Register, parameters};

use super::geometry::ScoreCoords;
use super::program::{Fragment, FragmentProgram, Group};
use super::score_tensor::{Access, ScoreTensorArguments};
use super::{Features, ProblemParameters};

/// A score program, and how a kernel reads its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScoreMod {
    pub program: Program,
    /// It has a user's function in it.
    pub is_users: bool,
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

    fn of(&self, leaf: Leaf) -> Option<F32> {
        if let Leaf::PerHead(tensor) = leaf { self.0[tensor] } else { None }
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

/// For each per-score tensor: its type, and the bits of each of the thread's elements.
pub type LoadedScores = [Option<(Float, Vec<I32>)>; SCORE_TENSORS];

/// The score program for one block. Making it issues its loads, so make it while the MMA for q·k is in flight.
pub struct Scoring {
    program: Option<FragmentProgram>,
    /// For each row.
    heads: [HeadValues; 2],
    loaded: LoadedScores,
}

impl Scoring {
    /// For a tile of one query head.
    pub fn new(problem: &ProblemParameters, features: Features, coords: &ScoreCoords, scores: &Accumulator) -> Self {
        let parameters = &problem.scoring;
        let loaded = from_fn(|index| {
            let (ScoreLoad { element, access }, tensor) =
                (features.score_mod?.per_score[index]?, &parameters.per_score[index]);
            if access == Access::Pairs {
                tensor.prefetch_next(coords, element.bytes(), scores.columns());
            }
            Some((element, tensor.load(coords, access, element.bytes(), scores)))
        });
        // A gap between packed sequences has no values of its own, and any will do.
        let index = coords.sequence.index.min(problem.geometry.sequences - 1).max(0);
        let heads = [parameters.head_values(features, index, coords.head); 2];
        Self::of_rows(features, Fragment::of(coords), heads, loaded, scores.columns())
    }

    /// For rows that may be of different heads.
    pub fn of_rows(
        features: Features,
        fragment: Fragment,
        heads: [HeadValues; 2],
        loaded: LoadedScores,
        columns: usize,
    ) -> Self {
        let program = features.score_mod.map(|ScoreMod { program, precise_tanh, is_users, .. }| {
            let mut program = FragmentProgram::new(program, Group::ScoreProgram, precise_tanh, fragment);
            // A dry run on each row emits the row invariants now, off the critical path. One on the last column brings
            // the far end of a captured table into L1. The rest is dead code.
            let last = is_users.then_some(Cell { half: 0, column: columns - 7 });
            for cell in [0, 1].map(|half| Cell { half, column: 0 }).into_iter().chain(last) {
                program.emit(cell, |leaf| heads[cell.half].of(leaf).unwrap_or(F32::unset()));
            }
            program
        });
        Self { program, heads, loaded }
    }

    /// Turns q·k into scores, in place. Returns each one's derivative with respect to `scale·q·k`.
    pub fn apply(&self, scores: &Accumulator) -> Vec<F32> {
        let Some(mut program) = self.program.clone() else { return vec![1.0.into(); scores.registers().len()] };
        let evaluate = |(cell, score): (Cell, F32)| {
            // A copy, since the program may give its input back as its derivative.
            let input = score.now();
            let outputs = program.emit(cell, |leaf| match leaf {
                Leaf::PerScore(tensor) => {
                    let (element, bits) = self.loaded[tensor].as_ref().expect("the tensor was loaded");
                    element.decode(bits[cell.index()])
                }
                _ => self.heads[cell.half].of(leaf).unwrap_or(input),
            });
            score.set(outputs.value.float());
            outputs.derivative.float()
        };
        scores.cells().map(evaluate).collect()
    }
}
