"""Times a causal prompt through `attention_cached`, beside the same prompt through `attention`.

python benchmarks/prefill.py [TOKENS]
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import torch
import undivided

HEADS, KV_HEADS, DIM = 32, 8, 128
REST_SECONDS, ROUNDS, CALLS = 0.03, 7, 3


def microseconds(work: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    time.sleep(REST_SECONDS)
    # The host gets ahead of the GPU meanwhile.
    torch.cuda._sleep(3_000_000)
    start.record()
    for _ in range(CALLS):
        work()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) * 1000 / CALLS


def workloads(tokens: int) -> dict[str, Callable[[], torch.Tensor]]:
    """Each cached call appends the prompt to an empty cache, and that counts in its time."""
    q, k, v = (torch.randn(1, tokens, n, DIM, device="cuda").bfloat16() for n in (HEADS, KV_HEADS, KV_HEADS))
    found = {"attention": partial(undivided.attention, q, k, v, causal=True)}
    lengths = torch.zeros(1, dtype=torch.int32, device="cuda")
    for page_size in None, 256, 16:
        count = -(-tokens // (page_size or tokens))
        caches = [k.new_empty(count, page_size or tokens, KV_HEADS, DIM) for _ in range(2)]
        pages = torch.randperm(count, device="cuda").int()[None] if page_size else None
        cached = partial(undivided.attention_cached, q, *caches, lengths, pages=pages, new_k=k, new_v=v, causal=True)
        name = f"pages of {page_size}" if page_size else "contiguous"
        found |= {name: cached, f"{name}, batch_invariant": partial(cached, batch_invariant=True)}
    return found


def main() -> None:
    calls = workloads(int(sys.argv[1]) if len(sys.argv) > 1 else 8192)
    for work in calls.values():
        torch.testing.assert_close(work(), calls["attention"](), rtol=2e-2, atol=2e-2)
    rounds = [[microseconds(work) for work in calls.values()] for _ in range(ROUNDS)]
    times = [statistics.median(samples) for samples in zip(*rounds, strict=True)]
    for name, taken in zip(calls, times, strict=True):
        print(f"{name:32} {taken:8.0f} µs {times[0] / taken:6.2f}× the speed of attention")


if __name__ == "__main__":
    main()
