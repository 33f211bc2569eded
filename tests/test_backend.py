"""The backend's rewrites, on small functions: what each takes, what it must leave, and that no meaning changes."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from backend import Backend, assert_same_meaning
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

SHAPES = {
    **dict.fromkeys("xy", (2, 6, 32)),
    **dict.fromkeys(("w", "w2", "w3"), (32, 32)),
    **dict.fromkeys(("b", "g"), (32,)),
    **dict.fromkeys(("scale", "shift"), (2, 1, 32)),
    **dict.fromkeys(("cos", "sin"), (6, 1, 16)),
    **dict.fromkeys("qkv", (2, 6, 2, 16)),
    "both": (64, 32),
}


def inputs_of(call, device, trains=True, dtype=torch.float32, tokens=6):
    """By the names of its parameters."""

    def make(name):
        if name == "target":
            return torch.randint(-1, 32, (2, tokens), device=device)
        shape = [tokens if size == 6 else size for size in SHAPES[name]]
        tensor = torch.randn(shape, device=device, dtype=dtype) / (5 if len(shape) == 2 else 1)
        return tensor.requires_grad_(trains and name not in ("cos", "sin"))

    return [make(name) for name in call.__code__.co_varnames[: call.__code__.co_argcount]]


def rms(x, g):
    wide = x.float()
    return g * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def spelled_out_layer_norm(x, g):
    mean = x.mean(-1, keepdim=True)
    return (x - mean) / torch.sqrt((x - mean).square().mean(dim=-1, keepdim=True) + 1e-5) * g


def new_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3.0))))


def rope(q, cos, sin):
    return q * cos + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin


def rope_interleaved(q, cos, sin):
    real, imaginary = q.reshape(*q.shape[:-1], -1, 2).unbind(-1)
    return (q.float() * cos + torch.stack([-imaginary, real], -1).flatten(3).float() * sin).to(q.dtype)


def rope_by_pairs(q, cos, sin):
    (first, second), cos, sin = q.chunk(2, -1), cos[..., :8], sin[..., :8]
    return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)


def rope_by_assignment(q, cos, sin):
    (first, second), cos, sin = q.unflatten(-1, (-1, 2)).unbind(-1), cos[..., 0::2], sin[..., 1::2]
    out = torch.empty_like(q)
    out[..., 0::2] = first * cos - second * sin
    out[..., 1::2] = first * sin + second * cos
    return out


def rope_complex(q, cos, sin):
    angles = torch.complex(cos[..., :8].float(), sin[..., :8].float())
    return torch.view_as_real(torch.view_as_complex(q.float().reshape(*q.shape[:-1], -1, 2)) * angles).flatten(3)


def heads(x):
    return x.unflatten(-1, (-1, 16)).transpose(1, 2)


def attend(q, k, v, **options):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options).transpose(1, 2)


def repeated(k):
    k = k.transpose(1, 2)
    return k[:, :, None].expand(-1, -1, 2, -1, -1).reshape(2, 4, -1, 16)


def fused_gate(x, both):
    up, gate = F.linear(x, both).chunk(2, dim=-1)
    return up * F.silu(gate)


def in_place(x, w, y):
    hidden = F.relu(F.linear(x, w), inplace=True)
    out = F.linear(hidden, w)
    out += y
    return out


def up_first(x, w, w2):
    up = F.linear(x, w2)
    return F.gelu(F.linear(x, w)) * up


def loss(logits, target, **options):
    return F.cross_entropy(logits.float().view(-1, 32), target.flatten(), ignore_index=-1, **options)


def with_sum(x, y, g):
    total = x + y
    return rms(total, g), total


# What each is taken as in training.
TAKEN = [
    ("linear", lambda x, w, b: F.linear(x, w, b)),
    ("linear + gelu", lambda x, w, b: F.gelu(x @ w + b)),
    ("linear + gelu_tanh", lambda x, w, b: new_gelu(torch.addmm(b, x.view(-1, 32), w).view(2, -1, 32))),
    ("linear + silu", lambda x, w: (hidden := F.linear(x, w)) * hidden.sigmoid()),
    ("linear + residual", lambda x, w, y: y + F.dropout(F.linear(x, w), 0.5, training=False)),
    ("linear + gelu + gate", up_first),
    ("linear + silu + gate", fused_gate),
    ("linear + relu + linear + residual", in_place),
    (
        "linear + silu + gate + linear + residual",
        lambda x, w, w2, w3: x + F.linear(F.silu(F.linear(x, w)) * F.linear(x, w2), w3),
    ),
    ("linear + cross_entropy", lambda x, w, b, target: loss(F.linear(x, w, b), target, label_smoothing=0.1)),
    (
        "linear + cross_entropy",
        lambda x, w, target: loss(((x @ w / 3).tanh() * 3)[:, :-1].contiguous(), target[:, 1:], reduction="sum"),
    ),
    ("rms_norm", rms),
    ("add + rms_norm", with_sum),
    ("layer_norm", spelled_out_layer_norm),
    ("layer_norm", lambda x, g, b: F.layer_norm(x, (32,), g, b) * (1 + b) + g),
    ("rotary", rope),
    ("rotary", rope_interleaved),
    ("rotary", rope_by_pairs),
    ("rotary", rope_by_assignment),
    ("rotary", rope_complex),
    ("rms_norm + rotary", lambda q, g, cos, sin: rope_interleaved(F.rms_norm(q, [16], g[:16], 1e-6), cos, sin)),
    ("rms_norm + rotary", lambda x, g, cos, sin: rope(heads(rms(x, g)), cos[:, 0], sin[:, 0])),
    ("attention", lambda q, k, v: attend(q, k, v, is_causal=True, scale=0.3).flatten(2)),
    (
        "attention",
        lambda q, k, v: F.scaled_dot_product_attention(torch.cat([q, q], 2).transpose(1, 2), repeated(k), repeated(v)),
    ),
]


def cases(table):
    """The quick run takes every eighth."""
    marks = [(), *[pytest.mark.slow] * 7]
    return [pytest.param(*case, id=f"{at}-{case[0][:40]}", marks=marks[at % 8]) for at, case in enumerate(table)]


@pytest.mark.parametrize(("what", "call"), cases(TAKEN))
def test_it_is_taken_with_its_gradients(device, what, call):
    assert assert_same_meaning(call, inputs_of(call, device)).taken == [what]


@pytest.mark.slow
@pytest.mark.parametrize(("what", "call"), cases(TAKEN))
def test_it_is_taken_with_dynamic_shapes_in_16_bits(device, what, call):
    samples = [inputs_of(call, device, False, torch.float16, tokens) for tokens in (5, 7)]
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert assert_same_meaning(call, *samples, tolerance=1e-2, dynamic=True).taken


def changed_input(x, w, y):
    product = F.linear(x, w)
    x.mul_(2)
    return product + y


def changed_by_a_view(x, g):
    wide = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)
    wide[0, 1] = 3
    x[0].zero_()
    return wide * g


def changed_table(q, cos, sin):
    own = q * cos
    cos.add_(1)
    return own + torch.cat((-q[..., 8:], q[..., :8]), -1) * sin


def without_gradient(x, w, y):
    with torch.no_grad():
        product = F.linear(x, w)
    return product + y


def chosen_backend(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return attend(q, k, v)


def sum_used_early(x, y, g):
    total = x + y
    return total.sin(), rms(total, g)


# What may be taken of each, and whether it trains.
NEAR_MISSES = [
    ("a shared product", ["linear"], True, lambda x, w: (F.gelu(hidden := F.linear(x, w)), hidden)),
    ("another constant", ["linear"], True, lambda x, w: (hidden := F.linear(x, w)) * (1.702 * hidden).sigmoid()),
    ("alpha", ["linear"], True, lambda x, w, y: torch.add(y, F.linear(x, w), alpha=2)),
    ("a wider residual", ["linear"], True, lambda x, w, y: F.linear(x[:1], w) + y),
    ("two inputs", ["linear", "linear + silu"], True, lambda x, y, w: F.silu(F.linear(x, w)) * F.linear(y, w)),
    ("dropout", ["linear"], True, lambda x, w, y: y + F.dropout(F.linear(x, w), 0.5)),
    ("a detached step", ["linear"], True, lambda x, w, y: y + F.linear(x, w).detach()),
    ("a change of the grad mode", [], True, without_gradient),
    ("a changed input", [], False, changed_input),
    ("a changed view", ["rms_norm"], False, changed_by_a_view),
    ("a changed table", [], False, changed_table),
    ("logits that are returned", ["linear"], True, lambda x, w, target: (loss(z := F.linear(x, w), target), z)),
    ("class weights", ["linear"], True, lambda x, w, g, target: loss(x @ w, target, weight=g.detach().abs())),
    ("another axis", [], True, lambda x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 1e-6)),
    ("another tensor's norm", [], True, lambda x, y: y * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    ("two axes", [], True, lambda x: F.layer_norm(x, x.shape[1:])),
    ("a pointwise user", [], True, lambda x, g: rms(x, g).tanh()),
    ("a sum that is needed first", [], True, sum_used_early),
    ("the other sign", [], True, lambda q, cos, sin: q * cos + torch.cat((q[..., 8:], -q[..., :8]), -1) * sin),
    ("swapped halves", [], True, lambda q, cos, sin: q * cos + torch.cat((-q[..., :8], q[..., 8:]), -1) * sin),
    ("other halves", [], True, lambda q, k, cos, sin: q * cos + torch.cat((-k[..., 8:], k[..., :8]), -1) * sin),
    ("learned angles", [], True, lambda q, k, v: rope(q, k, v)),
    ("float64", [], True, lambda x, w, g: F.linear(F.layer_norm(x.double(), [32], g.double()), w.double())),
    ("sdpa_kernel", [], True, chosen_backend),
]


@pytest.mark.parametrize(("name", "taken", "trains", "call"), cases(NEAR_MISSES))
def test_what_only_looks_alike_is_left(device, name, taken, trains, call):
    assert assert_same_meaning(call, inputs_of(call, device, trains)).taken == taken


def diffusion_block(x, y, w, both, scale, shift, cos, sin):
    joined = torch.cat([F.linear(y[:, :2], w), x[:, 2:]], 1)
    normalized = F.layer_norm(torch.cat([joined[:, :2], joined[:, 2:]], 1), [32]) * (1 + scale) + shift
    q, k = (F.linear(part, w).unflatten(-1, (2, 16)) for part in (normalized[:, :2], normalized[:, 2:]))
    q = rope_interleaved(torch.cat([F.rms_norm(q, [16], eps=1e-6), F.rms_norm(k, [16], eps=1e-6)], 1), cos, sin)
    hidden = torch.cat([attend(q, q, q).flatten(2), F.gelu(F.linear(normalized, w), approximate="tanh")], 2)
    return (x.float() + scale * (hidden @ both).float()).type_as(x)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_diffusion_block_needs_no_copy(device, trains):
    backend = assert_same_meaning(diffusion_block, inputs_of(diffusion_block, device, trains))
    assert backend.taken.count("rms_norm + rotary") == 2
    if not trains:
        assert {"layer_norm", "linear + scale + residual", "linear + gelu_tanh"} < set(backend.taken)
        assert not backend.modules[0].graph.find_nodes(op="call_function", target=torch.cat)


def test_a_rejoined_output_stays_a_copy(fresh_compiler):
    x = torch.randn(4, 3)
    assert torch.compile(lambda x: torch.cat([x[:1], x[1:]]), backend=Backend())(x).data_ptr() != x.data_ptr()


def layer(x, g, w, w2):
    q = heads(F.linear(rms(x, g), w))
    x = x + F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2) @ w
    return x + F.linear(F.gelu(F.linear(F.layer_norm(x, [32], g), w)), w2)


LAYER = ["attention", "layer_norm", "linear", "linear + gelu + linear + residual", "linear + residual", "rms_norm"]


@pytest.mark.slow
@pytest.mark.parametrize("inside", [False, True])
def test_autocast_keeps_its_types(device, inside):
    def call(x, g, w, w2):
        with torch.autocast(device, torch.float16, enabled=inside or torch.is_autocast_enabled(device)):
            return layer(x, g, w, w2), F.linear(x, w)

    with torch.autocast(device, torch.float16, enabled=not inside, cache_enabled=False):
        backend = assert_same_meaning(call, inputs_of(call, device), tolerance=2e-2)
    assert set(backend.taken) == set(LAYER)


@pytest.mark.slow
@pytest.mark.parametrize("is_selective", [False, True])
def test_checkpointed_regions_are_rewritten(device, is_selective):
    saved = [torch.ops.aten.mm.default]
    options = {"context_fn": partial(create_selective_checkpoint_contexts, saved)} if is_selective else {}

    def call(x, g, w, w2):
        return checkpoint(layer, x, g, w, w2, use_reentrant=False, **options)

    backend = assert_same_meaning(call, inputs_of(call, device))
    assert "selective checkpointing" in backend.reasons if is_selective else backend.taken == LAYER


@pytest.mark.slow
def test_transforms_are_left_alone():
    def call(x, g, w, w2):
        return torch.vmap(lambda x: F.linear(rms(x, g), w))(x)

    backend = assert_same_meaning(call, inputs_of(call, "cpu", False))
    assert not backend.taken and "torch.func" in backend.reasons
