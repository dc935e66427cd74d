"""Cache load and store on ND caches, which both families of names have."""

from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters import _layouts, _lengths
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.cache import paged_cache_load, paged_cache_store


def load(key_cache: Tensor, value_cache: Tensor, context_lens: Tensor, seq_starts: Tensor | None, **call: Any) -> Any:
    """Packs `context_lens[b]` tokens of each sequence into `(key, value)`, as `paged_cache_load` does.

    `seq_starts[b]` is rounded down to a block, as torch_npu does, where `paged_cache_load` starts at that exact token.
    The two agree on aligned starts.
    """
    _layouts.refuse_nz("key_cache", key_cache)
    _layouts.refuse_nz("value_cache", value_cache)
    if "key" in call and call["key"].dim() == 2:
        raise NotImplementedError("NZ caches, which a 2-D key stands for, are not supported: key must be [T, Hk, D]")
    if seq_starts is not None:
        _, page, _, _ = _checks.cache("key_cache", key_cache, "NHD")
        seq_starts = _lengths.on_device("seq_starts", _floored(seq_starts, page), key_cache.device)
    context_lens = _lengths.on_device("context_lens", context_lens, key_cache.device)
    return paged_cache_load(key_cache, value_cache, context_lens=context_lens, seq_starts=seq_starts, **call)


def _floored(starts: Tensor, page: int) -> Tensor:
    _checks.index("seq_starts", starts, "B")
    if starts.dtype == torch.uint32:  # which PyTorch has no arithmetic for
        starts = starts.long()
    return starts & -page if page.bit_count() == 1 else starts - starts % page  # the first is a single kernel


def store(
    key: Tensor, key_cache: Tensor, slot_indices: Tensor, value: Tensor | None = None, value_cache: Tensor | None = None
) -> None:
    _layouts.refuse_nz("key_cache", key_cache, key.shape[1:])
    if value is not None and value_cache is not None:
        _layouts.refuse_nz("value_cache", value_cache, value.shape[1:])
        value = _layouts.dense(value)
    slots = _lengths.on_device("slot_indices", slot_indices, key_cache.device)
    paged_cache_store(_layouts.dense(key), value, key_cache, value_cache, slots)
