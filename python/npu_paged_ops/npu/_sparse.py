"""Sparse attention: the indexer that picks keys, and MLA over those."""

from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.npu import _options
from npu_paged_ops.npu._device_batch import NO_LIMIT, DeviceBatch
from npu_paged_ops.ops import _checks, _limits, indexer
from npu_paged_ops.ops.sparse_mla import sparse_mla

_MODE = f"int sparse_mode=3, int pre_tokens={NO_LIMIT}, int next_tokens={NO_LIMIT}"


def _lists(query: Tensor, sparse_count: int, **call: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty((*query.shape[:-2], 1, sparse_count), dtype=torch.int32), query.new_empty(0)


@Entry(
    "npu",
    "npu_lightning_indexer(Tensor query, Tensor key, Tensor weights, *, Tensor? actual_seq_lengths_query=None, "
    'Tensor? actual_seq_lengths_key=None, Tensor? block_table=None, str layout_query="BSND", str layout_key="BSND", '
    f"int sparse_count=2048, {_MODE}, bool return_value=False) -> (Tensor, Tensor)",
    names={
        "key_cache": "key", "context_lens": "actual_seq_lengths_key", "cu_seqlens_q": "actual_seq_lengths_query",
        "actual_seq_lengths_kv": "actual_seq_lengths_key", "layout_kv": "layout_key",
    },
    fake=_lists,
    plain=True,  # we have no Ascend kernel for it
)  # fmt: skip
def lightning_indexer(
    actual_seq_lengths_key: Tensor | None, layout_key: str, return_value: bool, **call: Any
) -> tuple[Tensor, Tensor]:
    """Best first. A key that the query does not see is never listed."""
    _options.refuse(return_value=return_value)
    batch = DeviceBatch.of(call | {"actual_seq_lengths_kv": actual_seq_lengths_key, "layout_kv": layout_key})
    query, key, weights, table = call["query"], call["key"], call["weights"], batch.table
    if not 1 <= call["sparse_count"] < _limits.MAX_SIZE:
        raise ValueError(f"sparse_count must be at least 1 and less than 2^30, got {call['sparse_count']}")
    _checks.shape("weights", weights, query.shape[:-1], "query")
    if batch.starts is not None:  # pages of one token. Sizing their table reads the lengths
        longest = max(batch.lengths.tolist(), default=0)
        key, table = key[:, None], batch.starts[:, None] + torch.arange(longest, device=key.device)
    lists, no_values = _lists(**call)
    query, weights = _layouts.dense(query).flatten(0, -3), weights.flatten(0, -2)
    indexer.pick(query, weights, key, table, batch.lengths, batch.offsets, None, lists.flatten(0, -2), True)
    return lists, no_values


def _results(query: Tensor, return_softmax_lse: bool, **call: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1]) if return_softmax_lse else (0,)
    largest, total = (query.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return query.new_empty(query.shape), largest, total


@Entry(
    "npu",
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices, float scale_value, *, "
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, "
    'Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1, str layout_query="BSND", '
    f'str layout_kv="BSND", {_MODE}, int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None) '
    "-> (Tensor, Tensor, Tensor)",
    names={
        "q_nope": "query", "q_rope": "query_rope", "latent_cache": "key", "rope_cache": "key_rope",
        "context_lens": "actual_seq_lengths_kv", "cu_seqlens_q": "actual_seq_lengths_query",
        "indices": "sparse_indices", "scale": "scale_value",
    },
    fake=_results,
)  # fmt: skip
def attention(**call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`value` stands for `key`, and is not read. The LSE is given as a row's maximum, with a sum of 1."""
    table, lengths, offsets, starts = batch = DeviceBatch.of(call)
    _check_attention(**call)
    query, indices = call["query"], _listed(call["sparse_indices"].flatten(0, -2), call["sparse_block_size"])
    if starts is not None:
        first = batch.of_each_query(starts, len(indices))[:, None]
        lengths, indices = lengths + starts, torch.where(indices < 0, -1, indices + first)

    out, largest, total = _results(**call)
    q_nope, q_rope = _layouts.dense(query).flatten(0, -3), call["query_rope"]
    q_rope = None if q_rope is None else _layouts.dense(q_rope).flatten(0, -3)
    latent, rope = (x if x is None or x.dim() == 4 else x[None] for x in (call["key"], call["key_rope"]))
    result = sparse_mla(
        q_nope, q_rope, latent, rope, table, lengths, indices, scale=call["scale_value"], cu_seqlens_q=offsets,
        sinks=call["sinks"], out=out.flatten(0, -3), return_lse=call["return_softmax_lse"],
    )  # fmt: skip
    if call["return_softmax_lse"]:
        return out, result[1].view(largest.shape), total.fill_(1)
    return out, largest, total


def _check_attention(attention_mode: int, sparse_block_size: int, sparse_indices: Tensor, **call: Any) -> None:
    """The modes, and what reshaping would hide from `sparse_mla` or trip over."""
    if attention_mode != 2:
        raise NotImplementedError(f"attention_mode must be 2, which is MLA with absorbed weights, got {attention_mode}")
    if not 1 <= sparse_block_size <= 128:
        raise ValueError(f"sparse_block_size must be from 1 to 128, got {sparse_block_size}")
    if call["value"] is not None:
        _checks.shape("value", call["value"], call["key"].shape, "key")
    _checks.dtype("sparse_indices", sparse_indices, (torch.int32, torch.int64))
    _checks.shape("sparse_indices", sparse_indices, (*call["query"].shape[:-2], 1, *sparse_indices.shape[-1:]), "query")
    for name in ("query", "key"):
        if (rope := call[f"{name}_rope"]) is not None:
            _checks.shape(f"{name}_rope", rope, (*call[name].shape[:-1], *rope.shape[-1:]), name)


def _listed(entries: Tensor, size: int) -> Tensor:
    """The first -1 ends a row, and an entry stands for `size` consecutive keys."""
    entries = entries.masked_fill((entries == -1).cumsum(1, dtype=torch.int32) > 0, -1)
    if size == 1:
        return entries
    return (entries[:, :, None].long() * size + torch.arange(size, device=entries.device)).flatten(1)
