//! Typed values: constants, registers that are written once, and variables.

use std::fmt::{self, Display};
use std::ops::{BitAnd, BitOr, Not};

use crate::module::{emit, new_name, push};

/// A Rust type that a PTX register can hold.
pub trait Scalar: Copy + PartialOrd {
    const PREFIX: char;
    /// Its name in arithmetic.
    const TYPE: &str;
    /// Its name in moves, loads and logic.
    const BITS: &str;
    fn literal(self) -> String;
}

macro_rules! scalars {
    ($($rust:ty: $prefix:literal $name:literal $bits:literal $literal:expr;)*) => {$(
        impl Scalar for $rust {
            const PREFIX: char = $prefix;
            const TYPE: &str = $name;
            const BITS: &str = $bits;
            fn literal(self) -> String {
                $literal(self)
            }
        }
    )*};
}
scalars! {
    u16: 'h' "u16" "b16" |value: u16| value.to_string();
    i32: 'r' "s32" "b32" |value: i32| value.to_string();
    i64: 'd' "s64" "b64" |value: i64| value.to_string();
    f32: 'f' "f32" "f32" |value: f32| format!("0f{:08X}", value.to_bits());
    bool: 'p' "pred" "pred" |value: bool| u8::from(value).to_string();
}

/// One thread's value of type `T`. Operations on constants are done at once and emit nothing.
#[derive(Clone, Copy, Debug)]
pub struct Value<T>(Source<T>);

#[derive(Clone, Copy, Debug)]
enum Source<T> {
    Constant(T),
    Register(u32),
    Variable(u32),
}

pub type I32 = Value<i32>;
pub type I64 = Value<i64>;
pub type F32 = Value<f32>;
pub type Pred = Value<bool>;

/// Any [`Value`], for operations that take several types.
pub trait Register: Copy + Display {
    const BITS: &str;
    /// An uninitialized variable.
    fn unset() -> Self;
    /// The result of an instruction that has no other effect.
    #[doc(hidden)]
    fn compute(instruction: impl Display, inputs: impl Display) -> Self;
    /// The same value, moved to a register if it is a constant.
    fn in_register(self) -> Self;
}

impl<T: Scalar> Register for Value<T> {
    const BITS: &str = T::BITS;

    fn unset() -> Self {
        Self(Source::Variable(new_name()))
    }

    fn compute(instruction: impl Display, inputs: impl Display) -> Self {
        let name = new_name();
        let result = Self(Source::Register(name));
        push(format!("{instruction} {result}, {inputs};"), Some(name));
        result
    }

    fn in_register(self) -> Self {
        if self.constant().is_some() { Self::compute(format_args!("mov.{}", T::BITS), self) } else { self }
    }
}

impl<T: Scalar> Display for Value<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Source::Constant(value) => formatter.write_str(&value.literal()),
            Source::Register(name) | Source::Variable(name) => write!(formatter, "%{}{name}", T::PREFIX),
        }
    }
}

impl<T: Scalar> From<T> for Value<T> {
    fn from(value: T) -> Self {
        Self(Source::Constant(value))
    }
}

impl<T: Scalar> Value<T> {
    /// A register that [`Self::set`] may change. Copies of it name the same register: see [`Self::now`].
    pub fn variable(initial: impl Into<Self>) -> Self {
        let variable = Self::unset();
        variable.set(initial);
        variable
    }

    pub fn set(self, value: impl Into<Self>) {
        assert!(matches!(self.0, Source::Variable(_)), "expected a variable to set, got the value {self}");
        emit!("mov.{} {self}, {};", T::BITS, value.into());
    }

    /// What this holds at this point, whatever it is set to later.
    pub fn now(self) -> Self {
        match self.0 {
            Source::Variable(_) => Self::compute(format_args!("mov.{}", T::BITS), self),
            _ => self,
        }
    }

    /// The value, if it is known while the kernel is built.
    pub fn constant(self) -> Option<T> {
        match self.0 {
            Source::Constant(value) => Some(value),
            _ => None,
        }
    }

    /// An instruction on two values, which `fold` does instead if both are constants.
    pub(crate) fn binary<R: Scalar>(self, instruction: impl Display, other: Self, fold: fn(T, T) -> R) -> Value<R> {
        match (self.constant(), other.constant()) {
            (Some(left), Some(right)) => fold(left, right).into(),
            _ => Value::compute(instruction, format_args!("{self}, {other}")),
        }
    }

    /// The other operand, if one of the two is the constant `identity`.
    pub(crate) fn beside(self, other: Self, identity: T) -> Option<Self> {
        let is_identity = |value: Self| value.constant() == Some(identity);
        if is_identity(other) { Some(self.now()) } else { is_identity(self).then(|| other.now()) }
    }
}

macro_rules! comparisons {
    ($($method:ident $operator:tt),*) => {
        /// As in Rust, each is false for NaN.
        impl<T: Scalar> Value<T> {$(
            pub fn $method(self, other: impl Into<Self>) -> Pred {
                self.binary(format_args!("setp.{}.{}", stringify!($method), T::TYPE), other.into(), |a, b| a $operator b)
            }
        )*}
    };
}
comparisons!(eq ==, lt <, le <=, gt >, ge >=);

impl Pred {
    pub fn select<T: Scalar>(self, yes: impl Into<Value<T>>, no: impl Into<Value<T>>) -> Value<T> {
        let (yes, no) = (yes.into(), no.into());
        match self.constant() {
            Some(test) => if test { yes } else { no }.now(),
            None => Value::compute(format_args!("selp.{}", T::BITS), format_args!("{yes}, {no}, {self}")),
        }
    }

    /// `and` or `or`, of which `decisive` settles the result alone.
    fn logic(self, instruction: &str, other: Self, decisive: bool) -> Self {
        if [self, other].iter().any(|side| side.constant() == Some(decisive)) {
            return decisive.into();
        }
        self.beside(other, !decisive).unwrap_or_else(|| Self::compute(instruction, format_args!("{self}, {other}")))
    }
}

impl<R: Into<Self>> BitAnd<R> for Pred {
    type Output = Self;
    fn bitand(self, other: R) -> Self {
        self.logic("and.pred", other.into(), false)
    }
}

impl<R: Into<Self>> BitOr<R> for Pred {
    type Output = Self;
    fn bitor(self, other: R) -> Self {
        self.logic("or.pred", other.into(), true)
    }
}

impl Not for Pred {
    type Output = Self;
    fn not(self) -> Self {
        self.constant().map_or_else(|| Self::compute("not.pred", self), |value| (!value).into())
    }
}

/// Registers in braces.
pub(crate) fn list<R: Register>(values: &[R]) -> String {
    let names: Vec<String> = values.iter().map(|value| value.in_register().to_string()).collect();
    format!("{{{}}}", names.join(", "))
}
