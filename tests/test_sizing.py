"""GEMMs, softmax and add in the wheel's command, beside their peers."""

import json

import pytest
import torch
from undivided import _native
from undivided.lab._bench import Implementations


@pytest.fixture
def command(tmp_path):
    """Runs the command in this process, and gives its records."""

    def run(arguments):
        path, threads = tmp_path / "records.jsonl", torch.get_num_threads()
        path.write_text("")
        status = _native.lab(["undivided", *arguments.split(), "--rounds=1", "--out", str(path)], Implementations())
        torch.set_num_threads(threads)
        records = [json.loads(line) for line in path.read_text().splitlines()]
        assert status == 0 and all(record["ok"] for record in records), records
        return records

    return run


def test_every_basic_task_has_its_peers(command):
    records = command("bench basics --device=cpu --peers=torch,numpy,undivided-python")
    names = [record["impl"] for record in records]
    assert [names.count(name) for name in ("undivided", "torch", "numpy", "undivided-python")] == [5, 5, 1, 5]


@pytest.mark.parametrize("options", ["", "--transposed", "--backward", "--transposed --backward"])
def test_torch_is_given_the_same_gemm(command, options):
    records = command(f"sweep bmm --batch=3 --rows=20 --inner=33 --columns=17 --device=cpu --peers=torch {options}")
    assert [record["impl"] for record in records] == ["undivided", "torch"]


def test_size_measures_the_peers_gain_too(command, capfd):
    model = "--hidden=128 --heads=2 --vocab=1001 --batch=1 --seq=64 --dtype=float32"
    records = command(f"size {model} --device=cpu --measure --peers=torch")
    logits = [record["wl"]["columns"] for record in records if record["wl"]["suite"] == "size_logit_block"]
    assert logits == [1001, 1001, 1024, 1024]
    [row] = [line for line in capfd.readouterr().out.splitlines() if line.startswith("vocabulary ")]
    assert sum(cell.endswith("x") for cell in row.split()) == 3, row


@pytest.mark.gpu
def test_a_sweep_names_each_kernel_and_passes_a_point_that_is_too_large(tmp_path, capfd):
    path = tmp_path / "sweep.jsonl"
    sizes = ["--rows=268435456,256", "--inner=512", "--columns=1001,1024"]
    assert _native.lab(["undivided", "sweep", "mm", *sizes, "--rounds=1", "--out", str(path)], Implementations()) == 0
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert [record["err"]["type"] for record in records[:2]] == ["OutOfMemory"] * 2
    assert [record["impl"] for record in records[2:]] == ["undivided", "cublas"] * 2
    for record in records[2:]:
        assert record["ok"] and record["lat_ms"]["clock"] == "graph", capfd.readouterr().out
        assert record["kernel"] and not record["kernel"].startswith("unknown"), record


@pytest.mark.gpu
def test_size_measures_on_a_gpu(command, capfd):
    command("size --hidden=256 --heads=4 --vocab=5003 --batch=1 --seq=1024 --peers=cublas,fa2")
    [row] = [line for line in capfd.readouterr().out.splitlines() if line.startswith("vocabulary ")]
    assert sum(cell.endswith("x") for cell in row.split()) == 3, row
