"""Private. The reference: every operator in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from npu_paged_ops.ops._backend import Backend, Served, eagerly

from . import attention, cache, indexer, merge, rope, sparse_mla

_SCALES, _ROPE = "float8 k_scale k_scale_number v_scale v_scale_number", "style=neox style=gptj axes"
_ATTENTION = "lse batch_invariant scale softcap sinks alibi_slopes bias causal window key_ranges"
_MLA = "float8 k_scale k_scale_number scale_cache cu_seqlens_q lse scale"


def _like_a_kernel(function: Callable[[Any], None]) -> Callable[[Any], None]:
    """It then writes inference tensors in any mode, and ignores autocast."""

    def run(call: Any) -> None:
        device = call[0].device.type
        with torch.inference_mode():
            if not torch.is_autocast_enabled(device):  # asking costs far less than switching it off
                return function(call)
            with torch.autocast(device, enabled=False):
                return function(call)

    return run


BACKEND = Backend(
    "reference",
    {
        "paged_cache_load": Served(cache.paged_cache_load, "float8 seq_starts cumsum"),
        "paged_cache_store": Served(cache.paged_cache_store, f"{_SCALES} value value_cache scale_cache"),
        "paged_attention": Served(
            attention.paged_attention, f"{_SCALES} {_ATTENTION} cu_seqlens_q value_block_table tree_mask"
        ),
        "varlen_attention": Served(attention.varlen_attention, f"{_ATTENTION} q_rope key_rope"),
        "mla_decode": Served(attention.mla_decode, f"{_MLA} batch_invariant"),
        "sparse_mla": Served(sparse_mla.sparse_mla, f"{_MLA} q_rope rope_cache sinks"),
        "lightning_indexer": Served(indexer.lightning_indexer, "float8 cu_seqlens_q scale_cache best_first"),
        "merge_attention": Served(merge.merge_attention),
        "rope": Served(rope.rope, _ROPE),
        "rope_and_store": Served(rope.rope_and_store, f"{_SCALES} {_ROPE} value value_cache"),
    },
    lambda function, call, schema: eagerly(_like_a_kernel(function), call, schema),
    checks_values=True,
)
