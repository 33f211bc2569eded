"""Every deterministic kernel gives the same bits again and again, whatever else the device is doing."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import undivided
from support import int32

pytestmark = pytest.mark.gpu
REPEATS = 1000


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def forward(*shape, dtype=torch.bfloat16, **options):
    return partial(undivided.attention, *random(3, *shape, dtype=dtype), return_lse=True, **options)


def backward(*shape, key_heads, dtype=torch.bfloat16, key_mean=0, **options):
    (q, grad), (k, v) = random(2, *shape, dtype=dtype), random(2, *shape[:2], key_heads, shape[3], dtype=dtype)
    k = k + key_mean
    out, lse = undivided.attention(q, k, v, return_lse=True, **options)
    return partial(undivided.attention_backward, grad, q, k, v, out, lse, deterministic=True, **options)


def packed():
    offsets = int32([0, 5, 5, 700, 1500, 1501, 3000], "cuda")
    return partial(undivided.attention_varlen, *random(3, 3000, 16, 64), offsets, offsets, causal=True)


def cached(lengths, heads, key_heads, dim, value_dim):
    q, cache = random(len(lengths), 1, heads, dim), random(len(lengths), max(lengths), key_heads, dim)
    return partial(undivided.attention_cached, q, cache, cache[..., :value_dim], int32(lengths, "cuda"))


def prefill(queries, lengths, capacity, heads, key_heads, dim, appends):
    q, (k, v) = random(len(lengths), queries, heads, dim), random(2, len(lengths), capacity, key_heads, dim)
    new = {"new_k": q, "new_v": random(*q.shape)} if appends else {}
    return partial(undivided.attention_cached, q, k, v, int32(lengths, "cuda"), causal=True, **new)


def product(rows, inner, columns, dtype=torch.bfloat16):
    return partial(undivided.linear, random(rows, inner, dtype=dtype), random(columns, inner, dtype=dtype))


# Through torch's streams, graphs and allocator. The Rust test `repeats` has every kernel and schedule.
CALLS = {
    "shared waves": lambda: forward(1, 1536, 24, 128),
    "tickets": lambda: forward(1, 1500, 24, 64, causal=True),
    "packed": packed,
    "mma forward": lambda: forward(1, 600, 8, 64, dtype=torch.float32),
    "backward": lambda: backward(1, 1100, 16, 128, key_heads=16, causal=True),
    "backward in parts": lambda: backward(1, 256, 32, 128, key_heads=2),
    # With such keys dq's terms cancel, so the order of their sum shows in 16 bits.
    "ordered dq": lambda: backward(2, 5001, 12, 64, key_heads=6, key_mean=64),
    "ordered dq in two panels": lambda: backward(2, 5001, 13, 128, key_heads=13, key_mean=64),
    "ordered dq, causal": lambda: backward(2, 8101, 13, 128, key_heads=13, key_mean=64, causal=True),
    "mma backward": lambda: backward(1, 300, 8, 64, key_heads=2, dtype=torch.float32),
    "split cache": lambda: cached([9000, 3, 700], 32, 8, 128, 128),
    "latent cache": lambda: cached([3000, 100], 16, 1, 576, 512),
    "prompt": lambda: prefill(2048, [0], 2048, 8, 8, 64, appends=True),
    "chunks": lambda: prefill(100, [5000, 17, 2000], 5000, 16, 2, 128, appends=False),
    "product": lambda: product(2048, 1024, 4096),
    "split product": lambda: product(128, 16384, 256),
    "weight gradient": lambda: partial(undivided.matmul, random(3001, 2040).T, random(3001, 2552)),
    # With one k-block the producer fills the queue of work tiles, and refills a stage the moment that it is released.
    "shallow product": lambda: partial(undivided.matmul, random(38, 11008).T, random(38, 11232)),
    "few rows": lambda: product(4, 4096, 4096),
    "mma product": lambda: product(500, 700, 900, torch.float32),
    "short rows": lambda: partial(undivided.softmax, random(3000, 1000)),
    "long rows": lambda: partial(undivided.softmax, random(200, 100_000)),
    "few long rows": lambda: partial(undivided.softmax, random(2, 3_000_000)),
}


@pytest.fixture(params=CALLS)
def count_mismatches(request):
    """Adds to a counter on the device whether the call's results differ from its first ones."""
    call = CALLS[request.param]()

    def results():
        found = call()
        return found if isinstance(found, tuple) else (found,)

    expected = results()
    assert all(x.isfinite().all() for x in expected)
    return lambda counter: [counter.add_((x != y).any()) for x, y in zip(results(), expected, strict=True)]


def new_counter():
    counter = torch.zeros((), device="cuda", dtype=torch.int64)
    torch.cuda.synchronize()
    return counter


@contextlib.contextmanager
def a_busy_stream():
    """Takes some multiprocessors, or all, for varying times."""
    done, matrix, stream = threading.Event(), random(2048, 2048), torch.cuda.Stream()

    def work():
        with torch.cuda.stream(stream):
            while not done.is_set():
                for rows in (2048, 128, 1024, 384):
                    matrix[:rows] @ matrix
                stream.synchronize()

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        try:
            yield
        finally:
            done.set()
        running.result()


def test_beside_a_busy_stream(count_mismatches):
    counter = new_counter()
    with a_busy_stream():
        for _ in range(REPEATS):
            count_mismatches(counter)
        assert counter.item() == 0


def test_from_threads_and_graphs_at_once(count_mismatches):
    def lane(captures):
        stream, counter, graph = torch.cuda.Stream(), new_counter(), torch.cuda.CUDAGraph()

        def ten_calls():
            for _ in range(10):
                count_mismatches(counter)

        if captures:
            with torch.cuda.graph(graph):
                ten_calls()
        return stream, counter, graph.replay if captures else ten_calls

    def run(stream, counter, ten_calls):
        with torch.cuda.stream(stream):
            for _ in range(REPEATS // 40):
                ten_calls()
            return counter.item()

    lanes = [lane(captures) for captures in (True, True, True, False)]
    with ThreadPoolExecutor(len(lanes)) as pool:
        assert list(pool.map(run, *zip(*lanes, strict=True))) == [0] * len(lanes)
