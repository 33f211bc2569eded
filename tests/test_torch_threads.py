"""Calls with torch's tensors run on torch's threads. Each test has a fresh process, whose threads it counts."""

import sys
import textwrap

import pytest
import torch
import undivided
from support import normal, run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="threads are counted in /proc")
needs_parallel_for = pytest.mark.skipif(torch.__version__ < "2.10", reason="torch lends its threads from 2.10 on")

PRELUDE = """
import os, signal, time
from pathlib import Path
os.environ.pop("UNDIVIDED_THREADS", None)
import torch

def ticks():
    "The CPU time of each thread, by its number and name."
    stats = [(task / "stat").read_text() for task in Path("/proc/self/task").iterdir()]
    return {stat.split(")")[0]: sum(map(int, stat.split(")")[1].split()[11:13])) for stat in stats}

def own_threads():
    return sum("undivided" in name for name in ticks())

def attend(tokens=512):
    import undivided
    q = torch.zeros(1, 1, 1, 64).expand(1, tokens, 4, 64)
    v = torch.arange(tokens, dtype=torch.float32)[None, :, None, None].expand_as(q)
    assert (undivided.attention(q, q, v).numpy() == (tokens - 1) / 2).all()

def busy_threads():
    before, start = ticks(), time.process_time()
    while time.process_time() < start + 0.6:
        attend(2048)
    return sum(after - before.get(name, 0) >= 4 for name, after in ticks().items())
"""


def run(code):
    run_python(PRELUDE + textwrap.dedent(code))


@needs_parallel_for
def test_they_follow_set_num_threads_and_start_no_pool_of_ours():
    run("""
        attend()
        for threads in 3, 1, 2:
            torch.set_num_threads(threads)
            assert busy_threads() == threads
        assert own_threads() == 0
    """)


def test_the_variable_outranks_torchs_count():
    run("""
        os.environ["UNDIVIDED_THREADS"] = "3"
        torch.set_num_threads(1)
        attend()
        assert busy_threads() == 3 and own_threads() == 2
    """)


@pytest.mark.parametrize("in_the_parent", ["attend()", "torch.ones(1 << 20).sum()"])
def test_a_forked_child_does_not_wait_for_its_parents_threads(in_the_parent):
    run(f"""
        torch.set_num_threads(2)
        {in_the_parent}
        if os.fork() == 0:
            signal.alarm(60)
            attend()
            os._exit(0 if own_threads() == 1 else 1)
        assert os.wait()[1] == 0
    """)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_count_gives_the_same_bits(dtype):
    inputs = [x.requires_grad_() for x in normal("cpu", dtype, queries=300, keys=300)]
    a, b = torch.randn(70, 9000, dtype=dtype), torch.randn(9000, 100, dtype=dtype)

    def results(threads):
        torch.set_num_threads(threads)
        out = undivided.attention(*inputs, causal=True)
        # On a CPU with AMX, torch's GEMM uses the tiles of the same threads in between.
        torch.testing.assert_close((a @ b).float(), a.float() @ b.float(), rtol=0.02, atol=2)
        return out, *torch.autograd.grad(out, inputs, out.detach()), undivided.matmul(a, b)

    before = torch.get_num_threads()
    try:
        first, *others = map(results, (1, 2, 5))
    finally:
        torch.set_num_threads(before)
    assert all(all(map(torch.equal, first, other)) for other in others)
