"""Whatever a caller passes or does, an operation gives a result or an ordinary error, and the next call works."""

import inspect
import math
import random
import signal
import time

import numpy as np
import pytest
import torch
import undivided
from support import run_python
from undivided import flash_attn


def floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def integers(*values):
    return np.array(values, np.int32)


def valid_calls():
    """Each function, with a value for every argument that can go with the others."""
    qkv = {"q": floats(2, 5, 4, 8), "k": floats(2, 7, 2, 8), "v": floats(2, 7, 2, 6)}
    shared = {"scale": 0.3, "causal": True, "window": (3, 0), "softcap": 5.0, "alibi": floats(4), "sinks": floats(4)}
    training = {**shared, "dropout": 0.1, "seed": 3, "deterministic": True}
    dense = {**qkv, **training, "layout": "bshd", "mask": floats(5, 7) > 0, "bias": floats(4, 1, 7), "diagonal": 1}
    dense["key_range"] = (integers(0, 2), integers(7, 5))
    packed = {name: x[0] for name, x in qkv.items()} | training
    packed |= {"cu_seqlens_q": integers(0, 2, 5), "cu_seqlens_k": integers(0, 3, 7)}
    out, lse = floats(2, 5, 4, 6), floats(2, 4, 5)
    cached = {"q": qkv["q"], "k_cache": floats(6, 4, 2, 8), "v_cache": floats(6, 4, 2, 6), "lengths": integers(3, 1)}
    cached |= {"pages": integers([0, 1, 2], [5, 4, 3]), "rows": integers(1, 0), "starts": integers(1, 0)}
    cached |= {"new_k": floats(2, 5, 2, 8), "new_v": floats(2, 5, 2, 6), "batch_invariant": True}
    cached["rotary"] = undivided.Rotary(floats(12, 3), floats(12, 3))
    written = {name: cached[name] for name in ("k_cache", "v_cache")} | {x: cached[x][0] for x in ("new_k", "new_v")}
    linear = {"x": floats(2, 3, 4), "weight": floats(5, 4), "bias": floats(5), "activation": "gelu"}
    gated = {"x": linear["x"], "gate_weight": floats(5, 4), "up_weight": floats(5, 4)}
    block = {"x": floats(2, 4), "gate_up_weight": floats(3, 10, 4), "down_weight": floats(3, 4, 5), "out": floats(2, 4)}
    loss = {name: linear[name] for name in ("x", "weight", "bias")} | {"reduction": "none"}
    loss["target"] = np.array([[0, 1, 4], [2, 2, 3]])
    return {
        undivided.attention: {**dense, "return_lse": True},
        undivided.attention_backward: {**dense, "grad": out, "out": out, "lse": lse, "grad_lse": lse},
        undivided.attention_varlen: {**packed, "max_seqlen_q": 3},
        undivided.attention_varlen_backward: {**packed, "grad": out[0], "out": out[0], "lse": lse[0]},
        undivided.attention_cached: {**cached, **shared, "tree_mask": floats(2, 1, 5, 5) > 0},
        undivided.write_cache: {**written, "slots": integers(23, -1, 4)},
        undivided.prepare_mask: {"mask": floats(2, 1, 5, 7) > 0},
        undivided.merge: {"outs": [out, out], "lses": [lse, lse], "layout": "bshd"},
        undivided.matmul: {"a": floats(2, 3, 4), "b": floats(4, 5), "out": floats(2, 3, 5)},
        undivided.linear: {**linear, "residual": floats(3, 5), "out": floats(2, 3, 5)},
        undivided.gated_linear: {**gated, "activation": "gelu", "out": floats(2, 3, 5)},
        undivided.linear_cross_entropy: {**loss, "ignore_index": 1, "label_smoothing": 0.1, "softcap": 5.0},
        undivided.grouped_matmul: {"a": floats(6, 4), "b": floats(2, 4, 5), "offsets": integers(2, 5)},
        undivided.experts: {**block, "expert_ids": integers([0, 1], [2, 1]), "expert_weights": floats(2, 2)},
        undivided.softmax: {"x": floats(2, 3, 4), "dim": 1, "algorithm": "online"},
        undivided.log_softmax: {"x": floats(2, 3, 4), "dim": -1},
        undivided.add: {"x": floats(2, 3, 4), "y": floats(3, 1)},
        undivided.rms_norm: {"x": floats(2, 3, 4), "weight": floats(4), "eps": 0.1, "residual": floats(2, 3, 4)},
        undivided.layer_norm: {"x": floats(2, 3, 4), "weight": floats(2, 1, 4), "bias": floats(4)},
        undivided.apply_rotary: {"x": qkv["q"], "rotary": cached["rotary"], "positions": integers(3, 1, 4, 1, 5)},
    }


NUMBERS = [0, 1, -1, -2, 2**28 + 1, 2**31, -(2**31), 2**63, -(2**63), 2**70, 1e-320, 1e300, math.inf, math.nan]
STRANGERS = [None, "", "bhsd", True, (), [1], (1, 2, 3), {}, object(), 1j, b"x"]


def spoiled(value, dice):
    if isinstance(value, tuple | list) and value and dice.random() < 0.7:
        at = dice.randrange(len(value))
        return type(value)([*value[:at], spoiled(value[at], dice), *value[at + 1 :]])
    if isinstance(value, undivided.Rotary):
        return undivided.Rotary(spoiled(value.cos, dice), value.sin)
    if not isinstance(value, np.ndarray) or value.size == 0 or value.ndim == 0 or dice.random() < 0.15:
        return dice.choice(NUMBERS + STRANGERS)
    axis, extreme = dice.randrange(value.ndim), dice.choice([2**31 - 1, -(2**31), -1, 9999])
    return dice.choice(
        [
            lambda: value.astype(dice.choice(["f2", "f8", "i4", "i8", "u1", "?", ">f4", "c8", "O"])),
            lambda: value.take(range(dice.randrange(value.shape[axis])), axis),
            lambda: value.repeat(2, axis),
            lambda: value.take(0, axis),
            lambda: np.expand_dims(value, axis),
            lambda: np.flip(value, axis),
            lambda: value.swapaxes(0, axis),
            lambda: np.broadcast_to(value.flat[0], value.shape),
            lambda: np.empty((*value.shape[:axis], 0, *[2**19] * (value.ndim - axis - 1)), value.dtype),
            lambda: np.full_like(value, extreme if value.dtype == np.int32 else dice.choice([math.inf, math.nan])),
        ]
    )()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", valid_calls(), ids=lambda function: function.__name__)
def test_spoiled_arguments(function):
    dice, refused = random.Random(function.__name__), 0
    for _ in range(1500):
        arguments = valid_calls()[function]
        names = dice.choices(sorted(arguments), k=dice.randint(1, 3))
        arguments |= {name: spoiled(arguments[name], dice) for name in names}
        try:
            function(**arguments)
        except (ValueError, TypeError, MemoryError):
            refused += 1
        except BaseException as error:
            raise AssertionError({name: arguments[name] for name in names}) from error
    assert 0 < refused < 1500
    function(**valid_calls()[function])


def valid_calls_of_drop_ins():
    """Like `valid_calls`. Each function takes what its signature names from the values of its kind."""
    flash = {"softmax_scale": 0.3, "causal": True, "window_size": (3, 0), "softcap": 5.0, "alibi_slopes": floats(4)}
    flash |= {"deterministic": True, "return_attn_probs": True, "return_softmax_lse": True, "num_splits": 1}
    dense = {"q": floats(2, 5, 4, 8), "k": floats(2, 5, 2, 8), "v": floats(2, 5, 2, 8), "kv": floats(2, 5, 2, 2, 8)}
    dense["qkv"] = floats(2, 5, 3, 4, 8)
    packed = {name: x[0] for name, x in dense.items()}
    for side in "", "_q", "_k":
        packed |= {f"cu_seqlens{side}": integers(0, 2, 5), f"max_seqlen{side}": 3, f"seqused{side}": integers(1, 3)}
    cached = {**dense, "k_cache": floats(6, 4, 2, 8), "v_cache": floats(6, 4, 2, 8), "cache_seqlens": integers(3, 1)}
    cached |= {"rotary_cos": floats(12, 3), "rotary_sin": floats(12, 3), "cache_leftpad": integers(1, 0)}
    cached["block_table"] = cached["page_table"] = integers([0, 1, 2], [5, 4, 3])
    paged = {**packed, "k": cached["k_cache"], "v": cached["v_cache"], "block_table": cached["block_table"]}
    sdpa = {"query": dense["q"], "key": dense["q"][:1], "value": dense["q"], "attn_mask": floats(4, 4), "scale": 0.3}
    kinds = [("sdpa", undivided.scaled_dot_product_attention, {**sdpa, "dropout_p": 0.1, "enable_gqa": True})]
    kinds.append(("pages", flash_attn.flash_attn_varlen_func, {**flash, **paged}))
    parts = {"out_partial": floats(3, 2, 5, 4, 8), "lse_partial": floats(3, 2, 5, 4), "out": dense["q"]}
    for version, module in (2, flash_attn), (3, flash_attn.hopper):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if name.startswith("flash_attn_"):
                own = packed if "varlen" in name else cached if "kvcache" in name else dense | parts
                kinds.append((f"{name} {version}", function, {**flash, **own, "dropout_p": 0.1}))
    return {
        name: (function, {name: values[name] for name in inspect.signature(function).parameters if name in values})
        for name, function, values in kinds
    }


@pytest.mark.parametrize("name", valid_calls_of_drop_ins())
def test_strangers_in_place_of_a_drop_ins_arguments(name):
    function, values = valid_calls_of_drop_ins()[name]
    arguments = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in values.items()}
    function(**arguments)
    escaped = {}
    for name, value in values.items():
        for stranger in [*STRANGERS, 2.5, value]:
            try:
                function(**arguments | {name: stranger})
            except (ValueError, TypeError):
                pass
            except Exception as error:
                if function is not undivided.scaled_dot_product_attention:
                    escaped[name] = repr(error)
                    continue
                with pytest.raises(type(error)):
                    torch.nn.functional.scaled_dot_product_attention(**arguments | {name: stranger})
    assert not escaped, "\n".join(map(str, escaped.items()))


@pytest.mark.slow
def test_a_result_that_the_host_cannot_hold():
    run_python("""
        import resource
        import numpy as np
        import pytest
        import undivided

        def ones(*shape):
            return np.broadcast_to(np.float32(1), shape)

        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        many, one, lengths = ones(2**27, 1, 1, 1), ones(1, 1, 1, 64), np.broadcast_to(np.int32(1), 2**27)
        for call in [
            lambda: undivided.attention(ones(1, 2**27, 1, 64), one, one),
            lambda: undivided.attention(many, many, many),
            lambda: undivided.attention(many, many, many, key_range=(lengths, lengths)),
            lambda: undivided.attention_cached(many, many, many, lengths),
            lambda: undivided.matmul(ones(2**20, 1), ones(1, 2**20)),
            lambda: undivided.softmax(ones(2**20, 2**20)),
        ]:
            with pytest.raises(MemoryError):
                call()
            assert (undivided.attention(one, one, one) == 1).all()
    """)


def ones(*shape):
    return np.broadcast_to(np.float16(1), shape)


KEYS = 200_000_000

# Each would take many minutes, and a single one of its tasks many seconds.
LONG_CALLS = {
    "forward": lambda: undivided.attention(ones(1, 4096, 1, 8), *[ones(1, KEYS, 1, 8)] * 2),
    "backward": lambda: undivided.attention_backward(
        *[ones(1, 2_000_000, 1, 8)] * 5, ones(1, 1, 2_000_000).astype("f4")
    ),
    "cached": lambda: undivided.attention_cached(ones(1, 4096, 1, 8), *[ones(1, KEYS, 1, 8)] * 2, integers(KEYS)),
    "matmul": lambda: undivided.matmul(ones(4096, KEYS), ones(KEYS, 4096)),
}


@pytest.mark.parametrize("name", LONG_CALLS)
def test_ctrl_c_stops_a_long_call(name):
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.monotonic()
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            LONG_CALLS[name]()
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert time.monotonic() - start < 5
    assert (undivided.matmul(ones(2, 3), ones(3, 2)) == 3).all()
