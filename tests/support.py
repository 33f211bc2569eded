"""Attention in plain torch, checks by the accuracy rule, and small inputs whose results are known."""

import contextlib
import math
import subprocess
import sys
import textwrap
from unittest import mock

import torch
from undivided import _native, _torch

INF = math.inf


def plain_attention(q, k, v, *, kept=None, **options):
    """(out, lse) of (batch, sequence, heads, dim) inputs, in float64."""
    (batch, queries, heads, dim), keys, device = q.shape, k.shape[1], q.device
    k, v = (x.double().repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k) * options.get("scale", dim**-0.5)
    if softcap := options.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)

    whole = (torch.zeros(batch, device=device), torch.full((batch,), keys, device=device))
    start, end = (side.view(-1, 1, 1, 1) for side in options.get("key_range", whole))
    diagonal = options.get("diagonal", 0 if options.get("causal") == "top_left" else end - queries)
    key = torch.arange(keys, device=device)
    ahead = key - (torch.arange(queries, device=device)[:, None] + diagonal)
    left, right = (INF if side in (None, -1) else side for side in options.get("window", (None, None)))
    seen = (start <= key) & (key < end) & (-left <= ahead) & (ahead <= (0 if options.get("causal") else right))
    if "bias" in options:
        scores = scores + options["bias"].double()
    if "alibi" in options:
        scores = scores - options["alibi"].double().view(-1, heads, 1, 1) * ahead.abs()
    scores = scores.masked_fill(~(seen & options.get("mask", True)), -INF)
    if "sinks" in options:
        scores = torch.cat([scores, options["sinks"].double().view(1, -1, 1, 1).expand(batch, -1, queries, 1)], -1)

    empty = (scores == -INF).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :keys]
    weights = weights if kept is None else weights * kept
    out = torch.einsum("bhqk,bkhd->bqhd", weights, v)
    return out, scores.logsumexp(-1).masked_fill(empty[..., 0], -INF)


@contextlib.contextmanager
def under_the_rule():
    """Judges each pass of attention inside by the accuracy rule, against the reference of its own arguments."""

    def on_cpu(x):
        return x.detach().cpu() if isinstance(x, torch.Tensor) else x

    def judged(name):
        run = getattr(_native, name)

        def checked(framework, q, k, v, options, *rest):
            results = run(framework, q, k, v, options, *rest)
            if results is not None:
                grads = (rest[0]["grad"], rest[0]["grad_lse"]) if name == "attention_backward" else (None, None)
                found = [on_cpu(x) for x in results[: {"attention": 2, "sdpa": 1}.get(name)]]
                inputs = *map(on_cpu, (q, k, v)), {key: on_cpu(x) for key, x in options.items()}, *map(on_cpu, grads)
                failures = _native.judge(_torch.FRAMEWORK, *inputs, found)
                assert not failures, failures
                passes.append(results)
            return results

        return checked

    passes = []
    with mock.patch.multiple(_native, **{name: judged(name) for name in ("attention", "sdpa", "attention_backward")}):
        yield passes


def assert_means(name, ours, exact, dtype=None):
    """A call computes the right formula: no element is off by over two roundings of the largest (f32: 1e-5)."""
    assert ours.shape == exact.shape, name
    assert torch.equal(ours == -INF, exact == -INF), name
    ours, exact = (x.detach().masked_fill(exact == -INF, 0) for x in (ours, exact))
    rounding = max(torch.finfo(ours.dtype).eps, torch.finfo(dtype or ours.dtype).eps, 5e-6)
    error, allowed = (ours - exact).abs().max(), 2 * rounding * exact.abs().max()
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_matches_plain(ours, plain, leaves):
    """`ours(**leaves)` and `plain(**leaves)` give (out, lse). Both results and every gradient must agree."""
    upstream = []

    def results(attend, convert):
        inputs = {name: convert(x.detach()).requires_grad_() for name, x in leaves.items()}
        out, lse = attend(**inputs)
        if not upstream:
            upstream.extend([torch.randn_like(out), torch.randn_like(lse)])
        grads = [grad.to(x.dtype) for grad, x in zip(upstream, (out, lse), strict=True)]
        gradients = torch.autograd.grad((out, lse), list(inputs.values()), grads)
        return {"out": out, "lse": lse, **{f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}}

    with under_the_rule() as passes:
        found = results(ours, lambda x: x)
    assert len(passes) == 2
    exact = results(plain, torch.Tensor.double)
    for name in found:
        assert_means(name, found[name], exact[name], leaves["q"].dtype)


def assert_near(found, expected):
    tolerance = 1e-5 if found.dtype == torch.float32 else 6e-3
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, check_dtype=False)


def normal(device, dtype=torch.bfloat16, *, batch=2, queries=70, keys=70, heads=4, key_heads=4, dim=64, value_dim=64):
    shapes = (batch, queries, heads, dim), (batch, keys, key_heads, dim), (batch, keys, key_heads, value_dim)
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def counting(device, queries=4, keys=4, dtype=torch.bfloat16, batch=1, heads=1):
    """q = k = 0 and v[j] = j, so that an output row is the mean of the indices of the keys that it sees."""
    q, k = (torch.zeros(batch, length, heads, 64, device=device, dtype=dtype) for length in (queries, keys))
    return q, k, torch.arange(keys, device=device, dtype=dtype).view(1, keys, 1, 1).expand_as(k).contiguous()


def learning(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def rows(x):
    """The one value in each row of a result with one batch entry and one head."""
    torch.testing.assert_close(x, x[..., :1].expand_as(x), rtol=0, atol=0, equal_nan=True)
    return x[..., 0].flatten().tolist()


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def run_python(code):
    """Runs a program in a fresh interpreter; it must end well."""
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(code)], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
