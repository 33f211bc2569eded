//! The simulator's own tests, and the product's kernels on it.

mod attention;
mod reports;
mod samples;
