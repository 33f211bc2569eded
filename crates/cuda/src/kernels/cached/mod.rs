//! Attention over a cache, on every GPU. It is bound by memory, so `mma.sync` and `cp.async` serve Hopper too.
//!
//! [`append`] writes the new keys and values, [`attend`] gives each block an equal run of the keys in use, and
//! [`combine`] joins the rows whose keys several blocks shared.

pub mod append;
pub mod attend;
pub mod combine;
pub mod loading;
mod rows;
pub mod schedule;
pub mod slots;
