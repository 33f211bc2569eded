//! The simulator's own tests, and our kernels on it.

mod attention;
mod bias_blocks;
mod cached;
mod clusters;
mod experts;
mod faults;
mod gpu;
mod matmul;
mod norm;
mod reports;
mod rowwise;
mod samples;
mod tables;
mod two_level;
