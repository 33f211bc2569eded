"""The wheel's command, whose table has torch's kernels beside ours."""

import itertools
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention
from undivided import _native, _peers
from undivided._peers import attention
from undivided._peers.implementation import Kernel
from undivided.lab._bench import Implementations


def command(*arguments, prelude=""):
    program = f"import sys; {prelude}\nfrom undivided.__main__ import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", program, *map(str, arguments)], capture_output=True, text=True)


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def bench(tmp_path):
    """Runs the command in this process, on the CPU, and gives its records."""

    def run(*arguments):
        path, threads = tmp_path / "records.jsonl", torch.get_num_threads()
        options = ["--device", "cpu", "--rounds", "1", "--out", str(path)]
        status = _native.lab(["undivided", "bench", *arguments, *options], Implementations())
        torch.set_num_threads(threads)
        assert status == 0
        return read(path)

    return run


def test_it_runs_without_torch():
    without_torch = "sys.modules['torch'] = None"
    assert "unavailable: ModuleNotFoundError" in command("info", prelude=without_torch).stdout
    done = command("bench", "flux", "--filter=L64", "--device=cpu", "--rounds=1", prelude=without_torch)
    assert done.returncode == 0 and "1 passed, 0 failed" in done.stdout, done


def test_an_unknown_peer_is_bad_usage():
    done = command("bench", "flux", "--device=cpu", "--peers=cudnn")
    assert done.returncode == 2 and "expected --peers among torch" in done.stderr, done


def test_torch_is_checked_and_timed_on_every_kind_of_workload(bench, capfd):
    kinds = "causal_small,varlen_small,fwd_bhsd_wgmma,gqa_bwd_wgmma,masks_window,masks_documents,masks_bias"
    records = bench("hub", "regression", "masks", "--filter", kinds, "--peers", "torch,undivided-python")
    assert [record["impl"] for record in records].count("torch") == 7
    assert all(record["ok"] and record["lat_ms"]["p50"] > 0 for record in records), records
    assert records[0]["env"]["torch"] == torch.__version__
    assert "x the best peer (geometric mean of 3)" in capfd.readouterr().out


def test_a_faulty_peer_gets_its_record_and_the_run_goes_on(bench, monkeypatch, capfd):
    def declines(q, k, v):
        raise NotImplementedError("planted")

    faults = {"wrong": lambda q, k, v: v.clone(), "short": lambda q, k, v: v[:, 1:].clone(), "declines": declines}
    for name, attend in faults.items():
        monkeypatch.setitem(_peers.PEERS, name, _peers.Peer(("cpu",)))
        monkeypatch.setitem(attention.KERNELS, name, lambda job, attend=attend: Kernel(attend))
    ours, wrong, short, declined = bench("flux", "--filter=L64", "--peers", ",".join(faults))
    assert ours["ok"] and not wrong["ok"] and wrong["absmax"] > 1
    assert "expected the results [((1, 576, 8, 64)" in short["err"]["msg"]
    assert declined["err"] == {"type": "Unsupported", "msg": "planted"}
    assert "best peer" not in capfd.readouterr().out


def test_a_peer_that_changes_its_inputs_or_replays_an_answer_fails_alone(bench, monkeypatch):
    def attend(q, k, v):
        return scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)

    def zeroes(q, k, v):
        return attend(q, k, v), k[0, 5].zero_()

    def replays(q, k, v):
        first[:] = first or [attend(q, k, v)]
        return first[0].clone()

    first, calls = [], itertools.count()
    faults = {
        "zeroes": lambda *inputs: zeroes(*inputs)[0],
        "later": lambda *inputs: zeroes(*inputs)[0] if next(calls) else attend(*inputs),
        "replays": replays,
        "right": attend,
    }
    for name, call in faults.items():
        monkeypatch.setitem(_peers.PEERS, name, _peers.Peer(("cpu",)))
        monkeypatch.setitem(attention.KERNELS, name, lambda job, call=call: Kernel(call))
    records = bench("flux", "--filter=L64", "--peers", ",".join(faults))
    ours, zeroed, later, replayed, right = (record["corr"]["failures"] for record in records)
    assert ours == right == [] and zeroed == later == ["it changed its input k, first at [0, 5, 0, 0]"]
    assert replayed[0].startswith("on fresh inputs after the timing, out at batch 0")


@pytest.mark.slow
def test_the_compiled_baselines_are_given_the_right_problem(bench, monkeypatch):
    compile, modes = torch.compile, []

    def without_inductor(call, mode, **options):
        modes.append(mode)
        return compile(call, backend="eager", **options)

    monkeypatch.setattr(torch, "compile", without_inductor)
    records = bench("flux", "--filter=L64", "--peers=torch_flash_compiled_default,torch_flash_compiled_max_autotune")
    assert [record["ok"] for record in records] == [True] * 3 and modes == ["default", "max-autotune-no-cudagraphs"]


def packed_stand_in(q, k, v, offsets_q, offsets_k, longest_q, longest_k, *, causal=False, window_size=(-1, -1)):
    lengths = offsets_q.diff().tolist()
    assert max(lengths) == longest_q == longest_k and torch.equal(offsets_q, offsets_k)
    outs = []
    for parts in zip(*(x.split(lengths) for x in (q, k, v)), strict=True):
        seen = torch.ones(len(parts[0]), len(parts[0]), dtype=torch.bool)
        seen = seen.tril() if causal or window_size[1] == 0 else seen
        seen = seen.triu(-window_size[0]) if window_size[0] >= 0 else seen
        outs.append(scaled_dot_product_attention(*(x.transpose(0, 1)[None] for x in parts), seen)[0].transpose(0, 1))
    return torch.cat(outs)


@pytest.mark.slow
def test_the_gpu_peers_are_given_the_right_problem(bench, monkeypatch):
    """Stand-ins on the CPU take the place of their kernels."""

    def flex(q, k, v, block_mask, enable_gqa):
        tokens = torch.arange(q.shape[2])
        return scaled_dot_product_attention(q, k, v, block_mask.mask_mod(0, 0, tokens[:, None], tokens))

    monkeypatch.setitem(sys.modules, "fa3_fwd_interface", SimpleNamespace(flash_attn_varlen_func=packed_stand_in))
    monkeypatch.setitem(sys.modules, "torch.nn.attention.varlen", SimpleNamespace(varlen_attn=packed_stand_in))
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: flex)
    for name in ("fa2", "fa3", "varlen", "flex"):
        monkeypatch.setitem(_peers.PEERS, name, _peers.Peer(("cpu",)))
    records = bench("masks", "--filter=window,documents", "--peers=fa2,fa3,varlen,flex")
    failed = [(record["wl"]["name"], record["impl"], record["err"]) for record in records if not record["ok"]]
    assert len(records) == 12
    assert [(name, peer, error["type"]) for name, peer, error in failed] == [("masks_window", "fa3", "Unsupported")]


@pytest.mark.gpu
def test_gpu_implementations_are_timed_in_graphs(tmp_path):
    path = tmp_path / "records.jsonl"
    workloads = "--filter=mha_fwd_bhsd_wgmma,mha_bwd_bhsd"
    done = command("bench", "regression", workloads, "--peers=fa2", "--rounds=2", "--out", path)
    assert done.returncode == 0, done
    records = read(path)
    assert [record["impl"] for record in records] == ["undivided", "fa2"] * 2
    assert all(record["ok"] and record["lat_ms"]["clock"] == "graph" for record in records), done.stdout
