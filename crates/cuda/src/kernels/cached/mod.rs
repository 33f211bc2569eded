//! Attention over a cache.
//!
//! [`append`] writes the new keys and values, [`decode`] gives each block an equal run of the keys in use, and
//! [`combine`] joins the rows whose keys several blocks shared. Decoding is bound by memory, so `mma.sync` serves Hopper
//! too. With many rows, [`prefill`] and [`seams`] take the place of the last two there.

pub mod append;
pub mod combine;
pub mod decode;
pub mod loading;
pub mod prefill;
mod rows;
pub mod schedule;
pub mod seams;
pub mod slots;
