"""Checks of the values in index tensors. They run on the host, so on a device they sync.

A decode step has few values and checks them in every layer, so a valid call takes few tensor operations: each costs
as much as hundreds of comparisons in Python.
"""

from collections.abc import Iterable

import torch
from torch import Tensor


def on_host(x: Tensor) -> Tensor:
    return x.cpu().to(torch.int64)


def within(name: str, values: Tensor, low: int, high: int, reason: str, error: type[Exception] = ValueError) -> None:
    """Both bounds are allowed."""
    if values.numel() and not all(low <= int(x) <= high for x in values.aminmax()):
        _refuse(name, values, (values < low) | (values > high), f"in {low}..{high} ({reason})", error)


def _refuse(name: str, values: Tensor, bad: Tensor, expected: str, error: type[Exception]) -> None:
    if bad.any():
        where = bad.nonzero()[0].tolist()
        raise error(f"{name}{where} must be {expected}, got {values[tuple(where)].item()}")


def offsets(name: str, values: Tensor, rows: int, reason: str) -> Tensor:
    """Returns the lengths between the offsets."""
    within(name, values, 0, rows, reason)
    _refuse(name, values, values.diff(prepend=values[:1]) < 0, "at least the offset before it", ValueError)
    return values.diff()


def capacity(name: str, stops: Tensor, table_name: str, table: Tensor, page: int) -> None:
    within(name, stops, 0, table.shape[1] * page, f"a row of {table_name} holds {table.shape[1]} pages of {page}")


def pages(name: str, table: Tensor, spans: Iterable[tuple[int, int]], cache: Tensor) -> None:
    """Sequence b uses only the entries that hold tokens start..stop-1 of `spans[b]`. The others may hold anything."""
    table, (blocks, page) = table.cpu(), cache.shape[:2]
    for seq, (start, stop) in enumerate(spans):
        columns = slice(start // page, -(-stop // page))
        ids = table[seq, columns].tolist() if start < stop else []
        if ids and (min(ids) < 0 or max(ids) >= blocks):
            used = torch.zeros(table.shape, dtype=torch.bool, device="cpu")
            used[seq, columns] = True
            block_ids(name, table, used, cache)


def block_ids(name: str, table: Tensor, used: Tensor, cache: Tensor) -> None:
    """`used` marks entries among the table's first columns."""
    ids, blocks = on_host(table[:, : used.shape[1]]), len(cache)
    _refuse(name, ids, used & ((ids < 0) | (ids >= blocks)), f"one of the cache's {blocks} block ids", IndexError)


def slots(slot_mapping: Tensor, key_cache: Tensor, value_cache: Tensor | None) -> None:
    blocks, page = key_cache.shape[:2]
    if max(slot_mapping.tolist(), default=-1) >= (count := blocks * page):
        values = on_host(slot_mapping)
        _refuse("slot_mapping", values, values >= count, f"negative or one of the cache's {count} slots", IndexError)
    if value_cache is not None and _blocks_alternate(key_cache, value_cache):
        values = on_host(slot_mapping)
        taken = (values >= page) & torch.isin(values - page, values)
        _refuse("slot_mapping", values, taken, "in every other block, as the caches' blocks alternate", ValueError)


def _blocks_alternate(a: Tensor, b: Tensor) -> bool:
    """Whether a block of one cache is the next block of the other."""
    step = a.stride(0) * a.itemsize
    return abs(a.data_ptr() - b.data_ptr()) == step == b.stride(0) * b.itemsize


def query_places(lengths: Tensor, query_lens: list[int]) -> tuple[Tensor, Tensor]:
    """The sequence of each query that has one, and its position there."""
    counts = lengths.new_tensor(query_lens)
    sequence = torch.repeat_interleave(counts)
    return sequence, torch.arange(len(sequence), device="cpu") + (lengths - counts.cumsum(0))[sequence]


def query_lens(cu_seqlens_q: Tensor | None, tokens: int) -> list[int]:
    if cu_seqlens_q is None:
        return [1] * tokens
    starts = on_host(cu_seqlens_q)
    _refuse("cu_seqlens_q", starts, starts[:1] != 0, "0", ValueError)
    return offsets("cu_seqlens_q", starts, tokens, f"the queries have {tokens} rows").tolist()
