//! The elementwise part of a backward step: recomputes P from q·k and the saved row statistics, and turns dP into dS.

use undivided_expr::Op;
use undivided_ptx::{Accumulator, Cell, F32, Pred, SharedPointer, warp, when};

use super::geometry::{ScoreCoords, Side};
use super::masking::BlockMasking;
use super::scoring::Scoring;
use super::{Features, ProblemParameters};
use crate::kernels::helpers::preprocess::RowStats;

/// The gradients that one launch, or one of its warpgroups, computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Gradients {
    Queries,
    KeysAndValues,
    /// For heads so wide that dk and dv don't fit the registers together.
    Keys,
    Values,
}

impl Gradients {
    pub fn side(self) -> Side {
        if self == Self::Queries { Side::Queries } else { Side::Keys }
    }

    /// Indexed by `QK` and `VO`: whether it has dq or dk, which need dS, and whether it has dv.
    pub fn wanted(self) -> [bool; 2] {
        [self != Self::Values, matches!(self, Self::KeysAndValues | Self::Values)]
    }
}

/// Where a thread finds the [`RowStats`] of a block's queries.
#[derive(Clone, Copy)]
pub enum StatsSource {
    /// Queries are rows: those of the thread's two.
    Registers([RowStats; 2]),
    /// Queries are columns: an array of each kind, and whether any offset in it is nonzero.
    Shared { arrays: [SharedPointer; RowStats::COUNT], has_offsets: Pred },
}

impl StatsSource {
    pub fn has_offsets(&self) -> Pred {
        match *self {
            Self::Registers([first, second]) => warp::any(first.offset.ne(0.0) | second.offset.ne(0.0)),
            Self::Shared { has_offsets, .. } => has_offsets,
        }
    }

    /// The statistic of one kind for each of `scores`.
    pub fn each(&self, kind: usize, scores: &Accumulator) -> Vec<F32> {
        match self {
            Self::Registers(rows) => scores.cells().map(|(cell, _)| rows[cell.half].to_array()[kind]).collect(),
            Self::Shared { arrays, .. } => {
                let own = arrays[kind] + Accumulator::origin()[1] * 4;
                let pair = |index: usize| (own + 32 * index).load_vector::<F32, 2>();
                (0..scores.columns() / 8).map(pair).flat_map(|pair| [pair, pair]).flatten().collect()
            }
        }
    }
}

/// One block's [`RowStats`].
pub struct BlockStats<'a> {
    /// Answers like [`StatsSource::each`], perhaps from values that were loaded ahead.
    pub of_kind: &'a dyn Fn(usize) -> Vec<F32>,
    pub has_offsets: Pred,
}

/// One block's P. It is never negative, so the sign bit marks what dropout dropped.
pub struct Probabilities<'a> {
    problem: &'a ProblemParameters,
    features: Features,
    values: &'a Accumulator,
    /// Of the score program, until they are folded into the values.
    derivatives: Vec<F32>,
    /// q·k. Only some gradients of captured tensors read them.
    products: Vec<F32>,
}

impl<'a> Probabilities<'a> {
    /// Turns q·k into P, in place. `coords` is as for [`BlockMasking::new`].
    pub fn new(
        problem: &'a ProblemParameters,
        features: Features,
        scoring: &Scoring,
        scores: &'a Accumulator,
        BlockStats { of_kind, has_offsets }: BlockStats,
        masking: BlockMasking,
        coords: impl Fn() -> ScoreCoords,
    ) -> Self {
        let products = scores.registers().iter().map(|product| product.now()).collect();
        let derivatives = scoring.apply(scores);
        masking.hide(problem, features, scores, &coords);
        when(has_offsets, || {
            let offsets = of_kind(RowStats::OFFSET);
            scores.update(|cell, score| score - offsets[cell.index()]);
        });
        let shifts = of_kind(RowStats::SHIFT);
        scores.update(|cell, score| score.mul_add(problem.scoring.unit_log2, shifts[cell.index()]).exp2());
        if features.dropout {
            problem.dropout.change_dropped(&coords(), scores, |probability| -probability);
        }
        Self { problem, features, values: scores, derivatives, products }
    }

    /// What a paired warpgroup needs to go on from here: P, then any derivatives.
    pub fn to_values(&self) -> Vec<F32> {
        [self.values.registers(), if self.features.has_score_derivative() { &self.derivatives } else { &[] }].concat()
    }

    /// From [`Self::to_values`], into `room`.
    pub fn from_values(
        problem: &'a ProblemParameters,
        features: Features,
        values: &[F32],
        room: &'a Accumulator,
    ) -> Self {
        let (own, derivatives) = values.split_at(room.registers().len());
        room.update(|cell, _| own[cell.index()]);
        let derivatives =
            if features.has_score_derivative() { derivatives.to_vec() } else { vec![1.0.into(); own.len()] };
        Self { problem, features, values: room, derivatives, products: Vec::new() }
    }

    /// `value`, or 0 if the probability at `cell` was dropped.
    pub fn if_kept(&self, cell: Cell, value: F32) -> F32 {
        (self.values.at(cell).lt(0.0) & self.features.dropout).select(0.0, value)
    }

    /// Turns dP = dO·Vᵀ into dS = P ∘ (dP − delta), in place.
    pub fn differentiate(&self, gradients: &Accumulator, minus_deltas: &[F32]) {
        gradients.update(|cell, gradient| {
            let (probability, minus_delta) = (self.values.at(cell), minus_deltas[cell.index()]);
            match self.features.dropout {
                true => probability.abs() * (self.if_kept(cell, gradient * self.problem.dropout.gain) + minus_delta),
                false => probability * (gradient + minus_delta),
            }
        });
    }

    /// Likewise from dP − delta, without dropout.
    pub fn weigh(&self, differences: &Accumulator) {
        differences.update(|cell, difference| self.values.at(cell) * difference);
    }

    /// Adds dS to the gradients of captured tensors, if this kernel does that.
    pub fn add_to_captured(&self, gradients: &Accumulator, coords: impl FnOnce() -> ScoreCoords) {
        self.features.captured_gradients.inspect(|captured| captured.add(&coords(), &self.products, gradients));
    }

    /// Multiplies P by the derivatives, which frees their registers. [`Self::differentiate`] then skips dS and gives
    /// the gradient of `scale·q·k`. It takes the sign bit, so there must be no dropout.
    pub fn fold_derivatives(&mut self) {
        self.values.update(|cell, probability| self.through_score_mod(cell, probability));
        self.derivatives.clear();
    }

    /// From dS to the gradient of `scale·q·k`.
    pub fn through_score_mod(&self, cell: Cell, gradient: F32) -> F32 {
        let Some(&derivative) = self.derivatives.get(cell.index()) else { return gradient };
        // A hidden score's is 0, though a user's function may have a pole there, or read NaN.
        let is_singular = |op| matches!(op, Op::Div | Op::ExactDiv | Op::Exp2 | Op::Log2 | Op::Sqrt | Op::Load { .. });
        let may_be_singular = self.features.has_score_derivative()
            && self.features.score_mod.is_some_and(|score_mod| score_mod.program.ops().any(is_singular));
        (gradient.eq(0.0) & may_be_singular).select(0.0, gradient * derivative)
    }
}
