"""Private. The Triton backend. Its functions launch nothing: each returns a `Plan` for a family of calls."""

from npu_paged_ops.ops._backend import Backend, Served

from .runtime import launch  # first, as it says what is wrong with a Triton that cannot serve

# isort: split
from . import attention, cache, indexer, merge, rope
from .attention import portable

_SCALES, _ROPE = "float8 k_scale k_scale_number v_scale v_scale_number", "style=neox style=gptj axes"
_MLA = "float8 k_scale k_scale_number scale_cache cu_seqlens_q lse scale"

BACKEND = Backend(
    "Triton backend",
    {
        "paged_cache_load": Served(cache.paged_cache_load, "float8 seq_starts cumsum"),
        "paged_cache_store": Served(cache.paged_cache_store, f"{_SCALES} value value_cache scale_cache"),
        "paged_attention": Served(attention.paged_attention, portable.FEATURES),
        "varlen_attention": Served(attention.varlen_attention, portable.FEATURES),
        "mla_decode": Served(attention.mla_decode, f"{_MLA} batch_invariant"),
        "sparse_mla": Served(attention.sparse_mla, f"{_MLA} q_rope rope_cache sinks"),
        "lightning_indexer": Served(indexer.lightning_indexer, "float8 cu_seqlens_q scale_cache best_first"),
        "merge_attention": Served(merge.merge_attention),
        "rope": Served(rope.rope, _ROPE),
        "rope_and_store": Served(rope.rope_and_store, f"{_SCALES} {_ROPE} value value_cache"),
    },
    launch.prepare,
)
