//! Attention over a KV cache, for few queries.
//!
//! [`append`] writes the new keys and values. Then [`decode`] gives each block an equal share of the keys in use
//! ([`split_kv`]), and [`combine`] merges the partial results. Decoding is bound by memory, so `mma.sync` serves Hopper
//! too; with more rows, the [forward kernel](super::hopper::forward) takes the place of `decode` there.

pub mod append;
pub mod combine;
pub mod cp_async;
pub mod decode;
pub mod fp8;
pub mod pack_gqa;
pub mod scales;
pub mod split_kv;
pub mod write;

use undivided_ptx::parameters;

use self::combine::PartialArguments;
use self::split_kv::SplitKvArguments;
use super::helpers::TensorArguments;
use super::parts::geometry::GeometryArguments;
use super::parts::kv_cache::KvCacheArguments;
use super::parts::scoring::ScoringArguments;

parameters! {
    /// Of a kernel with the split-KV scheduler.
    pub struct Arguments => Parameters {
        /// q and the output have rows of whole, aligned 16 bytes.
        q: TensorArguments,
        k: TensorArguments,
        v: TensorArguments,
        out: TensorArguments,
        /// (batch, token, head), or null.
        lse: TensorArguments,
        partial: PartialArguments,
        geometry: GeometryArguments,
        scoring: ScoringArguments,
        cache: KvCacheArguments,
        schedule: SplitKvArguments,
        /// The steps that a decoding block prefetches while the previous launch ends.
        early_steps: i32,
    }
}
