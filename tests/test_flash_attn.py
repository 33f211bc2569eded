"""flash-attn's interface: its parameters, its conventions, and its helpers."""

import inspect
import math

import pytest
import torch
from support import assert_matches_plain, assert_near, counting, int32, learning, normal, plain_attention, rows
from tracing import assert_compiles, step
from undivided import flash_attn
from undivided.flash_attn import bert_padding, hopper
from undivided.flash_attn import flash_attn_interface as interface
from undivided.flash_attn.layers import rotary

INF = math.inf
TAIL = (
    "dropout_p=0.0 softmax_scale=None causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes=None "
    "deterministic=False return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
MIDDLE = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
PARAMETERS = {
    "flash_attn_func": f"q k v {TAIL}",
    "flash_attn_qkvpacked_func": f"qkv {TAIL}",
    "flash_attn_kvpacked_func": f"q kv {TAIL}",
    "flash_attn_varlen_func": f"q k v {LENGTHS} {TAIL} block_table=None",
    "flash_attn_varlen_qkvpacked_func": f"qkv cu_seqlens max_seqlen {TAIL}",
    "flash_attn_varlen_kvpacked_func": f"q kv {LENGTHS} {TAIL}",
    "flash_attn_with_kvcache": "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
    "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False window_size=(-1,-1) "
    "softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 return_softmax_lse=False",
    "_wrapped_flash_attn_forward": f"q k v {MIDDLE} return_softmax",
    "_wrapped_flash_attn_backward": f"dout q k v out softmax_lse dq dk dv {MIDDLE} deterministic rng_state=None",
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameters_come_in_flash_attns_order(name):
    parameters = inspect.signature(getattr(interface, name)).parameters.values()
    assert inspect.getfullargspec(getattr(interface, name)).args == [x.name for x in parameters]
    assert [str(x.replace(annotation=x.empty)).replace(" ", "") for x in parameters] == PARAMETERS[name].split()


def as_tokens(function):
    """A packed function as a dense one."""

    def dense(*arguments):
        tensors = [x for x in arguments if isinstance(x, torch.Tensor) and x.dim() >= 4]
        batch, length = tensors[0].shape[:2]
        offsets = int32(range(0, (batch + 1) * length, length), tensors[0].device)
        lengths = (offsets, length) if len(tensors) == 1 else (offsets, offsets, length, length)
        out = function(*(x.flatten(0, 1) for x in tensors), *lengths, *arguments[len(tensors) :])
        return out.unflatten(0, (batch, length))

    return dense


FUNCTIONS = {
    "func": (flash_attn.flash_attn_func, 3),
    "kvpacked": (flash_attn.flash_attn_kvpacked_func, 2),
    "qkvpacked": (flash_attn.flash_attn_qkvpacked_func, 1),
    "varlen": (as_tokens(flash_attn.flash_attn_varlen_func), 3),
    "varlen_kvpacked": (as_tokens(flash_attn.flash_attn_varlen_kvpacked_func), 2),
    "varlen_qkvpacked": (as_tokens(flash_attn.flash_attn_varlen_qkvpacked_func), 1),
}


def without_lse(out):
    return out, out.flatten()[:1] * 0


@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_function_takes_every_option_by_position(device, dtype, name):
    (function, tensors), slopes = FUNCTIONS[name], torch.rand(2, 4, device=device)

    def ours(q, k, v):
        inputs = [q, k, v] if tensors == 3 else [*[q][: tensors - 1], torch.stack([q, k, v][tensors - 1 :], 2)]
        return without_lse(function(*inputs, 0.0, 0.2, True, (20, 5), 3.0, slopes, True))

    def plain(q, k, v):
        options = {"scale": 0.2, "window": (20, 0), "softcap": 3.0, "alibi": slopes}
        return without_lse(plain_attention(q, k, v, **options)[0])

    leaves = dict(zip("qkv", normal(device, dtype, key_heads=4 if tensors == 1 else 2), strict=True))
    assert_matches_plain(ours, plain, leaves)


def test_a_call_with_few_options_trains(device, dtype):
    assert_matches_plain(
        lambda **leaves: without_lse(flash_attn.flash_attn_func(**leaves, softmax_scale=0.2, causal=True)),
        lambda **leaves: without_lse(plain_attention(**leaves, scale=0.2, causal=True)[0]),
        dict(zip("qkv", normal(device, dtype, queries=50, key_heads=2), strict=True)),
    )


def test_conventions(device):
    assert rows(flash_attn.flash_attn_func(*counting(device, 2, 5), causal=True)) == [1.5, 2]
    # A window as long as the keys is unbounded, though the first queries lie further from them than that.
    assert rows(flash_attn.flash_attn_func(*counting(device, 5, 2), window_size=(-1, 2))) == [0.5] * 5
    inputs = learning(*counting(device, 5, 2))
    out, lse, weights = flash_attn.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    assert rows(out) == [0, 0, 0, 0, 0.5] and weights.numel() == 0 and not lse.requires_grad
    assert lse.tolist() == [[pytest.approx([INF, INF, INF, 0, math.log(2)], abs=1e-6)]]
    out, lse = hopper.flash_attn_func(*inputs, None, True, return_attn_probs=True)
    assert lse.tolist() == [[pytest.approx([-INF, -INF, -INF, 0, math.log(2)], abs=1e-6)]]


@pytest.mark.parametrize("packed", [False, True])
def test_s_dmask_tells_what_was_dropped(device, dtype, packed):
    q, k, v = normal(device, dtype, queries=70, keys=130)
    if packed:
        offsets = int32([0, 70, 140], device), int32([0, 130, 260], device)
        arguments = *(x.flatten(0, 1) for x in (q, k, v)), *offsets, 70, 130
        out, _, weights = flash_attn.flash_attn_varlen_func(*arguments, 0.25, return_attn_probs=True)
    else:
        out, _, weights = flash_attn.flash_attn_func(q, k, v, 0.25, return_attn_probs=True)
    assert weights.shape == (2, 4, 128, 256)
    kept = weights[..., :70, :130] >= 0
    assert 0.73 < kept.float().mean() < 0.77
    tolerances = {"rtol": 0, "atol": 3e-3, "check_dtype": False}
    torch.testing.assert_close(out.view(q.shape), plain_attention(q, k, v, kept=kept / 0.75)[0], **tolerances)
    torch.testing.assert_close(weights[:, :, :70].abs().sum(-1), torch.ones_like(kept[..., 0]).float(), **tolerances)


@pytest.mark.parametrize("packed", [False, True])
def test_the_private_passes_agree_with_autograd(device, dtype, packed):
    # The first queries see no key.
    inputs, lengths, suffix = normal(device, dtype, keys=50, key_heads=2), (), ""
    if packed:
        inputs, suffix = [x.flatten(0, 1) for x in inputs], "_varlen"
        lengths = int32([0, 70, 140], device), int32([0, 50, 100], device), 70, 50
    middle, grad = (0.3, 0.2, True, 20, -1, 0.0, None), torch.randn_like(inputs[0])
    torch.manual_seed(1)
    out, lse, _, state = getattr(interface, f"_flash_attn{suffix}_forward")(*inputs, *lengths, *middle, False)
    filled = [torch.full_like(x, torch.nan) for x in inputs]
    getattr(interface, f"_flash_attn{suffix}_backward")(
        grad, *inputs, out, lse, *filled, *lengths, *middle, True, state
    )

    torch.manual_seed(1)
    leaves = learning(*inputs)
    expected = getattr(flash_attn, f"flash_attn{suffix}_func")(*leaves, *lengths, 0.3, 0.2, True, (20, -1))
    tolerance = 16 * torch.finfo(dtype).eps
    expected = [expected, *torch.autograd.grad(expected, leaves, grad)]
    torch.testing.assert_close([out, *filled], expected, rtol=tolerance, atol=tolerance)


def rotated(x, angles, interleaved):
    """By complex multiplication. `angles` is (..., tokens, pairs)."""
    x, pairs = x.double().clone(), angles.shape[-1]
    columns = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    )
    turned = (x[..., columns[0]] + 1j * x[..., columns[1]]) * (1j * angles.double()).exp().unsqueeze(-2)
    x[..., columns[0]], x[..., columns[1]] = turned.real, turned.imag
    return x


@pytest.mark.parametrize(("causal", "interleaved"), [(True, True), (False, False)])
def test_the_cache_takes_rotated_keys_in_place(device, dtype, causal, interleaved):
    _, k_cache, v_cache = normal(device, dtype, batch=3, keys=40, key_heads=2)
    q, k, v = normal(device, dtype, queries=3, keys=3, key_heads=2)
    lengths, picked, pads = ([20, 7], [2, 0], [4, 0])
    angles = torch.rand(40, 16, device=device) * 6
    expected_k, expected_v = k_cache.double(), v_cache.double()
    tables = (int32(values, device) for values in (lengths, picked, pads))
    arguments = q, k_cache, v_cache, k, v, angles.cos(), angles.sin(), *tables
    out, lse = flash_attn.flash_attn_with_kvcache(
        *arguments, causal=causal, rotary_interleaved=interleaved, return_softmax_lse=True
    )
    for i, (length, row, pad) in enumerate(zip(lengths, picked, pads, strict=True)):
        new = slice(length, length + 3)
        expected_k[row, new], expected_v[row, new] = rotated(k[i], angles[new], interleaved), v[i]
        queries = rotated(q[i], angles[new] if causal else angles[[length] * 3], interleaved)
        used = (x[row, None, pad : length + 3] for x in (expected_k, expected_v))
        expected = plain_attention(queries[None], *used, causal=causal)
        assert_near(out[i], expected[0][0])
        assert_near(lse[i].to(dtype), expected[1][0])
    assert_near(k_cache, expected_k)
    assert_near(v_cache, expected_v)


def test_a_decoding_step(device, dtype):
    inputs, slopes = normal(device, dtype, queries=3, keys=4100, key_heads=2), torch.rand(4, device=device) / 99
    out = flash_attn.flash_attn_func(*inputs, 0.0, 0.2, True, (2000, -1), 3.0, slopes)
    assert_near(out, plain_attention(*inputs, scale=0.2, window=(2000, 0), softcap=3.0, alibi=slopes)[0])


def test_the_caches_lengths_may_be_a_number_or_absent(device):
    inputs = counting(device, 1, 8)
    assert rows(flash_attn.flash_attn_with_kvcache(*inputs)) == [3.5]
    assert rows(flash_attn.flash_attn_with_kvcache(*inputs, cache_seqlens=3, num_splits=1)) == [1]
    assert rows(hopper.flash_attn_with_kvcache(*inputs, cache_seqlens=3)) == [1]
    out, lse = flash_attn.flash_attn_with_kvcache(*inputs, cache_seqlens=0, return_softmax_lse=True)
    assert (rows(out), lse.item()) == ([0], INF)


def test_packed_queries_over_pages(device):
    q, k, v = counting(device, 3, 64)
    pages, table = [x.view(4, 16, 1, 64) for x in (k, v)], int32([[3, 9999], [0, 1]], device)
    offsets = int32([0, 2, 3], device), int32([0, 4, 21], device)
    out = flash_attn.flash_attn_varlen_func(q[0], *pages, *offsets, 2, 17, causal=True, block_table=table)
    assert rows(out) == [49, 49.5, 8]


def test_only_the_used_tokens_count(device):
    q, k, v = (x[0] for x in counting(device, 6, 8))
    lengths = int32([0, 3, 6], device), int32([0, 4, 8], device), 3, 4
    out = hopper.flash_attn_varlen_func(q, k, v, *lengths, int32([2, 3], device), int32([3, 2], device), causal=True)
    assert rows(out) == [0.5, 1, 0, 0, 4, 4.5]
    slopes = torch.tensor([[0.0], [100.0]], device=device)
    arguments = q, k, v, *lengths, 0.0, None, False
    out = interface._flash_attn_varlen_forward(*arguments, alibi_slopes=slopes, seqused_k=int32([2, 3], device))[0]
    assert rows(out) == [0.5, 0.5, 0.5, 4, 5, 6]
    out = interface._flash_attn_varlen_forward(*arguments, leftpad_k=int32([1, 2], device), num_splits=1)[0]
    assert rows(out) == [2, 2, 2, 6.5, 6.5, 6.5]


def test_numbers_may_come_as_tensors(device):
    for window in torch.tensor([1, 0]), tuple(torch.tensor([1, 0])), torch.tensor([1, 0]).numpy(), [1, 0]:
        for function in flash_attn.flash_attn_func, hopper.flash_attn_func, flash_attn.flash_attn_with_kvcache:
            out = function(*counting(device), window_size=window, softmax_scale=ONE[0], softcap=ONE[0])
            assert rows(out) == [0, 0.5, 1.5, 2.5]


@pytest.mark.parametrize("learns", [False, True])
def test_an_output_is_dense_along_its_last_axis(learns):
    q, k, v = (x.mT.contiguous().mT.requires_grad_(learns) for x in normal("cpu"))
    assert flash_attn.flash_attn_func(q, k, v).is_contiguous()
    q = q.transpose(1, 2).contiguous().transpose(1, 2)
    assert flash_attn.flash_attn_func(q, k, v).stride() == q.stride()


def test_the_lse_of_causal_alibi_is_flash_attns(device, dtype):
    """There the bias is slope × the key's position."""
    (q, k, v), slopes = normal(device, dtype, queries=5, keys=9), torch.rand(2, 4, device=device)
    bias = slopes[:, :, None, None] * torch.arange(9, device=device)
    expected, options = plain_attention(q, k, v, bias=bias, causal=True), {"causal": True, "alibi_slopes": slopes}
    offsets = int32([0, 5, 10], device), int32([0, 9, 18], device)
    tokens, lengths = [x.flatten(0, 1) for x in (q, k, v)], int32([6, 6], device)
    caches = (torch.cat([x[:, :2], x], 1) for x in (k, v))
    pads = {"cache_seqlens": lengths + 2, "cache_leftpad": lengths - 4}
    packed = flash_attn.flash_attn_varlen_func(*tokens, *offsets, 5, 9, return_attn_probs=True, **options)[1]
    for lse in (
        flash_attn.flash_attn_func(q, k, v, return_attn_probs=True, **options)[1],
        packed.view(4, 2, 5).transpose(0, 1),
        flash_attn.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **options)[1],
        flash_attn.flash_attn_with_kvcache(q, *caches, k[:, 6:], v[:, 6:], return_softmax_lse=True, **pads, **options)[
            1
        ],
    ):
        assert_near(lse.to(dtype), expected[1])


@pytest.mark.parametrize("packed", [False, True])
def test_the_compiled_module_as_xformers_calls_it(device, dtype, packed):
    inputs, slopes = normal(device, dtype, keys=80, key_heads=2), torch.rand(4, device=device) / 9
    expected = step(
        lambda *x: plain_attention(*x, scale=0.2, causal=True, alibi=slopes)[0], [x.double() for x in inputs]
    )
    gpu, geometry = interface.flash_attn_gpu, (True, -1, -1, 0.0, False, None)
    inputs = [x.flatten(0, 1) if packed else x for x in inputs]
    out, *gradients = (torch.full_like(x, torch.nan) for x in (inputs[0], *inputs))
    if packed:
        offsets, settings = (
            (int32([0, 70, 140], device), int32([0, 80, 160], device)),
            (slopes, 70, 80, 0.0, 0.2, False),
        )
        _, lse, _, state = gpu.varlen_fwd(*inputs, out, *offsets, None, None, None, *settings, *geometry)
        gpu.varlen_bwd(out.cos(), *inputs, out, lse, *gradients, *offsets, *settings, *geometry, state)
    else:
        _, lse, _, state = gpu.fwd(*inputs, out, slopes, 0.0, 0.2, *geometry)
        gpu.bwd(out.cos(), *inputs, out, lse, *gradients, slopes, 0.0, 0.2, *geometry, state)
        assert_near(gpu.fwd_kvcache(*inputs, *[None] * 8, slopes, None, 0.2, *geometry[:4], True, 0)[0], expected[0])
        arguments = 0.0, 0.2, True, (-1, -1), 0.0, slopes, False, False, True
        assert_near(interface.FlashAttnFunc.apply(*inputs, *arguments), expected[0])
    tolerance = 2e-5 if dtype == torch.float32 else 2e-2
    for found, exact in zip((out, *gradients), expected, strict=True):
        torch.testing.assert_close(found.view(exact.shape).double(), exact, rtol=tolerance, atol=tolerance)


ONE = torch.ones(1)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (hopper.flash_attn_func, {"attention_chunk": -2}),
        (hopper.flash_attn_with_kvcache, {"rotary_seqlens": ONE, "rotary_cos": ONE}),
        (hopper.flash_attn_with_kvcache, {"qv": torch.ones(1, 4, 1, 32).bfloat16()}),
        (flash_attn.flash_attn_with_kvcache, {"rotary_cos": ONE}),
        (flash_attn.flash_attn_with_kvcache, {"k": ONE}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_an_option_that_we_lack_is_an_error(function, keywords):
    with pytest.raises(ValueError, match=rf"\b{next(iter(keywords))}\b"):
        function(*counting("cpu"), **keywords)


def test_bad_arguments_are_named():
    q, k, v = counting("cpu")
    calls = {
        "window_size .* got 3": lambda: flash_attn.flash_attn_func(q, k, v, window_size=3),
        "expected k .* got NoneType": lambda: flash_attn.flash_attn_func(q, None, v),
        "cache_seqlens .* got float": lambda: flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=3.5),
        "v to be bfloat16 like q": lambda: flash_attn.flash_attn_func(
            *counting("cpu", keys=4096)[:2], torch.ones(1, 4096, 1, 64)
        ),
        "expected qkv of shape": lambda: flash_attn.flash_attn_qkvpacked_func(q),
        "expected k_cache of shape": lambda: flash_attn.flash_attn_with_kvcache(q, k[0], v),
    }
    for message, call in calls.items():
        with pytest.raises((TypeError, ValueError), match=message) as caught:
            call()
        assert isinstance(caught.value, RuntimeError)


@pytest.mark.slow
def test_the_functions_compile_whole(fresh_compiler):
    def calls(qkv, offsets):
        longest = offsets.diff().max()
        packed = flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, longest, window_size=(3, 0))
        return packed, *flash_attn.flash_attn_qkvpacked_func(qkv, causal=True, return_attn_probs=True)

    samples = ([torch.randn(2, n, 3, 4, 16), int32([0, 3, n, 2 * n], "cpu")] for n in (5, 9))
    assert_compiles(calls, *samples)


def test_unpadding_and_padding():
    x, mask = torch.randn(2, 3, 5), torch.tensor([[1, 1, 0], [0, 1, 0]])
    tokens, indices, offsets, longest, used = bert_padding.unpad_input(x, mask)
    assert (indices.tolist(), offsets.tolist(), longest, used.tolist()) == ([0, 1, 4], [0, 2, 3], 2, [2, 1])
    assert offsets.dtype == used.dtype == torch.int32 and torch.equal(tokens, x[mask.bool()])
    there_and_back = step(lambda x: bert_padding.pad_input(bert_padding.unpad_input(x, mask)[0], indices, 2, 3), [x])
    torch.testing.assert_close(there_and_back, step(lambda x: x * mask[..., None], [x]))

    _, _, offsets, longest, used = bert_padding.unpad_input(x, mask, torch.tensor([[0, 0, 1], [0, 0, 0]]))
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 4], 3, [2, 1])
    _, indices, offsets, longest = bert_padding.unpad_input_for_concatenated_sequences(
        x, torch.tensor([[1, 1, 0], [3, 0, 0]])
    )
    assert (indices.tolist(), offsets.tolist(), longest) == ([0, 1, 3, 4, 5], [0, 1, 2, 5], 3)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_function(interleaved):
    x, angles = torch.randn(2, 5, 3, 16), torch.rand(12, 6) * 6
    tables = angles.cos(), angles.sin()
    assert_near(rotary.apply_rotary_emb(x, *tables, interleaved, False, 7), rotated(x, angles[7:], interleaved))
    offsets, expected = int32([0, 4], "cpu"), rotated(x, torch.stack([angles[:5], angles[4:9]]), interleaved)
    assert_near(rotary.apply_rotary_emb(x, *tables, interleaved, False, offsets), expected)
    tokens = x.flatten(0, 1)
    assert rotary.apply_rotary_emb(tokens, *tables, interleaved, True, offsets, int32([0, 5, 10], "cpu"), 5) is tokens
    assert_near(x, expected)
    with pytest.raises(AssertionError, match=r"expected cos .* got 12 positions"):
        rotary.apply_rotary_emb(x, *tables, seqlen_offsets=8)
    x = x.transpose(1, 2).contiguous().transpose(1, 2)
    back = flash_attn.ops.triton.rotary.apply_rotary(x, *tables, offsets + 4, interleaved=interleaved, conjugate=True)
    beyond = torch.cat([angles, torch.zeros(1, 6)])
    assert_near(back, rotated(x, -torch.stack([beyond[4:9], beyond[8:]]), interleaved))
    assert back.stride() == x.stride()


@pytest.mark.parametrize("parts", [lambda x: x.unbind(2), lambda x: x.flatten(2, 3).split(2, 2)])
@pytest.mark.parametrize("is_leaf", [False, True])
def test_rotating_in_place_what_autograd_would_not_let_be_written(parts, is_leaf):
    qkv, angles = torch.randn(2, 5, 3, 2, 16), torch.rand(5, 6) * 6

    def ours(qkv):
        *inputs, v = parts(qkv if is_leaf else qkv * 1)
        q, k = (rotary.apply_rotary_emb(x, angles.cos(), angles.sin(), inplace=True) for x in inputs)
        assert q.data_ptr() == inputs[0].data_ptr()
        return flash_attn.flash_attn_func(q, k, v)

    def plain(qkv):
        q, k, v = parts(qkv)
        return flash_attn.flash_attn_func(*(rotated(x, angles, False).float() for x in (q, k)), v)

    torch.testing.assert_close(step(ours, [qkv]), step(plain, [qkv]))


def test_xpos_scales_a_score_by_its_distance_alone():
    qkv = rotary.RotaryEmbedding(2, scale_base=4)(torch.ones(1, 6, 3, 1, 2))
    distances = torch.arange(6.0)[:, None] - torch.arange(6)
    assert_near(qkv[0, :, 0, 0] @ qkv[0, :, 1, 0].T, 2 * distances.cos() * (0.4 / 1.4) ** (distances / 4))


def test_the_rotary_module_and_its_gradient():
    module, qkv = rotary.RotaryEmbedding(8, base=100), torch.randn(2, 5, 3, 2, 16)
    angles = torch.arange(3, 8)[:, None] * 100 ** -(torch.arange(4) / 4)

    def plain(qkv):
        q, k, v = qkv.unbind(2)
        return torch.stack([rotated(q, angles, False).float(), rotated(k, angles, False).float(), v], 2)

    def apart(qkv):
        q, kv = module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), 3)
        return torch.cat([q[:, :, None], kv], 2)

    def by_heads(qkv):
        return module(qkv.flatten(2, 3).clone(), seqlen_offset=3, num_heads_q=2).view(qkv.shape)

    for call in (lambda qkv: module(qkv.clone(), seqlen_offset=3)), apart, by_heads:
        torch.testing.assert_close(step(call, [qkv]), step(plain, [qkv]))
