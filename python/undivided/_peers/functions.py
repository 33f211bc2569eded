"""The score and mask functions that a workload can name, as `operations/attention/functions.rs` in the lab has them."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from .._types import MaskMod, ScoreMod
from .implementation import Job

_BLOCK, _WINDOW, _WIDTH, _RADIUS, _SOFTCAP = 128, 1024, 64, 6, 30.0


def keywords(job: Job) -> dict[str, Any]:
    """For `flex_attention`."""
    name, length, heads = job.workload.function, job.workload.seq_len, job.workload.heads
    captured: Any = job.shared("captured")

    def near(query: Any, key: Any, extent: int) -> Any:
        return (query.clamp(_RADIUS, max(extent - _RADIUS - 1, _RADIUS)) - key).abs() <= _RADIUS

    score_mods: dict[str, ScoreMod] = {
        "softcap": lambda s, b, h, i, j: torch.tanh(s / _SOFTCAP) * _SOFTCAP,
        "alibi": lambda s, b, h, i, j: s - (i - j).abs() * torch.exp2((h + 1) * -8.0 / heads),
        "relative": lambda s, b, h, i, j: s + captured[h, i - j + (length - 1)],
    }
    if name in score_mods:
        return {"score_mod": score_mods[name]}
    mask_mods: dict[str, MaskMod] = {
        "causal": lambda b, h, i, j: j <= i,
        "prefix": lambda b, h, i, j: (j <= i) | (j < length // 8),
        "window": lambda b, h, i, j: (j <= i) & (i - j <= _WINDOW),
        "documents": lambda b, h, i, j: (j <= i) & (captured[i] == captured[j]),
        "neighbourhood": lambda b, h, i, j: (
            near(i // _WIDTH, j // _WIDTH, -(-length // _WIDTH)) & near(i % _WIDTH, j % _WIDTH, _WIDTH)
        ),
        "sparse": lambda b, h, i, j: (j // _BLOCK + i // _BLOCK * 9) % 10 == 0,
    }
    library = importlib.import_module("torch.nn.attention.flex_attention")
    return {"block_mask": library.create_block_mask(mask_mods[name], None, None, length, length, job.device, _BLOCK)}
