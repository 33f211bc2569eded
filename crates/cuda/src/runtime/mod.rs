//! Runs plans through the NVIDIA driver, which is loaded on first use.
//!
//! Work goes to the caller's [`Stream`] in that stream's context, and the current context is left as it was. Nothing on
//! the way to a launch synchronizes that stream, so all of it may be captured in a graph.

mod attention;
mod cached;
mod compile;
mod context;
mod driver;
mod faults;
mod flags;
mod gpu;
mod launch;
mod matmul;
mod memory;
mod norm;
mod rowwise;
mod stream;
mod symbols;
mod warm_up;

pub use attention::{backward, forward, prepare_mask};
pub use cached::{cached, merge, merge_backward, write_cache};
pub use compile::KernelKey;
pub use driver::version as driver_version;
pub use gpu::{Gpu, is_mma_forced};
pub use matmul::{cross_entropy, experts, gated, matmul, quantized};
pub use memory::{Buffer, KeptScratch, Scratch, StreamScratch};
pub use norm::norm;
pub use rowwise::rowwise;
pub use stream::{Event, Graph, OwnedStream, Stream};
pub use warm_up::{is_warming_up, warm_up};
