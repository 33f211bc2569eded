"""Our kernels in place of torch's flash-attention operators, for `activate_flash_attention_impl("undivided")`."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _torch
from ._attention import attention, attention_backward, attention_varlen_backward
from ._handover import obstacle, warn_once
from ._packed import attend_pages, attend_used


class Activation:
    """Overrides the operators until it is removed."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        for device, kernels in KERNELS.items():
            for name, (kernel, query) in kernels.items():
                if hasattr(torch.ops.aten, name):
                    self._override(name, device, kernel, query)
        # On Hopper torch tries cuDNN first, and would never reach these operators.
        self._had_cudnn = torch.backends.cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
        torch.backends.cuda.enable_cudnn_sdp(False)

    def _override(self, name: str, device: str, kernel: Callable[..., Any], query: int) -> None:
        own: Any = torch.library.get_kernel(f"aten::{name}", device)

        def either(keys: object, *arguments: Any, **keywords: Any) -> Any:
            q, k, v = arguments[query : query + 3]
            if reason := obstacle(q, k, v, None):
                warn_once(reason)
                return own.call_boxed(keys, *arguments, **keywords)
            # torch's own formulas differentiate these operators.
            with torch.no_grad():
                return kernel(*arguments, **keywords)

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            self._library.impl(name, either, device, with_keyset=True)  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        self._library._destroy()  # type: ignore[no-untyped-call]
        torch.backends.cuda.enable_cudnn_sdp(self._had_cudnn)


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    seqused_k: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> tuple[Tensor, ...]:
    if return_debug_mask:
        raise ValueError("return_debug_mask is True, but undivided keeps no weights; False would fit")
    if cum_seq_q is None and (seqused_k is not None or block_table is not None):
        raise ValueError("seqused_k and block_table apply only to packed sequences; give cum_seq_q")
    state = _torch.draw_seed(query).repeat(2) if dropout_p else query.new_empty(2, dtype=torch.int64)
    options = _options(dropout_p, state, is_causal, scale, window_size_left, window_size_right)
    options.update(alibi=alibi_slopes, return_lse=True)
    if cum_seq_q is None:
        out, lse = attention(query, key, value, **options)
    elif block_table is not None:
        options["batch_invariant"] = bool(num_splits)
        out, lse = attend_pages(query, key, value, cum_seq_q, cum_seq_k, seqused_k, block_table, options)
    else:
        out, lse = attend_used(query, key, value, cum_seq_q, cum_seq_k, None, seqused_k, options)
    return out, lse, state.view(torch.uint64), query.new_empty((), dtype=torch.uint64), query.new_empty(0)


def _forward_into(out: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    found, lse, *_ = _forward(*arguments, **keywords)
    out.copy_(found)
    return lse


def _backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    cum_seq_q: Tensor | None,
    cum_seq_k: Tensor,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    state: Tensor,
    unused: Tensor,
    *,
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    grad_logsumexp: Tensor | None = None,
) -> tuple[Tensor, ...]:
    options = _options(dropout_p, state, is_causal, scale, window_size_left, window_size_right)
    options.update(grad_lse=grad_logsumexp, deterministic=torch.are_deterministic_algorithms_enabled())
    if cum_seq_q is None:
        return tuple(attention_backward(grad, query, key, value, out, lse, **options))
    return tuple(attention_varlen_backward(grad, query, key, value, out, lse, cum_seq_q, cum_seq_k, **options))


def _options(dropout: float, state: Tensor, causal: bool, scale: float | None, *window: int | None) -> dict[str, Any]:
    seed = state.view(torch.int64)[:1] if dropout else None
    return {"dropout": dropout, "seed": seed, "causal": causal, "scale": scale, "window": window}


def _heads_first_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    lengths = query.shape[2], key.shape[2]
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    out, lse, *rest = _forward(q, k, v, None, None, *lengths, dropout_p, is_causal, return_debug_mask, scale=scale)
    return out.transpose(1, 2), lse, None, None, *lengths, *rest


def _heads_first_backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    tensors = [x.transpose(1, 2) for x in arguments[:5]]
    return tuple(x.transpose(1, 2) for x in _backward(*tensors, *arguments[5:], scale=scale))


def _cpu_options(dropout: float, causal: bool, attn_mask: Tensor | None, scale: float | None) -> dict[str, Any]:
    if dropout:
        raise ValueError(f"dropout_p is {dropout}, but this operator has no place for a seed; 0 would fit")
    return {"layout": "bhsd", "causal": "top_left" if causal else False, "bias": attn_mask, "scale": scale}


def _tokens_first(tensor: Tensor) -> Tensor:
    """The strides that compiled code expects of the CPU's operators."""
    return tensor.transpose(1, 2).contiguous().transpose(1, 2)


def _cpu_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    options = _cpu_options(dropout_p, is_causal, attn_mask, scale)
    out, lse = attention(query, key, value, return_lse=True, **options)
    return out, _tokens_first(lse)


def _cpu_backward(*arguments: Any, attn_mask: Tensor | None = None, scale: float | None = None) -> tuple[Tensor, ...]:
    *tensors, dropout_p, is_causal = arguments
    return tuple(
        map(_tokens_first, attention_backward(*tensors, **_cpu_options(dropout_p, is_causal, attn_mask, scale)))
    )


# Each kernel, and where the query is among its arguments.
KERNELS: dict[str, dict[str, tuple[Callable[..., Any], int]]] = {
    "CUDA": {
        "_flash_attention_forward": (_forward, 0),
        "_flash_attention_forward_no_dropout_inplace": (_forward_into, 1),
        "_flash_attention_backward": (_backward, 1),
        "_scaled_dot_product_flash_attention": (_heads_first_forward, 0),
        "_scaled_dot_product_flash_attention_backward": (_heads_first_backward, 1),
    },
    "CPU": {
        "_scaled_dot_product_flash_attention_for_cpu": (_cpu_forward, 0),
        "_scaled_dot_product_flash_attention_for_cpu_backward": (_cpu_backward, 1),
    },
}
