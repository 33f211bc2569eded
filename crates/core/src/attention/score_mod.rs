//! From q·k to a score: scale, softcap, the user's function, bias and ALiBi, in that order.
//!
//! This is the only place that holds the formula. The reference and every kernel evaluate its [`Program`].

use std::cell::RefCell;

use rustc_hash::FxHashMap;
use undivided_expr::captures::{Captures, Number};
use undivided_expr::function::{Extents, Facts, Graph, Lowered};
use undivided_expr::intern::{Interned, Interner};
use undivided_expr::{Expr, LazyProgram, Leaf, MAX_PARAMETERS, Program};

use super::functions::MAX_NUMBERS;
use super::mask_blocks::BLOCK;
use super::{Functions, Problem, Sequences};
use crate::{Error, Result, View, ensure};

/// Kernels have arguments for this many tensors of each kind.
pub const HEAD_TENSORS: usize = 1;
pub const SCORE_TENSORS: usize = 1;
/// The places at which a score function may read tensors that need gradients. Each takes a kernel some arguments.
pub const MAX_LOAD_GRADIENTS: usize = 12;
/// The scale and the softcap. Captured numbers follow.
const OWN_PARAMETERS: usize = 2;
/// A mask function without a block mask gets a table only if that is no larger than this.
const MAX_TABLE_BYTES: usize = 1 << 22;

const _: () = assert!(OWN_PARAMETERS + MAX_NUMBERS <= MAX_PARAMETERS);

/// A problem's score formula, and the values that it reads.
#[derive(Clone, Copy, Debug)]
pub struct ScoreMod<'a> {
    /// Its input is q·k. Its derivative is with respect to `scale·q·k`, since kernels scale dq and dk at the end.
    pub program: Program,
    /// Whether it does nothing but scale, which a kernel may fold into its exponential instead.
    pub only_scales: bool,
    /// The mask function, if the problem has one that [`Self::program`] does not apply itself.
    pub mask: Option<Program>,
    /// Indexed by [`Leaf::PerHead`].
    pub per_head: [Option<&'a View>; HEAD_TENSORS],
    /// Indexed by [`Leaf::PerScore`].
    pub per_score: [Option<&'a View>; SCORE_TENSORS],
    pub functions: Option<&'a Functions>,
    own_parameters: [f64; OWN_PARAMETERS],
}

impl ScoreMod<'_> {
    /// Of all of the problem's programs.
    pub fn parameters(&self) -> [f64; MAX_PARAMETERS] {
        let captured = |index: usize| self.functions.and_then(|it| it.number(index)).map_or(0.0, Number::to_float);
        std::array::from_fn(|at| self.own_parameters.get(at).copied().unwrap_or_else(|| captured(at - OWN_PARAMETERS)))
    }

    /// A program's run-time floats for a kernel. They saturate, so that 0 times one of them is 0.
    pub fn scalars(&self, program: Program) -> Vec<f32> {
        program.scalars(&self.parameters()).map(|scalar| (scalar as f32).clamp(f32::MIN, f32::MAX)).collect()
    }
}

/// One place at which the score function reads a tensor that needs a gradient.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LoadGradient {
    pub tensor: usize,
    /// From q·k: the score's derivative with respect to the element, and then that element's offset in the gradient.
    pub program: Program,
}

pub type LoadGradients = Interned<Vec<LoadGradient>>;

/// The programs of a problem that has [`Functions`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Programs {
    score: Program,
    only_scales: bool,
    mask: Option<Program>,
    gradients: LoadGradients,
}

const OPTIONS: usize = 3;

/// All that [`Programs`] depend on.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    graph: Interned<Graph>,
    facts: Facts,
    options: [bool; OPTIONS],
    is_cached: bool,
    /// The score program applies the mask function too, so that no block is skipped.
    folds_mask: bool,
    /// A bit for each captured tensor.
    wants_gradients: u32,
}

/// `function` is the user's.
fn formula([has_softcap, has_bias, has_alibi]: [bool; OPTIONS], function: impl FnOnce(Expr) -> Expr) -> Expr {
    let [scale, softcap] = std::array::from_fn::<_, OWN_PARAMETERS, _>(Expr::parameter);
    let [slope, bias, query, key, diagonal] =
        [Leaf::PerHead(0), Leaf::PerScore(0), Leaf::Query, Leaf::Key, Leaf::Diagonal].map(Expr::from);

    let mut score = Expr::input(0) * scale;
    if has_softcap {
        score = (score / softcap).tanh() * softcap;
    }
    score = function(score);
    // Kernels take the score's gradient as the bias's, so from here on a step may only add to the score.
    if has_bias {
        // A bias of −∞ hides its key, even one that holds NaN.
        score = bias.equals(f64::NEG_INFINITY).select(bias, score + bias);
    }
    if has_alibi {
        score = score - (query + diagonal).distance(key) * slope;
    }
    score
}

fn with_derivative(score: Expr) -> Program {
    Program::with_derivative(score, score.derivative(Expr::from(1.0) / Expr::parameter(0)))
}

impl Key {
    fn programs(&self) -> Programs {
        static GRADIENTS: Interner<Vec<LoadGradient>> = Interner::new();
        // Over a cache, the queries are the sequence's last.
        let query = if self.is_cached { Expr::from(Leaf::Query) + Leaf::Diagonal } else { Leaf::Query.into() };
        let lower = |score| Lowered::new(self.graph.0, &self.facts, score, query, OWN_PARAMETERS);
        let mut lowered = None;
        let changed = formula(self.options, |score| lowered.insert(lower(score)).score.unwrap_or(score));
        let Lowered { mask, float_loads, .. } = lowered.expect("the formula calls its function");
        let score = mask.filter(|_| self.folds_mask).map_or(changed, |seen| seen.select(changed, f64::NEG_INFINITY));
        // The bias and ALiBi only add, so they are left out.
        let own = formula([self.options[0], false, false], |score| lower(score).score.unwrap_or(score));
        let wanted = float_loads.into_iter().filter(|load| self.wants_gradients >> load.tensor & 1 == 1);
        let gradients = wanted.filter_map(|load| {
            let derivative = own.derivative_through(load.value, 1.0.into());
            let program = Program::with_derivative(derivative, load.dense_offset);
            (derivative != 0.0.into()).then_some(LoadGradient { tensor: load.tensor, program })
        });
        Programs {
            score: with_derivative(score),
            only_scales: score == Expr::input(0) * Expr::parameter(0),
            mask: mask.filter(|_| !self.folds_mask).map(Program::new),
            gradients: GRADIENTS.intern(gradients.collect()),
        }
    }
}

impl Problem {
    /// Without sequences there may be no slope to read.
    fn slopes(&self) -> Option<&View> {
        self.alibi.as_ref().filter(|_| self.sizes.sequences > 0)
    }

    fn options(&self) -> [bool; OPTIONS] {
        [self.softcap.is_some(), self.bias.is_some(), self.slopes().is_some()]
    }

    pub fn score_mod(&self) -> ScoreMod<'_> {
        static PROGRAMS: [LazyProgram; 1 << OPTIONS] = [const { LazyProgram::new() }; 1 << OPTIONS];
        let index = self.options().iter().fold(0, |index, &is_on| 2 * index + usize::from(is_on));
        let built_in = || PROGRAMS[index].get_or_init(|| with_derivative(formula(self.options(), |score| score)));
        ScoreMod {
            program: self.programs.map_or_else(built_in, |programs| programs.score),
            only_scales: self.programs.map_or(index == 0, |programs| programs.only_scales),
            mask: self.programs.and_then(|programs| programs.mask),
            per_head: [self.slopes()],
            per_score: [self.bias.as_ref()],
            functions: self.functions.as_ref(),
            own_parameters: [self.scale, self.softcap.unwrap_or(1.0)],
        }
    }

    /// If a block mask or [`ScoreMod::mask`] hides scores, the shape of that mask: (batch, heads, queries, keys), with 1
    /// for a batch or heads that it does not depend on.
    pub fn function_mask_shape(&self) -> Option<[usize; 4]> {
        let (sizes, program) = (&self.sizes, self.programs.and_then(|programs| programs.mask));
        (program.is_some() || self.block_mask.is_some()).then(|| {
            let kinds = self.block_mask.map_or([1; 4], |mask| mask.kinds_shape(sizes));
            let reads = |leaf: Leaf| program.is_some_and(|program| program.leaves().any(|own| own == leaf));
            let extent = |leaf: Leaf, full: usize, of_kinds: usize| if reads(leaf) { full } else { of_kinds };
            let (batch, heads) =
                (extent(Leaf::Sequence, sizes.batch, kinds[0]), extent(Leaf::Head, sizes.heads, kinds[1]));
            [batch, heads, sizes.queries, sizes.keys]
        })
    }

    /// Checks the functions, and sets the problem's programs.
    pub(super) fn lower_functions(&mut self, is_cached: bool) -> Result<()> {
        let needs_fold = is_cached || self.sequences != Sequences::Dense || self.mask.is_some();
        self.programs = self.lowered(is_cached, needs_fold, 0)?;
        let table_bytes = |[batch, heads, queries, keys]: [usize; 4]| {
            [batch, heads, queries.div_ceil(BLOCK), keys.div_ceil(BLOCK)].into_iter().fold(1, usize::saturating_mul)
        };
        if self.block_mask.is_none() && self.function_mask_shape().is_some_and(|it| table_bytes(it) > MAX_TABLE_BYTES) {
            self.programs = self.lowered(is_cached, true, 0)?;
        }
        Ok(())
    }

    /// For the captured tensors that have a bit in `wanted`.
    pub(super) fn load_gradients(&self, wanted: u32) -> Result<Option<LoadGradients>> {
        let gradients = self.lowered(false, false, wanted)?.map(|programs| programs.gradients);
        let count = gradients.map_or(0, |gradients| gradients.0.len());
        ensure!(
            count <= MAX_LOAD_GRADIENTS,
            Unsupported,
            "expected score_mod to read tensors that need gradients at {MAX_LOAD_GRADIENTS} places or fewer, got {count}"
        );
        Ok(gradients.filter(|_| count > 0))
    }

    fn lowered(&self, is_cached: bool, folds_mask: bool, wants_gradients: u32) -> Result<Option<Programs>> {
        thread_local!(static KNOWN: RefCell<FxHashMap<Key, Programs>> = RefCell::default());
        let (Some(functions), sizes) = (&self.functions, &self.sizes) else { return Ok(None) };
        let (queries, keys, diagonal) =
            (sizes.queries as i64, sizes.keys as i64, i64::from(self.diagonal.unwrap_or(0)));
        let reach = queries + keys + diagonal.abs();
        let extents = Extents {
            sequences: sizes.sequences,
            heads: sizes.heads,
            queries: if is_cached { [-reach, reach] } else { [0, queries.max(1) - 1] },
            keys: sizes.keys,
        };
        let facts = Facts::new(functions.graph.0, &extents, functions).map_err(Error::of_function)?;
        let key =
            Key { graph: functions.graph, facts, options: self.options(), is_cached, folds_mask, wants_gradients };
        Ok(Some(KNOWN.with_borrow_mut(|known| *known.entry(key).or_insert_with_key(Key::programs))))
    }
}
