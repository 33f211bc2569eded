//! The matrix product as a problem: `activation(a · b + bias)`, over a batch.
//!
//! A call of `matmul` or `linear` is checked into a [`Problem`]; with its output that is a [`Product`], which any path
//! can run.

mod activation;
mod problem;
mod product;

pub use activation::Activation;
pub use problem::{MAX_SIZE, Problem, Sizes};
pub use product::Product;
