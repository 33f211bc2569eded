"""The norms, RoPE and their gradients as operations."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _native, _torch
from .._shapes import check_norm_shapes, padded
from ._fp8 import BY_ROW, Scaled, fake_quantized
from ._operation import Operation, autocast, dense_like, is_autocast, is_dispatched
from ._options import names_in
from ._sharding import AXES, Arguments, Rule, own_axes, replicated

if TYPE_CHECKING:
    from .._native import NormOptions

# `_native.NormOptions`, in a schema.
SCHEMA = (
    "Tensor? residual, Tensor? weight, Tensor? bias, Tensor? cos, Tensor? sin, Tensor? positions, str? kind, "
    "float? eps, bool? plus_one, ScalarType? dtype, str? layout, int? head_dim, bool? interleaved, bool? per_column, "
    "bool? transposed"
)
NAMES = names_in(SCHEMA)
_TENSORS = NAMES[:6]


def norm(x: Tensor, options: NormOptions, out: Tensor | None, *, autocasts: bool = False) -> Any:
    """The output, and the sum or None."""
    given: dict[str, Any] = dict(options)
    for name in _TENSORS:
        if given.get(name) is not None:
            _torch.ensure_tensor(f"rotary's {name}" if name in ("cos", "sin") else name, given[name])
    if _torch.needs_gradient(given.get("cos"), given.get("sin")):
        raise ValueError("expected detached tables, got a rotary whose cos or sin requires a gradient")
    if "eps" in given and not isinstance(given["eps"], (int, float, torch.SymFloat)):
        raise TypeError(f"expected eps to be a float, got {given['eps']!r}")
    if "layout" in given and given["layout"] not in ("bshd", "bhsd"):
        raise ValueError(f'expected layout to be "bshd" or "bhsd", got {given["layout"]!r}')
    if autocasts and out is None and is_autocast(x):
        # A float32 residual meets 16-bit results of GEMMs. And torch's autocast raises a norm to float32 on GPUs.
        if given["residual"] is not None and given["residual"].dtype != x.dtype:
            x, given["residual"] = autocast(x, given["residual"], to=torch.float32)
        given["dtype"] = torch.float32 if x.is_cuda else None
    arguments = [given.get(name) for name in NAMES]
    if out is None:
        return _FORWARD(x, *arguments)
    _torch.refuse_gradients(out, x, *arguments)
    if is_dispatched((out, x, *arguments)):
        return _torch.copy_into(out, _FORWARD.op(x, *arguments)[0]), None
    return _native.norm(_torch.FRAMEWORK, x, options, out)


def quantizing_norm(x: Tensor, options: NormOptions) -> tuple[Scaled, Any]:
    """For inference: the output in FP8 with a scale for each row, and the sum or None."""
    data, scale, total = _QUANTIZING(x, *map(options.get, NAMES))
    return Scaled(data, scale), total


def options_of(arguments: Any) -> Any:
    return {name: value for name, value in zip(NAMES, arguments, strict=True) if value is not None}


def _fake(call: Arguments) -> Any:
    x, residual = call["x"], call["residual"]
    check_norm_shapes(x, residual, call["weight"], call["bias"])
    if residual is not None and residual.dtype != x.dtype:
        raise TypeError(f"expected residual to be {x.dtype}, got {residual.dtype}")
    return dense_like(x).to(call["dtype"] or x.dtype), None if residual is None else dense_like(x)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor | None]) -> None:
    x, _, weight, bias, cos, sin, positions, kind, *_ = inputs
    # A rotation alone needs no input for its gradient.
    ctx.save_for_backward(
        None if kind is None else x if output[1] is None else output[1], weight, bias, cos, sin, positions
    )
    ctx.options, ctx.dtype = inputs[1 + len(_TENSORS) :], x.dtype
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, grad_sum: Tensor | None) -> tuple[Any, ...]:
    (x, weight, bias, *tables), needed = ctx.saved_tensors, ctx.needs_input_grad
    arguments, dweight, dbias = (None, weight, bias, *tables, *ctx.options), None, None
    if grad is None:
        dx = grad_sum
    elif x is None:
        options = options_of(arguments)
        dx = norm(grad, options | {"transposed": not options.get("transposed"), "dtype": ctx.dtype}, None)[0]
    elif needed[2] and needed[3] and padded(weight.shape, x.dim()) != padded(bias.shape, x.dim()):
        # One pass sums over one set of rows.
        dx, dweight, _ = BACKWARD(grad, grad_sum, x, *arguments, True, False)
        dbias = BACKWARD(grad, None, x, *arguments, False, True)[2]
    else:
        dx, dweight, dbias = BACKWARD(grad, grad_sum, x, *arguments, needed[2], needed[3])
    return dx if needed[0] else None, dx if needed[1] else None, dweight, dbias, *[None] * (len(NAMES) - 3)


def _run_backward(grad: Tensor, grad_sum: Tensor | None, x: Tensor, *arguments: Any) -> Any:
    return _native.norm_backward(_torch.FRAMEWORK, grad, grad_sum, x, options_of(arguments[:-2]), arguments[-2:])


def _fake_backward(call: Arguments) -> Any:
    like = [call[name] if call[f"wants_d{name}"] else None for name in ("weight", "bias")]
    return dense_like(call["x"]), *(None if x is None else x.new_empty(x.shape) for x in like)


def _rule(call: Arguments) -> Rule:
    """Any axis of the rows can be split, but for tokens whose positions count from 0."""
    if layout := call["layout"]:
        axes = layout[-call["x"].ndim : -1] + "."
        letters = "bh" if call["positions"] is None else "bhs"
        return Rule({"x": axes, "cos": "..", "sin": "..", "positions": "bs"}, [axes, None], letters)
    axes = AXES[: call["x"].ndim - 1] + "."
    inputs = dict.fromkeys(("x", "grad", "grad_sum", "residual", "weight", "bias", "cos", "sin"), axes)
    return Rule(inputs, [axes, None if call["residual"] is None else axes], axes[:-1])


def _backward_rule(call: Arguments) -> Rule:
    rule = _rule(call)
    axes = rule.inputs["x"]
    gradients = [own_axes(axes, call[x].shape) if call[f"wants_d{x}"] else None for x in ("weight", "bias")]
    return Rule(rule.inputs, [axes, *gradients], rule.letters)


_FORWARD = Operation(
    f"norm(Tensor x, {SCHEMA}) -> (Tensor, Tensor)",
    kernel=lambda x, *arguments: _native.norm(_torch.FRAMEWORK, x, options_of(arguments)),
    fake=_fake,
    flops=None,
    sharding=_rule,
    save=_save,
    backward=_differentiate,
)
_QUANTIZING = Operation(
    f"quantizing_norm(Tensor x, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
    kernel=lambda x, *arguments: _native.quantizing_norm(_torch.FRAMEWORK, x, options_of(arguments)),
    fake=lambda call: (*fake_quantized(call["x"], BY_ROW), _fake(call)[1]),
    flops=None,
    sharding=lambda call: replicated(True, True, call["residual"] is not None),
)
BACKWARD = Operation(
    f"norm_backward(Tensor grad, Tensor? grad_sum, Tensor x, {SCHEMA}, bool wants_dweight, bool wants_dbias) "
    "-> (Tensor, Tensor, Tensor)",
    kernel=_run_backward,
    fake=_fake_backward,
    flops=None,
    sharding=_backward_rule,
)
