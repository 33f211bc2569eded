"""How a user's kernel is called on one of the command's workloads: as our own function for the operation is."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._attention import attention, attention_varlen
from .._peers import OPERATIONS, experts, fp8, fused, matmul, norm
from .._peers.implementation import Call, Job, Kernel


@dataclass
class _Signature:
    #: The lab's names of the inputs.
    inputs: Sequence[str]
    #: From those to the kernel's positional arguments, without a copy.
    arguments: Callable[..., Sequence[Tensor]] = lambda *inputs: inputs
    #: The options that differ from our defaults. A kernel that lacks one is skipped.
    options: dict[str, Any] = field(default_factory=dict)
    #: Options that don't change the result, passed only to a kernel that names them.
    hints: dict[str, Any] = field(default_factory=dict)


def _attention(job: Job) -> _Signature:
    workload = job.workload
    if hasattr(workload, "function"):
        raise NotImplementedError("the lab passes no score or mask function to a kernel of yours")
    window = None if workload.window is None else (workload.window, -1)
    given = {"causal": workload.causal or None, "window": window, "bias": job.shared("bias")}
    given["precision"] = getattr(workload, "precision", None)
    options = {key: value for key, value in given.items() if value is not None}
    if not (workload.lengths or workload.document):
        return _Signature("qkv", options=options | ({"layout": "bhsd"} if workload.layout == "bhsd" else {}))
    options |= {name: job.shared(name) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    lengths = {"max_seqlen_q": workload.seq_len, "max_seqlen_k": workload.kv_len}
    hints = {name: min(length, workload.document or length) for name, length in lengths.items()}
    return _Signature("qkv", lambda *inputs: [x.flatten(0, -3) for x in inputs], options, hints)


def _decode(job: Job) -> _Signature:
    workload, lengths = job.workload, job.shared("lengths")
    assert lengths is not None

    def arguments(q: Tensor, k: Tensor, v: Tensor | None = None) -> list[Tensor]:
        return [q, k, k[..., : workload.value_dim] if v is None else v, lengths]

    names = "pages", "cu_seqlens_q", "k_scale", "v_scale"
    options: dict[str, Any] = {name: x for name in names if (x := job.shared(name)) is not None}
    # One query sees all keys either way.
    causal = {"causal": True} if workload.seq_len > 1 else {}
    return _Signature("qk" if workload.latent else "qkv", arguments, options | causal, {"causal": True})


def _matmul(job: Job) -> _Signature:
    return _Signature("ab", lambda a, b: matmul.operands(job, a, b))


def _softmax(job: Job) -> _Signature:
    return _Signature(
        "x", hints={"dim": -1} | ({"algorithm": job.workload.algorithm} if job.workload.algorithm else {})
    )


_SIGNATURES: dict[str, Callable[[Job], _Signature]] = {
    "attention": _attention,
    "decode": _decode,
    "matmul": _matmul,
    "softmax": _softmax,
    "add": lambda job: _Signature("xy"),
}
# The modules of peers that call a user's kernel as they call their own.
_LAYERS = {"fused": fused.kernel, "experts": experts.kernel, "fp8": fp8.kernel, "norm": norm.kernel}


def _with_options(function: Callable[..., Any], signature: _Signature, positional: int) -> Callable[..., Any]:
    """Raises NotImplementedError, now or in its first call, if the function lacks a keyword."""
    options, own = dict(signature.options), None
    with contextlib.suppress(TypeError, ValueError):
        own = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    if own is not None:
        options |= {name: value for name, value in signature.hints.items() if name in own.parameters}
        try:
            own.bind_partial(*[None] * positional, **options)
        except TypeError as error:
            raise NotImplementedError(f"it does not take this workload: it {error}".replace("it too", "too")) from None
        missing = [name for name, parameter in list(own.parameters.items())[positional:] if _is_needed(parameter)]
        # A required option that is left out as our default has that value.
        options |= {name: _DEFAULTS[name] for name in missing if name in _DEFAULTS and name not in options}
        if lacking := [name for name in missing if name not in options]:
            raise NotImplementedError(f"it needs {', '.join(lacking)}, which this workload does not have")

    def call(*arguments: Tensor) -> Any:
        try:
            return function(*arguments, **options)
        except TypeError as error:
            # A wrapper may take any keyword, and hand it to a function that does not.
            if any(f"unexpected keyword argument '{name}'" in str(error) for name in options):
                raise NotImplementedError(f"it does not take this workload: {error}") from None
            raise

    return call


def _is_needed(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


_DEFAULTS = {"causal": False, "layout": "bshd", "window": None, "bias": None, "pages": None}


def _tensors(returned: Any, count: int) -> Sequence[Tensor]:
    """Further results, such as the LSE, are not looked at."""
    parts = returned[:count] if isinstance(returned, (tuple, list)) else [returned]
    if len(parts) != count or not all(isinstance(part, Tensor) for part in parts):
        kinds = ", ".join(type(part).__name__ for part in parts)
        raise TypeError(f"expected the kernel to return {count} torch tensor{'s' * (count > 1)}, got {kinds}")
    return parts


def _unpacked(result: Tensor, like: Tensor) -> Tensor:
    """Documents are packed for the kernel, and lie in a batch for the lab."""
    is_packed = result.ndim == 3 and like.ndim == 4 and len(result) == like.shape[:2].numel()
    return torch.unflatten(result, 0, like.shape[:2]) if is_packed else result


def _own_backward(job: Job, signature: _Signature, backward: Callable[..., Any]) -> Callable[..., Call]:
    is_attention = job.workload.op == "attention"
    call = _with_options(backward, signature, 6 if is_attention else 3)

    def of_attention(grad: Tensor, *inputs: Tensor) -> Call:
        own_grad, *arguments = signature.arguments(grad, *inputs)
        ours: Any = attention_varlen if "cu_seqlens_q" in signature.options else attention
        saved = ours(*arguments, **signature.options, return_lse=True)
        shaped = _unpacked if job.workload.document else lambda result, like: result
        return lambda: tuple(map(shaped, _tensors(call(own_grad, *arguments, *saved), 3), inputs))

    def of_matmul(grad: Tensor, *inputs: Tensor) -> Call:
        arguments = signature.arguments(*inputs)
        return lambda: tuple(signature.arguments(*_tensors(call(grad, *arguments), 2)))

    return of_attention if is_attention else of_matmul


def as_peer(job: Job, op: str, forward: Callable[..., Any] | None, backward: Callable[..., Any] | None) -> Kernel:
    """Raises NotImplementedError if the kernel is not for this workload."""
    wanted = "log_softmax" if getattr(job.workload, "log", False) else job.workload.op
    if op != wanted:
        raise NotImplementedError(f"it is a kernel for {op}, not for {wanted}")
    if layers := _LAYERS.get(OPERATIONS.get(op, "")):
        if forward is None:
            raise NotImplementedError("it has only a backward pass")
        return layers(job, forward)
    signature = _SIGNATURES[job.workload.op](job)
    if job.backward and backward is not None:
        return Kernel(
            lambda *inputs: inputs[0], inputs=signature.inputs, backward=_own_backward(job, signature, backward)
        )
    if forward is None:
        raise NotImplementedError("it has only a backward pass")
    function = _with_options(forward, signature, 4 if op == "decode" else len(signature.inputs))
    has_documents = bool(getattr(job.workload, "document", None))

    def call(*inputs: Tensor) -> Tensor:
        (out,) = _tensors(function(*signature.arguments(*inputs)), 1)
        return _unpacked(out, inputs[0]) if has_documents else out

    return Kernel(call, inputs=signature.inputs)
