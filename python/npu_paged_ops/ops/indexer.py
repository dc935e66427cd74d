"""DeepSeek's lightning indexer, which picks the keys that `sparse_mla` attends to."""

from typing import NamedTuple

import torch
from torch import Tensor

from npu_paged_ops.ops import _arguments, _checks, _limits, _values
from npu_paged_ops.ops._operator import Operator
from npu_paged_ops.ops._signatures import Axes
from npu_paged_ops.ops.attention import check_heads


def lightning_indexer(
    query: Tensor,  # [T, H, D]
    weights: Tensor,  # [T, H]
    key_cache: Tensor,  # [N, P, 1, D]
    block_table: Tensor,  # [B, pages]
    context_lens: Tensor,  # [B]
    *,
    top_k: int,
    cu_seqlens_q: Tensor | None = None,  # [B + 1]
    scale_cache: Tensor | None = None,  # [N, P, 1, 1]
    out: Tensor | None = None,  # int32 [T, top_k]
) -> Tensor:
    """For each query, the positions of its `top_k` largest logits, then -1 where it sees fewer keys.

        logit[t, j] = scale_cache[j] * sum_h weights[t, h] * max(0, query[t, h] . key[j])

    The lower position wins a tie. The order within a row is repeatable, but otherwise unspecified. Queries and keys
    share a dtype, which may be float8_e4m3fn. Sequences are as in `mla_decode`.
    """
    _arguments.tensors(
        {"query": query, "weights": weights, "key_cache": key_cache, "block_table": block_table,
         "context_lens": context_lens},
        {"cu_seqlens_q": cu_seqlens_q, "scale_cache": scale_cache, "out": out},
    )  # fmt: skip
    top_k = int(_arguments.integer("top_k", top_k))
    if not 0 <= top_k < _limits.MAX_SIZE:
        raise ValueError(f"top_k must be at least 0 and less than 2^30, got {top_k}")
    _checks.rank("query", query, "T, H, D")
    if out is None:
        out = _limits.new_output("query", query, (query.shape[0], top_k), torch.int32)
    _checks.shape("out", out, (query.shape[0], top_k), "query and top_k")
    pick(query, weights, key_cache, block_table, context_lens, cu_seqlens_q, scale_cache, out, False)
    return out


class IndexerCall(NamedTuple):
    query: Tensor
    weights: Tensor
    key_cache: Tensor
    block_table: Tensor
    context_lens: Tensor
    cu_seqlens_q: Tensor | None  # None: one query a sequence
    scale_cache: Tensor | None
    out: Tensor
    best_first: bool  # the order that torch_npu promises


def _check(call: IndexerCall) -> None:
    query = call.query
    _checks.dtype("query", query, (*_checks.DATA_DTYPES, _checks.FLOAT8))
    _checks.data("query", query, "T, H, D")
    _checks.not_bytes(key_cache=call.key_cache)
    _checks.same_dtype("key_cache", call.key_cache, "query", query)
    size = _checks.shared_cache("key_cache", call.key_cache)
    check_heads(query, 1, "key_cache", size, "key_cache", size)
    _checks.same_dtype("weights", call.weights, "query", query, also=torch.float32)
    _checks.shape("weights", call.weights, query.shape[:2], "query")
    if call.scale_cache is not None:
        _checks.scale_cache(call.scale_cache, "key_cache", call.key_cache)
        _checks.shape("scale_cache", call.scale_cache, (*call.key_cache.shape[:3], 1), "key_cache")
    _checks.sequences("query", query, call.block_table, call.context_lens, call.cu_seqlens_q)
    _checks.dtype("out", call.out, (torch.int32,))
    _checks.rank("out", call.out, "T, top_k")
    _checks.same_size("row count", "out", call.out.shape[0], "query", query.shape[0])
    _checks.writable("out", call.out)


def _check_values(call: IndexerCall) -> None:
    lengths = _values.on_host(call.context_lens)
    _values.capacity("context_lens", lengths, "block_table", call.block_table, call.key_cache.shape[1])
    query_lens = _values.query_lens(call.cu_seqlens_q, len(call.query))
    spans = [(0, length if queries else 0) for length, queries in zip(lengths.tolist(), query_lens, strict=True)]
    _values.pages("block_table", call.block_table, spans, call.key_cache)


def _axes(call: IndexerCall) -> Axes:
    tokens, sequences = ["query", "weights", "out"], ["block_table", "context_lens", "cu_seqlens_q"]
    rows = [tokens + sequences] if call.cu_seqlens_q is None else [tokens, sequences]
    return Axes([*rows, ["key_cache", "scale_cache"]], ["block_table"])


pick = Operator(
    "lightning_indexer(Tensor query, Tensor weights, Tensor key_cache, Tensor block_table, Tensor context_lens, "
    "Tensor? cu_seqlens_q, Tensor? scale_cache, Tensor(a!) out, bool best_first) -> ()",
    IndexerCall,
    _check,
    _check_values,
    _axes,
).overload
