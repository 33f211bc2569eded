"""`gen`, `ref` and `cmp` for attention on (batch, tokens, heads, dim)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._attention import attention, visible_keys
from ._helpers import WORKLOAD, Source, default_device, large_scores, reference, sizes
from ._rule import Comparison

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "flux_workloads", "gen_inputs", "gen_qkv", "ref_impl", "ref_math", "workloads"]


class _Inputs(tuple["Tensor", ...]):
    """q, k and v, which remember their workload for a `ref` that is called outside `run`."""

    workload: Mapping[str, Any]


def gen_qkv(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """q, k and v: normal values times an integer from 1 to 4.

    `wl` has batch, seq_len, heads and head_dim. It may have kv_len, kv_heads, value_dim, causal and window, which mean
    what they do in a file of workloads, and dtype ("bfloat16"), device and seed (0).
    """
    batch, queries, heads, dim = sizes(wl, "batch", "seq_len", "heads", "head_dim")
    usual = {"kv_len": queries, "kv_heads": heads, "value_dim": dim}
    keys, kv_heads, value_dim = (size if wl.get(key) is None else wl[key] for key, size in usual.items())
    if kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"expected kv_heads to divide the {heads} heads, got {kv_heads}")
    source = Source(wl)
    shapes = (batch, queries, heads, dim), (batch, keys, kv_heads, dim), (batch, keys, kv_heads, value_dim)
    inputs = _Inputs(source.normal(*shape) * source.integers(1, 5, *shape) for shape in shapes)
    inputs.workload = dict(wl)
    return inputs


def _mask(inputs: Sequence[Tensor]) -> tuple[bool, int | None]:
    """The workload's `causal` and `window`."""
    workload = getattr(inputs, "workload", None) or WORKLOAD.get() or {}
    causal, window, layout = workload.get("causal") or False, workload.get("window"), workload.get("layout") or "bshd"
    if causal not in (False, True):
        raise ValueError(f"expected True or False for causal, got {causal!r}")
    if window is not None and (isinstance(window, bool) or not isinstance(window, int) or window < 0):
        raise ValueError(f"expected a window of 0 or more keys before a query's own, got {window!r}")
    others = [key for key in ("document", "lengths", "kv_lengths", "bias") if workload.get(key)]
    if others := others + ["layout"] * (str(layout).lower() != "bshd"):
        raise ValueError(f"lab.attn does not take the workload's {', '.join(others)}; lab.bench does, from a TOML file")
    return bool(causal), window


def _work(inputs: Sequence[Tensor]) -> dict[str, int]:
    (q, k, v), mask = inputs, _mask(inputs)
    batch, queries, heads, dim = q.shape
    pairs = batch * heads * sum(len(visible_keys(query, queries, k.shape[1], *mask)) for query in range(queries))
    moved = q.nbytes + k.nbytes + v.nbytes + batch * queries * heads * v.shape[3] * q.itemsize
    return {"flops": 2 * pairs * (dim + v.shape[3]), "bytes": moved}


@reference(_work, large_scores)
def ref_math(inputs: Sequence[Tensor]) -> Tensor:
    """Attention in f64, with the workload's mask, rounded to q's type."""
    q, k, v = inputs
    return attention(q, k, v, "bshd", *_mask(inputs))


cmp_allclose = Comparison("attention_f64", 2e-2, 2e-2, bounds=True, large=large_scores)


def flux_workloads(dtype: str = "bfloat16", device: str | None = None) -> Iterator[dict[str, Any]]:
    """Flux's attention over 4096 tokens of an image and some of a text."""
    for text in (128, 256, 320, 384, 448, 512):
        shape = {"batch": 1, "seq_len": 4096 + text, "heads": 24, "head_dim": 128}
        yield {"name": f"flux_L{text}", **shape, "dtype": dtype, "device": device or default_device(), "seed": 0}


# The names in later revisions of kernels-benchmark-tools.
gen_inputs, ref_impl, workloads = gen_qkv, ref_math, flux_workloads
