"""The layouts of the two sparse operators. Their lengths are on the device, so all arithmetic on them is too."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts
from npu_paged_ops.ops import _checks, _values

NO_LIMIT = 2**63 - 1
_AXES = {"BSND": "B, S, N, D", "TND": "T, N, D", "PA_BSND": "blocks, P, N, D"}
_ALL, _CAUSAL = 0, 3


class DeviceBatch(NamedTuple):
    """Sequences as our operators take them: packed, and causal at the bottom right."""

    table: Tensor
    lengths: Tensor
    offsets: Tensor | None  # None: one query each
    starts: Tensor | None  # of packed keys, which are all in the one page of `table`

    @classmethod
    def of(cls, call: dict[str, Any]) -> "DeviceBatch":
        """Checks the arguments that both operators have."""
        _check_modes(**call)
        _check_tensors(**call)
        query, totals = call["query"], call["actual_seq_lengths_query"]
        table, lengths, starts = _keys(len(query) if totals is None else len(totals), **call)
        if query.is_cpu:  # elsewhere it would sync
            _check_lengths(**call)
        packed, causal = call["layout_query"] == "TND", call["sparse_mode"] == _CAUSAL
        if packed and causal:
            return cls(table, lengths, torch.nn.functional.pad(totals, (1, 0)), starts)
        # Each query becomes a sequence, as long as the keys that it may see.
        owner, later = _packed_rows(totals, len(query)) if packed else _padded_rows(totals, query)
        lengths = (lengths[owner] - later * causal).clamp(min=0) * (later >= 0)
        return cls(table[owner], lengths, None, None if starts is None else starts[owner])

    def of_each_query(self, x: Tensor, count: int) -> Tensor:
        """From an entry for each sequence."""
        return x if self.offsets is None else x[_packed_rows(self.offsets[1:], count)[0]]


def _check_modes(sparse_mode: int, layout_query: str, layout_kv: str, **call: Any) -> None:
    if sparse_mode not in (_ALL, _CAUSAL):
        raise NotImplementedError(f"sparse_mode must be 0 or 3, got {sparse_mode}")
    for name in ("pre_tokens", "next_tokens"):
        if call[name] != NO_LIMIT:
            raise NotImplementedError(f"{name} is not supported: leave it at its default")
    _checks.choice("layout_query", layout_query, ("BSND", "TND"))
    _checks.choice("layout_kv", layout_kv, list(_AXES))


def _check_tensors(layout_query: str, layout_kv: str, **call: Any) -> None:
    query, key = call["query"], call["key"]
    _checks.same_device({name: x for name, x in call.items() if isinstance(x, Tensor)})
    _checks.rank("query", query, _AXES[layout_query])
    _checks.rank("key", key, _AXES[layout_kv])
    _layouts.refuse_int8("key", key)
    _layouts.refuse_nz("key", key)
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


def _check_lengths(**call: Any) -> None:
    for name, owner, layout in (("query", "query", call["layout_query"]), ("kv", "key", call["layout_kv"])):
        name, x = f"actual_seq_lengths_{name}", call[owner]
        if (lengths := call[name]) is None:
            continue
        if layout == "TND":
            _values.offsets(name, lengths, len(x), f"{owner} has {len(x)} rows")
        elif layout == "BSND":
            _values.within(name, lengths, 0, x.shape[1], f"{owner} is padded to that")
        else:
            _values.capacity(name, lengths, "block_table", call["block_table"], x.shape[1])


def _keys(
    batch: int, key: Tensor, block_table: Tensor | None, actual_seq_lengths_kv: Tensor | None, **call: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The table, lengths and starts. Padded keys are a page for each sequence."""
    lengths = actual_seq_lengths_kv
    if lengths is None:
        lengths = key.new_full((batch,), key.shape[1], dtype=torch.int32)
    _checks.same_size("batch size", "actual_seq_lengths_kv", len(lengths), "query", batch)
    if block_table is not None:
        _checks.index("block_table", block_table, "B, pages")
        _checks.same_size("batch size", "block_table", len(block_table), "query", batch)
        return block_table, lengths, None
    if key.dim() == 4:
        _checks.same_size("batch size", "key", len(key), "query", batch)
        return torch.arange(batch, device=key.device)[:, None], lengths, None
    starts = torch.nn.functional.pad(lengths, (1, 0))[:-1].long()
    return lengths.new_zeros(batch, 1), lengths - starts, starts


def _packed_rows(totals: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and how many of its queries come later: less than 0 for padding."""
    rows, owner = _layouts.rows_and_sequences(count, totals)
    owner = owner.clamp(max=len(totals) - 1)
    return owner, totals[owner] - 1 - rows


def _padded_rows(lengths: Tensor | None, query: Tensor) -> tuple[Tensor, Tensor]:
    """The same."""
    batch, count = query.shape[:2]
    rows = torch.arange(batch * count, device=query.device)
    owner = rows // max(count, 1)
    return owner, (count if lengths is None else lengths[owner]) - 1 - (rows - owner * count)
