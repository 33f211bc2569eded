"""`gen`, `ref` and `cmp` for attention without a mask, on (batch, tokens, heads, dim)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._drawing import counting, default_device, normal, sizes
from ._tensors import allclose

if TYPE_CHECKING:
    from torch import Tensor

__all__ = ["cmp_allclose", "flux_workloads", "gen_inputs", "gen_qkv", "ref_impl", "ref_math", "workloads"]

#: The most scores that the reference holds at a time, unless one head has more.
_SCORES = 1 << 27


def gen_qkv(wl: Mapping[str, Any]) -> tuple[Tensor, ...]:
    """q, k and v: normal values times an integer from 1 to 4.

    `wl` has batch, seq_len, heads and head_dim, and may have dtype ("bfloat16"), device and seed (0).
    """
    return normal(wl, [sizes(wl, "batch", "seq_len", "heads", "head_dim")] * 3, "bfloat16", spiky=True)


def _work(inputs: Sequence[Tensor]) -> dict[str, int]:
    q, k, v = inputs
    rows = q.shape[:3].numel()
    moved = q.nbytes + k.nbytes + v.nbytes + rows * v.shape[3] * q.itemsize
    return {"flops": 2 * rows * k.shape[1] * (q.shape[3] + v.shape[3]), "bytes": moved}


@counting(_work)
def ref_math(inputs: Sequence[Tensor]) -> Tensor:
    """torch's math SDPA in f32, rounded to q's type."""
    import torch
    from torch.nn.attention import SDPBackend, sdpa_kernel

    q, k, _ = inputs
    heads = max(1, _SCORES // max(1, q.shape[0] * q.shape[1] * k.shape[1]))
    parts = zip(*(torch.split(x.float().transpose(1, 2), heads, 1) for x in inputs), strict=True)
    with sdpa_kernel(SDPBackend.MATH):
        out = torch.cat([torch.nn.functional.scaled_dot_product_attention(*part) for part in parts], 1)
    return out.transpose(1, 2).contiguous().to(q.dtype)


def cmp_allclose(out: Any, ref: Any, rtol: float = 2e-2, atol: float = 2e-2) -> dict[str, Any]:
    """`allclose`, whose absolute tolerance shrinks with small values."""
    return allclose(out, ref, rtol, atol) | {"ref": "sdpa_math_fp32"}


def flux_workloads(dtype: str = "bfloat16") -> Iterator[dict[str, Any]]:
    """Flux's attention over 4096 tokens of an image and some of a text."""
    for text in (128, 256, 320, 384, 448, 512):
        shape = {"batch": 1, "seq_len": 4096 + text, "heads": 24, "head_dim": 128}
        yield {"name": f"flux_L{text}", **shape, "dtype": dtype, "device": default_device(), "seed": 0}


# The names in later revisions of kernels-benchmark-tools.
gen_inputs, ref_impl, workloads = gen_qkv, ref_math, flux_workloads
