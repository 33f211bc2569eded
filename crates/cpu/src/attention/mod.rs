//! Attention, a panel of queries against a block of keys at a time.
//!
//! Scores lie transposed: a row for each key and a lane for each query. A query's maximum and sum then never cross
//! lanes, and keys and values need no transposing.

mod backward;
mod bias_gradient;
mod cached;
mod captured_gradient;
mod dropout;
mod few_queries;
mod forward;
mod function_mask;
mod mask;
mod merge;
mod program;
pub mod ranges;
mod schedule;
mod score_gradient;
mod scores;
mod semaphores;
mod softmax;
mod task;

pub use backward::backward;
pub use cached::{cached, write_cache};
pub use few_queries::as_decode;
pub use forward::forward;
pub use mask::prepare_mask;
pub use merge::{merge, merge_backward};
