"""Cache load and store."""

import functools
from typing import Any

import torch
from torch import Tensor

from npu_paged_ops._adapters._cache import load, store
from npu_paged_ops._adapters._table import Entry

_LOAD = (
    "Tensor key_cache, Tensor value_cache, Tensor block_table, Tensor context_lens, *, Tensor? seq_starts=None, "
    "bool cumsum=False"
)

_load = functools.partial(Entry, "atb", module="torch_npu.atb")  # the vendor reads these lengths on the device
_store = functools.partial(Entry, "atb", names={"slot_mapping": "slot_indices"})


def _loaded(key_cache: Tensor, value_cache: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    rows = torch.library.get_ctx().new_dynamic_size()
    return key_cache.new_empty((rows, *key_cache.shape[2:])), value_cache.new_empty((rows, *value_cache.shape[2:]))


_load(f"npu_paged_cache_load.out({_LOAD}, Tensor(a!) key, Tensor(b!) value) -> (Tensor(a!), Tensor(b!))")(load)
_load(f"npu_paged_cache_load({_LOAD}) -> (Tensor, Tensor)", fake=_loaded)(load)
_store("_npu_reshape_and_cache_siso(Tensor key, Tensor(a!) key_cache, Tensor slot_indices) -> ()")(store)
_store(
    "_npu_reshape_and_cache(Tensor key, Tensor value, Tensor(a!) key_cache, Tensor(b!) value_cache, "
    "Tensor slot_indices) -> ()"
)(store)
