"""Attention in plain torch, the accuracy rule, and small inputs whose results are known."""

import math
import subprocess
import sys
import textwrap

import torch

INF = math.inf


def plain_attention(q, k, v, *, dtype=torch.float64, kept=None, **options):
    """(out, lse) of (batch, sequence, heads, dim) inputs, with scores, weights and output rounded to `dtype`."""
    wide = torch.promote_types(dtype, torch.float32)
    (batch, queries, heads, dim), keys, device = q.shape, k.shape[1], q.device
    k, v = (x.to(wide).repeat_interleave(heads // x.shape[2], 2).to(dtype) for x in (k, v))
    scores = (torch.einsum("bqhd,bkhd->bhqk", q.to(dtype), k) * options.get("scale", dim**-0.5)).to(wide)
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
        scores = scores + options["bias"].to(wide)
    if "alibi" in options:
        scores = scores - options["alibi"].to(wide).view(-1, heads, 1, 1) * ahead.abs()
    scores = scores.masked_fill(~(seen & options.get("mask", True)), -INF)
    if "sinks" in options:
        scores = torch.cat([scores, options["sinks"].to(wide).view(1, -1, 1, 1).expand(batch, -1, queries, 1)], -1)

    empty = (scores == -INF).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0)[..., :keys]
    weights = weights if kept is None else weights * kept
    out = torch.einsum("bhqk,bkhd->bqhd", weights.to(dtype), v)
    return out, scores.logsumexp(-1).masked_fill(empty[..., 0], -INF)


def assert_accurate(name, ours, exact, plain, factor):
    """Our largest error is at most `factor` times plain attention's, plus a rounding (float32: a few)."""
    assert ours.shape == exact.shape, name
    assert torch.equal(ours == -INF, exact == -INF), name
    ours, exact, plain = (x.detach().masked_fill(exact == -INF, 0) for x in (ours, exact, plain))
    rounding = torch.finfo(ours.dtype).eps * (8 if ours.dtype == torch.float32 else 1) * exact.abs().max()
    error, allowed = (ours - exact).abs().max(), factor * (plain - exact).abs().max() + rounding
    assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def assert_matches_plain(ours, plain, leaves):
    """`ours(**leaves)` and `plain(dtype, **leaves)` give (out, lse). Both results and every gradient must agree."""
    dtype, upstream = leaves["q"].dtype, []

    def results(attend, convert):
        inputs = {name: convert(x.detach()).requires_grad_() for name, x in leaves.items()}
        out, lse = attend(**inputs)
        if not upstream:
            upstream.extend([torch.randn_like(out), torch.randn_like(lse)])
        grads = [grad.to(x.dtype) for grad, x in zip(upstream, (out, lse), strict=True)]
        gradients = torch.autograd.grad((out, lse), list(inputs.values()), grads)
        return {"out": out, "lse": lse, **{f"d{name}": x for name, x in zip(inputs, gradients, strict=True)}}

    found = results(ours, lambda x: x)
    exact = results(lambda **inputs: plain(torch.float64, **inputs), torch.Tensor.double)
    rounded = results(lambda **inputs: plain(dtype, **inputs), lambda x: x)
    for name in found:
        assert_accurate(name, found[name], exact[name], rounded[name], 3 if name.startswith("d") else 2)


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
