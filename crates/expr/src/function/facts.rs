//! Type inference and interval analysis of a [`Graph`], for one call's sizes and captures.

use super::{Function, Graph, MAX_NODES, Node};
use crate::captures::{Captures, Element, MAX_RANK, Number, Tensor};

/// Integers up to this size take 32 bits. The sum of two of them, or a tile's overhang, does not overflow.
const NARROW: i128 = (1 << 30) - 1;

/// What the arguments of a function range over.
#[derive(Clone, Copy, Debug)]
pub struct Extents {
    pub sequences: usize,
    pub heads: usize,
    /// The least and the greatest.
    pub queries: [i64; 2],
    pub keys: usize,
}

/// A function that torch would refuse too, with the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Fault {
    Type(String),
    Value(String),
}

/// A node's type, in the order of torch's type promotion. All floats are computed as one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Kind {
    Bool,
    /// An integer that is no tensor. It takes the type of the tensor that it meets.
    Number,
    U8,
    I8,
    I16,
    I32,
    I64,
    Float,
}

impl Kind {
    fn promoted(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::U8, Self::I8) => Self::I16,
            (_, Self::Number) => Self::I64,
            (_, greater) => greater,
        }
    }

    fn range(self) -> Range {
        let signed = |bits: u32| Range { low: -(1 << (bits - 1)), high: (1 << (bits - 1)) - 1 };
        match self {
            Self::Bool => Range { low: 0, high: 1 },
            Self::U8 => Range { low: 0, high: 255 },
            Self::I8 => signed(8),
            Self::I16 => signed(16),
            Self::I32 => signed(32),
            Self::Number | Self::I64 | Self::Float => signed(64),
        }
    }
}

#[derive(Clone, Copy)]
struct Range {
    low: i128,
    high: i128,
}

impl Range {
    fn around(values: impl IntoIterator<Item = i128>) -> Self {
        let widen = |all: Self, value: i128| Self { low: all.low.min(value), high: all.high.max(value) };
        values.into_iter().fold(Self { low: i128::MAX, high: i128::MIN }, widen)
    }

    /// For a function that is monotonic in each operand.
    fn corners(self, other: Self, function: fn(i128, i128) -> i128) -> Self {
        Self::around([self.low, self.high].into_iter().flat_map(|a| [other.low, other.high].map(|b| function(a, b))))
    }

    fn size(self) -> i128 {
        self.high.max(-self.low)
    }

    fn is_within(self, other: Self) -> bool {
        other.low <= self.low && self.high <= other.high
    }
}

/// All that lowering may know of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fact {
    pub kind: Kind,
    /// The operation's result takes 32 bits, before any wrapping.
    pub is_narrow: bool,
    /// The result may leave the range of its type.
    pub wraps: bool,
    pub is_natural: bool,
    pub is_positive: bool,
    /// For a captured float that is not finite, its bits. It becomes a literal, since kernels' scalars saturate.
    pub literal: Option<u64>,
    pub tensor: Option<TensorFact>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct TensorFact {
    pub element: Element,
    /// Offsets take 32 bits, in the tensor and in a contiguous copy.
    pub is_small: bool,
    pub has_unit_stride: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Facts(pub(super) Vec<Fact>);

fn ensure(holds: bool, fault: fn(String) -> Fault, message: impl FnOnce() -> String) -> Result<(), Fault> {
    if holds { Ok(()) } else { Err(fault(message())) }
}

impl Facts {
    pub fn new(graph: &Graph, extents: &Extents, captures: &impl Captures) -> Result<Self, Fault> {
        let count = graph.nodes.len();
        ensure(count <= MAX_NODES, Fault::Value, || format!("expected at most {MAX_NODES} operations, got {count}"))?;
        let (mut facts, mut ranges) = (Vec::<Fact>::with_capacity(count), Vec::<Range>::with_capacity(count));
        let (mut reads_score, missing) = (Vec::new(), |what| Fault::Value(format!("expected {what}, got none")));
        for (index, node) in graph.nodes.iter().enumerate() {
            let is_ordered = node.operands().iter().all(|&operand| operand < index);
            ensure(is_ordered, Fault::Value, || format!("expected operands before their use, got {node:?}"))?;
            let operands: Vec<_> = node.operands().iter().map(|&at| (facts[at].kind, ranges[at])).collect();
            let below = |end: usize| (Kind::I64, Range { low: 0, high: end.max(1) as i128 - 1 });
            let integer = |value: i64| (Kind::Number, Range::around([value.into()]));
            let (mut literal, mut tensor_fact, float) = (None, None, (Kind::Float, Kind::Float.range()));
            let (kind, range) = match *node {
                Node::Score | Node::Input(_) | Node::Float(_) => float,
                Node::Sequence => below(extents.sequences),
                Node::Head => below(extents.heads),
                Node::DraftQuery => below(extents.queries[1] as usize + 1),
                Node::Query | Node::DraftKey => (Kind::I64, Range::around(extents.queries.map(i128::from))),
                Node::Key => below(extents.keys),
                Node::Integer(value) => integer(value),
                Node::Boolean(_) => (Kind::Bool, Kind::Bool.range()),
                Node::Number(at) => {
                    match captures.number(at).ok_or_else(|| missing(format!("captured number {at}")))? {
                        Number::Integer(value) => integer(value),
                        Number::Float(value) => {
                            literal = (!(value as f32).is_finite()).then(|| f64::from(value as f32).to_bits());
                            float
                        }
                    }
                }
                Node::Load(at, _) => {
                    let tensor = captures.tensor(at).ok_or_else(|| missing(format!("captured tensor {at}")))?;
                    let (kind, fact) = load(&tensor, &operands)?;
                    tensor_fact = Some(fact);
                    (kind, kind.range())
                }
                Node::Apply(function, _) => apply(function, &operands)?,
            };
            let (is_narrow, wraps) = (range.size() <= NARROW, !range.is_within(kind.range()));
            let range = if wraps { kind.range() } else { range };
            let (is_natural, is_positive) = (range.low >= 0, range.low > 0);
            facts.push(Fact { kind, is_narrow, wraps, is_natural, is_positive, literal, tensor: tensor_fact });
            ranges.push(range);
            reads_score.push(*node == Node::Score || node.operands().iter().any(|&operand| reads_score[operand]));
        }
        let mut results = graph.score_mod.iter().chain(&graph.mask_mod);
        ensure(results.all(|&node| node < count), Fault::Value, || "expected a result among the nodes".into())?;
        if let Some(mask) = graph.mask_mod {
            let kind = facts[mask].kind;
            ensure(kind == Kind::Bool, Fault::Type, || format!("expected mask_mod to give a bool, got {kind:?}"))?;
            ensure(!reads_score[mask], Fault::Value, || "expected mask_mod not to read the score".into())?;
        }
        Ok(Self(facts))
    }
}

fn load(
    &Tensor { element, shape, strides, .. }: &Tensor,
    indices: &[(Kind, Range)],
) -> Result<(Kind, TensorFact), Fault> {
    ensure(indices.len() == shape.len() && shape.len() <= MAX_RANK, Fault::Value, || {
        format!("expected an index for each axis of a captured tensor of shape {shape:?}, got {}", indices.len())
    })?;
    ensure(!shape.contains(&0), Fault::Value, || format!("expected a captured tensor with elements, got {shape:?}"))?;
    for &(kind, _) in indices {
        let is_index = !matches!(kind, Kind::Bool | Kind::Float);
        ensure(is_index, Fault::Type, || format!("expected integer indices into a captured tensor, got {kind:?}"))?;
    }
    let reach: usize = shape.iter().zip(strides).map(|(extent, stride)| (extent - 1) * stride.unsigned_abs()).sum();
    let is_small = reach.max(shape.iter().product()) as i128 <= NARROW;
    let kind = match element {
        Element::F16 | Element::Bf16 | Element::F32 => Kind::Float,
        Element::Bool => Kind::Bool,
        Element::U8 => Kind::U8,
        Element::I32 => Kind::I32,
        Element::I64 => Kind::I64,
    };
    Ok((kind, TensorFact { element, is_small, has_unit_stride: strides.last() == Some(&1) }))
}

/// The type that the operands of a binary function, or the branches of a `where`, are brought to.
pub(super) fn common_kind(kinds: &[Kind]) -> Kind {
    kinds[kinds.len().saturating_sub(2)].promoted(kinds[kinds.len() - 1])
}

/// The result's type, and its range before wrapping.
fn apply(function: Function, operands: &[(Kind, Range)]) -> Result<(Kind, Range), Fault> {
    use Function as F;
    let (name, kinds) = (function.name(), operands.iter().map(|operand| operand.0).collect::<Vec<_>>());
    ensure(kinds.len() == function.operands(), Fault::Value, || {
        format!("expected {} operands of {name}, got {}", function.operands(), kinds.len())
    })?;
    let (common, a, b) = (common_kind(&kinds), operands[kinds.len().saturating_sub(2)].1, operands[kinds.len() - 1].1);
    let is_allowed = match function {
        F::Not | F::And | F::Or | F::Xor => common != Kind::Float,
        F::Shl | F::Shr => !matches!(common, Kind::Float | Kind::Bool),
        F::Neg | F::Sub | F::Abs | F::FloorDiv | F::Remainder | F::Pow | F::Relu => common != Kind::Bool,
        F::Where => kinds[0] == Kind::Bool,
        _ => true,
    };
    ensure(is_allowed, Fault::Type, || format!("expected operands that {name} takes, got {kinds:?}"))?;
    let kind = match function {
        F::Lt | F::Le | F::Eq | F::ToBool => Kind::Bool,
        F::Div | F::Exp | F::Exp2 | F::Expm1 | F::Log | F::Log2 | F::Log1p | F::Sqrt => Kind::Float,
        F::Sin | F::Cos | F::Tanh | F::Sigmoid | F::Erf | F::ToFloat => Kind::Float,
        F::ToU8 => Kind::U8,
        F::ToI8 => Kind::I8,
        F::ToI16 => Kind::I16,
        F::ToI32 => Kind::I32,
        F::ToI64 => Kind::I64,
        _ => common,
    };
    if matches!(kind, Kind::Bool | Kind::Float) {
        return Ok((kind, kind.range()));
    }
    let (any, zero) = (Kind::I64.range(), Range::around([0]));
    // All integers of as many bits as the operands have.
    let of_bits = || {
        let end = (a.size().max(b.size()) + 1).cast_unsigned().next_power_of_two().cast_signed();
        Range { low: if a.low >= 0 && b.low >= 0 { 0 } else { -end }, high: end - 1 }
    };
    let range = match function {
        F::Neg => Range::around([-a.low, -a.high]),
        F::Not => Range::around([!a.low, !a.high]),
        F::Abs => Range { low: 0, high: a.size() },
        F::Relu => a.corners(zero, i128::max),
        F::Add => a.corners(b, |a, b| a + b),
        F::Sub => a.corners(b, |a, b| a - b),
        F::Mul => a.corners(b, |a, b| a * b),
        F::FloorDiv if b.low > 0 => a.corners(b, i128::div_euclid),
        F::FloorDiv if a.low >= 0 && b.low >= 0 => Range { low: 0, high: a.high },
        F::FloorDiv => Range::around([-a.size(), a.size()]),
        F::Remainder if b.low > 0 => Range { low: 0, high: b.high - 1 },
        F::Remainder => Range::around([a.low, a.high, b.low, b.high, 0]),
        F::Minimum | F::ClampMax => a.corners(b, i128::min),
        F::Maximum | F::ClampMin => a.corners(b, i128::max),
        F::And if b.low >= 0 => Range { low: 0, high: b.high },
        F::And | F::Or | F::Xor => of_bits(),
        F::Shl if b.low >= 0 && b.high < 63 => a.corners(b, |a, b| a << b),
        F::Shr => Range::around([a.low, a.high, 0]),
        F::Shl | F::Pow => any,
        F::Where => Range::around([a.low, a.high, b.low, b.high]),
        _ => a,
    };
    Ok((kind, range))
}
