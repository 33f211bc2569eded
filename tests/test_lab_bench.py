"""Users' kernels on the suites and on files of workloads, from Python and from the command."""

import functools
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import undivided
from lab_support import assert_passed, failure, write_zeros
from torch._functorch import config as functorch_config
from undivided import _native, lab
from undivided._peers.implementation import Implementation
from undivided.lab._bench import Implementations

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_lab")]
EXAMPLES = Path(__file__).parent.parent / "examples"
SIZES = "heads = 2\nhead_dim = 64\n"
ATTENTION = {
    "plain": "seq_len = 80",
    "causal": "seq_len = 80\nkv_len = 96\nkv_heads = 1\ncausal = true",
    "bhsd": 'seq_len = 80\nlayout = "bhsd"',
    "window": "seq_len = 80\nwindow = 7\ncausal = true",
    "bias": "seq_len = 80\nbias = true",
    "packed": "lengths = [30, 50]",
    "documents": "batch = 2\nseq_len = 80\ndocument = 30",
}


def file(tables, shared=SIZES):
    text = "".join(f'[[workload]]\nname = "{name}"\n{shared}{keys}\n' for name, keys in tables.items())
    Path("mine.toml").write_text(text)
    return "mine.toml"


def bench(tables, kernels, device="cpu", shared=SIZES, **options):
    """The records of the user's kernels, by kernel and workload."""
    result = lab.bench(file(tables, shared), kernels=kernels, device=device, peers=[], rounds=1, **options)
    records = [record for record in result.records if record["tags"]["family"] == "user"]
    assert bool(result) == all(record["ok"] or is_skipped(record) for record in records)
    return {(record["impl"], record["wl"]["name"].partition("+")[0]): record for record in records}


def is_skipped(record):
    return (record["err"] or {}).get("type") == "Unsupported"


def any_attention(q, k, v, **options):
    return (undivided.attention_varlen if q.ndim == 3 else undivided.attention)(q, k, v, **options)


def any_backward(grad, q, *rest, **options):
    return (undivided.attention_varlen_backward if q.ndim == 3 else undivided.attention_backward)(
        grad, q, *rest, **options
    )


def plain(q, k, v):
    return undivided.attention(q, k, v)


def test_a_kernel_gets_only_the_options_that_differ(device):
    seen = set()

    def notes(q, k, v, **options):
        seen.add(tuple(sorted(options)))
        return any_attention(q, k, v, **options)

    def declines(q, k, v, **options):
        raise NotImplementedError("planted")

    kernels = {"notes": notes, "plain": plain, "declines": declines, "wrapped": lambda *a, **k: plain(*a, **k)}
    records = bench(
        ATTENTION, kernels | {"needs": lambda q, k, v, causal: any_attention(q, k, v, causal=causal)}, device
    )
    assert_passed(*(records["notes", name] for name in ATTENTION))
    packed = ("cu_seqlens_k", "cu_seqlens_q")
    assert seen == {(), ("causal",), ("layout",), ("causal", "window"), ("bias",), packed}
    for kernel, taken in [
        ("plain", ["plain"]),
        ("wrapped", ["plain"]),
        ("needs", ["plain", "causal"]),
        ("declines", []),
    ]:
        assert [name for name in ATTENTION if not is_skipped(records[kernel, name])] == taken
        assert_passed(*(records[kernel, name] for name in taken))
    assert "'causal'" in records["plain", "causal"]["err"]["msg"]
    if device == "cuda":
        record = records["notes", "plain"]
        assert record["lat_ms"]["clock"] == "graph" and not record["kernel"].startswith("unknown"), record


def test_backward_is_autograds_or_the_kernels_own(device):
    def halves_dk(*arguments, **options):
        dq, dk, dv, *_ = any_backward(*arguments, **options)
        return dq, dk / 2, dv

    kernels = {
        "autograd": any_attention,
        "own": lab.Kernel(None, any_backward),
        "wrong": lab.Kernel(any_attention, halves_dk),
        "forward only": lambda *inputs, **options: any_attention(*inputs, **options).detach(),
    }
    tables = {name: ATTENTION[name] for name in ("causal", "bhsd", "packed", "documents")}
    records = bench(tables, kernels, device, backward=True)
    for name in tables:
        assert_passed(records["autograd", name], records["own", name])
        assert failure(records["wrong", name]).startswith("dk ") and is_skipped(records["forward only", name])


def test_the_other_operations_take_kernels_too(device):
    tables = {
        "mm": 'op = "matmul"\nrows = 16\ninner = 24\ncolumns = 40\ntransposed = true',
        "mm_backward": 'op = "matmul"\nrows = 16\ninner = 24\ncolumns = 40\ntransposed = true\npass = "backward"',
        "softmax": 'op = "softmax"\nrows = 3\ncolumns = 50\nalgorithm = "online"',
        "log": 'op = "softmax"\nrows = 3\ncolumns = 50\nlog = true',
        "add": 'op = "add"\nelements = 99',
        "paged": f'op = "decode"\n{SIZES}kv_lengths = [40, 9]\nlengths = [3, 1]\npage_size = 16',
        "latent": f'op = "decode"\n{SIZES}kv_heads = 1\nvalue_dim = 32\nkv_len = 40\nlatent = true',
        "fp8": f'op = "decode"\n{SIZES}kv_len = 40\nfp8_cache = true',
    }

    def gradients(grad, a, b):
        return undivided.matmul(grad, b.mT), undivided.matmul(a.mT, grad)

    kernels = {
        "matmul": lab.Kernel(undivided.matmul, op="matmul"),
        "matmul_own": lab.Kernel(None, gradients, "matmul"),
        "softmax": lab.Kernel(lambda x: x.softmax(-1), op="softmax"),
        "log_softmax": lab.Kernel(F.log_softmax, op="log_softmax"),
        "add": lab.Kernel(torch.add, op="add"),
        "decode": lab.Kernel(undivided.attention_cached, op="decode"),
    }
    records = bench(tables, kernels, device, "", dtype=torch.float32 if device == "cpu" else "float16")
    ran = [key for key, record in records.items() if not is_skipped(record)]
    assert [name for _, name in ran] == ["mm", "mm_backward", *list(tables)[1:]]
    assert_passed(*map(records.get, ran))
    assert_passed(*bench({"mm": tables["mm"]}, {"inferred": undivided.matmul}, device, "").values())


def test_careless_kernels_fail(device, capfd):
    def strays(q, k, v):
        out = torch.empty_like(q).copy_(plain(q, k, v))
        write_zeros(out.data_ptr() + out.nbytes, out.device)
        return out

    def no_maximum(q, k, v):
        q, k, v = (x.transpose(1, 2).double() for x in (q, k, v))
        powers = (q @ k.mT / 8).float().exp().double()
        return (powers @ v / powers.sum(-1, True)).transpose(1, 2).bfloat16()

    def flaky(factor):
        sums, calls = [], itertools.count(1)

        def kernel(q, k, v):
            sums.append(q.sum().item())
            is_late = len(sums) > 2 and sums[-2] != sums[0]
            return plain(q, k, v) * (factor if is_late and next(calls) % 10 == 0 else 1)

        return kernel

    def raises(q, k, v):
        raise KeyError("planted")

    def tail(q, k, v):
        return F.pad(plain(q, k, v)[:, :64], (0, 0, 0, 0, 0, 16))

    kernels = {"strays": strays, "naive": no_maximum, "gross": flaky(2), "slight": flaky(1.1), "tail": tail}
    records = bench({"a": "seq_len = 80"}, kernels | {"raises": raises, "none": lambda q, k, v: None}, device)
    assert "4 bytes past the end" in failure(records["strays", "a"])
    assert failure(records["naive", "a"]).startswith("on large values")
    assert failure(records["gross", "a"]).startswith("in repeated call 10, ")
    assert failure(records["slight", "a"]).startswith("in a repeated call, out ")
    assert "in tokens 64 to 79 of 80 (the last, partial tile of 64)" in failure(records["tail", "a"])
    assert records["raises", "a"]["err"] == {"type": "KeyError", "msg": "'planted'"}
    assert "got NoneType" in records["none", "a"]["err"]["msg"]
    assert ", in raises\n" in capfd.readouterr().out


def test_an_error_in_rows_that_the_rule_does_not_sample_fails():
    def one_row(q, k, v):
        out = plain(q, k, v)
        out[0, 1001, 3] = 1
        return out

    [record] = bench({"a": "seq_len = 2048\nheads = 16\nhead_dim = 16"}, {"one": one_row}, shared="").values()
    assert record["corr"]["sampled"] and "tokens 1001 of 2048 and heads 3 of 16" in failure(record)


def test_a_suite_runs_beside_ours_and_the_peers(tmp_path, capfd):
    threads = torch.get_num_threads()
    options = {"filter": "plain_small", "device": "cpu", "peers": "torch", "rounds": 2, "out": tmp_path / "a.jsonl"}
    result = lab.bench("hub", kernels={"undivided_mine": plain}, **options)
    assert [record["tags"]["family"] for record in result.records] == ["undivided", "user", "peer"]
    assert result.records == [json.loads(line) for line in options["out"].read_text().splitlines()]
    assert repr(result) == "<2 passed, 0 failed>" and torch.get_num_threads() == threads
    assert "hub forward, undivided_mine: " in capfd.readouterr().out


def test_a_slow_kernel_gets_fewer_calls():
    def slow(q, k, v):
        time.sleep(0.01)
        return plain(q, k, v)

    record = bench({"plain": ATTENTION["plain"]}, {"slow": slow})["slow", "plain"]
    assert record["ok"] and record["lat_ms"]["calls"] <= 25 and record["lat_ms"]["p50"] >= 10, record


def test_bad_use_is_named_and_ctrl_c_stops():
    run = functools.partial(lab.bench, device="cpu", rounds=1, peers=[], filter="plain_small")
    for suite, kernels, words in [
        ("hup", {"a": plain}, "hub"),
        ("hub", {"undivided": plain}, "a unique name"),
        ("hub", {"a": 3}, "a callable or a lab.Kernel"),
    ]:
        with pytest.raises(ValueError, match=words):
            run(suite, kernels=kernels)
    with pytest.raises(ValueError, match="among attention"):
        lab.Kernel(plain, op="conv")

    def interrupted(q, k, v):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run("hub", kernels={"a": interrupted})


def test_the_command_takes_kernels_from_files(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "neighbour.py").write_text("from undivided import attention")
    (tmp_path / "mine.py").write_text("from neighbour import attention\ndef wrong(q, k, v): return v.clone()")
    (tmp_path / "broken.py").write_text("import no_such_module")

    def command(verb, *sources):
        kernels = [f"--kernel={source}" for source in sources]
        arguments = ["undivided", *verb.split(), file({"a": "seq_len = 40"}), "--device=cpu", *kernels]
        return _native.lab(arguments, Implementations()), "".join(capfd.readouterr())

    assert command("bench --rounds=1 --out=a.jsonl", "mine.py:attention", "other=undivided:attention")[0] == 0
    names = [json.loads(line)["impl"] for line in Path("a.jsonl").read_text().splitlines()]
    assert names[:3] == ["undivided", "attention", "other"]
    for verb, sources, status, words in [
        ("verify --backward", ["mine.py:attention"], 0, "2 passed, 0 failed"),
        ("verify", ["mine.py:attention", "undivided:attention", "mine.py:wrong"], 1, "3 passed, 1 failed"),
        ("verify", ["mine.py"], 2, "expected --kernel [NAME=]FILE.py:FUNCTION"),
        ("verify", ["mine.py:atention"], 2, "expected one of attention, wrong in mine.py"),
        ("verify", ["yours.py:attention"], 2, "no Python file yours.py"),
        ("verify", ["broken.py:attention"], 2, "No module named 'no_such_module'"),
    ]:
        found, text = command(verb, *sources)
        assert found == status and words in text, text


def test_the_regression_gate_passes_a_triton_kernel_and_stops_a_broken_one(device, tmp_path):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the example takes the GPU")
    old, broken = EXAMPLES / "triton_attention.py", tmp_path / "broken.py"
    broken.write_text(old.read_text().replace("keys[None, :] <= diagonal", "keys[None, :] < diagonal"))

    def gate(new):
        # Time on a shared machine says little.
        options = [str(old), str(new), str(EXAMPLES / "regression_gate.toml"), "--threshold=0.99", "--rounds=1"]
        command = [sys.executable, str(EXAMPLES / "regression_gate.py"), *options]
        return subprocess.run(command, capture_output=True, text=True)

    done = gate(broken)
    assert done.returncode == 1 and "1 newly failing" in done.stdout, done
    rows = [line.split() for line in done.stdout.splitlines() if " mine " in line]
    assert [row[2] for row in rows[:4]] == ["ok", "ok", "ok", "FAIL"], done.stdout


def test_a_kernel_is_not_judged_on_a_function_that_it_does_not_get():
    records = bench({"alibi": 'seq_len = 80\nfunction = "alibi"'}, {"mine": any_attention})
    assert is_skipped(records["mine", "alibi"])


@pytest.mark.parametrize("backward", [False, True])
def test_a_kernel_for_norms(backward):
    kernels = {"right": functools.partial(undivided.rms_norm, eps=1e-5), "wrong": lambda x, weight: x * weight}
    donates = functorch_config.donated_buffer
    result = lab.bench(
        "norms", filter="rms_norm_fwd_512x2048", kernels=kernels, device="cpu", peers=[], rounds=1, backward=backward
    )
    verdicts = {(record["impl"], record["ok"]) for record in result.records if record["tags"]["family"] == "user"}
    assert verdicts == {("right", True), ("wrong", False)} and functorch_config.donated_buffer == donates


@pytest.mark.gpu
def test_a_slow_launch_is_not_timed(monkeypatch):
    def sample_ms():
        (record,) = bench({"plain": ATTENTION["plain"]}, {"mine": any_attention}, device="cuda").values()
        assert record["lat_ms"]["clock"] == "graph"
        return record["lat_ms"]["p50"] * record["lat_ms"]["calls"]

    usual, replay = sample_ms(), Implementation.replay
    monkeypatch.setattr(Implementation, "replay", lambda self: time.sleep(0.003) or replay(self))
    # Other processes may share the GPU, and only lengthen a sample.
    assert min(sample_ms() for _ in range(5)) < usual + 1.5
