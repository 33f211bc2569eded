"""The peers for attention.

A peer returns None for a kind of workload that it is not meant for, and raises NotImplementedError for one that it
cannot run.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from .._attention import attention, attention_varlen
from .._flex import flex_attention
from . import functions
from .implementation import Job, Kernel

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def _in_layout(layout: str, job: Job, attend: Attend) -> Attend:
    """Adapts `attend`, which takes `layout`, to the workload's layout, without a copy."""
    if job.workload.layout == layout:
        return attend
    if layout == "thd":
        return lambda q, k, v: torch.unflatten(
            attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)), 0, q.shape[:2]
        )
    return lambda q, k, v: attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


def _sequences(job: Job) -> tuple[Tensor | None, Tensor | None, int, int]:
    """cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k."""
    longest = [job.workload.document or length for length in (job.workload.seq_len, job.workload.kv_len)]
    return job.shared("cu_seqlens_q"), job.shared("cu_seqlens_k"), longest[0], longest[1]


def _is_packed(job: Job) -> bool:
    return bool(job.workload.lengths or job.workload.document)


def _is_gqa(job: Job) -> bool:
    return bool(job.workload.heads != job.workload.kv_heads)


def _has_function(job: Job) -> bool:
    return hasattr(job.workload, "function")


def _without_functions(peer: Callable[[Job], Kernel | None]) -> Callable[[Job], Kernel | None]:
    return lambda job: None if _has_function(job) else peer(job)


def _sdpa(job: Job) -> Attend:
    mask = job.shared("bias" if job.workload.bias else "mask")
    causal, grouped = job.workload.causal and job.shared("mask") is None, _is_gqa(job)
    lengths = job.workload.lengths or [job.workload.seq_len, job.workload.kv_len]
    if causal and (mask is not None or lengths[0] != lengths[1]):
        raise NotImplementedError("its causal mask takes no bias, and starts at the first key")
    return functools.partial(scaled_dot_product_attention, attn_mask=mask, is_causal=causal, enable_gqa=grouped)


@contextlib.contextmanager
def only(backend: SDPBackend) -> Iterator[None]:
    try:
        with sdpa_kernel(backend):
            yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("No available kernel", "No viable backend")):
            raise
        raise NotImplementedError("torch has no such kernel for this workload") from None


def sdpa_backend(backend: SDPBackend, job: Job) -> Kernel | None:
    if job.workload.lengths:
        return None
    return Kernel(_in_layout("bhsd", job, _sdpa(job)), functools.partial(only, backend))


def torch_on_cpu(job: Job) -> Kernel | None:
    if job.device.type != "cpu":
        return None
    attend, lengths = _sdpa(job), job.workload.lengths
    if not lengths:
        return Kernel(_in_layout("bhsd", job, attend))

    def one_by_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = [torch.split(x.transpose(0, 1)[None], lengths[side], 2) for x, side in ((q, 0), (k, 1), (v, 1))]
        return torch.cat([attend(*inputs)[0].transpose(0, 1) for inputs in zip(*parts, strict=True)])

    return Kernel(one_by_one)


def fa3(job: Job) -> Kernel | None:
    workload, library = job.workload, importlib.import_module("fa3_fwd_interface")
    if job.backward:
        return None
    if workload.dtype != "bfloat16" or workload.window is not None or workload.bias:
        raise NotImplementedError("this build takes only bfloat16, and no window or bias")
    if not _is_packed(job):
        return Kernel(_in_layout("bshd", job, functools.partial(library.flash_attn_func, causal=workload.causal)))
    sequences, attend = _sequences(job), functools.partial(library.flash_attn_varlen_func, causal=workload.causal)
    return Kernel(_in_layout("thd", job, lambda q, k, v: attend(q, k, v, *sequences)))


def varlen(job: Job) -> Kernel | None:
    workload = job.workload
    if not _is_packed(job) and workload.window is None:
        return None
    if workload.head_dim != workload.value_dim:
        raise NotImplementedError("it needs equal head dims")
    attend, sequences = importlib.import_module("torch.nn.attention.varlen").varlen_attn, _sequences(job)
    left = -1 if workload.window is None else workload.window
    options: dict[str, Any] = {"window_size": (left, 0 if workload.causal else -1)}
    if "enable_gqa" in inspect.signature(attend).parameters:
        options["enable_gqa"] = _is_gqa(job)
    return Kernel(_in_layout("thd", job, lambda q, k, v: attend(q, k, v, *sequences, **options)))


def flex(job: Job) -> Kernel | None:
    workload, library = job.workload, importlib.import_module("torch.nn.attention.flex_attention")
    causal, window, document = workload.causal, workload.window, workload.document
    if window is None and document is None and not _has_function(job):
        return None

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        near = query - key <= window if document is None else query // document == key // document
        seen: Tensor = near & (key <= query) if causal else near
        return seen

    # The backward pass runs many times on one graph, so it may not overwrite what the forward pass saved.
    importlib.import_module("torch._functorch.config").donated_buffer = False  # type: ignore[attr-defined]
    if _has_function(job):
        options = functions.keywords(job)
    else:
        options = {
            "block_mask": library.create_block_mask(sees, None, None, workload.seq_len, workload.kv_len, job.device)
        }
    _lift_recompile_limit()
    attend = torch.compile(library.flex_attention, dynamic=False)
    return Kernel(_in_layout("bhsd", job, functools.partial(attend, **options, enable_gqa=_is_gqa(job))))


def _lift_recompile_limit() -> None:
    """Each workload is compiled anew. Beyond the limit, torch would run it eagerly."""
    config: Any = importlib.import_module("torch._dynamo.config")
    config.cache_size_limit = config.accumulated_cache_size_limit


def compiled_flash(mode: str, job: Job) -> Kernel | None:
    """The baselines of kernels-benchmarks' flux: flash SDPA with its copies to and from (batch, heads, tokens, dim)."""
    if job.backward or job.workload.layout != "bshd" or job.workload.document:
        return None
    attend = _sdpa(job)

    def transposed(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            out = attend(*(x.transpose(1, 2).contiguous() for x in (q, k, v)))
        return out.transpose(1, 2).contiguous()

    _lift_recompile_limit()
    return Kernel(torch.compile(transposed, mode=mode, fullgraph=True, dynamic=False))


def ours_from_python(job: Job) -> Kernel:
    workload = job.workload
    if _has_function(job):
        attend = functools.partial(flex_attention, **functions.keywords(job), enable_gqa=_is_gqa(job))
        return Kernel(_in_layout("bhsd", job, attend))
    options = {"causal": workload.causal, "window": None if workload.window is None else (workload.window, -1)}
    options["precision"] = getattr(workload, "precision", None)
    if not _is_packed(job):
        options |= {"layout": workload.layout, "bias": job.shared("bias")}
        return Kernel(functools.partial(attention, **options))
    options |= {"cu_seqlens_q": job.shared("cu_seqlens_q"), "cu_seqlens_k": job.shared("cu_seqlens_k")}
    return Kernel(_in_layout("thd", job, functools.partial(attention_varlen, **options)))


_PLAIN: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": torch_on_cpu,
    "fa2": functools.partial(sdpa_backend, SDPBackend.FLASH_ATTENTION),
    "cudnn": functools.partial(sdpa_backend, SDPBackend.CUDNN_ATTENTION),
    "efficient": functools.partial(sdpa_backend, SDPBackend.EFFICIENT_ATTENTION),
    "fa3": fa3,
    "varlen": varlen,
    "torch_flash_compiled_default": functools.partial(compiled_flash, "default"),
    # The lab's graph takes the place of this mode's own.
    "torch_flash_compiled_max_autotune": functools.partial(compiled_flash, "max-autotune-no-cudagraphs"),
}
KERNELS = {name: _without_functions(peer) for name, peer in _PLAIN.items()}
KERNELS |= {"flex": flex, "undivided-python": ours_from_python}
