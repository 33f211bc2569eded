//! Every operation in f64, and the accuracy rules by which each path's results are judged against it.
//!
//! [`Expectation::forward`] and [`Expectation::backward`] work out what a problem should give, once; each
//! [`Expected`] tensor then judges any number of results. Memory is linear in length, beyond a bias's own gradient.
//!
//! A NaN that is hidden from a row but lies among the values of its sequence may reach that row, here as on any path.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

mod block;
mod cached;
mod captured;
mod cross_entropy;
mod eight_bit;
mod expectation;
mod experts;
mod finding;
mod grouped;
mod inputs;
mod matmul;
mod memory;
mod merge;
mod norm;
mod rows;
mod rowwise;
mod rule;
mod sampling;
mod tail;

pub use cached::{CachedRows, Kv};
pub use cross_entropy::ExpectedCrossEntropy;
pub use expectation::{Expectation, Output, Upstream};
pub use experts::ExpectedExperts;
pub use finding::Finding;
pub use grouped::ExpectedGrouped;
pub use matmul::ExpectedMatmul;
pub use memory::{Memory, Reader, encode, rounded};
pub use merge::{judge_merge, judge_merge_backward};
pub use norm::judge_norm;
pub use rowwise::judge_rows;
pub use rule::Expected;
pub use sampling::Coverage;
