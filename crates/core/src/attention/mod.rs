//! Attention as a problem: what a caller gives, how it is checked, and what it means.
//!
//! A [`Call`] is checked into a [`Problem`]; with its outputs that is a [`Forward`] or a [`Backward`], which any
//! path can run.

mod call;
pub mod dropout;
mod geometry;
pub mod mask_blocks;
mod passes;
mod problem;

pub use call::{Call, Causal, Layout, Seed};
pub use geometry::{Sequence, Sequences, Window};
pub(crate) use passes::ensure_like;
pub use passes::{Backward, BackwardViews, Forward, Saved};
pub use problem::{Dropout, MAX_LENGTH, Mask, Problem, Sizes};
