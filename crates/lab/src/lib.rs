//! The `undivided` command: suites, checks, clocks and records.
//!
//! The command and its records are public. This library is internal: the wheel calls [`main`] with its [`Peers`].

pub mod callables;
mod cli;
mod clock;
mod compare;
mod contender;
mod exception;
pub mod fields;
mod files;
mod grid;
mod info;
pub mod inputs;
mod limits;
mod memory;
pub mod operation;
mod operations;
mod ours;
mod output;
mod ptx;
mod race;
mod records;
mod report;
mod rig;
mod session;
mod sizing;
mod statistics;
mod table;
pub mod verdict;
mod workload_file;

pub use cli::{main, run};
pub use contender::{Contender, NoPeers, Peer, Peers, Runner};
pub use exception::Exception;
pub use records::holds_records;
pub use report::{Latency, Style, report, summarize};
pub use rig::Rig;
