//! The `undivided` command: suites, checks, clocks and records.
//!
//! The command and its records are public. This library is internal: the wheel calls [`main`] with its [`Peers`].

mod cli;
mod clock;
mod closeness;
mod compare;
mod contender;
pub mod fields;
mod files;
mod grid;
pub mod guests;
mod info;
pub mod inputs;
mod limits;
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

pub use cli::main;
pub use closeness::{Numbers, Tolerance};
pub use contender::{Contender, NoPeers, Peer, Peers, Runner};
pub use report::{Latency, report, summarize};
pub use rig::Rig;
