//! The GEMM's epilogue: the tensors that it captures, and its formula as programs that every path evaluates.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt;
use std::ops::{Index, IndexMut};

use undivided_expr::{Expr, Program};

use super::Activation;

/// A tensor that the epilogue reads. Each broadcasts to the result.
///
/// With `s = a · b + bias` and `f` the activation, the result is `residual + scale · v`:
///
/// | Captured | `v` | The second result |
/// |---|---|---|
/// | Neither `Gate` nor `Up` | `f(s)` | `s`, if it is wanted |
/// | `Gate` | `s · f(gate)` | `s`, if it is wanted |
/// | `Up` | `s · f′(up)` | None |
/// | Both | `s · f(gate)` | `s · up · f′(gate)` |
///
/// The last two are the gradients of the first two, where `s` is that of their results.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Captured {
    Bias,
    Scale,
    Residual,
    /// The gate's pre-activations.
    Gate,
    /// The second result of a forward pass.
    Up,
}

impl Captured {
    pub const ALL: [Self; 5] = [Self::Bias, Self::Scale, Self::Residual, Self::Gate, Self::Up];

    pub const fn name(self) -> &'static str {
        ["bias", "scale", "residual", "gate", "up"][self as usize]
    }

    /// Its index among a program's inputs. The accumulator is input 0.
    pub const fn input(self) -> usize {
        1 + self as usize
    }
}

/// A formula, with a `T` for each tensor that it captures: its view, or how a kernel loads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Epilogue<T> {
    pub activation: Option<Activation>,
    captured: [Option<T>; Captured::ALL.len()],
}

impl<T> Default for Epilogue<T> {
    fn default() -> Self {
        Self { activation: None, captured: Default::default() }
    }
}

impl<T> Index<Captured> for Epilogue<T> {
    type Output = Option<T>;

    fn index(&self, which: Captured) -> &Option<T> {
        &self.captured[which as usize]
    }
}

impl<T> IndexMut<Captured> for Epilogue<T> {
    fn index_mut(&mut self, which: Captured) -> &mut Option<T> {
        &mut self.captured[which as usize]
    }
}

impl<T> Epilogue<T> {
    pub fn new(activation: Option<Activation>) -> Self {
        Self { activation, ..Self::default() }
    }

    pub fn with(mut self, which: Captured, tensor: Option<T>) -> Self {
        self[which] = tensor;
        self
    }

    pub fn iter(&self) -> impl Iterator<Item = (Captured, &T)> {
        Captured::ALL.into_iter().filter_map(|which| Some((which, self[which].as_ref()?)))
    }

    pub fn map<U>(&self, mut change: impl FnMut(Captured, &T) -> U) -> Epilogue<U> {
        let captured = Captured::ALL.map(|which| self[which].as_ref().map(|it| change(which, it)));
        Epilogue { activation: self.activation, captured }
    }

    pub fn try_map<U, E>(&self, mut change: impl FnMut(Captured, &T) -> Result<U, E>) -> Result<Epilogue<U>, E> {
        let mut changed = Epilogue::new(self.activation);
        for (which, it) in self.iter() {
            changed[which] = Some(change(which, it)?);
        }
        Ok(changed)
    }

    /// Whether the result is the accumulator itself.
    pub fn is_identity(&self) -> bool {
        self.activation.is_none() && self.iter().next().is_none()
    }

    /// Those of the result and of the second result. Their only leaves are [inputs](Captured::input).
    pub fn programs(&self) -> [Program; 2] {
        thread_local! {
            static PROGRAMS: RefCell<HashMap<Epilogue<()>, [Program; 2]>> = RefCell::default();
        }
        let formula = self.map(|_, _| ());
        PROGRAMS.with_borrow_mut(|known| *known.entry(formula).or_insert_with(|| formula.formulas().map(Program::new)))
    }

    fn formulas(&self) -> [Expr; 2] {
        let [bias, scale, residual, gate, up] =
            Captured::ALL.map(|which| self[which].as_ref().map(|_| Expr::input(which.input())));
        let sum = bias.map_or(Expr::input(0), |bias| Expr::input(0) + bias);
        let activated = |x: Expr| self.activation.map_or(x, |activation| activation.formula().at(x));
        let sloped = |grad: Expr, x: Expr| self.activation.map_or(grad, |activation| grad * activation.derivative(x));
        let (value, second) = match (gate, up) {
            (None, None) => (activated(sum), sum),
            (Some(gate), None) => (sum * activated(gate), sum),
            (None, Some(up)) => (sloped(sum, up), sum),
            (Some(gate), Some(up)) => (sum * activated(gate), sloped(sum * up, gate)),
        };
        let scaled = scale.map_or(value, |scale| value * scale);
        [residual.map_or(scaled, |residual| residual + scaled), second]
    }
}

/// A part of a kernel's name, such as `_bias_gelu`.
impl<T> fmt::Display for Epilogue<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let mut names = self.iter().map(|(which, _)| which.name()).chain(self.activation.map(Activation::name));
        names.try_for_each(|name| write!(formatter, "_{name}"))
    }
}
