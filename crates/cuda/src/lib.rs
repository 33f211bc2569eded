//! Attention on NVIDIA GPUs: [`plan`] turns a problem into launches and [`kernels`] a variant into PTX. Both are
//! pure functions.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

pub mod kernels;
pub mod plan;
pub mod runtime;
