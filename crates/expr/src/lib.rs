//! Scalar programs: a formula that is written once and applied to every element of a tile, on any device.
//!
//! An [`Expr`] is built with ordinary operators and can be differentiated. A [`Program`] is its instructions in order.
//! Three evaluators run one: [`exact`] in f64, [`ptx`] in a GPU kernel, and `undivided-cpu` on SIMD vectors. The caller
//! of an evaluator supplies the program's [`Leaf`] values, so a kernel keeps control of its own loads.
//!
//! A user's [`function`] has torch's types and meaning, and is lowered to an `Expr`.
//!
//! ```
//! use undivided_expr::{Expr, Program, exact};
//!
//! let cap = Expr::parameter(0);
//! let capped = (Expr::input(0) / cap).tanh() * cap;
//! let program = Program::with_derivative(capped, capped.derivative(1.0));
//!
//! let outputs = exact::Evaluator::new(program, &[30.0]).evaluate(|_| 15.0);
//! assert!((outputs.value - 30.0 * 0.5f64.tanh()).abs() < 1e-12);
//! assert!((outputs.derivative - (1.0 - 0.5f64.tanh().powi(2))).abs() < 1e-12);
//! ```
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

pub mod captures;
mod derivative;
pub mod exact;
mod expr;
pub mod function;
pub mod intern;
mod monomial;
mod op;
mod program;
pub mod ptx;

pub use expr::Expr;
pub use monomial::MAX_PARAMETERS;
pub use op::{Leaf, NORMAL_TAIL, Op, Type};
pub use program::{Code, LazyProgram, Outputs, Program, Step};
