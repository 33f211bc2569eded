//! The `undivided` command: suites, checks, clocks and records.
//!
//! The command and its records are public. This library is internal: the wheel calls [`main`] with its [`Peers`].

mod cli;
mod clock;
mod contender;
pub mod fields;
mod info;
pub mod inputs;
mod limits;
pub mod operation;
mod operations;
mod ours;
mod output;
mod ptx;
mod race;
mod record;
mod rig;
mod session;
mod sizing;
mod statistics;
mod table;
mod text;
pub mod verdict;

pub use cli::main;
pub use clock::Length;
pub use contender::{Contender, NoPeers, Peer, Peers, Runner};
