//! What an expert does between its two GEMMs.

use std::cell::RefCell;
use std::collections::HashMap;
use std::str::FromStr;

use undivided_expr::function::Graph;
use undivided_expr::{Expr, Program};

use crate::matmul::Activation;
use crate::{Error, ErrorKind, Result};

/// A function of a gate's pre-activation, input 0, and of the up projection's, input 1.
///
/// It parses from an [`Activation`]'s name, or from the text of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Gate {
    pub value: Program,
    /// With respect to each input.
    pub derivatives: [Program; 2],
    /// If it is `activation(gate) · up`, which a GEMM's epilogue can apply.
    pub activation: Option<Activation>,
}

impl From<Activation> for Gate {
    fn from(activation: Activation) -> Self {
        thread_local! {
            static GATES: RefCell<[Option<Gate>; Activation::ALL.len()]> = RefCell::default();
        }
        let new = || {
            let (factor, up) = (activation.formula(), Expr::input(1));
            let derivatives = [activation.derivative(Expr::input(0)) * up, factor].map(Program::new);
            Self { value: Program::new(factor * up), derivatives, activation: Some(activation) }
        };
        GATES.with_borrow_mut(|gates| *gates[activation as usize].get_or_insert_with(new))
    }
}

impl Gate {
    pub fn new(graph: &Graph) -> Result<Self> {
        let formula = graph.elementwise(2).map_err(Error::of_function)?;
        let derivatives = [0, 1].map(|input| Program::new(formula.derivative_through(Expr::input(input), 1.0.into())));
        Ok(Self { value: Program::new(formula), derivatives, activation: None })
    }
}

impl FromStr for Gate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        thread_local! {
            static KNOWN: RefCell<HashMap<String, Gate>> = RefCell::default();
        }
        if !text.contains(';') {
            return text.parse::<Activation>().map(Self::from);
        }
        KNOWN.with_borrow_mut(|known| {
            if let Some(&gate) = known.get(text) {
                return Ok(gate);
            }
            let gate = Self::new(&text.parse().map_err(|message: String| Error::new(ErrorKind::Value, message))?)?;
            Ok(*known.entry(text.into()).or_insert(gate))
        })
    }
}

/// How the rows of an expert's first weight make the gate's two inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Arrangement {
    /// The gate's, and then the up projection's.
    Halves,
    /// In turn, the gate's first.
    Interleaved,
    /// There is only input 0.
    Ungated,
}

impl Arrangement {
    pub fn inputs(self) -> usize {
        if self == Self::Ungated { 1 } else { 2 }
    }
}

impl FromStr for Arrangement {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let names = [("halves", Self::Halves), ("interleaved", Self::Interleaved), ("ungated", Self::Ungated)];
        names.into_iter().find(|(name, _)| *name == text).map(|(_, known)| known).ok_or_else(|| {
            Error::new(ErrorKind::Value, format!("expected one of halves, interleaved, ungated, got {text:?}"))
        })
    }
}
