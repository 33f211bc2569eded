"""Attention's public functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from . import _native
from ._libraries import library_of
from ._mask import Array, PreparedMask

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import Inputs, Settings

Layout = Literal["bshd", "bhsd"]
Causal = bool | Literal["top_left", "bottom_right"]
Window = tuple[int | None, int | None]


class _Options(TypedDict, total=False):
    dropout: float
    seed: Any
    deterministic: bool
    scale: float | None
    causal: Causal
    window: Window | None
    softcap: float | None
    alibi: Any
    sinks: Any


class _DenseOptions(_Options, total=False):
    layout: Layout
    mask: Any
    bias: Any
    key_range: tuple[Any, Any] | None
    diagonal: int | None


class _PackedOptions(_Options, total=False):
    max_seqlen_q: Any
    max_seqlen_k: Any


class Gradients(tuple[Array, Array, Array]):
    """`(dq, dk, dv)`, with the gradients of the bias and the sinks, or None, as the attributes `dbias` and `dsinks`."""

    dbias: Array | None
    dsinks: Array | None


def _dense(mask: Any, key_range: object) -> Inputs:
    """The inputs from the mask on: see `_native.Inputs`."""
    mask, bits = (mask._outline, mask._bits) if isinstance(mask, PreparedMask) else (mask, None)
    if key_range is None:
        return mask, bits, None, None, None, None, None
    if not isinstance(key_range, (tuple, list)) or len(key_range) != 2 or any(side is None for side in key_range):
        raise TypeError(f"key_range is {key_range!r}; a pair (start, end) of int32 tensors of shape (batch) would fit")
    return mask, bits, *key_range, None, None, None


def _packed(cu_seqlens_q: object, cu_seqlens_k: object) -> Inputs:
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q is None; an int32 tensor of offsets would fit")
    return None, None, None, None, cu_seqlens_q, cu_seqlens_k, None


def _with_seed(inputs: Inputs, settings: Settings, seed: object) -> tuple[Inputs, Settings]:
    """A seed is the last of the inputs if it is a tensor, and else the last of the settings."""
    if hasattr(seed, "__dlpack__"):
        return (*inputs[:-1], seed), settings
    return inputs, (*settings[:-1], seed)


def _backward(
    inputs: Inputs,
    settings: Settings,
    seed: object,
    results: _native.Results,
    wants_dbias: bool,
    deterministic: bool,
) -> Gradients[Any]:
    library = library_of("q", inputs[0])
    inputs, settings = _with_seed(inputs, settings, seed)
    choices = bool(wants_dbias), True, bool(deterministic)
    if library.is_direct(*inputs, *results):
        found = _native.backward(library.FRAMEWORK, inputs, settings, results, *choices)
    else:
        from . import ops

        found = ops.attention_backward(inputs, settings, results, *choices)
    gradients: Gradients[Any] = Gradients(found[:3])
    gradients.dbias, gradients.dsinks = found[3:]
    return gradients


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Unpack[_DenseOptions]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_DenseOptions]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: Unpack[_DenseOptions]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    layout: Layout = "bshd",
    mask: Array | PreparedMask[Array] | None = None,
    bias: Array | None = None,
    key_range: tuple[Array, Array] | None = None,
    diagonal: int | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    deterministic: bool = False,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """softmax(scale·q·kᵀ)·v, on torch tensors (with autograd) or NumPy arrays.

    A score is scaled, then capped, then given the bias and ALiBi, then masked. A row that sees no key has output 0,
    log-sum-exp −∞ and gradients 0. The output has q's stride order.

    Args:
        q, k, v: float16, bfloat16 or float32, with any strides. q's heads are a multiple of k's and v's,
            and v's dim may differ from q's and k's.
        layout: "bshd" is (batch, sequence, heads, dim), and "bhsd" (batch, heads, sequence, dim).
        mask: Booleans that broadcast to (batch, heads, queries, keys), where True means seen; or a prepared mask.
        bias: Terms added to the scores, which broadcast likewise. Only −∞ hides a key.
        key_range: (start, end), int32 for each batch entry: the keys in use in a padded batch.
        diagonal: Query i's own key is i + diagonal. By default the last query's is the last key in use.
        dropout: The probability that a weight is dropped.
        seed: For dropout: an int, or one int64 on q's device. None draws from torch's generator.
        deterministic: Whether the GPU's backward pass gives the same bits on every run. All else always does.
        scale: Any finite number; by default 1/√dim.
        causal: Whether a query sees no key after its own. "top_left" also means diagonal=0.
        window: (left, right): the keys seen to each side of a query's own, inclusive. None or −1 is unbounded.
        softcap: Replaces each scaled score s with softcap·tanh(s / softcap).
        alibi: Slopes, (heads) or (batch, heads). Adds −slope × the distance from a query's own key.
        sinks: One logit for each head, which joins every row's softmax and has no value.
        return_lse: Also return each row's natural log-sum-exp, float32 (batch, heads, queries).

    Raises:
        ValueError, TypeError: An argument has a wrong shape, value, type or device.
    """
    library = library_of("q", q)
    # Host time counts here, and each call or unpacking takes a tenth of a microsecond or two.
    inputs: Inputs = (q, k, v, bias, sinks, alibi, None, None, None, None, None, None, None)
    settings: Settings = (layout, scale, causal, diagonal, window, softcap, dropout, None)
    if mask is not None or key_range is not None:
        inputs = inputs[:6] + _dense(mask, key_range)
    if dropout:
        inputs, settings = _with_seed(inputs, settings, library.draw_seed(q) if seed is None else seed)
    if library.is_direct(q, k, v, bias, sinks, alibi):
        out, lse, _ = _native.forward(library.FRAMEWORK, inputs, settings, bool(return_lse), False)
    else:
        from . import ops

        out, lse = ops.attention(inputs, settings, bool(return_lse), bool(deterministic))
    return (out, lse) if return_lse else out


@overload
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_PackedOptions],
) -> Array: ...
@overload
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    return_lse: Literal[True],
    **options: Unpack[_PackedOptions],
) -> tuple[Array, Array]: ...
@overload
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    return_lse: bool,
    **options: Unpack[_PackedOptions],
) -> Array | tuple[Array, Array]: ...
def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    max_seqlen_q: int | Array | None = None,
    max_seqlen_k: int | Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    deterministic: bool = False,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """`attention` on sequences packed end to end: q, k and v are (tokens, heads, dim), and the LSE (heads, tokens).

    Sequence i has the queries from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise its keys. Both are
    int32 on q's device, and the host never waits for them. Tokens in no sequence get output 0 and gradient 0.
    `max_seqlen_q` and `max_seqlen_k` are never needed, and no result depends on them.
    """
    library = library_of("q", q)
    inputs = (q, k, v, None, sinks, alibi, *_packed(cu_seqlens_q, cu_seqlens_k))
    settings: Settings = ("bshd", scale, causal, None, window, softcap, dropout, None)
    if dropout:
        inputs, settings = _with_seed(inputs, settings, library.draw_seed(q) if seed is None else seed)
    if library.is_direct(q, k, v, sinks, alibi):
        out, lse, _ = _native.forward(library.FRAMEWORK, inputs, settings, bool(return_lse), False)
    else:
        from . import ops

        out, lse = ops.attention(inputs, settings, bool(return_lse), bool(deterministic))
    return (out, lse) if return_lse else out


def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    grad_lse: Array | None = None,
    layout: Layout = "bshd",
    mask: Array | PreparedMask[Array] | None = None,
    bias: Array | None = None,
    key_range: tuple[Array, Array] | None = None,
    diagonal: int | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    deterministic: bool = False,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    bias_gradient: bool = False,
) -> Gradients[Array]:
    """`(dq, dk, dv)` of `attention`, from its output, its log-sum-exp and their gradients, with the same options.

    `out` and `lse` may be those of more keys than `k`, as in ring attention. Dropout needs the forward pass's seed.
    The result's attribute `dsinks` is the sinks' gradient, and with `bias_gradient=True` its `dbias` is the bias's.

    One float32 holds a row's sum less well as its scores grow, and not at all beyond 2²⁴. Autograd has no such limit.
    """
    inputs = (q, k, v, bias, sinks, alibi, *_dense(mask, key_range))
    settings = (layout, scale, causal, diagonal, window, softcap, dropout, None)
    return _backward(inputs, settings, seed, (grad, grad_lse, out, lse, None), bias_gradient, deterministic)


def attention_varlen_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    grad_lse: Array | None = None,
    max_seqlen_q: int | Array | None = None,
    max_seqlen_k: int | Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    deterministic: bool = False,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
) -> Gradients[Array]:
    """`attention_backward` for `attention_varlen`."""
    inputs = (q, k, v, None, sinks, alibi, *_packed(cu_seqlens_q, cu_seqlens_k))
    settings = ("bshd", scale, causal, None, window, softcap, dropout, None)
    return _backward(inputs, settings, seed, (grad, grad_lse, out, lse, None), False, deterministic)
