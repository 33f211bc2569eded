"""Ring attention and Ulysses under torchrun, against one process. Run as a program, this file is one rank."""

import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import undivided
from support import learning, normal
from undivided.distributed import _ring, ring_attention, shard, ulysses_attention, unshard


def launch(ranks, device, program=__file__):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--nproc-per-node={ranks}", program, device], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0 and done.stdout.count("rank passed") == ranks, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_processes_agree_with_one(ranks):
    launch(ranks, "cpu")


@pytest.mark.gpu
def test_on_as_many_gpus_as_there_are():
    launch(max(ranks for ranks in (1, 2, 4) if ranks <= torch.cuda.device_count()), "cuda")


def test_a_missing_group_is_named():
    with pytest.raises(RuntimeError, match="init_process_group"):
        ring_attention(*normal("cpu"))


def assert_agrees(attend, inputs, group=None, zigzag=False, **options):
    """The output, the LSE and every gradient. `inputs` are whole, and the same on every rank."""
    order = {"group": group, "zigzag": zigzag}
    learnt = [x for x in options.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    axis = 2 if options.get("layout") == "bhsd" else 1
    inputs = learning(*inputs)
    whole = undivided.attention(*inputs, return_lse=True, **options)
    grads = [torch.randn_like(x) for x in whole]
    expected = [*whole, *torch.autograd.grad(whole, inputs + learnt, grads)]

    parts = learning(*(shard(x, axis, **order) for x in inputs))
    results = attend(*parts, return_lse=True, **options, **order if zigzag else {"group": group})
    grads = shard(grads[0], axis, **order), shard(grads[1], 2, **order)
    found = [*results, *torch.autograd.grad(results, parts + learnt, grads)]
    for i, axis_of_tokens in enumerate([axis, 2, axis, axis, axis]):
        found[i] = unshard(found[i], axis_of_tokens, **order)
    for share in found[5:]:
        dist.all_reduce(share, group=group)
    tolerance = {torch.float32: 2e-5, torch.float16: 1e-2, torch.bfloat16: 6e-2}[inputs[0].dtype]
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def check_agreement(device, dtype, ranks):
    def inputs(tokens, keys=None, dtype=dtype):
        return normal(device, dtype, queries=tokens * ranks, keys=(keys or tokens) * ranks, heads=8, key_heads=2)

    sinks, slopes = torch.randn(8, device=device, requires_grad=True), torch.rand(8, device=device)
    everything = {"causal": True, "scale": 0.2, "softcap": 4.0, "alibi": slopes, "sinks": sinks}
    for attend, zigzag in (ring_attention, False), (ring_attention, True), (ulysses_attention, False):
        for tokens in 1, 7, 70:
            for options in {}, {"causal": True}, everything, {"window": (tokens + 1, 2)}:
                assert_agrees(attend, inputs(tokens), zigzag=zigzag, **options)
        assert_agrees(attend, inputs(5, keys=9), zigzag=zigzag, sinks=sinks)
        assert_agrees(attend, inputs(70, dtype=torch.bfloat16), zigzag=zigzag, causal=True)
        assert_agrees(attend, [x.transpose(1, 2) for x in inputs(7)], zigzag=zigzag, causal=True, layout="bhsd")
    bias = torch.randn(8, 1, 6 * ranks, device=device, requires_grad=True)
    assert_agrees(ulysses_attention, inputs(6), bias=bias, mask=torch.rand(6 * ranks, 6 * ranks, device=device) > 0.1)
    of_heads = {"score_mod": lambda s, b, h, i, j: s * slopes[h], "mask_mod": lambda b, h, i, j: (i - j).abs() <= h}
    assert_agrees(ulysses_attention, inputs(6), **of_heads)
    if ranks == 4:
        groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
        for attend in ring_attention, ulysses_attention:
            assert_agrees(attend, inputs(6), groups[dist.get_rank() % 2], causal=True)


def check_dropout(device, dtype):
    # With v the identity the output is the kept weights, and with that gradient dv is their transpose.
    zeros, identity = torch.zeros(1, 64, 4, 64, device=device, dtype=dtype), torch.eye(64, device=device, dtype=dtype)
    for attend in ring_attention, ulysses_attention:
        v = shard(identity[None, :, None].expand_as(zeros)).requires_grad_()
        out = attend(shard(zeros), shard(zeros), v, dropout=0.5)
        out.backward(v.detach())
        dropped = unshard(out) == 0
        assert torch.equal(dropped, unshard(v.grad).transpose(1, 3) == 0) and 0.45 < dropped.float().mean() < 0.55
        blocks = dropped.view(4, 16, 4, 4, 16).permute(0, 2, 3, 1, 4).reshape(64, 256)
        assert len(blocks.int().unique(dim=0)) == 64


def check_causal_work_is_balanced_and_overlapped(device, dtype, ranks):
    events, pairs = [], []
    attention, pass_on = _ring.attention, _ring.Group.pass_on

    def computing(q, k, v, **options):
        events.append("compute")
        pairs.append(q.shape[1] * k.shape[1])
        return attention(q, k, v, **options)

    def passing(*arguments):
        events.append("send")
        wait = pass_on(*arguments)
        return lambda: events.append("wait") or wait()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_ring, "attention", computing)
        patch.setattr(_ring.Group, "pass_on", passing)
        ring_attention(*normal(device, dtype, queries=16, keys=16), causal=True)
    if ranks > 1:
        assert sum(pairs) == (2 * ranks + 1) * 8 * 8
    assert " ".join(events).count("send compute") == events.count("wait") == ranks - 1


def check_errors(ranks):
    for attend in ring_attention, ulysses_attention:
        with pytest.raises(ValueError, match="on rank 1"):
            attend(*normal("cpu", queries=4 + dist.get_rank()))
    inputs = normal("cpu", heads=2 * ranks, key_heads=ranks, queries=4, keys=4)
    for function in ring_attention, ulysses_attention, lambda q, *_, **out: unshard(shard(q[:, [0] * ranks]), **out):
        expected = function(*inputs)
        out = torch.full_like(expected, torch.nan)
        assert function(*inputs, out=out) is out and torch.equal(out, expected)
    with pytest.raises(ValueError, match="of one length"):
        ring_attention(*normal("cpu", queries=4), causal=True)
    with pytest.raises(ValueError, match="ranks, got 3"):
        ulysses_attention(*normal("cpu", heads=3, key_heads=3))
    with pytest.raises(ValueError, match=f"multiple of {ranks}"):
        shard(torch.zeros(1, 5))


def main(device):
    dist.init_process_group("gloo" if device == "cpu" else "nccl", timeout=timedelta(seconds=120))
    ranks, dtype = dist.get_world_size(), torch.float32 if device == "cpu" else torch.float16
    if device == "cuda":
        torch.cuda.set_device(dist.get_rank())
    torch.manual_seed(0)
    check_agreement(device, dtype, ranks)
    check_dropout(device, dtype)
    check_causal_work_is_balanced_and_overlapped(device, dtype, ranks)
    if device == "cpu":
        check_errors(ranks)
    dist.barrier()
    dist.destroy_process_group()
    print("rank passed")


if __name__ == "__main__":
    main(sys.argv[1])
