//! Typed access to the keys of a Hugging Face config.json.

use serde_json::{Map, Value};
use undivided_core::{Result, ensure};

use super::sizes::MAX_SIZE;
use crate::error::invalid;

/// A size's command-line flag, and the keys that different model families use for it.
#[derive(Clone, Copy)]
pub struct Aliases {
    pub flag: &'static str,
    pub keys: &'static [&'static str],
}

const fn aliases(flag: &'static str, keys: &'static [&'static str]) -> Aliases {
    Aliases { flag, keys }
}

pub const HIDDEN: Aliases = aliases("--hidden", &["hidden_size", "n_embd", "n_embed", "d_model"]);
pub const HEADS: Aliases = aliases("--heads", &["num_attention_heads", "n_head", "n_heads"]);
pub const KV_HEADS: Aliases = aliases("--kv-heads", &["num_key_value_heads", "num_kv_heads", "n_head_kv"]);
pub const HEAD_DIM: Aliases = aliases("--head-dim", &["head_dim"]);
pub const MLP: Aliases = aliases("--mlp", &["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"]);
pub const VOCAB: Aliases = aliases("--vocab", &["vocab_size"]);
pub const LAYERS: Aliases = aliases("--layers", &["num_hidden_layers", "n_layer", "n_layers", "num_layers"]);
pub const CONTEXT: Aliases = aliases("--seq", &["max_position_embeddings", "n_positions"]);
pub const EXPERTS: Aliases =
    aliases("--experts", &["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"]);
pub const TOP_K: Aliases = aliases("--top-k", &["num_experts_per_tok", "moe_k"]);
pub const EXPERT_MLP: Aliases = aliases("--expert-mlp", &["moe_intermediate_size"]);

pub struct ConfigKeys<'a> {
    /// The language model's keys: `text_config`, or else the top level.
    pub own: &'a Map<String, Value>,
    /// The top level. In a multimodal config its sizes belong to another part.
    pub outer: &'a Map<String, Value>,
    /// For keys that the config lacks. A null in the config is not replaced.
    pub defaults: Map<String, Value>,
}

impl ConfigKeys<'_> {
    pub fn get(&self, key: &str) -> Option<&Value> {
        [self.own, self.outer, &self.defaults].iter().find_map(|keys| keys.get(key).filter(|value| !value.is_null()))
    }

    pub fn word(&self, keys: &[&str]) -> String {
        keys.iter().find_map(|key| self.get(key)?.as_str()).unwrap_or_default().trim().to_lowercase()
    }

    pub fn flag(&self, key: &str) -> Result<Option<bool>> {
        let flag = |value: &Value| value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
        let bad = |value| invalid(format!("expected {key} to be true or false, got {value}"));
        self.get(key).map(|value| flag(value).ok_or_else(|| bad(value))).transpose()
    }

    /// Empty if it is missing.
    pub fn list(&self, key: &str) -> Result<&[Value]> {
        let Some(value) = self.get(key) else { return Ok(&[]) };
        value.as_array().map(Vec::as_slice).ok_or_else(|| invalid(format!("expected {key} to be a list, got {value}")))
    }

    pub fn size(&self, Aliases { keys, .. }: Aliases) -> Result<Option<usize>> {
        self.number(keys, 1)
    }

    /// An integer of at least `min`, on which all of `keys` must agree.
    pub fn number(&self, keys: &[&str], min: usize) -> Result<Option<usize>> {
        let source = if keys.iter().any(|&key| self.own.contains_key(key)) { self.own } else { &self.defaults };
        let mut found: Option<(&str, usize)> = None;
        for (key, value) in
            keys.iter().filter_map(|&key| Some((key, source.get(key).filter(|value| !value.is_null())?)))
        {
            let size = integer(key, value, min)?;
            let (first, wanted) = *found.get_or_insert((key, size));
            ensure!(size == wanted, Value, "expected {key} to equal {first}, {wanted}, got {size}");
        }
        Ok(found.map(|(_, size)| size))
    }
}

pub fn integer(key: &str, value: &Value, min: usize) -> Result<usize> {
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse::<usize>().ok().map(|size| size as f64));
    let size = number.filter(|number| number.fract() == 0.0 && (min as f64..=MAX_SIZE as f64).contains(number));
    let bad = || invalid(format!("expected {key} to be an integer from {min} to {MAX_SIZE}, got {value}"));
    size.map(|size| size as usize).ok_or_else(bad)
}
