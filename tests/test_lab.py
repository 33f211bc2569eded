"""`undivided.lab`: a kernel with each fault that could fool a harness, and the interface of kernels-benchmark-tools."""

import importlib.util
import itertools
import json
import math
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy
import pytest
import torch
import undivided
import undivided.lab as kbt
from lab_support import SOFTMAX, benchmark, failure, softmax
from undivided import lab

EXAMPLES = Path(__file__).parent.parent / "examples"
pytestmark = pytest.mark.usefixtures("empty_lab")


def test_a_script_for_kernels_benchmark_tools_runs(device, capsys):
    def raises(q, k, v):
        raise KeyError("planted: 1")

    assert kbt.add("ours", undivided.attention, tags={"family": "a"}) is undivided.attention
    kbt.add("raises", raises)
    kbt.add("wrong", lambda q, k, v: v.clone())
    kbt.add("unused", print)
    sizes = {"batch": 1, "heads": 2, "head_dim": 64, "dtype": "Float16", "device": device}
    workloads = [{"name": f"flux_L{length}", "seq_len": length, **sizes} for length in (64, 96)]
    checks = {"gen": kbt.attn.gen_qkv, "ref": kbt.attn.ref_math, "cmp": kbt.attn.cmp_allclose}
    result = kbt.run(iter(workloads), jsonl="new/attn.jsonl", reps=3, warmup=2, exclude=["unused"], **checks)

    assert not result and not result.ok and len(result.failures) == 4
    ours, raised, wrong = result.records[:3]
    assert result.records == [json.loads(line) for line in Path("new/attn.jsonl").read_text().splitlines()]
    assert (ours["ok"], ours["wl"], ours["tags"], ours["err"]) == (True, workloads[0], {"family": "a"}, None)
    assert (len(ours["lat_ms"]["raw_times"]), ours["work"]["flops"]) == (3, 4 * 64 * 64 * 2 * 64)
    assert ours["corr"].keys() >= {"ok", "rtol", "atol", "absmax", "mae", "mse", "ref"}
    assert ours["env"].keys() >= {"torch", "cuda", "gpu", "sm", "py", "plat"}
    assert (raised["err"], raised["corr"]) == ({"type": "KeyError", "msg": "'planted: 1'"}, {})
    assert [raised[key] for key in ("lat_ms", "compile_ms", "peak_bytes", "absmax")] == [None] * 4
    assert "out at [0, " in failure(wrong) and "off by" in failure(wrong) and wrong["absmax"] > 1

    kbt.add("wrong", undivided.attention)
    assert kbt.run(workloads[:1], jsonl="new/attn.jsonl", reps=1, include=["wrong"], **checks)
    capsys.readouterr()
    kbt.summarize(["new/attn.jsonl"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert rows[0][:4] == ["impl", "wl", "p50(ms)", "ok"] and rows[3][2:5] == ["FAIL", "False", "KeyError:"]
    assert [row[3] for row in rows[1:]] == ["True", "True", "False", "False", "True", "False"]
    kbt.viz(["new/attn.jsonl"])
    assert "ERROR raises on flux_L64" in Path("latency.svg").read_text()
    assert Path("latency.png").exists() == bool(importlib.util.find_spec("matplotlib"))


@pytest.mark.parametrize("name", lab.basics.TASKS)
def test_each_task_passes_our_kernel_and_fails_one_that_is_off_by_a_hundredth(name, device):
    ours = {
        "vector_add": undivided.add,
        "row_softmax": lambda x: undivided.softmax(x, algorithm="row"),
        "online_softmax": lambda x: undivided.softmax(x, algorithm="online"),
        "matmul": undivided.matmul,
        "attention": lambda *inputs: undivided.attention(*inputs, layout="bhsd"),
    }[name]
    records = benchmark({"ours": ours, "off": lambda *inputs: ours(*inputs) * 1.01}, device, lab.basics.TASKS[name])
    assert records["ours"]["ok"] and "off by" in failure(records["off"])


def fixed_tolerance(out, ref):
    return torch.allclose(out, ref, atol=1e-3)


@pytest.mark.parametrize("cmp", [SOFTMAX.cmp, fixed_tolerance])
def test_zeros_fail_on_a_wide_softmax(cmp, device):
    records = benchmark(
        {"zeros": torch.zeros_like, "right": softmax}, device, sizes={"rows": 2, "columns": 400_000}, cmp=cmp
    )
    assert "is 0.000000e0 but the reference has" in failure(records["zeros"]) and records["right"]["ok"]


def blind_to_nan(out, ref):
    return {"ok": not (out - ref).abs().max() > 1e-6}


@pytest.mark.parametrize("cmp", [SOFTMAX.cmp, blind_to_nan, fixed_tolerance])
def test_one_nan_fails(cmp, device):
    def with_nan(x):
        out = softmax(x)
        out[3, 5] = math.nan
        return out

    assert "out at [3, 5] is NaN" in failure(benchmark({"nan": with_nan}, device, cmp=cmp)["nan"])


def test_a_kernel_that_changes_its_inputs_fails_alone(device):
    def zeroes(x):
        out = softmax(x)
        x[2:].zero_()
        return out

    calls = itertools.count()

    def later(x):
        return zeroes(x) if next(calls) else softmax(x)

    kernels = {"zeroes": zeroes, "transposes": lambda x: softmax(x.t_().t()), "right": softmax, "later": later}
    records = benchmark(kernels, device)
    assert failure(records["zeroes"]) == "it changed inputs[0], first at [2, 0]"
    assert "shape or strides" in failure(records["transposes"]) and "it changed" in failure(records["later"])
    assert records["right"]["ok"]


def test_inputs_that_change_once_in_the_timing_are_noticed():
    calls = itertools.count()
    record = benchmark({"once": lambda x: softmax(x.add_(1) if next(calls) == 2 else x)})["once"]
    assert failure(record) == "it changed inputs[0], first at [0, 0]"


def test_stale_memory_and_replayed_answers_fail(device):
    answers, shared = {}, torch.empty(128, 257, device=device)

    def by_address(x):
        if x.data_ptr() not in answers:
            answers[x.data_ptr()] = softmax(x)
        return answers[x.data_ptr()].clone()

    def once(x):
        if "once" not in answers:
            answers["once"] = softmax(x)
        return answers["once"]

    kernels = {"writes": lambda x: shared.copy_(softmax(x)), "stale": lambda x: shared, "empty": torch.empty_like}
    records = benchmark(kernels | {"once": once, "by_address": by_address}, device)
    assert [name for name, record in records.items() if record["ok"]] == ["writes"]
    assert all(failure(records[name]).startswith("on fresh inputs") for name in ("stale", "once", "by_address"))


@pytest.mark.gpu
def test_no_call_meets_its_inputs_first_in_the_graph():
    plain, captured = set(), set()

    def same(x):
        capturing = torch.cuda.is_current_stream_capturing()
        (captured if capturing else plain).add(x.data_ptr())
        # Plain calls that cost nothing get the longest graph.
        return x.clone() if capturing else x

    record = benchmark({"same": same}, "cuda", ref=lambda inputs: inputs[0], cmp=lab.allclose, warmup=20)["same"]
    assert record["ok"] and captured and captured <= plain


def test_fresh_inputs_need_no_seed_and_no_torch():
    first = []

    def replays(x, scale):
        first[:] = first or [x * scale]
        return first[0].copy()

    kernels = {"replays": replays, "right": lambda x, scale: x * scale}
    records = benchmark(kernels, gen=lambda wl: (numpy.ones(5), 3), ref=lambda inputs: inputs[0] * 3, cmp=lab.allclose)
    assert "on fresh inputs" in failure(records["replays"]) and records["right"]["ok"]


def test_inputs_keep_their_strides_and_shared_memory_and_may_be_returned(device):
    def gen(wl):
        packed = torch.randn(4, 2, 6, device=device)
        return packed[:, 0], {"second": packed[:, 1]}, torch.randn(1, device=device).expand(3).requires_grad_()

    def kernel(first, rest, broadcast):
        assert (first.stride(), broadcast.stride(), broadcast.requires_grad) == ((12, 1), (0,), True)
        assert rest["second"].data_ptr() == first.data_ptr() + 24
        return first, broadcast * 2

    record = benchmark({"kernel": kernel}, gen=gen, ref=lambda inputs: kernel(*inputs), cmp=lab.allclose)["kernel"]
    assert record["ok"], record


def test_the_first_call_is_timed_apart():
    pauses = iter([0.3])

    def compiles(x):
        time.sleep(next(pauses, 0))
        return softmax(x)

    record = benchmark({"compiles": compiles}, reps=3)["compiles"]
    assert record["compile_ms"] > 300 > 10 * record["lat_ms"]["p50"] and record["lat_ms"]["clock"] == "wall"


def test_a_late_error_gets_a_record_and_ctrl_c_keeps_what_has_finished():
    calls = iter(range(3))

    def late(x):
        return softmax(x) + 0 * next(calls)

    def interrupted(x):
        if len(x) == 2:
            raise KeyboardInterrupt
        return softmax(x)

    lab.add("late", late)
    lab.add("interrupted", interrupted)
    with pytest.raises(KeyboardInterrupt):
        workloads = [SOFTMAX.workload(rows=rows, device="cpu") for rows in (1, 2)]
        lab.run(workloads, reps=2, gen=SOFTMAX.gen, ref=SOFTMAX.ref, cmp=SOFTMAX.cmp)
    records = map(json.loads, Path("bench.jsonl").read_text().splitlines())
    assert [record["err"] and record["err"]["type"] for record in records] == ["StopIteration", None]


def test_bad_use_is_named():
    with pytest.raises(ValueError, match="nothing to run"):
        benchmark({})
    for changes, words in [
        ({"reps": 0}, "reps to be an integer from 1, got 0"),
        ({"warmup": 1.5}, "warmup to be an integer from 0, got 1.5"),
        ({"jsonl": "."}, "jsonl is ."),
    ]:
        with pytest.raises(ValueError, match=words):
            benchmark({"right": softmax}, **changes)
    with pytest.raises(TypeError, match="tuple of arguments, got a Tensor"):
        benchmark({}, gen=lambda wl: torch.ones(1))
    divisors = iter([1, 0])
    with pytest.raises(ZeroDivisionError):
        benchmark({}, ref=lambda inputs: softmax(*inputs) * (1 / next(divisors)))
    assert "cmp gave no verdict" in benchmark({}, cmp=lambda out, ref: 0.5)["right"]["err"]["msg"]


def test_allclose():
    ones = torch.ones(2, 3)
    assert lab.allclose((ones.half(), 2), [ones.numpy(), 2.0])["ok"]
    assert lab.allclose(ones + 0.25, ones, 0, 0.25)["ok"] and not lab.allclose(ones + 0.26, ones, 0, 0.25)["ok"]
    assert lab.allclose(ones * 3, ones * 2, 0.25, 0).items() >= {"absmax": 1, "mae": 1, "mse": 1, "ok": False}.items()
    assert "has the shape [3]" in lab.allclose(ones[0], ones)["failure"]
    assert "it gave NoneType" in lab.allclose(None, ones)["failure"]
    assert not lab.allclose(ones * 1j, ones * -1j)["ok"] and lab.allclose(ones[:0], ones[:0])["ok"]
    for odd in (ones * math.inf, ones * math.nan):
        assert not lab.allclose(odd, odd)["ok"] and lab.allclose(odd, odd, equal_nonfinite=True)["ok"]
        assert lab.allclose(ones, odd, equal_nonfinite=True)["absmax"] == math.inf


def test_a_profile_is_printed(capsys):
    benchmark({"right": softmax}, profile_trace=True)
    assert "aten::softmax" in capsys.readouterr().out


def spinning(x):
    """About 0.5 ms on the GPU."""
    torch.cuda._sleep(1_000_000)
    return softmax(x)


@pytest.mark.gpu
def test_work_on_a_side_stream_is_counted():
    side = torch.cuda.Stream()

    def on_side(kernel, forks, joins):
        def call(x):
            if forks:
                side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                out = kernel(x)
            if joins:
                torch.cuda.current_stream().wait_stream(side)
            return out

        return call

    kernels = {f"{forks} {joins}": on_side(spinning, forks, joins) for forks in (0, 1) for joins in (0, 1)}
    records = benchmark(kernels | {"plain": spinning, "brief": on_side(softmax, False, False)}, "cuda", reps=3)
    assert all(record["ok"] for record in records.values()), records
    clocks = {name: record["lat_ms"]["clock"] for name, record in records.items()}
    assert clocks.pop("plain") == clocks.pop("1 1") == "graph" and "graph" not in clocks.values(), records
    assert all(records[name]["lat_ms"]["p50"] > 0.45 for name in kernels), records


@pytest.mark.gpu
def test_device_time_host_time_and_memory_are_apart():
    def slow_host(x):
        time.sleep(0.02)
        torch.empty(1 << 24, dtype=torch.uint8, device="cuda")
        return softmax(x)

    def waits(wait):
        return lambda x: (spinning(x), wait(x))[0]

    kernels = {"item": waits(lambda x: x.sum().item()), "device": waits(lambda x: torch.cuda.synchronize())}
    records = benchmark(kernels | {"slow_host": slow_host, "right": softmax}, "cuda", reps=3)
    assert all(record["ok"] for record in records.values()), records
    assert [record["lat_ms"]["clock"] for record in records.values()] == ["events", "events", "graph", "graph"]
    assert all(records[name]["lat_ms"]["p50"] > 0.45 and records[name]["lat_ms"]["clock_reason"] for name in kernels)
    assert records["slow_host"]["host_ms"] > 20 > records["slow_host"]["lat_ms"]["p50"]
    assert records["slow_host"]["peak_bytes"] >= 1 << 24 > records["right"]["peak_bytes"] >= 128 * 257 * 4
    # The invalidated captures have left torch's generator usable.
    assert torch.randn(4, device="cuda").isfinite().all()


@pytest.mark.gpu
def test_a_time_beyond_the_cards_peak_is_flagged():
    def gen(wl):
        x = torch.randn(1, 1 << 13, device="cuda")
        return x.expand(1 << 13, -1), torch.randn(1 << 13, 1 << 12, device="cuda")

    # All rows are the same, so one kernel can do a small part of the stated work.
    kernels = {"one_row": lambda a, b: (a[:1] @ b).expand(len(a), -1), "whole": torch.matmul}
    records = benchmark(kernels, "cuda", lab.basics.matmul, gen=gen)
    assert "theoretical peak" in records["one_row"]["warnings"][0] and not lab.Result([records["one_row"]])
    assert 0 < records["whole"]["share_of_peak"] < 1 and not records["whole"]["warnings"]


@pytest.mark.slow
def test_the_triton_example_passes(device, tmp_path):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example takes the GPU")
    package = f"import sys; sys.path.insert(0, {str(Path(undivided.__file__).parent.parent)!r}); import runpy"
    program = f"{package}; runpy.run_path({str(EXAMPLES / 'triton_softmax.py')!r}, run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count(" True") == 9, done
    assert "my_triton" in (tmp_path / "softmax.html").read_text()


@pytest.mark.slow
def test_the_flux_example_passes(device, tmp_path, monkeypatch):
    if device == "cpu":
        # Inductor would need a C++ compiler, and a minute.
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda call, mode, **options: compile(call, backend="eager", **options))
    example = runpy.run_path(str(EXAMPLES / "flux.py"))
    result = example["main"](tmp_path, [example["workloads"]()[0] | {"device": device}])
    assert result and len(result.records) == 3, result.failures
