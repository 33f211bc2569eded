//! The model types that `size` knows. tests/test_sizing_models.py checks each against the model that transformers
//! builds.

use serde_json::{Map, Value, json};

/// What a `model_type` implies but its config does not state.
pub struct Family {
    /// Whether its MLPs have a gate.
    pub gated: bool,
    /// transformers' defaults for absent keys. A type is an MoE, or has MLA, exactly if it has defaults for those keys.
    pub defaults: Map<String, Value>,
}

/// The defaults of the types without a gate.
fn plain(model_type: &str) -> Option<Value> {
    Some(match model_type {
        "gpt_neox" | "phi" | "arcee" | "apertus" | "nemotron" | "persimmon" => json!({}),
        "opt" | "biogpt" | "bert" | "roberta" | "xlm-roberta" => json!({"tie_word_embeddings": true}),
        "gptj" | "codegen" => json!({"n_inner": null}),
        "gpt2" | "bloom" => json!({"n_inner": null, "tie_word_embeddings": true}),
        "gpt_bigcode" | "falcon" => json!({"n_inner": null, "tie_word_embeddings": true, "multi_query": true}),
        "starcoder2" => json!({"num_key_value_heads": 2, "tie_word_embeddings": true}),
        _ => return None,
    })
}

fn gated(model_type: &str) -> Option<Value> {
    Some(match model_type {
        "llama" | "phi3" | "olmo" | "olmo2" | "olmo3" | "granite" => json!({}),
        "cohere" | "cohere2" | "modernbert" => json!({"tie_word_embeddings": true}),
        "mistral" | "qwen2_vl_text" | "qwen2_5_vl_text" => json!({"num_key_value_heads": 8}),
        "qwen2" | "stablelm" | "exaone4" => json!({"num_key_value_heads": 32}),
        "bitnet" => json!({"num_key_value_heads": 5}),
        "smollm3" => json!({"num_key_value_heads": 4, "tie_word_embeddings": true}),
        "qwen3" | "qwen3_vl_text" => json!({"num_key_value_heads": 32, "head_dim": 128}),
        "ministral3" | "seed_oss" => json!({"num_key_value_heads": 8, "head_dim": 128}),
        "glm" | "glm4" => json!({"num_key_value_heads": 2, "head_dim": 128}),
        "ernie4_5" => json!({"num_key_value_heads": 2, "head_dim": 128, "tie_word_embeddings": true}),
        "gemma" => json!({"num_key_value_heads": 16, "head_dim": 256, "tie_word_embeddings": true}),
        "gemma2" | "gemma3_text" => json!({"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": true}),
        _ => return None,
    })
}

/// All have a gate.
fn moe(model_type: &str) -> Option<Value> {
    Some(match model_type {
        "mixtral" => json!({"num_key_value_heads": 8, "num_experts": 8, "num_experts_per_tok": 2}),
        "phimoe" => json!({"num_key_value_heads": 8, "num_experts": 16, "num_experts_per_tok": 2}),
        "granitemoe" | "granitemoeshared" => json!({"num_experts": 8, "num_experts_per_tok": 2}),
        "olmoe" => json!({"num_experts": 64, "num_experts_per_tok": 8}),
        "gpt_oss" => json!({"num_key_value_heads": 8, "head_dim": 64, "num_experts": 128, "num_experts_per_tok": 4}),
        "minimax_m2" => {
            json!({"num_key_value_heads": 8, "head_dim": 128, "num_experts": 256, "num_experts_per_tok": 8})
        }
        "qwen2_moe" => json!({
            "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408,
            "shared_expert_intermediate_size": 5632,
        }),
        "qwen3_moe" => json!({
            "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        }),
        "ernie4_5_moe" => json!({
            "num_key_value_heads": 4, "num_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1536,
            "n_shared_experts": 2, "moe_layer_start_index": 1, "tie_word_embeddings": true,
        }),
        "glm4_moe" => json!({
            "num_key_value_heads": 8, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408,
            "n_shared_experts": 1, "first_k_dense_replace": 1,
        }),
        "deepseek_v2" => json!({
            "num_experts": 64, "moe_intermediate_size": 1407, "n_shared_experts": 2,
            "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        }),
        "deepseek_v3" => json!({
            "num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "n_shared_experts": 1,
            "first_k_dense_replace": 3,
            "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
        }),
        _ => return None,
    })
}

impl Family {
    pub fn of(model_type: &str) -> Option<Self> {
        // Older configs of these have the keys of their language model at the top.
        let model_type = if matches!(model_type, "qwen2_vl" | "qwen2_5_vl") { "qwen2_vl_text" } else { model_type };
        let with_gate = gated(model_type).or_else(|| moe(model_type));
        let gated = with_gate.is_some();
        let Value::Object(defaults) = with_gate.or_else(|| plain(model_type))? else { return None };
        Some(Self { gated, defaults })
    }
}
