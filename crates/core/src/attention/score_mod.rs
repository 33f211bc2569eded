//! From q·k to a score: scale, softcap, bias and ALiBi, in that order.
//!
//! This is the only place that holds the formula. The reference and every kernel evaluate its [`Program`].

use undivided_expr::{Expr, LazyProgram, Leaf, Program};

use super::Problem;
use crate::View;

/// Kernels have arguments for this many [`scalars`](undivided_expr::Code::scalars), and tensors of each kind.
pub const MAX_SCALARS: usize = 2;
pub const HEAD_TENSORS: usize = 1;
pub const SCORE_TENSORS: usize = 1;

/// A problem's score formula, and the values that it reads.
#[derive(Clone, Copy, Debug)]
pub struct ScoreMod<'a> {
    /// Its input is q·k. Its derivative is with respect to `scale·q·k`, since kernels scale dq and dk at the end.
    pub program: Program,
    /// Whether it does nothing but scale, which a kernel may fold into its exponential instead.
    pub only_scales: bool,
    pub parameters: [f64; 2],
    /// Indexed by [`Leaf::PerHead`].
    pub per_head: [Option<&'a View>; HEAD_TENSORS],
    /// Indexed by [`Leaf::PerScore`].
    pub per_score: [Option<&'a View>; SCORE_TENSORS],
}

impl ScoreMod<'_> {
    /// The program's run-time floats for a kernel, and then zeros. They saturate, so that 0 times one of them is 0.
    pub fn scalars(&self) -> [f32; MAX_SCALARS] {
        let mut scalars = self.program.scalars(&self.parameters);
        std::array::from_fn(|_| scalars.next().map_or(0.0, |scalar| (scalar as f32).clamp(f32::MIN, f32::MAX)))
    }
}

const OPTIONS: usize = 3;

fn program([has_softcap, has_bias, has_alibi]: [bool; OPTIONS]) -> Program {
    let [scale, softcap] = std::array::from_fn(Expr::parameter);
    let [slope, bias, query, key, diagonal] =
        [Leaf::PerHead(0), Leaf::PerScore(0), Leaf::Query, Leaf::Key, Leaf::Diagonal].map(Expr::from);

    let mut score = Expr::input(0) * scale;
    if has_softcap {
        score = (score / softcap).tanh() * softcap;
    }
    // Kernels take the score's gradient as the bias's, so from here on a step may only add to the score.
    if has_bias {
        // A bias of −∞ hides its key, even one that holds NaN.
        score = bias.equals(f64::NEG_INFINITY).select(bias, score + bias);
    }
    if has_alibi {
        score = score - (query + diagonal).distance(key) * slope;
    }
    let program = Program::with_derivative(score, score.derivative(Expr::from(1.0) / scale));
    let scalars = program.scalars(&[]).len();
    assert!(scalars <= MAX_SCALARS, "expected at most MAX_SCALARS = {MAX_SCALARS} scalars, got {scalars}");
    program
}

impl Problem {
    pub fn score_mod(&self) -> ScoreMod<'_> {
        static PROGRAMS: [LazyProgram; 1 << OPTIONS] = [const { LazyProgram::new() }; 1 << OPTIONS];
        // Without sequences there may be no slope to read.
        let slopes = self.alibi.as_ref().filter(|_| self.sizes.sequences > 0);
        let options = [self.softcap.is_some(), self.bias.is_some(), slopes.is_some()];
        let index = options.iter().fold(0, |index, &is_on| 2 * index + usize::from(is_on));
        ScoreMod {
            program: PROGRAMS[index].get_or_init(|| program(options)),
            only_scales: index == 0,
            parameters: [self.scale, self.softcap.unwrap_or(1.0)],
            per_head: [slopes],
            per_score: [self.bias.as_ref()],
        }
    }
}
