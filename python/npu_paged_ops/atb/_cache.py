"""Cache load and store."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters._table import Entry
from npu_paged_ops.atb import _layouts, _lengths
from npu_paged_ops.ops import _checks
from npu_paged_ops.ops.cache import paged_cache_load, paged_cache_store

_LOAD = (
    "Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *, Tensor? seq_starts=None, "
    "bool cumsum=False"
)

_load = functools.partial(Entry, "atb", module="torch_npu.atb")  # the vendor reads these lengths on the device
_store = functools.partial(Entry, "atb", names={"slot_mapping": "slot_indices"})


def _loaded(key_cache: Tensor, value_cache: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    return key_cache.new_empty((rows, *key_cache.shape[2:])), value_cache.new_empty((rows, *value_cache.shape[2:]))


@_load(f"npu_paged_cache_load({_LOAD}) -> (Tensor, Tensor)", fake=_loaded)
@_load(f"npu_paged_cache_load.out({_LOAD}, Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))")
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


@_store(
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices) -> ()"
)
@_store("_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")
def store(
    key: Tensor, key_cache: Tensor, slot_indices: Tensor, value: Tensor | None = None, value_cache: Tensor | None = None
) -> None:
    _layouts.refuse_nz("key_cache", key_cache, key.shape[1:])
    if value is not None and value_cache is not None:
        _layouts.refuse_nz("value_cache", value_cache, value.shape[1:])
        value = _layouts.dense(value)
    slots = _lengths.on_device("slot_indices", slot_indices, key_cache.device)
    paged_cache_store(_layouts.dense(key), value, key_cache, value_cache, slots)
