//! A model's sizes as a Hugging Face config.json or the command's flags give them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use serde_json::{Map, Value};
use undivided_core::{DType, Error, ErrorKind, Result, ensure};

use super::model::Model;
use super::sizes::MAX_SIZE;
use crate::files::decoded;
use crate::records::json_of_python;

/// The largest configs list labels, and have about 1 MB. This keeps a file of weights from being read.
const MAX_BYTES: u64 = 16 << 20;
/// Where flags alone give a model. Layers only weigh the logits against the rest.
const USUAL_LAYERS: usize = 32;

/// A size's flag, and its keys: Llama's and GPT-NeoX's spelling, GPT-2's, and others.
type Spellings = (&'static str, &'static [&'static str]);
const HIDDEN: Spellings = ("--hidden", &["hidden_size", "n_embd", "n_embed", "d_model"]);
const HEADS: Spellings = ("--heads", &["num_attention_heads", "n_head", "n_heads"]);
const KEY_HEADS: Spellings = ("--kv-heads", &["num_key_value_heads", "num_kv_heads", "n_head_kv"]);
const HEAD_DIM: Spellings = ("--head-dim", &["head_dim"]);
const MLP: Spellings = ("--mlp", &["intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"]);
const VOCAB: Spellings = ("--vocab", &["vocab_size"]);
const LAYERS: Spellings = ("--layers", &["num_hidden_layers", "n_layer", "n_layers", "num_layers"]);
const CONTEXT: Spellings = ("--seq", &["max_position_embeddings", "n_positions"]);

/// Keys of models whose layers have other products than ours.
const OTHER_LAYERS: [(&str, &str); 5] = [
    ("num_local_experts", "a mixture of experts"),
    ("num_experts", "a mixture of experts"),
    ("n_routed_experts", "a mixture of experts"),
    ("kv_lora_rank", "latent attention"),
    ("is_encoder_decoder", "an encoder and a decoder"),
];
/// No key says whether the MLP has a gate. The activation nearly does; these types go against it.
const GATED_TYPES: [&str; 3] = ["llama", "gemma", "modernbert"];
const PLAIN_TYPES: [&str; 3] = ["gpt2", "gpt_neox", "gpt_bigcode"];
const GATED_ACTIVATIONS: [&str; 5] = ["silu", "swish", "swiglu", "geglu", "reglu"];
/// A config leaves `tie_word_embeddings` out when it has its type's default, which for these is true.
const TIED_TYPES: [&str; 9] =
    ["gpt2", "gpt_bigcode", "gemma", "bert", "roberta", "opt", "bloom", "falcon", "starcoder2"];
/// These have no key for the MLP, or a null one, where it is four times the hidden size.
const FOURFOLD_TYPES: [&str; 5] = ["gpt2", "gpt_bigcode", "gptj", "bloom", "falcon"];

/// What is known of a model.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Given {
    pub hidden: Option<usize>,
    pub heads: Option<usize>,
    pub key_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub mlp: Option<usize>,
    pub vocab: Option<usize>,
    pub layers: Option<usize>,
    pub gated: Option<bool>,
    pub tied: Option<bool>,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Config {
    given: Given,
    /// Whether the MLP is four times the hidden size unless it is given.
    fourfold: bool,
    /// The most tokens of a sequence.
    pub context: Option<usize>,
    pub dtype: Option<DType>,
}

fn wrong(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Value, message)
}

/// The keys of a config, behind those of its language model if it has several parts.
struct Keys<'a>([&'a Map<String, Value>; 2]);

impl Keys<'_> {
    fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find_map(|keys| keys.get(key).filter(|value| !value.is_null()))
    }

    fn word(&self, keys: &[&str]) -> String {
        keys.iter().find_map(|key| self.get(key)?.as_str()).unwrap_or_default().trim().to_lowercase()
    }

    fn flag(&self, key: &str) -> Result<Option<bool>> {
        let flag = |value: &Value| value.as_bool().or_else(|| value.as_str()?.to_lowercase().parse().ok());
        let bad = |value| wrong(format!("{key} is {value}; true or false would fit"));
        self.get(key).map(|value| flag(value).ok_or_else(|| bad(value))).transpose()
    }

    fn size(&self, (_, keys): Spellings) -> Result<Option<usize>> {
        let mut found: Option<(&str, usize)> = None;
        // The outer sizes of a model with several parts are of another part.
        for (key, value) in
            keys.iter().filter_map(|&key| Some((key, self.0[0].get(key).filter(|value| !value.is_null())?)))
        {
            let number =
                value.as_f64().or_else(|| value.as_str()?.trim().parse::<usize>().ok().map(|size| size as f64));
            let size = number.filter(|number| number.fract() == 0.0 && (1.0..=MAX_SIZE as f64).contains(number));
            let bad = || wrong(format!("{key} is {value}; a whole number from 1 to {MAX_SIZE} would fit"));
            let size = size.ok_or_else(bad)? as usize;
            let (first, wanted) = *found.get_or_insert((key, size));
            ensure!(size == wanted, Value, "{first} is {wanted} but {key} is {size}; they must agree");
        }
        Ok(found.map(|(_, size)| size))
    }
}

impl Config {
    /// `path` is the file, or a model's folder.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let path = if path.is_dir() { &path.join("config.json") } else { path };
        let read = File::open(path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes));
        let config =
            read.map_err(|error| wrong(format!("it cannot be read: {error}"))).and_then(|_| Self::parse(&bytes));
        config.map_err(|error| wrong(format!("{}: {error}", path.display())))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        ensure!(bytes.len() as u64 <= MAX_BYTES, Value, "it has more than {} MB, so it is no config", MAX_BYTES >> 20);
        let json = serde_json::from_slice(&json_of_python(decoded(bytes)?.as_bytes()));
        let json: Value = json.map_err(|error| wrong(format!("it is no JSON: {error}")))?;
        let outer = json.as_object().ok_or_else(|| wrong("it holds no JSON object, so it is no config"))?;
        let keys = Keys([outer.get("text_config").and_then(Value::as_object).unwrap_or(outer), outer]);
        for (key, kind) in OTHER_LAYERS {
            let value = keys.get(key).filter(|&value| value == true || value.as_u64() > Some(1));
            ensure!(value.is_none(), Value, "{key} says that the model has {kind}; only dense layers can be sized");
        }
        let kind = keys.word(&["model_type"]);
        let kind = if kind.starts_with("gemma") { "gemma" } else { &kind };
        let is_among = |types: &[&str]| types.contains(&kind);
        let activation = keys.word(&["hidden_activation", "hidden_act", "activation_function"]);
        let spelled_as_gpt2 = keys.get("n_embd").is_some();
        // Falcon's first models have one key head, whatever `num_kv_heads` says.
        let multi_query =
            keys.flag("multi_query")? == Some(true) && keys.flag("new_decoder_architecture")? != Some(true);
        let given = Given {
            hidden: keys.size(HIDDEN)?,
            heads: keys.size(HEADS)?,
            key_heads: if multi_query { Some(1) } else { keys.size(KEY_HEADS)? },
            head_dim: keys.size(HEAD_DIM)?,
            mlp: keys.size(MLP)?,
            vocab: keys.size(VOCAB)?,
            layers: keys.size(LAYERS)?,
            gated: Some(is_among(&GATED_TYPES) || !is_among(&PLAIN_TYPES) && GATED_ACTIVATIONS.contains(&&*activation)),
            tied: keys
                .flag("tie_word_embeddings")?
                .or(Some(is_among(&TIED_TYPES) || kind.is_empty() && spelled_as_gpt2)),
        };
        // Models that are stored in float32 are seldom run in it.
        let dtype = keys.word(&["dtype", "torch_dtype"]);
        let dtype = [DType::F16, DType::Bf16].into_iter().find(|known| known.name() == dtype);
        // Some write a huge number, or −1, for no limit.
        let context = keys.size(CONTEXT).unwrap_or_default();
        Ok(Self { given, fourfold: spelled_as_gpt2 || is_among(&FOURFOLD_TYPES), context, dtype })
    }
}

impl Given {
    /// The model of these flags, with the rest from `config`.
    pub fn model(&self, config: Option<&Config>) -> Result<Model> {
        let stored = config.map(|config| config.given.clone()).unwrap_or_default();
        let needed = |size: Option<usize>, (flag, keys): Spellings| {
            size.ok_or_else(|| match config {
                Some(_) => wrong(format!("the config has no {}; give {flag}", keys.join(" or "))),
                None => wrong(format!("{flag} is missing; give it, or a config.json")),
            })
        };
        let (hidden, heads) =
            (needed(self.hidden.or(stored.hidden), HIDDEN)?, needed(self.heads.or(stored.heads), HEADS)?);
        // What a config merely spells out follows the flags, as it would if it were left out.
        let stored_dim =
            stored.head_dim.filter(|&dim| stored.heads.is_none_or(|heads| Some(heads * dim) != stored.hidden));
        let stored_key_heads = stored.key_heads.filter(|_| stored.key_heads != stored.heads);
        let head_dim = self.head_dim.or(stored_dim).or(hidden.is_multiple_of(heads).then_some(hidden / heads));
        let uneven =
            || wrong(format!("{heads} heads do not divide the hidden size {hidden}; give others, or --head-dim"));
        let gated = self.gated.or(stored.gated).unwrap_or(false);
        // A gated MLP of 8/3 the hidden size has the parameters of a plain one of 4 times.
        let usual_mlp = if gated { (8 * hidden / 3).next_multiple_of(256) } else { 4 * hidden };
        let usual_mlp = config.is_none_or(|config| config.fourfold).then_some(usual_mlp);
        Ok(Model {
            hidden,
            heads,
            key_heads: self.key_heads.or(stored_key_heads).unwrap_or(heads),
            head_dim: head_dim.ok_or_else(uneven)?,
            mlp: needed(self.mlp.or(stored.mlp).or(usual_mlp), MLP)?,
            gated,
            vocab: needed(self.vocab.or(stored.vocab), VOCAB)?,
            layers: needed(self.layers.or(stored.layers).or(config.is_none().then_some(USUAL_LAYERS)), LAYERS)?,
            tied: self.tied.or(stored.tied).unwrap_or(false),
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::sizing::model::tests::{GPT_3, LLAMA_3, SETTING};
    use crate::sizing::proposals;

    fn model(config: &Value, flags: &Given) -> Result<Model> {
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
            (llama_with("multi_query", true.into()), Model { key_heads: 1, ..LLAMA_3 }),
            (json!({"model_type": "llava", "hidden_size": 1024, "text_config": llama()}), LLAMA_3),
        ] {
            assert_eq!(model(&config, &Given::default()), Ok(wanted), "{config}");
        }
    }

    #[test]
    fn pythons_infinity_is_no_obstacle() {
        let text = llama().to_string().replacen('{', r#"{"limit": [0, Infinity],"#, 1);
        assert_eq!(Config::parse(text.as_bytes()), Config::parse(llama().to_string().as_bytes()));
    }

    #[test]
    fn flags_replace_a_configs_sizes() {
        let flags = Given { heads: Some(64), gated: Some(false), ..Given::default() };
        assert_eq!(model(&llama(), &flags), Ok(Model { heads: 64, head_dim: 64, gated: false, ..LLAMA_3 }));
    }

    #[test]
    fn a_size_that_is_missing_or_wrong_is_named() {
        for (key, value, wanted) in [
            ("hidden_size", Value::Null, "has no hidden_size or n_embd or n_embed or d_model; give --hidden"),
            ("intermediate_size", Value::Null, "has no intermediate_size"),
            ("vocab_size", Value::Null, "has no vocab_size; give --vocab"),
            ("num_hidden_layers", 0.into(), "num_hidden_layers is 0"),
            ("hidden_size", 4096.5.into(), "hidden_size is 4096.5"),
            ("intermediate_size", json!([1, 2]), "intermediate_size is [1,2]"),
            ("n_embd", 768.into(), "hidden_size is 4096 but n_embd is 768"),
            ("num_local_experts", 8.into(), "a mixture of experts"),
        ] {
            let message = model(&llama_with(key, value), &Given::default()).unwrap_err().to_string();
            assert!(message.contains(wanted), "{message}");
        }
        assert!(Config::parse("[".repeat(100_000).as_bytes()).unwrap_err().to_string().contains("no JSON"));
    }

    fn any_value() -> impl Strategy<Value = Value> {
        let sizes = (0..30, 0..3u64).prop_map(|(power, more)| json!((1u64 << power) + more));
        prop_oneof![6 => sizes, 1 => any::<f64>().prop_map(Value::from), 1 => any::<bool>().prop_map(Value::from),
            1 => ".{0,4}".prop_map(Value::from), 1 => Just(Value::Null)]
    }

    proptest! {
        #![proptest_config(crate::sizing::seeded(200))]

        #[test]
        fn any_values_give_advice_or_an_error(changes in prop::collection::vec((any::<prop::sample::Index>(), any_value()), 1..4)) {
            let mut config = llama();
            for (which, value) in changes {
                let keys = [HIDDEN, HEADS, KEY_HEADS, HEAD_DIM, MLP, VOCAB, LAYERS].map(|(_, keys)| keys[0]);
                config[*which.get(&keys)] = value;
            }
            let advice = model(&config, &Given::default()).and_then(|model| proposals::tests::advice(&model, &SETTING));
            prop_assert!(advice.is_ok() || advice.is_err_and(|error| error.kind() == ErrorKind::Value));
        }

        #[test]
        fn damaged_bytes_give_a_model_or_an_error(damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..4)) {
            let mut bytes = llama().to_string().into_bytes();
            for (at, byte) in damage {
                *at.get_mut(&mut bytes) = byte;
            }
            if let Ok(model) = Config::parse(&bytes).and_then(|config| Given::default().model(Some(&config))) {
                prop_assert!([model.hidden, model.heads, model.head_dim, model.mlp, model.vocab].iter().all(|&size| size > 0));
            }
        }
    }
}
