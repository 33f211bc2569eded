//! Reads an attention workload from a TOML table.

use std::rc::Rc;

use undivided::{DType, Layout, Result};
use undivided_core::ensure;

use super::functions::Function;
use super::{Attention, Mode};
use crate::fields::Fields;
use crate::inputs::Distribution;
use crate::operation::Operation;

/// Bounds the list of document offsets.
const MAX_SEQUENCES: usize = 1 << 20;
/// Counting a workload's FLOPs takes time linear in its tokens.
const MAX_TOKENS: usize = 1 << 26;

pub fn read(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let (heads, dim) = (fields.required_size("heads")?, fields.required_size("head_dim")?);
    let sized = match fields.sizes("lengths")? {
        Some(queries) => {
            let keys = fields.sizes("kv_lengths")?.unwrap_or_else(|| queries.clone());
            let (count, key_count) = (queries.len(), keys.len());
            ensure!(
                count == key_count,
                Value,
                "expected kv_lengths to have {count} entries, as lengths has, got {key_count}"
            );
            Attention::new([1, 1, heads, dim]).ragged(&queries, &keys)
        }
        None => {
            let (batch, queries) = (fields.size("batch")?.unwrap_or(1), fields.required_size("seq_len")?);
            Attention {
                keys: fields.size("kv_len")?.unwrap_or(queries),
                layout: fields
                    .choice("layout", &[("bshd", Layout::Bshd), ("bhsd", Layout::Bhsd)])?
                    .unwrap_or(Layout::Bshd),
                window: fields.count("window")?,
                document: fields.size("document")?,
                bias: fields.flag("bias")?,
                function: fields.choice("function", &Function::NAMES)?,
                ..Attention::new([batch, queries, heads, dim])
            }
        }
    };
    let mut attention = Attention {
        backward: fields.backward()?,
        dtype: fields.dtype()?.unwrap_or(DType::Bf16),
        kv_heads: fields.size("kv_heads")?.unwrap_or(heads),
        value_dim: fields.size("value_dim")?.unwrap_or(dim),
        causal: fields.flag("causal")?,
        fp8: fields.choice("precision", &[("fp8", true)])?.unwrap_or(false),
        distribution: fields.choice("inputs", &Distribution::NAMES)?.unwrap_or(Distribution::Normal),
        ..sized
    };
    attention.modes.extend(fields.flag("deterministic")?.then_some(Mode::Deterministic));
    attention.modes.extend(attention.fp8.then_some(Mode::Wide));

    let Attention { queries, keys, kv_heads, window, document, bias, layout, .. } = attention;
    ensure!(heads % kv_heads == 0, Value, "expected heads to be a multiple of kv_heads, {kv_heads}, got {heads}");
    let masks = [window.is_some(), document.is_some(), bias].into_iter().filter(|&given| given).count();
    ensure!(masks <= 1, Value, "expected at most one of window, document and bias, got {masks}");
    let is_plain = masks == 0 && !attention.causal && queries == keys;
    ensure!(
        is_plain || attention.function.is_none(),
        Value,
        "expected no causal, window, document, bias or other kv_len with a function, got one"
    );
    let (all_queries, all_keys) = attention.total_tokens();
    let tokens = all_queries.max(all_keys);
    ensure!(tokens <= MAX_TOKENS, Value, "expected at most {MAX_TOKENS} tokens in all, got {tokens}");
    if window.is_some() || document.is_some() {
        ensure!(queries == keys, Value, "expected kv_len {queries} with a window or documents, got {keys}");
    }
    let sequences = attention.sequences();
    ensure!(sequences <= MAX_SEQUENCES, Value, "expected at most {MAX_SEQUENCES} sequences, got {sequences}");
    ensure!(document.is_none() || layout == Layout::Bshd, Value, "expected layout bshd with documents, got bhsd");
    Ok(Rc::new(attention))
}
