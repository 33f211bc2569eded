//! The operations on NVIDIA GPUs. [`plan`] turns a problem into launches and [`kernels`] a variant into PTX, both as
//! pure functions, and [`runtime`] runs them.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

pub mod kernels;
pub mod plan;
pub mod runtime;
