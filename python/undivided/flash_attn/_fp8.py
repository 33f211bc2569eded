"""FlashAttention-3's FP8 inputs. Keys and values are read as an FP8 cache, and queries are widened, which is exact."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._torch import ensure_tensor
from ._conventions import Options, refuse

# Of q, k and v: float32 (batch, KV heads), or None for 1.
Descales = tuple[Any, Any, Any]


def is_fp8(tensor: object) -> bool:
    return getattr(tensor, "dtype", None) is torch.float8_e4m3fn


def with_descales(q: Tensor, qv: Tensor | None, descales: Descales, options: Options) -> tuple[Tensor, Options]:
    """q and the options of a call over an FP8 cache."""
    refuse(qv=(qv, None))
    for name, descale in zip("qkv", descales, strict=True):
        if descale is not None:
            ensure_tensor(f"{name}_descale", descale)
            if descale.dtype != torch.float32 or descale.dim() != 2:
                got = f"{descale.dtype} {list(descale.shape)}"
                raise ValueError(f"expected {name}_descale to be float32 (batch, KV heads), got {got}")
    of_q, of_k, of_v = descales
    if is_fp8(q):
        # Only tokens that are stored as they are do not notice that q's descale joins the keys'.
        if (new_k := options.get("new_k")) is not None and not is_fp8(new_k):
            raise TypeError(f"expected k to be {q.dtype} like q, got {getattr(new_k, 'dtype', type(new_k).__name__)}")
        q, of_k = q.bfloat16(), of_k if of_q is None else of_q if of_k is None else of_q * of_k
    if of_v is None and of_k is not None:
        # Values that are a view of the keys would take the keys' scale.
        of_v = of_k.new_ones(())
    tables = {name: options[name].float() for name in ("cos", "sin") if is_fp8(options.get(name))}
    return q, {**options, **tables, "k_scale": of_k, "v_scale": of_v}
