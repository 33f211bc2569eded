"""One declaration of an operation, for eager autograd, `torch.library`, the FLOP counter and DTensor."""

from __future__ import annotations

import gc
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._torch import FLOATS, PLAIN_TYPES, constant_when_compiled, copy_into, is_traced, refuse_gradients
from .._versions import require
from ._sharding import Arguments, Rule

# The operations' tags need it. Calls that go straight to the kernels work with older versions too.
require("torch", torch.__version__)
# "undivided", unless this is the copy in an exported kernel, which may be loaded beside the original.
_NAMESPACE = re.sub(r"\W", "_", __name__.rsplit(".", 2)[0])
_LIBRARY = torch.library.Library(_NAMESPACE, "DEF")  # type: ignore[no-untyped-call]
_ORDINARY_TYPES = frozenset((*PLAIN_TYPES, type(None), bool, int, float, str, tuple, list))
_OPERATIONS: list[Operation] = []


class Operation:
    """A function on tensors. A call takes the cheapest way that autograd and torch's tracers allow.

    `call` is a dict of the arguments by their names in the schema.

    Args:
        schema: In torch's notation, without defaults or keywords. Sizes are `SymInt`. A result of type `Tensor` may be
            None, unless the operation also changes an argument. No result may be a view of an argument.
        kernel: `kernel(*arguments)` computes the results with `_native`. For `into`, it also takes `out` after them.
        fake: `fake(call)` gives empty results with the kernel's shapes, types and strides, for symbolic sizes too.
        flops: `flops(call, results)` counts as torch does: only GEMMs, and masked scores too. None if it has no GEMM.
        sharding: `sharding(call)` gives the rule for DTensors, whose specs stand in for the tensors.
        save: `save(ctx, inputs, output)` keeps what `backward` needs.
        backward: `backward(ctx, *grads)` gives a gradient or None for each argument, using only other `Operation`s
            and torch's own. Without it, differentiating is an error.
    """

    def __init__(
        self,
        schema: str,
        *,
        kernel: Callable[..., Any],
        fake: Callable[[Arguments], Any],
        flops: Callable[[Arguments, Any], int] | None,
        sharding: Callable[[Arguments], Rule],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        name = schema.partition("(")[0]
        save, backward = save or _save_nothing, backward or _refusal(name)
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))  # type: ignore[no-untyped-call]
        self.op = getattr(getattr(torch.ops, _NAMESPACE), name).default
        self.names = [argument.name for argument in self.op._schema.arguments]
        self._kernel, self._flops, self.sharding = kernel, flops, sharding
        _OPERATIONS.append(self)

        # A loaded program's calls come straight to these two.
        def dispatched(*arguments: Any) -> Any:
            _register_lazily()
            return kernel(*arguments)

        def faked(*arguments: Any) -> Any:
            _register_lazily()
            return fake(self.named(arguments))

        def forward(ctx: Any, *arguments: Any) -> Any:
            results = kernel(*arguments)
            save(ctx, arguments, results)
            return results

        _LIBRARY.impl(name, dispatched, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(self.op, faked, lib=_LIBRARY)
        if not self.op._schema.is_mutable:
            torch.library.register_autograd(self.op, backward, setup_context=save, lib=_LIBRARY)
        # An autograd function does not look into lists.
        self._recorded = self.op if "Tensor[]" in schema else autograd_function(name, forward, backward)

    def __call__(self, *arguments: Any) -> Any:
        # Eager calls skip the dispatcher, which would take longer than a small kernel.
        if is_dispatched(arguments):
            return self.op(*arguments)
        return self._recorded(*arguments) if is_recorded(*arguments) else self._kernel(*arguments)

    def into(self, out: Tensor, *arguments: Any) -> Any:
        """A call with `out` for the first result. Tracers see the operation and a copy."""
        refuse_gradients(out, *arguments)
        is_copied = is_dispatched((out, *arguments))
        results = self.op(*arguments) if is_copied else self._kernel(*arguments, out)
        result = results[0] if isinstance(results, tuple) else results
        return copy_into(out, result) if is_copied else result

    def named(self, arguments: Sequence[Any]) -> Arguments:
        return dict(zip(self.names, arguments, strict=False))

    def count_flops(self, *arguments: Any, out_val: Any = None, **keywords: Any) -> int:
        return 0 if self._flops is None else self._flops(self.named(arguments) | keywords, out_val)


def is_recorded(*arguments: Any) -> bool:
    """Whether autograd must see an eager call. It then also turns forward-mode tangents into an error."""
    if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)) and forward_ad._current_level < 0:
        return False
    if torch._C._are_functorch_transforms_active():
        raise TypeError("expected plain tensors, got those of torch.func's transforms, which have no memory")
    return True


def is_dispatched(arguments: Sequence[Any]) -> bool:
    """Whether a call must go through torch's dispatcher, for a tracer or for a tensor that wraps others."""
    if not is_traced() and (_ORDINARY_TYPES.issuperset(map(type, arguments)) or not any(map(_wraps, arguments))):
        return False
    _register_lazily()
    return True


def _wraps(argument: object) -> bool:
    return isinstance(argument, Tensor) and type(argument).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _register_flops() -> None:
    from torch.utils import flop_counter

    added = {operation.op.overloadpacket: operation.count_flops for operation in _OPERATIONS}
    flop_counter.flop_registry.update(added)
    # A counter copies the registry when it is made, which may have been before our first call.
    for counter in (x for x in gc.get_objects() if issubclass(type(x), flop_counter.FlopCounterMode)):
        counter.flop_registry = added | counter.flop_registry


def _register_sharding() -> None:
    from ._dtensor import register

    for operation in _OPERATIONS:
        register(operation.op, operation.sharding)


def _shorten_inductors_log() -> None:
    """On first meeting an operator that it cannot lower, Inductor of torch 2.11 formats its arguments, logging or not.

    Through operators like ours it prints every path back to the inputs, which in a model of some layers never ends.
    """
    from torch._inductor import exc

    for error in exc.MissingOperatorWithDecomp, exc.MissingOperatorWithoutDecomp:
        error.operator_str = staticmethod(lambda target, args, kwargs: f"  target: {target}")  # type: ignore[method-assign]


_UNREGISTERED = {
    "torch.utils.flop_counter": _register_flops,
    "torch.distributed.tensor": _register_sharding,
    "torch._dynamo": _shorten_inductors_log,
}


@constant_when_compiled
def _register_lazily() -> None:
    """Importing those modules takes a second, so each learns of the operations once the program has imported it."""
    if sys.modules.keys().isdisjoint(_UNREGISTERED):
        return
    for module, register in list(_UNREGISTERED.items()):
        if module in sys.modules:
            register()
            _UNREGISTERED.pop(module, None)


def is_autocast(tensor: Tensor) -> bool:
    """Whether autocast is on for the tensor's device."""
    return torch.is_autocast_enabled("cuda") if tensor.is_cuda else tensor.is_cpu and torch.is_autocast_enabled("cpu")


def autocast(*tensors: Any, to: torch.dtype | None = None) -> Sequence[Any]:
    """Under autocast, the tensors in its type, or in `to`. As in torch, float64 and non-floats stay."""
    if not (torch._C._is_any_autocast_enabled() and is_autocast(tensors[0])):
        return tensors
    dtype = to or torch.get_autocast_dtype("cuda" if tensors[0].is_cuda else "cpu")
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in FLOATS else x for x in tensors]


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
