"""Multi-head latent attention over the keys that a list names for each query, as in DeepSeek's sparse attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _numbers, _values
from npu_paged_ops.ops._arguments import Real, Scale
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes
from npu_paged_ops.ops.mla import check_latent_attention


def sparse_mla(
    q_nope: Tensor,  # [T, H, R]
    q_rope: Tensor | None,  # [T, H, E]
    latent_cache: Tensor,  # [N, P, 1, R]
    rope_cache: Tensor | None,  # [N, P, 1, E]
    block_table: Tensor,  # [B, pages]
    context_lens: Tensor,  # [B]
    indices: Tensor,  # [T, K]
    *,
    scale: Real,
    cu_seqlens_q: Tensor | None = None,  # [B + 1]
    sinks: Tensor | None = None,  # [H]
    k_scale: Scale = None,
    scale_cache: Tensor | None = None,  # [N, P, 1, G]
    out: Tensor | None = None,  # [T, H, R]
    return_lse: bool = False,
) -> Any:
    """`mla_decode` over the keys that row t of `indices` lists for query t. Returns `out`, or `(out, lse)`.

    An entry is a position in the query's sequence, and the order is free. A negative entry, or one past the query's
    own position, is skipped. A repeated one counts twice. `q_rope` and `rope_cache` may both be None. Sinks, empty rows
    and the LSE are as in `paged_prefill`. Float8 caches and their scales are as in `mla_decode`.
    """
    _arguments.tensors(
        {"q_nope": q_nope, "latent_cache": latent_cache, "block_table": block_table, "context_lens": context_lens,
         "indices": indices},
        {"q_rope": q_rope, "rope_cache": rope_cache, "cu_seqlens_q": cu_seqlens_q, "sinks": sinks,
         "scale_cache": scale_cache, "out": out},
    )  # fmt: skip
    k_tensor, k_number = _arguments.scale("k_scale", k_scale, q_nope)
    out = _limits.new_output("q_nope", q_nope, q_nope.shape) if out is None else out
    return_lse = _arguments.flag("return_lse", return_lse)
    lse = _limits.new_output("q_nope", q_nope, q_nope.shape[:2], torch.float32) if return_lse else None
    (_TRACED if torch.compiler.is_compiling() else _OPERATOR)(
        q_nope, q_rope, latent_cache, rope_cache, block_table, context_lens, indices, cu_seqlens_q, sinks, k_tensor,
        scale_cache, out, lse, k_number, _arguments.real("scale", scale),
    )  # fmt: skip
    return out if lse is None else (out, lse)


class SparseMlaCall(NamedTuple):
    q_nope: Tensor
    q_rope: Tensor | None
    latent_cache: Tensor
    rope_cache: Tensor | None
    block_table: Tensor
    context_lens: Tensor
    indices: Tensor
    cu_seqlens_q: Tensor | None  # None: one query a sequence
    sinks: Tensor | None
    k_scale: Tensor | None
    scale_cache: Tensor | None
    out: Tensor
    lse: Tensor | None
    k_scale_number: float | None
    scale: float


def _check(call: SparseMlaCall) -> None:
    if (call.q_rope is None) != (call.rope_cache is None):
        raise ValueError("q_rope and rope_cache must both be tensors or both be None")
    check_latent_attention(call)
    _checks.index("indices", call.indices, "T, K")
    _checks.same_size("row count", "indices", call.indices.shape[0], "q_nope", call.q_nope.shape[0])
    _checks.per_head("sinks", call.sinks, "q_nope", call.q_nope)


def _check_values(call: SparseMlaCall) -> None:
    """Only the pages that hold a listed key are used."""
    lengths, page = _values.on_host(call.context_lens), call.latent_cache.shape[1]
    _values.capacity("context_lens", lengths, "block_table", call.block_table, page)
    query_lens = _values.query_lens(call.cu_seqlens_q, len(call.q_nope))
    sequence, position = _values.query_places(lengths, query_lens)
    keys = _values.on_host(call.indices[: len(sequence)])
    listed = (keys >= 0) & (keys <= position[:, None])
    used = lengths.new_zeros(len(lengths), -(-max(lengths.tolist(), default=0) // page), dtype=torch.bool)
    used[sequence[:, None].expand_as(keys)[listed], keys[listed] // page] = True
    _values.block_ids("block_table", call.block_table, used, call.latent_cache)


def _axes(call: SparseMlaCall) -> Axes:
    tokens, sequences = ["q_nope", "q_rope", "indices", "out", "lse"], ["block_table", "context_lens", "cu_seqlens_q"]
    rows = [tokens + sequences] if call.cu_seqlens_q is None else [tokens, sequences]
    return Axes([*rows, ["latent_cache", "rope_cache", "scale_cache"]], ["block_table", "indices"])


_OPERATOR = Operator(
    "sparse_mla(Tensor q_nope, Tensor? q_rope, Tensor latent_cache, Tensor? rope_cache, Tensor block_table, "
    "Tensor context_lens, Tensor indices, Tensor? cu_seqlens_q, Tensor? sinks, Tensor? k_scale, Tensor? scale_cache, "
    "Tensor(a!) out, Tensor(b!)? lse, float? k_scale_number, float scale) -> ()",
    SparseMlaCall,
    _check,
    _check_values,
    _axes,
).overload
_TRACED = _numbers.traced(_OPERATOR)
