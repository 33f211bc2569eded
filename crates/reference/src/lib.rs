//! Attention in f64, and the rule by which every path's results are judged against it.
//!
//! [`Expectation::forward`] and [`Expectation::backward`] work out what a problem should give, once; each
//! [`Expected`] tensor then judges any number of results. Memory is linear in length, beyond a bias's own gradient.
//!
//! A NaN that is hidden from a row but lies among the values of its sequence may reach that row, here as on any path.

mod block;
mod cached;
mod expectation;
mod inputs;
mod matmul;
mod memory;
mod merge;
mod rowwise;
mod rule;
mod sampling;
mod tail;
mod tally;

pub use cached::CachedRows;
pub use expectation::{Expectation, Output, Upstream};
pub use matmul::ExpectedMatmul;
pub use memory::{Memory, Reader, encode, rounded};
pub use merge::{judge_merge, judge_merge_backward};
pub use rowwise::judge_rows;
pub use rule::{Expected, Finding};
pub use sampling::Coverage;
