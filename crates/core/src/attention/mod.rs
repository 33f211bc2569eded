//! Attention as a problem: what a caller gives, how it is checked, and what it means.
//!
//! A [`Call`] is checked into a [`Problem`]; with its outputs that is a [`Forward`] or a [`Backward`], which any
//! path can run.

pub mod block_mask;
mod cache_scales;
mod cache_write;
mod cached;
mod call;
pub mod dropout;
pub mod functions;
mod geometry;
pub mod mask_blocks;
mod merge;
mod passes;
mod problem;
pub mod score_mod;
mod slots;
mod tree_mask;

pub use block_mask::{BlockLists, BlockMask};
pub use cache_scales::CacheScales;
pub use cache_write::CacheWrite;
pub use cached::{Cache, Cached, CachedProblem, QueryPositions, Rotary};
pub use call::{Call, Causal, KeyRange, Layout, Offsets, Seed};
pub use functions::Functions;
pub use geometry::{Sequence, Sequences, Window};
pub use merge::{Merge, MergeBackward, MergeProblem, Part};
pub use passes::{Backward, BackwardViews, CapturedGradients, Forward, Saved};
pub use problem::{Dropout, MAX_LENGTH, Mask, Problem, Sizes};
pub use slots::{Located, Place};
