//! The instruction set. Every evaluator implements each [`Op`], and its caller supplies each [`Leaf`].

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// f32 in kernels, f64 in the reference.
    Float,
    /// 32 bits. A program must not overflow them.
    Int,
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
    /// A load from a captured float tensor of shape (sequences, heads).
    PerHead(usize),
    /// A load from a captured float tensor of shape (batch, heads, queries, keys).
    PerScore(usize),
}

impl Leaf {
    pub fn result(self) -> Type {
        if matches!(self, Self::Query | Self::Key | Self::Diagonal) { Type::Int } else { Type::Float }
    }
}

/// Float comparisons are false for NaN. Kernels may flush subnormals in the transcendental functions.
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
    Lt,
    Le,
    Eq,
    IntAdd,
    IntSub,
    IntMul,
    IntLt,
    IntEq,
    ToFloat,
    /// `|a − b|` of two integers, as a float. As one instruction it takes one pass over a CPU tile instead of three.
    Distance,
    And,
    Or,
    Not,
    /// `if a { b } else { c }`.
    Select,
}

impl Op {
    /// The types of its operands, and of its result.
    pub fn signature(self) -> (&'static [Type], Type) {
        use Type::{Bool, Float, Int};
        match self {
            Self::Add | Self::Sub | Self::Mul | Self::Div => (&[Float, Float], Float),
            Self::MulAdd => (&[Float, Float, Float], Float),
            Self::Neg | Self::Abs | Self::Exp2 | Self::Log2 | Self::Tanh | Self::Logistic | Self::NormalCdf => {
                (&[Float], Float)
            }
            Self::Lt | Self::Le | Self::Eq => (&[Float, Float], Bool),
            Self::IntAdd | Self::IntSub | Self::IntMul => (&[Int, Int], Int),
            Self::IntLt | Self::IntEq => (&[Int, Int], Bool),
            Self::ToFloat => (&[Int], Float),
            Self::Distance => (&[Int, Int], Float),
            Self::And | Self::Or => (&[Bool, Bool], Bool),
            Self::Not => (&[Bool], Bool),
            Self::Select => (&[Bool, Float, Float], Float),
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
