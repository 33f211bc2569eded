"""Continuous batching, which is `generate_batch`, under our name."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.generation.continuous_batching import ContinuousBatchingManager

from ._attend import attend
from ._masking import make_mask
from ._models import NAME
from ._pages import allow_pages, note_model


@functools.cache
def allow_batching() -> None:
    """transformers would refuse a name that is not on its list, or swap it for flash-attn."""
    # Where these names exist, the attention function updates the cache. Later the model does.
    has_paged_names = "paged|sdpa" in AttentionInterface()
    if has_paged_names:
        AttentionInterface.register(f"paged|{NAME}", _update_and_attend)
    switch = getattr(ContinuousBatchingManager, "switch_to_cb_friendly_attn", None)
    if switch is None:
        # These versions set the paged name themselves, and leave it set for later forward passes.
        AttentionMaskInterface.register(f"paged|{NAME}", make_mask)
        return
    if not has_paged_names:
        allow_pages()

    @functools.wraps(switch)
    def keep_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if model.config._attn_implementation != NAME:
            switch(manager, model, *arguments, **keywords)
        elif has_paged_names:
            model.set_attn_implementation(f"paged|{NAME}")
            manager._original_attn_impl = NAME
        else:
            note_model(model)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = keep_ours


def _update_and_attend(
    module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    if keywords.get("read_index") is None:
        if attention_mask is None:
            raise ValueError(f'"paged|{NAME}" serves only continuous batching; expected "{NAME}" for other calls')
        return attend(module, query, key, value, attention_mask, **keywords)
    indices = {name: keywords[name] for name in ("read_index", "write_index")}
    gathered = keywords["cache"].update(key_states=key, value_states=value, layer_idx=module.layer_idx, **indices)
    key, value = (x.transpose(0, 1)[None] for x in gathered)
    if isinstance(offsets := keywords["cu_seq_lens_k"], dict):
        is_sliding = keywords.get("sliding_window") or getattr(module, "sliding_window", None)
        keywords["cu_seq_lens_k"] = offsets["sliding_attention" if is_sliding else "full_attention"]
    return attend(module, query, key, value, None, **keywords)
