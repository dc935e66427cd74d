"""Temporary paged caches, for keys that come in no cache or in two. Our attention reads one."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from npu_paged_ops._adapters import _lengths
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops.ops.cache import paged_cache_load, paged_cache_store

_PAGE = 16  # small, because every sequence wastes part of a page


def copied(
    key_parts: Sequence[Tensor], value: Tensor, batch: Batch, starts: np.ndarray
) -> tuple[Tensor, Tensor, np.ndarray]:
    """A key cache that holds the parts side by side, a value cache, and their block table.

    Each tensor is [rows, Hk, its own D], and sequence b's tokens follow one another from row `starts[b]`.
    """
    sequences, indices = _lengths.places(batch.key_lens)
    table, blocks = batch.own_table(_PAGE)
    places = np.full(len(value), -1)
    places[starts[sequences] + indices] = table[sequences, indices // _PAGE] * _PAGE + indices % _PAGE
    slots, sizes = batch.upload(places), [x.shape[2] for x in key_parts]
    key_cache, value_cache = (value.new_empty((blocks, _PAGE, value.shape[1], d)) for d in (sum(sizes), value.shape[2]))
    for x, cache in zip((*key_parts, value), (*key_cache.split(sizes, dim=3), value_cache), strict=True):
        paged_cache_store(x, None, cache, None, slots)
    return key_cache, value_cache, table


def joined(first: Tensor, second: Tensor, block_table: Tensor, batch: Batch) -> tuple[Tensor, np.ndarray]:
    """The pages in use of two caches, side by side in one, and its block table."""
    _, page, kv_heads, size = first.shape
    table, blocks = batch.own_table(page)
    cache = first.new_empty((blocks, page, kv_heads, size + second.shape[3]))
    tokens, whole_pages = cache.flatten(0, 1), batch.upload(-(-batch.key_lens // page) * page, np.int64)
    paged_cache_load(first, second, block_table, whole_pages, key=tokens[..., :size], value=tokens[..., size:])
    return cache, table
