"""DTensor, tensor parallelism and FSDP under torchrun, against one process. Run as a program, this file is one rank."""

import copy
import sys
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
import undivided
from support import int32, normal
from test_distributed import launch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_leaves
from tracing import step
from undivided import ops

WHOLE, SUMS = Replicate(), Partial()


@pytest.mark.slow
def test_two_processes_agree_with_one():
    launch(2, "cpu", __file__)


def assert_near(found, expected):
    found = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in found]
    torch.testing.assert_close(found, list(expected), rtol=1e-4, atol=1e-4)


def assert_shards(mesh, call, inputs, placements, expected, trains=True):
    """The results and gradients are one process's. If `expected` is a placement, the call sends nothing."""
    shards = [distribute_tensor(x, mesh, [own]) for x, own in zip(inputs, placements, strict=True)]
    assert_near(
        step(lambda *x: [y.full_tensor() for y in tree_leaves(call(*x))], shards, trains), step(call, inputs, trains)
    )
    if expected is not None:
        with CommDebugMode() as traffic:
            assert tree_leaves(call(*shards))[0].placements == (expected,)
        assert traffic.get_total_counts() == 0


def check_attention(mesh):
    def inputs(key_heads=2, heads=4):
        return normal("cpu", torch.float32, queries=6, keys=10, heads=heads, key_heads=key_heads, dim=8, value_dim=8)

    def everything(q, k, v, bias, sinks, mask, start, end):
        options = {"bias": bias, "sinks": sinks, "mask": undivided.prepare_mask(mask), "key_range": (start, end)}
        return undivided.attention(q, k, v, causal=True, return_lse=True, **options)

    check, attention = partial(assert_shards, mesh), undivided.attention
    others = [torch.randn(4, 6, 10), torch.randn(4), torch.rand(2, 1, 6, 10) > 0.2, *int32([[0, 1], [9, 10]], "cpu")]
    for axis in 0, 2:
        check(attention, inputs(), [Shard(axis)] * 3, Shard(axis))
        check(everything, inputs() + others, [Shard(axis)] * 3 + [WHOLE] * 5, Shard(axis))
    # The same shapes and placements as before, with another meaning.
    check(attention, inputs(6, 6), [Shard(2)] * 3, Shard(2))
    square = [torch.randn(2, 6, 6, 8) for _ in "qkv"]
    for layout, axis in ("bshd", 2), ("bhsd", 1):
        for sharded in 1, 2:
            check(
                partial(attention, layout=layout),
                square,
                [Shard(sharded)] * 3,
                Shard(axis) if sharded == axis else None,
            )
    check(attention, inputs(1), [Shard(2), WHOLE, WHOLE], Shard(2))
    check(attention, inputs(3, 6), [Shard(2)] * 3, None)
    check(attention, inputs(3, 3), [Shard(2)] * 3, Shard(2))
    check(partial(attention, dropout=0.5, seed=3), inputs(), [Shard(2)] * 3, None)
    packed = [x[0] for x in inputs()] + [int32([0, 2, 6], "cpu"), int32([0, 7, 10], "cpu")]
    check(undivided.attention_varlen, packed, [Shard(1)] * 3 + [WHOLE] * 2, Shard(1))

    def halves(q, k, v):
        parts = [attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(4), slice(4, 10))]
        return undivided.merge(*zip(*parts, strict=True))

    if torch.__version__ >= "2.9":
        check(halves, inputs(), [Shard(2)] * 3, Shard(2))

    def append(q, k, v, lengths, new):
        return undivided.attention_cached(q, k, v, lengths, new_k=new, new_v=new, causal=True)

    cached = [*inputs(), int32([3, 4], "cpu"), torch.randn(2, 6, 2, 8)]
    for axis in 0, 2:
        check(append, cached, [*[Shard(axis)] * 3, WHOLE, Shard(axis)], Shard(axis), trains=False)
    check(append, cached, [Shard(2), *[WHOLE] * 4], None, trains=False)
    check(undivided.attention_cached, cached[:4], [*[Shard(1)] * 3, WHOLE], None, trains=False)
    with pytest.raises((ValueError, RuntimeError), match="expected k_cache to be sharded only"):
        check(append, cached, [WHOLE, Shard(1), Shard(1), WHOLE, WHOLE], None, trains=False)

    def draft(q, k, v, lengths, tree):
        return undivided.attention_cached(q, k, v, lengths, tree_mask=tree)

    def write(k, v, new, slots):
        undivided.write_cache(k, v, new, new, slots)
        return k, v

    for axis in 0, 2:
        drafted = [*inputs(), int32([8, 9], "cpu"), torch.rand(2, 1, 6, 6) > 0.5]
        check(draft, drafted, [*[Shard(axis)] * 3, WHOLE, WHOLE], Shard(axis), trains=False)
    if torch.__version__ < "2.9":
        return
    written = [*inputs()[1:], torch.randn(3, 2, 8), torch.tensor([19, -1, 4])]
    check(write, written, [Shard(2), Shard(2), Shard(1), WHOLE], Shard(2), trains=False)
    with pytest.raises((ValueError, RuntimeError), match="expected k_cache to be sharded only by KV head"):
        check(write, written, [Shard(0), Shard(0), WHOLE, WHOLE], None, trains=False)


def check_dropout(mesh):
    # With v the identity the output is the kept weights, and with that gradient dv is their transpose.
    zeros, identity = torch.zeros(1, 32, 2, 32), torch.eye(32)[None, :, None].repeat(1, 1, 2, 1)
    for placement in Shard(2), WHOLE:
        q, v = (distribute_tensor(x, mesh, [placement]) for x in (zeros, identity))
        torch.manual_seed(0 if placement == Shard(2) else dist.get_rank())
        out = undivided.attention(q, q, v.requires_grad_(), dropout=0.5)
        out.backward(distribute_tensor(identity, mesh, [WHOLE]))
        dropped = out.full_tensor() == 0
        assert out.placements == (placement,) and not torch.equal(dropped[:, :, 0], dropped[:, :, 1])
        assert torch.equal(dropped, v.grad.full_tensor().transpose(1, 3) == 0)
        assert torch.equal(dropped, distribute_tensor(dropped.float(), mesh, [WHOLE]).to_local().bool())
    torch.manual_seed(0)


def check_gemms_and_rows(mesh):
    check, x, weight, bias = partial(assert_shards, mesh), torch.randn(2, 6, 8), torch.randn(4, 8), torch.randn(4)
    gelu = partial(undivided.linear, activation="gelu")
    for of_x, of_weight, expected in [
        (Shard(0), WHOLE, Shard(0)),
        (Shard(1), WHOLE, Shard(1)),
        (WHOLE, Shard(0), Shard(2)),
        (Shard(2), Shard(1), SUMS),
    ]:
        # A weight's gradient flattens the rows. torch 2.11 cannot with an inner axis sharded, in its own linear either.
        trains = of_x != Shard(1) or torch.__version__ >= "2.16"
        check(lambda x, weight: undivided.matmul(x, weight.T), [x, weight], [of_x, of_weight], expected, trains)
        check(undivided.linear, [x, weight, bias], [of_x, of_weight, WHOLE], expected, trains)
        check(gelu, [x, weight, bias], [of_x, of_weight, WHOLE], None if expected == SUMS else expected, trains)
        check(gelu, [x, weight, bias], [of_x, of_weight, WHOLE], None, trains=False)
    check(undivided.matmul, [x, x.mT[:1]], [Shard(0), WHOLE], Shard(0))
    check(undivided.matmul, [x, weight[0]], [Shard(2), Shard(0)], SUMS)
    for axis in range(3):
        check(undivided.softmax, [x], [Shard(axis)], None if axis == 2 else Shard(axis))
        check(undivided.add, [x, x[0, :1]], [Shard(axis), WHOLE], Shard(axis))
        placements, expected = [Shard(axis), WHOLE, WHOLE], None if axis == 2 else Shard(axis)
        check(undivided.layer_norm, [x, x[:, :1], x[0, 0]], placements, expected)
        check(lambda x, y: undivided.rms_norm(x, residual=y), [x, x.cos()], [Shard(axis)] * 2, expected)

    def rotate(x, table, positions=None):
        return (
            undivided.apply_rotary(x, undivided.Rotary(table.detach(), table.detach()), positions=positions)
            + 0 * table.sum()
        )

    for axis in range(3):
        inputs = [torch.randn(2, 4, 2, 8), torch.randn(5, 4), torch.randint(5, (2, 4))]
        check(rotate, inputs, [Shard(axis), WHOLE, WHOLE], Shard(axis))
        check(rotate, inputs[:2], [Shard(axis), WHOLE], None if axis == 1 else Shard(axis))


def check_fused_layers(mesh):
    check, (x, gate, up, down) = partial(assert_shards, mesh), map(torch.randn, [(6, 8), (4, 8), (4, 8), (8, 4)])

    def mlp(x, gate, up, down):
        return ops.mlp(x, up, down, "silu", gate_weight=gate, residual=x)

    for of_x, of_weight, expected in (
        (Shard(0), WHOLE, Shard(0)),
        (WHOLE, Shard(0), Shard(1)),
        (Shard(1), Shard(1), None),
    ):
        check(undivided.gated_linear, [x, gate, up], [of_x, of_weight, of_weight], expected)
        check(
            lambda x, up, y: undivided.linear(x, up, residual=y), [x, up, x[:, :4]], [of_x, of_weight, WHOLE], expected
        )
    check(mlp, [x, gate, up, down], [Shard(0), WHOLE, WHOLE, WHOLE], Shard(0))
    check(mlp, [x, gate, up, down], [WHOLE, Shard(0), Shard(0), Shard(1)], SUMS)
    weights, offsets = torch.randn(2, x.shape[1], 6), torch.tensor([1, 5], dtype=torch.int32)
    check(undivided.grouped_matmul, [x, weights, offsets], [WHOLE, Shard(2), WHOLE], Shard(1))
    routing = [torch.randint(2, (len(x), 2)), torch.rand(len(x), 2)]
    check(undivided.experts, [x, weights.mT, weights[..., :3], *routing], [Shard(0), *[WHOLE] * 4], Shard(0))
    for reduction, expected in ("none", Shard(0)), ("sum", SUMS), ("mean", None):
        loss = partial(undivided.linear_cross_entropy, reduction=reduction)
        check(loss, [x, up, torch.tensor([0, -100, 3, 1, 1, 2])], [Shard(0), WHOLE, Shard(0)], expected)


class Linear(torch.nn.Linear):
    def forward(self, x):
        return undivided.linear(x, self.weight, self.bias)


class Block(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend, self.q, self.k, self.v, self.o = (
            attend,
            Linear(32, 32),
            Linear(32, 16),
            Linear(32, 16),
            Linear(32, 32),
        )

    def forward(self, x):
        q, k, v = (layer(x).view(*x.shape[:2], -1, 8).transpose(1, 2) for layer in (self.q, self.k, self.v))
        return self.o(self.attend(q, k, v).transpose(1, 2).flatten(2))


def check_models(mesh):
    def passes(model, x):
        out = model(x)
        out.sin().mean().backward()
        return [out, *(weight.grad for weight in model.parameters())]

    ours, x = partial(undivided.attention, layout="bhsd", causal=True), torch.randn(4, 6, 32)
    whole = Block(ours)
    split, compiled, sharded = (copy.deepcopy(whole) for _ in range(3))
    expected = passes(whole, x)
    plan = {name: ColwiseParallel(use_local_output=False) for name in "qkv"} | {"o": RowwiseParallel()}
    assert_near(passes(parallelize_module(split, mesh, plan), x), expected)
    parallelize_module(compiled, mesh, plan).compile(backend="aot_eager", fullgraph=True)
    assert_near(passes(compiled, x), expected)
    for module in *sharded.children(), sharded:
        # In torch 2.8, gloo's average is a sum.
        fully_shard(module, mesh=mesh).set_force_sum_reduction_for_comms(True)
    assert_near(passes(sharded, x.chunk(2)[dist.get_rank()])[1:], expected[1:])


def check_the_patch(mesh):
    inputs = [torch.randn(2, 4, 6, 8) for _ in "qkv"]
    with undivided.patch(), pytest.MonkeyPatch.context() as watch:
        calls = []
        for name in "attention", "sdpa":
            run = getattr(undivided._native, name)
            watch.setattr(undivided._native, name, lambda *x, name=name, run=run: calls.append(name) or run(*x))
        # torch has no sharding rule for its backward pass on a CPU.
        assert_shards(mesh, torch.nn.functional.scaled_dot_product_attention, inputs, [Shard(1)] * 3, None, False)
    # The shards come through torch's fused operator, and the whole tensors directly.
    assert calls == ["attention", "sdpa"]


def main(device):
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    torch.manual_seed(0)
    for check in check_attention, check_dropout, check_gemms_and_rows, check_fused_layers, check_models:
        check(mesh)
    # torch 2.11 has no sharding rule for its own attention on a CPU.
    if torch.__version__ >= "2.16":
        check_the_patch(mesh)
    dist.barrier()
    dist.destroy_process_group()
    print("rank passed")


if __name__ == "__main__":
    main(sys.argv[1])
