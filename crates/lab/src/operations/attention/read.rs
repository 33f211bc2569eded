//! An attention workload of a user's file.

use std::rc::Rc;

use undivided::{DType, Layout, Result};
use undivided_core::ensure;

use super::{Attention, Mode};
use crate::fields::Fields;
use crate::inputs::Distribution;
use crate::operation::Operation;

/// The most documents in a batch, which bounds the list of their offsets.
const MAX_SEQUENCES: usize = 1 << 20;
/// Counting a workload's operations takes a step for each token.
const MAX_TOKENS: usize = 1 << 26;

pub fn read(fields: &mut Fields) -> Result<Rc<dyn Operation>> {
    let (heads, dim) = (fields.required_size("heads")?, fields.required_size("head_dim")?);
    let sized = match fields.sizes("lengths")? {
        Some(queries) => {
            let keys = fields.sizes("kv_lengths")?.unwrap_or_else(|| queries.clone());
            let (count, key_count) = (queries.len(), keys.len());
            ensure!(count == key_count, Value, "lengths has {count} sequences but kv_lengths has {key_count}");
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
                ..Attention::new([batch, queries, heads, dim])
            }
        }
    };
    let mut attention = Attention {
        backward: fields.choice("pass", &[("forward", false), ("backward", true)])?.unwrap_or(false),
        dtype: fields.dtype()?.unwrap_or(DType::Bf16),
        kv_heads: fields.size("kv_heads")?.unwrap_or(heads),
        value_dim: fields.size("value_dim")?.unwrap_or(dim),
        causal: fields.flag("causal")?,
        distribution: fields.choice("inputs", &Distribution::NAMES)?.unwrap_or(Distribution::Normal),
        ..sized
    };
    attention.modes.extend(fields.flag("deterministic")?.then_some(Mode::Deterministic));

    let Attention { batch, queries, keys, kv_heads, window, document, bias, layout, .. } = attention;
    ensure!(heads % kv_heads == 0, Value, "heads is {heads}, which is no multiple of kv_heads, {kv_heads}");
    let masks = [window.is_some(), document.is_some(), bias].into_iter().filter(|&given| given).count();
    ensure!(masks <= 1, Value, "it has {masks} of window, document and bias; one would fit");
    let totals = match &attention.ragged {
        Some(lengths) => lengths.each_ref().map(|lengths| lengths.iter().sum()),
        None => [batch * queries, batch * keys],
    };
    let tokens = totals[0].max(totals[1]);
    ensure!(tokens <= MAX_TOKENS, Value, "it has {tokens} tokens in all; at most {MAX_TOKENS} would fit");
    if window.is_some() || document.is_some() {
        ensure!(queries == keys, Value, "kv_len is {keys}; with a window or documents it must be seq_len, {queries}");
    }
    let sequences = batch * document.map_or(1, |document| queries.div_ceil(document));
    ensure!(sequences <= MAX_SEQUENCES, Value, "it has {sequences} sequences; at most {MAX_SEQUENCES} would fit");
    ensure!(document.is_none() || layout == Layout::Bshd, Value, "layout is \"bhsd\"; documents need \"bshd\"");
    Ok(Rc::new(attention))
}
