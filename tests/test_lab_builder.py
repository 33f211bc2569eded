"""A kernel from `undivided-builder` in Python and in the lab. It is examples/gemm, which scripts/test builds."""

import gc
import json
import os
import weakref
from pathlib import Path

import pytest
import torch
from undivided import _native, lab
from undivided.lab._bench import Implementations

LIBRARY = os.environ.get("UNDIVIDED_EXAMPLE_LIBRARY")
WORKLOADS = Path(__file__).parents[1] / "examples/gemm/workloads.toml"

pytestmark = pytest.mark.skipif(not LIBRARY, reason="UNDIVIDED_EXAMPLE_LIBRARY does not name the example's library")


@pytest.fixture
def gemm():
    return lab.load(LIBRARY, "gemm")


@pytest.fixture(autouse=True)
def needs_hopper(request):
    if request.node.get_closest_marker("gpu") and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the example's GEMM needs a Hopper GPU")


def integers(*shape, device="cpu", dtype=torch.float16):
    return torch.randint(-3, 4, shape).to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_it_takes_views_and_returns_a_tensor(device, dtype, gemm):
    a, b = integers(140, 96, device=device, dtype=dtype)[5:, 8:80], integers(72, 40, device=device, dtype=dtype)
    for right in (b, b.T.contiguous().T):
        assert torch.equal(gemm(a, right), (a.double() @ b.double()).to(dtype))


def test_a_result_is_freed_without_a_collection(gemm):
    gc.disable()
    try:
        result = weakref.ref(gemm(integers(8, 8), integers(8, 8)))
        assert result() is None
    finally:
        gc.enable()


def test_errors_have_pythons_types(gemm, tmp_path):
    x = integers(8, 8)
    for error, words, call in [
        (ValueError, "expected 2 positional inputs, got 1", lambda: gemm(x)),
        (ValueError, "expected an input", gemm),
        (ValueError, "one depth and type", lambda: gemm(x, x.bfloat16())),
        (ValueError, "at most 4 axes", lambda: gemm(x[None, None, None], x)),
        (TypeError, "got float64", lambda: gemm(x.double(), x)),
        (TypeError, "input 1 to be a torch tensor, got int", lambda: gemm(x, 2)),
        (NotImplementedError, "for TMA", lambda: gemm(x[:, 1:], x[1:])),
        (NotImplementedError, "does not take bias, causal", lambda: gemm(x, x, causal=True, bias=x, window=None)),
        (NotImplementedError, "no backward pass", lambda: gemm(x.clone().requires_grad_(), x)),
        (MemoryError, "out of host memory", lambda: gemm(x[:1].expand(1 << 30, 8), x[:1].expand(1 << 28, 8).T)),
        (ValueError, r"no export!\(other\)", lambda: lab.load(LIBRARY, "other")),
        (FileNotFoundError, "no library", lambda: lab.load(tmp_path / "libgemm.so", "gemm")),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.slow
def test_the_command_verifies_it(device, tmp_path, capfd):
    threads, arguments = torch.get_num_threads(), ["undivided", "verify", str(WORKLOADS), f"--device={device}"]
    assert _native.lab([*arguments, f"--kernel={LIBRARY}:gemm"], Implementations()) == 0
    torch.set_num_threads(threads)
    assert "4 passed, 0 failed\n" in capfd.readouterr().out
    (tmp_path / "text.so").write_text("no library")
    assert _native.lab([*arguments, f"--kernel={tmp_path}/text.so:gemm"], Implementations()) == 2


@pytest.mark.gpu
def test_the_lab_times_it_in_a_graph(gemm, tmp_path):
    path = tmp_path / "square.toml"
    path.write_text('[[workload]]\nname = "square"\nop = "matmul"\nrows = 4096\ninner = 4096\ncolumns = 4096\n')
    result = lab.bench(path, kernels={"mine": gemm}, peers="cublas", rounds=3)
    [record] = [record for record in result.records if record["impl"] == "mine"]
    assert result and record["ok"], json.dumps(record)
    assert (record["lat_ms"]["clock"], record["kernel"]) == ("graph", "gemm")
