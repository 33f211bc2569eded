"""FP8 caches, and FlashAttention-3's FP8 inputs. The reference is exact arithmetic on what the caches hold."""

import math

import pytest
import torch
from support import assert_means, int32, normal, plain_attention, rows
from undivided import attention_cached, write_cache
from undivided.flash_attn import hopper

FP8 = torch.float8_e4m3fn
MODES = "eager", "autocast", "compiled"


def stored(x, scale=None):
    """`scale` is for each head."""
    return (x.float() if scale is None else x.float() / scale[..., None]).clamp(-448, 448).to(FP8)


def bits(x):
    return x.view(torch.uint8)


def scales(device, *shape):
    return [torch.rand(shape, device=device) + 0.5 for _ in "qkv"]


def descaled(tensors, descales):
    """In float64. A descale is (batch, KV heads)."""
    return [
        x.double() * scale.repeat_interleave(x.shape[2] // scale.shape[1], 1)[:, None, :, None]
        for x, scale in zip(tensors, descales, strict=True)
    ]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_an_append_saturates(device, dtype):
    k_cache, v_cache = (torch.full((1, 4, 2, 64), math.nan, device=device).to(FP8) for _ in "kv")
    q, v_scale = torch.zeros(1, 1, 2, 64, device=device, dtype=dtype), torch.tensor([1.0, 4.0], device=device)
    out = attention_cached(q, k_cache, v_cache, int32([0], device), new_k=q, new_v=q + 1024, v_scale=v_scale)
    assert rows(v_cache[:, 0].float()) == [448, 256] and rows(out) == [448, 1024]
    assert out.dtype == dtype and v_cache[:, 1:].float().isnan().all()


def test_every_bfloat16_is_stored_as_torch_rounds_it(device):
    new = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(256, 2, 128)
    caches = [torch.zeros(16, 16, 2, 128, device=device).to(FP8) for _ in "kv"]
    scale = torch.tensor([0.37, 3.0], device=device)
    write_cache(*caches, new, new, torch.arange(256, device=device), v_scale=scale)
    for cache, expected in zip(caches, (stored(new), stored(new, scale)), strict=True):
        torch.testing.assert_close(cache.flatten(0, 1).float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(
    ("device", "mode"),
    [
        *[("cpu", mode) for mode in MODES],
        *[pytest.param("cuda", mode, marks=pytest.mark.gpu) for mode in (*MODES, "graph")],
    ],
)
def test_a_step_means_attention_on_the_stored_values(device, fresh_compiler, mode, queries):
    (q, k, v), (_, k_scale, v_scale) = normal(device, queries=queries, keys=96, key_heads=2), scales(device, 2)
    expected = [stored(k, k_scale), stored(v, v_scale)]
    caches = [x.view(12, 16, 2, 64).clone() for x in expected]
    for cache in caches:
        bits(cache).view(k.shape)[:, -queries:] = 0x7F
    lengths, pages = int32([96 - queries] * 2, device), torch.arange(12, device=device).int().view(2, 6)

    def step(q, k_cache, v_cache, new_k, new_v):
        options = {"k_scale": k_scale, "v_scale": v_scale, "causal": True}
        return attention_cached(q, k_cache, v_cache, lengths, pages=pages, new_k=new_k, new_v=new_v, **options)

    inputs = [q, *caches, k[:, -queries:], v[:, -queries:]]
    if mode == "compiled":
        out = torch.compile(step, fullgraph=True, backend="aot_eager")(*inputs)
    elif mode == "graph":
        # The scales are read when the graph runs.
        k_scale *= 2
        step(*inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step(*inputs)
        k_scale /= 2
        graph.replay()
    else:
        with torch.autocast(device, torch.bfloat16, enabled=mode == "autocast"):
            out = step(*(x.float() if mode == "autocast" and x.dtype != FP8 else x for x in inputs))
    assert all(torch.equal(bits(cache).view(k.shape), bits(x)) for cache, x in zip(caches, expected, strict=True))
    exact = plain_attention(q, *descaled(expected, [k_scale[None], v_scale[None]]), causal=True)[0]
    assert out.dtype == torch.bfloat16
    assert_means("out", out, exact)


def test_writing_compiles(device, fresh_compiler):
    new, scale = torch.randn(3, 2, 16, device=device), torch.tensor(0.1, device=device)
    caches, slots = [torch.zeros(1, 3, 2, 16, device=device).to(FP8) for _ in "kv"], int32([0, 1, 2], device)

    def write(k_cache, v_cache, new, scale):
        write_cache(k_cache, v_cache, new, new, slots, k_scale=scale)

    torch.compile(write, fullgraph=True, backend="aot_eager")(*caches, new, scale)
    assert torch.equal(bits(caches[0][0]), bits(stored(new, scale)))
    assert torch.equal(bits(caches[1][0]), bits(stored(new)))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"k_scale": torch.ones(3)}, ValueError, "k_scale of shape"),
        ({"v_scale": torch.ones(2, dtype=torch.bfloat16)}, TypeError, "v_scale to be float32"),
        ({"k_scale": 0.5}, TypeError, "k_scale"),
        ({"v_cache": torch.zeros(1, 4, 2, 8)}, TypeError, "v_cache to be float8_e4m3fn"),
        (dict.fromkeys(("k_cache", "v_cache"), torch.zeros(1, 4, 2, 8)), TypeError, "k_scale only with caches of"),
        ({"q": torch.zeros(1, 1, 2, 8).to(FP8)}, TypeError, "q to be float16"),
        (dict.fromkeys(("new_k", "new_v"), torch.zeros(1, 1, 2, 8).half()), TypeError, "new_k to be float32 like q"),
    ],
)
def test_bad_arguments_are_named(changes, error, words):
    caches = {name: torch.zeros(1, 4, 2, 8).to(FP8) for name in ("k_cache", "v_cache")}
    sound = {"q": torch.zeros(1, 1, 2, 8), **caches, "lengths": int32([1], "cpu"), "k_scale": torch.ones(())}
    with pytest.raises(error, match=words):
        attention_cached(**sound | changes)


@pytest.mark.parametrize("function", ["dense", "packed_heads", "private", "cache", "append"])
def test_flash_attn_3_takes_descales(device, function):
    tensors, descales = [stored(x) for x in normal(device, queries=20, keys=20, key_heads=2)], scales(device, 2, 2)
    # Any strides will do.
    options = {f"{name}_descale": x.T.contiguous().T for name, x in zip("qkv", descales, strict=True)}
    options |= {"causal": True, "softcap": 3.0}
    q, k, v = tensors
    if function == "dense":
        out, lse = hopper.flash_attn_func(q, k, v, return_attn_probs=True, **options)
    elif function == "packed_heads":
        qkv = torch.cat([bits(x) for x in tensors], 2).view(FP8)
        out, lse = hopper.flash_attn_qkvpacked_func(qkv, num_heads_q=4, return_attn_probs=True, **options)
    elif function == "private":
        out, lse, *_ = hopper._flash_attn_forward(q, k, v, **options)
    elif function == "cache":
        out, lse, *_ = hopper.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **options)
    else:
        caches = [torch.zeros_like(x) for x in (k, v)]
        out, lse, *_ = hopper.flash_attn_with_kvcache(
            q, *caches, k, v, cache_seqlens=0, return_softmax_lse=True, **options
        )
        assert torch.equal(bits(caches[0]), bits(k))
    exact = plain_attention(*descaled(tensors, descales), causal=True, softcap=3.0)
    assert out.dtype == torch.bfloat16 and out.is_contiguous()
    assert_means("out", out, exact[0])
    assert_means("lse", lse, exact[1], torch.bfloat16)


@pytest.mark.parametrize("chunk", [0, 4])
@pytest.mark.parametrize("packed", ["neither", "queries", "keys", "both"])
@pytest.mark.parametrize("used", ["neither", "queries", "keys"])
def test_flash_attn_3_takes_fp8_sequences_as_it_takes_wider_ones(device, packed, used, chunk):
    tensors = [stored(x) for x in normal(device, queries=6, keys=9, key_heads=2)]
    # With powers of 2, bfloat16 holds the same values.
    descales = [x.log2().round().exp2() for x in scales(device, 2, 2)]
    is_packed = [packed in (side, "both") for side in ("queries", "keys", "keys")]
    offsets = [int32([0, length, 2 * length], device) if is_packed[at] else None for at, length in enumerate((6, 9))]
    lengths = [int32([6, 4], device) if used == "queries" else None, int32([7, 9], device) if used == "keys" else None]

    def attend(tensors, **options):
        inputs = [x.flatten(0, 1) if flat else x for x, flat in zip(tensors, is_packed, strict=True)]
        options |= {"causal": True, "attention_chunk": chunk, "return_attn_probs": True}
        return hopper.flash_attn_varlen_func(*inputs, *offsets, 6, 9, *lengths, **options)

    found = attend(tensors, **{f"{name}_descale": x for name, x in zip("qkv", descales, strict=True)})
    expected = attend([x.bfloat16() for x in descaled(tensors, descales)])
    for name, ours, wider in zip(("out", "lse"), found, expected, strict=True):
        assert_means(name, ours, wider.double(), torch.bfloat16)


def test_flash_attn_3_names_what_fp8_lacks():
    q, k, v = (stored(x) for x in normal("cpu", queries=2, keys=2))
    with pytest.raises(RuntimeError, match="qv"):
        hopper.flash_attn_func(q, k, v, qv=q)
    with pytest.raises(RuntimeError, match="k_descale to be float32"):
        hopper.flash_attn_func(q, k, v, k_descale=torch.ones(4))
    with pytest.raises(RuntimeError, match="float8_e4m3fn like q"):
        hopper.flash_attn_with_kvcache(q, k, v, k.bfloat16(), v.bfloat16(), cache_seqlens=0)
