"""The peers for attention over a KV cache.

None of them reads pages, so each gets a contiguous copy of a paged cache, made before the timing. None takes
16-bit queries beside an FP8 cache, so they sit those workloads out.
"""

from __future__ import annotations

import functools
import importlib
import itertools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from .._cached import attention_cached
from .attention import Attend, only
from .implementation import Job, Kernel


def _is_uniform(job: Job) -> bool:
    return len(set(job.workload.kv_lengths)) == len(set(job.workload.lengths)) == 1


def _in_order(job: Job, cache: Tensor) -> Tensor:
    """The keys in use: (batch, keys, heads, dim) if all sequences are alike, and else (tokens, heads, dim)."""
    pages, lengths = job.shared("pages"), job.workload.kv_lengths
    if _is_uniform(job):
        return cache if pages is None else cache[pages].flatten(1, 2)[:, : lengths[0]]
    rows = cache if pages is None else (cache[row[row >= 0]].flatten(0, 1) for row in pages)
    return torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)])


def _on_copies(job: Job, attend: Attend) -> Kernel | None:
    if job.shared("k_scale") is not None:
        return None
    names, shape = ("k",) if job.workload.latent else ("k", "v"), job.results[0][0]
    copies = {cache.data_ptr(): _in_order(job, cache) for name in names for cache in job.copies(name)}

    def call(q: Tensor, *caches: Tensor) -> Tensor:
        k, v = copies[caches[0].data_ptr()], copies[caches[-1].data_ptr()][..., : shape[-1]]
        return attend(q if _is_uniform(job) else q.flatten(0, -3), k, v).view(shape)

    return Kernel(call, inputs=("q", *names))


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    queries, keys = q.shape[1], k.shape[1]
    if queries == k.shape[2] == 1:
        # MQA: treat the heads as queries. With MLA's dims, torch would otherwise copy the cache for each head.
        return scaled_dot_product_attention(q, k.transpose(1, 2), v.transpose(1, 2))
    mask = None if queries == 1 else q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, mask, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


def sdpa_backend(backend: SDPBackend, job: Job) -> Kernel | None:
    if not _is_uniform(job) or job.workload.seq_len > 1 or job.workload.latent:
        return None
    kernel = _on_copies(job, _sdpa)
    return kernel and kernel._replace(context=functools.partial(only, backend))


def torch_on_cpu(job: Job) -> Kernel | None:
    def one_by_one(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        counts = (job.workload.lengths, job.workload.kv_lengths, job.workload.kv_lengths)
        parts = [torch.split(x[None], lengths, 1) for x, lengths in zip((q, k, v), counts, strict=True)]
        return torch.cat([_sdpa(*inputs)[0] for inputs in zip(*parts, strict=True)])

    return _on_copies(job, _sdpa if _is_uniform(job) else one_by_one)


def fa3(job: Job) -> Kernel | None:
    workload, library = job.workload, importlib.import_module("fa3_fwd_interface")
    if workload.dtype != "bfloat16" or workload.head_dim > 256:
        raise NotImplementedError("this build takes only bfloat16, and head dims up to 256")
    # With 0 it picks the splits itself.
    options = {"causal": workload.seq_len > 1, "num_splits": 0}
    if _is_uniform(job):
        return _on_copies(job, functools.partial(library.flash_attn_func, **options))
    lists = ([0, *itertools.accumulate(counts)] for counts in (workload.lengths, workload.kv_lengths))
    offsets = [torch.tensor(each, dtype=torch.int32, device=job.device) for each in lists]
    sequences = (*offsets, workload.seq_len, workload.kv_len)
    return _on_copies(job, lambda q, k, v: library.flash_attn_varlen_func(q, k, v, *sequences, **options))


def ours_from_python(job: Job) -> Kernel:
    workload, lengths, pages, offsets = job.workload, *map(job.shared, ("lengths", "pages", "cu_seqlens_q"))
    k_scale, v_scale = job.shared("k_scale"), job.shared("v_scale")

    def call(q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
        v = k[..., : workload.value_dim] if v is None else v
        return attention_cached(
            q, k, v, lengths, pages=pages, cu_seqlens_q=offsets, k_scale=k_scale, v_scale=v_scale, causal=True
        )

    return Kernel(call, inputs=("q", "k") if workload.latent else ("q", "k", "v"))


KERNELS: dict[str, Callable[[Job], Kernel | None]] = {
    "torch": torch_on_cpu,
    "fa2": functools.partial(sdpa_backend, SDPBackend.FLASH_ATTENTION),
    "cudnn": functools.partial(sdpa_backend, SDPBackend.CUDNN_ATTENTION),
    "fa3": fa3,
    "undivided-python": ours_from_python,
}
