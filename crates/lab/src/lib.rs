//! The `undivided` command: suites, checks, clocks and records.
//!
//! The command and its records are public. This library is internal: the wheel calls [`main`] with its [`Peers`].

mod cli;
mod clock;
mod contender;
mod info;
mod inputs;
mod ours;
mod ptx;
mod race;
mod record;
mod rig;
mod suites;
mod table;
mod workload;

pub use cli::main;
pub use contender::{Contender, NoPeers, Peer, Peers};
