"""The vendor's lists of lengths as a `Batch`, and that batch cut into the sequences that our attention is given."""

from collections.abc import Sequence

import numpy as np
import torch

from npu_paged_ops._adapters import _lengths
from npu_paged_ops._adapters._lengths import Batch

Counts = Sequence[int] | None


def packed(query_totals: Counts, key_lens: Counts, queries: int, keys: int | None, device: torch.device) -> Batch:
    """`queries` and `keys` count rows. A paged call has no `keys`, and its `key_lens` are not running totals."""
    if query_totals is None or key_lens is None:
        raise ValueError("actual_seq_lengths and actual_seq_lengths_kv must both be given with a packed input_layout")
    query_lens = _between("actual_seq_lengths", query_totals, "query", queries)
    key_counts = key_lens if keys is None else _between("actual_seq_lengths_kv", key_lens, "key", keys)
    return Batch(query_lens, key_counts, device)


def _between(name: str, totals: Sequence[int], owner: str, rows: int) -> np.ndarray:
    lengths = np.diff(np.array([0, *totals], np.int64))
    if lengths.min(initial=0) < 0 or lengths.sum() > rows:
        raise ValueError(f"{name} must be running totals, up to the {rows} rows of {owner}, got {list(totals)}")
    return lengths


def padded(
    query_lens: Counts, key_lens: Counts, size: int, queries: int, keys: int | None, device: torch.device
) -> Batch:
    """`queries` is S, and `keys` is Skv unless the call is paged."""
    if keys is None and not key_lens:
        raise ValueError("actual_seq_lengths_kv must be given with a block_table, got none")
    query_lens = None if queries == 1 else query_lens
    each = _each("actual_seq_lengths", query_lens, size, queries), _each("actual_seq_lengths_kv", key_lens, size, keys)
    return Batch(*each, device)


def _each(name: str, given: Counts, size: int, most: int | None) -> np.ndarray:
    if not given or len(given) == 1:
        given = [given[0] if given else most or 0] * size
    if len(given) < size:
        raise ValueError(f"{name} must have one entry, or one for each of the {size} sequences, got {len(given)}")
    lengths = np.array(given[:size], np.int64)
    if most is not None and lengths.max(initial=0) > most:
        raise ValueError(f"{name} must not exceed the padded length, {most}, got {lengths.max()}")
    return lengths


def cut(batch: Batch, stride: int | None, *, alone: bool) -> tuple[Batch, np.ndarray | None]:
    """A batch for packed attention over pages, and the sequence that each of its own comes from, if it differs.

    A sequence becomes its queries, together or each `alone` so that it sees all keys, and then its padding up to
    `stride` rows, which sees none.
    """
    queries, keys = batch.query_lens, batch.key_lens
    run = np.where(queries > 1, 0, queries) if alone else queries
    padding = (queries if stride is None else stride) - queries
    if (run == queries).all() and not padding.any():
        return batch, None
    parts, _ = _lengths.places(np.stack([run > 0, queries - run, padding > 0], 1).ravel())
    counts = np.stack([run, np.ones_like(run), padding], 1).ravel()
    lengths = np.stack([keys, keys, np.zeros_like(keys)], 1).ravel()
    return Batch(counts[parts], lengths[parts], batch.device), parts // 3
