//! Thread block clusters and distributed shared memory.
//!
//! Adjacent blocks form a cluster, so a grid must be a multiple of its size. A block's shared memory may be accessed
//! only after a [`sync`] has shown that it runs, and the block may not exit while another still accesses it.

use std::fmt::{self, Display};

use crate::module::{declare_directive, emit};
use crate::value::list;
use crate::{I32, Register, SharedPointer};

/// The portable cluster size.
pub const MAX_BLOCKS: usize = 8;

/// Makes the kernel that is being built run in clusters of `blocks`, and returns this block's rank.
pub fn declare(blocks: usize) -> I32 {
    assert!((1..=MAX_BLOCKS).contains(&blocks), "expected 1 to {MAX_BLOCKS} blocks in a cluster, got {blocks}");
    if blocks == 1 {
        return 0.into();
    }
    declare_directive(format!(".explicitcluster .reqnctapercluster {blocks}"));
    I32::compute("mov.u32", "%cluster_ctarank")
}

/// Each warp of the cluster arrives once. Those that then [`wait`] see what it wrote before.
pub fn arrive() {
    emit!("barrier.cluster.arrive.aligned;");
}

/// Like [`arrive`], but cheaper: it orders only [`Pipeline::initialize`](super::Pipeline::initialize).
pub fn arrive_relaxed() {
    emit!("barrier.cluster.arrive.relaxed.aligned;");
}

/// Waits until all have arrived. Each arrival needs one.
pub fn wait() {
    emit!("barrier.cluster.wait.aligned;");
}

pub fn sync() {
    arrive();
    wait();
}

/// An address in the shared memory of any block of the cluster.
#[derive(Clone, Copy)]
pub struct ClusterPointer(I32);

impl SharedPointer {
    /// The same address in the block of that `rank` (`mapa`).
    pub fn in_block(self, rank: impl Into<I32>) -> ClusterPointer {
        ClusterPointer(I32::compute("mapa.shared::cluster.u32", format_args!("{}, {}", self.0, rank.into())))
    }
}

impl Display for ClusterPointer {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "[{}]", self.0)
    }
}

impl ClusterPointer {
    /// One, two or four values, aligned to their joint size.
    pub fn load<R: Register, const COUNT: usize>(self) -> [R; COUNT] {
        let values = [(); COUNT].map(|()| R::unset());
        emit!("ld.shared::cluster{}.{} {}, {self};", vector(COUNT), R::BITS, list(&values));
        values
    }

    /// `st.async` of one, two or four words. It completes their bytes on `done`, an mbarrier in the same block.
    pub fn send(self, words: &[I32], done: Self) {
        let (size, words) = (vector(words.len()), words.iter().map(|word| word.in_register()).collect::<Vec<_>>());
        emit!("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{size}.b32 {self}, {}, {done};", list(&words));
    }

    /// One, two or four values, aligned to their joint size.
    pub fn store<R: Register>(self, values: &[R]) {
        emit!("st.shared::cluster{}.{} {self}, {};", vector(values.len()), R::BITS, list(values));
    }
}

fn vector(count: usize) -> String {
    if count == 1 { String::new() } else { format!(".v{count}") }
}
