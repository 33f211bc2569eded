"""The scripts of huggingface/kernels-benchmarks, and the `Benchmark` classes of `kernels`."""

import json
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch
import torch.nn.functional as F
import undivided
from lab_support import assert_passed, failure
from undivided import lab
from undivided.lab import KernelTypeEnum, run_benchmark
from undivided.lab.core.visuals import generate_combined_results

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_lab")]


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def conv(x, weight, bias, flip=False):
    weight = weight.flip(-1) if flip else weight
    padded = F.pad(x.double(), (weight.shape[1] - 1, 0))
    return F.conv1d(padded, weight[:, None].double(), bias.double(), groups=len(weight)).to(x.dtype)


def rope(q, k, cos, sin):
    cos, sin = cos.tile(2), torch.cat([-sin, sin], -1)
    return tuple(x * cos + x.roll(x.shape[-1] // 2, -1) * sin for x in (q, k))


def experts(x, ids, weights, gate_up, gate_up_bias, down, down_bias, limit=7):
    """Every expert on every token."""
    both = x.flatten(0, 1) @ gate_up + gate_up_bias[:, None]
    gate, up = both[..., ::2].clamp(max=limit), both[..., 1::2].clamp(-limit, limit)
    outs = ((up + 1) * gate * torch.sigmoid(1.702 * gate) @ down + down_bias[:, None]).transpose(0, 1)
    chosen = torch.take_along_dim(outs, ids[..., None], 1) * weights.flatten(0, 1).gather(1, ids)[..., None]
    return chosen.sum(1).view(x.shape)


def deformable(values, shapes, starts, locations, weights, half=0.5):
    """Each pixel counts by a tent around the point."""
    out = 0
    for level, (height, width) in enumerate(shapes.tolist()):
        image = values[:, starts[level] :][:, : height * width].unflatten(1, (height, width)).double()
        x, y = locations[:, :, :, level].double().unbind(-1)
        across, down = (
            (1 - (place[..., None] * size - half - torch.arange(size, device=x.device)).abs()).relu()
            for place, size in ((x, width), (y, height))
        )
        shares = torch.einsum("bqhp,bqhpy,bqhpx->bqhyx", weights[:, :, :, level].double(), down, across)
        out = out + torch.einsum("bqhyx,byxhc->bqhc", shares, image)
    return out.flatten(2).to(values.dtype)


#: The number of workloads on a GPU, sizes for a small one, a right kernel and a wrong one.
KINDS = {
    "attention": (6, {"seq_len": 70, "heads": 2}, undivided.attention, lambda q, k, v: undivided.attention(k, q, v)),
    "activation": (9, {}, swiglu, lambda x: swiglu(x.roll(x.shape[-1] // 2, -1))),
    "relu": (16, {}, F.relu, lambda x: F.leaky_relu(x, 1e-4)),
    "rms_norm": (
        9,
        {"seq_len": 32},
        lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
        lambda x, weight: F.rms_norm(x, weight.shape, None, 1e-6),
    ),
    "layer_norm": (
        4,
        {"batch": 2, "seq_len": 8},
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
        lambda x, weight, bias: F.layer_norm(x, weight.shape, weight),
    ),
    "causal_conv1d": (24, {}, conv, lambda *inputs: conv(*inputs, flip=True)),
    "rotary": (24, {}, rope, lambda q, k, cos, sin: (rope(q, k, cos, sin)[0], k.clone())),
    "openai_moe": (
        8,
        {"seq_len": 32, "hidden_dim": 512, "expert_dim": 128},
        experts,
        lambda *inputs: experts(*inputs, limit=1e4),
    ),
    "deformable_detr": (4, {"num_queries": 10}, deformable, lambda *inputs: deformable(*inputs, half=0)),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kind", KernelTypeEnum)
def test_each_kind_passes_a_right_kernel_and_fails_wrong_ones(device, kind, dtype, monkeypatch, capsys):
    (count, sizes, right, wrong), module = KINDS[kind.value], lab.KERNEL_MODULES[kind]
    assert kind.value == kind.name.lower() and len({wl["name"] for wl in module.workloads(dtype, "cuda")}) == count
    small = next(module.workloads(dtype, device)) | sizes
    monkeypatch.setattr(module, "workloads", lambda dtype, device: [small])

    def scaled(*inputs):
        out = right(*inputs)
        return tuple(part * 1.015 for part in out) if isinstance(out, tuple) else out * 1.015

    lab.add("wrong", wrong)
    lab.add("scaled", scaled)
    assert run_benchmark(kind, "right", {"family": "a"}, right, 1, 1, dtype, device, profile_trace=False) is None
    wrong, scaled, right = map(json.loads, Path(f"{kind.value}.jsonl").read_text().splitlines())
    assert_passed(right)
    assert failure(wrong) and failure(scaled) and right["throughput"] > 0 and right["tags"] == {"family": "a"}
    assert "p50(ms)" in capsys.readouterr().out


def test_a_run_replaces_its_records_but_no_other_file(monkeypatch, capsys):
    monkeypatch.setattr(
        lab.relu, "workloads", lambda dtype, device: [{"num_tokens": 2, "hidden_dim": 3, "dtype": dtype}]
    )
    for _ in range(2):
        run_benchmark(kernel_type=KernelTypeEnum.RELU, impl_name="a", impl_func=F.relu, reps=1, device="cpu")
    before = Path("relu.jsonl").read_text()
    assert json.loads(before)["wl"]["dtype"] == "float32" and "aten::relu" in capsys.readouterr().out
    with pytest.raises(ValueError, match="reps to be an integer from 1, got 0"):
        run_benchmark("relu", reps=0)
    assert Path("relu.jsonl").read_text() == before
    Path("relu.jsonl").write_text("notes")
    with pytest.raises(ValueError, match="something other than records"):
        run_benchmark("relu")
    assert Path("relu.jsonl").read_text() == "notes"
    with pytest.raises(ValueError, match="among attention"):
        run_benchmark("gelu")


def test_results_are_combined(tmp_path, monkeypatch, capsys):
    for folder, text in [("a", "Torch Eager"), ("b", "hf_kernels"), ("empty", None)]:
        record = {"impl": text, "ok": True, "wl": {"name": "w"}, "lat_ms": {"p50": 1}}
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "relu.jsonl").write_text(json.dumps(record) if text else "")
        monkeypatch.setenv(f"FOLDER_{folder}", str(tmp_path / folder))
    monkeypatch.setenv("FOLDER_absent", "absent")
    unusable = {name: f"FOLDER_{name}" for name in ("empty", "absent", "unset")}
    generate_combined_results({"A": "FOLDER_a", "B": "FOLDER_b"} | unusable, "relu.jsonl", "a.svg", "relu")
    text = capsys.readouterr().out
    assert text.count("left out") == 3 and "Torch Eager" in text
    ids = [element.get("id") for element in ElementTree.parse("a.svg").iter() if element.get("id")]
    assert sorted(ids) == ["figure--relu", "series--hf-kernels", "series--torch-eager"]
    with pytest.raises(SystemExit, match="1"):
        generate_combined_results(unusable, "relu.jsonl")


@pytest.fixture
def benchmark_class():
    class Activation(pytest.importorskip("kernels.benchmark").Benchmark):
        seed = 42

        def setup(self):
            self.x = torch.randn(8, 64, device=self.device)
            self.out = torch.empty(8, 32, device=self.device)

        def benchmark_filled(self):
            self.kernel.swiglu(self.out, self.x)

        def verify_filled(self):
            return swiglu(self.x)

        def setup_in_place(self):
            self.x = torch.randn(8, 64, device=self.device)
            self.before = self.x.clone()

        def benchmark_in_place(self):
            self.out = self.x.add_(1)

        def verify_in_place(self):
            return self.before + 1

        def benchmark_unverified(self):
            self.out = self.x * 2

    return Activation


def test_a_benchmark_class_runs(device, benchmark_class, capsys):
    def run(function):
        kernel = SimpleNamespace(swiglu=function, __name__="mine")
        return lab.run_class(benchmark_class, kernel, jsonl="a.jsonl", reps=2, warmup=1, device=device)

    result = run(lambda out, x: out.copy_(swiglu(x)))
    filled, in_place, unverified = result.records
    assert_passed(filled, in_place)
    assert (filled["impl"], filled["wl"]["name"], filled["wl"]["dtype"]) == ("mine", "Activation.filled", "float32")
    assert unverified["ok"] is None and unverified["lat_ms"] and repr(result) == "<2 passed, 0 failed, 1 unchecked>"
    assert result and "no verify_unverified" in capsys.readouterr().err
    lab.summarize("a.jsonl")
    lab.viz("a.jsonl", "a.md")
    assert "no reference" in capsys.readouterr().out and "1 of 3 results have no reference" in Path("a.md").read_text()

    first = []

    def replays(out, x):
        first[:] = first or [swiglu(x)]
        out.copy_(first[0])

    assert "off by" in failure(*run(lambda out, x: out.copy_(swiglu(x) + 0.02)).failures)
    assert failure(*run(replays).failures).startswith("on fresh inputs")
    assert run(lambda out, x: 1 / 0).failures[0]["err"]["type"] == "ZeroDivisionError"
    with pytest.raises(ValueError, match="which has none"):
        lab.run_class(object, None)
