"""Attention over a cache of keys and values, and merging."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Literal, TypedDict, overload

from . import _native
from ._attention import Causal, Layout, Window
from ._libraries import library_of
from ._mask import Array

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import CachedInputs, CachedSettings


@dataclass(frozen=True, eq=False)
class Rotary(Generic[Array]):
    """A rotary embedding of the queries and the new keys.

    A key's position is its slot in its sequence, padding included, and the last query's is the last key's.

    Args:
        cos, sin: (positions, pairs), of 16 or 32 bits. A head's columns from 2·pairs on are left as they are.
        interleaved: Whether columns 2i and 2i + 1 turn together, in place of i and i + pairs.
    """

    cos: Array
    sin: Array
    interleaved: bool = False


class _Options(TypedDict, total=False):
    pages: Any
    rows: Any
    starts: Any
    new_k: Any
    new_v: Any
    rotary: Rotary[Any] | None
    cu_seqlens_q: Any
    batch_invariant: bool
    scale: float | None
    causal: Causal
    window: Window | None
    softcap: float | None
    alibi: Any
    sinks: Any


def cached(inputs: CachedInputs, settings: CachedSettings, wants_lse: bool) -> tuple[Any, Any]:
    """The operation behind every function that reads a cache: the output, and the log-sum-exp or None."""
    library = library_of("q", inputs[0])
    if not library.is_direct(*inputs):
        from . import ops

        return ops.attention_cached(inputs, settings, wants_lse)
    if inputs[7] is not None:
        library.announce_write("k_cache", inputs[1])
        library.announce_write("v_cache", inputs[2])
    return _native.attention_cached(library.FRAMEWORK, inputs, settings, wants_lse)


@overload
def attention_cached(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Any,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Options],
) -> Array: ...
@overload
def attention_cached(
    q: Array, k_cache: Array, v_cache: Array, lengths: Any, *, return_lse: Literal[True], **options: Unpack[_Options]
) -> tuple[Array, Array]: ...
@overload
def attention_cached(
    q: Array, k_cache: Array, v_cache: Array, lengths: Any, *, return_lse: bool, **options: Unpack[_Options]
) -> Array | tuple[Array, Array]: ...
def attention_cached(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Any,
    *,
    pages: Array | None = None,
    rows: Array | None = None,
    starts: Array | None = None,
    new_k: Array | None = None,
    new_v: Array | None = None,
    rotary: Rotary[Array] | None = None,
    cu_seqlens_q: Array | None = None,
    batch_invariant: bool = False,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Appends `new_k` and `new_v` to a cache in place, and gives `attention` over all of its keys. It has no gradient.

    All integers are int32 on q's device. The host never reads them, so one captured graph serves every step. Slots
    that are not in use may hold NaN, and entries of `pages` that are not needed anything at all.

    Args:
        q: (batch, queries, heads, dim). With several queries, you will usually want `causal=True`.
        k_cache, v_cache: (batch, capacity, heads, dim), or with `pages` (pages, page size, heads, dim). For latent
            attention, `v_cache` is a view of the first columns of `k_cache`, and `new_v` may be left out.
        lengths: Each sequence's slots in use before the append. It is not changed.
        pages: (batch, pages of a sequence): where each sequence's slots are.
        rows: Each sequence's row of the caches, or of `pages`.
        starts: Each sequence's first slot that is no padding.
        new_k, new_v: (batch, tokens, heads, dim), written to the slots from `lengths` on.
        rotary: Rotates q, and `new_k` on its way into the cache.
        cu_seqlens_q: Makes q, `new_k` and `new_v` (tokens, heads, dim), as for `attention_varlen`.
        batch_invariant: Whether a sequence's result has the same bits whatever else is in the batch. On the CPU it
            always has.

    Raises:
        ValueError, TypeError: An argument has a wrong shape, value, type or device. On a GPU, lengths, rows and pages
            are checked only with `UNDIVIDED_CHECK=1`; without it, a bad one gives NaN in its sequence and an error in
            a later call, and a negative length or row is padding.
    """
    if rotary is not None and not isinstance(rotary, Rotary):
        raise TypeError(f"rotary is of type {type(rotary).__name__}; undivided.Rotary(cos, sin) would fit")
    cos, sin, interleaved = (None, None, False) if rotary is None else (rotary.cos, rotary.sin, rotary.interleaved)
    if rotary is not None and cos is None:
        raise TypeError("rotary's cos is None; a tensor of shape (positions, pairs) would fit")
    inputs = (q, k_cache, v_cache, lengths, pages, rows, starts, new_k, new_v, cos, sin, cu_seqlens_q, alibi, sinks)
    out, lse = cached(inputs, (scale, causal, window, softcap, interleaved, "own", batch_invariant), bool(return_lse))
    return (out, lse) if return_lse else out


def merge(outs: Iterable[Array], lses: Iterable[Array], *, layout: Layout = "bshd") -> tuple[Array, Array]:
    """`(out, lse)` over the union of disjoint sets of keys, from the results over each set. It has gradients.

    Sums are taken in float32. Where a log-sum-exp is −∞, that part's output is not felt. Give sinks to just one part.

    Args:
        outs: Outputs of one type and shape: four axes in `layout`, or packed (tokens, heads, dim).
        lses: Their log-sum-exps, float32 (batch, heads, queries) or (heads, tokens).
    """
    outs, lses = list(outs), list(lses)
    if not outs:
        raise ValueError("outs is empty; there must be at least one part")
    library = library_of("outs[0]", outs[0])
    if library.is_direct(*outs, *lses):
        return _native.merge(library.FRAMEWORK, outs, lses, layout)
    from . import ops

    return ops.merge(outs, lses, layout)
