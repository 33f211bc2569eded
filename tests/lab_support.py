"""What the tests of `undivided.lab` share."""

import ctypes
from types import SimpleNamespace

import torch
from undivided import lab

SOFTMAX = lab.basics.row_softmax


def softmax(x):
    return x.softmax(-1)


def benchmark(kernels, device="cpu", task=SOFTMAX, sizes=None, **changes):
    """Each kernel's record."""
    for name, kernel in kernels.items():
        lab.add(name, kernel)
    options = {"gen": task.gen, "ref": task.ref, "cmp": task.cmp, "reps": 1, "warmup": 1} | changes
    return {
        record["impl"]: record for record in lab.run([task.workload(device=device, **sizes or {})], **options).records
    }


def failure(record):
    assert record["ok"] is False and not record["err"], record
    return "; ".join(record["corr"]["failures"])


def assert_passed(*records):
    for record in records:
        assert record["ok"] and record["lat_ms"], (record["impl"], record["corr"], record["traceback"])


def write_zeros(address, device):
    """Four bytes, as a kernel would write them: unseen by torch."""
    if device.type == "cpu":
        return ctypes.memset(address, 0, 4)
    interface = {"shape": (4,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device).zero_()
