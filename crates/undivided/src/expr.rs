//! Users' score and mask functions, as formulas.

use std::collections::HashMap;
use std::ops;
use std::sync::Arc;

use undivided_core::attention::functions::MAX_NUMBERS;
use undivided_core::ensure;
use undivided_expr::function::{Function, Graph, Node};

use crate::raw::{Functions, Number, View};
use crate::{Result, Stream, TensorView};

/// A formula for one score, for [`Attention::score_mod`](crate::Attention::score_mod) and
/// [`mask_mod`](crate::Attention::mask_mod).
///
/// It has torch's types and meaning: indices are 64-bit integers, an integer beside a float becomes one, `/` always
/// gives a float, and `%` has its divisor's sign. Types are checked when a pass runs. Numbers and tensors are read at
/// each call, so a formula that differs only in those needs no new kernel.
///
/// ```
/// # use undivided::{Attention, Expr, TensorView};
/// let q = TensorView::from_slice(&[0f32; 4], &[1, 4, 1, 1])?;
/// let v = TensorView::from_slice(&[0f32, 1.0, 2.0, 3.0], &[1, 4, 1, 1])?;
/// let table = TensorView::from_slice(&[0f32, 0.0, f32::NEG_INFINITY, f32::NEG_INFINITY], &[4])?;
///
/// let distance = Expr::query() - Expr::key();
/// let (biased, causal) = (Expr::score() + Expr::element(table, [distance.clone()]), distance.ge(0));
/// let out = Attention::new().score_mod(&biased).mask_mod(&causal).forward(q, q, v)?;
/// assert_eq!(out.to_vec::<f32>()?, [0.0, 0.5, 1.5, 2.5]);
/// # Ok::<(), undivided::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Expr<'a>(Arc<Term<'a>>);

#[derive(Debug)]
enum Term<'a> {
    Leaf(Node),
    Number(Number),
    Element(TensorView<'a>, Vec<Expr<'a>>),
    Apply(Function, Vec<Expr<'a>>),
}

macro_rules! leaves {
    ($($name:ident $node:ident $text:literal;)*) => {$(
        #[doc = $text]
        pub fn $name() -> Self {
            Self(Arc::new(Term::Leaf(Node::$node)))
        }
    )*};
}

macro_rules! methods {
    ($($name:ident($($other:ident)?) $function:ident $text:literal;)*) => {$(
        #[doc = $text]
        pub fn $name(self $(, $other: impl Into<Self>)?) -> Self {
            Self::apply(Function::$function, vec![self $(, $other.into())?])
        }
    )*};
}

impl<'a> Expr<'a> {
    leaves! {
        score Score "`scale·q·k`, after any softcap.";
        batch Sequence "The index of the sequence.";
        head Head "The query head.";
        query Query "The query's index in its sequence. Over a cache, the queries are the sequence's last tokens.";
        key Key "The key's index in its sequence.";
    }

    /// An element of a tensor, with an index for each axis. A negative index counts from the end, and one that is out
    /// of range reads the axis's last element.
    pub fn element(tensor: impl Into<TensorView<'a>>, indices: impl IntoIterator<Item = Self>) -> Self {
        Self(Arc::new(Term::Element(tensor.into(), indices.into_iter().collect())))
    }

    fn apply(function: Function, operands: Vec<Self>) -> Self {
        Self(Arc::new(Term::Apply(function, operands)))
    }

    /// `yes` where this condition holds, and `no` elsewhere.
    pub fn select(self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::apply(Function::Where, vec![self, yes.into(), no.into()])
    }

    /// `self > other`.
    pub fn gt(self, other: impl Into<Self>) -> Self {
        other.into().lt(self)
    }

    /// `self >= other`.
    pub fn ge(self, other: impl Into<Self>) -> Self {
        other.into().le(self)
    }

    /// Between `low` and `high`. NaN stays NaN.
    pub fn clamp(self, low: impl Into<Self>, high: impl Into<Self>) -> Self {
        let at_least = Self::apply(Function::ClampMin, vec![self, low.into()]);
        Self::apply(Function::ClampMax, vec![at_least, high.into()])
    }

    methods! {
        lt(other) Lt "`self < other`.";
        le(other) Le "`self <= other`.";
        equals(other) Eq "`self == other`.";
        min(other) Minimum "The lesser, or NaN if either is.";
        max(other) Maximum "The greater, or NaN if either is.";
        div_floor(other) FloorDiv "The quotient, rounded down.";
        pow(exponent) Pow "`self` to a power.";
        abs() Abs "The absolute value.";
        floor() Floor "Rounded down.";
        round() Round "Rounded to the nearest whole number; a tie to the even one.";
        exp() Exp "eˣ.";
        exp2() Exp2 "2ˣ.";
        exp_m1() Expm1 "eˣ − 1.";
        ln() Log "The natural logarithm.";
        log2() Log2 "The binary logarithm.";
        ln_1p() Log1p "ln(1 + x).";
        sqrt() Sqrt "The square root.";
        sin() Sin "The sine.";
        cos() Cos "The cosine.";
        tanh() Tanh "The hyperbolic tangent.";
        sigmoid() Sigmoid "1 / (1 + e⁻ˣ).";
        erf() Erf "The error function.";
        detach() Detach "The same value, through which no gradient flows.";
        to_float() ToFloat "As a float.";
        to_integer() ToI64 "As an integer, rounded towards zero.";
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $function:ident),*) => {$(
        impl<R: Into<Self>> ops::$trait<R> for Expr<'_> {
            type Output = Self;
            fn $method(self, other: R) -> Self {
                Self::apply(Function::$function, vec![self, other.into()])
            }
        }
    )*};
}
operators!(Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Remainder, Shl shl Shl, Shr shr Shr);
operators!(BitAnd bitand And, BitOr bitor Or, BitXor bitxor Xor);

impl ops::Neg for Expr<'_> {
    type Output = Self;
    fn neg(self) -> Self {
        Self::apply(Function::Neg, vec![self])
    }
}

impl ops::Not for Expr<'_> {
    type Output = Self;
    fn not(self) -> Self {
        Self::apply(Function::Not, vec![self])
    }
}

macro_rules! constants {
    ($($type:ty, $value:ident => $term:expr;)*) => {$(
        impl From<$type> for Expr<'_> {
            fn from($value: $type) -> Self {
                Self(Arc::new($term))
            }
        }
    )*};
}
constants! {
    bool, value => Term::Leaf(Node::Boolean(value));
    i32, value => Term::Number(Number::Integer(value.into()));
    i64, value => Term::Number(Number::Integer(value));
    f32, value => Term::Number(Number::Float(value.into()));
    f64, value => Term::Number(Number::Float(value));
}

/// Turns formulas into a graph and its captures.
struct Flattening<'a> {
    stream: Stream,
    graph: Graph,
    numbers: Vec<Number>,
    tensors: Vec<View>,
    known: HashMap<*const Term<'a>, usize>,
}

impl<'a> Flattening<'a> {
    fn tensor(&mut self, tensor: TensorView) -> Result<usize> {
        let view = tensor.beside_q("a captured tensor", self.stream)?;
        Ok(self.tensors.iter().position(|&known| known == view).unwrap_or_else(|| {
            self.tensors.push(view);
            self.tensors.len() - 1
        }))
    }

    fn node(&mut self, Expr(term): &Expr<'a>) -> Result<usize> {
        if let Some(&known) = self.known.get(&Arc::as_ptr(term)) {
            return Ok(known);
        }
        let mut nodes = |operands: &[Expr<'a>]| operands.iter().map(|it| self.node(it)).collect::<Result<Vec<_>>>();
        let node = match &**term {
            Term::Leaf(node) => node.clone(),
            Term::Apply(function, operands) => Node::Apply(*function, nodes(operands)?),
            Term::Element(tensor, indices) => {
                let indices = nodes(indices)?;
                Node::Load(self.tensor(*tensor)?, indices)
            }
            &Term::Number(number) if self.numbers.len() < MAX_NUMBERS => {
                self.numbers.push(number);
                Node::Number(self.numbers.len() - 1)
            }
            Term::Number(Number::Integer(value)) => Node::Integer(*value),
            Term::Number(Number::Float(value)) => Node::Float(value.to_bits()),
        };
        self.known.insert(Arc::as_ptr(term), self.graph.nodes.len());
        self.graph.nodes.push(node);
        Ok(self.graph.nodes.len() - 1)
    }
}

/// From a score function and a mask function, whose tensors are on `stream`.
pub(crate) fn functions(
    formulas: [Option<&Expr>; 2],
    learned: &[TensorView],
    stream: Stream,
) -> Result<Option<Functions>> {
    if formulas.iter().all(Option::is_none) && learned.is_empty() {
        return Ok(None);
    }
    let (graph, numbers, tensors, known) = Default::default();
    let mut flattening = Flattening { stream, graph, numbers, tensors, known };
    for (index, &tensor) in learned.iter().enumerate() {
        let first = flattening.tensor(tensor)?;
        ensure!(first == index, Value, "expected each learned tensor once, got tensor {first} again as {index}");
    }
    let [score_mod, mask_mod] = formulas.map(|formula| formula.map(|formula| flattening.node(formula)).transpose());
    let Flattening { graph, numbers, tensors, .. } = flattening;
    let mut functions =
        Functions::new(Graph { score_mod: score_mod?, mask_mod: mask_mod?, ..graph }, &numbers, &tensors)?;
    functions.learned = (1 << learned.len()) - 1;
    Ok(Some(functions))
}
