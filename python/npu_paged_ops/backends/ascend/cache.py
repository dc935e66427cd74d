"""Cache load and store: op_plugin/cache.cpp."""

from npu_paged_ops.backends.ascend._plugin import operators, refuse_float8
from npu_paged_ops.ops.cache import LoadCall, StoreCall


def paged_cache_load(call: LoadCall) -> None:
    refuse_float8(call)
    operators().paged_cache_load.npu(*call[:-1])  # all but kv_layout


def paged_cache_store(call: StoreCall) -> None:
    refuse_float8(call)
    operators().paged_cache_store.npu(*call[:-1])
