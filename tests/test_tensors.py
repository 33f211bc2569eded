"""Whatever comes in for a tensor gives the right value or a clear error."""

import numpy as np
import pytest
import torch
import undivided
from support import counting, int32, learning, normal, rows, run_python
from undivided import _native, _torch

TORCHS = _torch._describe, _torch._empty, torch._C._increment_version


class Subclass(torch.Tensor):
    pass


SAME_VALUES = {
    "heads first": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "dim first": lambda x: x.transpose(0, 3).contiguous().transpose(0, 3),
    "part of a wider tensor": lambda x: torch.cat([x, x], 2)[:, :, x.shape[2] :],
    "misaligned": lambda x: torch.nn.functional.pad(x, (1, 0))[..., 1:],
    "lazily negated": lambda x: torch._neg_view(-x),
    "parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "subclass": lambda x: x.as_subclass(Subclass),
}


@pytest.mark.parametrize("name", SAME_VALUES)
def test_storage_does_not_change_the_result(device, name):
    inputs = normal(device)
    assert torch.equal(undivided.attention(*map(SAME_VALUES[name], inputs)), undivided.attention(*inputs))


def test_the_output_has_the_stride_order_of_q(device):
    inputs = normal(device)
    q, k, v = (x.transpose(1, 2) for x in inputs)
    out = undivided.attention(q, k, v, layout="bhsd")
    assert out.stride() == q.stride()
    assert torch.equal(out.transpose(1, 2), undivided.attention(*inputs))


def test_a_torch_without_the_exchange_table(device, monkeypatch):
    q, k, v = learning(*normal(device))

    def both_passes():
        out = undivided.attention(q, k, v, deterministic=True)
        return out, *torch.autograd.grad(out.square().sum(), (q, k, v))

    expected = both_passes()
    monkeypatch.setattr(_torch, "FRAMEWORK", _native.Framework(*TORCHS, stream=_torch._stream))
    torch.testing.assert_close(both_passes(), expected, rtol=0, atol=0)


def test_plain_tensors_go_through_the_exchange_table_and_the_factories(device):
    def refuse(*arguments):
        raise AssertionError("the slow way was taken")

    framework = _native.Framework(
        refuse, refuse, refuse, stream=refuse, plain_types=[torch.Tensor], factories=_torch._FACTORIES
    )
    assert rows(_native.attention(framework, *counting(device), {}, True, True, None)[0]) == [1.5] * 4


def test_an_option_that_rust_does_not_know_is_an_error():
    with pytest.raises(TypeError, match='got "pages"'):
        _native.attention(_torch.FRAMEWORK, *counting("cpu"), {"pages": None}, False, False, None)


@pytest.mark.gpu
def test_no_factory_allocates_on_another_gpu(monkeypatch):
    asked, inputs = [], counting("cuda")
    factories = {**_torch._FACTORIES, "current_gpu": lambda: 1, "on_current_gpu": lambda *sizes: asked.append(sizes)}
    framework = _native.Framework(*TORCHS, stream=_torch._stream, plain_types=_torch.PLAIN_TYPES, factories=factories)
    monkeypatch.setattr(_torch, "FRAMEWORK", framework)
    assert rows(undivided.attention(*inputs)) == [1.5] * 4
    assert not asked


def without_storage(x):
    view = x.repeat(2, 1, 1, 1)[1:]
    view.untyped_storage().resize_(0)
    return view


UNREADABLE = {
    "meta": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "freed": without_storage,
    "float64": lambda x: x.double(),
    "complex": lambda x: x.to(torch.complex64).conj(),
    "five axes": lambda x: x[None],
    "list": lambda x: x.tolist(),
    "none": lambda x: None,
}


@pytest.mark.parametrize("argument", "qkv")
@pytest.mark.parametrize("name", UNREADABLE)
def test_unreadable_tensors_are_named(name, argument):
    inputs = dict(zip("qkv", counting("cpu"), strict=True))
    inputs[argument] = UNREADABLE[name](inputs[argument])
    with pytest.raises((TypeError, ValueError), match=f"^(expected )?{argument} "):
        undivided.attention(**inputs)


def cached(q, k_cache, v_cache, new_k):
    return undivided.attention_cached(q, k_cache, v_cache, int32([0, 0], q.device), new_k=new_k, new_v=q)


# A function, the names of its tensors, and their rank.
OPERATIONS = {
    "attention": (undivided.attention, ("q", "k", "v", "out"), 4),
    "attention_cached": (cached, ("q", "k_cache", "v_cache", "new_k"), 4),
    "matmul": (undivided.matmul, ("a", "b", "out"), 2),
    "matmul of many axes": (undivided.matmul, ("a", "b", "out"), 5),
    "linear": (undivided.linear, ("x", "weight", "out"), 2),
    "softmax": (undivided.softmax, ("x",), 2),
    "softmax of many axes": (undivided.softmax, ("x", "out"), 6),
    "add of many axes": (undivided.add, ("x", "y"), 5),
}


@pytest.mark.parametrize("kept", [0, 4, -4], ids=["freed", "one element", "all but one element"])
@pytest.mark.parametrize("view", [torch.Tensor.detach, torch._neg_view])
@pytest.mark.parametrize("name", OPERATIONS)
def test_shrunk_storage_is_named(device, name, view, kept):
    function, names, rank = OPERATIONS[name]
    for shrunk in names:
        tensors = {name: torch.ones(2, *[2] * rank, device=device)[1].transpose(0, 1) for name in names}
        tensors[shrunk] = view(tensors[shrunk])
        storage = tensors[shrunk].untyped_storage()
        storage.resize_(kept % storage.nbytes())
        with pytest.raises(TypeError, match=f"^expected {shrunk} to have .* freed or shrunk"):
            function(**tensors)


def test_storage_freed_between_the_passes_is_named(device):
    q, k, v = learning(*normal(device))
    out = undivided.attention(q, k, v)
    k.untyped_storage().resize_(16)
    with pytest.raises(TypeError, match=r"^expected k to have"):
        out.sum().backward()


def test_transforms_that_hide_memory_are_errors():
    q, k, v = counting("cpu")
    with pytest.raises(TypeError, match="no memory"):
        torch.vmap(undivided.attention)(q[None], k[None], v[None])
    with pytest.raises(TypeError, match="no memory"):
        torch.func.functionalize(undivided.attention)(q, k, v)
    with pytest.raises(TypeError, match="no memory"):
        torch.func.grad(lambda q: undivided.attention(q, k, v).sum())(q)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"v": counting("cpu", keys=7)[2]}, ValueError, "v to have k's length 4, got 7"),
        (dict(zip("kv", counting("cpu", heads=3)[1:], strict=True)), ValueError, "of the 3 KV heads, got 1"),
        ({"k": torch.zeros(1, 4, 1, 64)}, TypeError, "k to be bfloat16 like q, got float32"),
        ({"k": np.zeros((1, 4, 1, 64), np.float32)}, TypeError, "expected k .* got ndarray"),
        ({"layout": "sbhd"}, ValueError, "layout .* got 'sbhd'"),
        ({"causal": "yes"}, ValueError, "causal .* got 'yes'"),
        ({"window": 3}, TypeError, "window .* got 3"),
        ({"window": (1.5, 0)}, TypeError, "window's left .* got 1.5"),
        ({"window": (-2, 0)}, ValueError, r"window .* got \(-2, 0\)"),
        ({"scale": float("nan")}, ValueError, "scale .* got NaN"),
        ({"scale": torch.tensor(1.0)}, TypeError, "scale .* got tensor"),
        ({"diagonal": 2**70}, TypeError, "expected diagonal"),
        ({"dropout": 1.5}, ValueError, "dropout .* got 1.5"),
        ({"dropout": 0.5, "seed": "x"}, TypeError, "seed .* got 'x'"),
        ({"mask": torch.ones(3, 4, dtype=torch.bool)}, ValueError, "mask to broadcast"),
        ({"mask": torch.ones(4, 4)}, TypeError, "mask to be bool, got float32"),
        ({"key_range": int32([[0], [4]], "cpu")}, TypeError, "expected key_range"),
        ({"key_range": (int32([0], "cpu"), int32([5], "cpu"))}, ValueError, "key_range of batch entry 0"),
        ({"alibi": torch.ones(1, requires_grad=True)}, ValueError, "alibi that requires a gradient"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named(change, error, message):
    inputs = dict(zip("qkv", counting("cpu"), strict=True))
    with pytest.raises(error, match=message):
        undivided.attention(**inputs | change)
    assert rows(undivided.attention(**inputs)) == [1.5] * 4


@pytest.mark.gpu
def test_what_the_gpu_lacks_is_an_error():
    q, k, v = counting("cuda")
    with pytest.raises(ValueError, match="expected k on cuda:0 like q, got cpu"):
        undivided.attention(q, k.cpu(), v)
    with pytest.raises(ValueError, match="512"):
        undivided.attention(*normal("cuda", dim=1024))


@pytest.mark.parametrize(
    "store",
    [
        lambda x: x,
        np.asfortranarray,
        lambda x: x[:, ::-1].copy()[:, ::-1],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
    ids=["contiguous", "fortran", "reversed", "swapped bytes", "unaligned and read-only"],
)
@pytest.mark.parametrize("kind", [torch.float16, torch.float32], ids=str)
def test_numpy_gives_what_torch_does(store, kind):
    def passes(q, k, v, mask):
        options = {"mask": undivided.prepare_mask(mask), "dropout": 0.1, "seed": 3}
        out, lse = undivided.attention(q, k, v, **options, return_lse=True)
        return out, lse, *undivided.attention_backward(q, q, k, v, out, lse, **options)

    tensors = *normal("cpu", kind), torch.rand(70, 70) > 0.5
    for array, tensor in zip(passes(*(store(x.numpy()) for x in tensors)), passes(*tensors), strict=True):
        assert isinstance(array, np.ndarray)
        torch.testing.assert_close(torch.from_numpy(array), tensor)


def test_numpy_needs_a_seed_and_plain_arrays():
    x = np.zeros((1, 4, 1, 8), np.float32)
    with pytest.raises(ValueError, match="no seed"):
        undivided.attention(x, x, x, dropout=0.5)
    with pytest.raises(TypeError, match="MaskedArray"):
        undivided.attention(x, np.ma.masked_array(x), x)


def test_numpy_works_without_torch():
    run_python("""
        import sys
        import undivided
        assert not {"torch", "numpy"} & set(sys.modules)
        sys.modules["torch"] = None
        import numpy as np
        x = np.ones((1, 4, 1, 8), np.float32)
        assert (undivided.attention(x, x, x) == 1).all()
        assert sys.platform != "linux" or "libcuda" not in open("/proc/self/maps").read()
    """)
