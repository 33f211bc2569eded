"""`scaled_dot_product_attention`, `patch` and the operators' override, against torch's own in float64."""

import warnings
from collections import Counter
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import undivided
from support import assert_means, counting, int32, learning, normal, plain_attention, rows, run_python, under_the_rule
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from tracing import assert_compiles, step
from undivided import scaled_dot_product_attention
from undivided._dropin import aten, overrides

TORCHS = F.scaled_dot_product_attention


def assert_matches_torch(attend, inputs, reference=TORCHS):
    """The output and every gradient, by the accuracy rule."""
    with under_the_rule():
        found = step(attend, inputs)
    with sdpa_kernel(SDPBackend.MATH):
        expected = step(reference, [x.double() if x.is_floating_point() else x for x in inputs])
    for ours, exact in zip(found, expected, strict=True):
        assert ours.shape == exact.shape
        if ours.numel():
            assert_means("a result", ours, exact, inputs[0].dtype)


def plain(**options):
    return lambda q, k, v: plain_attention(q, k, v, **options)[0]


def heads_first(*inputs):
    return [x.transpose(1, 2) for x in inputs]


# The leading axes of query, key and value, the mask's shape, and the keywords. There are 5 queries and 7 keys.
CALLS = {
    "plain": ((2, 3), (2, 3), (2, 3), None, {}),
    "causal and scaled": ((2, 3), (2, 3), (2, 3), None, {"is_causal": True, "scale": -0.3}),
    "a tensor as the scale": ((2, 3), (2, 3), (2, 3), None, {"scale": torch.tensor(0.2)}),
    "two axes": ((), (), (), (5, 7), {}),
    "three axes": ((3,), (3,), (3,), (3, 1, 7), {}),
    "five axes": ((2, 3, 2), (2, 3, 2), (2, 3, 2), (2, 3, 1, 5, 7), {}),
    "a mask over some of the batch axes": ((2, 3, 2), (2, 1, 2), (3, 2), (2, 1, 1, 5, 7), {}),
    "six axes": ((2, 1, 3, 2), (2, 2, 1, 1), (1,), (2, 1, 1, 5, 7), {}),
    "mixed ranks": ((3,), (2, 1), (), (1, 7), {}),
    "queries broadcast": ((1, 1), (2, 3), (2, 3), (2, 1, 5, 7), {}),
    "one key head": ((2, 4), (2, 1), (2, 1), None, {}),
    "one value head": ((2, 4), (2, 4), (2, 1), None, {}),
    "grouped": ((2, 6), (2, 2), (2, 2), (6, 5, 7), {"enable_gqa": True}),
    "grouped unequally": ((2, 12), (1, 2), (2, 3), None, {"enable_gqa": True}),
    "no batch": ((0, 3), (0, 3), (0, 3), None, {}),
}


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_shapes_and_masks_mean_what_torchs_do(device, dtype, name, additive):
    *leading, mask_shape, keywords = CALLS[name]
    ends = (5, 64), (7, 64), (7, 32 if additive and device == "cpu" else 64)
    inputs = [torch.randn(*axes, *end, device=device, dtype=dtype) for axes, end in zip(leading, ends, strict=True)]
    if mask_shape:
        terms = torch.randn(mask_shape, device=device, dtype=dtype)
        inputs.append(terms.masked_fill(terms < -1, -torch.inf) if additive else terms > -0.5)
    ours = partial(scaled_dot_product_attention, **keywords)
    assert_matches_torch(ours, inputs, partial(TORCHS, **keywords))
    torch.testing.assert_close(ours(*inputs), step(ours, inputs)[0])


@pytest.mark.parametrize("causal", [False, True])
def test_a_decoding_step(device, dtype, causal, kernel_calls):
    q, k, v = (x.contiguous() for x in heads_first(*normal(device, dtype, queries=2, keys=4100, key_heads=2)))
    out = scaled_dot_product_attention(q, k, v, is_causal=causal, scale=0.2, enable_gqa=True)
    assert_means("out", out, TORCHS(*(x.double() for x in (q, k, v)), is_causal=causal, scale=0.2, enable_gqa=True))
    assert out.stride() == q.stride() and kernel_calls == Counter(forward=1)
    assert scaled_dot_product_attention(q[:1], k, v, enable_gqa=True).shape == q.shape


def test_known_values(device):
    attend = scaled_dot_product_attention
    assert rows(attend(*heads_first(*counting(device, 2, 5)), is_causal=True)) == [0, 0.5]
    assert rows(attend(*heads_first(*counting(device, 4, 0)))) == [0] * 4
    q, k, v = learning(*heads_first(*counting(device)))
    assert rows(attend(q, k, v, dropout_p=1.0)) == [0] * 4
    mask = torch.ones(4, 4, dtype=torch.bool, device=device).index_fill(0, torch.tensor(2, device=device), False)
    assert rows(attend(q, k, v, mask)) == [1.5, 1.5, 0, 1.5]
    out = attend(q, k, v, torch.full((4, 4), torch.finfo(torch.float32).min, device=device))
    out.sum().backward()
    assert (rows(out), rows(v.grad)) == ([1.5] * 4, [1] * 4)


def test_the_output_keeps_the_querys_stride_order(device):
    q, k, v = heads_first(*normal(device, queries=5, heads=3, key_heads=3))
    assert scaled_dot_product_attention(q, k, v).stride() == q.stride()


def test_dropout_applies_without_gradients_and_follows_the_seed(device):
    def dropped(seed):
        torch.manual_seed(seed)
        return scaled_dot_product_attention(*inputs, dropout_p=0.5)

    inputs = normal(device)
    with torch.no_grad():
        assert torch.equal(dropped(1), dropped(1)) and not torch.equal(dropped(1), dropped(2))


@pytest.mark.parametrize("name", ["causal and scaled", "three axes", "grouped"])
@pytest.mark.filterwarnings("ignore:undivided cannot take second")
def test_higher_derivatives_are_torchs(device, name, kernel_calls):
    *leading, mask_shape, keywords = CALLS[name]
    shapes = [(*axes, length, 8) for axes, length in zip(leading, (5, 7, 7), strict=True)]
    inputs = learning(*(torch.randn(shape, device=device) for shape in [*shapes, mask_shape] if shape))

    def derivatives(attend):
        found = [attend(*inputs, **keywords)]
        for _ in range(3):
            found += torch.autograd.grad(sum(x.sin().sum() for x in found), inputs, create_graph=True)
        return found

    with sdpa_kernel(SDPBackend.MATH):
        expected = derivatives(TORCHS)
    for ours, torchs in zip(derivatives(scaled_dot_product_attention), expected, strict=True):
        torch.testing.assert_close(ours, torchs, rtol=0, atol=1e-4 * torchs.abs().max().item())
    assert kernel_calls["forward"] == 1 and kernel_calls["backward"]


def test_a_second_derivative_drops_the_same_weights(device, unwarned):
    q, k, v = learning(*heads_first(*normal(device, torch.float32, queries=9, keys=140, dim=8)))
    out = scaled_dot_product_attention(q, k, v, dropout_p=0.5)
    grad = torch.zeros_like(out, requires_grad=True)
    (dv,) = torch.autograd.grad(out, v, grad, create_graph=True)
    # The output is linear in v, so its derivative along v is itself.
    with pytest.warns(UserWarning, match="second derivatives"):
        torch.testing.assert_close(torch.autograd.grad(dv, grad, v)[0], out, rtol=1e-4, atol=1e-5)


def test_batched_gradients(unwarned):
    def jacobian(attend):
        return torch.autograd.functional.jacobian(lambda x: attend(x, x, x), x, vectorize=True)

    x = torch.randn(1, 2, 3, 4)
    with pytest.warns(UserWarning, match="batched gradients"):
        torch.testing.assert_close(jacobian(scaled_dot_product_attention), jacobian(TORCHS))


def test_autocast(device):
    q, k, v = heads_first(*counting(device))
    with torch.autocast(device, torch.bfloat16):
        out = scaled_dot_product_attention(q.float(), k.float(), v)
    assert (out.dtype, rows(out)) == (torch.bfloat16, [1.5] * 4)


@pytest.mark.parametrize("make", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("kind", [torch.float32, torch.float64])
@pytest.mark.filterwarnings("ignore:undivided cannot take")
def test_torchs_causal_biases_work_under_the_patch(make, kind):
    inputs, bias = heads_first(*counting("cpu", 2, 5, kind)), make(2, 5)
    with undivided.patch():
        found = rows(F.scaled_dot_product_attention(*inputs, bias))
    assert found == pytest.approx([1.5, 2] if make is causal_lower_right else [0, 0.5])


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype)


@pytest.fixture(params=["function", "patch"])
def drop_in(request):
    """Calls our function, or torch's under the patch."""

    def patched(*arguments, **keywords):
        with undivided.patch():
            return TORCHS(*arguments, **keywords)

    return patched if request.param == "patch" else scaled_dot_product_attention


def outcome(attend, arguments):
    try:
        return attend(**arguments)
    except Exception as error:
        return error


@pytest.mark.parametrize(
    "change",
    [
        {"attn_mask": torch.rand(5, 7), "is_causal": True},
        {"key": zeros(2, 2, 7, 8), "value": zeros(2, 2, 7, 8)},
        {"key": zeros(2, 3, 7, 8), "value": zeros(2, 3, 7, 8), "enable_gqa": True},
        {"key": zeros(2, 3, 7, 8), "enable_gqa": True},
        {"key": zeros(3, 4, 7, 8)},
        {"key": zeros(2, 4, 7, 9)},
        {"key": zeros(2, 4, 7, 8).to("meta")},
        {"key": zeros(2, 4, 7, 8).to_sparse()},
        {"value": zeros(8)},
        {"value": None},
        {"key": zeros(2, 4, 7, 8, dtype=torch.bfloat16)},
        {"attn_mask": zeros(3, 1, 5, 7)},
        {"attn_mask": zeros(5, 6)},
        {"attn_mask": zeros(1, 2, 4, 5, 7)},
        {"attn_mask": torch.rand(7)},
        {"attn_mask": [[0.0] * 7] * 5},
        {"attn_mask": zeros(5, 7, dtype=torch.int64)},
        {"attn_mask": zeros(5, 7, dtype=torch.float16)},
        {"attn_mask": causal_lower_right(5, 6)},
        {"dropout_p": -0.5},
        {"dropout_p": 1.5},
        {"dropout_p": "0.5"},
        {"scale": "1"},
        {"scale": torch.inf},
        {"scale": torch.ones(2)},
    ],
    ids="-".join,
)
@pytest.mark.filterwarnings("ignore:undivided cannot take")
def test_odd_arguments_end_as_in_torch(drop_in, change):
    arguments = {"query": torch.rand(2, 4, 5, 8), "key": torch.rand(2, 4, 7, 8), "value": torch.rand(2, 4, 7, 8)}
    found, expected = (outcome(attend, arguments | change) for attend in (drop_in, TORCHS))
    if not isinstance(expected, Exception):
        torch.testing.assert_close(found, expected, equal_nan=True)
    else:
        assert type(found) is type(expected)


def test_values_of_another_length_are_an_error_where_torch_reads_past_them(drop_in):
    with pytest.raises(RuntimeError, match="key's length 7, got 6"):
        drop_in(zeros(2, 4, 5, 8), zeros(2, 4, 7, 8), zeros(2, 4, 6, 8))


@pytest.mark.parametrize("kind", ["plain", "causal", "mask", "learnt mask", "dropout", "narrow v", "3 axes", "float32"])
@pytest.mark.parametrize("layout", ["bshd", "bhsd", "bhds"])
def test_the_output_has_torchs_strides(device, dtype, drop_in, kind, layout):
    def made(**sizes):
        sizes = {"b": 2, "h": 3, "s": 16, "d": 64} | sizes
        x = torch.randn([sizes[axis] for axis in layout], device=device, dtype=dtype)
        return x.permute([layout.index(axis) for axis in "bhsd"])

    inputs, mask = [made(s=8), made(), made(d=32 if kind == "narrow v" else 64)], made(s=8, d=16).contiguous()
    inputs = [x[0] if kind == "3 axes" else x.float() if kind == "float32" else x for x in inputs]
    options = {"is_causal": kind == "causal", "dropout_p": 0.5 * (kind == "dropout")}
    options["attn_mask"] = mask.requires_grad_(kind != "mask") if "mask" in kind else None
    assert drop_in(*inputs, **options).stride() == TORCHS(*inputs, **options).stride()


def jagged(x):
    return torch.nested.as_nested_tensor([x[0, :, :3].transpose(0, 1), x[1].transpose(0, 1)], layout=torch.jagged)


HANDED_OVER = {
    "float64": lambda attend, x: attend(x.double(), x.double(), x.double(), is_causal=True, scale=0.3),
    "device meta": lambda attend, x: torch.tensor(attend(*[x.to("meta")] * 3).shape),
    "nested": lambda attend, x: attend(*[jagged(x).transpose(1, 2)] * 3).values(),
    "nested tensors": lambda attend, x: attend(*[torch.nested.nested_tensor([x[0, :, :3], x[1]])] * 3).unbind(),
    "transforms": lambda attend, x: torch.func.grad(lambda x: attend(x, x, x).sum())(x),
    "head dim of 0": lambda attend, x: attend(x[..., :0], x[..., :0], x, scale=1.0),
}


@pytest.mark.parametrize("reason", HANDED_OVER)
def test_what_we_cannot_take_goes_to_torch_with_one_warning(drop_in, reason, unwarned):
    call, x = HANDED_OVER[reason], torch.randn(2, 3, 5, 8)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [call(drop_in, x) for _ in range(2)]
    torch.testing.assert_close(found, [call(TORCHS, x)] * 2)
    (message,) = (str(warning.message) for warning in caught if "undivided" in str(warning.message))
    assert reason in message


@pytest.mark.gpu
def test_wide_heads_on_a_gpu_go_to_torch(unwarned):
    x = torch.randn(1, 2, 5, 1024, device="cuda", dtype=torch.float16)
    with pytest.warns(UserWarning, match="above 512"):
        assert torch.equal(scaled_dot_product_attention(x, x, x), TORCHS(x, x, x))


@pytest.mark.slow
def test_the_function_compiles_whole(device, dtype, fresh_compiler, kernel_calls):
    def calls(q, k, v):
        grouped = scaled_dot_product_attention(q, k[:, :2], v[:, :2], is_causal=True, enable_gqa=True)
        return grouped, scaled_dot_product_attention(q[0], k, v[:, :1], q[0, 0, :, :1] > k[0, 0, :, 0])

    samples = (heads_first(*normal(device, dtype, batch=n, queries=n + 2, keys=n + 2)) for n in (3, 5))
    assert_compiles(calls, *samples)
    assert kernel_calls == Counter(forward=8, backward=8)


@pytest.mark.slow
def test_a_compiled_call_is_handed_over_too(fresh_compiler, unwarned):
    x = torch.randn(2, 3, 5, 8, dtype=torch.float64)
    with pytest.warns(UserWarning, match="float64"):
        found = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="eager")(x, x, x)
    assert torch.equal(found, TORCHS(x, x, x))


@pytest.mark.slow
def test_the_first_use_may_be_compiled():
    run_python("""
        import torch
        import undivided

        graphs = []
        def keep(graph, inputs):
            graphs.append(graph.code)
            return graph

        x = torch.ones(1, 2, 4, 8)
        def ours(x):
            return undivided.attention(x, x, x) + undivided.scaled_dot_product_attention(x, x, x)
        for attend in torch.compile(ours, fullgraph=True, backend=keep), ours, torch.compile(ours, backend=keep):
            assert (attend(x) == 2).all()
        assert len(graphs) == 1
    """)


@pytest.fixture
def has_registry():
    if not hasattr(registry, "restore_flash_attention_impl"):
        pytest.skip(f"skipped: torch {torch.__version__} cannot activate and restore implementations")


@pytest.fixture
def activated(has_registry):
    registry.activate_flash_attention_impl("undivided")
    yield
    registry.restore_flash_attention_impl()


@pytest.mark.parametrize("causal", [False, True])
def test_activation_takes_torchs_own_calls(device, dtype, causal, activated, kernel_calls):
    inputs = heads_first(*normal(device, dtype, key_heads=2))
    attend = partial(TORCHS, is_causal=causal, scale=0.2, enable_gqa=True)
    assert_matches_torch(attend, inputs, attend)
    assert kernel_calls == Counter(forward=1, backward=1)


def test_activation_takes_masks_on_the_cpu_hands_over_and_ends(has_registry, unwarned, kernel_calls):
    inputs = [*heads_first(*normal("cpu", torch.float32, queries=9)), torch.rand(9, 70) > 0.5]
    registry.activate_flash_attention_impl("undivided")
    try:
        assert_matches_torch(TORCHS, inputs)
        with pytest.warns(UserWarning, match="float64"):
            found = step(TORCHS, [x.double() for x in inputs[:3]])
    finally:
        registry.restore_flash_attention_impl()
    torch.testing.assert_close(found, step(TORCHS, [x.double() for x in inputs[:3]]))
    TORCHS(*inputs)
    assert kernel_calls == Counter(forward=1, backward=1)
    assert torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.slow
def test_compiled_code_gets_the_strides_that_it_expects(device, dtype, activated, fresh_compiler, kernel_calls):
    inputs = [x.contiguous() for x in heads_first(*normal(device, dtype))]
    torch.testing.assert_close(step(torch.compile(TORCHS, fullgraph=True), inputs), step(TORCHS, inputs))
    assert kernel_calls == Counter(forward=2, backward=2)


@pytest.fixture
def gpu_operators(device, has_registry, monkeypatch):
    """Activates. Without a GPU, the kernels of its operators are registered for the CPU."""
    if device == "cpu":
        monkeypatch.setattr(overrides, "FLASH_KERNELS", {"CPU": overrides.FLASH_KERNELS["CUDA"]})
        monkeypatch.setattr(overrides.Overrides, "own", lambda *arguments: None)
    registry.activate_flash_attention_impl("undivided")
    yield
    registry.restore_flash_attention_impl()


def test_the_flash_operator_counts_from_the_bottom_right_and_keeps_its_seed(device, gpu_operators):
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    assert rows(flash(*heads_first(*counting(device, 2, 5)), 0.0, True)[0]) == [1.5, 2]
    q, k, _ = heads_first(*normal(device, batch=1, queries=64, keys=64, heads=1, key_heads=1))
    identity = torch.eye(64, device=device, dtype=q.dtype)[None, None].requires_grad_()
    out = flash(q, k, identity, 0.5)[0]
    out.backward(identity.detach())
    assert 0.4 < (out == 0).float().mean() < 0.6 and torch.equal(out == 0, identity.grad.mT == 0)


def test_the_packed_operator(device, dtype, gpu_operators, kernel_calls):
    def packed(q, k, v):
        offsets, window = int32([0, 70, 140], device), {"window_size_left": 9, "window_size_right": 0}
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        out = torch.ops.aten._flash_attention_forward(*tokens, offsets, offsets, 70, 70, 0.0, True, False, **window)[0]
        return out.view(q.shape)

    assert_matches_torch(packed, normal(device, dtype), plain(window=(9, 0)))
    assert kernel_calls == Counter(forward=1, backward=1)


@pytest.mark.parametrize("causal", [False, True])
def test_a_fixed_number_of_splits_is_batch_invariant(device, causal, kernel_calls):
    """The operator has `num_splits` only in torch's later versions, so this calls its kernel."""

    def packed(q, k, v, *lengths):
        offsets = [int32([0, *side], device).cumsum(0, dtype=torch.int32) for side in zip(*lengths, strict=True)]
        return aten.flash_forward(q, k, v, *offsets, *map(max, *lengths, (0, 0)), 0.0, causal, False, num_splits=1)[:2]

    q, k, v = (x[0] for x in normal(device, batch=1, queries=2000, keys=9000, key_heads=2))
    out, lse = packed(q, k, v, (7, 33), (300, 5000), *[(40, 90)] * 40)
    inputs = q[7:307], k[33:5033], v[33:5033]
    alone = packed(*inputs, (300, 5000))
    assert torch.equal(out[7:307], alone[0]) and torch.equal(lse[:, 7:307], alone[1])
    assert_means("out", alone[0], plain_attention(*(x[None] for x in inputs), causal=causal)[0][0])
    dense = aten.flash_forward(*(x[None] for x in inputs), None, None, 0, 0, 0.0, causal, False, num_splits=1)
    assert torch.equal(dense[0][0], alone[0]) and kernel_calls == Counter(cached=3)


@pytest.mark.gpu
def test_activation_takes_torchs_varlen_attn(activated, kernel_calls):
    from torch.nn.attention.varlen import varlen_attn

    def packed(q, k, v):
        offsets = int32([0, 70, 140], "cuda")
        tokens = (x.flatten(0, 1) for x in (q, k, v))
        return varlen_attn(*tokens, offsets, offsets, 70, 70, window_size=(-1, 0)).view(q.shape)

    assert_matches_torch(packed, normal("cuda"), plain(causal=True))
    assert kernel_calls == Counter(forward=1, backward=1)


@pytest.mark.filterwarnings("ignore:undivided cannot take")
def test_a_call_that_goes_to_torch_has_torchs_dropout(drop_in):
    def dropped(attend):
        torch.manual_seed(1)
        return attend(x, x, x, dropout_p=0.5)

    x = torch.randn(2, 3, 5, 8, dtype=torch.float64)
    assert torch.equal(dropped(drop_in), dropped(TORCHS))


def test_autocast_trains_mixed_types_with_a_float32_mask(device, kernel_calls):
    q, k, v = learning(*heads_first(*counting(device, dtype=torch.float32)))
    with torch.autocast(device, torch.bfloat16):
        out = scaled_dot_product_attention(q, k, v.bfloat16(), torch.zeros(4, 4, device=device))
    out.sum().backward()
    assert (out.dtype, rows(out), rows(v.grad)) == (torch.bfloat16, [1.5] * 4, [1] * 4)
    assert kernel_calls == Counter(forward=1, backward=1)


def test_an_output_of_torchs_math_backend_may_be_written_to():
    q, k, v = (x.transpose(1, 2).float().contiguous() for x in normal("cpu", key_heads=4))
    inputs = learning(q, k, v[..., :16].contiguous())
    found, expected = (step(lambda *x, f=f: f(*x).mul_(2), inputs) for f in (scaled_dot_product_attention, TORCHS))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
