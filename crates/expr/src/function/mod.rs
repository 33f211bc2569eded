//! Users' functions, with torch's types and meaning, and their lowering to [`Expr`](crate::Expr)s.
//!
//! A [`Graph`] holds only a function's structure. Its numbers and tensors are [captures](crate::captures), which each call
//! supplies. For each call [`Facts`] works out the nodes' types and which integers fit 32 bits; [`Lowered`] depends on
//! nothing else, so calls with equal facts share their kernels.

mod elementwise;
mod facts;
mod lower;
mod math;
mod postfix;
mod text;

pub use self::facts::{Extents, Facts, Fault};
pub use self::lower::{FloatLoad, Lowered};

/// Nodes in a graph. A kernel repeats them for each of a thread's scores.
pub const MAX_NODES: usize = 2048;

/// A score function and a mask function, which may share nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    /// Each comes after its operands.
    pub nodes: Vec<Node>,
    /// The nodes that they return.
    pub score_mod: Option<usize>,
    pub mask_mod: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Node {
    Score,
    Sequence,
    Head,
    Query,
    Key,
    /// Over a cache, the query's and the key's index counted from the call's first query, so that an earlier key's is
    /// negative. Users' functions do not have them.
    DraftQuery,
    DraftKey,
    /// A float argument of an [elementwise](Graph::elementwise) function.
    Input(usize),
    /// A captured number.
    Number(usize),
    /// Literals. A change to one needs a new kernel. A float is the bits of an f64.
    Integer(i64),
    Float(u64),
    Boolean(bool),
    /// A captured tensor's element, with an index for each axis.
    Load(usize, Vec<usize>),
    Apply(Function, Vec<usize>),
}

macro_rules! functions {
    ($($operands:literal: $($variant:ident $name:literal),*;)*) => {
        /// Each means what torch's function of its name does.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Function {
            $($($variant,)*)*
        }

        impl Function {
            pub const ALL: &[Self] = &[$($(Self::$variant,)*)*];

            pub fn name(self) -> &'static str {
                match self {
                    $($(Self::$variant => $name,)*)*
                }
            }

            pub fn operands(self) -> usize {
                match self {
                    $($(Self::$variant)|* => $operands,)*
                }
            }
        }
    };
}

functions! {
    1: Neg "neg", Abs "abs", Not "bitwise_not", Detach "detach", Relu "relu", Floor "floor", Round "round", Exp "exp",
        Exp2 "exp2", Expm1 "expm1", Log "log", Log2 "log2", Log1p "log1p", Sqrt "sqrt", Sin "sin", Cos "cos",
        Tanh "tanh", Sigmoid "sigmoid", Erf "erf", ToBool "bool", ToU8 "uint8", ToI8 "int8", ToI16 "int16",
        ToI32 "int32", ToI64 "int64", ToFloat "float";
    2: Add "add", Sub "sub", Mul "mul", Div "div", FloorDiv "floor_divide", Remainder "remainder", Pow "pow",
        Minimum "minimum", Maximum "maximum", ClampMin "clamp_min", ClampMax "clamp_max", Lt "lt", Le "le", Eq "eq",
        And "bitwise_and", Or "bitwise_or", Xor "bitwise_xor", Shl "bitwise_left_shift", Shr "bitwise_right_shift";
    3: Where "where";
}

impl Node {
    pub fn operands(&self) -> &[usize] {
        match self {
            Self::Load(_, operands) | Self::Apply(_, operands) => operands,
            _ => &[],
        }
    }
}
