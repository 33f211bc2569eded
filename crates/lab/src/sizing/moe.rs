//! Which layers of a mixture of experts (MoE) are sparse, and its shared experts.

use std::collections::BTreeSet;
use std::ops::Range;

use undivided_core::{Result, ensure};

use super::keys::{ConfigKeys, integer};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MoeLayout {
    /// The shared MLP is as wide as `shared_experts` routed experts, plus `shared_width`.
    shared_experts: usize,
    shared_width: usize,
    /// Experts are in every `step`th layer, if that is in `span` and not in `dense`.
    span: Range<usize>,
    step: usize,
    dense: BTreeSet<usize>,
}

impl Default for MoeLayout {
    fn default() -> Self {
        Self { shared_experts: 0, shared_width: 0, span: 0..usize::MAX, step: 1, dense: BTreeSet::new() }
    }
}

impl MoeLayout {
    pub fn read(keys: &ConfigKeys) -> Result<Self> {
        let count = |aliases: &[&str]| keys.number(aliases, 0).map(Option::unwrap_or_default);
        // DeepSeek's own code uses this key and transformers ignores it, so any other value is ambiguous.
        let frequency = keys.number(&["moe_layer_freq"], 1)?.unwrap_or(1);
        ensure!(frequency == 1, Value, "expected moe_layer_freq to be 1, got {frequency}");
        let is_open = keys.get("moe_layer_end_index").is_some_and(|last| last == -1);
        let last = if is_open { None } else { keys.number(&["moe_layer_end_index"], 0)? };
        let listed = keys.list("mlp_only_layers")?.iter().map(|layer| integer("each of mlp_only_layers", layer, 0));
        let typed = keys.list("mlp_layer_types")?.iter().enumerate().filter(|(_, kind)| *kind == "dense");
        Ok(Self {
            shared_experts: count(&["n_shared_experts", "moe_num_shared_experts"])?,
            shared_width: count(&["shared_expert_intermediate_size", "shared_intermediate_size"])?,
            span: count(&["first_k_dense_replace", "moe_layer_start_index"])?..last.map_or(usize::MAX, |last| last + 1),
            step: keys.number(&["decoder_sparse_step", "moe_layer_interval"], 1)?.unwrap_or(1),
            dense: listed.chain(typed.map(|(layer, _)| Ok(layer))).collect::<Result<_>>()?,
        })
    }

    /// The width of the shared expert, where the routed ones have `width`.
    pub fn shared(&self, width: usize) -> usize {
        self.shared_experts * width + self.shared_width
    }

    /// How many of `layers` have experts.
    pub fn layers(&self, layers: usize) -> usize {
        let end = self.span.end.min(layers);
        let start = self.span.start.min(end);
        let replaced = self.dense.range(start..end).filter(|&&layer| (layer + 1).is_multiple_of(self.step)).count();
        end / self.step - start / self.step - replaced
    }
}
