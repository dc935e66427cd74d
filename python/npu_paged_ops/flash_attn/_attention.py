"""The two functions that write no cache."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters._layouts import dense, rows_and_sequences
from npu_paged_ops.flash_attn._options import Sides, alibi_options, by_sequence, even_offsets, packed, score_options
from npu_paged_ops.ops import _arguments, _checks
from npu_paged_ops.ops.attention import paged_prefill
from npu_paged_ops.ops.varlen import varlen_attention


def flash_attn_func(
    q: Tensor,  # [B, Sq, H, D]
    k: Tensor,  # [B, Sk, Hk, D]
    v: Tensor,  # [B, Sk, Hk, Dv]
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention over sequences of one length. Returns `out`, or `(out, lse [B, H, Sq], an empty tensor)`."""
    rows = packed("q", q), packed("k", k), packed("v", v)
    _checks.same_size("batch size", "k", len(k), "q", len(q))
    _checks.shape("v", v, (*k.shape[:3], v.shape[3]), "k")
    result = flash_attn_varlen_func(
        *rows, even_offsets(q), even_offsets(k), q.shape[1], k.shape[1], dropout_p, softmax_scale, causal, window_size,
        softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
    if not return_attn_probs:
        return result.unflatten(0, q.shape[:2])
    out, lse, probabilities = result
    return *by_sequence(q, out, lse.T), probabilities


def flash_attn_varlen_func(
    q: Tensor,  # [T, H, D]
    k: Tensor,  # [Tk, Hk, D], or with `block_table` [N, P, Hk, D]
    v: Tensor,
    cu_seqlens_q: Tensor,  # [B + 1]
    cu_seqlens_k: Tensor,  # [B + 1]
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,  # [B, pages]
) -> Any:
    """Attention over packed sequences. Returns `out`, or `(out, lse [H, T], an empty tensor)`."""
    _arguments.tensors({"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}, {})
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p must be 0, as there is no dropout, got {dropout_p}")
    _checks.rank("q", q, "T, H, D")
    _checks.index("cu_seqlens_q", cu_seqlens_q, "B + 1")
    _checks.index("cu_seqlens_k", cu_seqlens_k, "B + 1")
    _checks.shape("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, "cu_seqlens_q")

    places = functools.partial(_places, len(q), cu_seqlens_q, cu_seqlens_k)
    options = score_options(softmax_scale, softcap) | Sides.of(causal, window_size).options(places)
    options |= alibi_options(alibi_slopes, len(cu_seqlens_q) - 1, q.shape[1], max_seqlen_k, places)
    options["return_lse"] = bool(return_attn_probs)
    if block_table is None:
        result = varlen_attention(dense(q), dense(k), dense(v), cu_seqlens_q, cu_seqlens_k, **options)
    else:
        result = paged_prefill(dense(q), k, v, block_table, cu_seqlens_k.long().diff(), cu_seqlens_q, **options)
    return (result[0], result[1].T.contiguous(), q.new_empty(0)) if return_attn_probs else result


def _places(tokens: int, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> tuple[Tensor, Tensor]:
    """Each query's sequence and position, with no sync. Rows of no sequence get any."""
    stops = cu_seqlens_q[1:].long()
    shifts = torch.nn.functional.pad(cu_seqlens_k.long().diff() - stops, (0, 1))  # so that an empty batch has one
    rows, sequence = rows_and_sequences(tokens, stops[:-1])
    return sequence, rows + shifts[sequence]
