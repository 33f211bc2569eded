//! The simulator's own tests, and the product's kernels on it.

mod attention;
mod gpu;
mod reports;
mod samples;
