"""flash-attn's arguments as ours, and our results as its."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from .._attention import attention, attention_varlen
from .._dropin.varlen import attend_pages, attend_used
from .._torch import ensure_tensor
from ..ops._attention import train
from ._lse import as_theirs, is_shifted
from ._probabilities import dense_probs, packed_probs

Options = dict[str, Any]
Offsets = tuple[Tensor, Tensor]
# No union, which torch 2.8 cannot compile.
_INTEGERS = int, torch.SymInt


def options_of(
    keys: object,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: Any,
    softcap: float | None,
    alibi_slopes: Tensor | None,
    deterministic: bool,
) -> Options:
    """The keywords of `attention`, of which those that are off are left out, to save time.

    `keys` is the most keys of a sequence, or the dense k, or anything else if that is not known.
    """
    options: Options = {"scale": softmax_scale, "causal": bool(causal)}
    if softmax_scale is not None and type(softmax_scale) is not float:
        options["scale"] = _number(softmax_scale)
    if type(window_size) is not tuple or window_size != (-1, -1):
        if not hasattr(window_size, "__len__") or len(window_size) != 2:
            raise TypeError(f"expected window_size to be a pair (left, right), got {window_size!r}")
        keys = keys.shape[1] if isinstance(keys, Tensor) and keys.dim() == 4 else keys
        if (window := (_side(window_size[0], keys), _side(window_size[1], keys))) != (-1, -1):
            options["window"] = window
    if softcap is not None and not softcap <= 0:
        options["softcap"] = _number(softcap)
    if alibi_slopes is not None:
        ensure_tensor("alibi_slopes", alibi_slopes)
        options["alibi"] = alibi_slopes.detach()
    if dropout_p:
        options["dropout"] = _number(dropout_p)
    if deterministic:
        options["deterministic"] = True
    return options


def _number(value: Any) -> Any:
    """torch's operators, and so flash-attn, take a tensor of one element for a number."""
    return value.item() if isinstance(value, Tensor) else value


def _side(side: Any, keys: object) -> int:
    """flash-attn takes a side as long as the keys as unbounded, even where there are more queries than keys."""
    side = side if side is None or isinstance(side, _INTEGERS) else operator.index(side)
    is_long = side is not None and isinstance(keys, _INTEGERS) and side >= keys
    return -1 if side is None or side < 0 or is_long else side


def refuse(**unused: tuple[object, object]) -> None:
    """Each keyword is an option that undivided lacks: what came, and what turns it off."""
    for name, (value, off) in unused.items():
        if value is not off and (off is None or value != off):
            came = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"expected {name}={off!r}, since undivided does not have this option, got {came}")


def fill(name: str, target: Tensor, values: Tensor) -> Tensor:
    """`copy_`, but it does not broadcast."""
    ensure_tensor(name, target)
    if target.shape != values.shape:
        raise ValueError(f"expected {name} of shape {list(values.shape)}, got {list(target.shape)}")
    return target.copy_(values)


def fill_gradients(targets: Iterable[Tensor | None], gradients: Iterable[Tensor]) -> list[Tensor]:
    """dq, dk and dv, in their targets if they have any, and an empty tensor where flash-attn returns its scratch."""
    with torch.no_grad():
        named = zip(("dq", "dk", "dv"), targets, gradients, strict=True)
        filled = [gradient if target is None else fill(name, target, gradient) for name, target, gradient in named]
    return [*filled, filled[0].new_empty(0, dtype=torch.float32)]


def with_unit_stride(out: Tensor) -> Tensor:
    """flash-attn 2's output has q's stride order too, unless that is not dense along the last axis."""
    return out if out.stride(-1) == 1 else out.contiguous()


def draw_state(q: Tensor, options: Options) -> Tensor:
    """`rng_state`, whose first half becomes the seed in `options`."""
    ensure_tensor("q", q)
    if not options.get("dropout"):
        return q.new_empty(2, dtype=torch.int64)
    options["seed"] = _torch.draw_seed(q)
    return torch.cat([options["seed"], torch.zeros_like(options["seed"])])


def dense(q: Tensor, k: Tensor, v: Tensor, options: Options, return_attn_probs: bool) -> Any:
    """What `flash_attn_func` returns."""
    if return_attn_probs:
        return dense_results(q, k, v, options, True)[:3]
    # With only the scale and `causal`, our keywords are `_native`'s options, and a training call can save host time.
    if len(options) == 2 and _torch.eager_route(q, k, v) == "training":
        return with_unit_stride(train(q, k, v, options)[0])  # type: ignore[arg-type]
    return with_unit_stride(attention(q, k, v, **options))


def dense_results(q: Tensor, k: Tensor, v: Tensor, options: Options, wants_probs: bool) -> tuple[Tensor, ...]:
    """The output, the LSE, `S_dmask` and `rng_state`."""
    state = draw_state(q, options)
    out, lse = attention(q, k, v, return_lse=True, **options)
    probs = dense_probs(q, k, options) if wants_probs and options.get("dropout") else q.new_empty(0)
    return with_unit_stride(out), as_theirs(lse, options, k.shape[1]), probs, state


def packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Offsets,
    longest: tuple[Any, Any],
    options: Options,
    return_attn_probs: bool,
    block_table: Tensor | None,
) -> Any:
    """What `flash_attn_varlen_func` returns."""
    if return_attn_probs:
        return packed_results(q, k, v, offsets, longest, options, True, block_table)[:3]
    if block_table is None:
        return with_unit_stride(attention_varlen(q, k, v, *offsets, **options))
    return with_unit_stride(attend_pages(q, k, v, *offsets, None, block_table, options))


def packed_results(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Offsets,
    longest: tuple[Any, Any],
    options: Options,
    wants_probs: bool,
    block_table: Tensor | None,
    seqused_k: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`dense_results` for packed sequences."""
    state = draw_state(q, options)
    if block_table is None:
        out, lse = attend_used(q, k, v, *offsets, None, seqused_k, {**options, "return_lse": True})
    else:
        out, lse = attend_pages(q, k, v, *offsets, seqused_k, block_table, {**options, "return_lse": True})
    probs = q.new_empty(0)
    if wants_probs and options.get("dropout"):
        refuse(seqused_k=(seqused_k, None))
        probs = packed_probs(q, k, offsets, longest, options)
    keys = 0 if not is_shifted(options) else offsets[1].diff() if seqused_k is None else seqused_k
    return with_unit_stride(out), as_theirs(lse, options, keys, offsets[0]), probs, state


def unpacked(name: str, tensor: Tensor, rank: int, parts: int) -> tuple[Tensor, ...]:
    ensure_tensor(name, tensor)
    if tensor.dim() != rank or tensor.shape[-3] != parts:
        tokens = "batch, sequence" if rank == 5 else "tokens"
        raise ValueError(f"expected {name} of shape ({tokens}, {parts}, heads, dim), got {list(tensor.shape)}")
    return tensor.unbind(-3)
