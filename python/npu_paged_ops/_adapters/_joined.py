"""MLA's two caches as a temporary one, for the options that only `paged_prefill` has."""

import numpy as np
from torch import Tensor

from npu_paged_ops._adapters import _lengths
from npu_paged_ops._adapters._lengths import Batch
from npu_paged_ops.ops.cache import paged_cache_load


def cache_and_table(first: Tensor, second: Tensor, block_table: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The pages in use of both caches, side by side, and one sequence after another."""
    _, page, kv_heads, size = first.shape
    pages = -(-batch.key_lens // page)
    starts = _lengths.offsets(pages)
    cache = first.new_empty((starts[-1], page, kv_heads, size + second.shape[3]))
    tokens, whole_pages = cache.flatten(0, 1), batch.upload(pages * page, np.int64)
    paged_cache_load(first, second, block_table, whole_pages, key=tokens[..., :size], value=tokens[..., size:])
    return cache, batch.upload(starts[:-1, None] + np.arange(pages.max(initial=0)))
