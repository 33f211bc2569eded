//! A formula as instructions in order, with what evaluators and planners need to know of it.

use std::collections::HashMap;
use std::fmt;
use std::ops::Deref;

use once_cell::race::OnceRef;

use crate::expr::Node;
use crate::intern::{Interned, Interner};
use crate::monomial::Monomial;
use crate::{Expr, Leaf, Op, Type};

/// An interned [`Code`]. It compares and hashes as a pointer, so it can be part of a kernel's cache key.
///
/// Making one takes microseconds: keep it in a [`LazyProgram`], and don't make it in each call.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Program(Interned<Code>);

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Code {
    /// Operands come before their uses, and steps that only the derivative needs come after the value.
    pub steps: Vec<Step>,
    /// Of each step's result.
    pub types: Vec<Type>,
    /// The step whose result is the value.
    pub value: usize,
    /// The step whose result is the derivative, unless that is 1 everywhere. It may be any second output.
    pub derivative: Option<usize>,
    /// The most results of operations that are live at once.
    pub temporaries: usize,
    scalars: Vec<Monomial>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// The bits of an f64.
    Float(u64),
    /// Of either width, or a boolean as 0 or 1.
    Int(i64),
    /// One of [`Code::scalars`].
    Scalar(usize),
    Leaf(Leaf),
    Op {
        op: Op,
        /// Earlier steps. An operation with fewer than three repeats its last.
        operands: [usize; 3],
        /// Where an evaluator may keep the result: below [`Code::temporaries`], and never an operand's place.
        temporary: usize,
    },
}

/// What an evaluator gives for one element.
#[derive(Clone, Copy, Debug)]
pub struct Outputs<T> {
    pub value: T,
    /// 1 if the program has none.
    pub derivative: T,
}

impl Program {
    pub fn new(value: Expr) -> Self {
        Self::with_derivative(value, 1.0.into())
    }

    /// The two share their common subexpressions.
    pub fn with_derivative(value: Expr, derivative: Expr) -> Self {
        static PROGRAMS: Interner<Code> = Interner::new();
        let (mut steps, mut types, mut scalars, mut visited) = (Vec::new(), Vec::new(), Vec::new(), HashMap::new());
        let mut append = |expr: Expr, operands: &[usize]| {
            types.push(expr.result());
            steps.push(match *expr.node() {
                Node::Scalar(scalar) => scalar.as_constant().map_or_else(
                    || {
                        scalars.push(scalar);
                        Step::Scalar(scalars.len() - 1)
                    },
                    |constant| Step::Float(constant.to_bits()),
                ),
                Node::Int(value) => Step::Int(value.into()),
                Node::Long(value) => Step::Int(value),
                Node::Bool(value) => Step::Int(value.into()),
                Node::Leaf(leaf) => Step::Leaf(leaf),
                Node::Op(op, ..) => {
                    Step::Op { op, operands: [0, 1, 2].map(|at| operands[at.min(operands.len() - 1)]), temporary: 0 }
                }
            });
            steps.len() - 1
        };
        let mut output = |expr: Expr| expr.fold_new(&mut visited, &mut append);
        let (value, derivative) = (output(value), (derivative.as_constant() != Some(1.0)).then(|| output(derivative)));
        let mut code = Code { steps, types, value, derivative, temporaries: 0, scalars };
        code.allocate_temporaries();
        Self(PROGRAMS.intern(code))
    }
}

/// A program in a `static`. Like interning, it takes no lock.
#[derive(Default)]
pub struct LazyProgram(OnceRef<'static, Code>);

impl LazyProgram {
    pub const fn new() -> Self {
        Self(OnceRef::new())
    }

    #[inline]
    pub fn get_or_init(&self, make: impl FnOnce() -> Program) -> Program {
        Program(Interned(self.0.get_or_init(|| make().0.0)))
    }
}

impl Deref for Program {
    type Target = Code;

    fn deref(&self) -> &Code {
        self.0.0
    }
}

impl fmt::Debug for Program {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(self.ops()).finish()
    }
}

impl Code {
    /// The run-time floats that the steps read, each a product of `parameters`.
    pub fn scalars(&self, parameters: &[f64]) -> impl ExactSizeIterator<Item = f64> {
        self.scalars.iter().map(|scalar| scalar.evaluate(parameters))
    }

    pub fn ops(&self) -> impl Iterator<Item = Op> {
        self.steps.iter().filter_map(|step| if let Step::Op { op, .. } = step { Some(*op) } else { None })
    }

    /// Each once.
    pub fn leaves(&self) -> impl Iterator<Item = Leaf> {
        self.steps.iter().filter_map(|step| if let Step::Leaf(leaf) = step { Some(*leaf) } else { None })
    }

    /// Whether a step after `now` reads the result of `step`, or that is an output.
    pub fn is_live_after(&self, step: usize, now: usize) -> bool {
        let reads = |later: &Step| matches!(later, Step::Op { operands, .. } if operands.contains(&step));
        step == self.value || Some(step) == self.derivative || self.steps[now + 1..].iter().any(reads)
    }

    /// Linear-scan register allocation.
    fn allocate_temporaries(&mut self) {
        let mut last_reads = vec![0; self.steps.len()];
        for (now, step) in self.steps.iter().enumerate() {
            if let Step::Op { operands, .. } = step {
                operands.iter().for_each(|&operand| last_reads[operand] = now);
            }
        }
        [self.value].iter().chain(&self.derivative).for_each(|&output| last_reads[output] = usize::MAX);
        let mut owners: Vec<usize> = Vec::new();
        for now in 0..self.steps.len() {
            let free = owners.iter().position(|&owner| last_reads[owner] < now);
            if let Step::Op { temporary, .. } = &mut self.steps[now] {
                *temporary = free.unwrap_or(owners.len());
                match free {
                    Some(free) => owners[free] = now,
                    None => owners.push(now),
                }
            }
        }
        self.temporaries = owners.len();
    }
}
