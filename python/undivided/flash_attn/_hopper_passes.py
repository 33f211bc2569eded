"""FlashAttention-3's private passes, which context parallelism imports."""

from __future__ import annotations

from torch import Tensor

from .._attention import attention, attention_backward, attention_varlen_backward
from .._dropin.varlen import used_offsets
from ._conventions import fill, fill_gradients, refuse
from ._errors import runtime_errors
from ._fp8 import is_fp8
from ._hopper_calls import (
    as_packed,
    attend_fp8,
    attend_hopper_cache,
    attend_tokens,
    for_dense,
    hopper_options,
    with_scratch,
)
from ._qv import with_qv


@runtime_errors
def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, ...]:
    """The output, the LSE and two empty tensors."""
    window = window_size_left, window_size_right
    options = hopper_options(softmax_scale, causal, window, attention_chunk, softcap, False)
    offsets, used = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k)
    descales = q_descale, k_descale, v_descale
    if any(x is not None for x in (k_new, rotary_cos, page_table, kv_batch_idx, leftpad_k)):
        refuse(cu_seqlens_k=(cu_seqlens_k, None), seqused_q=(seqused_q, None))
        options.update(new_k=k_new, new_v=v_new, pages=page_table, rows=kv_batch_idx, starts=leftpad_k)
        options["cu_seqlens_q"] = cu_seqlens_q
        if not rotary_cos is rotary_sin is None:
            options.update(cos=rotary_cos, sin=rotary_sin, interleaved=bool(rotary_interleaved))
        extras = {"qv": qv, "cu_seqlens_k_new": cu_seqlens_k_new, "rotary_seqlens": seqlens_rotary}
        out, lse = attend_hopper_cache(q, k, v, seqused_k, options, num_splits, True, descales=descales, **extras)
    elif is_fp8(k):
        out, lse = attend_fp8((q, k, v), qv, descales, options, True, offsets, used)
    elif any(x is not None for x in (*offsets, *used)):
        out, lse = attend_tokens(*with_qv(q, k, v, qv), v, offsets, used, options, True)
    else:
        q, k, options = for_dense(q, k, v, qv, options)
        out, lse = attention(q, k, v, return_lse=True, **options)
    return with_scratch(out.contiguous() if out_ is None else fill("out_", out_, out), lse.detach())


@runtime_errors
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Fills dq, dk and dv, and returns an empty scratch. `sequed` is FlashAttention-3's spelling."""
    window = window_size_left, window_size_right
    options = hopper_options(softmax_scale, is_causal, window, 0, softcap, deterministic)
    if all(x is None for x in (cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k)):
        return fill_gradients((dq, dk, dv), attention_backward(dout, q, k, v, out, softmax_lse, **options))[3]
    (offsets_q, grad, queries, out), (offsets_k, *keys) = (
        as_packed(cu_seqlens_q, dout, q, out),
        as_packed(cu_seqlens_k, k, v),
    )
    lse = softmax_lse.transpose(0, 1).flatten(1) if cu_seqlens_q is None else softmax_lse
    offsets_q, offsets_k, options = used_offsets(offsets_q, offsets_k, sequed_q, sequed_k, options)
    gradients = attention_varlen_backward(grad, queries, keys[0], keys[1], out, lse, offsets_q, offsets_k, **options)
    return fill_gradients((dq, dk, dv), [x.view(y.shape) for x, y in zip(gradients, (q, k, v), strict=True)])[3]
