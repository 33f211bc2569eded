//! When attention runs in 8 bits, and with which tiles.

use undivided_core::attention::Forward;
use undivided_ptx::Target;

use super::forward::{choose_forward, forward_time};
use crate::kernels::helpers::eight_bit::BLOCK;
use crate::kernels::hopper::forward::{Config, Elements, KvLayout, Scheduler};
use crate::kernels::parts::Features;
use crate::kernels::parts::geometry::Batching;
use crate::plan::Chip;
use crate::plan::problem::Kind;
use crate::plan::schedule::{StreamKWaves, Work};

/// A step of both warpgroups. A warpgroup's own chain of Q·Kᵀ and its softmax bounds it, not the tensor cores.
pub const STEP_CYCLES: f32 = 1500.0;
/// The quantizing pass: its two launches, and the bytes that an SM of an H100 moves in a cycle.
const PASS_START: f32 = 12_000.0;
const PASS_RATE: f32 = 12.0;
/// The accuracy is not worth a gain that is within the model's error.
const LEAST_GAIN: f32 = 1.05;

pub struct Choice {
    pub config: Config,
    pub waves: Option<StreamKWaves>,
    /// Than 16 bits, with the quantizing pass.
    pub is_faster: bool,
}

/// `None` unless the caller allows 8 bits, and the kernel has all that the pass needs. A score program or a sink would
/// have to get the keys' mean back, and a mask would take registers that are not there.
pub fn choose(pass: &Forward, kind: &Kind, work: &Work, chip: &Chip, target: Target) -> Option<Choice> {
    let (sizes, Features { batching, bounds, .. }) = (&pass.problem.sizes, kind.features);
    // The sums are in f32 already, so they need no flush.
    let features = Features { batching, bounds, ..Features::default() };
    let is_plain = Features { flush_interval: None, ..kind.features } == features;
    // Narrower heads would leave half of each wgmma empty.
    let has_dims = [kind.dim, kind.value_dim].iter().all(|dim| (BLOCK / 2 + 1..=BLOCK).contains(dim));
    let is_inference = pass.problem.allows_8_bits && pass.statistics.is_none();
    if !(is_inference && is_plain && has_dims) || kind.needs_mma(target) || sizes.keys * sizes.sequences == 0 {
        return None;
    }
    let config = Config {
        elements: Elements::eight_bit(kind.element),
        dim: BLOCK,
        value_dim: BLOCK,
        scheduler: Scheduler::WholeTiles,
        kv: KvLayout::Tensors,
        warpgroups: 2,
        producer_registers: if batching == Batching::Dense { 24 } else { 40 },
        keys: BLOCK,
        key_stages: 4,
        query_stages: 2,
        queries_in_registers: false,
        row_sum: None,
        speculates: false,
        writes_lse: true,
        features,
    };
    let blocks = chip.multiprocessors as usize;
    let (time, waves) = forward_time(&config, work, blocks);
    // Each element is read in two bytes, and written in one.
    let rows = sizes.rows() + 2 * sizes.batch * sizes.keys * sizes.kv_heads;
    let time = time + PASS_START + (3 * BLOCK * rows) as f32 / (PASS_RATE * blocks as f32);
    let wide = choose_forward(kind, work, chip).map_or(f32::INFINITY, |(wide, _)| forward_time(&wide, work, blocks).0);
    Some(Choice { config, waves, is_faster: LEAST_GAIN * time < wide })
}
