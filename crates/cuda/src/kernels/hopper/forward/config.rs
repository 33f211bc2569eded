//! What picks a variant of the forward kernel, and the shared memory and registers that follow from it.

use undivided_ptx::hopper::WARPGROUP_ROWS;
use undivided_ptx::{Float, TileShape};

use super::row_sum::RowSum;
use crate::kernels::helpers::eight_bit::TILE_ROWS;
use crate::kernels::hopper::roles::BOOKKEEPING_BYTES;
use crate::kernels::parts::Features;
use crate::kernels::parts::block_info::Tiling;
use crate::kernels::parts::geometry::Side;
use crate::kernels::parts::softmax::Softmax;

/// Each operand's type in shared memory. P is rounded to V's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Elements {
    pub q: Float,
    pub k: Float,
    pub v: Float,
    pub out: Float,
}

impl Elements {
    pub fn all(element: Float) -> Self {
        Self { q: element, k: element, v: element, out: element }
    }

    /// For [quantized inputs](crate::kernels::helpers::eight_bit). The bytes of Q and K are integers.
    pub fn eight_bit(out: Float) -> Self {
        Self { out, ..Self::all(Float::E4m3) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum KvLayout {
    /// Dense, padded or packed, as [`Features::batching`] says.
    Tensors,
    Cache {
        /// `None` for a contiguous cache.
        page_size: Option<usize>,
        /// The keys in a TMA box, which lies in one page. `None` if the cache allows no TMA.
        box_keys: Option<usize>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scheduler {
    /// Blocks draw tiles from a counter, and stream-K evens out the last wave.
    WholeTiles,
    /// Each block takes an equal share of all the keys in use. It needs a cache.
    SplitKv(SplitKv),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SplitKv {
    /// The head dims before rounding.
    pub dim: usize,
    pub value_dim: usize,
    /// Query heads for each KV head.
    pub group: usize,
    /// The cache's type. The producer [widens](super::widen) FP8 to that of the tiles.
    pub stored: Float,
    /// V is the first columns of K.
    pub mla: bool,
    /// The warpgroups that take the same rows, each with a slice of V's columns.
    pub slices: usize,
    pub batch_invariant: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Config {
    pub elements: Elements,
    /// The head dims, rounded up to multiples of 16. The columns beyond load as zero.
    pub dim: usize,
    pub value_dim: usize,
    pub scheduler: Scheduler,
    pub kv: KvLayout,
    /// Consumer warpgroups.
    pub warpgroups: usize,
    /// What `setmaxnreg` leaves each producer thread. The consumers get the rest.
    pub producer_registers: usize,
    /// In a block of K and V.
    pub keys: usize,
    /// Of K, and as many of V.
    pub key_stages: usize,
    pub query_stages: usize,
    pub queries_in_registers: bool,
    /// Without it, O is divided by the sum of P before rounding.
    pub row_sum: Option<RowSum>,
    /// See [`lazy_max`](super::lazy_max). It needs a `row_sum`.
    pub speculates: bool,
    /// Whether it can write the LSE and the statistics. They take the sum of P before rounding.
    pub writes_lse: bool,
    pub features: Features,
}

impl Config {
    pub(super) fn split_kv(&self) -> Option<SplitKv> {
        match self.scheduler {
            Scheduler::SplitKv(split) => Some(split),
            Scheduler::WholeTiles => None,
        }
    }

    pub fn is_8_bit(&self) -> bool {
        self.elements.v == Float::E4m3
    }

    pub fn is_mla(&self) -> bool {
        self.split_kv().is_some_and(|split| split.mla)
    }

    fn slices(&self) -> usize {
        self.split_kv().map_or(1, |split| split.slices)
    }

    pub fn tiling(&self) -> Tiling {
        Tiling { side: Side::Queries, rows: self.warpgroups / self.slices() * WARPGROUP_ROWS, columns: self.keys }
    }

    /// The columns of O that a warpgroup computes.
    pub fn out_columns(&self) -> usize {
        self.value_dim / self.slices()
    }

    /// Those, and the columns of the row sum.
    pub fn accumulator_columns(&self) -> usize {
        self.out_columns() + if self.row_sum.is_some() { RowSum::COLUMNS } else { 0 }
    }

    /// What a consumer thread passes on with a stream-K tile.
    pub fn stream_k_registers(&self) -> usize {
        Softmax::STATE_WORDS + self.accumulator_columns() / 2
    }

    /// Of one warpgroup.
    pub(super) fn q_shape(&self) -> TileShape {
        TileShape { element: self.elements.q, rows: WARPGROUP_ROWS, columns: self.dim }
    }

    pub(super) fn k_shape(&self) -> TileShape {
        let rows = if self.is_8_bit() { TILE_ROWS } else { self.keys };
        TileShape { element: self.elements.k, rows, columns: self.dim }
    }

    pub(super) fn v_shape(&self) -> TileShape {
        let [rows, columns] = if self.is_8_bit() { [TILE_ROWS, self.keys] } else { [self.keys, self.value_dim] };
        TileShape { element: self.elements.v, rows, columns }
    }

    /// Of one warpgroup.
    pub(super) fn out_shape(&self) -> TileShape {
        TileShape { element: self.elements.out, rows: WARPGROUP_ROWS, columns: self.value_dim }
    }

    /// With two stages of Q, O goes to the TMA through Q's buffer.
    pub(super) fn stores_from_q(&self) -> bool {
        self.scheduler == Scheduler::WholeTiles && self.query_stages > 1
    }

    /// With one, it goes through a buffer of V, so that the next Q need not wait for the store.
    pub(super) fn stores_from_v(&self) -> bool {
        self.scheduler == Scheduler::WholeTiles && self.query_stages == 1
    }

    pub fn has_room_for_output(&self) -> bool {
        !self.stores_from_v()
            || (self.warpgroups <= self.key_stages && self.out_shape().bytes() <= self.v_shape().bytes())
    }

    pub(super) fn value_stages(&self) -> usize {
        if self.is_mla() { 0 } else { self.key_stages }
    }

    pub(super) fn q_stage_bytes(&self) -> usize {
        let out = if self.stores_from_q() { self.out_shape().bytes() } else { 0 };
        self.warpgroups / self.slices() * self.q_shape().bytes().max(out)
    }

    pub(super) fn v_stage_bytes(&self) -> usize {
        self.v_shape().bytes() + if self.row_sum == Some(RowSum::Ones) { RowSum::ones_bytes(self.keys) } else { 0 }
    }

    pub fn shared_bytes(&self) -> usize {
        let kv = self.key_stages * self.k_shape().bytes() + self.value_stages() * self.v_stage_bytes();
        let stream_k = self.warpgroups * super::stream_k::StreamK::SHARED_BYTES;
        self.query_stages * self.q_stage_bytes() + kv + BOOKKEEPING_BYTES + stream_k
    }
}
