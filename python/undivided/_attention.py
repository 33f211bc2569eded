"""Attention's public functions."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, TypedDict, overload

from . import _native
from ._libraries import library_of, torch_ops
from ._mask import PreparedMask
from ._types import Array, Causal, Layout, MaskMod, ScoreMod, Window

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import Backward, Options, SharedOptions


class SharedKeywords(TypedDict, total=False):
    """For the overloads of every kind of attention."""

    out: Any
    scale: float | None
    causal: Causal
    window: Window | None
    softcap: float | None
    alibi: Any
    sinks: Any
    score_mod: ScoreMod | None
    mask_mod: MaskMod | None


class _Keywords(SharedKeywords, total=False):
    dropout: float
    seed: Any
    deterministic: bool
    precision: Literal["fp8"] | None


class _DenseKeywords(_Keywords, total=False):
    layout: Layout
    mask: Any
    bias: Any
    key_range: tuple[Any, Any] | None
    diagonal: int | None


class _PackedKeywords(_Keywords, total=False):
    max_seqlen_q: Any
    max_seqlen_k: Any


class Gradients(tuple[Array, Array, Array]):
    """`(dq, dk, dv)`, with the gradients of the bias and the sinks, or None, as the attributes `dbias` and `dsinks`."""

    dbias: Array | None
    dsinks: Array | None


# Options that are off are left out, since each entry costs host time.
def add_shared(options: SharedOptions, window: Window | None, softcap: float | None, alibi: Any, sinks: Any) -> None:
    if window is not None:
        # The backward pass reads it again, and a list may have changed by then.
        options["window"] = tuple(window) if type(window) is list else window  # type: ignore[comparison-overlap,unused-ignore]
    if softcap is not None:
        options["softcap"] = softcap
    if alibi is not None:
        options["alibi"] = alibi
    if sinks is not None:
        options["sinks"] = sinks


def function_ops(q: object) -> Any:
    """`torch_ops`, for a call with functions."""
    if not hasattr(q, "requires_grad"):
        raise TypeError(f"expected torch tensors with score_mod or mask_mod, got q of type {type(q).__name__}")
    return torch_ops()


def _add_dense(options: Options, mask: object, bias: object, key_range: object, diagonal: int | None) -> None:
    if isinstance(mask, PreparedMask):
        options["mask"], options["mask_bits"] = mask._outline, mask._bits
    elif mask is not None:
        options["mask"] = mask
    if bias is not None:
        options["bias"] = bias
    if diagonal is not None:
        options["diagonal"] = diagonal
    if key_range is not None:
        if not isinstance(key_range, (tuple, list)) or len(key_range) != 2 or any(x is None for x in key_range):
            raise TypeError(f"expected key_range to be a pair (start, end) of int32 tensors, got {key_range!r}")
        options["key_start"], options["key_end"] = key_range


def _packed_options(cu_seqlens_q: object, cu_seqlens_k: object, scale: float | None, causal: Causal) -> Options:
    if cu_seqlens_q is None:
        raise TypeError("expected cu_seqlens_q to be an int32 tensor of offsets, got None")
    return {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k, "scale": scale, "causal": causal}


def _add_dropout(options: Options, dropout: float, seed: Any) -> None:
    options["dropout"] = dropout
    if hasattr(seed, "__dlpack__"):
        options["stored_seed"] = seed
    else:
        options["seed"] = seed


def _backward(
    q: object,
    k: object,
    v: object,
    options: Options,
    functions: tuple[ScoreMod | None, MaskMod | None],
    grad: object,
    grad_lse: object,
    out: object,
    lse: object,
    bias_gradient: bool,
    deterministic: bool,
) -> Gradients[Any]:
    library = library_of("q", q)
    backward: Backward = {
        "grad": grad,
        "grad_lse": grad_lse,
        "out": out,
        "lse": lse,
        "statistics": None,
        "wants_dbias": bool(bias_gradient),
        "wants_dsinks": True,
        "deterministic": bool(deterministic),
    }
    if not (functions[0] is None and functions[1] is None):
        found = function_ops(q).attention_backward_with_functions(q, k, v, options, functions, backward)
    elif library.is_direct(q, k, v, grad, out):
        found = _native.attention_backward(library.FRAMEWORK, q, k, v, options, backward)
    else:
        found = torch_ops().attention_backward(q, k, v, options, backward)
    gradients: Gradients[Any] = Gradients(found[:3])
    gradients.dbias, gradients.dsinks = found[3:]
    return gradients


@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[False] = False, **options: Unpack[_DenseKeywords]
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], **options: Unpack[_DenseKeywords]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, **options: Unpack[_DenseKeywords]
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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Literal["fp8"] | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """softmax(scale·q·kᵀ)·v, on torch tensors (with autograd) or NumPy arrays.

    A score is scaled, capped, changed by `score_mod`, given the bias and ALiBi, and then masked. A row that sees no
    key has output 0, log-sum-exp −∞ and gradients 0. The output has q's stride order.

    Args:
        q, k, v: float16, bfloat16 or float32, with any strides. q's heads are a multiple of the KV heads (GQA),
            and v's head dim may differ from q's and k's.
        layout: "bshd" is (batch, sequence, heads, dim), and "bhsd" (batch, heads, sequence, dim).
        mask: Booleans that broadcast to (batch, heads, queries, keys), where True means seen; or a prepared mask.
        bias: Terms added to the scores, which broadcast likewise. Only −∞ hides a key.
        key_range: (start, end), int32 for each batch entry: the keys in use in a padded batch.
        diagonal: Query i's own key is i + diagonal. By default the last query's is the last key in use.
        dropout: The probability that an element of the softmax is dropped.
        seed: For dropout: an int, or one int64 on q's device. None draws from torch's generator.
        deterministic: Whether the GPU's backward pass gives the same bits on every run. All else always does.
        scale: Any finite number; by default 1/√dim.
        causal: Whether a query sees no key after its own. "top_left" also means diagonal=0.
        window: (left, right): the keys seen to each side of a query's own, inclusive. None or −1 is unbounded.
        softcap: Replaces each scaled score s with softcap·tanh(s / softcap).
        alibi: Slopes, (heads) or (batch, heads). Adds −slope × the distance from a query's own key.
        sinks: One logit for each head, which joins every row's softmax and has no value.
        score_mod: `score_mod(score, batch, head, query, key)` gives each new score, as in `flex_attention`. The indices
            count from the start of the sequence.
        mask_mod: `mask_mod(batch, head, query, key)` is True where a key is seen.
        precision: "fp8" allows a call that needs no gradient to quantize 16-bit inputs to 8 bits, at about 4% of
            relative error. It does so only where that is faster: on Hopper, for long sequences with head dims of 65 to
            128, and with no option that changes scores, no sinks, mask or dropout.
        return_lse: Also return each row's natural log-sum-exp, float32 (batch, heads, queries).
        out: Takes the output, and is returned. It has the output's shape, type and device and any strides, and
            overlaps no input. A call with it takes no part in autograd or autocast.

    Returns:
        The output, or `(out, lse)` with `return_lse`.

    Raises:
        ValueError, TypeError: An argument has a wrong shape, value, type or device.
    """
    library = library_of("q", q)
    options: Options = {"layout": layout, "scale": scale, "causal": causal}
    if not (window is None and softcap is None and alibi is None and sinks is None):
        add_shared(options, window, softcap, alibi, sinks)
    if not (mask is None and bias is None and key_range is None and diagonal is None):
        _add_dense(options, mask, bias, key_range, diagonal)
    if dropout:
        _add_dropout(options, dropout, library.draw_seed(q) if seed is None else seed)
    if precision is not None:
        options["precision"] = precision
    if not (score_mod is None and mask_mod is None):
        flags = bool(return_lse), bool(deterministic)
        out, lse = function_ops(q).attention_with_functions(q, k, v, options, (score_mod, mask_mod), *flags, out)
    elif library.is_direct(q, k, v, bias, alibi, sinks, out):
        out, lse, _ = _native.attention(library.FRAMEWORK, q, k, v, options, bool(return_lse), False, out)
    else:
        out, lse = torch_ops().attention(q, k, v, options, bool(return_lse), bool(deterministic), out)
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
    **options: Unpack[_PackedKeywords],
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
    **options: Unpack[_PackedKeywords],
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
    **options: Unpack[_PackedKeywords],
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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    precision: Literal["fp8"] | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """`attention` on sequences packed end to end: q, k and v are (tokens, heads, dim), and the LSE (heads, tokens).

    Tokens in no sequence get output 0 and gradient 0. The other options are those of `attention`.

    Args:
        cu_seqlens_q, cu_seqlens_k: int32 on q's device; the host never waits for them. Sequence i has the queries from
            `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`, and likewise its keys.
        max_seqlen_q, max_seqlen_k: Never needed, and no result depends on them.
    """
    library = library_of("q", q)
    options = _packed_options(cu_seqlens_q, cu_seqlens_k, scale, causal)
    add_shared(options, window, softcap, alibi, sinks)
    if dropout:
        _add_dropout(options, dropout, library.draw_seed(q) if seed is None else seed)
    if precision is not None:
        options["precision"] = precision
    if not (score_mod is None and mask_mod is None):
        flags = bool(return_lse), bool(deterministic)
        out, lse = function_ops(q).attention_with_functions(q, k, v, options, (score_mod, mask_mod), *flags, out)
    elif library.is_direct(q, k, v, alibi, sinks, out):
        out, lse, _ = _native.attention(library.FRAMEWORK, q, k, v, options, bool(return_lse), False, out)
    else:
        out, lse = torch_ops().attention(q, k, v, options, bool(return_lse), bool(deterministic), out)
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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    bias_gradient: bool = False,
) -> Gradients[Array]:
    """`(dq, dk, dv)` of `attention`, from its output, its log-sum-exp and their gradients, with the same options.

    It records nothing for autograd. One float32 holds a row's sum less well as its scores grow, and not at all beyond
    2²⁴; autograd has no such limit.

    Args:
        grad, grad_lse: The gradients of `out` and of `lse`.
        out, lse: The forward pass's results. They may be those of more keys than `k`, as in ring attention.
        seed: With dropout, the forward pass's.
        score_mod: The tensors that it captures get their gradients only through autograd.
        bias_gradient: Whether to compute the bias's gradient.

    Returns:
        A tuple of three, with the attributes `dbias` and `dsinks`, which are None where there is no such gradient.
    """
    options: Options = {"layout": layout, "scale": scale, "causal": causal}
    add_shared(options, window, softcap, alibi, sinks)
    _add_dense(options, mask, bias, key_range, diagonal)
    _add_dropout(options, dropout, seed)
    return _backward(q, k, v, options, (score_mod, mask_mod), grad, grad_lse, out, lse, bias_gradient, deterministic)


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
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Gradients[Array]:
    """`attention_backward` for the packed sequences of `attention_varlen`."""
    options = _packed_options(cu_seqlens_q, cu_seqlens_k, scale, causal)
    add_shared(options, window, softcap, alibi, sinks)
    _add_dropout(options, dropout, seed)
    return _backward(q, k, v, options, (score_mod, mask_mod), grad, grad_lse, out, lse, False, deterministic)
