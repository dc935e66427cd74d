"""The operators around a paged KV cache, with one meaning on every device."""

# First: in a child of the launcher, this import installs the stand-in, which must find no module of ours half loaded.
import torch as _torch  # noqa: F401

from npu_paged_ops import backends
from npu_paged_ops import distributed as distributed
from npu_paged_ops.backends import use_backend
from npu_paged_ops.ops.attention import paged_decode, paged_prefill
from npu_paged_ops.ops.cache import paged_cache_load, paged_cache_store
from npu_paged_ops.ops.indexer import lightning_indexer
from npu_paged_ops.ops.merge import merge_attention
from npu_paged_ops.ops.mla import mla_decode
from npu_paged_ops.ops.rope import rope, rope_and_store
from npu_paged_ops.ops.sparse_mla import sparse_mla
from npu_paged_ops.ops.varlen import varlen_attention

backends.serve_operators()

__version__ = "0.2.0"

__all__ = [
    "lightning_indexer",
    "merge_attention",
    "mla_decode",
    "paged_cache_load",
    "paged_cache_store",
    "paged_decode",
    "paged_prefill",
    "rope",
    "rope_and_store",
    "sparse_mla",
    "use_backend",
    "varlen_attention",
]
