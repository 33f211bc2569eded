"""Between our LSE and flash-attn 2's, which has no gradient and is +∞ in a row that sees no key.

Under a plain causal mask its ALiBi adds slope × the key's position, so its LSE is larger by slope × the query's.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ._probabilities import token_places


def as_theirs(lse: Tensor, options: dict[str, Any], keys: int | Tensor, cu_seqlens_q: Tensor | None = None) -> Tensor:
    """`keys` is the number of keys, or each sequence's. Only `is_shifted` calls need it."""
    lse = lse.detach().masked_fill(lse == -math.inf, math.inf)
    return lse + _shift(lse, options["alibi"], keys, cu_seqlens_q) if is_shifted(options) else lse


def as_ours(lse: Tensor, options: dict[str, Any], keys: int | Tensor, cu_seqlens_q: Tensor | None = None) -> Tensor:
    lse = lse.detach().masked_fill(lse == math.inf, -math.inf)
    return lse - _shift(lse, options["alibi"], keys, cu_seqlens_q) if is_shifted(options) else lse


def is_shifted(options: dict[str, Any]) -> bool:
    left, right = options.get("window", (-1, -1))
    return "alibi" in options and left < 0 and (options["causal"] or right == 0)


def _shift(lse: Tensor, slopes: Tensor, keys: Any, cu_seqlens_q: Tensor | None) -> Tensor:
    positions: Tensor
    if cu_seqlens_q is None:
        back = torch.arange(-lse.shape[-1], 0, device=lse.device)
        positions = back + (keys[:, None, None] if isinstance(keys, Tensor) else keys)
        return slopes[..., None] * positions
    sequences, places = token_places(cu_seqlens_q, lse.shape[-1])
    sequences = sequences.clamp(0, keys.shape[0] - 1)
    positions = places + (keys - cu_seqlens_q.diff())[sequences]
    return torch.mul(slopes.expand(keys.shape[0], -1)[sequences].T, positions)
