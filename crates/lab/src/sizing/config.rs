//! A model's sizes as a Hugging Face config.json or the command's flags give them.

use std::path::Path;

use serde_json::{Map, Value};
use undivided_core::{DType, Result, ensure};

use super::families::Family;
use super::keys::{Aliases, ConfigKeys};
use super::keys::{CONTEXT, EXPERT_MLP, EXPERTS, HEAD_DIM, HEADS, HIDDEN, KV_HEADS, LAYERS, MLP, TOP_K, VOCAB};
use super::model::{Experts, Mla, Model};
use super::moe::MoeLayout;
use super::sizes::size;
use crate::error::{in_context, invalid};
use crate::files;
use crate::records::from_python_json;

/// The largest configs list labels, and have about 1 MB. This keeps a file of weights from being read.
const MAX_MIB: usize = 16;
/// The default without a config. The layer count only weights the logits against the layers.
const DEFAULT_LAYERS: usize = 32;

const ATTENTION_LAYERS: [&str; 4] = ["attention", "full_attention", "sliding_attention", "chunked_attention"];
/// Substrings of keys that reveal layers other than dense attention and MLP. An unknown model type with such a key is
/// refused.
const OTHER_LAYERS: [&str; 8] = ["expert", "moe", "lora_rank", "mamba", "ssm", "conv", "linear_", "per_layer"];
/// Without a `model_type`, these activations imply a gated MLP.
const GATED_ACTIVATIONS: [&str; 5] = ["silu", "swish", "swiglu", "geglu", "reglu"];

/// The sizes that flags or a config give.
#[derive(Clone, Debug, Default, PartialEq, Eq, clap::Args)]
pub struct ModelSizes {
    /// The hidden size
    #[arg(long, value_name = "H", value_parser = size)]
    pub hidden: Option<usize>,
    /// Attention heads
    #[arg(long, value_name = "A", value_parser = size)]
    pub heads: Option<usize>,
    /// Tokens in the vocabulary
    #[arg(long, value_name = "V", value_parser = size)]
    pub vocab: Option<usize>,
    /// KV heads [default: as many as heads]
    #[arg(long, value_name = "N", value_parser = size)]
    pub kv_heads: Option<usize>,
    /// [default: hidden / heads]
    #[arg(long, value_name = "N", value_parser = size)]
    pub head_dim: Option<usize>,
    /// The MLP's width [default: 4 × hidden, or about 8/3 if gated]
    #[arg(long, value_name = "N", value_parser = size)]
    pub mlp: Option<usize>,
    /// [default: 32]
    #[arg(long, value_name = "N", value_parser = size)]
    pub layers: Option<usize>,
    /// Whether the MLP has a gate, as SwiGLU does
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub gated: Option<bool>,
    /// Whether the logits use the embedding's weights
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub tied: Option<bool>,
    /// Routed experts in a layer
    #[arg(long, value_name = "N", value_parser = size)]
    pub experts: Option<usize>,
    /// The experts that each token is routed to
    #[arg(long, value_name = "N", value_parser = size)]
    pub top_k: Option<usize>,
    /// An expert's width [default: the MLP's]
    #[arg(long, value_name = "N", value_parser = size)]
    pub expert_mlp: Option<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    given: ModelSizes,
    model_type: String,
    moe: MoeLayout,
    mla: Option<Mla>,
    /// Whether the MLP is four times the hidden size unless it is given.
    fourfold: bool,
    /// The maximum sequence length.
    pub context: Option<usize>,
    pub dtype: Option<DType>,
}

/// Refuses a model with GEMMs that `Model` does not describe, or whose keys contradict its type.
fn ensure_known_layers(keys: &ConfigKeys, model_type: &str, is_known: bool) -> Result<()> {
    for key in ["is_encoder_decoder", "add_cross_attention"] {
        ensure!(keys.flag(key)? != Some(true), Value, "{key} is true; cross-attention cannot be sized");
    }
    if let Some(other) =
        keys.list("layer_types")?.iter().find(|&kind| ATTENTION_LAYERS.iter().all(|known| kind != known))
    {
        return Err(invalid(format!("expected only softmax attention in layer_types, got {other}")));
    }
    let (hidden, embedding) = (keys.size(HIDDEN)?, keys.number(&["word_embed_proj_dim"], 1)?);
    ensure!(
        embedding.is_none() || embedding == hidden,
        Value,
        "expected word_embed_proj_dim to equal the hidden size, got {}",
        embedding.unwrap_or_default()
    );
    let is_foreign = |key: &str| match key {
        _ if !is_known => OTHER_LAYERS.iter().any(|part| key.contains(part)),
        "kv_lora_rank" => !keys.defaults.contains_key(key),
        _ => EXPERTS.keys.contains(&key) && !keys.defaults.contains_key(EXPERTS.keys[0]),
    };
    let is_on = |value: &Value| value == true || value.as_f64() > Some(1.0) || value.is_array();
    if let Some((key, _)) = keys.own.iter().find(|(key, value)| is_foreign(key) && is_on(value)) {
        return Err(invalid(format!(
            "{key} is set, and what it does to the layers of model_type {model_type:?} is not known"
        )));
    }
    Ok(())
}

/// Reads the sizes of MLA, and the head dim of its queries and keys.
fn mla(keys: &ConfigKeys) -> Result<(Mla, usize)> {
    let size = |key| keys.number(&[key], 1)?.ok_or_else(|| invalid(format!("expected {key} to be a size, got null")));
    let (query_rank, rope_dim) = (keys.number(&["q_lora_rank"], 1)?, size("qk_rope_head_dim")?);
    let mla = Mla { query_rank, kv_rank: size("kv_lora_rank")?, rope_dim, value_dim: size("v_head_dim")? };
    Ok((mla, size("qk_nope_head_dim")? + rope_dim))
}

impl Config {
    /// `path` is the file, or a model's folder.
    pub fn read(path: &Path) -> Result<Self> {
        let path = if path.is_dir() { &path.join("config.json") } else { path };
        Self::parse(files::read(path, MAX_MIB)?.as_bytes()).map_err(|error| in_context(path.display(), &error))
    }

    fn parse(text: &[u8]) -> Result<Self> {
        let outer: &Map<_, _> = &serde_json::from_slice(&from_python_json(text))
            .map_err(|error| invalid(format!("expected a JSON object: {error}")))?;
        let own = outer.get("text_config").and_then(Value::as_object).unwrap_or(outer);
        let mut keys = ConfigKeys { own, outer, defaults: Default::default() };
        let mut model_type = keys.word(&["model_type"]);
        if model_type.is_empty() && own.contains_key("n_embd") {
            model_type = "gpt2".into();
        }
        let activation = keys.word(&["hidden_activation", "hidden_act", "activation_function"]);
        let family = Family::of(&model_type);
        let looks_gated = model_type.is_empty() && GATED_ACTIVATIONS.contains(&&*activation);
        let (is_known, gated) = (family.is_some(), family.as_ref().map(|family| family.gated));
        keys.defaults = family.map(|family| family.defaults).unwrap_or_default();
        ensure_known_layers(&keys, &model_type, is_known)?;
        let (mla, mla_dim) = keys.defaults.contains_key("kv_lora_rank").then(|| mla(&keys)).transpose()?.unzip();
        let is_moe = keys.defaults.contains_key(EXPERTS.keys[0]);
        let of_moe = |aliases| if is_moe { keys.size(aliases) } else { Ok(None) };
        // Older Falcon models and GPTBigCode use MQA or MHA, whatever the other keys say.
        let is_new = keys.flag("new_decoder_architecture")? == Some(true);
        let kv_heads = match keys.flag("multi_query")? {
            Some(true) if !is_new => Some(1),
            Some(false) if !is_new && keys.defaults.contains_key("multi_query") => None,
            _ => keys.size(KV_HEADS)?.filter(|_| mla.is_none()),
        };
        let given = ModelSizes {
            hidden: keys.size(HIDDEN)?,
            heads: keys.size(HEADS)?,
            kv_heads,
            head_dim: mla_dim.or(keys.size(HEAD_DIM)?),
            mlp: keys.size(MLP)?,
            vocab: keys.size(VOCAB)?,
            layers: keys.size(LAYERS)?,
            gated: gated.or(looks_gated.then_some(true)),
            tied: keys.flag("tie_word_embeddings")?.or((is_known || model_type.is_empty()).then_some(false)),
            experts: of_moe(EXPERTS)?,
            top_k: of_moe(TOP_K)?,
            expert_mlp: of_moe(EXPERT_MLP)?,
        };
        // Models that are stored in float32 are seldom run in it.
        let dtype = keys.word(&["dtype", "torch_dtype"]);
        let dtype = [DType::F16, DType::Bf16].into_iter().find(|known| known.name() == dtype);
        // Some write a huge number, or −1, for no limit.
        let context = keys.size(CONTEXT).unwrap_or_default();
        let moe = if is_moe { MoeLayout::read(&keys)? } else { MoeLayout::default() };
        let fourfold = keys.defaults.contains_key("n_inner");
        Ok(Self { given, model_type, moe, mla, fourfold, context, dtype })
    }
}

impl ModelSizes {
    /// Resolves the model from these flags, with the rest from `config`.
    pub fn model(&self, config: Option<&Config>) -> Result<Model> {
        let stored = config.map(|config| config.given.clone()).unwrap_or_default();
        let needed = |size: Option<usize>, Aliases { flag, keys }: Aliases| {
            size.ok_or_else(|| match config {
                Some(_) => invalid(format!("the config has no {}; give {flag}", keys.join(" or "))),
                None => invalid(format!("{flag} is missing; give it, or a config.json")),
            })
        };
        let known = |flag: Option<bool>, (name, what): (&str, &str)| match (flag, config) {
            (None, Some(Config { model_type, .. })) => Err(invalid(format!(
                "the layers of model_type {model_type:?} are not known. If each is attention and one MLP, say {what} \
                 with {name} or {name}=false"
            ))),
            _ => Ok(flag.unwrap_or(false)),
        };
        let gated = known(self.gated.or(stored.gated), ("--gated", "whether that has a gate"))?;
        let tied = known(self.tied.or(stored.tied), ("--tied", "whether the logits use the embedding's weights"))?;
        let mla = config.and_then(|config| config.mla);
        let (hidden, heads) =
            (needed(self.hidden.or(stored.hidden), HIDDEN)?, needed(self.heads.or(stored.heads), HEADS)?);
        // A value that the config states but that is also the default follows the flags, as if it were absent.
        let is_implied = |dim: usize| mla.is_none() && stored.heads.map(|heads| heads * dim) == stored.hidden;
        let stored_dim = stored.head_dim.filter(|&dim| stored.heads.is_none() || !is_implied(dim));
        let stored_kv_heads = stored.kv_heads.filter(|_| stored.kv_heads != stored.heads);
        let head_dim = self.head_dim.or(stored_dim).or(hidden.is_multiple_of(heads).then_some(hidden / heads));
        let uneven =
            || invalid(format!("expected heads that divide the hidden size {hidden}, or --head-dim, got {heads}"));
        // A gated MLP of 8/3 the hidden size has the parameters of a plain one of 4 times.
        let default_mlp = if gated { (8 * hidden / 3).next_multiple_of(256) } else { 4 * hidden };
        let default_mlp = config.is_none_or(|config| config.fourfold).then_some(default_mlp);
        let mlp = needed(self.mlp.or(stored.mlp).or(default_mlp), MLP)?;
        let layers = needed(self.layers.or(stored.layers).or(config.is_none().then_some(DEFAULT_LAYERS)), LAYERS)?;
        let [count, top_k] = [self.experts.or(stored.experts), self.top_k.or(stored.top_k)];
        let mut experts = None;
        if count.or(top_k).or(self.expert_mlp).is_some() {
            let moe = config.map(|config| config.moe.clone()).unwrap_or_default();
            let (count, top_k) = (needed(count, EXPERTS)?, needed(top_k, TOP_K)?);
            let (width, layers) = (self.expert_mlp.or(stored.expert_mlp).unwrap_or(mlp), moe.layers(layers));
            experts = (layers > 0).then_some(Experts { count, top_k, width, shared: moe.shared(width), layers });
        }
        Ok(Model {
            hidden,
            heads,
            kv_heads: self.kv_heads.or(stored_kv_heads).unwrap_or(heads),
            head_dim: head_dim.ok_or_else(uneven)?,
            mlp,
            gated,
            vocab: needed(self.vocab.or(stored.vocab), VOCAB)?,
            layers,
            tied,
            experts,
            mla,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;
    use undivided_core::ErrorKind;

    use super::*;
    use crate::sizing::model::tests::{GPT_3, LLAMA_3, SETTING};
    use crate::sizing::proposals;

    fn model(config: &Value, flags: &ModelSizes) -> Result<Model> {
        flags.model(Some(&Config::parse(config.to_string().as_bytes())?))
    }

    fn llama() -> Value {
        json!({
            "model_type": "llama", "hidden_size": 4096, "num_attention_heads": 32, "num_key_value_heads": 8,
            "head_dim": 128, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256,
            "hidden_act": "silu", "tie_word_embeddings": false, "torch_dtype": "bfloat16",
        })
    }

    fn llama_with(key: &str, value: Value) -> Value {
        let mut config = llama();
        config[key] = value;
        config
    }

    #[test]
    fn each_family_is_read_in_its_own_spelling() {
        let gpt2 = json!({
            "model_type": "gpt2", "n_embd": 2560, "n_head": 32, "n_inner": null, "n_layer": 32, "vocab_size": 50257,
        });
        let neox = json!({
            "model_type": "gpt_neox", "hidden_size": 2560, "num_attention_heads": 32, "intermediate_size": 10240,
            "num_hidden_layers": 32, "vocab_size": 50257, "hidden_act": "gelu",
        });
        for (config, wanted) in [
            (gpt2, GPT_3),
            (neox, Model { tied: false, ..GPT_3 }),
            (llama(), LLAMA_3),
            (llama_with("model_type", "qwen3".into()), LLAMA_3),
            (llama_with("head_dim", 256.into()), Model { head_dim: 256, ..LLAMA_3 }),
            (llama_with("hidden_size", 4096.0.into()), LLAMA_3),
            (llama_with("multi_query", true.into()), Model { kv_heads: 1, ..LLAMA_3 }),
            (json!({"model_type": "llava", "hidden_size": 1024, "text_config": llama()}), LLAMA_3),
        ] {
            assert_eq!(model(&config, &ModelSizes::default()), Ok(wanted), "{config}");
        }
    }

    #[test]
    fn pythons_infinity_is_no_obstacle() {
        let text = llama().to_string().replacen('{', r#"{"limit": [0, Infinity],"#, 1);
        assert_eq!(Config::parse(text.as_bytes()), Config::parse(llama().to_string().as_bytes()));
    }

    #[test]
    fn flags_replace_a_configs_sizes() {
        let flags = ModelSizes { heads: Some(64), gated: Some(false), ..ModelSizes::default() };
        assert_eq!(model(&llama(), &flags), Ok(Model { heads: 64, head_dim: 64, gated: false, ..LLAMA_3 }));
    }

    #[test]
    fn a_type_that_is_not_known_needs_a_flag_and_dense_layers() {
        let (mut config, flags) =
            (llama_with("model_type", "new".into()), ModelSizes { gated: Some(true), ..ModelSizes::default() });
        assert_eq!(model(&config, &flags), Ok(LLAMA_3));
        assert_eq!(model(&llama_with("model_type", Value::Null), &ModelSizes::default()), Ok(LLAMA_3));
        config["mamba_d_state"] = 256.into();
        assert!(model(&config, &flags).unwrap_err().to_string().contains("mamba_d_state is set"));
    }

    #[test]
    fn a_size_that_is_missing_or_wrong_is_named() {
        for (key, value, wanted) in [
            ("hidden_size", Value::Null, "has no hidden_size or n_embd or n_embed or d_model; give --hidden"),
            ("intermediate_size", Value::Null, "has no intermediate_size"),
            ("vocab_size", Value::Null, "has no vocab_size; give --vocab"),
            ("num_hidden_layers", 0.into(), "num_hidden_layers to be an integer from 1 to 268435456, got 0"),
            ("hidden_size", 4096.5.into(), "hidden_size to be an integer from 1 to 268435456, got 4096.5"),
            ("intermediate_size", json!([1, 2]), "intermediate_size to be an integer from 1 to 268435456, got [1,2]"),
            ("n_embd", 768.into(), "n_embd to equal hidden_size, 4096, got 768"),
            ("num_local_experts", 8.into(), "num_local_experts is set"),
            ("kv_lora_rank", 512.into(), "kv_lora_rank is set"),
            ("layer_types", json!(["full_attention", "linear_attention"]), r#"layer_types, got "linear_attention""#),
            ("model_type", "new".into(), r#"model_type "new" are not known"#),
        ] {
            let message = model(&llama_with(key, value), &ModelSizes::default()).unwrap_err().to_string();
            assert!(message.contains(wanted), "{message}");
        }
        assert!(
            Config::parse("[".repeat(100_000).as_bytes()).unwrap_err().to_string().contains("expected a JSON object")
        );
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let sizes = (0..30, 0..3u64).prop_map(|(power, more)| json!((1u64 << power) + more));
        prop_oneof![6 => sizes, 1 => any::<f64>().prop_map(Value::from), 1 => any::<bool>().prop_map(Value::from),
            1 => ".{0,4}".prop_map(Value::from), 1 => Just(Value::Null)]
    }

    proptest! {
        #![proptest_config(crate::sizing::seeded(200))]

        #[test]
        fn any_values_give_advice_or_an_error(
            model_type in prop::sample::select(&["llama", "llama", "mixtral", "deepseek_v3"][..]),
            changes in prop::collection::vec((any::<prop::sample::Index>(), any_value()), 1..4),
        ) {
            let mut config = llama_with("model_type", model_type.into());
            for (which, value) in changes {
                let keys = [HIDDEN, HEADS, KV_HEADS, HEAD_DIM, MLP, VOCAB, LAYERS, EXPERTS, TOP_K, EXPERT_MLP];
                let keys = [&keys.map(|aliases| aliases.keys[0])[..], &["n_shared_experts", "kv_lora_rank"]].concat();
                config[*which.get(&keys)] = value;
            }
            let advice = model(&config, &ModelSizes::default()).and_then(|model| proposals::tests::advice(&model, &SETTING));
            prop_assert!(advice.is_ok() || advice.is_err_and(|error| error.kind() == ErrorKind::Value));
        }

        #[test]
        fn damaged_bytes_give_a_model_or_an_error(damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4)) {
            let mut bytes = llama().to_string().into_bytes();
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            if let Ok(model) = Config::parse(&bytes).and_then(|config| ModelSizes::default().model(Some(&config))) {
                prop_assert!([model.hidden, model.heads, model.head_dim, model.mlp, model.vocab].iter().all(|&size| size > 0));
            }
        }
    }
}
