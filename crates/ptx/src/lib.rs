//! A typed builder of PTX kernels, and launches as plain data.
//!
//! This crate is internal. Its interface may change in any release; use the crate `undivided`.

pub mod launch;
