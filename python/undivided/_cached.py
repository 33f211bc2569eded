"""Attention over a KV cache, and writing to one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from . import _native
from ._attention import SharedKeywords, add_shared, function_ops
from ._libraries import library_of, torch_ops
from ._rotary import Rotary, rotary_options
from ._types import Array, Causal, MaskMod, ScoreMod, Window

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ._native import CacheOptions


class _Keywords(SharedKeywords, total=False):
    pages: Any
    rows: Any
    starts: Any
    new_k: Any
    new_v: Any
    k_scale: Any
    v_scale: Any
    rotary: Rotary[Any] | None
    cu_seqlens_q: Any
    tree_mask: Any
    batch_invariant: bool


@overload
def attention_cached(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Any,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Array: ...
@overload
def attention_cached(
    q: Array, k_cache: Array, v_cache: Array, lengths: Any, *, return_lse: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Array, Array]: ...
@overload
def attention_cached(
    q: Array, k_cache: Array, v_cache: Array, lengths: Any, *, return_lse: bool, **options: Unpack[_Keywords]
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
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    rotary: Rotary[Array] | None = None,
    cu_seqlens_q: Array | None = None,
    tree_mask: Array | None = None,
    batch_invariant: bool = False,
    scale: float | None = None,
    causal: Causal = False,
    window: Window | None = None,
    softcap: float | None = None,
    alibi: Array | None = None,
    sinks: Array | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    return_lse: bool = False,
    out: Array | None = None,
) -> Any:
    """Appends `new_k` and `new_v` to a cache in place, and gives `attention` over all of its keys. It has no gradient.

    All integers are int32 on q's device. The host never reads them, so one captured graph serves every step. Slots
    that are not in use may hold NaN, and entries of `pages` that are not needed anything at all. The options that are
    not listed here, `out` too, are those of `attention`.

    Args:
        q: (batch, queries, heads, dim). With several queries, you will usually want `causal=True`.
        k_cache, v_cache: (batch, capacity, KV heads, dim), or with `pages` (pages, page size, KV heads, dim). For
            MLA, `v_cache` is a view of the first columns of `k_cache`, and `new_v` may be left out. They have q's
            type, or are float8_e4m3fn.
        lengths: Each sequence's slots in use before the append. It is not changed.
        pages: The page table, (batch, pages of a sequence).
        rows: Each sequence's row of the caches, or of `pages`.
        starts: Each sequence's first slot that is not padding.
        new_k, new_v: (batch, tokens, KV heads, dim), written to the slots from `lengths` on.
        k_scale, v_scale: For FP8 caches: float32 of shape (), (KV heads) or (batch, KV heads). A key or a value is what
            its cache holds times its scale, by default 1; for MLA, `v_scale` is by default `k_scale`. New tokens are
            divided by it and saturate at ±448, unless they are FP8 already.
        rotary: Rotates q, and `new_k` on its way into the cache.
        cu_seqlens_q: Makes q, `new_k` and `new_v` (tokens, heads, dim), as for `attention_varlen`.
        tree_mask: For a speculative draft: booleans (batch or 1, 1, queries, queries), which say which of its
            sequence's last `queries` keys each query sees. They hide no earlier key.
        batch_invariant: Whether a sequence's result has the same bits whatever else is in the batch. On the CPU it
            always has.
        score_mod, mask_mod: Their query index is the query's place in its sequence, whose last tokens the queries are.

    Raises:
        ValueError, TypeError: An argument has a wrong shape, value, type or device. On a GPU, lengths, rows and pages
            are checked only with `UNDIVIDED_CHECK=1`; without it, a bad one gives NaN in its sequence and an error in
            a later call, and a negative length or row is padding.
    """
    library = library_of("q", q)
    options: CacheOptions = {"scale": scale, "causal": causal}
    if not (window is None and softcap is None and alibi is None and sinks is None):
        add_shared(options, window, softcap, alibi, sinks)
    if pages is not None:
        options["pages"] = pages
    if not new_k is new_v is None:
        options["new_k"], options["new_v"] = new_k, new_v
    if not k_scale is v_scale is None:
        options["k_scale"], options["v_scale"] = k_scale, v_scale
    if batch_invariant or not rows is starts is cu_seqlens_q is None:
        options["rows"], options["starts"], options["cu_seqlens_q"] = rows, starts, cu_seqlens_q
        options["batch_invariant"] = bool(batch_invariant)
    if tree_mask is not None:
        options["tree_mask"] = tree_mask
    cos = sin = None
    if rotary is not None:
        cos, sin, options["interleaved"] = rotary_options(rotary)
        options["cos"], options["sin"] = cos, sin
    wants_lse = bool(return_lse)
    if not (score_mod is None and mask_mod is None):
        tensors, functions = (q, k_cache, v_cache, lengths), (score_mod, mask_mod)
        out, lse = function_ops(q).attention_cached_with_functions(tensors, options, functions, wants_lse, out)
    elif library.is_direct(q, k_cache, v_cache, new_k, new_v, k_scale, v_scale, cos, sin, alibi, sinks, out):
        out, lse = _native.attention_cached(library.FRAMEWORK, q, k_cache, v_cache, lengths, options, wants_lse, out)
    else:
        out, lse = torch_ops().attention_cached(q, k_cache, v_cache, lengths, options, wants_lse, out)
    return (out, lse) if return_lse else out


def write_cache(
    k_cache: Array,
    v_cache: Array,
    new_k: Array,
    new_v: Array | None,
    slots: Any,
    *,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
) -> None:
    """Writes token i of `new_k` and `new_v` to slot `slots[i]` of the caches, in place. It has no gradient.

    The host never reads the slots, so one captured graph serves every step.

    Args:
        k_cache, v_cache: (pages, page size, KV heads, dim), with any strides. Slot s is row `s % page size` of page
            `s // page size`. For MLA, `v_cache` is a view of the first columns of `k_cache`, and `new_v` may be None.
        new_k, new_v: (tokens, KV heads, dim). Rows beyond the length of `slots` are not read.
        slots: int32 or int64 (tokens). A negative slot is padding, and its token is skipped.
        k_scale, v_scale: For caches of float8_e4m3fn: float32 of shape () or (KV heads), as in `attention_cached`.

    Raises:
        ValueError, TypeError: An argument has a wrong shape, value, type or device. On a GPU, slots are checked only
            with `UNDIVIDED_CHECK=1`; without it, one beyond the cache is skipped, and is an error in a later call.
    """
    library = library_of("k_cache", k_cache)
    if library.is_direct(k_cache, v_cache, new_k, new_v, slots, k_scale, v_scale):
        _native.write_cache(library.FRAMEWORK, k_cache, v_cache, new_k, new_v, slots, k_scale, v_scale)
    else:
        torch_ops().write_cache(k_cache, v_cache, new_k, new_v, slots, k_scale, v_scale)
