"""MLA over the keys that an indexer picked. Its lengths are on the device, so all arithmetic on them is too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.sparse_mla import sparse_mla

_NO_LIMIT = 2**63 - 1
_AXES = {"BSND": "B, S, N, D", "TND": "T, N, D", "PA_BSND": "blocks, P, N, D"}
_ALL, _CAUSAL = 0, 3


class _Keys(NamedTuple):
    """Where each sequence's keys are, as pages."""

    table: Tensor
    lengths: Tensor
    starts: Tensor | None = None  # in the one page that packed sequences share


def _results(query: Tensor, return_softmax_lse: bool, **call: Any) -> tuple[Tensor, Tensor, Tensor]:
    shape = (*query.shape[:-3], 1, *query.shape[-3:-1]) if return_softmax_lse else (0,)
    largest, total = (query.new_empty(shape, dtype=torch.float32) for _ in range(2))
    return query.new_empty(query.shape), largest, total


@Entry(
    "npu",
    "npu_sparse_flash_attention(Tensor query, Tensor key, Tensor? value, Tensor sparse_indices, float scale_value, *, "
    "Tensor? block_table=None, Tensor? actual_seq_lengths_query=None, Tensor? actual_seq_lengths_kv=None, "
    'Tensor? query_rope=None, Tensor? key_rope=None, int sparse_block_size=1, str layout_query="BSND", '
    f'str layout_kv="BSND", int sparse_mode=3, int pre_tokens={_NO_LIMIT}, int next_tokens={_NO_LIMIT}, '
    "int attention_mode=0, bool return_softmax_lse=False, Tensor? sinks=None) -> (Tensor, Tensor, Tensor)",
    names={
        "q_nope": "query", "q_rope": "query_rope", "latent_cache": "key", "rope_cache": "key_rope",
        "context_lens": "actual_seq_lengths_kv", "cu_seqlens_q": "actual_seq_lengths_query",
        "indices": "sparse_indices", "scale": "scale_value",
    },
    fake=_results,
)  # fmt: skip
def attention(**call: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`value` stands for `key`, and is not read. The LSE is given as a row's maximum, with a sum of 1."""
    _check_modes(**call)
    _check_tensors(**call)
    query, totals = call["query"], call["actual_seq_lengths_query"]
    packed, causal = call["layout_query"] == "TND", call["sparse_mode"] == _CAUSAL
    keys = _keys(len(query) if totals is None else len(totals), **call)
    indices = _listed(call["sparse_indices"].flatten(0, -2), call["sparse_block_size"])
    table, lengths, offsets = keys.table, keys.lengths, None
    if packed and causal and keys.starts is None:
        offsets = torch.nn.functional.pad(totals, (1, 0))
    else:  # each query becomes a sequence, as long as the keys that it may see
        owner, later = _packed_rows(totals, len(query)) if packed else _padded_rows(totals, query)
        table, lengths = table[owner], (lengths[owner] - later * causal).clamp(min=0) * (later >= 0)
        if keys.starts is not None:
            first = keys.starts[owner]
            lengths, indices = lengths + first, torch.where(indices < 0, -1, indices + first[:, None])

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


def _check_modes(attention_mode: int, sparse_mode: int, sparse_block_size: int, **call: Any) -> None:
    if attention_mode != 2:
        raise NotImplementedError(f"attention_mode must be 2, which is MLA with absorbed weights, got {attention_mode}")
    if sparse_mode not in (_ALL, _CAUSAL):
        raise NotImplementedError(f"sparse_mode must be 0 or 3, got {sparse_mode}")
    for name in ("pre_tokens", "next_tokens"):
        if call[name] != _NO_LIMIT:
            raise NotImplementedError(f"{name} is not supported: leave it at its default")
    if not 1 <= sparse_block_size <= 128:
        raise ValueError(f"sparse_block_size must be from 1 to 128, got {sparse_block_size}")
    _checks.choice("layout_query", call["layout_query"], ("BSND", "TND"))
    _checks.choice("layout_kv", call["layout_kv"], list(_AXES))


def _check_tensors(layout_query: str, layout_kv: str, **call: Any) -> None:
    """What reshaping would hide from `sparse_mla`, or trip over."""
    query, key, indices = call["query"], call["key"], call["sparse_indices"]
    _checks.same_device({name: x for name, x in call.items() if isinstance(x, Tensor)})
    _checks.rank("query", query, _AXES[layout_query])
    _checks.rank("key", key, _AXES[layout_kv])
    _layouts.refuse_int8("key", key)
    _layouts.refuse_nz("key", key)
    if call["value"] is not None:
        _checks.shape("value", call["value"], key.shape, "key")
    _checks.dtype("sparse_indices", indices, (torch.int32, torch.int64))
    _checks.shape("sparse_indices", indices, (*query.shape[:-2], 1, *indices.shape[-1:]), "query")
    for name in ("query", "key"):
        if (rope := call[f"{name}_rope"]) is not None:
            _checks.shape(f"{name}_rope", rope, (*call[name].shape[:-1], *rope.shape[-1:]), name)
    for name, layout in (("actual_seq_lengths_query", layout_query), ("actual_seq_lengths_kv", layout_kv)):
        if (lengths := call[name]) is not None:
            _checks.dtype(name, lengths, (torch.int32, torch.int64))
            _checks.rank(name, lengths, "B")
        if layout != "BSND" and (lengths is None or (len(query) and not len(lengths))):
            raise ValueError(f"{name} must have an entry for each sequence in layout {layout}, got none")
    if layout_query == "BSND" and (lengths := call["actual_seq_lengths_query"]) is not None:
        _checks.same_size("batch size", "actual_seq_lengths_query", len(lengths), "query", len(query))
    if (call["block_table"] is not None) != (layout_kv == "PA_BSND"):
        raise ValueError(f"block_table must be given if and only if layout_kv is 'PA_BSND', got {layout_kv!r}")


def _keys(
    batch: int, key: Tensor, block_table: Tensor | None, actual_seq_lengths_kv: Tensor | None, **call: Any
) -> _Keys:
    lengths = actual_seq_lengths_kv
    if lengths is None:
        lengths = key.new_full((batch,), key.shape[1], dtype=torch.int32)
    _checks.same_size("batch size", "actual_seq_lengths_kv", len(lengths), "query", batch)
    if block_table is not None:
        _checks.index("block_table", block_table, "B, pages")
        _checks.same_size("batch size", "block_table", len(block_table), "query", batch)
        return _Keys(block_table, lengths)
    if key.dim() == 4:
        _checks.same_size("batch size", "key", len(key), "query", batch)
        return _Keys(torch.arange(batch, device=key.device)[:, None], lengths)
    starts = torch.nn.functional.pad(lengths, (1, 0))[:-1].long()
    return _Keys(lengths.new_zeros(batch, 1), lengths - starts, starts)


def _listed(entries: Tensor, size: int) -> Tensor:
    """The first -1 ends a row, and an entry stands for `size` consecutive keys."""
    entries = entries.masked_fill((entries == -1).cumsum(1, dtype=torch.int32) > 0, -1)
    if size == 1:
        return entries
    return (entries[:, :, None].long() * size + torch.arange(size, device=entries.device)).flatten(1)


def _packed_rows(totals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and how many of its queries come later: less than 0 for padding."""
    rows = torch.arange(count, device=totals.device)
    owner = torch.searchsorted(totals.contiguous().long(), rows, right=True).clamp(max=len(totals) - 1)
    return owner, totals[owner] - 1 - rows


def _padded_rows(lengths: Tensor | None, query: Tensor) -> tuple[Tensor, Tensor]:
    """The same."""
    batch, count = query.shape[:2]
    rows = torch.arange(batch * count, device=query.device)
    owner = rows // max(count, 1)
    return owner, (count if lengths is None else lengths[owner]) - 1 - (rows - owner * count)
