//! The simulator's own tests, and the product's kernels on it.

mod attention;
mod faults;
mod gpu;
mod reports;
mod samples;
