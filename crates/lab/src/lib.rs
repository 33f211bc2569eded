//! The `undivided` command: it verifies and benchmarks kernels, and writes and reads records.
//!
//! The command and its records are public. This library is internal: the wheel calls [`main`] with its [`Peers`].

mod benchmark;
pub mod callables;
mod cli;
mod clock;
mod compare;
mod device;
mod error;
mod fields;
mod files;
mod implementation;
mod info;
mod inputs;
mod memory;
mod operation;
mod operations;
mod ours;
mod output;
mod peak;
mod ptx;
mod records;
mod report;
mod run_table;
mod session;
mod sizing;
mod statistics;
mod table;
mod verdict;
mod workload_file;

pub use cli::{main, run};
pub use device::BenchDevice;
pub use error::Exception;
pub use implementation::{Implementation, NoPeers, Peer, Peers, Runner};
pub use records::holds_records;
pub use report::{Style, Summary, report, summarize};
