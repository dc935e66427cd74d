"""flash-attn 2's forward functions, on this package's operators."""

from npu_paged_ops.flash_attn._attention import flash_attn_func, flash_attn_varlen_func
from npu_paged_ops.flash_attn._kvcache import flash_attn_with_kvcache

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]
