//! The instruction set. Every evaluator implements each [`Op`], and its caller supplies each [`Leaf`].

use crate::captures::{Element, Word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// f32 in kernels, f64 in the reference.
    Float,
    /// 32 bits. Arithmetic on both kinds of integer wraps.
    Int,
    /// 64 bits.
    Long,
    Bool,
}

/// A value that comes from the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Leaf {
    /// A float for each element. Input 0 is the one that the result replaces, such as q·k or a GEMM's accumulator.
    Input(usize),
    /// The query's index in its sequence.
    Query,
    /// The key's index in its sequence.
    Key,
    /// The sequence's diagonal: query `i` is aligned with key `i + diagonal`.
    Diagonal,
    /// The index of the sequence in its batch.
    Sequence,
    /// The query head.
    Head,
    /// A load from a float tensor of shape (sequences, heads).
    PerHead(usize),
    /// A load from a float tensor of shape (batch, heads, queries, keys).
    PerScore(usize),
    /// An integer that is the same for all elements, as an [`Int`](Type::Int) or a [`Long`](Type::Long).
    Word(Word, Type),
}

impl Leaf {
    pub fn result(self) -> Type {
        match self {
            Self::Query | Self::Key | Self::Diagonal | Self::Sequence | Self::Head => Type::Int,
            Self::Input(_) | Self::PerHead(_) | Self::PerScore(_) => Type::Float,
            Self::Word(_, width) => width,
        }
    }
}

/// Float comparisons are false for NaN. Kernels may flush subnormals in the transcendental functions. An instruction on
/// integers takes either width, unless it says otherwise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Add,
    Sub,
    Mul,
    Div,
    /// `a·b + c`.
    MulAdd,
    Neg,
    Abs,
    Exp2,
    Log2,
    Tanh,
    /// `1 / (1 + 2ˣ)`, the sigmoid of `−x·ln 2`. In this form the base's factor folds into the argument's constants.
    Logistic,
    /// Φ, the standard normal distribution function.
    NormalCdf,
    Sqrt,
    Floor,
    /// To the nearest whole number; a tie to the even one.
    Round,
    /// [`Div`](Self::Div) is within 2 ulp on a GPU. This is exact where the quotient can be.
    ExactDiv,
    /// Rounds to f32, which only the reference has to do. Nothing is simplified across it.
    ToF32,
    /// Its operand, with a derivative of 0.
    Detach,
    Lt,
    Le,
    Eq,
    IntAdd,
    IntSub,
    IntMul,
    /// Rounds down. A divisor of 0 gives 0.
    IntDiv,
    IntMin,
    IntMax,
    IntAbs,
    /// With both read as unsigned. The second must not be negative.
    UnsignedMin,
    /// The upper half of the unsigned product of two [`Int`](Type::Int)s.
    MulHi,
    IntAnd,
    IntOr,
    IntXor,
    /// By any [`Int`](Type::Int), read as unsigned.
    Shl,
    Shr,
    IntLt,
    IntEq,
    Widen,
    /// The low half.
    Narrow,
    ToFloat,
    /// From a float, towards zero.
    ToLong,
    /// `|a − b|` of two [`Int`](Type::Int)s, as a float. As one instruction it takes one pass over a CPU tile instead of three.
    Distance,
    /// The element of a captured tensor that lies `b` elements from its address, `a`.
    Load {
        tensor: u8,
        element: Element,
    },
    And,
    Or,
    Not,
    /// `if a { b } else { c }`.
    Select,
}

impl Op {
    /// The types of its operands, and of its result. Where it has a choice, it follows `given`.
    pub fn signature(self, given: &[Type]) -> (Vec<Type>, Type) {
        use Type::{Bool, Float, Int, Long};
        let width = |at: usize| if given.get(at) == Some(&Long) { Long } else { Int };
        let (integer, branch) = (width(0), given.get(1).copied().filter(|&it| it != Bool).unwrap_or(Float));
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div | Self::ExactDiv => (vec![Float; 2], Float),
            Self::MulAdd => (vec![Float; 3], Float),
            Self::Neg | Self::Abs | Self::Exp2 | Self::Log2 | Self::Tanh | Self::Logistic | Self::NormalCdf => {
                (vec![Float], Float)
            }
            Self::Sqrt | Self::Floor | Self::Round | Self::ToF32 | Self::Detach => (vec![Float], Float),
            Self::Lt | Self::Le | Self::Eq => (vec![Float; 2], Bool),
            Self::IntAdd | Self::IntSub | Self::IntMul | Self::IntDiv | Self::IntMin | Self::IntMax => {
                (vec![integer; 2], integer)
            }
            Self::UnsignedMin | Self::IntAnd | Self::IntOr | Self::IntXor => (vec![integer; 2], integer),
            Self::IntAbs => (vec![integer], integer),
            Self::MulHi => (vec![Int; 2], Int),
            Self::Shl | Self::Shr => (vec![integer, Int], integer),
            Self::IntLt | Self::IntEq => (vec![integer; 2], Bool),
            Self::Widen => (vec![Int], Long),
            Self::Narrow => (vec![Long], Int),
            Self::ToFloat => (vec![integer], Float),
            Self::ToLong => (vec![Float], Long),
            Self::Distance => (vec![Int; 2], Float),
            Self::Load { element, .. } => (vec![Long, width(1)], element.result()),
            Self::And | Self::Or => (vec![Bool; 2], Bool),
            Self::Not => (vec![Bool], Bool),
            Self::Select => (vec![Bool, branch, branch], branch),
        }
    }

    /// The meaning of an instruction from integers to an integer or a boolean, for the host's evaluators. An
    /// [`Int`](Type::Int) comes extended with its sign, and only the low half of such a result counts.
    #[inline(always)]
    pub fn on_integers(self, a: i64, b: i64) -> i64 {
        match self {
            Self::IntAdd => a.wrapping_add(b),
            Self::IntSub => a.wrapping_sub(b),
            Self::IntMul => a.wrapping_mul(b),
            Self::IntDiv if b == 0 => 0,
            Self::IntDiv => a.wrapping_div(b) - i64::from(a.wrapping_rem(b) != 0 && a ^ b < 0),
            Self::IntMin => a.min(b),
            Self::IntMax => a.max(b),
            Self::IntAbs => a.wrapping_abs(),
            Self::UnsignedMin => a.cast_unsigned().min(b.cast_unsigned()).cast_signed(),
            Self::MulHi => ((u64::from(a as u32) * u64::from(b as u32)) >> 32).cast_signed(),
            Self::IntAnd => a & b,
            Self::IntOr => a | b,
            Self::IntXor => a ^ b,
            Self::Shl => a.unbounded_shl(b as u32),
            Self::Shr => a.unbounded_shr(b as u32),
            Self::IntLt => (a < b).into(),
            Self::IntEq => (a == b).into(),
            Self::Widen | Self::Narrow => a,
            _ => unreachable!("{self:?} is no instruction on integers"),
        }
    }
}

/// How the f32 evaluators approximate [`Op::NormalCdf`]: `Φ(−|x|) = exp(−x²/2) · t · polynomial(t)` within 10⁻⁷, where
/// `t = 1 / (1 + rate·|x|)`.
pub struct NormalTail {
    pub rate: f32,
    /// Highest power first.
    pub polynomial: [f32; 5],
}

/// Abramowitz and Stegun, 26.2.17.
pub const NORMAL_TAIL: NormalTail = {
    const PEAK: f32 = DENSITY_AT_ZERO as f32;
    let polynomial =
        [1.330_274_5 * PEAK, -1.821_255_9 * PEAK, 1.781_477_9 * PEAK, -0.356_563_78 * PEAK, 0.319_381_53 * PEAK];
    NormalTail { rate: 0.231_641_9, polynomial }
};

/// Of the standard normal distribution: 1 / √(2π).
pub const DENSITY_AT_ZERO: f64 = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::FRAC_1_SQRT_2 / 2.0;
