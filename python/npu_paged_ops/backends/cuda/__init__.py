"""Private. The Triton backend. Its functions launch nothing: each returns a `Plan` for a family of calls."""

from npu_paged_ops.ops._backend import Backend, Kernel

from .runtime import launch  # first, as it says what is wrong with a Triton that cannot serve

# isort: split
from . import attention, cache, merge, rope
from .attention import portable

_SCALES, _ROPE = "float8 k_scale k_scale_number v_scale v_scale_number", "style=neox style=gptj axes"

BACKEND = Backend(
    "Triton backend",
    {
        "paged_cache_load": Kernel(cache.paged_cache_load, "float8 seq_starts cumsum"),
        "paged_cache_store": Kernel(cache.paged_cache_store, f"{_SCALES} value value_cache"),
        "paged_attention": Kernel(attention.paged_attention, portable.FEATURES),
        "varlen_attention": Kernel(attention.varlen_attention, portable.FEATURES),
        "mla_decode": Kernel(attention.mla_decode, "cu_seqlens_q lse batch_invariant scale"),
        "merge_attention": Kernel(merge.merge_attention),
        "rope": Kernel(rope.rope, _ROPE),
        "rope_and_store": Kernel(rope.rope_and_store, f"{_SCALES} {_ROPE} value value_cache"),
    },
    launch.prepare,
)
