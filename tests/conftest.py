import importlib
from collections import Counter

import pytest
import torch
from undivided import _native

NO_GPU = "skipped without a GPU of compute capability 8.0 or later"


def pytest_collection_modifyitems(items):
    if not (torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)):
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=NO_GPU))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def dtype(device):
    """An exact type, on the device's fastest path."""
    return torch.float32 if device == "cpu" else torch.float16


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def empty_lab(tmp_path, monkeypatch):
    """No callable has been added, and files go to a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
    importlib.import_module("undivided.lab").IMPLS.clear()
    # The command gives torch as many threads as our kernels have.
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()


@pytest.fixture
def unwarned(monkeypatch):
    """Forgets which warnings the drop-ins have given."""
    monkeypatch.setattr("undivided._dropin.fallback._warned", set())


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts attention's passes, to show that a library's calls reach them."""
    counts = Counter()

    def counting(name, run):
        def counted(*arguments):
            results = run(*arguments)
            # `sdpa` gives None for a call that it does not take.
            counts.update([] if results is None else [name])
            return results

        return counted

    passes = {"attention": "forward", "sdpa": "forward", "attention_backward": "backward", "attention_cached": "cached"}
    for function, name in passes.items():
        monkeypatch.setattr(_native, function, counting(name, getattr(_native, function)))
    return counts
