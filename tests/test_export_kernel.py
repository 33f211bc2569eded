"""`undivided export-kernel`, with the real `kernels` package."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import counting, int32, rows, run_python

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("kernels"), reason="skipped without kernels")


def load(folder):
    import kernels

    return kernels.get_local_kernel(folder)


def export(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "undivided", "export-kernel", *arguments], capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "kernel"
    done = export(folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.mark.slow
def test_bad_usage_replaces_nothing(folder):
    for arguments, message in ([folder], "exists already"), ([], "<DIR>"), ([Path(__file__) / "x"], "Not a directory"):
        done = export(*arguments)
        assert done.returncode == 2 and message in done.stderr


def test_the_kernel_loads_beside_the_package_and_trains(device, folder):
    kernel, (q, k, v) = load(folder), counting(device)
    out = kernel.flash_attn_func(q, k, v.requires_grad_(), causal=True)
    out.sum().backward()
    assert rows(out) == [0, 0.5, 1, 1.5] and rows(v.grad)[3] == 0.25
    assert torch.nn.attention._registry._FLASH_ATTENTION_IMPLS["undivided"].__module__ == "undivided"
    offsets = int32([0, 1, 4], device)
    sinks = torch.zeros(1, device=device)
    assert rows(kernel.flash_attn_varlen_func(q[0], k[0], v[0], offsets, offsets, 3, 3, s_aux=sinks)) == [
        0,
        1.5,
        1.5,
        1.5,
    ]


def test_the_benchmarks_verify_as_the_runner_does(device, folder):
    spec = importlib.util.spec_from_file_location("benchmark_module", folder / "benchmarks" / "benchmark.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    classes = [x for x in vars(module).values() if isinstance(x, type) and issubclass(x, module.Benchmark)]
    assert [x.__name__ for x in classes] == ["Benchmark", "Attention", "CausalAttention", "PackedAttention"]
    for make in classes[1:]:
        for size in ["small"] if device == "cpu" else ["small", "medium", "large"]:
            benchmark = make()
            benchmark.kernel, benchmark.device = load(folder), device
            getattr(benchmark, f"setup_{size}")()
            getattr(benchmark, f"benchmark_{size}")()
            assert torch.allclose(benchmark.out, getattr(benchmark, f"verify_{size}")(), atol=1e-2)


@pytest.mark.gpu
def test_kernels_own_runner(folder):
    runner = "from importlib.metadata import entry_points as e; e(group='console_scripts')['kernels'].load()()"
    done = subprocess.run([sys.executable, "-c", runner, "benchmark", folder], capture_output=True, text=True)
    assert done.returncode == 0 and "PackedAttention" in done.stdout + done.stderr, done.stdout + done.stderr


@pytest.mark.slow
def test_an_unchanged_flash_attention_2_model_reaches_it_without_the_package(device, folder, monkeypatch):
    repositories = "kernels-community/flash-attn2", "kernels-community/vllm-flash-attn3"
    monkeypatch.setenv("LOCAL_KERNELS", ":".join(f"{name}={folder}" for name in repositories))
    run_python(f"""
        import sys
        import torch
        sys.modules["undivided"] = None
        sys.path.append({str(Path(__file__).parent)!r})
        from models import assert_close_to_eager, tiny, tokens_and_padding

        for kind in "gemma2", "gpt_oss":
            for padding in "none", "left":
                tokens, used = tokens_and_padding(padding, {device!r})
                models = (tiny(kind, {device!r}, name) for name in ("flash_attention_2", "eager"))
                assert_close_to_eager(*([model(tokens, used).logits[used.bool()]] for model in models))
        assert any(name.startswith("_undivided_") for name in sys.modules)
    """)
