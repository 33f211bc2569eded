"""One definition of an operation, for eager autograd and for `torch.library`."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch import PLAIN_TYPES, constant_when_compiled, is_traced
from .._versions import require

# The operations' tags need it. Calls that go straight to the kernels work with older versions too.
require("torch", torch.__version__)
# "undivided", unless this is the copy in an exported kernel, which may be loaded beside the original.
_NAMESPACE = re.sub(r"\W", "_", __name__.rsplit(".", 2)[0])
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")  # type: ignore[no-untyped-call]
_ORDINARY_TYPES = frozenset((*PLAIN_TYPES, type(None), bool, int, float, str, tuple, list))
OPERATORS: list[Any] = []
# torch's modules that have not been told of the operations, and ours that tell them. Importing those takes a second.
_UNTOLD = {"torch.utils.flop_counter": "._flops", "torch.distributed.tensor": "._sharding"}


class Operation:
    """A function on tensors. A call takes the cheapest way that autograd and torch's tracers allow.

    Args:
        schema: In torch's notation, without defaults or keywords. Sizes are `SymInt`. A result of type `Tensor` may be
            None, unless the operation also changes an argument. No result may be a view of an argument.
        run: Computes the results, with `_native`. In eager calls it gets its arguments unchecked.
        fake: Gives empty results with just the shapes, types and strides of `run`'s, for symbolic sizes too.
        save: `save(ctx, inputs, output)` keeps what `backward` needs.
        backward: `backward(ctx, *grads)` gives a gradient or None for each argument, using only other `Operation`s
            and torch's own. Without it, differentiating is an error.

    Each also needs an entry in `_flops.FORMULAS` and in `_sharding.RULES`.
    """

    def __init__(
        self,
        schema: str,
        run: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        name = schema.partition("(")[0]
        save, backward = save or _save_nothing, backward or _refusal(name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))  # type: ignore[no-untyped-call]
        _LIBRARY.impl(name, _after_telling(run), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        self.op = getattr(getattr(torch.ops, _NAMESPACE), name).default
        torch.library.register_fake(self.op, _after_telling(fake), lib=_LIBRARY)
        OPERATORS.append(self.op)
        if not self.op._schema.is_mutable:
            torch.library.register_autograd(self.op, backward, setup_context=save, lib=_LIBRARY)
        self._run = run

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = run(*arguments)
            save(ctx, arguments, results)
            return results

        # An autograd function does not look into lists.
        self._recorded = self.op if "Tensor[]" in schema else autograd_function(name, forward, backward)

    def __call__(self, *arguments: Any) -> Any:
        return self.op(*arguments) if is_dispatched(arguments) else self.eager(*arguments)

    def eager(self, *arguments: Any) -> Any:
        """For arguments that are not `is_dispatched`. The dispatcher would take longer than a small kernel."""
        return self._recorded(*arguments) if is_recorded(*arguments) else self._run(*arguments)


def is_recorded(*arguments: Any) -> bool:
    """Whether autograd must see an eager call. It then also turns forward-mode tangents into an error."""
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)) and forward_ad._current_level < 0:
        return False
    if torch._C._are_functorch_transforms_active():
        raise TypeError("undivided does not work under torch.func's transforms, whose tensors have no memory")
    return True


def is_dispatched(arguments: Sequence[Any]) -> bool:
    """Whether a call must go through torch's dispatcher, for a tracer or for a tensor that wraps others."""
    if not is_traced() and (_ORDINARY_TYPES.issuperset(map(type, arguments)) or not any(map(_wraps, arguments))):
        return False
    tell_torch()
    return True


def _wraps(argument: object) -> bool:
    return isinstance(argument, Tensor) and type(argument).__torch_dispatch__ is not Tensor.__torch_dispatch__


@constant_when_compiled
def tell_torch() -> None:
    """Registers the FLOP formulas and the sharding rules, once the program has imported what reads them."""
    for theirs, ours in list(_UNTOLD.items()):
        if theirs in sys.modules:
            importlib.import_module(ours, __package__).register(OPERATORS)
            _UNTOLD.pop(theirs, None)


def _after_telling(function: Callable[..., Any]) -> Callable[..., Any]:
    """For calls that come straight to `torch.ops`, as a loaded program's do."""

    def told(*arguments: Any) -> Any:
        tell_torch()
        return function(*arguments)

    return told


def autocast(*tensors: Any, to: torch.dtype | None = None) -> Sequence[Any]:
    """Under autocast, the tensors in its type, or in `to`. As in torch, float64 and all that is no float stay."""
    if not torch._C._is_any_autocast_enabled():
        return tensors
    device = tensors[0].device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return tensors
    dtype = to or torch.get_autocast_dtype(device)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in castable else x for x in tensors]


def dense_like(tensor: Tensor, width: int | None = None) -> Tensor:
    """For fakes, `View::dense_like`: dense, in the stride order of `tensor`, with `width` elements on the last axis."""
    shape, strides, order = list(tensor.shape), tensor.stride(), list(range(tensor.dim()))
    telling = [axis for axis in order if not (_surely(shape[axis] <= 1) or _surely(strides[axis] == 0))]
    for place, outer in enumerate(telling):
        for inner in telling[place + 1 :]:
            if _surely(strides[order[inner]] > strides[order[outer]]):
                order[outer], order[inner] = order[inner], order[outer]
    if width is not None:
        shape[-1] = width
    dense = [0] * len(shape)
    stride: Any = 1
    for axis in reversed(order):
        dense[axis] = stride
        stride = stride * torch.sym_max(shape[axis], 1)  # type: ignore[no-untyped-call,unused-ignore]
    return tensor.new_empty_strided(shape, dense)


def _surely(condition: bool) -> bool:
    """False also where the condition depends on a tensor's values, as the count of unpadded tokens does."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _save_nothing(ctx: Any, inputs: object, output: object) -> None:
    pass


def _refusal(name: str) -> Callable[..., NoReturn]:
    def refuse(ctx: Any, *grads: object) -> NoReturn:
        if name.endswith("_backward"):
            raise RuntimeError(f"undivided's {name.removesuffix('_backward')} has no second derivative")
        raise RuntimeError(f"undivided's {name} has no derivative")

    return refuse


def autograd_function(name: str, forward: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """For calls that are `is_recorded`."""
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"Undivided{name.title().replace('_', '')}", (torch.autograd.Function,), methods)
    # The engine calls this. torch's own looks `backward` up again on every call.
    function._backward_cls.apply = backward
    # `Function.apply` spends several microseconds on torch.func's transforms before it calls this.
    apply: Callable[..., Any] = super(torch.autograd.Function, function).apply
    return apply
