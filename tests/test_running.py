"""Streams, graphs, threads, forks and memory."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import undivided
from support import counting, learning, normal, rows, run_python

# Its last wave of tiles is only partly full, so its blocks hand work to each other through flags and scratch.
UNEVEN = {"batch": 1, "queries": 1536, "keys": 1536, "heads": 24, "key_heads": 24, "dim": 128, "value_dim": 128}


def test_threads_get_their_own_results(device):
    problems = [normal(device, **UNEVEN if device == "cuda" else {}) for _ in range(4)]
    expected = [undivided.attention(*inputs) for inputs in problems]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda inputs: undivided.attention(*inputs), problems * 10))
    assert all(map(torch.equal, found, expected * 10))


def test_the_cpu_computes_without_the_gil():
    # NumPy, since torch lets go of the GIL itself when it allocates.
    inputs = [x.numpy() for x in normal("cpu", torch.float32, queries=2048, keys=2048)]
    undivided.attention(*inputs)
    finished = []
    worker = threading.Thread(target=lambda: finished.append(undivided.attention(*inputs)))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        worker.start()
        ran_meanwhile = not finished
    finally:
        sys.setswitchinterval(interval)
    worker.join()
    assert ran_meanwhile and finished


def test_a_path_can_be_forced(monkeypatch):
    monkeypatch.setenv("UNDIVIDED_PATH", "scalar")
    assert rows(undivided.attention(*counting("cpu"))) == [1.5] * 4
    monkeypatch.setenv("UNDIVIDED_PATH", "abacus")
    with pytest.raises(ValueError, match=r"UNDIVIDED_PATH.*scalar.*abacus"):
        undivided.attention(*counting("cpu"))


def test_the_cpu_works_after_a_fork():
    run_python("""
        import os
        import numpy as np
        import undivided
        q = np.zeros((1, 512, 4, 64), np.float32)
        v = q + np.arange(512, dtype=np.float32)[:, None, None]
        assert (undivided.attention(q, q, v) == 255.5).all()
        if os.fork() == 0:
            os._exit(0 if (undivided.attention(q, q, v) == 255.5).all() else 1)
        assert os.wait()[1] == 0
    """)


@pytest.mark.gpu
def test_the_gpu_works_in_a_child_until_the_parent_has_used_it():
    run_python("""
        import os
        import torch
        import undivided

        def ones():
            return torch.ones(1, 4, 1, 64, device="cuda", dtype=torch.bfloat16)

        if os.fork() == 0:
            os._exit(0 if (undivided.attention(ones(), ones(), ones()) == 1).all() else 1)
        assert os.wait()[1] == 0

        x = ones()
        undivided.attention(x, x, x)
        if os.fork() == 0:
            try:
                undivided.attention(x, x, x)
            except RuntimeError as error:
                os._exit(0 if "CUDA" in str(error) else 1)
            os._exit(1)
        assert os.wait()[1] == 0
    """)


@pytest.mark.gpu
def test_the_first_call_may_be_captured():
    run_python(f"""
        import torch
        import undivided
        q = torch.randn(1, {UNEVEN["queries"]}, {UNEVEN["heads"]}, 128, device="cuda", dtype=torch.bfloat16)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = undivided.attention(q, q, q)
        for _ in range(2):
            q.normal_()
            graph.replay()
            assert torch.equal(out, undivided.attention(q, q, q))
    """)


@pytest.mark.gpu
def test_it_runs_on_the_current_stream_without_waiting():
    q, k, v = counting("cuda")
    late = torch.zeros_like(v).copy_(v * 0)
    undivided.attention(q, k, late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(2 * 10**9)
        late.copy_(v)
        out = undivided.attention(q, k, late)
        assert not torch.cuda.current_stream().query()
        assert rows(out) == [1.5] * 4


@pytest.mark.gpu
def test_another_gpu_is_not_made_current():
    if torch.cuda.device_count() < 2:
        pytest.skip("skipped without a second GPU")
    assert rows(undivided.attention(*counting("cuda:1"))) == [1.5] * 4
    assert torch.cuda.current_device() == 0


def captured(work):
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        return graph, work()


@pytest.mark.gpu
def test_a_graphs_replays_drop_different_weights():
    inputs = normal("cuda")
    graph, out = captured(lambda: undivided.attention(*inputs, dropout=0.5))
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@pytest.mark.gpu
def test_a_training_step_replays_on_new_inputs():
    inputs = normal("cuda")

    def step():
        leaves = learning(*inputs)
        out = undivided.attention(*leaves, deterministic=True)
        return out.detach(), *torch.autograd.grad(out, leaves, inputs[0])

    graph, results = captured(step)
    for x in inputs:
        x.normal_()
    graph.replay()
    torch.testing.assert_close(results, step(), rtol=0, atol=0)


@pytest.mark.gpu
def test_graphs_and_streams_may_overlap():
    problems = [normal("cuda", **UNEVEN) for _ in range(3)]
    expected = [undivided.attention(*inputs) for inputs in problems]
    graphs, outs = zip(*(captured(lambda inputs=x: undivided.attention(*inputs)) for x in problems[:2]), strict=True)
    streams = [torch.cuda.Stream() for _ in problems]
    for _ in range(50):
        for graph, stream in zip(graphs, streams, strict=False):
            with torch.cuda.stream(stream):
                graph.replay()
        with torch.cuda.stream(streams[2]):
            eager = undivided.attention(*problems[2])
    torch.cuda.synchronize()
    assert all(map(torch.equal, (*outs, eager), expected))


def bytes_beyond_results(work):
    torch.cuda.reset_peak_memory_stats()
    results = work()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated(), results


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "length", "heads"), [(1, 1536, 24), (1, 100_000, 1), (16400, 1, 8)])
def test_scratch_is_bounded(batch, length, heads):
    q = torch.zeros(batch, length, heads, 128, device="cuda", dtype=torch.bfloat16)
    ones = torch.ones_like(q)
    scratch, (out, lse) = bytes_beyond_results(lambda: undivided.attention(q, q, ones, return_lse=True))
    assert scratch <= 32 << 20
    scratch, (dq, _, dv) = bytes_beyond_results(lambda: undivided.attention_backward(ones, q, q, ones, out, lse))
    assert scratch <= 3 * 4 * q.numel() + (32 << 20)
    assert not dq.any()
    torch.testing.assert_close(dv, ones)


@pytest.mark.gpu
def test_running_out_of_memory_is_torchs_error():
    q, k, v = counting("cuda")
    with pytest.raises(torch.OutOfMemoryError):
        undivided.attention(q[:, :1].expand(1, 2**24, 2**10, 64), k, v)
    assert rows(undivided.attention(q, k, v)) == [1.5] * 4
