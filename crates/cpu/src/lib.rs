//! SIMD kernels for the CPU.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.
