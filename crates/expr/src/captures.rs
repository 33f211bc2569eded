//! What a user's function captures, and reads at each call: numbers and tensors.

use crate::Type;

pub const MAX_RANK: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    Integer(i64),
    Float(f64),
}

impl Number {
    pub fn to_float(self) -> f64 {
        match self {
            Self::Integer(value) => value as f64,
            Self::Float(value) => value,
        }
    }
}

/// The type of a captured tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    F16,
    Bf16,
    F32,
    Bool,
    U8,
    I32,
    I64,
}

impl Element {
    /// Of a load.
    pub fn result(self) -> Type {
        match self {
            Self::F16 | Self::Bf16 | Self::F32 => Type::Float,
            Self::Bool => Type::Bool,
            Self::U8 | Self::I32 => Type::Int,
            Self::I64 => Type::Long,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub address: u64,
    pub element: Element,
    pub shape: &'a [usize],
    /// In elements.
    pub strides: &'a [isize],
}

pub trait Captures {
    fn number(&self, index: usize) -> Option<Number>;

    fn tensor(&self, index: usize) -> Option<Tensor<'_>>;
}

/// An integer that the host works out from the captures. Changing it needs no new kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Word {
    Number(u8),
    /// For a positive number `d` and `0 ≤ x < 2³⁰`, `x / d` is `mul_hi(2x, multiplier) >> shift`.
    Multiplier(u8),
    Shift(u8),
    Address(u8),
    /// Of a tensor and an axis, like those below.
    LastIndex(u8, u8),
    Stride(u8, u8),
    /// The stride that a contiguous copy has, such as the tensor's gradient.
    DenseStride(u8, u8),
}

impl Word {
    /// `captures` are those that its program was made for.
    pub fn evaluate(self, captures: &(impl Captures + ?Sized)) -> i64 {
        let integer = |index: u8| match captures.number(index.into()) {
            Some(Number::Integer(value)) => value,
            other => panic!("expected capture {index} to be an integer, got {other:?}"),
        };
        let tensor = |index: u8| captures.tensor(index.into()).expect("the tensor is captured");
        let shift = |index: u8| integer(index).cast_unsigned().next_power_of_two().ilog2();
        match self {
            Self::Number(index) => integer(index),
            Self::Multiplier(index) => (1u64 << (31 + shift(index))).div_ceil(integer(index) as u64).cast_signed(),
            Self::Shift(index) => shift(index).into(),
            Self::Address(index) => tensor(index).address.cast_signed(),
            Self::LastIndex(index, axis) => tensor(index).shape[usize::from(axis)] as i64 - 1,
            Self::Stride(index, axis) => tensor(index).strides[usize::from(axis)] as i64,
            Self::DenseStride(index, axis) => {
                tensor(index).shape[usize::from(axis) + 1..].iter().product::<usize>() as i64
            }
        }
    }
}
