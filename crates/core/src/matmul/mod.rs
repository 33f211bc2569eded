//! The GEMM as a problem: an [`Epilogue`] of `a · b`, over a batch.
//!
//! A call of `matmul` or `linear` is checked into a [`Problem`]; with its output that is a [`Gemm`], which any path
//! can run.

mod activation;
mod epilogue;
mod gated;
mod gemm;
mod grouped;
mod problem;

pub use activation::Activation;
pub use epilogue::{Captured, Epilogue};
pub use gated::{GatedGemm, GatedProblem};
pub use gemm::Gemm;
pub use grouped::{Gather, GroupedAxis, GroupedProblem, Groups};
pub use problem::{MAX_SIZE, Problem, Sizes};
