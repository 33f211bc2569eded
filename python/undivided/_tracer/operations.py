"""torch's elementwise functions and methods, by name, in terms of those that the native module has."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .graph import BOOL, FLOAT, INTEGER, Graph, Node, kind_of, refuse

# Each takes the graph, and then torch's arguments.
Operation = Callable[..., Any]
INTEGER_CASTS = ("uint8", "int8", "int16", "int32", "int64")


def _native(name: str, kind: int | None = None) -> Operation:
    return lambda g, *operands: g.apply(name, *operands, kind=kind)


def _swapped(name: str) -> Operation:
    return lambda g, a, b: g.apply(name, b, a, kind=BOOL)


def _scaled(name: str) -> Operation:
    def operation(g: Graph, a: Any, other: Any, *, alpha: Any = None) -> Node:
        return g.apply(name, a, other if alpha is None else g.apply("mul", other, alpha))

    return operation


def _truth(g: Graph, x: Any) -> Node:
    return g.apply("bool", x, kind=BOOL)


def _logical(name: str) -> Operation:
    return lambda g, *operands: g.apply(name, *[_truth(g, x) for x in operands])


def _where(g: Graph, condition: Any, input: Any, other: Any) -> Node:
    return g.apply("where", condition, input, other)


def _is_negative(g: Graph, x: Any) -> Node:
    return g.apply("lt", x, g.literal(0), kind=BOOL)


def _equals(g: Graph, a: Any, b: Any) -> Node:
    return g.apply("eq", a, b, kind=BOOL)


def _differs(g: Graph, a: Any, b: Any) -> Node:
    return g.apply("bitwise_not", _equals(g, a, b))


def _with_sign_of(g: Graph, size: Node, x: Any) -> Node:
    return _where(g, _is_negative(g, x), g.apply("neg", size), size)


def _times(g: Graph, x: Any, factor: float) -> Node:
    return g.apply("mul", x, g.literal(factor))


def _plus(g: Graph, x: Any, term: float) -> Node:
    return g.apply("add", x, g.literal(term))


def _ceil(g: Graph, x: Node) -> Node:
    return g.apply("neg", g.apply("floor", g.apply("neg", x)))


def _trunc(g: Graph, x: Node) -> Node:
    return _with_sign_of(g, g.apply("floor", g.apply("abs", x)), x)


def _sign(g: Graph, x: Node) -> Node:
    one = g.literal(1.0 if x.kind == FLOAT else 1)
    return _where(
        g, g.apply("lt", g.literal(0), x, kind=BOOL), one, _where(g, _is_negative(g, x), _times(g, one, -1), 0)
    )


def _div(g: Graph, a: Any, other: Any, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return g.apply("div", a, other, kind=FLOAT)
    if rounding_mode == "floor":
        return g.apply("floor_divide", a, other)
    size = g.apply("floor_divide", g.apply("abs", a), g.apply("abs", other))
    return _with_sign_of(g, _with_sign_of(g, size, a), other)


def _fmod(g: Graph, a: Any, other: Any) -> Node:
    return _with_sign_of(g, g.apply("remainder", _with_sign_of(g, g.operand(a), a), g.apply("abs", other)), a)


def _pow(g: Graph, base: Any, exponent: Any) -> Node:
    if isinstance(exponent, (int, float)) and exponent in (0.5, 1, 2, 3):
        base = g.apply("float", base, kind=FLOAT) if isinstance(exponent, float) else g.operand(base)
        if exponent < 2:
            return g.apply("sqrt", base) if exponent == 0.5 else base
        square = g.apply("mul", base, base)
        return square if exponent == 2 else g.apply("mul", square, base)
    return g.apply("pow", base, exponent)


def _clamp(g: Graph, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else g.apply("clamp_min", x, min)
    return x if max is None else g.apply("clamp_max", x, max)


def _extreme(name: str) -> Operation:
    def operation(g: Graph, a: Any, other: Any = None) -> Node:
        if other is None or isinstance(other, int):
            refuse(f"{name[:3]} along an axis")
        return g.apply(name, a, other)

    return operation


def _reciprocal(g: Graph, x: Any) -> Node:
    return _div(g, g.literal(1.0), x)


def _gelu(g: Graph, x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = g.apply("add", x, _times(g, _pow(g, x, 3), 0.044715))
        signed = g.apply("tanh", _times(g, cubic, math.sqrt(2 / math.pi)))
    else:
        signed = g.apply("erf", _times(g, x, math.sqrt(0.5)))
    return g.apply("mul", _times(g, x, 0.5), _plus(g, signed, 1.0))


def _softplus(g: Graph, x: Node, beta: float = 1.0, threshold: float = 20.0) -> Node:
    scaled = g.apply("mul", x, beta, kind=FLOAT)
    smooth = _div(g, g.apply("log1p", g.apply("exp", scaled)), beta)
    return _where(g, g.apply("lt", threshold, scaled, kind=BOOL), x, smooth)


def _leaky_relu(g: Graph, x: Node, negative_slope: float = 0.01, inplace: bool = False) -> Node:
    return _where(g, g.apply("lt", g.literal(0), x, kind=BOOL), x, g.apply("mul", x, negative_slope))


def _cast(g: Graph, x: Any, dtype: torch.dtype) -> Node:
    """Floats of every type are computed in float32."""
    name = "float" if dtype.is_floating_point else str(dtype).removeprefix("torch.")
    if name not in ("float", "bool", *INTEGER_CASTS):
        refuse(f"a cast to {dtype}")
    return g.apply(name, x, kind=kind_of(dtype))


def _to(g: Graph, x: Any, *targets: Any, dtype: torch.dtype | None = None, **_: Any) -> Any:
    for target in targets:
        if isinstance(target, torch.dtype):
            dtype = target
        elif isinstance(target, str) and target.startswith("torch."):
            refuse(f"a cast to the name {target!r}")
        else:
            dtype = getattr(target, "dtype", dtype)
    return x if dtype is None else _cast(g, x, dtype)


def _cast_to(dtype: torch.dtype) -> Operation:
    return lambda g, x: _cast(g, x, dtype)


def _full_like(g: Graph, like: Any, fill_value: Any, *, dtype: torch.dtype | None = None, **_: Any) -> Node:
    dtype = dtype or like.dtype
    if dtype == torch.bool and isinstance(fill_value, int):
        return g.literal(bool(fill_value))
    return _cast(g, fill_value, dtype)


def _new_full(g: Graph, like: Any, size: Any, fill_value: Any, **options: Any) -> Node:
    if size not in ((), []):
        refuse(f"a new tensor of shape {size}")
    return _full_like(g, like, fill_value, **options)


def _is_infinite(g: Graph, x: Node) -> Node:
    return _equals(g, g.apply("abs", x), g.literal(math.inf))


_TO_FLOAT = "exp exp2 expm1 log log2 log1p sqrt sin cos tanh sigmoid erf"
_OF_SAME_KIND = (
    "neg abs floor round detach mul floor_divide remainder minimum maximum bitwise_not bitwise_and bitwise_or "
    "bitwise_xor bitwise_left_shift bitwise_right_shift"
)
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_CASTS |= {"long": torch.int64, "int": torch.int32, "short": torch.int16, "byte": torch.uint8, "bool": torch.bool}

OPERATIONS: dict[str, Operation] = {
    **{name: _native(name, FLOAT) for name in _TO_FLOAT.split()},
    **{name: _native(name) for name in _OF_SAME_KIND.split()},
    **{name: _native(name, BOOL) for name in ("lt", "le", "eq")},
    **{f"logical_{name}": _logical(f"bitwise_{name}") for name in ("not", "and", "or", "xor")},
    **{name: _cast_to(dtype) for name, dtype in _CASTS.items()},
    **dict.fromkeys(("clone", "contiguous", "positive", "item"), lambda g, x: x),
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": lambda g, a, other: g.apply("sub", other, a),
    "div": _div,
    "fmod": _fmod,
    "pow": _pow,
    "gt": _swapped("lt"),
    "ge": _swapped("le"),
    "ne": _differs,
    "where": _where,
    "masked_fill": lambda g, x, mask, value: _where(g, mask, value, x),
    "clamp": _clamp,
    "clamp_min": lambda g, x, min: _clamp(g, x, min),
    "clamp_max": lambda g, x, max: _clamp(g, x, None, max),
    "min": _extreme("minimum"),
    "max": _extreme("maximum"),
    "ceil": _ceil,
    "trunc": _trunc,
    "sign": _sign,
    "square": lambda g, x: _pow(g, x, 2),
    "reciprocal": _reciprocal,
    "rsqrt": lambda g, x: _reciprocal(g, g.apply("sqrt", x, kind=FLOAT)),
    "log10": lambda g, x: _div(g, g.apply("log", x, kind=FLOAT), g.literal(math.log(10))),
    "tan": lambda g, x: _div(g, g.apply("sin", x, kind=FLOAT), g.apply("cos", x, kind=FLOAT)),
    "isnan": lambda g, x: _differs(g, x, x),
    "isinf": _is_infinite,
    "isfinite": lambda g, x: g.apply("lt", g.apply("abs", x), g.literal(math.inf), kind=BOOL),
    "relu": lambda g, x, inplace=False: g.apply("relu", x),
    "leaky_relu": _leaky_relu,
    "gelu": _gelu,
    "silu": lambda g, x, inplace=False: g.apply("mul", x, g.apply("sigmoid", x, kind=FLOAT)),
    "softplus": _softplus,
    "log_sigmoid": lambda g, x: g.apply("neg", _softplus(g, g.apply("neg", x))),
    "to": _to,
    "type_as": _to,
    "type": _to,
    "full_like": _full_like,
    "zeros_like": lambda g, x, **options: _full_like(g, x, 0, **options),
    "ones_like": lambda g, x, **options: _full_like(g, x, 1, **options),
    "new_full": _new_full,
    "new_zeros": lambda g, x, size, **options: _new_full(g, x, size, 0, **options),
    "new_ones": lambda g, x, size, **options: _new_full(g, x, size, 1, **options),
}
_ALIASES = {
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide true_divide truediv",
    "floor_divide": "floordiv",
    "remainder": "mod",
    "neg": "negative",
    "positive": "pos",
    "abs": "absolute",
    "clamp": "clip",
    "trunc": "fix",
    "sign": "sgn",
    "sigmoid": "special_expit",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    "ne": "not_equal",
    "bitwise_not": "invert",
    "bitwise_and": "and",
    "bitwise_or": "or",
    "bitwise_xor": "xor",
    "bitwise_left_shift": "lshift",
    "bitwise_right_shift": "rshift",
}
OPERATIONS |= {alias: OPERATIONS[name] for name, aliases in _ALIASES.items() for alias in aliases.split()}
# What a node of each kind says that its type is.
DTYPES = {BOOL: torch.bool, INTEGER: torch.int64, FLOAT: torch.float32}
