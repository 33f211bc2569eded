//! The `undivided` command: suites, checks, clocks and records.
//!
//! The command and its records are public. This library is internal: the wheel calls [`main`] with its [`Peers`].

mod benchmark;
pub mod callables;
mod cli;
mod clock;
mod compare;
mod device;
mod exception;
pub mod fields;
mod files;
mod implementation;
mod info;
pub mod inputs;
mod memory;
pub mod operation;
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
pub mod verdict;
mod workload_file;

pub use cli::{main, run};
pub use device::BenchDevice;
pub use exception::Exception;
pub use implementation::{Implementation, NoPeers, Peer, Peers, Runner};
pub use records::holds_records;
pub use report::{Latency, Style, report, summarize};
